/* The expert layer's backward pass, composed once for every back end. It keeps nothing from the
 * forward pass but the projection: routing and gathering again cost little beside their memory. */
#include "core/error_flag.h"
#include "gemm/call.h"
#include "moe/lora.h"

enum {
  /* The first half's pass is where a training step holds the most memory. So it takes a large
   * layer's columns in slabs, at the price of reading d_projected once for each. */
  SLAB_BYTES = 128 << 20,
  LEAST_SLAB = 1024,
  SLAB_STEP = 256 /* The widest tile. */
};

static bool needs_d_activated(const covey_experts_gradients *g) {
  return g->d_projected.data || g->d_weights.data;
}

/* Whether down or its adapter gets a gradient. */
static bool trains_down(const covey_experts_gradients *g) {
  return g->d_down.data || covey_has_lora_gradients(g->d_down_lora);
}

/* How many elements of scratch one of d_activated takes. */
static int64_t d_activated_span(const covey_moe *layer) {
  const covey_dtype dtype = layer->call.options.dtype;
  return covey_dtype_size(covey_d_activated_dtype(dtype)) / covey_dtype_size(dtype);
}

/* d_down needs the routing weight in one of its factors. The activation takes it for free. But that
 * product may pass f16's range where the weighted d_out, which plain autograd forms, does not. */
static bool weighs_d_out(const covey_moe *layer) {
  return covey_dtype_has_short_range(layer->call.options.dtype);
}

/* With y = down a + bias, a routing weight's gradient is d_out . y = (d_out down) . a + d_out .
 * bias. So y is not needed, and the weight is applied after the product. */
static covey_status activate_backward(const covey_moe *layer) {
  const covey_experts_problem *p = &layer->call.problem;
  const covey_experts_gradients *g = &layer->call.gradients;
  covey_step step = covey_step_of(layer, COVEY_ACTIVATE_BACKWARD, covey_input_of(p->projected),
                                  g->d_projected, p->width);
  step.weights = p->weights;
  step.gradients.d_weights = g->d_weights;
  if (trains_down(g) && !weighs_d_out(layer)) step.gradients.weighted = layer->activated;
  if (g->d_weights.data && p->down_bias.data) {
    step.gradients.d_out = g->d_out;
    step.gradients.down_bias = p->down_bias;
    step.gradients.hidden_size = p->hidden_size;
  }
  const covey_adapter adapter = covey_down_adapter(layer);
  if (needs_d_activated(g) || adapter.gradients.d_a.data)
    COVEY_TRY(covey_expand_backward(layer, adapter, layer->tokens));
  if (needs_d_activated(g)) {
    covey_output d_activated = layer->activated;
    d_activated.row_stride /= d_activated_span(layer);
    COVEY_TRY(
        covey_project(layer, (covey_projection){.from = covey_input_of(layer->tokens),
                                                .weights = covey_down_of(layer),
                                                .is_backward = true,
                                                .to = d_activated,
                                                .n = p->width,
                                                .k = p->hidden_size,
                                                .to_dtype = covey_d_activated_dtype(step.dtype)}));
    COVEY_TRY(
        covey_shrink_backward(layer, adapter, d_activated, covey_d_activated_dtype(step.dtype)));
    step.gradients.d_activated = covey_input_of(d_activated);
  }
  return covey_take_step(layer, step);
}

static covey_status gather_d_out(const covey_moe *layer, covey_input weights) {
  covey_step step = covey_step_of(layer, COVEY_GATHER, layer->call.gradients.d_out, layer->tokens,
                                  layer->call.problem.hidden_size);
  step.weights = weights;
  return covey_take_step(layer, step);
}

/* From the two factors in scratch, and `d_shrunk`. */
static covey_status down_gradient(const covey_moe *layer) {
  const covey_experts_problem *p = &layer->call.problem;
  COVEY_TRY(covey_lora_backward(layer, covey_down_adapter(layer), layer->tokens, layer->activated));
  if (!layer->call.gradients.d_down.data) return COVEY_OK;
  return covey_weight_gradient(layer, covey_input_of(layer->tokens),
                               covey_input_of(layer->activated), layer->call.gradients.d_down,
                               p->hidden_size, p->width);
}

static covey_status down_gradient_of_weighted_d_out(const covey_moe *layer) {
  const covey_experts_problem *p = &layer->call.problem;
  const covey_adapter adapter = covey_down_adapter(layer);
  COVEY_TRY(gather_d_out(layer, p->weights));
  if (adapter.gradients.d_a.data) COVEY_TRY(covey_expand_backward(layer, adapter, layer->tokens));
  COVEY_TRY(
      covey_take_step(layer, covey_step_of(layer, COVEY_ACTIVATE, covey_input_of(p->projected),
                                           layer->activated, p->width)));
  return down_gradient(layer);
}

static covey_status run_down_backward(const covey_moe *layer) {
  const covey_experts_problem *p = &layer->call.problem;
  const covey_experts_gradients *g = &layer->call.gradients;
  const bool weighs_activated = trains_down(g) && !weighs_d_out(layer);
  COVEY_TRY(covey_route_moe(layer, COVEY_ROUTE_FOR_BACKWARD));
  if (trains_down(g) && !weighs_activated) COVEY_TRY(down_gradient_of_weighted_d_out(layer));
  const bool activates = needs_d_activated(g) || weighs_activated;
  if (activates || g->d_down_bias.data) COVEY_TRY(gather_d_out(layer, (covey_input){0}));
  if (activates) COVEY_TRY(activate_backward(layer));
  if (weighs_activated) COVEY_TRY(down_gradient(layer));
  /* Last, since a CPU's first product may still run out of memory. */
  if (!g->d_down_bias.data) return COVEY_OK;
  covey_step sum = covey_step_of(layer, COVEY_SUM_ROWS, covey_input_of(layer->tokens),
                                 g->d_down_bias, p->hidden_size);
  sum.weights = p->weights;
  return covey_take_step(layer, sum);
}

static int64_t slab_cols(const covey_moe_call *call) {
  const int64_t cols = call->problem.hidden_size;
  /* Such a stack is frozen, or nearly always so, and its gradient then takes no memory. An
   * adapter's products also count on whole rows. */
  if (call->options.gate_up_quantization || call->options.gate_up_lora.rank) return cols;
  const int64_t bytes =
      covey_choice_count(&call->problem.choices) * cols * covey_dtype_size(call->options.dtype);
  const int64_t slabs = covey_min(covey_ceil_div(bytes, SLAB_BYTES), cols / LEAST_SLAB);
  return slabs > 1 ? covey_ceil_div(cols, slabs * SLAB_STEP) * SLAB_STEP : cols;
}

/* Null stays null. */
static void *from_col(const covey_moe *layer, const void *data, int64_t col_stride, int64_t col) {
  return (void *)covey_element_of((covey_input){data, 0, col_stride}, layer->call.options.dtype, 0,
                                  0, col);
}

static covey_status hidden_gradient(const covey_moe *layer, int64_t first, int64_t cols) {
  covey_weights gate_up = covey_gate_up_of(layer);
  covey_output d_hidden = layer->call.gradients.d_hidden;
  gate_up.stack.data = from_col(layer, gate_up.stack.data, gate_up.stack.col_stride, first);
  d_hidden.data = from_col(layer, d_hidden.data, d_hidden.col_stride, first);
  COVEY_TRY(covey_project(
      layer, (covey_projection){.from = covey_input_of(layer->call.gradients.d_projected),
                                .weights = gate_up,
                                .is_backward = true,
                                .to = layer->tokens,
                                .n = cols,
                                .k = layer->call.projected_width}));
  COVEY_TRY(covey_shrink_backward(layer, covey_gate_up_adapter(layer), layer->tokens,
                                  COVEY_DTYPE_DEFAULT));
  return covey_take_step(
      layer, covey_step_of(layer, COVEY_COMBINE, covey_input_of(layer->tokens), d_hidden, cols));
}

static covey_status gate_up_gradient(const covey_moe *layer, int64_t first, int64_t cols) {
  covey_input hidden = layer->call.problem.hidden;
  covey_stack_output d_gate_up = layer->call.gradients.d_gate_up;
  hidden.data = from_col(layer, hidden.data, hidden.col_stride, first);
  d_gate_up.data = from_col(layer, d_gate_up.data, d_gate_up.col_stride, first);
  COVEY_TRY(
      covey_take_step(layer, covey_step_of(layer, COVEY_GATHER, hidden, layer->tokens, cols)));
  COVEY_TRY(covey_lora_backward(layer, covey_gate_up_adapter(layer),
                                layer->call.gradients.d_projected, layer->tokens));
  if (!d_gate_up.data) return COVEY_OK;
  return covey_weight_gradient(layer, covey_input_of(layer->call.gradients.d_projected),
                               covey_input_of(layer->tokens), d_gate_up,
                               layer->call.projected_width, cols);
}

static covey_status run_up_backward(const covey_moe *layer) {
  const covey_experts_gradients *g = &layer->call.gradients;
  const int64_t hidden_size = layer->call.problem.hidden_size, slab = slab_cols(&layer->call);
  COVEY_TRY(covey_route_moe(layer, COVEY_ROUTE_FOR_BACKWARD));
  if (g->d_hidden.data || g->d_gate_up_lora.d_a.data)
    COVEY_TRY(covey_expand_backward(layer, covey_gate_up_adapter(layer), g->d_projected));
  for (int64_t first = 0; first < hidden_size; first += slab) {
    const int64_t cols = covey_min(slab, hidden_size - first);
    if (g->d_hidden.data) COVEY_TRY(hidden_gradient(layer, first, cols));
    if (g->d_gate_up.data || covey_has_lora_gradients(g->d_gate_up_lora))
      COVEY_TRY(gate_up_gradient(layer, first, cols));
  }
  /* With no columns the loop has not run, but b still has a gradient, of zeros. */
  if (hidden_size == 0)
    COVEY_TRY(
        covey_lora_backward(layer, covey_gate_up_adapter(layer), g->d_projected, layer->tokens));
  if (!g->d_gate_up_bias.data) return COVEY_OK;
  return covey_take_step(layer, covey_step_of(layer, COVEY_SUM_ROWS, covey_input_of(g->d_projected),
                                              g->d_gate_up_bias, layer->call.projected_width));
}

covey_status covey_experts_down_backward(covey_context *context,
                                         const covey_experts_options *options,
                                         const covey_experts_problem *problem,
                                         const covey_experts_gradients *gradients,
                                         covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_moe layer = {.context = context, .stream = stream, .is_rehearsed = true};
  COVEY_TRY(covey_read_moe(context, COVEY_DOWN_BACKWARD, options, problem, gradients, &layer.call));
  const covey_scratch_cols cols = {.tokens = layer.call.problem.hidden_size,
                                   .activated = d_activated_span(&layer) * layer.call.problem.width,
                                   .shrunk = layer.call.options.down_lora.rank,
                                   .d_shrunk = layer.call.options.down_lora.rank};
  return covey_with_scratch(&layer, cols, run_down_backward);
}

covey_status covey_experts_up_backward(covey_context *context, const covey_experts_options *options,
                                       const covey_experts_problem *problem,
                                       const covey_experts_gradients *gradients,
                                       covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_moe layer = {.context = context, .stream = stream, .is_rehearsed = true};
  COVEY_TRY(covey_read_moe(context, COVEY_UP_BACKWARD, options, problem, gradients, &layer.call));
  const int64_t rank = layer.call.options.gate_up_lora.rank;
  const covey_scratch_cols cols = {
      .tokens = slab_cols(&layer.call), .shrunk = rank, .d_shrunk = rank};
  return covey_with_scratch(&layer, cols, run_up_backward);
}
