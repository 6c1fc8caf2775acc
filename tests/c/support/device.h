/* A back end under test: its context, stream and memory. */
#ifndef TESTS_DEVICE_H
#define TESTS_DEVICE_H

#include <stdbool.h>
#include <stddef.h>

#include "covey.h"

typedef struct device device;

typedef struct device_memory {
  void *(*allocate)(size_t bytes); /* Aligned to 256 bytes. */
  void (*release)(void *memory);
  /* In either direction, after the work on the stream; finished on return. */
  void (*copy)(const device *on, void *to, const void *from, size_t bytes);
  /* Null once the stream is idle, else why it never will be. */
  const char *(*wait)(const device *on);
} device_memory;

extern const device_memory host_memory;

struct device {
  covey_backend backend;
  covey_context *context;
  covey_stream stream;
  const device_memory *memory;
  bool may_be_slow; /* Then a long wait is not taken for a hang. */
};

/* "cpu" or "cuda"; or "model", a GPU whose memory is the host's, in a program that has
 * tests/gpu_model. Skips the test if there is no such device. */
device device_open(const char *backend);

/* For a test whose only arguments are `--backend NAME`. */
device device_from_arguments(int argc, char **argv);

/* Another context of the same back end. */
covey_context *device_new_context(const device *on);

/* New memory of the device's, with these bytes in it. */
void *device_copy_of(const device *on, const void *from, size_t bytes);

/* Waits for the stream, and gives up if the device is lost. */
void device_finish(const device *on);

void device_close(device *on);

/* Gives the device a non-blocking stream and the CUDA runtime's memory. */
void device_attach_cuda(device *on);

/* Null in a program without tests/gpu_model. */
__attribute__((weak)) void device_start_model(void);

#endif
