#include "support/any/workload.h"

#include <string.h>

#include "support/rng.h"

/* With over 128 keys, a GPU's backward pass takes scratch. */
enum { QUERIES = 8, KEYS = 160, TOKENS_FOR_AN_EXPERT = 64, TOP_K = 8, RANK = 32, UNWRITTEN = 0x7b };

typedef struct maker {
  any_call call;
  int64_t count, side;
  uintptr_t paper; /* The next address, or 0 for real memory. */
} maker;

static uint16_t *array(maker *m, int64_t elements, bool is_output) {
  const size_t bytes = (size_t)elements * sizeof(uint16_t);
  if (m->paper) {
    const uintptr_t address = m->paper;
    m->paper += bytes / 256 * 256 + 256;
    return (uint16_t *)address;
  }
  uint16_t *data = any_call_allocate(&m->call, bytes, is_output);
  const uint16_t one_sixteenth = 0x3d80;
  for (int64_t at = 0; at < elements && !is_output; at++) data[at] = one_sixteenth + at % 127;
  return data;
}

static covey_input input(maker *m, int64_t rows, int64_t cols) {
  return (covey_input){array(m, rows * cols, false), cols, 1};
}

static covey_output output(maker *m, int64_t rows, int64_t cols) {
  return (covey_output){array(m, rows * cols, true), cols, 1};
}

static const int32_t *multiples(maker *m, int64_t step) {
  int32_t *all = any_call_allocate(&m->call, (size_t)(m->count + 1) * sizeof *all, false);
  for (int64_t at = 0; at <= m->count; at++) all[at] = (int32_t)(at * step);
  return all;
}

static void make_products(maker *m) {
  const int64_t side = m->side, rows = m->count * side, size = side * side;
  const covey_gemm_options options = {.size = sizeof options, .dtype = COVEY_BF16};
  m->call.options = any_call_keep(&m->call, &options, sizeof options);
  covey_gemm_problem whole = {.m = rows, .n = side, .k = side, .alpha = 1};
  whole.a = input(m, rows, side);
  whole.b = input(m, rows, side);
  whole.d = output(m, rows, side);
  if (m->call.operation == ANY_RAGGED) {
    const covey_ragged_problem p = {
        sizeof p, whole, {.b = size}, m->count, multiples(m, side) + 1, .cut = COVEY_CUT_M};
    m->call.problems = any_call_keep(&m->call, &p, sizeof p);
    return;
  }
  covey_gemm_problem *list = any_call_allocate(&m->call, (size_t)m->count * sizeof *list, false);
  for (int64_t at = 0; at < m->count; at++) {
    /* Outputs that fall take the long way through the search for overlaps. */
    covey_gemm_problem *p = &list[m->count - 1 - at];
    *p = whole;
    p->m = side - at % 2;
    p->a.data = (const uint16_t *)whole.a.data + at * size;
    p->b.data = (const uint16_t *)whole.b.data + at * size;
    p->d.data = (uint16_t *)whole.d.data + at * size;
  }
  m->call.problems = m->call.rebound = list;
}

static covey_heads_input heads_input(maker *m, int64_t tokens) {
  return (covey_heads_input){array(m, tokens * m->side, false), m->side, m->side, 1};
}

static covey_heads_output heads_output(maker *m, int64_t tokens, bool is_written) {
  return (covey_heads_output){array(m, tokens * m->side, is_written), m->side, m->side, 1};
}

static void make_attention(maker *m, int64_t members, bool backward, covey_attention_problem *p,
                           covey_attention_gradients *g) {
  const int64_t queries = members * QUERIES, keys = members * KEYS;
  *p = (covey_attention_problem){queries, keys, 1, 1, m->side, .v_dim = m->side};
  p->q = heads_input(m, queries);
  p->k = heads_input(m, keys);
  p->v = heads_input(m, keys);
  p->out = heads_output(m, queries, !backward);
  p->lse = (covey_output){array(m, 2 * queries, !backward), queries, 1};
  if (!backward) return;
  g->d_out = heads_input(m, queries);
  g->d_q = heads_output(m, queries, true);
  g->d_k = heads_output(m, keys, true);
  g->d_v = heads_output(m, keys, true);
}

/* Its members share a bias, and so its gradient. */
static void make_batch(maker *m, bool backward, covey_attention_gradients *g) {
  covey_batched_problem p = {.size = sizeof p, .members = m->count};
  make_attention(m, m->count, backward, &p.first, g);
  p.first.queries = QUERIES;
  p.first.keys = KEYS;
  p.first.bias = (covey_scores_input){array(m, (int64_t)QUERIES * KEYS, false), 0, KEYS, 1};
  if (backward)
    g->d_bias = (covey_scores_output){array(m, (int64_t)QUERIES * KEYS, true), 0, KEYS, 1};
  covey_member_strides *s = &p.strides;
  s->q = s->out = s->d_out = s->d_q = QUERIES * m->side;
  s->k = s->v = s->d_k = s->d_v = KEYS * m->side;
  s->lse = QUERIES;
  m->call.problems = any_call_keep(&m->call, &p, sizeof p);
}

static void make_attentions(maker *m) {
  const bool backward = is_attention_backward(m->call.operation);
  const covey_attention_options options = {.size = sizeof options, .dtype = COVEY_BF16};
  m->call.options = any_call_keep(&m->call, &options, sizeof options);
  covey_attention_gradients *g = any_call_allocate(&m->call, (size_t)m->count * sizeof *g, false);
  m->call.gradients = g;
  if (m->call.operation >= ANY_BATCHED) {
    make_batch(m, backward, g);
    return;
  }
  if (m->call.operation >= ANY_PACKED) {
    covey_varlen_problem p = {.size = sizeof p, .sequences = m->count};
    p.q_offsets.data = multiples(m, QUERIES);
    p.k_offsets.data = multiples(m, KEYS);
    make_attention(m, m->count, backward, &p.whole, g);
    m->call.problems = any_call_keep(&m->call, &p, sizeof p);
    return;
  }
  covey_attention_problem *p = any_call_allocate(&m->call, (size_t)m->count * sizeof *p, false);
  for (int64_t at = 0; at < m->count; at++) make_attention(m, 1, backward, &p[at], &g[at]);
  m->call.problems = p;
}

static covey_choices make_choices(maker *m) {
  const int64_t tokens = m->count * TOKENS_FOR_AN_EXPERT;
  int32_t *index = any_call_allocate(&m->call, (size_t)tokens * TOP_K * sizeof *index, false);
  for (int64_t at = 0; at < tokens * TOP_K; at++)
    index[at] = (int32_t)(rng_at(0, (uint64_t)at) % (uint64_t)m->count);
  return (covey_choices){tokens, TOP_K, m->count, .index = {index, TOP_K, 1}};
}

static void make_route(maker *m) {
  covey_route_problem p = {.size = sizeof p, .choices = make_choices(m)};
  p.offsets = (int32_t *)array(m, 2 * m->count, true);
  p.order = (int32_t *)array(m, 2 * p.choices.tokens * TOP_K, true);
  p.rows = (int32_t *)array(m, 2 * p.choices.tokens * TOP_K, true);
  m->call.problems = any_call_keep(&m->call, &p, sizeof p);
}

static void make_layer(maker *m) {
  const covey_experts_options options = {.size = sizeof options, .dtype = COVEY_BF16};
  covey_experts_problem p = {sizeof p, make_choices(m), m->side, .width = m->side};
  covey_experts_gradients g = {.size = sizeof g};
  const operation which = m->call.operation;
  const int64_t tokens = p.choices.tokens, side = m->side, size = side * side, experts = m->count;
  p.hidden = input(m, tokens, side);
  p.weights = input(m, tokens, TOP_K);
  p.gate_up = (covey_stack_input){array(m, experts * 2 * size, false), 2 * size, side, 1};
  p.down = (covey_stack_input){array(m, experts * size, false), size, side, 1};
  const bool writes_rows =
      which == ANY_UP || which == ANY_FOR_TRAINING || which == ANY_DOWN_BACKWARD;
  const covey_output rows = {array(m, tokens * TOP_K * 2 * side, writes_rows), 2 * side, 1};
  if (which == ANY_DOWN_BACKWARD) {
    p.projected = (covey_output){array(m, tokens * TOP_K * 2 * side, false), 2 * side, 1};
    g.d_out = p.hidden;
    g.d_weights = output(m, tokens, TOP_K);
    g.d_down = (covey_stack_output){array(m, experts * size, true), size, side, 1};
    g.d_down_bias = output(m, experts, side);
  } else if (which == ANY_UP_BACKWARD) {
    g.d_hidden = output(m, tokens, side);
    g.d_gate_up = (covey_stack_output){array(m, experts * 2 * size, true), 2 * size, side, 1};
    g.d_gate_up_bias = output(m, experts, 2 * side);
  } else {
    p.projected = rows;
    p.out = output(m, tokens, side);
  }
  g.d_projected = rows;
  m->call.options = any_call_keep(&m->call, &options, sizeof options);
  m->call.problems = any_call_keep(&m->call, &p, sizeof p);
  m->call.gradients = any_call_keep(&m->call, &g, sizeof g);
}

static void make_lora(maker *m) {
  const covey_lora_options options = {.size = sizeof options, .dtype = COVEY_BF16};
  const covey_choices choices = make_choices(m);
  const int64_t tokens = choices.tokens * TOP_K, side = m->side, size = side * RANK;
  covey_lora_problem p = {sizeof p,           tokens, m->count,  side, side,
                          choices.index.data, 1,      .scale = 1};
  covey_apply_lora_gradients g = {.size = sizeof g};
  p.lora = (covey_lora){RANK,
                        {array(m, m->count * size, false), size, side, 1},
                        {array(m, m->count * size, false), size, RANK, 1}};
  p.x = p.base = g.d_out = input(m, tokens, side);
  p.out = g.d_x = output(m, tokens, side);
  if (m->call.operation == ANY_LORA_BACKWARD) {
    g.d_lora = (covey_lora_gradients){{array(m, m->count * size, true), size, side, 1},
                                      {array(m, m->count * size, true), size, RANK, 1}};
  }
  m->call.options = any_call_keep(&m->call, &options, sizeof options);
  m->call.problems = any_call_keep(&m->call, &p, sizeof p);
  m->call.gradients = any_call_keep(&m->call, &g, sizeof g);
}

any_call workload_of(operation which, int64_t count, int64_t side, bool on_paper) {
  maker m = {{which, .count = count}, count, side, (uintptr_t)on_paper << 40};
  if (which <= ANY_RAGGED) {
    make_products(&m);
  } else if (which <= ANY_BATCHED_BACKWARD) {
    make_attentions(&m);
  } else if (which == ANY_ROUTE) {
    make_route(&m);
  } else if (which >= ANY_LORA) {
    make_lora(&m);
  } else {
    make_layer(&m);
  }
  workload_clear_outputs(&m.call);
  return m.call;
}

bool workload_quantize(any_call *call) {
  const operation which = call->operation;
  if (which == ANY_TABLE || (which > ANY_RAGGED && which <= ANY_ROUTE) || which >= ANY_LORA)
    return false;
  covey_quantization *stored = any_call_allocate(call, (size_t)call->count * sizeof *stored, false);
  for (int64_t at = 0; at < call->count; at++)
    if (at % 3 < 2) stored[at].element = COVEY_E4M3;
  if (which <= ANY_RAGGED) {
    ((covey_gemm_options *)call->options)->b_quantization = call->rebound_b = stored;
    return true;
  }
  covey_experts_options *options = (covey_experts_options *)call->options;
  options->gate_up_quantization = options->down_quantization = stored;
  options->clamp = COVEY_CLAMP_GPT_OSS;
  options->limit = 7;
  covey_experts_gradients *gradients = (covey_experts_gradients *)call->gradients;
  gradients->d_gate_up.data = gradients->d_down.data = NULL;
  return true;
}

void workload_clear_outputs(const any_call *call) {
  for (const any_block *block = call->blocks; block; block = block->next)
    if (block->is_output) memset(block->data, UNWRITTEN, block->bytes);
}
