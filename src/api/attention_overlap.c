/* Finds an attention's outputs that start where another array of the call does. */
#include "api/attention_check.h"
#include "api/output_set.h"

static int64_t index_of(const covey_attention_call *call, covey_output_member output) {
  if (call->gradients) return covey_index_of(output, call->gradients, sizeof *call->gradients);
  return covey_index_of(output, call->problems, sizeof *call->problems);
}

static const char *name_of(const covey_attention_call *call, covey_output_member output) {
  const int64_t index = index_of(call, output);
  if (!call->gradients) return output == &call->problems[index].lse.data ? "lse" : "out";
  if (output == &call->gradients[index].d_q.data) return "d_q";
  return output == &call->gradients[index].d_k.data ? "d_k" : "d_v";
}

static covey_status refuse(const covey_attention_call *call, covey_output_member output,
                           int64_t other, const char *other_name) {
  return covey_refuse_overlap(index_of(call, output), name_of(call, output), other, other_name,
                              *output, "");
}

static covey_status add_output(const covey_attention_call *call, covey_output_set *set,
                               covey_output_member output) {
  const covey_output_member earlier = covey_add_output(set, output);
  return earlier ? refuse(call, output, index_of(call, earlier), name_of(call, earlier)) : COVEY_OK;
}

static covey_status collect_gradients(const covey_attention_call *call, covey_output_set *set) {
  for (int64_t index = 0; index < call->count; ++index) {
    const covey_attention_problem *p = &call->problems[index];
    const covey_attention_gradients *g = &call->gradients[index];
    if (covey_has_query_gradient(p)) COVEY_TRY(add_output(call, set, &g->d_q.data));
    if (!covey_has_key_gradients(p)) continue;
    if (p->dim > 0) COVEY_TRY(add_output(call, set, &g->d_k.data));
    if (p->v_dim > 0) COVEY_TRY(add_output(call, set, &g->d_v.data));
  }
  return COVEY_OK;
}

static covey_status collect_outputs(const covey_attention_call *call, covey_output_set *set) {
  for (int64_t index = 0; index < call->count; ++index) {
    const covey_attention_problem *p = &call->problems[index];
    if (!covey_attention_has_output(p)) continue;
    if (p->v_dim > 0) COVEY_TRY(add_output(call, set, &p->out.data));
    if (p->lse.data) COVEY_TRY(add_output(call, set, &p->lse.data));
  }
  return COVEY_OK;
}

static covey_status check_input(const covey_attention_call *call, const covey_output_set *set,
                                int64_t index, const char *name, const void *address) {
  const covey_output_member output = covey_output_at(set, address);
  return output ? refuse(call, output, index, name) : COVEY_OK;
}

static covey_status check_query_inputs(const covey_attention_call *call,
                                       const covey_output_set *set, int64_t index) {
  const covey_attention_problem *p = &call->problems[index];
  if (p->dim > 0) COVEY_TRY(check_input(call, set, index, "q", p->q.data));
  if (!call->gradients) return COVEY_OK;
  const covey_attention_gradients *g = &call->gradients[index];
  COVEY_TRY(check_input(call, set, index, "lse", p->lse.data));
  COVEY_TRY(check_input(call, set, index, "d_lse", g->d_lse.data));
  if (p->v_dim == 0) return COVEY_OK;
  COVEY_TRY(check_input(call, set, index, "out", p->out.data));
  return check_input(call, set, index, "d_out", g->d_out.data);
}

static covey_status check_inputs(const covey_attention_call *call, const covey_output_set *set) {
  for (int64_t index = 0; index < call->count; ++index) {
    const covey_attention_problem *p = &call->problems[index];
    if (!covey_pass_writes(call, p)) continue;
    if (p->queries > 0 && p->heads > 0) COVEY_TRY(check_query_inputs(call, set, index));
    if (p->keys == 0) continue;
    if (p->dim > 0) COVEY_TRY(check_input(call, set, index, "k", p->k.data));
    if (p->v_dim > 0) COVEY_TRY(check_input(call, set, index, "v", p->v.data));
  }
  const covey_packing *packing = call->packing;
  if (!packing) return COVEY_OK;
  COVEY_TRY(check_input(call, set, 0, "q_offsets", packing->queries.ends));
  COVEY_TRY(check_input(call, set, 0, "k_offsets", packing->keys.ends));
  return check_input(call, set, 0, "used_keys", packing->used_keys.data);
}

covey_status covey_check_attention_overlaps(const covey_attention_call *call) {
  covey_workspace workspace;
  covey_output_set set;
  const uint64_t outputs_each = call->gradients ? 3 : 2;
  COVEY_TRY(covey_output_set_create(&set, outputs_each * (uint64_t)call->count, &workspace));
  covey_status status =
      call->gradients ? collect_gradients(call, &set) : collect_outputs(call, &set);
  if (status == COVEY_OK) status = check_inputs(call, &set);
  covey_workspace_release(&workspace);
  return status;
}
