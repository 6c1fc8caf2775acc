/* Finds an attention's outputs that start where another array of the call does. */
#include "api/attention_check.h"
#include "api/output_set.h"

static int64_t index_of(const covey_attention_call *call, covey_output_member output) {
  return covey_index_of(output, call->problems, sizeof *call->problems);
}

static const char *name_of(const covey_attention_call *call, covey_output_member output) {
  return output == &call->problems[index_of(call, output)].lse.data ? "lse" : "out";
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

static covey_status check_inputs(const covey_attention_call *call, const covey_output_set *set) {
  for (int64_t index = 0; index < call->count; ++index) {
    const covey_attention_problem *p = &call->problems[index];
    if (!covey_attention_has_output(p)) continue;
    if (p->dim > 0) COVEY_TRY(check_input(call, set, index, "q", p->q.data));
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
  COVEY_TRY(covey_output_set_create(&set, 2 * (uint64_t)call->count, &workspace));
  covey_status status = collect_outputs(call, &set);
  if (status == COVEY_OK) status = check_inputs(call, &set);
  covey_workspace_release(&workspace);
  return status;
}
