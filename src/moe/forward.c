/* Routing, and the expert layer's forward pass, composed once for every back end. */
#include "core/error_flag.h"
#include "core/quantization.h"
#include "moe/lora.h"
#include "moe/slabs.h"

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
  const covey_experts_problem *p = &layer->call.problem;
  const covey_adapter adapter = covey_gate_up_adapter(layer);
  COVEY_TRY(covey_route_moe(layer, COVEY_ROUTE_FOR_FORWARD));
  if (!quantizes(layer) || adapter.factors.rank)
    COVEY_TRY(covey_gather(layer, p->hidden, p->hidden_size));
  COVEY_TRY(covey_shrink(layer, adapter, covey_gathered(layer, p->hidden)));
  return quantizes(layer) ? take_tokens(layer, COVEY_GATHER_QUANTIZED) : COVEY_OK;
}

static covey_status project_tokens(const covey_moe *layer, covey_output to) {
  const covey_experts_problem *p = &layer->call.problem;
  COVEY_TRY(gather(layer));
  COVEY_TRY(covey_project(layer, (covey_projection){.from = covey_gathered(layer, p->hidden),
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
  COVEY_TRY(covey_shrink(layer, adapter, covey_rows_in(layer->activated)));
  return quantizes(layer) ? activate_as(layer, COVEY_ACTIVATE_QUANTIZED, projected) : COVEY_OK;
}

/* With an adapter the stacks are mostly frozen, and a training step's peak is then here. */
static int64_t second_slab_cols(const covey_moe_call *call) {
  const bool has_slabs = call->options.down_lora.rank && !call->options.down_quantization;
  return has_slabs ? covey_slab_cols(call) : call->problem.hidden_size;
}

/* Then `out` is written in parts, so the pass is rehearsed. */
static bool has_several_slabs(const covey_moe_call *call) {
  return second_slab_cols(call) < call->problem.hidden_size;
}

static covey_status project_and_combine_slab(const covey_moe *layer, covey_projection projection,
                                             int64_t first) {
  const covey_moe_call *call = &layer->call;
  covey_adapter adapter = covey_down_adapter(layer);
  covey_stack_input *down = &projection.weights.stack, *b = &adapter.factors.b;
  covey_output out = call->problem.out;
  down->data = covey_slab_at(call, down->data, down->row_stride, first);
  b->data = covey_slab_at(call, adapter.factors.rank ? b->data : NULL, b->row_stride, first);
  projection.bias.data =
      covey_slab_at(call, projection.bias.data, projection.bias.col_stride, first);
  out.data = covey_slab_at(call, out.data, out.col_stride, first);
  adapter.n = projection.n;
  COVEY_TRY(covey_project(layer, projection));
  COVEY_TRY(covey_expand(layer, adapter, layer->tokens));
  covey_step combine =
      covey_step_of(layer, COVEY_COMBINE, covey_input_of(layer->tokens), out, projection.n);
  combine.weights = call->problem.weights;
  return covey_take_step(layer, combine);
}

static covey_status project_and_combine(const covey_moe *layer, covey_output activated,
                                        covey_offsets_state offsets_are) {
  const covey_experts_problem *p = &layer->call.problem;
  const int64_t slab = second_slab_cols(&layer->call);
  for (int64_t first = 0; first < p->hidden_size; first += slab) {
    const covey_projection projection = {.from = covey_rows_in(activated),
                                         .weights = covey_down_of(layer),
                                         .bias = p->down_bias,
                                         .to = layer->tokens,
                                         .n = covey_min(slab, p->hidden_size - first),
                                         .k = p->width,
                                         .offsets_are = offsets_are};
    COVEY_TRY(project_and_combine_slab(layer, projection, first));
  }
  return COVEY_OK;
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
    COVEY_TRY(covey_shrink(layer, covey_down_adapter(layer), covey_rows_in(projected)));
    return project_and_combine(layer, projected, COVEY_OFFSETS_GOOD);
  }
  COVEY_TRY(activate(layer, projected));
  return project_and_combine(layer, layer->activated, COVEY_OFFSETS_SETTLED);
}

/* Whether a first product that gathers can activate too. */
static bool has_plain_gate(const covey_experts_options *options) {
  return options->gating != COVEY_GATE_NONE && !options->gate_up_quantization &&
         !options->gate_up_lora.rank;
}

/* `projected` may be null. */
static covey_status project_and_activate(const covey_moe *layer, covey_output projected) {
  const covey_experts_problem *p = &layer->call.problem;
  COVEY_TRY(covey_route_moe(layer, COVEY_ROUTE_FOR_FORWARD));
  COVEY_TRY(covey_run_gathering(
      layer, (covey_gathering){.kind = COVEY_GATHERING_FORWARD,
                               .step = covey_step_of(layer, COVEY_ACTIVATE, (covey_input){0},
                                                     layer->activated, p->width),
                               .tokens = p->hidden,
                               .n = layer->call.projected_width,
                               .hidden_size = p->hidden_size,
                               .stack = p->gate_up,
                               .bias = p->gate_up_bias,
                               .projected = projected}));
  return covey_shrink(layer, covey_down_adapter(layer), covey_rows_in(layer->activated));
}

static covey_status run_through(const covey_moe *layer, covey_output projected) {
  if (layer->gathers && has_plain_gate(&layer->call.options)) {
    COVEY_TRY(project_and_activate(layer, projected));
  } else {
    COVEY_TRY(project_tokens(layer, projected));
    COVEY_TRY(activate(layer, projected));
  }
  return project_and_combine(layer, layer->activated, COVEY_OFFSETS_SETTLED);
}

static covey_status run_composed(const covey_moe *layer) {
  return run_through(layer, layer->projected);
}

static covey_status run_for_training(const covey_moe *layer) {
  return run_through(layer, layer->call.problem.projected);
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

static covey_status run_fused(const covey_moe *layer, covey_fusion fusion) {
  const covey_fused_moe fused = fused_moe_of(layer);
  return layer->context->backend->moe->run_fused(layer->context, fusion, &fused, layer->stream);
}

static covey_status run_with_fused_gate(const covey_moe *layer) {
  if (layer->gathers) return run_through(layer, (covey_output){0});
  COVEY_TRY(covey_route_moe(layer, COVEY_ROUTE_FOR_FORWARD));
  if (quantizes(layer)) COVEY_TRY(take_tokens(layer, COVEY_GATHER_QUANTIZED));
  COVEY_TRY(run_fused(layer, COVEY_FUSED_GATE));
  return project_and_combine(layer, layer->activated, COVEY_OFFSETS_SETTLED);
}

static covey_status run_few_tokens(const covey_moe *layer) {
  return run_fused(layer, COVEY_FEW_TOKENS);
}

/* Without the projection. */
static covey_scratch_cols whole_cols(const covey_moe *layer) {
  return (covey_scratch_cols){.tokens = layer->gathers ? second_slab_cols(&layer->call)
                                                       : layer->call.problem.hidden_size,
                              .activated = layer->call.problem.width,
                              .shrunk = larger_rank(layer)};
}

/* This also settles whether the layer gathers. */
static covey_fusion fusion_of(covey_moe *layer) {
  const covey_moe_backend *backend = layer->context->backend->moe;
  if (!backend->choose_fusion) return COVEY_COMPOSED;
  const covey_fused_moe fused = fused_moe_of(layer);
  const covey_fusion fusion =
      larger_rank(layer) ? COVEY_COMPOSED : backend->choose_fusion(layer->context, &fused);
  if (fusion != COVEY_COMPOSED) return fusion;
  covey_scratch_cols cols = whole_cols(layer);
  cols.projected = layer->call.projected_width;
  return covey_try_gathering(layer, cols, run_composed) && has_plain_gate(&layer->call.options)
             ? COVEY_FUSED_GATE
             : COVEY_COMPOSED;
}

covey_status covey_experts(covey_context *context, const covey_experts_options *options,
                           const covey_experts_problem *problem, covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_moe layer = {.context = context, .stream = stream};
  COVEY_TRY(covey_read_moe(context, COVEY_WHOLE_MOE, options, problem, NULL, &layer.call));
  if (layer.call.problem.choices.tokens == 0) return COVEY_OK;
  const covey_fusion fusion = fusion_of(&layer);
  covey_scratch_cols cols = whole_cols(&layer);
  if (fusion == COVEY_FEW_TOKENS)
    return covey_with_scratch(&layer, (covey_scratch_cols){.activated = cols.activated},
                              run_few_tokens);
  layer.is_rehearsed = has_several_slabs(&layer.call);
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
  covey_moe layer = {.context = (covey_context *)context}; /* Nothing is launched. */
  COVEY_TRY(covey_read_moe(context, COVEY_WHOLE_MOE, options, problem, NULL, &layer.call));
  if (!path) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "path is null");
  *path = layer.call.problem.choices.tokens ? names[fusion_of(&layer)] : COVEY_NO_KERNEL;
  return COVEY_OK;
}

covey_status covey_experts_for_training(covey_context *context,
                                        const covey_experts_options *options,
                                        const covey_experts_problem *problem, covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_moe layer = {.context = context, .stream = stream, .is_rehearsed = true};
  COVEY_TRY(
      covey_read_moe(context, COVEY_WHOLE_MOE | COVEY_UP, options, problem, NULL, &layer.call));
  covey_try_gathering(&layer, whole_cols(&layer), run_for_training);
  return covey_with_scratch(&layer, whole_cols(&layer), run_for_training);
}

covey_status covey_experts_up(covey_context *context, const covey_experts_options *options,
                              const covey_experts_problem *problem, covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_moe layer = {.context = context, .stream = stream};
  COVEY_TRY(covey_read_moe(context, COVEY_UP, options, problem, NULL, &layer.call));
  covey_scratch_cols cols = {.shrunk = larger_rank(&layer)};
  if (!covey_try_gathering(&layer, cols, run_up)) cols.tokens = layer.call.problem.hidden_size;
  layer.is_rehearsed = cols.shrunk > 0; /* Two products then write `projected`. */
  return covey_with_scratch(&layer, cols, run_up);
}

covey_status covey_experts_down(covey_context *context, const covey_experts_options *options,
                                const covey_experts_problem *problem, covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_moe layer = {.context = context, .stream = stream};
  COVEY_TRY(covey_read_moe(context, COVEY_DOWN, options, problem, NULL, &layer.call));
  const covey_experts_problem *p = &layer.call.problem;
  const covey_scratch_cols cols = {.tokens = second_slab_cols(&layer.call),
                                   .activated = changes_nothing(&layer.call.options) ? 0 : p->width,
                                   .shrunk = larger_rank(&layer)};
  layer.is_rehearsed = has_several_slabs(&layer.call);
  return covey_with_scratch(&layer, cols, run_down);
}
