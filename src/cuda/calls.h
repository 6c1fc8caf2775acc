/* The functions in the GPU back end's tables, which context.c puts together. */
#ifndef COVEY_CUDA_CALLS_H
#define COVEY_CUDA_CALLS_H

#include "attention/backend.h"
#include "gemm/backend.h"
#include "lora/backend.h"
#include "moe/backend.h"
#include "quantize/backend.h"

covey_status covey_cuda_gemm(covey_context *base, const covey_gemm_list *list, covey_stream stream);
covey_status covey_cuda_explain(const covey_context *base, const covey_gemm_list *list,
                                const char **kernels);

covey_status covey_cuda_bind(covey_context *base, const covey_gemm_list *list, covey_stream stream,
                             covey_binding **bound);
covey_status covey_cuda_run(covey_context *base, covey_binding *bound, covey_stream stream);
void covey_cuda_unbind(covey_binding *bound);

covey_status covey_cuda_gemm_table(covey_context *base, const covey_gemm_call *call,
                                   const void *count, covey_index_type count_type,
                                   covey_stream stream);

covey_status covey_cuda_gemm_ragged(covey_context *base, const covey_ragged_call *call,
                                    covey_stream stream);
size_t covey_cuda_ragged_scratch(const covey_context *base, const covey_ragged_call *call);
const char *covey_cuda_explain_ragged(const covey_context *base, const covey_ragged_call *call,
                                      int32_t *split_k);

covey_status covey_cuda_attention(covey_context *base, const covey_attention_call *call,
                                  covey_stream stream);
covey_status covey_cuda_explain_attention(const covey_context *base,
                                          const covey_attention_call *call, const char **kernels,
                                          int32_t *split_kv);
const char *covey_cuda_attention_kernel_name(const covey_context *base, covey_dtype dtype,
                                             int32_t index);
covey_status covey_cuda_append(covey_context *base, covey_append *append, covey_stream stream);

covey_status covey_cuda_route(covey_context *base, const covey_route_problem *route,
                              covey_route_use use, covey_stream stream);
/* The same, but it reports a bad choice to `error_flag`, which may be null. */
covey_status covey_cuda_sort(covey_context *base, const covey_route_problem *route,
                             covey_route_use use, uint64_t *error_flag, covey_stream stream);
covey_status covey_cuda_step(covey_context *base, const covey_step *step, covey_stream stream);
covey_fusion covey_cuda_choose_fusion(const covey_context *base, const covey_fused_moe *moe);
covey_status covey_cuda_run_fused(covey_context *base, covey_fusion fusion,
                                  const covey_fused_moe *moe, covey_stream stream);
bool covey_cuda_can_gather(const covey_context *base, const covey_gathering *product);
covey_status covey_cuda_run_gathering(covey_context *base, const covey_gathering *product,
                                      covey_stream stream);

extern const covey_lora_backend covey_cuda_lora;

covey_status covey_cuda_quantize_pass(covey_context *base, covey_quantize_work *work,
                                      covey_stream stream);

#endif
