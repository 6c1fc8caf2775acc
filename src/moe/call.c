#include "moe/call.h"

#include "core/error_flag.h"
#include "core/options.h"
#include "core/overlap/overlap.h"
#include "moe/check_quantized.h"

enum {
  FIRST_ROUTE_SIZE = 88,
  FIRST_OPTIONS_SIZE = 32,
  FIRST_PROBLEM_SIZE = 288,
  FIRST_GRADIENTS_SIZE = 216
};

/* Of a problem that has only choices. Their number may wrap round until its factors are checked. */
static inline covey_problem_view view_of(const void *problem, const covey_choices *c,
                                         int function) {
  return (covey_problem_view){
      .records = {[COVEY_MOE_RECORD] = problem},
      .sides = {[COVEY_SIDE_TOKENS] = c->tokens,
                [COVEY_SIDE_TOP_K] = c->top_k,
                [COVEY_SIDE_CHOICES] = (int64_t)((uint64_t)c->tokens * (uint64_t)c->top_k),
                [COVEY_SIDE_EXPERTS] = c->experts},
      .uses = function};
}

static inline covey_status check_numbers(const covey_choices *c, const covey_problem_view *view) {
  const covey_operand_row *index = &covey_moe_rows[COVEY_MOE_INDEX];
  COVEY_TRY(covey_check_sides(COVEY_NOT_IN_A_LIST, &covey_moe_operands, view));
  if (c->reserved) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "choices.reserved is not zero");
  return covey_check_indices(&index->names, NULL, index->type_name, c->type);
}

/* Both readers are flattened, so that the tables' rows become constants. */
__attribute__((flatten)) covey_status covey_read_route(const covey_context *context,
                                                       const covey_route_problem *given,
                                                       covey_route_problem *route) {
  if (!context) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "context is null");
  COVEY_TRY(covey_read_sized(given, route, sizeof *route, FIRST_ROUTE_SIZE, "problem",
                             "covey_route_problem"));
  const covey_problem_view view = view_of(route, &route->choices, COVEY_ROUTES);
  COVEY_TRY(check_numbers(&route->choices, &view));
  return covey_check_operands(&covey_route_operands, &view, false);
}

static covey_status read_clamp(covey_experts_options *o) {
  if ((unsigned)o->clamp > COVEY_CLAMP_GPT_OSS) {
    return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT, "clamp is %d, which is no covey_clamp",
                             (int)o->clamp);
  }
  if (o->clamp == COVEY_CLAMP_NONE) {
    if (o->limit == 0) return COVEY_OK;
    return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT, "limit is %g, but there is no clamp",
                             o->limit);
  }
  if (!(o->limit > 0))
    return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT, "limit is %g; it must be above 0", o->limit);
  if (o->gating == COVEY_GATE_NONE)
    return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT, "clamp is set, but the layer has no gating");
  if (o->clamp == COVEY_CLAMP_GPT_OSS && o->activation != COVEY_SILU) {
    return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT,
                             "clamp is gpt-oss's, which goes with no activation but SiLU");
  }
  if (o->dtype == COVEY_F64) return COVEY_OK;
  if ((float)o->limit == 0)
    return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT, "limit is %g, which is 0 in f32", o->limit);
  o->limit = (float)o->limit;
  return COVEY_OK;
}

static covey_status read_options(const covey_experts_options *given, covey_experts_options *o) {
  COVEY_TRY(covey_read_sized(given, o, sizeof *o, FIRST_OPTIONS_SIZE, "options",
                             "covey_experts_options"));
  COVEY_TRY(covey_check_dtype("dtype", o->dtype));
  if (o->weights_dtype == COVEY_DTYPE_DEFAULT) o->weights_dtype = o->dtype;
  COVEY_TRY(covey_check_dtype("weights_dtype", o->weights_dtype));
  if ((unsigned)o->activation > COVEY_IDENTITY) {
    return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT,
                             "activation is %d, which is no covey_activation", (int)o->activation);
  }
  if ((unsigned)o->gating > COVEY_GATE_NONE) {
    return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT, "gating is %d, which is no covey_gating",
                             (int)o->gating);
  }
  if (o->reserved) return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT, "reserved is not zero");
  COVEY_TRY(read_clamp(o));
  COVEY_TRY(covey_check_flag("fresh_outputs", o->fresh_outputs));
  COVEY_TRY(covey_check_flag("quantize_activations", o->quantize_activations));
  return covey_check_flag("allow_tf32", o->allow_tf32);
}

static covey_status check_elements(const char *name, int64_t elements) {
  return covey_check_size(COVEY_NOT_IN_A_LIST, name, elements, COVEY_MAX_OUTPUT_ELEMENTS);
}

/* An adapter counts only if the function reads its stack. Returns the bit that then says so. */
static int adapted(covey_lora *lora, int stack, int function, int bit) {
  if (!(covey_moe_rows[stack].readers & function)) lora->rank = 0;
  return lora->rank ? bit : 0;
}

static covey_status check_lora(const covey_choices *choices, const covey_lora *lora, int64_t n,
                               int64_t k) {
  if (lora->rank == 0) return COVEY_OK;
  const int64_t matrix_size = lora->rank * (n > k ? n : k);
  COVEY_TRY(check_elements("choices * rank", covey_choice_count(choices) * lora->rank));
  COVEY_TRY(check_elements("the size of an adapter's matrix", matrix_size));
  return check_elements("the size of an adapter's stack", choices->experts * matrix_size);
}

/* Each product then keeps within its own limits, so none fails after another has written. */
static covey_status check_products(const covey_moe_call *call) {
  const covey_experts_problem *p = &call->problem;
  const int64_t count = covey_choice_count(&p->choices);
  const int64_t matrix_size = call->projected_width * p->hidden_size;
  COVEY_TRY(check_elements("choices * hidden_size", count * p->hidden_size));
  COVEY_TRY(check_elements("tokens * hidden_size", p->choices.tokens * p->hidden_size));
  COVEY_TRY(check_elements("choices * P", count * call->projected_width));
  COVEY_TRY(check_elements("P * hidden_size", matrix_size));
  COVEY_TRY(check_elements("experts * P * hidden_size", p->choices.experts * matrix_size));
  COVEY_TRY(
      check_lora(&p->choices, &call->options.gate_up_lora, call->projected_width, p->hidden_size));
  return check_lora(&p->choices, &call->options.down_lora, p->hidden_size, p->width);
}

__attribute__((flatten)) covey_status covey_read_moe(const covey_context *context, int function,
                                                     const covey_experts_options *options,
                                                     const covey_experts_problem *problem,
                                                     const covey_experts_gradients *gradients,
                                                     covey_moe_call *call) {
  if (!context) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "context is null");
  covey_experts_problem *p = &call->problem;
  COVEY_TRY(read_options(options, &call->options));
  COVEY_TRY(covey_read_sized(problem, p, sizeof *p, FIRST_PROBLEM_SIZE, "problem",
                             "covey_experts_problem"));
  call->gradients = (covey_experts_gradients){0};
  if (function & (COVEY_UP_BACKWARD | COVEY_DOWN_BACKWARD)) {
    COVEY_TRY(covey_read_sized(gradients, &call->gradients, sizeof call->gradients,
                               FIRST_GRADIENTS_SIZE, "gradients", "covey_experts_gradients"));
    call->options.quantize_activations = 0;
  }
  covey_lora *gate_up_lora = &call->options.gate_up_lora, *down_lora = &call->options.down_lora;
  covey_problem_view view = view_of(p, &p->choices, function);
  view.uses |= adapted(gate_up_lora, COVEY_MOE_GATE_UP, function, COVEY_ADAPTS_GATE_UP) |
               adapted(down_lora, COVEY_MOE_DOWN, function, COVEY_ADAPTS_DOWN);
  view.records[COVEY_MOE_GRADIENTS_RECORD] = &call->gradients;
  view.records[COVEY_MOE_OPTIONS_RECORD] = &call->options;
  view.sides[COVEY_SIDE_GATE_UP_RANK] = gate_up_lora->rank;
  view.sides[COVEY_SIDE_DOWN_RANK] = down_lora->rank;
  view.sides[COVEY_SIDE_HIDDEN] = p->hidden_size;
  view.sides[COVEY_SIDE_WIDTH] = p->width;
  view.dtypes[COVEY_INPUT_DTYPE] = call->options.dtype;
  view.dtypes[COVEY_WEIGHTS_DTYPE] = call->options.weights_dtype;
  COVEY_TRY(check_numbers(&p->choices, &view));
  call->projected_width = covey_projected_width(call->options.gating, p->width);
  view.sides[COVEY_SIDE_PROJECTION] = call->projected_width;
  COVEY_TRY(check_products(call));
  if (call->options.gate_up_quantization || call->options.down_quantization ||
      call->options.quantize_activations)
    return covey_check_quantized_moe(&view, &call->options);
  return covey_check_operands(&covey_moe_operands, &view, call->options.fresh_outputs);
}

covey_status covey_word_moe_fault(int fault, int64_t index, const char *ending) {
  if (fault != COVEY_FAULT_CHOICE && fault != COVEY_FAULT_ROUTE) return COVEY_OK;
  const bool is_in_layer = fault == COVEY_FAULT_CHOICE;
  return COVEY_FAIL(
      COVEY_INVALID_ARGUMENT,
      "choice %" PRId64
      " of an earlier %s had an index below -1 or above the number of experts, so %s%s",
      index, is_in_layer ? "expert layer" : "routing",
      is_in_layer ? "its token's result and the layer's gradients are NaN"
                  : "all its offsets are -1",
      ending);
}
