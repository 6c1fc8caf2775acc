/* Lists and packed batches of attentions, in both passes. */
#include "draw.h"

static covey_dtype draw_options(drawing *d) {
  covey_attention_options o = {.dtype = (covey_dtype)(1U + (unsigned)draw_enumerator(d, 4))};
  o.causal = draw_enumerator(d, 2);
  o.anchor = (covey_anchor)draw_enumerator(d, 2);
  o.has_scale = draw_enumerator(d, 2);
  if (o.has_scale || draw_is_wild(d)) o.scale = draw_scalar(d);
  if (draw_below(d, 4) == 3) o.softcap = draw_scalar(d);
  if (draw_below(d, 4) == 3) o.window_left = draw_size(d, INT64_MAX);
  if (draw_below(d, 4) == 3) o.window_right = draw_size(d, INT64_MAX);
  o.kernel = draw_kernel(d, covey_attention_kernel_name, o.dtype);
  o.deterministic = draw_enumerator(d, 2);
  o.fresh_outputs = draw_enumerator(d, 2);
  d->call.options = draw_sized(d, &o, sizeof o);
  return o.dtype;
}

static covey_heads_output draw_heads(drawing *d, role use, int bytes, int64_t tokens, int64_t heads,
                                     int64_t dim) {
  const drawn_array array = draw_array(d, use, bytes, tokens, heads, dim);
  return (covey_heads_output){array.data, array.strides[0], array.strides[1], array.strides[2]};
}

static covey_heads_input draw_heads_input(drawing *d, int bytes, int64_t tokens, int64_t heads,
                                          int64_t dim) {
  const covey_heads_output h = draw_heads(d, READ, bytes, tokens, heads, dim);
  return (covey_heads_input){h.data, h.token_stride, h.head_stride, h.dim_stride};
}

static void draw_sides(drawing *d, covey_attention_problem *p) {
  p->queries = draw_size(d, COVEY_MAX_TOKENS);
  p->keys = draw_size(d, COVEY_MAX_TOKENS);
  p->kv_heads = draw_size(d, COVEY_MAX_HEADS);
  p->heads = draw_is_wild(d) ? draw_size(d, COVEY_MAX_HEADS)
                             : product_of(p->kv_heads, 1 + draw_below(d, 9));
  p->dim = draw_size(d, COVEY_MAX_HEAD_DIM);
  p->v_dim = draw_below(d, 2) ? draw_size(d, COVEY_MAX_HEAD_DIM) : p->dim;
  add_work(d, p->queries, p->heads, p->keys);
  add_work(d, p->queries, p->heads, 1);
  add_work(d, p->keys, p->kv_heads, 1);
}

/* `g` is null in the forward pass. */
static void draw_attention(drawing *d, covey_dtype dtype, covey_attention_problem *p,
                           covey_attention_gradients *g) {
  const int bytes = size_of_dtype(dtype), lse_bytes = bytes == 8 ? 8 : 4;
  const role results = g ? READ : WRITTEN;
  draw_sides(d, p);
  p->q = draw_heads_input(d, bytes, p->queries, p->heads, p->dim);
  p->k = draw_heads_input(d, bytes, p->keys, p->kv_heads, p->dim);
  p->v = draw_heads_input(d, bytes, p->keys, p->kv_heads, p->v_dim);
  p->out = draw_heads(d, results, bytes, p->queries, p->heads, p->v_dim);
  if (g || draw_below(d, 2)) p->lse = draw_output(d, results, lse_bytes, p->heads, p->queries);
  if (!g) return;
  g->d_out = draw_heads_input(d, bytes, p->queries, p->heads, p->v_dim);
  if (draw_below(d, 2)) g->d_lse = draw_input(d, lse_bytes, p->heads, p->queries);
  g->d_q = draw_heads(d, WRITTEN, bytes, p->queries, p->heads, p->dim);
  g->d_k = draw_heads(d, WRITTEN, bytes, p->keys, p->kv_heads, p->dim);
  g->d_v = draw_heads(d, WRITTEN, bytes, p->keys, p->kv_heads, p->v_dim);
}

static void draw_packed(drawing *d, covey_dtype dtype, covey_attention_gradients *g) {
  covey_varlen_problem p = {.sequences = draw_size(d, COVEY_MAX_TOKENS)};
  const int64_t ends = p.sequences + (p.sequences < INT64_MAX);
  draw_attention(d, dtype, &p.whole, g);
  p.q_offsets = draw_offsets(d, ends, p.whole.queries);
  p.k_offsets = draw_offsets(d, ends, p.whole.keys);
  if (draw_below(d, 4) == 3) p.used_keys = draw_offsets(d, p.sequences, draw_below(d, 4));
  d->call.problems = draw_sized(d, &p, sizeof p);
}

void draw_attentions(drawing *d) {
  any_call *call = &d->call;
  const bool packed = call->operation >= ANY_PACKED;
  const covey_dtype dtype = draw_options(d);
  const int64_t length = packed ? 1 : draw_count(d);
  covey_attention_gradients *g = NULL;
  if (call->operation == ANY_ATTENTION_BACKWARD || call->operation == ANY_PACKED_BACKWARD)
    g = any_call_allocate(call, (size_t)length * sizeof *g, false);
  call->gradients = draw_is_wild(d) ? NULL : g;
  if (packed) {
    draw_packed(d, dtype, g);
    return;
  }
  covey_attention_problem *list = any_call_allocate(call, (size_t)length * sizeof *list, false);
  call->problems = draw_is_wild(d) ? NULL : list;
  const uint8_t *start = d->next;
  for (int64_t index = 0; index < length; index++) {
    rewind_for_member(d, start, index);
    draw_attention(d, dtype, &list[index], g ? &g[index] : NULL);
  }
  d->must_fail |= call->count != length;
}
