#include "core/quantization.h"

#define REFUSE(index, ...) COVEY_FAIL_PROBLEM(index, COVEY_INVALID_ARGUMENT, __VA_ARGS__)

static covey_status check_scales(int64_t index, const char *field, const char *member,
                                 const covey_scales *scales) {
  if (!scales->data) return COVEY_OK;
  if ((unsigned)scales->type > COVEY_SCALE_E8M0) {
    return REFUSE(index, "%s.%s.type is %d, which is no covey_scale_type", field, member,
                  (int)scales->type);
  }
  if (scales->block_rows >= 0 && scales->block_cols >= 0) return COVEY_OK;
  return REFUSE(index,
                "%s.%s has blocks of %" PRId64 " by %" PRId64
                "; a side must be positive, or 0 for the whole side",
                field, member, scales->block_rows, scales->block_cols);
}

static covey_status check_fields(int64_t index, const char *field, const covey_quantization *q) {
  if ((unsigned)q->element > COVEY_INT4)
    return REFUSE(index, "%s.element is %d, which is no covey_element", field, (int)q->element);
  if ((unsigned)q->pairing > COVEY_PAIRED_ROWS)
    return REFUSE(index, "%s.pairing is %d, which is no covey_pairing", field, (int)q->pairing);
  int64_t reserved = q->scales.reserved | q->global_scales.reserved;
  for (size_t at = 0; at < sizeof q->reserved / sizeof *q->reserved; ++at)
    reserved |= q->reserved[at];
  if (reserved) return REFUSE(index, "%s has a reserved field that is not zero", field);
  COVEY_TRY(check_scales(index, field, "scales", &q->scales));
  return check_scales(index, field, "global_scales", &q->global_scales);
}

static bool pairs(const covey_quantization *q, covey_pairing side) {
  return covey_element_bits(q->element) == 4 && q->pairing == side;
}

static covey_status check_sides(int64_t index, const covey_quantized_operand *x,
                                covey_dtype dtype) {
  const covey_array named = {.names = &x->names->arrays[0]};
  if (!covey_dtype_is_half(dtype)) {
    return COVEY_FAIL_IN(language, COVEY_UNSUPPORTED,
                         "%s is quantised, so the other inputs must be f16 or bf16, not %s",
                         covey_subject(language, index, "", &named).text, covey_dtype_name(dtype));
  }
  if (x->rows > COVEY_MAX_QUANTIZED_SIDE || x->cols > COVEY_MAX_QUANTIZED_SIDE) {
    return COVEY_FAIL_IN(language, COVEY_UNSUPPORTED,
                         "%s is %" PRId64 " by %" PRId64 "; the limit for a quantised side is 2^30",
                         covey_subject(language, index, "", &named).text, x->rows, x->cols);
  }
  const bool by_rows = x->quantization->pairing == COVEY_PAIRED_ROWS;
  const int64_t paired = by_rows ? x->rows : x->cols;
  if (covey_element_bits(x->quantization->element) == 8 || paired % 2 == 0) return COVEY_OK;
  return COVEY_FAIL_IN(
      language, COVEY_INVALID_ARGUMENT,
      "%s has %" PRId64 " %s; two 4-bit elements share a byte, so that must be even",
      covey_subject(language, index, "", &named).text, paired, by_rows ? "rows" : "columns");
}

/* It holds bytes, until its user says otherwise. */
static covey_array array_of(const covey_quantized_operand *x, int which, covey_stack_input stack,
                            int64_t rows, int64_t cols) {
  const covey_array matrix = {.names = &x->names->arrays[which],
                              .data = stack.data,
                              .rank = 2,
                              .lengths = {rows, cols, 1, 1},
                              .strides = {stack.row_stride, stack.col_stride},
                              .holds_integers = true,
                              .role = x->is_read ? COVEY_READ : COVEY_UNUSED};
  return x->is_stack ? covey_stack_of(matrix, x->groups, stack.expert_stride) : matrix;
}

static covey_array scales_of(const covey_quantized_operand *x, int which, const covey_scales *s) {
  static const covey_dtype dtypes[COVEY_SCALE_E8M0 + 1] = {[COVEY_SCALE_F32] = COVEY_F32,
                                                           [COVEY_SCALE_BF16] = COVEY_BF16,
                                                           [COVEY_SCALE_F16] = COVEY_F16};
  if (!s->data) return (covey_array){.role = COVEY_UNUSED};
  covey_array array = array_of(
      x, which, (covey_stack_input){s->data, s->group_stride, s->row_stride, s->col_stride},
      covey_ceil_div(x->rows, covey_block_side_of(s->block_rows).length),
      covey_ceil_div(x->cols, covey_block_side_of(s->block_cols).length));
  array.dtype = dtypes[s->type];
  array.holds_integers = array.dtype == COVEY_DTYPE_DEFAULT;
  return array;
}

void covey_describe_quantized(const covey_quantized_operand *operand, covey_array *arrays) {
  const covey_quantization *q = operand->quantization;
  arrays[0] = array_of(operand, 0, operand->bytes, operand->rows >> pairs(q, COVEY_PAIRED_ROWS),
                       operand->cols >> pairs(q, COVEY_PAIRED_COLS));
  arrays[1] = scales_of(operand, 1, &q->scales);
  arrays[2] = scales_of(operand, 2, &q->global_scales);
}

covey_status covey_check_quantized(int64_t index, const covey_quantized_operand *operand,
                                   covey_dtype dtype) {
  COVEY_TRY(check_fields(index, operand->names->field, operand->quantization));
  COVEY_TRY(check_sides(index, operand, dtype));
  covey_array arrays[COVEY_QUANTIZED_ARRAYS];
  covey_describe_quantized(operand, arrays);
  for (int at = 0; at < COVEY_QUANTIZED_ARRAYS; ++at)
    COVEY_TRY(covey_check_array(index, arrays[at]));
  return COVEY_OK;
}
