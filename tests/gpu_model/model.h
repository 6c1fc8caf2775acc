/* A model of a GPU, which runs the kernels' own source on the CPU.
 *
 * Blocks run one at a time, and their threads are fibers. A thread runs until it comes to a
 * meeting: a shuffle, a vote, a product on the tensor cores or a barrier. The model is stricter
 * than a GPU: all of a warp, or of a block, must come to each meeting, and by the same instruction.
 */
#ifndef TESTS_GPU_MODEL_H
#define TESTS_GPU_MODEL_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { MODEL_LANES = 32 };

typedef struct model_launch {
  const char *name;
  void (*kernel)(const void *parameter);
  const void *parameter;
  uint32_t blocks, threads;
} model_launch;

/* Blocks, warps and lanes take their turns in another order each time, which a fixed seed draws. */
void model_run(const model_launch *launch);

/* ---- For the thread that is running ---- */

typedef struct model_index {
  uint32_t x;
} model_index;

extern model_index threadIdx, blockIdx, gridDim;

/* Where a meeting is in the source, for reports. */
typedef struct model_place {
  const char *file;
  int line;
} model_place;

/* Runs once for a whole warp, on what its lanes brought. */
typedef void model_action(const uint64_t brought[MODEL_LANES]);

/* Returns what each lane brought, which lasts until the next meeting. The action may be null. */
const uint64_t *model_meet_warp(model_place place, uint64_t own, model_action *action);

/* Returns whether any thread brought true. */
bool model_meet_block(model_place place, bool own);

void model_wait_for_previous_kernel(void);

/* Fails unless the thread has waited for the previous kernel, and the address is neither in shared
 * memory nor in a thread's own, where its parameter lies too. */
void model_use_global_memory(const void *address);

/* A lane's registers in mma.sync. It brings their address to one of the two actions. */
typedef struct model_fragments {
  float *accum;
  uint32_t a[4], b[2];
} model_fragments;

model_action model_mma_f16, model_mma_bf16;

#ifdef __cplusplus
}
#endif

#endif
