/* How a GPU runs products by a quantised B. Pure functions of their arguments. */
#ifndef COVEY_GEMM_CHOOSE_QUANTIZED_H
#define COVEY_GEMM_CHOOSE_QUANTIZED_H

#include "gemm/choose.h"
#include "gemm/quantized_schedule.h"
#include "gemm/table.h"

/* A launch with room for the largest parameter. */
typedef struct covey_quantized_work {
  union {
    covey_quantized_launch launch;
    unsigned char parameter[COVEY_LARGE_TABLE];
  };
  bool is_thin;
  uint32_t blocks;
} covey_quantized_work;

static inline const char *covey_quantized_kernel_name(bool is_thin) {
  return is_thin ? "quantized_thin" : "quantized_tall";
}

static inline bool covey_is_thin_product(const covey_gemm_problem *problem) {
  return problem->m <= COVEY_THIN_ROWS;
}

/* For a call that has an output. */
void covey_choose_quantized_ragged(const covey_ragged_call *call, covey_gpu_facts gpu,
                                   covey_quantized_work *work);

/* Packs as many as fit of the quantised problems from *next on that are as thin as work->is_thin
 * says, and moves *next past them. False if none was left. */
bool covey_pack_quantized(const covey_gemm_list *list, covey_gpu_facts gpu, int64_t *next,
                          covey_quantized_work *work);

#endif
