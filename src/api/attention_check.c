/* What can be wrong with one attention taken alone. */
#include "api/attention_check.h"

#include "api/array.h"
#include "base/error.h"
#include "base/fault.h"

static covey_status check_sizes(int64_t index, const covey_attention_problem *p) {
  COVEY_TRY(covey_check_size(index, "queries", p->queries, COVEY_MAX_TOKENS));
  COVEY_TRY(covey_check_size(index, "keys", p->keys, COVEY_MAX_TOKENS));
  COVEY_TRY(covey_check_size(index, "heads", p->heads, COVEY_MAX_HEADS));
  COVEY_TRY(covey_check_size(index, "kv_heads", p->kv_heads, COVEY_MAX_HEADS));
  COVEY_TRY(covey_check_size(index, "dim", p->dim, COVEY_MAX_HEAD_DIM));
  COVEY_TRY(covey_check_size(index, "v_dim", p->v_dim, COVEY_MAX_HEAD_DIM));
  COVEY_TRY(covey_check_size(index, "queries * heads", p->queries * p->heads, COVEY_MAX_ROWS));
  if (p->heads == 0 || (p->kv_heads > 0 && p->heads % p->kv_heads == 0)) return COVEY_OK;
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    COVEY_PROBLEM "kv_heads is %" PRId64 ", which does not divide heads, %" PRId64,
                    index, p->kv_heads, p->heads);
}

static covey_array array_of(const char *name, covey_heads_input given, covey_dtype dtype,
                            int64_t tokens, int64_t heads, int64_t dim) {
  return (covey_array){.name = name,
                       .data = given.data,
                       .dtype = dtype,
                       .sides = 3,
                       .lengths = {tokens, heads, dim},
                       .strides = {given.token_stride, given.head_stride, given.dim_stride}};
}

static covey_array lse_array_of(const char *name, covey_input given, covey_dtype dtype,
                                const covey_attention_problem *p) {
  return (covey_array){.name = name,
                       .data = given.data,
                       .dtype = dtype == COVEY_F64 ? COVEY_F64 : COVEY_F32,
                       .sides = 2,
                       .lengths = {p->heads, p->queries},
                       .strides = {given.row_stride, given.col_stride}};
}

static covey_status check_arrays(int64_t index, const covey_attention_problem *p, covey_dtype dtype,
                                 bool is_forward) {
  COVEY_TRY(
      covey_check_array(index, array_of("q", p->q, dtype, p->queries, p->heads, p->dim), false));
  COVEY_TRY(
      covey_check_array(index, array_of("k", p->k, dtype, p->keys, p->kv_heads, p->dim), false));
  COVEY_TRY(
      covey_check_array(index, array_of("v", p->v, dtype, p->keys, p->kv_heads, p->v_dim), false));
  COVEY_TRY(covey_check_array(
      index, array_of("out", covey_heads_as_input(p->out), dtype, p->queries, p->heads, p->v_dim),
      is_forward));
  if (is_forward && !p->lse.data) return COVEY_OK;
  const covey_input lse = covey_input_of(p->lse);
  return covey_check_array(index, lse_array_of("lse", lse, dtype, p), is_forward);
}

static covey_status check_gradients(int64_t index, const covey_attention_problem *p,
                                    const covey_attention_gradients *g, covey_dtype dtype) {
  const covey_heads_input d_q = covey_heads_as_input(g->d_q), d_k = covey_heads_as_input(g->d_k),
                          d_v = covey_heads_as_input(g->d_v);
  COVEY_TRY(covey_check_array(
      index, array_of("d_out", g->d_out, dtype, p->queries, p->heads, p->v_dim), false));
  if (g->d_lse.data)
    COVEY_TRY(covey_check_array(index, lse_array_of("d_lse", g->d_lse, dtype, p), false));
  COVEY_TRY(
      covey_check_array(index, array_of("d_q", d_q, dtype, p->queries, p->heads, p->dim), true));
  COVEY_TRY(
      covey_check_array(index, array_of("d_k", d_k, dtype, p->keys, p->kv_heads, p->dim), true));
  return covey_check_array(index, array_of("d_v", d_v, dtype, p->keys, p->kv_heads, p->v_dim),
                           true);
}

static covey_status check_reserved(int64_t index, const char *name, const int64_t *reserved,
                                   size_t bytes) {
  int64_t all = 0;
  for (size_t at = 0; at < bytes / sizeof *reserved; ++at) all |= reserved[at];
  if (all == 0) return COVEY_OK;
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT, COVEY_PROBLEM "%s must be zero", index, name);
}

covey_status covey_check_attentions(const covey_attention_call *call) {
  if (call->count == 0) return COVEY_OK;
  for (int64_t index = 0; index < call->count; ++index) {
    const covey_attention_problem *p = &call->problems[index];
    const covey_attention_gradients *g = call->gradients ? &call->gradients[index] : NULL;
    COVEY_TRY(check_sizes(index, p));
    COVEY_TRY(check_reserved(index, "reserved", p->reserved, sizeof p->reserved));
    if (g) COVEY_TRY(check_reserved(index, "gradients.reserved", g->reserved, sizeof g->reserved));
    if (!covey_pass_writes(call, p)) continue;
    COVEY_TRY(check_arrays(index, p, call->dtype, !g));
    if (g) COVEY_TRY(check_gradients(index, p, g, call->dtype));
  }
  return covey_check_attention_overlaps(call);
}
