/* Attention over lists, packed batches and batches: check what the host can see, and hand over to
 * the back end. */
#include <inttypes.h>

#include "attention/backend.h"
#include "attention/check.h"
#include "core/error.h"
#include "core/error_flag.h"
#include "core/options.h"

enum { FIRST_VARLEN_PROBLEM_SIZE = 320, FIRST_BATCHED_PROBLEM_SIZE = 424 };

static covey_status read_list(const covey_context *context, const covey_attention_options *options,
                              const covey_attention_problem *problems, int64_t count,
                              covey_attention_call *call) {
  COVEY_TRY(covey_read_attention_options(context, options, call));
  COVEY_TRY(covey_check_counted("problems", problems, "count", count));
  call->problems = problems;
  call->count = count;
  return COVEY_OK;
}

static covey_status read_gradients(const covey_attention_gradients *gradients,
                                   covey_attention_call *call) {
  call->gradients = gradients;
  return covey_check_counted("gradients", gradients, "count", call->count);
}

static covey_status run_list(covey_context *context, const covey_attention_call *call,
                             covey_stream stream) {
  COVEY_TRY(covey_check_attentions(call));
  return context->backend->attention->run(context, call, stream);
}

static covey_status explain_list(const covey_context *context, const covey_attention_call *call,
                                 const char **kernels) {
  COVEY_TRY(covey_check_attentions(call));
  if (call->count > 0 && !kernels) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "kernels is null");
  int32_t split_kv = 1;
  return context->backend->attention->explain(context, call, kernels, &split_kv);
}

covey_status covey_attention(covey_context *context, const covey_attention_options *options,
                             const covey_attention_problem *problems, int64_t count,
                             covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_attention_call call;
  COVEY_TRY(read_list(context, options, problems, count, &call));
  return run_list(context, &call, stream);
}

covey_status covey_attention_backward(covey_context *context,
                                      const covey_attention_options *options,
                                      const covey_attention_problem *problems,
                                      const covey_attention_gradients *gradients, int64_t count,
                                      covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_attention_call call;
  COVEY_TRY(read_list(context, options, problems, count, &call));
  COVEY_TRY(read_gradients(gradients, &call));
  return run_list(context, &call, stream);
}

covey_status covey_attention_explain(const covey_context *context,
                                     const covey_attention_options *options,
                                     const covey_attention_problem *problems, int64_t count,
                                     const char **kernels) {
  covey_attention_call call;
  COVEY_TRY(read_list(context, options, problems, count, &call));
  return explain_list(context, &call, kernels);
}

covey_status covey_attention_backward_explain(const covey_context *context,
                                              const covey_attention_options *options,
                                              const covey_attention_problem *problems,
                                              const covey_attention_gradients *gradients,
                                              int64_t count, const char **kernels) {
  covey_attention_call call;
  COVEY_TRY(read_list(context, options, problems, count, &call));
  COVEY_TRY(read_gradients(gradients, &call));
  return explain_list(context, &call, kernels);
}

/* A call, and what it points to. */
typedef struct packed_call {
  covey_attention_call call;
  covey_varlen_problem problem;
  covey_packing packing;
  covey_paging paging;
} packed_call;

static bool has_pages(const covey_pages *pages) {
  return pages->size || pages->count || pages->k_stride || pages->v_stride || pages->table.data ||
         pages->width || pages->first_slots.data;
}

static covey_status read_paging(packed_call *packed) {
  covey_varlen_problem *p = &packed->problem;
  COVEY_TRY(covey_read_pages(&p->pages, &packed->paging));
  if (p->k_offsets.data || p->whole.keys) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "%s is set, but with pages used_keys alone counts the keys",
                      p->k_offsets.data ? "k_offsets" : "whole.keys");
  }
  if (packed->call.scores.dropout.threshold || p->whole.lse_remainder) {
    return COVEY_FAIL(COVEY_UNSUPPORTED, "%s is for training, which paged keys do not support",
                      p->whole.lse_remainder ? "whole.lse_remainder" : "dropout");
  }
  p->whole.keys = packed->paging.slots;
  packed->call.paging = &packed->paging;
  return COVEY_OK;
}

static covey_status read_packing(const covey_varlen_problem *p, covey_packing *packing) {
  if (p->sequences < 0)
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "sequences is negative: %" PRId64, p->sequences);
  if (p->sequences > COVEY_MAX_TOKENS) {
    return COVEY_FAIL(COVEY_UNSUPPORTED, "sequences is %" PRId64 "; the limit is %" PRId64,
                      p->sequences, COVEY_MAX_TOKENS);
  }
  const covey_indices q = p->q_offsets, k = p->k_offsets, used = p->used_keys;
  const int64_t count = p->sequences + 1;
  COVEY_TRY(covey_check_counted("q_offsets", q.data, "sequences + 1", count));
  COVEY_TRY(p->pages.size ? covey_check_counted("used_keys", used.data, "sequences", p->sequences)
                          : covey_check_counted("k_offsets", k.data, "sequences + 1", count));
  *packing = (covey_packing){.queries = {q.data, count, p->whole.queries, q.type},
                             .keys = {k.data, count, p->whole.keys, k.type},
                             .used_keys = {p->sequences > 0 ? used.data : NULL, used.type}};
  return COVEY_OK;
}

static covey_status read_packed(const covey_context *context,
                                const covey_attention_options *options,
                                const covey_varlen_problem *given, packed_call *packed) {
  COVEY_TRY(covey_read_attention_options(context, options, &packed->call));
  COVEY_TRY(covey_read_sized(given, &packed->problem, sizeof packed->problem,
                             FIRST_VARLEN_PROBLEM_SIZE, "problem", "covey_varlen_problem"));
  if (has_pages(&packed->problem.pages)) COVEY_TRY(read_paging(packed));
  COVEY_TRY(read_packing(&packed->problem, &packed->packing));
  packed->call.problems = &packed->problem.whole;
  packed->call.count = 1;
  packed->call.packing = &packed->packing;
  packed->call.slopes_stride = packed->problem.slopes_stride;
  return COVEY_OK;
}

static covey_status run_packed(covey_context *context, const packed_call *packed,
                               covey_stream stream) {
  COVEY_TRY(covey_check_packed(&packed->call, &packed->problem));
  if (!covey_pass_writes(&packed->call, &packed->problem.whole)) return COVEY_OK;
  return context->backend->attention->run(context, &packed->call, stream);
}

covey_status covey_varlen_attention(covey_context *context, const covey_attention_options *options,
                                    const covey_varlen_problem *problem, covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  packed_call packed;
  COVEY_TRY(read_packed(context, options, problem, &packed));
  return run_packed(context, &packed, stream);
}

covey_status covey_varlen_attention_backward(covey_context *context,
                                             const covey_attention_options *options,
                                             const covey_varlen_problem *problem,
                                             const covey_attention_gradients *gradients,
                                             covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  packed_call packed;
  COVEY_TRY(read_packed(context, options, problem, &packed));
  if (!gradients) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "gradients is null");
  if (packed.call.paging)
    return COVEY_FAIL(COVEY_UNSUPPORTED, "paged keys have no backward pass; pack the keys instead");
  packed.call.gradients = gradients;
  return run_packed(context, &packed, stream);
}

covey_status covey_append_keys(covey_context *context, const covey_attention_options *options,
                               const covey_append_problem *problem,
                               const covey_varlen_problem *attention, covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  packed_call packed;
  covey_append append;
  COVEY_TRY(attention ? read_packed(context, options, attention, &packed)
                      : covey_read_attention_options(context, options, &packed.call));
  COVEY_TRY(covey_read_append(packed.call.dtype, problem, &append));
  if (attention) COVEY_TRY(covey_check_packed(&packed.call, &packed.problem));
  COVEY_TRY(context->backend->attention->append(context, &append, stream));
  if (!attention || !covey_attention_has_output(&packed.problem.whole)) return COVEY_OK;
  return context->backend->attention->run(context, &packed.call, stream);
}

/* For a call that is one problem, and has been checked. */
static covey_status explain_one(const covey_context *context, const covey_attention_call *call,
                                bool writes, const char **kernel, int32_t *key_parts) {
  if (!kernel || !key_parts)
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "%s is null", kernel ? "key_parts" : "kernel");
  *kernel = COVEY_NO_KERNEL;
  *key_parts = 1;
  return writes ? context->backend->attention->explain(context, call, kernel, key_parts) : COVEY_OK;
}

covey_status covey_varlen_attention_explain(const covey_context *context,
                                            const covey_attention_options *options,
                                            const covey_varlen_problem *problem,
                                            const char **kernel, int32_t *key_parts) {
  packed_call packed;
  COVEY_TRY(read_packed(context, options, problem, &packed));
  COVEY_TRY(covey_check_packed(&packed.call, &packed.problem));
  return explain_one(context, &packed.call, covey_attention_has_output(&packed.problem.whole),
                     kernel, key_parts);
}

/* A call, and what it points to. */
typedef struct batched_call {
  covey_attention_call call;
  covey_batched_problem problem;
} batched_call;

/* Checks all of it. */
static covey_status read_batched(const covey_context *context,
                                 const covey_attention_options *options,
                                 const covey_batched_problem *given,
                                 const covey_attention_gradients *gradients,
                                 batched_call *batched) {
  COVEY_TRY(covey_read_attention_options(context, options, &batched->call));
  COVEY_TRY(covey_read_sized(given, &batched->problem, sizeof batched->problem,
                             FIRST_BATCHED_PROBLEM_SIZE, "problem", "covey_batched_problem"));
  batched->call.problems = &batched->problem.first;
  batched->call.gradients = gradients;
  batched->call.count = 1;
  batched->call.batch = &batched->problem;
  return covey_check_batched(&batched->call);
}

static bool batch_writes(const covey_attention_call *call) {
  return call->batch->members > 0 && covey_pass_writes(call, call->problems);
}

static covey_status run_batched(covey_context *context, const covey_attention_options *options,
                                const covey_batched_problem *problem,
                                const covey_attention_gradients *gradients, covey_stream stream) {
  batched_call batched;
  COVEY_TRY(read_batched(context, options, problem, gradients, &batched));
  if (!batch_writes(&batched.call)) return COVEY_OK;
  return context->backend->attention->run(context, &batched.call, stream);
}

covey_status covey_batched_attention(covey_context *context, const covey_attention_options *options,
                                     const covey_batched_problem *problem, covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  return run_batched(context, options, problem, NULL, stream);
}

covey_status covey_batched_attention_backward(covey_context *context,
                                              const covey_attention_options *options,
                                              const covey_batched_problem *problem,
                                              const covey_attention_gradients *gradients,
                                              covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  if (!gradients) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "gradients is null");
  return run_batched(context, options, problem, gradients, stream);
}

covey_status covey_batched_attention_explain(const covey_context *context,
                                             const covey_attention_options *options,
                                             const covey_batched_problem *problem,
                                             const covey_attention_gradients *gradients,
                                             const char **kernel, int32_t *key_parts) {
  batched_call batched;
  COVEY_TRY(read_batched(context, options, problem, gradients, &batched));
  return explain_one(context, &batched.call, batch_writes(&batched.call), kernel, key_parts);
}
