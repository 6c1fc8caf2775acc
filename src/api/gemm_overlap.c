/* Finds a product's outputs that start where another matrix of the list does. */
#include "api/gemm_check.h"
#include "api/output_set.h"

static covey_status refuse(const covey_gemm_call *call, covey_output_member output,
                           const void *other, const char *name, const char *detail) {
  const size_t size = sizeof *call->problems;
  return covey_refuse_overlap(covey_index_of(output, call->problems, size), "D",
                              covey_index_of(other, call->problems, size), name, *output, detail);
}

static covey_status collect_outputs(const covey_gemm_call *call, covey_output_set *set) {
  for (int64_t index = 0; index < call->count; ++index) {
    const covey_gemm_problem *p = &call->problems[index];
    if (!covey_has_output(p)) continue;
    const covey_output_member earlier = covey_add_output(set, &p->d.data);
    if (earlier) return refuse(call, &p->d.data, earlier, "D", "");
  }
  return COVEY_OK;
}

static inline covey_status check_input(const covey_gemm_call *call, const covey_output_set *set,
                                       const covey_gemm_problem *p, const covey_input *input,
                                       const char *name) {
  const covey_output_member output = covey_output_at(set, input->data);
  if (!output) return COVEY_OK;
  const bool is_own_addend = output == &p->d.data && (input == &p->c || input == &p->bias);
  if (!is_own_addend) return refuse(call, output, p, name, "");
  /* In place is safe only if each element is read by whoever then writes it. */
  const bool same_strides = (p->m == 1 || input->row_stride == p->d.row_stride) &&
                            (p->n == 1 || input->col_stride == p->d.col_stride);
  if (!same_strides) return refuse(call, output, p, name, ", with different strides");
  if (input == &p->bias && call->dtypes.bias != call->dtypes.out) {
    return refuse(call, output, p, name, ", with different dtypes");
  }
  return COVEY_OK;
}

static covey_status check_inputs(const covey_gemm_call *call, const covey_output_set *set) {
  for (int64_t index = 0; index < call->count; ++index) {
    const covey_gemm_problem *p = &call->problems[index];
    if (!covey_has_output(p)) continue;
    if (p->k > 0) { /* Even with alpha = 0: it is a mistake whatever the scalars are today. */
      COVEY_TRY(check_input(call, set, p, &p->a, "A"));
      COVEY_TRY(check_input(call, set, p, &p->b, "B"));
    }
    if (p->beta != 0) COVEY_TRY(check_input(call, set, p, &p->c, "C"));
    COVEY_TRY(check_input(call, set, p, &p->bias, "bias"));
  }
  return COVEY_OK;
}

covey_status covey_check_overlaps(const covey_gemm_call *call) {
  covey_workspace workspace;
  covey_output_set set;
  COVEY_TRY(covey_output_set_create(&set, (uint64_t)call->count, &workspace));
  covey_status status = collect_outputs(call, &set);
  if (status == COVEY_OK) status = check_inputs(call, &set);
  covey_workspace_release(&workspace);
  return status;
}
