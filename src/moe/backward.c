/* The expert layer's backward pass, composed once for every back end. It keeps nothing from the
 * forward pass but the projection: routing and gathering again cost little beside their memory. */
#include "core/error_flag.h"
#include "gemm/call.h"
#include "moe/lora.h"
#include "moe/slabs.h"

/* ---- The second half ---- */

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
static covey_step activation_gradients(const covey_moe *layer) {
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
  return step;
}

static covey_rows d_out_rows(const covey_moe *layer) {
  return covey_gathered(layer, layer->call.gradients.d_out);
}

/* Whether the product that makes d_activated takes that step in its epilogue. */
static bool fuses_activation(const covey_moe *layer) {
  const covey_experts_options *options = &layer->call.options;
  return layer->gathers && !options->down_quantization && !options->down_lora.rank &&
         needs_d_activated(&layer->call.gradients);
}

/* The parts of the routing weights' gradient take the place of the scratch's projection. */
static covey_status activate_backward_in_product(const covey_moe *layer) {
  const covey_experts_problem *p = &layer->call.problem;
  return covey_run_gathering(layer, (covey_gathering){.kind = COVEY_GATHERING_BACKWARD,
                                                      .step = activation_gradients(layer),
                                                      .tokens = layer->call.gradients.d_out,
                                                      .n = p->width,
                                                      .hidden_size = p->hidden_size,
                                                      .stack = covey_transposed_stack(p->down),
                                                      .d_weight_parts = layer->projected.data});
}

static covey_status activate_backward(const covey_moe *layer) {
  if (fuses_activation(layer)) return activate_backward_in_product(layer);
  const covey_experts_problem *p = &layer->call.problem;
  const covey_experts_gradients *g = &layer->call.gradients;
  covey_step step = activation_gradients(layer);
  const covey_adapter adapter = covey_down_adapter(layer);
  if (needs_d_activated(g) || adapter.gradients.d_a.data)
    COVEY_TRY(covey_expand_backward(layer, adapter, d_out_rows(layer)));
  if (needs_d_activated(g)) {
    covey_output d_activated = layer->activated;
    d_activated.row_stride /= d_activated_span(layer);
    COVEY_TRY(
        covey_project(layer, (covey_projection){.from = d_out_rows(layer),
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

/* From `d_out`, and the scratch's `activated` and `d_shrunk`. */
static covey_status down_gradient(const covey_moe *layer, covey_rows d_out) {
  const covey_experts_problem *p = &layer->call.problem;
  const covey_rows activated = covey_rows_in(layer->activated);
  COVEY_TRY(covey_lora_backward(layer, covey_down_adapter(layer), d_out, activated));
  if (!layer->call.gradients.d_down.data) return COVEY_OK;
  return covey_weight_gradient(layer, d_out, activated, layer->call.gradients.d_down,
                               p->hidden_size, p->width);
}

static covey_status down_gradient_of_weighted_d_out(const covey_moe *layer) {
  const covey_experts_problem *p = &layer->call.problem;
  const covey_adapter adapter = covey_down_adapter(layer);
  const covey_rows weighted = covey_rows_in(layer->tokens);
  covey_step gather = covey_step_of(layer, COVEY_GATHER, layer->call.gradients.d_out, layer->tokens,
                                    p->hidden_size);
  gather.weights = p->weights;
  COVEY_TRY(covey_take_step(layer, gather));
  if (adapter.gradients.d_a.data) COVEY_TRY(covey_expand_backward(layer, adapter, weighted));
  COVEY_TRY(
      covey_take_step(layer, covey_step_of(layer, COVEY_ACTIVATE, covey_input_of(p->projected),
                                           layer->activated, p->width)));
  return down_gradient(layer, weighted);
}

static covey_status run_down_backward(const covey_moe *layer) {
  const covey_experts_problem *p = &layer->call.problem;
  const covey_experts_gradients *g = &layer->call.gradients;
  const covey_rows d_out = d_out_rows(layer);
  const bool weighs_activated = trains_down(g) && !weighs_d_out(layer);
  COVEY_TRY(covey_route_moe(layer, COVEY_ROUTE_FOR_BACKWARD));
  if (trains_down(g) && !weighs_activated) COVEY_TRY(down_gradient_of_weighted_d_out(layer));
  const bool activates = needs_d_activated(g) || weighs_activated;
  if (activates || g->d_down_bias.data) COVEY_TRY(covey_gather(layer, g->d_out, p->hidden_size));
  if (activates) COVEY_TRY(activate_backward(layer));
  if (weighs_activated) COVEY_TRY(down_gradient(layer, d_out));
  /* Last, since a CPU's first product may still run out of memory. */
  if (!g->d_down_bias.data) return COVEY_OK;
  covey_step sum =
      covey_step_of(layer, COVEY_SUM_ROWS, d_out.matrix, g->d_down_bias, p->hidden_size);
  sum.weights = p->weights;
  sum.sums_tokens = d_out.are_tokens;
  return covey_take_step(layer, sum);
}

static covey_scratch_cols down_cols(const covey_moe *layer) {
  const covey_experts_problem *p = &layer->call.problem;
  const bool trains = trains_down(&layer->call.gradients);
  const int64_t rank = layer->call.options.down_lora.rank;
  covey_scratch_cols cols = {
      .tokens = !layer->gathers || (trains && weighs_d_out(layer)) ? p->hidden_size : 0,
      .activated = d_activated_span(layer) * p->width,
      .shrunk = rank,
      .d_shrunk = rank};
  if (!fuses_activation(layer)) return cols;
  cols.activated = trains ? p->width : 0;
  cols.projected = covey_d_weight_parts(p->width) * (int64_t)sizeof(float) /
                   covey_dtype_size(layer->call.options.dtype);
  return cols;
}

/* ---- The first half ---- */

static bool trains_gate_up(const covey_experts_gradients *g) {
  return g->d_gate_up.data || covey_has_lora_gradients(g->d_gate_up_lora);
}

/* Where the products gather, d_gate_up is written after all of d_hidden, whose rows can therefore
 * lie in its memory. Returns the columns of a slab there, or 0 if it has gaps or is too small. */
static int64_t borrowed_cols(const covey_moe *layer) {
  const covey_moe_call *call = &layer->call;
  const covey_stack_output d = call->gradients.d_gate_up;
  if (!layer->gathers || !d.data) return 0;
  const int64_t cols = call->problem.hidden_size, size = call->projected_width * cols;
  const int64_t experts = call->problem.choices.experts;
  const bool is_dense = (experts == 1 || d.expert_stride == size) &&
                        ((d.col_stride == 1 && d.row_stride == cols) ||
                         (d.row_stride == 1 && d.col_stride == call->projected_width));
  const int64_t rows = covey_choice_count(&call->problem.choices);
  if (!is_dense || rows == 0 || experts * size < rows) return 0;
  const int64_t most = experts * size / rows;
  const int64_t slab = covey_cols_of_slabs(call, covey_ceil_div(cols, most));
  return slab <= most ? slab : 0;
}

/* A quantised stack is not cut, and an adapter's gradients count on whole rows of tokens. */
static int64_t own_slab_cols(const covey_moe *layer) {
  const covey_experts_options *options = &layer->call.options;
  const bool is_whole =
      options->gate_up_quantization || (options->gate_up_lora.rank && !layer->gathers);
  return is_whole ? layer->call.problem.hidden_size : covey_slab_cols(&layer->call);
}

static covey_status hidden_gradient(const covey_moe *layer, covey_output rows, int64_t first,
                                    int64_t cols) {
  const covey_moe_call *call = &layer->call;
  covey_weights gate_up = covey_gate_up_of(layer);
  covey_adapter adapter = covey_gate_up_adapter(layer);
  covey_stack_input *a = &adapter.factors.a;
  covey_output d_hidden = call->gradients.d_hidden;
  gate_up.stack.data = covey_slab_at(call, gate_up.stack.data, gate_up.stack.col_stride, first);
  a->data = covey_slab_at(call, adapter.factors.rank ? a->data : NULL, a->col_stride, first);
  d_hidden.data = covey_slab_at(call, d_hidden.data, d_hidden.col_stride, first);
  adapter.k = cols;
  COVEY_TRY(
      covey_project(layer, (covey_projection){.from = covey_rows_in(call->gradients.d_projected),
                                              .weights = gate_up,
                                              .is_backward = true,
                                              .to = rows,
                                              .n = cols,
                                              .k = call->projected_width}));
  COVEY_TRY(covey_shrink_backward(layer, adapter, rows, COVEY_DTYPE_DEFAULT));
  return covey_take_step(layer,
                         covey_step_of(layer, COVEY_COMBINE, covey_input_of(rows), d_hidden, cols));
}

static covey_status gate_up_gradient(const covey_moe *layer, int64_t first, int64_t cols) {
  const covey_moe_call *call = &layer->call;
  covey_input hidden = call->problem.hidden;
  covey_stack_output d_gate_up = call->gradients.d_gate_up;
  hidden.data = covey_slab_at(call, hidden.data, hidden.col_stride, first);
  d_gate_up.data = covey_slab_at(call, d_gate_up.data, d_gate_up.col_stride, first);
  const covey_rows d_projected = covey_rows_in(call->gradients.d_projected);
  const covey_rows tokens = covey_gathered(layer, hidden);
  COVEY_TRY(covey_gather(layer, hidden, cols));
  COVEY_TRY(covey_lora_backward(layer, covey_gate_up_adapter(layer), d_projected, tokens));
  if (!d_gate_up.data) return COVEY_OK;
  return covey_weight_gradient(layer, d_projected, tokens, d_gate_up, call->projected_width, cols);
}

static covey_status run_up_backward(const covey_moe *layer) {
  const covey_experts_gradients *g = &layer->call.gradients;
  const int64_t hidden_size = layer->call.problem.hidden_size, borrowed = borrowed_cols(layer);
  const int64_t slab = borrowed ? borrowed : own_slab_cols(layer);
  const covey_output rows = borrowed ? (covey_output){g->d_gate_up.data, slab, 1} : layer->tokens;
  COVEY_TRY(covey_route_moe(layer, COVEY_ROUTE_FOR_BACKWARD));
  if (g->d_hidden.data || g->d_gate_up_lora.d_a.data)
    COVEY_TRY(
        covey_expand_backward(layer, covey_gate_up_adapter(layer), covey_rows_in(g->d_projected)));
  for (int64_t first = 0; g->d_hidden.data && first < hidden_size; first += slab)
    COVEY_TRY(hidden_gradient(layer, rows, first, covey_min(slab, hidden_size - first)));
  if (trains_gate_up(g)) {
    const int64_t cols = layer->gathers ? hidden_size : slab;
    int64_t first =
        0; /* One slab at least: with no columns, an adapter's b still has a gradient. */
    do COVEY_TRY(gate_up_gradient(layer, first, covey_min(cols, hidden_size - first)));
    while ((first += cols) < hidden_size);
  }
  if (!g->d_gate_up_bias.data) return COVEY_OK;
  return covey_take_step(layer, covey_step_of(layer, COVEY_SUM_ROWS, covey_input_of(g->d_projected),
                                              g->d_gate_up_bias, layer->call.projected_width));
}

static covey_scratch_cols up_cols(const covey_moe *layer) {
  const int64_t rank = layer->call.options.gate_up_lora.rank;
  const bool has_own_rows =
      !layer->gathers || (layer->call.gradients.d_hidden.data && !borrowed_cols(layer));
  return (covey_scratch_cols){
      .tokens = has_own_rows ? own_slab_cols(layer) : 0, .shrunk = rank, .d_shrunk = rank};
}

covey_status covey_experts_down_backward(covey_context *context,
                                         const covey_experts_options *options,
                                         const covey_experts_problem *problem,
                                         const covey_experts_gradients *gradients,
                                         covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_moe layer = {.context = context, .stream = stream, .is_rehearsed = true};
  COVEY_TRY(covey_read_moe(context, COVEY_DOWN_BACKWARD, options, problem, gradients, &layer.call));
  covey_try_gathering(&layer, down_cols(&layer), run_down_backward);
  return covey_with_scratch(&layer, down_cols(&layer), run_down_backward);
}

covey_status covey_experts_up_backward(covey_context *context, const covey_experts_options *options,
                                       const covey_experts_problem *problem,
                                       const covey_experts_gradients *gradients,
                                       covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_moe layer = {.context = context, .stream = stream, .is_rehearsed = true};
  COVEY_TRY(covey_read_moe(context, COVEY_UP_BACKWARD, options, problem, gradients, &layer.call));
  covey_try_gathering(&layer, up_cols(&layer), run_up_backward);
  return covey_with_scratch(&layer, up_cols(&layer), run_up_backward);
}
