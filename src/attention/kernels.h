/* Attention's kernels by name, and what all their choosers ask first. */
#ifndef COVEY_ATTENTION_KERNELS_H
#define COVEY_ATTENTION_KERNELS_H

#include "attention/schedule.h"
#include "gemm/choose.h"

/* Of a problem that has nothing to do in a pass. */
#define COVEY_NO_ATTENTION_KERNEL COVEY_ATTENTION_KERNEL_COUNT

const char *covey_attention_name(covey_attention_kernel kernel);

bool covey_has_attention_kernel(covey_gpu_facts gpu, covey_dtype dtype,
                                covey_attention_kernel kernel);

/* Of each record: a list's member is one. At least 1. */
static inline int64_t covey_sequences_of(const covey_packing *packing) {
  return packing && packing->queries.count > 1 ? packing->queries.count - 1 : 1;
}

/* The one that the call names, or COVEY_NO_ATTENTION_KERNEL. */
covey_attention_kernel covey_forced_attention(const covey_attention_call *call);

#endif
