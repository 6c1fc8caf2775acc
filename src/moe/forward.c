/* Routing, and the expert layer's forward pass, composed once for every back end. */
#include "core/error_flag.h"
#include "core/quantization.h"
#include "moe/lora.h"

covey_status covey_route(covey_context *context, const covey_route_problem *problem,
                         covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_route_problem route;
  COVEY_TRY(covey_read_route(context, problem, &route));
  return context->backend->moe->route(context, &route, COVEY_ROUTE_FOR_CALLER, stream);
}

static bool quantizes(const covey_moe *layer) { return layer->call.options.quantize_activations; }

static covey_status take_tokens(const covey_moe *layer, covey_step_kind kind) {
  const covey_experts_problem *p = &layer->call.problem;
  return covey_take_step(layer,
                         covey_step_of(layer, kind, p->hidden, layer->tokens, p->hidden_size));
}

/* An adapter reads the plain rows, before quantised ones take their place. */
static covey_status gather(const covey_moe *layer) {
  const covey_adapter adapter = covey_gate_up_adapter(layer);
  COVEY_TRY(covey_route_moe(layer, COVEY_ROUTE_FOR_FORWARD));
  if (!quantizes(layer) || adapter.factors.rank) COVEY_TRY(take_tokens(layer, COVEY_GATHER));
  COVEY_TRY(covey_shrink(layer, adapter, layer->tokens));
  return quantizes(layer) ? take_tokens(layer, COVEY_GATHER_QUANTIZED) : COVEY_OK;
}

static covey_status project_tokens(const covey_moe *layer, covey_output to) {
  const covey_experts_problem *p = &layer->call.problem;
  COVEY_TRY(gather(layer));
  COVEY_TRY(covey_project(layer, (covey_projection){.from = covey_input_of(layer->tokens),
                                                    .weights = covey_gate_up_of(layer),
                                                    .bias = p->gate_up_bias,
                                                    .to = to,
                                                    .n = layer->call.projected_width,
                                                    .k = p->hidden_size,
                                                    .offsets_are = COVEY_OFFSETS_SETTLED}));
  return covey_expand(layer, covey_gate_up_adapter(layer), to);
}

static covey_status activate_as(const covey_moe *layer, covey_step_kind kind,
                                covey_output projected) {
  return covey_take_step(layer, covey_step_of(layer, kind, covey_input_of(projected),
                                              layer->activated, layer->call.problem.width));
}

/* In the same order as `gather`. */
static covey_status activate(const covey_moe *layer, covey_output projected) {
  const covey_adapter adapter = covey_down_adapter(layer);
  if (!quantizes(layer) || adapter.factors.rank)
    COVEY_TRY(activate_as(layer, COVEY_ACTIVATE, projected));
  COVEY_TRY(covey_shrink(layer, adapter, layer->activated));
  return quantizes(layer) ? activate_as(layer, COVEY_ACTIVATE_QUANTIZED, projected) : COVEY_OK;
}

static covey_status project_and_combine(const covey_moe *layer, covey_output activated,
                                        covey_offsets_state offsets_are) {
  const covey_experts_problem *p = &layer->call.problem;
  COVEY_TRY(covey_project(layer, (covey_projection){.from = covey_input_of(activated),
                                                    .weights = covey_down_of(layer),
                                                    .bias = p->down_bias,
                                                    .to = layer->tokens,
                                                    .n = p->hidden_size,
                                                    .k = p->width,
                                                    .offsets_are = offsets_are}));
  COVEY_TRY(covey_expand(layer, covey_down_adapter(layer), layer->tokens));
  covey_step combine =
      covey_step_of(layer, COVEY_COMBINE, covey_input_of(layer->tokens), p->out, p->hidden_size);
  combine.weights = p->weights;
  return covey_take_step(layer, combine);
}

static covey_status run_up(const covey_moe *layer) {
  return project_tokens(layer, layer->call.problem.projected);
}

static bool changes_nothing(const covey_experts_options *options) {
  return options->activation == COVEY_IDENTITY && options->gating == COVEY_GATE_NONE &&
         !options->quantize_activations;
}

static covey_status run_down(const covey_moe *layer) {
  const covey_output projected = layer->call.problem.projected;
  COVEY_TRY(covey_route_moe(layer, COVEY_ROUTE_FOR_FORWARD));
  if (changes_nothing(&layer->call.options)) {
    COVEY_TRY(covey_shrink(layer, covey_down_adapter(layer), projected));
    return project_and_combine(layer, projected, COVEY_OFFSETS_GOOD);
  }
  COVEY_TRY(activate(layer, projected));
  return project_and_combine(layer, layer->activated, COVEY_OFFSETS_SETTLED);
}

static covey_status run_composed(const covey_moe *layer) {
  COVEY_TRY(project_tokens(layer, layer->projected));
  COVEY_TRY(activate(layer, layer->projected));
  return project_and_combine(layer, layer->activated, COVEY_OFFSETS_SETTLED);
}

static covey_quantized quantized_of(covey_weights weights) {
  if (!weights.quantization) return (covey_quantized){0};
  const covey_stack_input w = weights.stack;
  const covey_quantization stored = covey_transposed_quantization(weights.quantization);
  return covey_quantized_of((covey_input){w.data, w.col_stride, w.row_stride}, w.expert_stride,
                            &stored);
}

static covey_fused_moe fused_moe_of(const covey_moe *layer) {
  const covey_experts_options *options = &layer->call.options;
  return (covey_fused_moe){.dtype = options->dtype,
                           .weights_dtype = options->weights_dtype,
                           .gate = covey_gate_of(layer),
                           .problem = layer->call.problem,
                           .offsets = layer->route.offsets,
                           .order = layer->route.order,
                           .activated = layer->activated,
                           .gate_up = quantized_of(covey_gate_up_of(layer)),
                           .down = quantized_of(covey_down_of(layer)),
                           .quantizes_activations = quantizes(layer),
                           .tokens = layer->tokens};
}

static int64_t larger_rank(const covey_moe *layer) {
  const int64_t first = layer->call.options.gate_up_lora.rank,
                second = layer->call.options.down_lora.rank;
  return first > second ? first : second;
}

static covey_fusion fusion_of(const covey_context *context, const covey_moe *layer) {
  if (!context->backend->moe->choose_fusion || larger_rank(layer)) return COVEY_COMPOSED;
  const covey_fused_moe fused = fused_moe_of(layer);
  return context->backend->moe->choose_fusion(context, &fused);
}

static covey_status run_fused(const covey_moe *layer, covey_fusion fusion) {
  const covey_fused_moe fused = fused_moe_of(layer);
  return layer->context->backend->moe->run_fused(layer->context, fusion, &fused, layer->stream);
}

static covey_status run_with_fused_gate(const covey_moe *layer) {
  COVEY_TRY(covey_route_moe(layer, COVEY_ROUTE_FOR_FORWARD));
  if (quantizes(layer)) COVEY_TRY(take_tokens(layer, COVEY_GATHER_QUANTIZED));
  COVEY_TRY(run_fused(layer, COVEY_FUSED_GATE));
  return project_and_combine(layer, layer->activated, COVEY_OFFSETS_SETTLED);
}

static covey_status run_few_tokens(const covey_moe *layer) {
  return run_fused(layer, COVEY_FEW_TOKENS);
}

covey_status covey_experts(covey_context *context, const covey_experts_options *options,
                           const covey_experts_problem *problem, covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_moe layer = {.context = context, .stream = stream};
  COVEY_TRY(covey_read_moe(context, COVEY_WHOLE_MOE, options, problem, NULL, &layer.call));
  if (layer.call.problem.choices.tokens == 0) return COVEY_OK;
  const covey_fusion fusion = fusion_of(context, &layer);
  covey_scratch_cols cols = {.activated = layer.call.problem.width, .shrunk = larger_rank(&layer)};
  if (fusion == COVEY_FEW_TOKENS) return covey_with_scratch(&layer, cols, run_few_tokens);
  cols.tokens = layer.call.problem.hidden_size;
  if (fusion == COVEY_FUSED_GATE) return covey_with_scratch(&layer, cols, run_with_fused_gate);
  cols.projected = layer.call.projected_width;
  return covey_with_scratch(&layer, cols, run_composed);
}

covey_status covey_experts_explain(const covey_context *context,
                                   const covey_experts_options *options,
                                   const covey_experts_problem *problem, const char **path) {
  static const char *const names[] = {[COVEY_COMPOSED] = "composed",
                                      [COVEY_FUSED_GATE] = "fused_gate",
                                      [COVEY_FEW_TOKENS] = "few_tokens"};
  covey_moe layer = {0};
  COVEY_TRY(covey_read_moe(context, COVEY_WHOLE_MOE, options, problem, NULL, &layer.call));
  if (!path) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "path is null");
  *path = layer.call.problem.choices.tokens ? names[fusion_of(context, &layer)] : COVEY_NO_KERNEL;
  return COVEY_OK;
}

covey_status covey_experts_up(covey_context *context, const covey_experts_options *options,
                              const covey_experts_problem *problem, covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_moe layer = {.context = context, .stream = stream};
  COVEY_TRY(covey_read_moe(context, COVEY_UP, options, problem, NULL, &layer.call));
  const covey_scratch_cols cols = {.tokens = layer.call.problem.hidden_size,
                                   .shrunk = larger_rank(&layer)};
  layer.is_rehearsed = cols.shrunk > 0; /* Two products then write `projected`. */
  return covey_with_scratch(&layer, cols, run_up);
}

covey_status covey_experts_down(covey_context *context, const covey_experts_options *options,
                                const covey_experts_problem *problem, covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_moe layer = {.context = context, .stream = stream};
  COVEY_TRY(covey_read_moe(context, COVEY_DOWN, options, problem, NULL, &layer.call));
  const covey_experts_problem *p = &layer.call.problem;
  const covey_scratch_cols cols = {.tokens = p->hidden_size,
                                   .activated = changes_nothing(&layer.call.options) ? 0 : p->width,
                                   .shrunk = larger_rank(&layer)};
  return covey_with_scratch(&layer, cols, run_down);
}
