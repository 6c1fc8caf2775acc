#include "support/lora/call.h"

#include <inttypes.h>

const char *const lora_role_names[LORA_ROLES] = {"x",     "a",   "b",   "base", "out",
                                                 "d_out", "d_x", "d_a", "d_b"};

static int64_t draw_side(rng *r, range limits, int64_t multiple) {
  const int64_t side = limits.least + rng_extent(r, limits.most - limits.least + 1);
  return (side + multiple - 1) / multiple * multiple;
}

static void draw_stack(lora_call *call, arena *memory, rng *r, lora_role role, bool is_tidy) {
  const covey_lora_problem *p = &call->problem;
  const bool is_a = role == LORA_A || role == LORA_D_A, is_b = role == LORA_B || role == LORA_D_B;
  const bool has_k = is_a || role == LORA_X || role == LORA_D_X;
  const bool is_output = role == LORA_OUT || role > LORA_D_OUT;
  lora_stack *stack = &call->stacks[role];
  matrix *x = &stack->first;
  *x = (matrix){call->options.dtype, is_a ? p->lora.rank : (is_b ? p->n : p->tokens),
                is_b ? p->lora.rank : (has_k ? p->k : p->n), .seed = rng_next(r)};
  const layout_style tidy = is_b && rng_percent(r, 60) ? LAYOUT_PACKED : LAYOUT_ALIGNED;
  const layout_style style = is_tidy ? tidy : (layout_style)rng_between(r, 0, LAYOUT_GENERAL);
  int64_t skew = 0;
  do skew = matrix_draw_strides(x, r, style, is_output);
  while (is_tidy && x->col_stride != 1);
  stack->count = is_a || is_b ? p->adapters : 1;
  stack->stride = (matrix_span(x) + 7) / 8 * 8 + (is_tidy ? 0 : rng_between(r, 0, 2));
  if (rng_percent(r, 10)) stack->stride = -stack->stride;
  matrix_reserve_stack(x, memory, skew, stack->count, stack->stride, lora_role_names[role]);
}

int64_t lora_index_at(const lora_call *call, int64_t token) {
  const void *at = call->memory->before + matrix_offset(&call->index, call->memory, token, 0);
  return call->problem.index_type == COVEY_INT64 ? *(const int64_t *)at : *(const int32_t *)at;
}

static void store_index(const lora_call *call, int64_t token, int64_t adapter) {
  void *at = call->memory->before + matrix_offset(&call->index, call->memory, token, 0);
  if (call->problem.index_type == COVEY_INT64)
    *(int64_t *)at = adapter;
  else
    *(int32_t *)at = (int32_t)adapter;
}

/* Runs of one adapter, which may be a favourite or none. */
static void fill_index(lora_call *call, rng *r) {
  const covey_lora_problem *p = &call->problem;
  static const int percents[] = {0, 0, 0, 10, 10, 60, 100};
  const int without = RNG_PICK(r, percents), favoured = RNG_PICK(r, percents);
  const int changes = rng_percent(r, 60) ? 100 : 2;
  int64_t adapter = -1;
  for (int64_t token = 0; token < p->tokens; token++) {
    if (p->adapters > 0 && (token == 0 || rng_percent(r, changes))) {
      adapter = rng_percent(r, favoured) ? p->adapters / 2 : rng_between(r, 0, p->adapters - 1);
      if (rng_percent(r, without)) adapter = -1;
    }
    store_index(call, token, adapter);
  }
  call->has_bad_index =
      call->memory->device->backend == COVEY_BACKEND_CUDA && p->tokens > 0 && rng_percent(r, 10);
  if (!call->has_bad_index) return;
  const bool is_long = p->index_type == COVEY_INT64;
  const int64_t bad[] = {-2, p->adapters, p->adapters + 1, is_long ? INT64_C(1) << 32 : INT32_MAX,
                         is_long ? INT64_MIN : INT32_MIN};
  store_index(call, rng_between(r, 0, p->tokens - 1), RNG_PICK(r, bad));
}

static void fill(const lora_call *call, lora_role role, int64_t adapter, value_kind values) {
  matrix x = lora_matrix(call, role, adapter);
  x.values = values;
  matrix_fill(&x, call->memory);
}

static void spoil_row(const lora_call *call, lora_role role, int64_t token) {
  const matrix *x = &call->stacks[role].first;
  for (int64_t j = 0; j < x->cols; j++)
    element_store(x->dtype, call->memory->before + matrix_offset(x, call->memory, token, j), NAN);
}

/* Where rows overlap, a NaN for one token also reaches others, and the reference follows that. */
static void fill_inputs(const lora_call *call, value_kind values) {
  const covey_lora_problem *p = &call->problem;
  fill(call, LORA_X, 0, values);
  fill(call, call->is_backward ? LORA_D_OUT : LORA_BASE, 0, values);
  bool *is_used = must_allocate((size_t)p->adapters, sizeof *is_used);
  for (int64_t token = 0; token < p->tokens; token++) {
    const int64_t adapter = lora_index_at(call, token);
    if (adapter < 0 || adapter >= p->adapters) {
      spoil_row(call, LORA_X, token);
      spoil_row(call, LORA_D_OUT, token);
    } else if (!is_used[adapter]) {
      is_used[adapter] = true;
      fill(call, LORA_A, adapter, values);
      fill(call, LORA_B, adapter, values);
    }
  }
  free(is_used);
}

static covey_stack_output stack_output(const lora_call *call, lora_role role) {
  const covey_output x = matrix_output(&call->stacks[role].first, call->memory);
  return (covey_stack_output){x.data, call->stacks[role].stride, x.row_stride, x.col_stride};
}

static covey_stack_input stack_input(const lora_call *call, lora_role role) {
  const covey_stack_output x = stack_output(call, role);
  return (covey_stack_input){x.data, x.expert_stride, x.row_stride, x.col_stride};
}

static void point_at_memory(lora_call *call) {
  covey_lora_problem *p = &call->problem;
  const lora_stack *s = call->stacks;
  p->index = matrix_input(&call->index, call->memory).data;
  p->index_stride = call->index.row_stride;
  p->lora.a = stack_input(call, LORA_A);
  p->lora.b = stack_input(call, LORA_B);
  p->x = matrix_input(&s[LORA_X].first, call->memory);
  p->base = matrix_input(&s[LORA_BASE].first, call->memory);
  p->out = matrix_output(&s[LORA_OUT].first, call->memory);
  call->gradients =
      (covey_apply_lora_gradients){sizeof call->gradients,
                                   matrix_input(&s[LORA_D_OUT].first, call->memory),
                                   matrix_output(&s[LORA_D_X].first, call->memory),
                                   {stack_output(call, LORA_D_A), stack_output(call, LORA_D_B)}};
}

lora_call lora_draw(arena *memory, rng *r, const lora_shape *shape, const precision *sums,
                    bool is_backward) {
  /* They are small, so that f16 holds the sums of integers. */
  static const double scales[] = {0x1p-5, 0x1p-6, -0x1p-7, 0x1.8p-7};
  const bool is_tidy = rng_percent(r, shape->tidy_percent);
  lora_call call = {memory, is_backward,
                    .options = {sizeof call.options, sums->dtype, .allow_tf32 = sums->allow_tf32}};
  covey_lora_problem *p = &call.problem;
  p->size = sizeof *p;
  p->tokens = draw_side(r, shape->tokens, 1);
  p->adapters = draw_side(r, shape->adapters, 1);
  p->k = draw_side(r, shape->k, is_tidy ? 8 : 1);
  p->n = draw_side(r, shape->n, is_tidy ? 8 : 1);
  p->lora.rank = draw_side(r, shape->rank, rng_percent(r, 50) ? 8 : 1);
  p->scale = RNG_PICK(r, scales);
  p->index_type = rng_percent(r, 50) ? COVEY_INT64 : COVEY_INT32;

  arena_clear(memory);
  static const int64_t index_strides[] = {1, 1, 1, 3, -1};
  call.index = (matrix){p->index_type == COVEY_INT64 ? COVEY_F64 : COVEY_F32, p->tokens, 1,
                        .row_stride = RNG_PICK(r, index_strides)};
  matrix_reserve(&call.index, memory, rng_between(r, 0, 3), "index", 0);
  for (lora_role role = LORA_X; role <= LORA_B; role++) draw_stack(&call, memory, r, role, is_tidy);
  draw_stack(&call, memory, r, is_backward ? LORA_D_OUT : LORA_OUT, is_tidy);
  for (lora_role role = LORA_D_X; role < LORA_ROLES && is_backward; role++)
    if (rng_percent(r, 80)) draw_stack(&call, memory, r, role, is_tidy);
  call.is_in_place = !is_backward && rng_percent(r, 50);
  if (call.is_in_place) call.stacks[LORA_BASE] = call.stacks[LORA_OUT];
  if (!is_backward && !call.is_in_place && rng_percent(r, 50))
    draw_stack(&call, memory, r, LORA_BASE, is_tidy);
  arena_commit(memory);
  fill_index(&call, r);
  fill_inputs(&call, rng_percent(r, 50) ? VALUES_INTEGERS : VALUES_REALS);
  point_at_memory(&call);
  return call;
}

const char *lora_path(const lora_call *call) {
  const char *path = "backward";
  if (!call->is_backward)
    REQUIRE_OK(covey_apply_lora_explain(call->memory->device->context, &call->options,
                                        &call->problem, &path));
  return path;
}

void lora_describe(const lora_call *call, char description[DESCRIPTION_BYTES]) {
  const covey_lora_problem *p = &call->problem;
  FILE *text = fmemopen(description, DESCRIPTION_BYTES, "w");
  if (!text) give_up("fmemopen failed");
  fprintf(text,
          "%s, %" PRId64 " tokens, %" PRId64 " adapters, k %" PRId64 ", n %" PRId64
          ", rank %" PRId64 "%s%s",
          lora_path(call), p->tokens, p->adapters, p->k, p->n, p->lora.rank,
          call->is_in_place ? ", in place" : "", call->has_bad_index ? ", a bad index" : "");
  for (lora_role role = 0; role < LORA_ROLES; role++) {
    const matrix *x = &call->stacks[role].first;
    if (!matrix_exists(x)) continue;
    fprintf(text, "; %s (%" PRId64 ",%" PRId64 ")%+" PRId64 " @%" PRId64, lora_role_names[role],
            x->row_stride, x->col_stride, call->stacks[role].stride, x->origin % 16);
  }
  fclose(text);
}

covey_status lora_launch(const lora_call *call) {
  const device *on = call->memory->device;
  return call->is_backward
             ? covey_apply_lora_backward(on->context, &call->options, &call->problem,
                                         &call->gradients, on->stream)
             : covey_apply_lora(on->context, &call->options, &call->problem, on->stream);
}
