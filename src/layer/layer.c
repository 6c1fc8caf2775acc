#include "layer/layer.h"

#include "api/ragged.h"

/* Scratch rows start on whole cache lines, and suit TMA. */
static int64_t padded(int64_t length) { return covey_ceil_div(length, 64) * 64; }

covey_status covey_with_scratch(covey_layer *layer, covey_scratch_cols cols,
                                covey_layer_work *work) {
  const covey_choices *choices = &layer->call.problem.choices;
  const int64_t rows = covey_choice_count(choices);
  const int64_t col_bytes = rows * covey_dtype_size(layer->call.options.dtype);
  /* Never 0, so that an allocator has no reason to return null. */
  const int64_t indices = padded(choices->experts + 1) + 2 * padded(rows);
  const int64_t bytes =
      indices * (int64_t)sizeof(int32_t) +
      col_bytes * (padded(cols.tokens) + padded(cols.projected) + padded(cols.activated));
  const covey_backend_functions *backend = layer->context->backend;
  char *scratch = NULL;
  COVEY_TRY(backend->allocate(layer->context, (size_t)bytes, layer->stream, &scratch));

  int32_t *order = (int32_t *)scratch, *offsets = order + 2 * padded(rows);
  layer->route =
      (covey_route_problem){sizeof layer->route, *choices, offsets, order, order + padded(rows)};
  char *next = (char *)(order + indices);
  layer->tokens = (covey_output){next, padded(cols.tokens), 1};
  next += col_bytes * padded(cols.tokens);
  layer->projected = (covey_output){next, padded(cols.projected), 1};
  next += col_bytes * padded(cols.projected);
  layer->activated = (covey_output){next, padded(cols.activated), 1};
  return backend->release(layer->context, scratch, layer->stream, work(layer));
}

covey_status covey_route_layer(const covey_layer *layer, covey_route_use use) {
  return layer->context->backend->route(layer->context, &layer->route, use, layer->stream);
}

covey_step covey_step_of(const covey_layer *layer, covey_step_kind kind, covey_input from,
                         covey_output to, int64_t cols) {
  const covey_experts_options *options = &layer->call.options;
  return (covey_step){.kind = kind,
                      .dtype = options->dtype,
                      .weights_dtype = options->weights_dtype,
                      .gate = {options->activation, options->gating},
                      .route = layer->route,
                      .cols = cols,
                      .from = from,
                      .to = to};
}

covey_status covey_take_step(const covey_layer *layer, covey_step step) {
  return layer->context->backend->step(layer->context, &step, layer->stream);
}

static covey_status multiply(const covey_layer *layer, covey_cut cut, covey_gemm_problem whole,
                             covey_group_strides strides, covey_dtype out_dtype) {
  const covey_gemm_options options = {.size = sizeof options,
                                      .dtype = layer->call.options.dtype,
                                      .out_dtype = out_dtype,
                                      .allow_tf32 = (int32_t)layer->call.options.allow_tf32,
                                      .fresh_outputs = 1 /* The layer's own check covers them. */};
  const covey_ragged_problem problem = {.size = sizeof problem,
                                        .whole = whole,
                                        .group_strides = strides,
                                        .groups = layer->route.choices.experts,
                                        .offsets = layer->route.offsets,
                                        .cut = cut};
  return covey_inner_gemm_ragged(layer->context, &options, &problem, layer->stream);
}

covey_status covey_project(const covey_layer *layer, covey_projection p) {
  const covey_gemm_problem whole = {
      .m = covey_choice_count(&layer->route.choices),
      .n = p.n,
      .k = p.k,
      .a = p.from,
      .b = {p.weights.data, p.weights.col_stride, p.weights.row_stride},
      .bias = {p.bias.data, 0, p.bias.col_stride},
      .d = p.to,
      .alpha = 1};
  return multiply(layer, COVEY_CUT_M, whole,
                  (covey_group_strides){.b = p.weights.expert_stride, .bias = p.bias.row_stride},
                  p.to_dtype);
}

covey_status covey_weight_gradient(const covey_layer *layer, covey_input d_to, covey_input from,
                                   covey_stack_output d_weights, int64_t n, int64_t k) {
  const covey_gemm_problem whole = {
      .m = n,
      .n = k,
      .k = covey_choice_count(&layer->route.choices),
      .a = {d_to.data, d_to.col_stride, d_to.row_stride},
      .b = from,
      .d = {d_weights.data, d_weights.row_stride, d_weights.col_stride},
      .alpha = 1};
  return multiply(layer, COVEY_CUT_K, whole, (covey_group_strides){.d = d_weights.expert_stride},
                  COVEY_DTYPE_DEFAULT);
}
