/* Routings and expert layers. */
#include "draw.h"

static void fill_choices(drawing *d, const covey_choices *c, int bytes) {
  if (d->too_large || !c->index.data || (uintptr_t)c->index.data % (uintptr_t)bytes) return;
  const int experts = c->experts >= 0 && c->experts < 10 ? (int)c->experts : 10;
  for (int64_t token = 0; c->top_k > 0 && token < c->tokens; token++) {
    for (int64_t j = 0; j < c->top_k; j++) {
      const int64_t at = token * c->index.row_stride + j * c->index.col_stride;
      store_index(c->index.data, c->type, at,
                  draw_is_wild(d) ? draw_wild(d) : draw_below(d, experts + 2) - 1);
    }
  }
}

static covey_choices draw_choices(drawing *d) {
  covey_choices c = {.type = (covey_index_type)draw_enumerator(d, 2)};
  const int bytes = c.type == COVEY_INT64 ? 8 : 4;
  c.tokens = draw_size(d, COVEY_MAX_CHOICES);
  c.top_k = draw_size(d, COVEY_MAX_CHOICES);
  c.experts = draw_size(d, COVEY_MAX_EXPERTS);
  c.reserved = draw_is_wild(d);
  add_work(d, c.tokens, 1, 1);
  add_work(d, c.experts, 1, 1);
  c.index = draw_input(d, bytes, c.tokens, c.top_k);
  fill_choices(d, &c, bytes);
  return c;
}

static int32_t *draw_dense_output(drawing *d, int64_t length) {
  if (draw_is_wild(d)) return (int32_t *)(uintptr_t)draw_below(d, 2);
  add_work(d, length, 1, 1);
  const size_t bytes = d->too_large || length < 0 ? 0 : (size_t)length * sizeof(int32_t);
  return any_call_allocate(&d->call, bytes, true);
}

static void draw_route(drawing *d) {
  covey_route_problem p = {.choices = draw_choices(d)};
  p.offsets = draw_dense_output(d, p.choices.experts);
  p.order = draw_dense_output(d, product_of(p.choices.tokens, p.choices.top_k));
  p.rows = draw_dense_output(d, product_of(p.choices.tokens, p.choices.top_k));
  d->call.problems = draw_sized(d, &p, sizeof p);
}

/* They are plain if `q` is null. */
static covey_stack_input draw_weights(drawing *d, const covey_quantization *q, int bytes,
                                      int64_t experts, int64_t rows, int64_t cols) {
  if (q) bytes = draw_quantization(d, (covey_quantization *)q, experts, &rows, &cols, bytes);
  const covey_stack_output s = draw_stack_output(d, READ, bytes, experts, rows, cols);
  return (covey_stack_input){s.data, s.expert_stride, s.row_stride, s.col_stride};
}

/* It is drawn later, along with its stack. */
static const covey_quantization *draw_room(drawing *d, covey_dtype dtype) {
  if (!draw_quantizes(d, dtype)) return NULL;
  return any_call_allocate(&d->call, sizeof(covey_quantization), false);
}

static covey_experts_options draw_options(drawing *d) {
  covey_experts_options o = {.dtype = (covey_dtype)(1U + (unsigned)draw_enumerator(d, 4))};
  o.weights_dtype = (covey_dtype)draw_enumerator(d, 5);
  o.activation = (covey_activation)draw_enumerator(d, 5);
  o.gating = (covey_gating)draw_enumerator(d, 3);
  o.allow_tf32 = draw_enumerator(d, 2);
  o.fresh_outputs = draw_enumerator(d, 2);
  o.gate_up_quantization = draw_room(d, o.dtype);
  o.down_quantization = draw_room(d, o.dtype);
  if (draw_below(d, 4) == 3) {
    o.clamp = (covey_clamp)draw_enumerator(d, COVEY_CLAMP_GPT_OSS + 1);
    o.limit = draw_scalar(d);
  }
  o.reserved = draw_is_wild(d);
  if (o.gate_up_quantization && o.down_quantization) o.quantize_activations = draw_enumerator(d, 2);
  return o;
}

/* For a stack of n by k matrices. `gradients` is null in a forward pass. */
static covey_lora draw_lora(drawing *d, int bytes, const covey_choices *c, int64_t n, int64_t k,
                            covey_lora_gradients *gradients) {
  const int wanted = draw_below(d, 16);
  if (wanted < 12) return (covey_lora){0};
  covey_lora lora = {.rank = draw_size(d, COVEY_MAX_LAYER_SIDE)};
  add_work(d, product_of(c->tokens, c->top_k), lora.rank, 1 + n / 16 + k / 16);
  lora.a = draw_weights(d, NULL, bytes, c->experts, lora.rank, k);
  lora.b = draw_weights(d, NULL, bytes, c->experts, n, lora.rank);
  if (gradients && (wanted & 1))
    gradients->d_a = draw_stack_output(d, WRITTEN, bytes, c->experts, lora.rank, k);
  if (gradients && (wanted & 2))
    gradients->d_b = draw_stack_output(d, WRITTEN, bytes, c->experts, n, lora.rank);
  return lora;
}

/* What the function does not name stays null. */
static void draw_experts(drawing *d, operation which) {
  covey_experts_options o = draw_options(d);
  covey_experts_problem p = {.choices = draw_choices(d)};
  covey_experts_gradients g = {0};
  const int64_t h = p.hidden_size = draw_size(d, COVEY_MAX_LAYER_SIDE);
  p.width = draw_size(d, COVEY_MAX_LAYER_SIDE);
  const int64_t tokens = p.choices.tokens, top_k = p.choices.top_k, e = p.choices.experts;
  const int64_t rows = product_of(tokens, top_k);
  const int64_t both = product_of(p.width, o.gating == COVEY_GATE_NONE ? 1 : 2);
  const int bytes = size_of_dtype(o.dtype);
  const int weight_bytes = size_of_dtype(o.weights_dtype ? o.weights_dtype : o.dtype);
  const int left_out = draw_below(d, 64);
  add_work(d, rows, h, 1 + both / 16);
  add_work(d, rows, both, 1);

  const bool is_whole = which == ANY_EXPERTS || which == ANY_FOR_TRAINING;
  const bool projects = which == ANY_UP || which == ANY_FOR_TRAINING;
  if (is_whole || which == ANY_UP || which == ANY_UP_BACKWARD) {
    p.hidden = draw_input(d, bytes, tokens, h);
    p.gate_up = draw_weights(d, o.gate_up_quantization, bytes, e, both, h);
    if (!(left_out & 1)) p.gate_up_bias = draw_input(d, bytes, e, both);
    o.gate_up_lora = draw_lora(d, bytes, &p.choices, both, h,
                               which == ANY_UP_BACKWARD ? &g.d_gate_up_lora : NULL);
  }
  if (is_whole || which == ANY_DOWN || which == ANY_DOWN_BACKWARD) {
    p.weights = draw_input(d, weight_bytes, tokens, top_k);
    p.down = draw_weights(d, o.down_quantization, bytes, e, h, p.width);
    if (!(left_out & 2)) p.down_bias = draw_input(d, bytes, e, h);
    o.down_lora = draw_lora(d, bytes, &p.choices, h, p.width,
                            which == ANY_DOWN_BACKWARD ? &g.d_down_lora : NULL);
  }
  if (projects || which == ANY_DOWN || which == ANY_DOWN_BACKWARD)
    p.projected = draw_output(d, projects ? WRITTEN : READ, bytes, rows, both);
  if (is_whole || which == ANY_DOWN) p.out = draw_output(d, WRITTEN, bytes, tokens, h);
  if (which == ANY_DOWN_BACKWARD) {
    g.d_out = draw_input(d, bytes, tokens, h);
    if (!(left_out & 4)) g.d_weights = draw_output(d, WRITTEN, weight_bytes, tokens, top_k);
    if (!(left_out & 8)) g.d_down = draw_stack_output(d, WRITTEN, bytes, e, h, p.width);
    if (!(left_out & 16)) g.d_down_bias = draw_output(d, WRITTEN, bytes, e, h);
    if (!(left_out & 32)) g.d_projected = draw_output(d, WRITTEN, bytes, rows, both);
  }
  if (which == ANY_UP_BACKWARD) {
    g.d_projected = draw_output(d, READ, bytes, rows, both);
    if (!(left_out & 4)) g.d_hidden = draw_output(d, WRITTEN, bytes, tokens, h);
    if (!(left_out & 8)) g.d_gate_up = draw_stack_output(d, WRITTEN, bytes, e, both, h);
    if (!(left_out & 16)) g.d_gate_up_bias = draw_output(d, WRITTEN, bytes, e, both);
  }
  d->call.options =
      draw_quantized_options(d, &o, sizeof o, o.gate_up_quantization || o.down_quantization);
  d->call.problems = draw_sized(d, &p, sizeof p);
  d->call.gradients = draw_sized(d, &g, sizeof g);
}

void draw_layer(drawing *d) {
  if (d->call.operation == ANY_ROUTE) {
    draw_route(d);
  } else {
    draw_experts(d, d->call.operation);
  }
}
