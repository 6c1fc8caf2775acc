/* A CUDA driver that runs nothing. It holds its callers to the documented rules, records what they
 * do, and can make any one call fail. For one thread at a time. */
#ifndef TESTS_FAKE_DRIVER_H
#define TESTS_FAKE_DRIVER_H

#include <stdbool.h>

#include "cuda/driver.h"
#include "gemm/choose.h"

enum { FAKE_MOST_KERNELS = 400, FAKE_MOST_CONTEXTS = 4, FAKE_DEVICE_COUNT = 2 };
enum { FAKE_STREAMS = 3, FAKE_MOST_WORK = 512, FAKE_MOST_OBJECTS = 4 };

typedef struct fake_kernel {
  char name[64]; /* Empty past the last kernel. */
  const char *variant;
  char tile[32];     /* The public name of an attention kernel's. */
  bool is_bare;      /* An attention kernel without key masks and sinks. */
  covey_dtype dtype; /* COVEY_DTYPE_DEFAULT for a kernel that serves all. */
  int parameter_bytes, threads;
  bool is_sm90;        /* It has code for Hopper alone. */
  covey_family family; /* Of a kernel for plain products. */
  bool is_long, resident, ragged, attention, backward, summarises, moe, adds_parts, indexes_groups;
  bool repacks;             /* It takes a covey_repacking. */
  bool decodes, merges;     /* The second takes a covey_decode_plan, and no table. */
  int allowed_shared_bytes; /* 0 until it is loaded. */
  int launches;
} fake_kernel;

/* What the fake writes into a CUtensorMap. */
typedef struct fake_tensor_map {
  const void *data;
  uint64_t extents[5], pitch_bytes[4];
  uint32_t rank, box[3];
} fake_tensor_map;

typedef struct fake_launch {
  const fake_kernel *kernel;
  uint32_t blocks;
  CUstream stream;
  bool captured;
  const void *parameters;  /* Valid only during on_launch. */
  uint32_t cluster_blocks; /* As the launch gives it: 1 for a kernel that declares its own. */
} fake_launch;

/* A stream, or a graph. */
typedef struct fake_queue {
  struct fake_work *work;
  int done, count;
  bool held, invalidated;
  struct fake_queue *capture;
  int object_count;
  CUuserObject objects[FAKE_MOST_OBJECTS];
} fake_queue;

typedef enum fake_memory_kind { FAKE_DEVICE, FAKE_PINNED, FAKE_HANDLE } fake_memory_kind;

typedef struct fake_state {
  covey_driver table;
  int version, capability, multiprocessors;
  void (*on_launch)(const fake_launch *launch); /* When its turn comes. */
  unsigned long long context_id;

  int calls;          /* Of functions that can be made to fail. */
  int failing_call;   /* The value of `calls` that fails; 0 for none. */
  const char *failed; /* The function that did. */
  CUresult failure;

  int launches, libraries_loaded, retains, pushes;
  int copies, queries, waits, synchronisations;
  int allocations; /* Ever made, of memory, events and pools. */
  int64_t allocated_bytes;
  int device_allocations, events, user_objects, scratch_in_use; /* Not yet given back. */
  CUstream scratch_stream;
  fake_queue streams[FAKE_STREAMS];
  int depth;
  CUcontext stack[FAKE_MOST_CONTEXTS];
  CUstreamCaptureMode capture_mode;
  int kernel_count;
  fake_kernel kernels[FAKE_MOST_KERNELS];
} fake_state;

extern fake_state fake;

/* A new process on a machine with such GPUs, whose thread has no current context. */
void fake_reset(int capability, int multiprocessors);

/* Frees the host memory that the library keeps until the process ends, as a reset does. */
void fake_free_pools(void (*release_memory)(void *memory));

CUcontext fake_primary_context(int device);

/* Stream 0 is also the null stream. Work runs at once unless its stream is held, or waits. */
CUstream fake_stream(int index);
void fake_hold(CUstream stream, bool held);

fake_queue *fake_begin_capture(CUstream stream);
void fake_end_capture(CUstream stream);
void fake_replay(const fake_queue *graph, CUstream stream);
void fake_destroy_graph(fake_queue *graph);

/* It lasts until the next reset. Only a handle's is zeroed. */
void *fake_allocate(size_t bytes, fake_memory_kind kind);

/* The bytes from `address` to the end of its allocation; 0 if it is in none of that kind. */
size_t fake_room_at(const void *address, fake_memory_kind kind);

#endif
