/* How a GPU runs products by a quantised B. Pure functions of their arguments. */
#ifndef COVEY_GEMM_CHOOSE_QUANTIZED_H
#define COVEY_GEMM_CHOOSE_QUANTIZED_H

#include "gemm/choose.h"
#include "gemm/quantized_schedule.h"

/* The generic kernel's two tiles, and Hopper's kernel. */
typedef enum covey_quantized_kind {
  COVEY_QUANTIZED_TALL,
  COVEY_QUANTIZED_THIN,
  COVEY_QUANTIZED_WIDE,
  COVEY_FP8_GENERIC,
  COVEY_FP8_WIDE,
  COVEY_QUANTIZED_KINDS
} covey_quantized_kind;

/* A launch with room for the largest parameter. Its maps are left to the caller. */
typedef struct covey_quantized_work {
  union {
    covey_quantized_launch launch;
    _Alignas(COVEY_MAP_ALIGNMENT) unsigned char parameter[COVEY_LARGE_TABLE];
  };
  covey_quantized_kind kind;
  uint32_t blocks;
} covey_quantized_work;

static inline covey_quantized_product *covey_products_in(covey_quantized_work *work) {
  return (covey_quantized_product *)(work->parameter + sizeof work->launch);
}

static inline const char *covey_quantized_kernel_name(covey_quantized_kind kind) {
  static const char *const names[] = {"quantized_tall", "quantized_thin", "quantized_wide",
                                      "fp8_general", "fp8_wide"};
  return names[kind];
}

static inline bool covey_is_wide(covey_quantized_kind kind) {
  return kind == COVEY_QUANTIZED_WIDE || kind == COVEY_FP8_WIDE;
}

static inline int covey_maps_of_product(covey_quantized_kind kind) {
  return covey_is_wide(kind) + (kind == COVEY_FP8_WIDE);
}

/* COVEY_QUANTIZED_KINDS for a problem that is plain, or has no output. */
covey_quantized_kind covey_quantized_kind_of(const covey_gemm_list *list, int64_t index,
                                             covey_gpu_facts gpu);

/* For a launch of one product, which has an output. */
void covey_choose_quantized(const covey_quantized_launch *launch,
                            const covey_quantized_product *product, covey_gpu_facts gpu,
                            covey_quantized_work *work);
void covey_choose_quantized_ragged(const covey_ragged_call *call, covey_gpu_facts gpu,
                                   covey_quantized_work *work);

/* Packs as many as fit of the quantised problems from *next on that are of work->kind, and moves
 * *next past them. False if none was left. */
bool covey_pack_quantized(const covey_gemm_list *list, covey_gpu_facts gpu, int64_t *next,
                          covey_quantized_work *work);

#endif
