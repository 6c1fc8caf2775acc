#include "moe/call.h"

#include "core/options.h"
#include "core/overlap/overlap.h"

enum {
  FIRST_ROUTE_SIZE = 88,
  FIRST_OPTIONS_SIZE = 32,
  FIRST_PROBLEM_SIZE = 288,
  FIRST_GRADIENTS_SIZE = 216
};

/* An array, and the functions that read it, write it, and can do without it. */
typedef struct argument {
  covey_array array;
  int readers, writers, optional_for;
} argument;

static covey_array matrix(const char *name, covey_input given, covey_dtype dtype, int64_t rows,
                          int64_t cols) {
  return covey_matrix(name, COVEY_UNUSED, given, dtype, rows, cols);
}

static covey_array dense(const char *name, const int32_t *data, int64_t length) {
  return covey_index_array(name, COVEY_UNUSED, data, COVEY_INT32, length);
}

static covey_array stack(const char *name, covey_stack_input given, covey_dtype dtype,
                         int64_t experts, int64_t rows, int64_t cols) {
  return (covey_array){.name = name,
                       .data = given.data,
                       .dtype = dtype,
                       .sides = 3,
                       .lengths = {experts, rows, cols},
                       .strides = {given.expert_stride, given.row_stride, given.col_stride}};
}

static covey_stack_input stack_input_of(covey_stack_output given) {
  return (covey_stack_input){given.data, given.expert_stride, given.row_stride, given.col_stride};
}

static covey_array index_array(const covey_choices *c) {
  covey_array array = matrix("choices.index", c->index,
                             c->type == COVEY_INT64 ? COVEY_F64 : COVEY_F32, c->tokens, c->top_k);
  array.holds_integers = true;
  return array;
}

static covey_role role_in(const argument *given, int function) {
  if (!given->array.data && (given->optional_for & function)) return COVEY_UNUSED;
  if (given->writers & function) return COVEY_WRITTEN;
  return given->readers & function ? COVEY_READ : COVEY_UNUSED;
}

static covey_status check_arguments(const argument *all, int count, int function,
                                    bool fresh_outputs) {
  covey_array used[COVEY_MOST_OPERANDS];
  int used_count = 0;
  for (const argument *one = all; one < all + count; ++one) {
    const covey_role role = role_in(one, function);
    if (role == COVEY_UNUSED) continue;
    used[used_count] = one->array;
    used[used_count].role = role;
    COVEY_TRY(covey_check_array(0, used[used_count++]));
  }
  return fresh_outputs ? COVEY_OK : covey_check_overlaps_among(used, used_count);
}

static covey_status check_choices(const covey_choices *c) {
  COVEY_TRY(covey_check_size(0, "choices.tokens", c->tokens, COVEY_MAX_CHOICES));
  COVEY_TRY(covey_check_size(0, "choices.top_k", c->top_k, COVEY_MAX_CHOICES));
  COVEY_TRY(covey_check_size(0, "tokens * top_k", covey_choice_count(c), COVEY_MAX_CHOICES));
  COVEY_TRY(covey_check_size(0, "choices.experts", c->experts, COVEY_MAX_EXPERTS));
  if (c->reserved) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "choices.reserved is not zero");
  return covey_check_indices("choices.index", NULL, "choices.type", c->type);
}

covey_status covey_read_route(const covey_context *context, const covey_route_problem *given,
                              covey_route_problem *route) {
  if (!context) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "context is null");
  COVEY_TRY(covey_read_sized(given, route, sizeof *route, FIRST_ROUTE_SIZE, "problem",
                             "covey_route_problem"));
  COVEY_TRY(check_choices(&route->choices));
  const int64_t count = covey_choice_count(&route->choices);
  const argument all[] = {{index_array(&route->choices), 1, 0, 0},
                          {dense("offsets", route->offsets, route->choices.experts), 0, 1, 0},
                          {dense("order", route->order, count), 0, 1, 0},
                          {dense("rows", route->rows, count), 0, 1, 0}};
  return check_arguments(all, sizeof all / sizeof *all, 1, false);
}

static covey_status read_options(const covey_experts_options *given, covey_experts_options *o) {
  COVEY_TRY(covey_read_sized(given, o, sizeof *o, FIRST_OPTIONS_SIZE, "options",
                             "covey_experts_options"));
  COVEY_TRY(covey_check_dtype("dtype", o->dtype));
  if (o->weights_dtype == COVEY_DTYPE_DEFAULT) o->weights_dtype = o->dtype;
  COVEY_TRY(covey_check_dtype("weights_dtype", o->weights_dtype));
  if ((unsigned)o->activation > COVEY_IDENTITY) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "options.activation is %d, which is no covey_activation", (int)o->activation);
  }
  if ((unsigned)o->gating > COVEY_GATE_NONE) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "options.gating is %d, which is no covey_gating",
                      (int)o->gating);
  }
  COVEY_TRY(covey_check_flag("fresh_outputs", o->fresh_outputs));
  return covey_check_flag("allow_tf32", o->allow_tf32);
}

/* Each product then keeps within its own limits, so none fails after another has written. */
static covey_status check_products(const covey_moe_call *call) {
  const covey_experts_problem *p = &call->problem;
  const int64_t count = covey_choice_count(&p->choices), most = COVEY_MAX_OUTPUT_ELEMENTS;
  const int64_t matrix_size = call->projected_width * p->hidden_size;
  COVEY_TRY(covey_check_size(0, "choices * hidden_size", count * p->hidden_size, most));
  COVEY_TRY(covey_check_size(0, "tokens * hidden_size", p->choices.tokens * p->hidden_size, most));
  COVEY_TRY(covey_check_size(0, "choices * P", count * call->projected_width, most));
  COVEY_TRY(covey_check_size(0, "P * hidden_size", matrix_size, most));
  return covey_check_size(0, "experts * P * hidden_size", p->choices.experts * matrix_size, most);
}

static covey_status check_arrays(const covey_moe_call *call, int function) {
  enum {
    FIRST = COVEY_WHOLE_MOE | COVEY_UP,
    SECOND = COVEY_WHOLE_MOE | COVEY_DOWN,
    UP_BACK = COVEY_UP_BACKWARD,
    DOWN_BACK = COVEY_DOWN_BACKWARD,
    ALL = FIRST | SECOND | UP_BACK | DOWN_BACK
  };
  const covey_experts_problem *p = &call->problem;
  const covey_experts_gradients *g = &call->gradients;
  const covey_dtype dtype = call->options.dtype, weights = call->options.weights_dtype;
  const int64_t tokens = p->choices.tokens, top_k = p->choices.top_k, e = p->choices.experts;
  const int64_t rows = tokens * top_k, h = p->hidden_size, both = call->projected_width;
  const argument all[] = {
      {index_array(&p->choices), ALL, 0, 0},
      {matrix("hidden", p->hidden, dtype, tokens, h), FIRST | UP_BACK, 0, 0},
      {matrix("weights", p->weights, weights, tokens, top_k), SECOND | DOWN_BACK, 0, 0},
      {stack("gate_up", p->gate_up, dtype, e, both, h), FIRST | UP_BACK, 0, 0},
      {matrix("gate_up_bias", p->gate_up_bias, dtype, e, both), FIRST, 0, ALL},
      {stack("down", p->down, dtype, e, h, p->width), SECOND | DOWN_BACK, 0, 0},
      {matrix("down_bias", p->down_bias, dtype, e, h), SECOND | DOWN_BACK, 0, ALL},
      {matrix("projected", covey_input_of(p->projected), dtype, rows, both), COVEY_DOWN | DOWN_BACK,
       COVEY_UP, 0},
      {matrix("out", covey_input_of(p->out), dtype, tokens, h), 0, SECOND, 0},
      {matrix("d_out", g->d_out, dtype, tokens, h), DOWN_BACK, 0, 0},
      {matrix("d_weights", covey_input_of(g->d_weights), weights, tokens, top_k), 0, DOWN_BACK,
       ALL},
      {stack("d_down", stack_input_of(g->d_down), dtype, e, h, p->width), 0, DOWN_BACK, ALL},
      {matrix("d_down_bias", covey_input_of(g->d_down_bias), dtype, e, h), 0, DOWN_BACK, ALL},
      {matrix("d_projected", covey_input_of(g->d_projected), dtype, rows, both), UP_BACK, DOWN_BACK,
       DOWN_BACK},
      {matrix("d_hidden", covey_input_of(g->d_hidden), dtype, tokens, h), 0, UP_BACK, ALL},
      {stack("d_gate_up", stack_input_of(g->d_gate_up), dtype, e, both, h), 0, UP_BACK, ALL},
      {matrix("d_gate_up_bias", covey_input_of(g->d_gate_up_bias), dtype, e, both), 0, UP_BACK,
       ALL}};
  static_assert(sizeof all / sizeof *all <= COVEY_MOST_OPERANDS, "a check holds them all");
  return check_arguments(all, sizeof all / sizeof *all, function, call->options.fresh_outputs);
}

covey_status covey_read_moe(const covey_context *context, int function,
                            const covey_experts_options *options,
                            const covey_experts_problem *problem,
                            const covey_experts_gradients *gradients, covey_moe_call *call) {
  if (!context) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "context is null");
  covey_experts_problem *p = &call->problem;
  COVEY_TRY(read_options(options, &call->options));
  COVEY_TRY(covey_read_sized(problem, p, sizeof *p, FIRST_PROBLEM_SIZE, "problem",
                             "covey_experts_problem"));
  call->gradients = (covey_experts_gradients){0};
  if (function & (COVEY_UP_BACKWARD | COVEY_DOWN_BACKWARD)) {
    COVEY_TRY(covey_read_sized(gradients, &call->gradients, sizeof call->gradients,
                               FIRST_GRADIENTS_SIZE, "gradients", "covey_experts_gradients"));
  }
  COVEY_TRY(check_choices(&p->choices));
  COVEY_TRY(covey_check_size(0, "hidden_size", p->hidden_size, COVEY_MAX_LAYER_SIDE));
  COVEY_TRY(covey_check_size(0, "width", p->width, COVEY_MAX_LAYER_SIDE));
  call->projected_width = covey_projected_width(call->options.gating, p->width);
  COVEY_TRY(check_products(call));
  return check_arrays(call, function);
}
