/* Checks on products whose B may be quantised. */
#include "gemm/check_quantized.h"

#include "core/overlap/overlap.h"

static const covey_quantized_names b_names = {
    "b_quantization",
    {{"B", "b", "B"},
     {"B's array of scales", "b.scales", "the scales of B"},
     {"B's array of global scales", "b.global_scale", "the global scale of B"}}};

covey_quantized_operand covey_quantized_b(const covey_gemm_problem *p,
                                          const covey_quantization *quantization) {
  return (covey_quantized_operand){.names = &b_names,
                                   .quantization = quantization,
                                   .bytes = {p->b.data, 0, p->b.row_stride, p->b.col_stride},
                                   .groups = 1,
                                   .rows = p->k,
                                   .cols = p->n,
                                   .is_read = covey_has_output(p) && covey_has_product(p)};
}

covey_status covey_check_all_but_b(int64_t index, const covey_gemm_problem *p,
                                   covey_dtypes dtypes) {
  covey_gemm_problem others = *p;
  others.b = (covey_input){p->a.data, 0, 0}; /* A is checked first, and then this is sound too. */
  return covey_check_product(index, &others, dtypes);
}

void covey_replace_b(const covey_quantized_operand *b, covey_array *matrices, covey_array *scales) {
  covey_array arrays[COVEY_QUANTIZED_ARRAYS];
  covey_describe_quantized(b, arrays);
  matrices[COVEY_GEMM_B] = arrays[0];
  for (int at = 0; at < COVEY_SCALE_ARRAYS; ++at) scales[at] = arrays[1 + at];
}

static void describe(const void *list, int64_t index, covey_array *arrays) {
  const covey_gemm_list *given = list;
  const covey_gemm_problem *p = &given->call.problems[index];
  const covey_problem_view view = covey_view_of_product(p, given->call.dtypes);
  covey_arrays_of(&covey_gemm_operands, COVEY_GEMM_MATRICES, &view, arrays);
  covey_excuse_in_place(arrays);
  covey_array *scales = arrays + COVEY_GEMM_MATRICES;
  for (int at = 0; at < COVEY_SCALE_ARRAYS; ++at) scales[at] = (covey_array){.role = COVEY_UNUSED};
  if (!covey_is_quantized(&given->b_quantization[index])) return;
  const covey_quantized_operand b = covey_quantized_b(p, &given->b_quantization[index]);
  covey_replace_b(&b, arrays, scales);
}

static covey_status check_problem(const covey_gemm_list *list, int64_t index) {
  const covey_gemm_problem *p = &list->call.problems[index];
  if (!covey_is_quantized(&list->b_quantization[index]))
    return covey_check_product(index, p, list->call.dtypes);
  COVEY_TRY(covey_check_all_but_b(index, p, list->call.dtypes));
  const covey_quantized_operand b = covey_quantized_b(p, &list->b_quantization[index]);
  return covey_check_quantized(index, &b, list->call.dtypes.in);
}

static bool has_quantized_b(const covey_gemm_list *list) {
  for (int64_t index = 0; list->b_quantization && index < list->call.count; ++index) {
    if (covey_is_quantized(&list->b_quantization[index])) return true;
  }
  return false;
}

covey_status covey_check_list(covey_gemm_list *list) {
  if (!has_quantized_b(list)) {
    list->b_quantization = NULL;
    return covey_check_plain_list(&list->call);
  }
  for (int64_t index = 0; index < list->call.count; ++index) COVEY_TRY(check_problem(list, index));
  if (list->call.fresh_outputs) return COVEY_OK;
  return covey_check_overlaps(&(covey_call_arrays){
      .call = list,
      .problems = list->call.count,
      .per_problem = COVEY_GEMM_MATRICES + COVEY_SCALE_ARRAYS,
      .most_outputs = covey_count_outputs(&covey_gemm_operands, COVEY_WRITES_D),
      .describe = describe,
      .is_list = true});
}
