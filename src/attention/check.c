/* Checks attentions' sizes and arrays. */
#include "attention/check.h"

#include "core/error.h"
#include "core/fault.h"
#include "core/overlap/overlap.h"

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

/* A problem's arrays: the forward pass's, then the gradients, then a packed batch's own. */
enum { FORWARD_ARRAYS = 5, BACKWARD_ARRAYS = 10, PACKING_ARRAYS = 3 };

static inline covey_array heads_array(const char *name, covey_role role, covey_heads_input given,
                                      covey_dtype dtype, int64_t tokens, int64_t heads,
                                      int64_t dim) {
  return (covey_array){.name = name,
                       .data = given.data,
                       .dtype = dtype,
                       .sides = 3,
                       .lengths = {tokens, heads, dim},
                       .strides = {given.token_stride, given.head_stride, given.dim_stride},
                       .role = role};
}

static inline covey_array lse_array(const char *name, covey_role role, covey_input given,
                                    covey_dtype dtype, const covey_attention_problem *p) {
  return covey_matrix(name, role, given, dtype == COVEY_F64 ? COVEY_F64 : COVEY_F32, p->heads,
                      p->queries);
}

static inline void describe_forward(const void *list, int64_t index, covey_array *all) {
  const covey_attention_call *call = list;
  const covey_attention_problem *p = &call->problems[index];
  const covey_dtype dtype = call->dtype;
  const bool has_work = covey_pass_writes(call, p);
  const covey_role input = has_work ? COVEY_READ : COVEY_UNUSED;
  const covey_role result = call->gradients ? input : COVEY_WRITTEN;
  const covey_role lse = call->gradients || p->lse.data ? result : COVEY_UNUSED;
  all[0] = heads_array("q", input, p->q, dtype, p->queries, p->heads, p->dim);
  all[1] = heads_array("k", input, p->k, dtype, p->keys, p->kv_heads, p->dim);
  all[2] = heads_array("v", input, p->v, dtype, p->keys, p->kv_heads, p->v_dim);
  all[3] = heads_array("out", result, covey_heads_as_input(p->out), dtype, p->queries, p->heads,
                       p->v_dim);
  all[4] = lse_array("lse", lse, covey_input_of(p->lse), dtype, p);
}

static inline void describe_backward(const void *list, int64_t index, covey_array *all) {
  const covey_attention_call *call = list;
  const covey_attention_problem *p = &call->problems[index];
  const covey_attention_gradients *g = &call->gradients[index];
  const covey_dtype dtype = call->dtype;
  const covey_role input = covey_pass_writes(call, p) ? COVEY_READ : COVEY_UNUSED;
  const covey_heads_input d_q = covey_heads_as_input(g->d_q), d_k = covey_heads_as_input(g->d_k),
                          d_v = covey_heads_as_input(g->d_v);
  describe_forward(call, index, all);
  all[5] = heads_array("d_out", input, g->d_out, dtype, p->queries, p->heads, p->v_dim);
  all[6] = lse_array("d_lse", g->d_lse.data ? input : COVEY_UNUSED, g->d_lse, dtype, p);
  all[7] = heads_array("d_q", COVEY_WRITTEN, d_q, dtype, p->queries, p->heads, p->dim);
  all[8] = heads_array("d_k", COVEY_WRITTEN, d_k, dtype, p->keys, p->kv_heads, p->dim);
  all[9] = heads_array("d_v", COVEY_WRITTEN, d_v, dtype, p->keys, p->kv_heads, p->v_dim);
}

static covey_status check_packed_overlaps(const covey_operands *operands,
                                          const covey_packing *packing) {
  const covey_offsets q = packing->queries, k = packing->keys;
  const covey_indices used = packing->used_keys;
  covey_array all[BACKWARD_ARRAYS + PACKING_ARRAYS], *own = all + operands->per_problem;
  operands->describe(operands->call, 0, all);
  own[0] = covey_index_array("q_offsets", COVEY_READ, q.ends, q.type, q.count);
  own[1] = covey_index_array("k_offsets", COVEY_READ, k.ends, k.type, k.count);
  own[2] = covey_index_array("used_keys", used.data ? COVEY_READ : COVEY_UNUSED, used.data,
                             used.type, k.count - 1);
  return covey_check_overlaps_among(all, operands->per_problem + PACKING_ARRAYS);
}

static covey_status check_reserved(int64_t index, const char *name, const int64_t *reserved,
                                   size_t bytes) {
  int64_t all = 0;
  for (size_t at = 0; at < bytes / sizeof *reserved; ++at) all |= reserved[at];
  if (all == 0) return COVEY_OK;
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT, COVEY_PROBLEM "%s must be zero", index, name);
}

static inline covey_status check_pass(const covey_attention_call *call, covey_operands operands) {
  const bool needs_survey = !call->fresh_outputs && !call->packing;
  covey_survey survey;
  covey_survey_start(&survey, operands.per_problem);
  for (int64_t index = 0; index < call->count; ++index) {
    const covey_attention_problem *p = &call->problems[index];
    const covey_attention_gradients *g = call->gradients ? &call->gradients[index] : NULL;
    COVEY_TRY(check_sizes(index, p));
    COVEY_TRY(check_reserved(index, "reserved", p->reserved, sizeof p->reserved));
    if (g) COVEY_TRY(check_reserved(index, "gradients.reserved", g->reserved, sizeof g->reserved));
    covey_array arrays[BACKWARD_ARRAYS];
    operands.describe(call, index, arrays);
    COVEY_UNROLLED for (int at = 0; at < operands.per_problem; ++at) {
      COVEY_TRY(covey_check_array(index, arrays[at]));
    }
    if (needs_survey && !survey.in_doubt) covey_survey_add(&survey, arrays, operands.per_problem);
  }
  if (call->fresh_outputs) return COVEY_OK;
  if (call->packing) return check_packed_overlaps(&operands, call->packing);
  return covey_survey_is_clear(&survey, operands.per_problem) ? COVEY_OK
                                                              : covey_check_overlaps(&operands);
}

/* Flattened, so that each pass gets loops of its own length. */
__attribute__((flatten)) covey_status covey_check_attentions(const covey_attention_call *call) {
  if (call->gradients)
    return check_pass(call,
                      (covey_operands){call, call->count, BACKWARD_ARRAYS, 3, describe_backward});
  return check_pass(call, (covey_operands){call, call->count, FORWARD_ARRAYS, 2, describe_forward});
}
