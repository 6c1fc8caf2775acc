/* A CUDA driver that runs nothing. It holds its callers to the documented rules, records what they
 * do, and can make any one call fail. For one thread at a time. */
#ifndef TESTS_FAKE_DRIVER_H
#define TESTS_FAKE_DRIVER_H

#include <stdbool.h>

#include "cuda/driver.h"

enum { FAKE_MOST_KERNELS = 64, FAKE_MOST_CONTEXTS = 4, FAKE_DEVICE_COUNT = 2 };

typedef struct fake_kernel {
  const char *name;
  covey_dtype dtype;
  int parameter_bytes;
  bool wide;
  int allowed_shared_bytes; /* 0 until it is loaded. */
  int launches;
} fake_kernel;

/* What the fake writes into a CUtensorMap. */
typedef struct fake_tensor_map {
  const void *data;
  uint64_t extents[2], pitch_bytes;
  uint32_t box[2];
} fake_tensor_map;

typedef struct fake_launch {
  const fake_kernel *kernel;
  uint32_t blocks;
  CUstream stream;
  bool dependent;
  const void *parameters; /* Valid only during on_launch. */
} fake_launch;

typedef struct fake_state {
  covey_driver table;
  int capability, multiprocessors;
  void (*on_launch)(const fake_launch *launch);

  int calls;          /* Of any function but cuGetErrorString. */
  int failing_call;   /* The value of `calls` that fails; 0 for none. */
  const char *failed; /* The function that did. */

  int launches, libraries_loaded, retains, pushes;
  int depth;
  CUcontext stack[FAKE_MOST_CONTEXTS];
  CUstreamCaptureMode capture_mode;
  int kernel_count;
  fake_kernel kernels[FAKE_MOST_KERNELS];
} fake_state;

extern fake_state fake;

/* A new process on a machine with such GPUs, whose thread has no current context. */
void fake_reset(int capability, int multiprocessors);

CUcontext fake_primary_context(int device);

#endif
