#include "support/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/check.h"

static void *host_allocate(size_t bytes) {
  void *memory = NULL;
  if (posix_memalign(&memory, 256, bytes) != 0) give_up("no host memory for %zu bytes", bytes);
  return memory;
}

static void host_copy(const device *on, void *to, const void *from, size_t bytes) {
  (void)on;
  memcpy(to, from, bytes);
}

static const char *host_wait(const device *on) {
  (void)on;
  return NULL;
}

const device_memory host_memory = {host_allocate, free, host_copy, host_wait};

device device_open(const char *backend) {
  device on = {.backend = COVEY_BACKEND_CPU, .memory = &host_memory};
  const bool is_model = device_start_model && strcmp(backend, "model") == 0;
  if (is_model) device_start_model();
  if (is_model || strcmp(backend, "cuda") == 0)
    on.backend = COVEY_BACKEND_CUDA;
  else if (strcmp(backend, "cpu") != 0)
    give_up("the back end is '%s', not cpu or cuda", backend);

  covey_context_options options = {.size = sizeof options, .backend = on.backend};
  covey_status status = covey_context_create(&options, &on.context);
  if (status == COVEY_NO_DEVICE) skip_test(covey_last_error());
  if (status != COVEY_OK) give_up("%s: %s", covey_status_name(status), covey_last_error());
#ifdef COVEY_HAS_CUDA
  if (on.backend == COVEY_BACKEND_CUDA && !is_model) device_attach_cuda(&on);
#endif
  printf("on %s\n", covey_context_description(on.context));
  return on;
}

device device_from_arguments(int argc, char **argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  if (argc != 3 || strcmp(argv[1], "--backend") != 0)
    give_up("usage: %s --backend cpu|cuda", argv[0]);
  return device_open(argv[2]);
}

covey_context *device_new_context(const device *on) {
  covey_context_options options = {.size = sizeof options, .backend = on->backend};
  covey_context *context = NULL;
  REQUIRE_OK(covey_context_create(&options, &context));
  return context;
}

void *device_copy_of(const device *on, const void *from, size_t bytes) {
  void *copy = on->memory->allocate(bytes);
  on->memory->copy(on, copy, from, bytes);
  return copy;
}

void device_finish(const device *on) {
  const char *fault = on->memory->wait(on);
  if (fault) give_up("the device is lost: %s", fault);
}

void device_close(device *on) {
  covey_context_destroy(on->context);
  on->context = NULL;
}
