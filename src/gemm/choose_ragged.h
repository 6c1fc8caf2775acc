/* How a ragged product runs: a pure function of what the host knows, which is not the offsets. */
#ifndef COVEY_GEMM_CHOOSE_RAGGED_H
#define COVEY_GEMM_CHOOSE_RAGGED_H

#include "gemm/choose.h"
#include "gemm/ragged_schedule.h"

/* For a call that has an output. */
covey_ragged covey_choose_ragged(const covey_ragged_call *call, covey_gpu_facts gpu);

/* What a product needs beside its own launch. Most need nothing. */
typedef struct covey_ragged_extras {
  size_t index_bytes, parts_bytes; /* Scratch, in multiples of 128. */
  uint32_t adding_blocks;
} covey_ragged_extras;

covey_ragged_extras covey_extras_of(const covey_ragged *r);

#endif
