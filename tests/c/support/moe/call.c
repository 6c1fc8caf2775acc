#include "support/moe/call.h"

#include <stdlib.h>

#include "support/check.h"

const char *const function_names[FUNCTION_COUNT] = {
    "route", "whole", "up", "down", "for_training", "down_backward", "up_backward"};

const char *const role_names[ROLE_COUNT] = {
    "index",       "offsets",     "order",        "rows",      "hidden",
    "weights",     "gate_up",     "gate_up_bias", "down",      "down_bias",
    "projected",   "out",         "d_out",        "d_weights", "d_down",
    "d_down_bias", "d_projected", "d_hidden",     "d_gate_up", "d_gate_up_bias"};

enum {
  UP_INPUTS = 1 << HIDDEN | 1 << GATE_UP | 1 << GATE_UP_BIAS,
  DOWN_INPUTS = 1 << WEIGHTS | 1 << DOWN | 1 << DOWN_BIAS
};

bool experts_reads(layer_function function, layer_role role) {
  static const int inputs[FUNCTION_COUNT] = {
      [CALL_WHOLE] = UP_INPUTS | DOWN_INPUTS,
      [CALL_UP] = UP_INPUTS,
      [CALL_FOR_TRAINING] = UP_INPUTS | DOWN_INPUTS,
      [CALL_DOWN] = DOWN_INPUTS | 1 << PROJECTED,
      [CALL_DOWN_BACKWARD] = DOWN_INPUTS | 1 << PROJECTED | 1 << D_OUT,
      [CALL_UP_BACKWARD] = 1 << HIDDEN | 1 << GATE_UP | 1 << D_PROJECTED};
  return role == INDEX || inputs[function] >> role & 1;
}

bool experts_writes(layer_function function, layer_role role) {
  static const int outputs[FUNCTION_COUNT] = {
      [CALL_ROUTE] = 1 << OFFSETS | 1 << ORDER | 1 << ROWS,
      [CALL_WHOLE] = 1 << OUT,
      [CALL_UP] = 1 << PROJECTED,
      [CALL_DOWN] = 1 << OUT,
      [CALL_FOR_TRAINING] = 1 << PROJECTED | 1 << OUT,
      [CALL_DOWN_BACKWARD] = 1 << D_WEIGHTS | 1 << D_DOWN | 1 << D_DOWN_BIAS | 1 << D_PROJECTED,
      [CALL_UP_BACKWARD] = 1 << D_HIDDEN | 1 << D_GATE_UP | 1 << D_GATE_UP_BIAS};
  return outputs[function] >> role & 1;
}

static layer_array packed(covey_dtype dtype, int64_t count, int64_t rows, int64_t cols) {
  int64_t pitch = cols ? cols : 1;
  return (layer_array){.first = {dtype, rows, cols, .row_stride = pitch, .col_stride = 1},
                       .count = count,
                       .stride = (rows ? rows : 1) * pitch};
}

experts_call experts_create(arena *memory, layer_function function, layer_sizes sizes,
                            covey_experts_options options, covey_index_type index_type) {
  arena_clear(memory);
  options.size = sizeof options;
  experts_call call = {memory, function, sizes, options, .nan_token = -1};
  covey_dtype dtype = options.dtype, weights_dtype = options.weights_dtype;
  if (weights_dtype == COVEY_DTYPE_DEFAULT) weights_dtype = dtype;
  int64_t choices = choice_count(&call), experts = sizes.experts;
  int64_t projections = options.gating == COVEY_GATE_NONE ? sizes.width : 2 * sizes.width;
  layer_array *a = call.arrays;
  a[INDEX] =
      packed(index_type == COVEY_INT64 ? COVEY_F64 : COVEY_F32, 1, sizes.tokens, sizes.top_k);
  a[OFFSETS] = packed(COVEY_F32, 1, 1, experts);
  a[ORDER] = a[ROWS] = packed(COVEY_F32, 1, 1, choices);
  a[HIDDEN] = a[OUT] = a[D_OUT] = a[D_HIDDEN] = packed(dtype, 1, sizes.tokens, sizes.hidden_size);
  a[WEIGHTS] = a[D_WEIGHTS] = packed(weights_dtype, 1, sizes.tokens, sizes.top_k);
  a[GATE_UP] = a[D_GATE_UP] = packed(dtype, experts, projections, sizes.hidden_size);
  a[GATE_UP_BIAS] = a[D_GATE_UP_BIAS] = packed(dtype, 1, experts, projections);
  a[DOWN] = a[D_DOWN] = packed(dtype, experts, sizes.hidden_size, sizes.width);
  a[DOWN_BIAS] = a[D_DOWN_BIAS] = packed(dtype, 1, experts, sizes.hidden_size);
  a[PROJECTED] = a[D_PROJECTED] = packed(dtype, 1, choices, projections);
  for (layer_role role = 0; role < ROLE_COUNT; role++)
    a[role].is_null = !experts_reads(function, role) && !experts_writes(function, role);
  call.expert_of = must_allocate((size_t)choices, sizeof(int32_t));
  call.order = must_allocate((size_t)choices, sizeof(int32_t));
  call.rows = must_allocate((size_t)choices, sizeof(int32_t));
  call.offsets = must_allocate((size_t)experts + 1, sizeof(int32_t));
  call.quantizations = must_allocate(2, sizeof *call.quantizations);
  return call;
}

void experts_free(experts_call *call) {
  free(call->expert_of);
  free(call->order);
  free(call->rows);
  free(call->offsets);
  free(call->quantizations);
}

void experts_quantize(experts_call *call, layer_role role, quantized weights) {
  layer_array *array = &call->arrays[role];
  array->weights = weights;
  array->first = weights.bytes.first;
  array->stride = weights.bytes.stride;
  call->arrays[role == GATE_UP ? D_GATE_UP : D_DOWN].is_null = true;
}

static const covey_quantization *quantization_of(const experts_call *call, layer_role role) {
  const quantized *weights = &call->arrays[role].weights;
  covey_quantization *record = &call->quantizations[role == DOWN];
  *record = quantized_record(weights, call->memory);
  return weights->element ? record : NULL;
}

static covey_output output_of(const experts_call *call, layer_role role) {
  const layer_array *array = &call->arrays[role];
  return array->is_null ? (covey_output){0} : matrix_output(&array->first, call->memory);
}

static covey_input input_of(const experts_call *call, layer_role role) {
  covey_output x = output_of(call, role);
  return (covey_input){x.data, x.row_stride, x.col_stride};
}

static covey_stack_output stack_output_of(const experts_call *call, layer_role role) {
  covey_output x = output_of(call, role);
  return (covey_stack_output){x.data, x.data ? call->arrays[role].stride : 0, x.row_stride,
                              x.col_stride};
}

static covey_stack_input stack_input_of(const experts_call *call, layer_role role) {
  covey_stack_output x = stack_output_of(call, role);
  return (covey_stack_input){x.data, x.expert_stride, x.row_stride, x.col_stride};
}

void experts_commit(experts_call *call) {
  for (layer_role role = 0; role < ROLE_COUNT; role++) {
    layer_array *a = &call->arrays[role];
    if (!a->is_null && !a->weights.element)
      matrix_reserve_stack(&a->first, call->memory, a->skew, a->count, a->stride, role_names[role]);
  }
  arena_commit(call->memory);
  call->options.gate_up_quantization = quantization_of(call, GATE_UP);
  call->options.down_quantization = quantization_of(call, DOWN);
  const layer_sizes *sizes = &call->sizes;
  bool is_long = call->arrays[INDEX].first.dtype == COVEY_F64;
  covey_choices choices = {sizes->tokens, sizes->top_k, sizes->experts, input_of(call, INDEX),
                           .type = is_long ? COVEY_INT64 : COVEY_INT32};
  call->route = (covey_route_problem){sizeof call->route, choices, output_of(call, OFFSETS).data,
                                      output_of(call, ORDER).data, output_of(call, ROWS).data};
  call->problem = (covey_experts_problem){.size = sizeof call->problem,
                                          .choices = choices,
                                          .hidden_size = sizes->hidden_size,
                                          .width = sizes->width,
                                          .hidden = input_of(call, HIDDEN),
                                          .weights = input_of(call, WEIGHTS),
                                          .gate_up = stack_input_of(call, GATE_UP),
                                          .gate_up_bias = input_of(call, GATE_UP_BIAS),
                                          .down = stack_input_of(call, DOWN),
                                          .down_bias = input_of(call, DOWN_BIAS),
                                          .projected = output_of(call, PROJECTED),
                                          .out = output_of(call, OUT)};
  call->gradients = (covey_experts_gradients){.size = sizeof call->gradients,
                                              .d_out = input_of(call, D_OUT),
                                              .d_weights = output_of(call, D_WEIGHTS),
                                              .d_down = stack_output_of(call, D_DOWN),
                                              .d_down_bias = output_of(call, D_DOWN_BIAS),
                                              .d_projected = output_of(call, D_PROJECTED),
                                              .d_hidden = output_of(call, D_HIDDEN),
                                              .d_gate_up = stack_output_of(call, D_GATE_UP),
                                              .d_gate_up_bias = output_of(call, D_GATE_UP_BIAS)};
}

covey_status experts_launch(const experts_call *call) {
  covey_context *context = call->memory->device->context;
  covey_stream stream = call->memory->device->stream;
  const covey_experts_options *options = &call->options;
  const covey_experts_problem *problem = &call->problem;
  switch (call->function) {
  case CALL_ROUTE: return covey_route(context, &call->route, stream);
  case CALL_WHOLE: return covey_experts(context, options, problem, stream);
  case CALL_UP: return covey_experts_up(context, options, problem, stream);
  case CALL_DOWN: return covey_experts_down(context, options, problem, stream);
  case CALL_FOR_TRAINING: return covey_experts_for_training(context, options, problem, stream);
  case CALL_DOWN_BACKWARD:
    return covey_experts_down_backward(context, options, problem, &call->gradients, stream);
  default: return covey_experts_up_backward(context, options, problem, &call->gradients, stream);
  }
}

const char *experts_path(const experts_call *call) {
  if (call->function != CALL_WHOLE) return function_names[call->function];
  const char *path = NULL;
  covey_status status =
      covey_experts_explain(call->memory->device->context, &call->options, &call->problem, &path);
  return status == COVEY_OK ? path : "refused";
}
