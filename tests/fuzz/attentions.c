/* Lists, packed batches and batches of attentions, in both passes. */
#include <string.h>

#include "draw.h"

static void draw_score_options(drawing *d, covey_attention_options *o) {
  o->bias_is_mask = draw_enumerator(d, 2);
  if (!o->bias_is_mask || draw_is_wild(d)) o->bias_dtype = (covey_dtype)draw_enumerator(d, 5);
  o->sinks_dtype = (covey_dtype)draw_enumerator(d, 5);
  o->slopes_dtype = (covey_dtype)draw_enumerator(d, 5);
  if (draw_below(d, 4) < 3) return;
  o->dropout = draw_is_wild(d) ? draw_scalar(d) : draw_below(d, 256) / 256.0;
  o->seed = (uint64_t)draw_wild(d);
  if (draw_below(d, 2)) o->seed_addend = draw_dense(d, READ, sizeof *o->seed_addend, 1, 1);
}

/* Returns them as the library sees them, with zeros past a size that is cut short. */
static covey_attention_options draw_options(drawing *d) {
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
  draw_score_options(d, &o);
  const size_t *sized = d->call.options = draw_sized(d, &o, sizeof o);
  if (sized && *sized < sizeof o) memset((char *)&o + *sized, 0, sizeof o - *sized);
  return o;
}

static int size_of_own(const covey_attention_options *o, covey_dtype dtype) {
  return size_of_dtype(dtype == COVEY_DTYPE_DEFAULT ? o->dtype : dtype);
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

/* Draws an array, and keeps the stride between its members. */
#define DRAW(array, member, value) ((array) = (value), strides->member = d->member_stride)

static void draw_gradients(drawing *d, const covey_attention_options *o,
                           const covey_attention_problem *p, covey_attention_gradients *g,
                           covey_member_strides *strides) {
  const int bytes = size_of_dtype(o->dtype), lse_bytes = bytes == 8 ? 8 : 4;
  DRAW(g->d_out, d_out, draw_heads_input(d, bytes, p->queries, p->heads, p->v_dim));
  if (draw_below(d, 2)) DRAW(g->d_lse, d_lse, draw_input(d, lse_bytes, p->heads, p->queries));
  DRAW(g->d_q, d_q, draw_heads(d, WRITTEN, bytes, p->queries, p->heads, p->dim));
  DRAW(g->d_k, d_k, draw_heads(d, WRITTEN, bytes, p->keys, p->kv_heads, p->dim));
  DRAW(g->d_v, d_v, draw_heads(d, WRITTEN, bytes, p->keys, p->kv_heads, p->v_dim));
  if ((p->sinks && draw_below(d, 2)) || draw_is_wild(d))
    DRAW(g->d_sinks, d_sinks, draw_dense(d, WRITTEN, lse_bytes, 1, p->heads));
  if (!(p->bias.data && !o->bias_is_mask && draw_below(d, 2)) && !draw_is_wild(d)) return;
  const bool sums_heads = p->heads > 0 && draw_below(d, 2);
  drawn_array x;
  DRAW(x, d_bias,
       draw_array(d, WRITTEN, size_of_own(o, o->bias_dtype), sums_heads ? 1 : p->heads, p->queries,
                  p->keys));
  g->d_bias =
      (covey_scores_output){x.data, sums_heads ? 0 : x.strides[0], x.strides[1], x.strides[2]};
}

/* `g` is null in the forward pass. */
static void draw_attention(drawing *d, const covey_attention_options *o, covey_attention_problem *p,
                           covey_attention_gradients *g, covey_member_strides *strides) {
  const int bytes = size_of_dtype(o->dtype), lse_bytes = bytes == 8 ? 8 : 4;
  const role results = g ? READ : WRITTEN;
  draw_sides(d, p);
  DRAW(p->q, q, draw_heads_input(d, bytes, p->queries, p->heads, p->dim));
  DRAW(p->k, k, draw_heads_input(d, bytes, p->keys, p->kv_heads, p->dim));
  DRAW(p->v, v, draw_heads_input(d, bytes, p->keys, p->kv_heads, p->v_dim));
  DRAW(p->out, out, draw_heads(d, results, bytes, p->queries, p->heads, p->v_dim));
  if (g || draw_below(d, 2))
    DRAW(p->lse, lse, draw_output(d, results, lse_bytes, p->heads, p->queries));
  const bool is_packed =
      d->call.operation == ANY_PACKED || d->call.operation == ANY_PACKED_BACKWARD;
  if (is_packed ? draw_is_wild(d) : draw_below(d, 2)) {
    drawn_array x;
    DRAW(x, bias,
         draw_array(d, READ, o->bias_is_mask ? 1 : size_of_own(o, o->bias_dtype), p->heads,
                    p->queries, p->keys));
    p->bias = (covey_scores_input){x.data, x.strides[0], x.strides[1], x.strides[2]};
  }
  if (draw_below(d, 4) == 3)
    DRAW(p->sinks, sinks, draw_dense(d, READ, size_of_own(o, o->sinks_dtype), 1, p->heads));
  if (!is_packed && draw_below(d, 4) == 3)
    DRAW(p->alibi_slopes, alibi_slopes,
         draw_dense(d, READ, size_of_own(o, o->slopes_dtype), 1, p->heads));
  if (draw_below(d, 4) == 3)
    DRAW(p->lse_remainder, lse_remainder, draw_dense(d, results, lse_bytes, p->heads, p->queries));
  if (g) draw_gradients(d, o, p, g, strides);
}

static void draw_packed(drawing *d, const covey_attention_options *o,
                        covey_attention_gradients *g) {
  covey_varlen_problem p = {.sequences = draw_size(d, COVEY_MAX_TOKENS)};
  const int64_t ends = p.sequences + (p.sequences < INT64_MAX);
  draw_attention(d, o, &p.whole, g, &(covey_member_strides){0});
  p.q_offsets = draw_offsets(d, ends, p.whole.queries);
  p.k_offsets = draw_offsets(d, ends, p.whole.keys);
  if (draw_below(d, 4) == 3) p.used_keys = draw_offsets(d, p.sequences, draw_below(d, 4));
  if (draw_below(d, 4) == 3) {
    d->is_stacked = true;
    d->members = p.sequences;
    p.whole.alibi_slopes = draw_dense(d, READ, size_of_own(o, o->slopes_dtype), 1, p.whole.heads);
    p.slopes_stride = d->member_stride;
  }
  d->call.problems = draw_sized(d, &p, sizeof p);
}

static void draw_batch(drawing *d, const covey_attention_options *o, covey_attention_gradients *g) {
  covey_batched_problem p = {.members = draw_size(d, COVEY_MAX_TOKENS)};
  d->is_stacked = true;
  d->members = p.members;
  draw_attention(d, o, &p.first, g, &p.strides);
  d->is_stacked = false;
  if (draw_below(d, 2)) p.key_mask = draw_input(d, 1, p.members, p.first.keys);
  d->call.problems = draw_sized(d, &p, sizeof p);
}

void draw_attentions(drawing *d) {
  any_call *call = &d->call;
  const bool is_list = call->operation < ANY_PACKED;
  const covey_attention_options o = draw_options(d);
  const int64_t length = is_list ? draw_count(d) : 1;
  covey_attention_gradients *g = NULL;
  if (is_attention_backward(call->operation))
    g = any_call_allocate(call, (size_t)length * sizeof *g, false);
  call->gradients = draw_is_wild(d) ? NULL : g;
  if (!is_list) {
    (call->operation >= ANY_BATCHED ? draw_batch : draw_packed)(d, &o, g);
    return;
  }
  covey_attention_problem *list = any_call_allocate(call, (size_t)length * sizeof *list, false);
  call->problems = draw_is_wild(d) ? NULL : list;
  const uint8_t *start = d->next;
  for (int64_t index = 0; index < length; index++) {
    rewind_for_member(d, start, index);
    draw_attention(d, &o, &list[index], g ? &g[index] : NULL, &(covey_member_strides){0});
  }
  d->must_fail |= call->count != length;
}
