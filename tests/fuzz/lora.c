/* LoRA with an adapter for each token. */
#include "draw.h"

static void draw_index(drawing *d, covey_lora_problem *p) {
  p->index_type = (covey_index_type)draw_enumerator(d, 2);
  const int bytes = p->index_type == COVEY_INT64 ? 8 : 4;
  const covey_input index = draw_input(d, bytes, p->tokens, 1);
  p->index = index.data;
  p->index_stride = index.row_stride;
  if (d->too_large || !index.data || (uintptr_t)index.data % (uintptr_t)bytes) return;
  const int adapters = p->adapters >= 0 && p->adapters < 10 ? (int)p->adapters : 10;
  for (int64_t token = 0; token < p->tokens; token++) {
    store_index(index.data, p->index_type, token * index.row_stride,
                draw_is_wild(d) ? draw_wild(d) : draw_below(d, adapters + 1) - 1);
  }
}

static covey_stack_input draw_factor(drawing *d, int bytes, int64_t adapters, int64_t rows,
                                     int64_t cols) {
  const covey_stack_output s = draw_stack_output(d, READ, bytes, adapters, rows, cols);
  return (covey_stack_input){s.data, s.expert_stride, s.row_stride, s.col_stride};
}

void draw_adapters(drawing *d) {
  covey_lora_options o = {.dtype = (covey_dtype)(1U + (unsigned)draw_enumerator(d, 4))};
  o.allow_tf32 = draw_enumerator(d, 2);
  o.fresh_outputs = draw_enumerator(d, 2);
  covey_lora_problem p = {.tokens = draw_size(d, COVEY_MAX_CHOICES)};
  covey_apply_lora_gradients g = {0};
  p.adapters = draw_size(d, COVEY_MAX_EXPERTS);
  p.n = draw_size(d, COVEY_MAX_LAYER_SIDE);
  p.k = draw_size(d, COVEY_MAX_LAYER_SIDE);
  const int64_t rank = p.lora.rank = draw_size(d, COVEY_MAX_LAYER_SIDE);
  p.reserved = draw_is_wild(d);
  p.scale = draw_scalar(d);
  add_work(d, p.tokens, 1, 1);
  add_work(d, p.adapters, 1, 1);
  add_work(d, p.tokens, rank, 1);
  add_work(d, p.tokens, p.n, 1 + rank / 16);
  add_work(d, p.tokens, p.k, 1 + rank / 16);
  draw_index(d, &p);

  const int bytes = size_of_dtype(o.dtype), left_out = draw_below(d, 8);
  p.x = draw_input(d, bytes, p.tokens, p.k);
  p.lora.a = draw_factor(d, bytes, p.adapters, rank, p.k);
  p.lora.b = draw_factor(d, bytes, p.adapters, p.n, rank);
  if (d->call.operation == ANY_LORA) {
    p.out = draw_output(d, WRITTEN, bytes, p.tokens, p.n);
    if (!(left_out & 1)) p.base = (covey_input){p.out.data, p.out.row_stride, p.out.col_stride};
    if (!(left_out & 2)) p.base = draw_input(d, bytes, p.tokens, p.n);
  } else {
    g.d_out = draw_input(d, bytes, p.tokens, p.n);
    if (!(left_out & 1)) g.d_x = draw_output(d, WRITTEN, bytes, p.tokens, p.k);
    if (!(left_out & 2)) g.d_lora.d_a = draw_stack_output(d, WRITTEN, bytes, p.adapters, rank, p.k);
    if (!(left_out & 4)) g.d_lora.d_b = draw_stack_output(d, WRITTEN, bytes, p.adapters, p.n, rank);
  }
  d->call.options = draw_sized(d, &o, sizeof o);
  d->call.problems = draw_sized(d, &p, sizeof p);
  d->call.gradients = draw_sized(d, &g, sizeof g);
}
