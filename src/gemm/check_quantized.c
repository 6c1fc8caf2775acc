/* Checks on products whose B, or A and B, may be quantised. */
#include "gemm/check_quantized.h"

#include "core/overlap/overlap.h"

static const covey_quantized_names a_names = {
    "a_quantization",
    {{"A", "a", "A"},
     {"A's array of scales", "a.scales", "the scales of A"},
     {"A's array of global scales", "a.global_scale", "the global scale of A"}}};

static const covey_quantized_names b_names = {
    "b_quantization",
    {{"B", "b", "B"},
     {"B's array of scales", "b.scales", "the scales of B"},
     {"B's array of global scales", "b.global_scale", "the global scale of B"}}};

covey_factors covey_factors_of(const covey_gemm_problem *p,
                               const covey_quantization *a_quantization,
                               const covey_quantization *b_quantization) {
  const bool is_read = covey_has_output(p) && covey_has_product(p);
  const covey_stack_input a = {p->a.data, 0, p->a.row_stride, p->a.col_stride};
  const covey_stack_input b = {p->b.data, 0, p->b.row_stride, p->b.col_stride};
  return (covey_factors){{&a_names, a_quantization, a, 1, p->m, p->k, .is_read = is_read},
                         {&b_names, b_quantization, b, 1, p->k, p->n, .is_read = is_read}};
}

/* Names one of a factor's arrays. */
static covey_phrase subject(covey_language language, int64_t index,
                            const covey_quantized_operand *x, int array) {
  return covey_subject(language, index, "", &(covey_array){.names = &x->names->arrays[array]});
}

/* What is asked of each factor where both are quantised. */
static covey_status check_recipe(int64_t index, const covey_quantized_operand *x, int64_t block_k,
                                 int64_t k) {
  const covey_quantization *q = x->quantization;
  if (q->element != COVEY_E4M3) {
    return COVEY_FAIL_IN(language, COVEY_UNSUPPORTED,
                         "%s has %s elements; where both operands are quantised, they must be e4m3",
                         subject(language, index, x, 0).text,
                         q->element == COVEY_E2M1 ? "e2m1" : "int4");
  }
  if (q->global_scales.data) {
    return COVEY_FAIL_IN(language, COVEY_UNSUPPORTED,
                         "%s is given; where both operands are quantised, neither may have one",
                         subject(language, index, x, 2).text);
  }
  if (!q->scales.data || block_k >= k || block_k % COVEY_LEAST_FP8_BLOCK == 0) return COVEY_OK;
  return COVEY_FAIL_IN(language, COVEY_UNSUPPORTED,
                       "%s has blocks of %" PRId64 " along K; where both operands are quantised, a "
                       "block must span all %" PRId64 " of K or a multiple of %d",
                       subject(language, index, x, 0).text, block_k, k, COVEY_LEAST_FP8_BLOCK);
}

static covey_status check_both(int64_t index, const covey_factors *factors, covey_dtype dtype) {
  const covey_quantized_operand *a = &factors->a, *b = &factors->b;
  if (!covey_dtype_is_half(dtype)) {
    return COVEY_FAIL_IN(
        language, COVEY_UNSUPPORTED,
        "%s is quantised, so dtype must be f16 or bf16, not %s; out_dtype may be f32",
        subject(language, index, a, 0).text, covey_dtype_name(dtype));
  }
  COVEY_TRY(covey_check_quantized(index, a, dtype));
  if (!covey_is_quantized(b->quantization)) {
    return COVEY_FAIL_IN(language, COVEY_UNSUPPORTED,
                         "%s is quantised, so the other operand must be too",
                         subject(language, index, a, 0).text);
  }
  COVEY_TRY(covey_check_quantized(index, b, dtype));
  COVEY_TRY(check_recipe(index, a, a->quantization->scales.block_cols, a->cols));
  return check_recipe(index, b, b->quantization->scales.block_rows, b->rows);
}

covey_status covey_check_factors(int64_t index, const covey_gemm_problem *p, covey_dtypes dtypes,
                                 const covey_factors *factors) {
  const bool has_plain_a = !covey_is_quantized(factors->a.quantization);
  covey_gemm_problem others = *p;
  others.b = (covey_input){p->a.data, 0, 0}; /* A is checked first, and then this is sound too. */
  if (!has_plain_a) others.alpha = 0;        /* So neither is looked at. */
  COVEY_TRY(covey_check_product(index, &others, dtypes));
  return has_plain_a ? covey_check_quantized(index, &factors->b, dtypes.in)
                     : check_both(index, factors, dtypes.in);
}

static void replace(const covey_quantized_operand *x, covey_array *matrix, covey_array *scales) {
  covey_array arrays[COVEY_QUANTIZED_ARRAYS] = {
      *matrix, {.role = COVEY_UNUSED}, {.role = COVEY_UNUSED}};
  if (covey_is_quantized(x->quantization)) covey_describe_quantized(x, arrays);
  *matrix = arrays[0];
  for (int at = 1; at < COVEY_QUANTIZED_ARRAYS; ++at) scales[at - 1] = arrays[at];
}

void covey_replace_factors(const covey_factors *factors, covey_array *matrices,
                           covey_array *scales) {
  replace(&factors->a, &matrices[COVEY_GEMM_A], scales);
  replace(&factors->b, &matrices[COVEY_GEMM_B], scales + COVEY_SCALE_ARRAYS / 2);
}

static covey_factors listed_factors(const covey_gemm_list *list, int64_t index) {
  return covey_factors_of(&list->call.problems[index],
                          list->a_quantization ? &list->a_quantization[index] : NULL,
                          list->b_quantization ? &list->b_quantization[index] : NULL);
}

static void describe(const void *list, int64_t index, covey_array *arrays) {
  const covey_gemm_list *given = list;
  const covey_problem_view view =
      covey_view_of_product(&given->call.problems[index], given->call.dtypes);
  covey_arrays_of(&covey_gemm_operands, COVEY_GEMM_MATRICES, &view, arrays);
  covey_excuse_in_place(arrays);
  const covey_factors factors = listed_factors(given, index);
  covey_replace_factors(&factors, arrays, arrays + COVEY_GEMM_MATRICES);
}

static covey_status check_problem(const covey_gemm_list *list, int64_t index) {
  const covey_gemm_problem *p = &list->call.problems[index];
  const covey_factors factors = listed_factors(list, index);
  if (covey_is_quantized(factors.a.quantization) || covey_is_quantized(factors.b.quantization))
    return covey_check_factors(index, p, list->call.dtypes, &factors);
  return covey_check_product(index, p, list->call.dtypes);
}

static bool has_quantized(const covey_quantization *each, int64_t count) {
  for (int64_t index = 0; each && index < count; ++index) {
    if (covey_is_quantized(&each[index])) return true;
  }
  return false;
}

covey_status covey_check_list(covey_gemm_list *list) {
  if (!has_quantized(list->a_quantization, list->call.count)) list->a_quantization = NULL;
  if (!has_quantized(list->b_quantization, list->call.count)) list->b_quantization = NULL;
  if (!list->a_quantization && !list->b_quantization) return covey_check_plain_list(&list->call);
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
