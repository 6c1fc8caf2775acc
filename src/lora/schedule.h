/* A LoRA call's work, as the back ends and the GPU kernels know it. Shared by host and device.
 * The shrink is a[g] x[t], and the expand takes its result on to out[t]. */
#ifndef COVEY_LORA_SCHEDULE_H
#define COVEY_LORA_SCHEDULE_H

#include "moe/step.h"

enum {
  COVEY_LORA_STEP_THREADS = 256,

  COVEY_LORA_TOKEN_THREADS = 512,
  COVEY_LORA_TOKEN_RANK = 1024, /* The most. A token's shrunk row lies in shared memory. */

  COVEY_LORA_TILE_THREADS = 128,
  COVEY_LORA_TILE_ROWS = 64,
  COVEY_LORA_TILE_RANK_BYTES = 256, /* The most. A tile's shrunk rows lie in shared memory. */
  /* What one step takes of each row. */
  COVEY_LORA_SHRINK_BYTES = 128,
  COVEY_LORA_EXPAND_BYTES = 256
};

typedef struct covey_lora_work {
  covey_dtype dtype;
  covey_lora_problem problem;
  covey_route_problem route; /* Unless tokens are taken one by one. */
  /* Scratch with a row for each token, in the routing's order if there is one. For a scatter, it is
   * what each token adds to its base. Between two launches it is the shrink's result: of tiles, one
   * f32 matrix for each part of K. */
  covey_output rows;
} covey_lora_work;

/* Into how many blocks a token's or a tile's side is cut, and the length of each but the last. */
typedef struct covey_lora_parts {
  int32_t count, length;
} covey_lora_parts;

typedef struct covey_lora_cuts {
  /* The first cuts a token's rank, or a tile's K. The second cuts N, in a scatter too. */
  covey_lora_parts shrink_parts, expand_parts;
  /* Of a token: these powers of two share each dot product of the shrink and of the expand. */
  int32_t warps_of_dot, lanes_of_dot;
  /* Whether rows can be moved 16 bytes at a time: of x and a, of b, and of base and out. */
  bool aligned_shrink, aligned_b, aligned_out;
} covey_lora_cuts;

typedef struct covey_lora_launch {
  covey_lora_work work;
  covey_lora_cuts cuts;
  bool shrinks, expands; /* What a launch that goes by token does. */
  uint64_t *error_flag;
} covey_lora_launch;

COVEY_INLINE int64_t covey_adapter_of(const covey_lora_problem *p, int64_t token) {
  return covey_index_at(p->index, p->index_type, token * p->index_stride);
}

COVEY_INLINE bool covey_is_adapter(const covey_lora_problem *p, int64_t adapter) {
  return adapter >= 0 && adapter < p->adapters;
}

COVEY_INLINE bool covey_is_bad_adapter(const covey_lora_problem *p, int64_t adapter) {
  return adapter < -1 || adapter >= p->adapters;
}

COVEY_INLINE bool covey_adds_in_place(const covey_lora_problem *p) {
  return p->base.data == p->out.data;
}

/* Tiles are numbered without a running count: each group's begin at a place that follows from its
 * own first row. So up to one place for each group has no tile. The tokens without an adapter are
 * one more group, which comes last. */
COVEY_INLINE int64_t covey_first_lora_place(int64_t group, int64_t first_row) {
  return first_row / COVEY_LORA_TILE_ROWS + group;
}

COVEY_INLINE int64_t covey_lora_places(const covey_lora_problem *p) {
  return covey_first_lora_place(p->adapters + 1, p->tokens);
}

#endif
