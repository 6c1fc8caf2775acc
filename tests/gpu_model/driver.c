/* Puts the fake driver in the system's place, and hands its launches to the model. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"
#include "support/check.h"
#include "support/device.h"
#include "support/without_gpu/fake_driver.h"

/* So few that small problems reach both sides of each choice that depends on filling the GPU. */
enum { MULTIPROCESSORS = 2 };

static void run(const fake_launch *launch) {
  model_launch work = {.name = launch->kernel->name,
                       .parameter = launch->parameters,
                       .blocks = launch->blocks,
                       .threads = (uint32_t)launch->kernel->threads};
  char symbol[sizeof "model_" + sizeof launch->kernel->name];
  snprintf(symbol, sizeof symbol, "model_%s", work.name);
  *(void **)&work.kernel = dlsym(RTLD_DEFAULT, symbol);
  if (!work.kernel) give_up("the model of a GPU lacks the kernel %s", work.name);
  model_run(&work);
}

void device_start_model(void) {
  setenv("COVEY_GPU_KERNEL", "general", 1); /* The model has no TMA and no wgmma. */
  fake_reset(90, MULTIPROCESSORS);
  fake.on_launch = run;
}

__typeof__(covey_system_driver) __wrap_covey_system_driver;

covey_status __wrap_covey_system_driver(covey_driver **driver) {
  if (!fake.on_launch) give_up("this program's only GPU is --backend model");
  *driver = &fake.table;
  return COVEY_OK;
}
