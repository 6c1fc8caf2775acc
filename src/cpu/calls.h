/* The operations on the CPU, which context.c puts together. */
#ifndef COVEY_CPU_CALLS_H
#define COVEY_CPU_CALLS_H

#include <inttypes.h>

#include "attention/backend.h"
#include "core/array.h"
#include "gemm/backend.h"
#include "lora/backend.h"
#include "moe/backend.h"
#include "quantize/backend.h"

extern const covey_gemm_backend covey_cpu_gemm;
extern const covey_moe_backend covey_cpu_moe;
extern const covey_lora_backend covey_cpu_lora;
extern const covey_quantize_backend covey_cpu_quantize;

covey_status covey_cpu_attention(covey_context *context, const covey_attention_call *call,
                                 covey_stream stream);
covey_status covey_cpu_append(covey_context *context, covey_append *append, covey_stream stream);

/* The CPU can read offsets at once, so it refuses what a GPU would report later. */
static inline covey_status covey_cpu_check_offsets(const covey_operand_row *operand,
                                                   const covey_offsets *offsets) {
  for (int64_t at = 0; at < offsets->count; ++at) {
    if (!covey_is_bad_offset(offsets, at)) continue;
    const int64_t end = covey_index_at(offsets->ends, offsets->type, at);
    const int64_t reached = at > 0 ? covey_index_at(offsets->ends, offsets->type, at - 1) : 0;
    return COVEY_FAIL_IN(language, COVEY_INVALID_ARGUMENT,
                         "%s[%" PRId64 "] is %" PRId64 ", which %s; it must be from %" PRId64
                         " to %" PRId64,
                         covey_name_in(language, &operand->names), at, end,
                         end < 0 ? "is negative" : (end < reached ? "falls" : "passes the end"),
                         reached, offsets->limit);
  }
  return COVEY_OK;
}

#endif
