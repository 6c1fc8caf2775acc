#include "moe/check_quantized.h"

#include "core/overlap/overlap.h"
#include "core/quantization.h"
#include "gemm/check_quantized.h"

typedef struct stack_row {
  int operand, gradient;
  covey_quantized_names names;
} stack_row;

#define NAMES(stack)                                                                               \
  {                                                                                                \
    #stack "_quantization", {                                                                      \
      {#stack, #stack, NULL}, {#stack "'s array of scales", #stack ".scales", NULL}, {             \
        #stack "'s array of global scales", #stack ".global_scale", NULL                           \
      }                                                                                            \
    }                                                                                              \
  }

static const stack_row gate_up = {COVEY_MOE_GATE_UP, COVEY_MOE_D_GATE_UP, NAMES(gate_up)};
static const stack_row down = {COVEY_MOE_DOWN, COVEY_MOE_D_DOWN, NAMES(down)};

typedef struct used_arrays {
  covey_array all[COVEY_MOE_OPERANDS + 2 * (COVEY_QUANTIZED_ARRAYS - 1)];
  int count;
} used_arrays;

static_assert(sizeof((used_arrays *)0)->all / sizeof(covey_array) <= COVEY_MOST_OPERANDS,
              "the search for overlaps holds them all");

static bool is_used(const covey_problem_view *view, int operand) {
  return covey_role_of(&covey_moe_rows[operand], view) != COVEY_UNUSED;
}

static covey_status add_stack(const covey_problem_view *view, const stack_row *row,
                              const covey_quantization *quantization, used_arrays *used) {
  if (is_used(view, row->gradient)) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "%s is given, but %s is quantised and has no gradient",
                      covey_moe_rows[row->gradient].names.c, covey_moe_rows[row->operand].names.c);
  }
  const covey_array x = covey_array_of(&covey_moe_rows[row->operand], view);
  const covey_quantized_operand stack = {
      .names = &row->names,
      .quantization = quantization,
      .bytes = {x.data, x.strides[0], x.strides[1], x.strides[2]},
      .groups = x.lengths[0],
      .rows = x.lengths[1],
      .cols = x.lengths[2],
      .is_stack = true,
      .is_read = true};
  COVEY_TRY(covey_check_quantized(COVEY_NOT_IN_A_LIST, &stack, x.dtype));
  covey_describe_quantized(&stack, used->all + used->count);
  used->count += COVEY_QUANTIZED_ARRAYS;
  return COVEY_OK;
}

/* The products would refuse the same, but in their own names and after other launches. */
static covey_status check_for_activations(const covey_problem_view *view, const stack_row *row,
                                          const covey_quantization *q) {
  if (!is_used(view, row->operand)) return COVEY_OK;
  const covey_operand_row *stack = &covey_moe_rows[row->operand];
  if (!q || q->element != COVEY_E4M3) {
    return COVEY_FAIL_OPTION(
        COVEY_UNSUPPORTED,
        "quantize_activations is set, so %s must be e4m3 with scales, as quantize makes it",
        stack->names.c);
  }
  if (q->global_scales.data) {
    return COVEY_FAIL_OPTION(COVEY_UNSUPPORTED,
                             "quantize_activations is set, so %s must have no global scale",
                             stack->names.c);
  }
  const int64_t block = q->scales.block_cols, k = view->sides[stack->sides[2]];
  if (!q->scales.data || block >= k || block % COVEY_LEAST_FP8_BLOCK == 0) return COVEY_OK;
  return COVEY_FAIL_OPTION(COVEY_UNSUPPORTED,
                           "quantize_activations is set, so a block of %s must span all %" PRId64
                           " of its inputs or a multiple of %d, not %" PRId64,
                           stack->names.c, k, COVEY_LEAST_FP8_BLOCK, block);
}

covey_status covey_check_quantized_moe(const covey_problem_view *view,
                                       covey_experts_options *options) {
  if (!is_used(view, gate_up.operand) || !covey_is_quantized(options->gate_up_quantization))
    options->gate_up_quantization = NULL;
  if (!is_used(view, down.operand) || !covey_is_quantized(options->down_quantization))
    options->down_quantization = NULL;

  used_arrays used = {.count = 0};
  for (int at = 0; at < COVEY_MOE_OPERANDS; ++at) {
    if (at == gate_up.operand && options->gate_up_quantization) {
      COVEY_TRY(add_stack(view, &gate_up, options->gate_up_quantization, &used));
    } else if (at == down.operand && options->down_quantization) {
      COVEY_TRY(add_stack(view, &down, options->down_quantization, &used));
    } else if (is_used(view, at)) {
      used.all[used.count] = covey_array_of(&covey_moe_rows[at], view);
      COVEY_TRY(covey_check_array(COVEY_NOT_IN_A_LIST, used.all[used.count++]));
    }
  }
  if (options->quantize_activations) {
    COVEY_TRY(check_for_activations(view, &gate_up, options->gate_up_quantization));
    COVEY_TRY(check_for_activations(view, &down, options->down_quantization));
  }
  return options->fresh_outputs ? COVEY_OK : covey_check_overlaps_among(used.all, used.count);
}
