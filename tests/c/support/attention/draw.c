#include "support/attention/draw.h"

#include "support/attention/drawing.h"
#include "support/check.h"
#include "support/gemm/draw.h"

static bool takes(arena *memory, const kernel_reach *reach, int64_t dim, int64_t v_dim,
                  int64_t skew) {
  attention_call call = attention_create(memory, reach->dtype, FORM_LIST, 1);
  call.options.kernel = reach->kernel;
  attention *a = call.members;
  *a = (attention){.queries = 2, .keys = 2, .heads = 1, .kv_heads = 1, .dim = dim, .v_dim = v_dim};
  attention_shape_arrays(a, reach->dtype);
  attention_reserve_arrays(a, memory, VALUES_PADDING, 0);
  a->q.first.origin += skew * facts_of(reach->dtype)->size;
  attention_commit(&call);
  bool is_taken = strcmp(attention_explain(&call), reach->kernel) == 0;
  attention_free(&call);
  return is_taken;
}

kernel_reach attention_reach(arena *memory, covey_dtype dtype, const char *kernel) {
  kernel_reach reach = {
      kernel, dtype, {8, COVEY_MAX_HEAD_DIM}, COVEY_MAX_HEAD_DIM, .changed_percent = 45};
  if (!kernel) return reach;
  while (reach.dims.most > 0 && !takes(memory, &reach, reach.dims.most, 8, 0)) reach.dims.most -= 8;
  if (reach.dims.most == 0) give_up("%s takes no problem when it is forced", kernel);
  while (!takes(memory, &reach, reach.dims.most, reach.most_v_dim, 0)) reach.most_v_dim -= 8;
  while (!takes(memory, &reach, reach.dims.least, 8, 0)) reach.dims.least += 8;
  reach.needs_alignment = !takes(memory, &reach, reach.dims.most, 8, 1);
  if (reach.needs_alignment) reach.changed_percent = strstr(kernel, "_mod") ? 90 : RARELY_CHANGED;
  return reach;
}

static int64_t least(int64_t x, int64_t y) { return x < y ? x : y; }

static int64_t draw_dim(const drawing *d, int64_t limit) {
  range dims = d->reach->dims;
  int64_t top = limit < dims.least ? dims.least : least(limit, dims.most) / 8 * 8;
  if (rng_percent(d->r, 70)) top = least(top, 256); /* No fast kernel takes more. */
  if (!d->reach->kernel && rng_percent(d->r, 66))
    top = least(top, rng_percent(d->r, 50) && dims.least <= 64 ? 64 : 128);
  int64_t dim = rng_percent(d->r, 45) ? top : 8 * rng_between(d->r, dims.least / 8, top / 8);
  if (d->is_tidy || rng_percent(d->r, 40)) return dim;
  return rng_percent(d->r, 12) ? rng_between(d->r, 0, 3) : dim - rng_between(d->r, 1, 7);
}

/* Sets heads and dims, and returns the most queries that a member may then have. */
static int64_t draw_heads(const drawing *d, attention *a) {
  static const int64_t groups[] = {1, 1, 1, 1, 2, 2, 3, 4, 4, 7, 8, 8, 48, 65, 128};
  const attention_shape *shape = d->shape;
  int64_t share = shape->elements / (d->call->count + 1), dim_limit = COVEY_MAX_HEAD_DIM;
  a->kv_heads = shape->kv_heads ? shape->kv_heads : rng_between(d->r, 1, 3);
  int64_t group = shape->kv_heads
                      ? rng_between(d->r, 1, shape->queries.most > 10 * LEAST_LONG_SIDE ? 1 : 2)
                      : RNG_PICK(d->r, groups);
  if (shape->kv_heads)
    dim_limit = share / (a->kv_heads * (shape->keys.most * (100 - shape->short_percent) / 100 + 6));
  a->dim = draw_dim(d, dim_limit);
  a->v_dim = least(rng_percent(d->r, 70) ? a->dim : draw_dim(d, dim_limit), d->reach->most_v_dim);
  int64_t width = (a->dim + a->v_dim) / 2 + 8;
  if (!shape->kv_heads && a->kv_heads * width * shape->keys.most > share) a->kv_heads = 1;
  a->heads = a->kv_heads * group;
  int64_t most_queries = shape->kv_heads ? shape->queries.most : share / (a->heads * width) + 2;
  if (is_backward(d) && !shape->kv_heads && rng_percent(d->r, 3)) {
    a->heads = 0; /* The KV heads' gradients are still written. */
    if (rng_percent(d->r, 30)) a->kv_heads = 0;
  }
  return most_queries;
}

static int64_t draw_length(rng *r, range within) {
  if (within.most <= within.least) return within.most;
  return within.least ? rng_between(r, within.least, within.most) : rng_extent(r, within.most);
}

static void draw_lengths(const drawing *d, int64_t most_queries, int64_t *queries, int64_t *keys) {
  const attention_shape *shape = d->shape;
  if (rng_percent(d->r, shape->short_percent)) {
    *queries = rng_between(d->r, 0, least(6, shape->queries.most));
    *keys = rng_percent(d->r, 50) ? *queries : rng_between(d->r, 0, 6);
    return;
  }
  int64_t top = least(most_queries, shape->queries.most);
  *queries = draw_length(d->r, (range){least(shape->queries.least, top), top});
  bool is_square =
      top > 8 && *queries >= shape->keys.least && rng_percent(d->r, 35) && !has_long_sums(d);
  *keys = is_square ? *queries : draw_length(d->r, shape->keys);
}

static void place(const drawing *d, heads_array *x, bool is_output, const char *role,
                  int64_t owner) {
  if (x->first.rows * x->first.cols == 0 && rng_percent(d->r, 50)) {
    x->first.dtype = COVEY_DTYPE_DEFAULT;
    return;
  }
  layout_style style = d->is_tidy ? LAYOUT_ALIGNED : draw_style(d->r);
  x->first.seed = rng_next(d->r);
  x->first.values = is_output ? VALUES_PADDING : VALUES_REALS;
  if (batch_members(d)) heads_stack(x, batch_members(d));
  int64_t skew = d->is_dense ? 0 : heads_draw_strides(x, d->r, style, is_output);
  heads_reserve(x, d->call->memory, skew, role, owner);
}

/* Returns the stride between members. */
static int64_t place_per_query(const drawing *d, matrix *x, bool is_output, const char *role,
                               int64_t owner) {
  int64_t skew =
      rng_percent(d->r, 50) ? 0 : matrix_draw_strides(x, d->r, draw_style(d->r), is_output);
  return place_matrices(d, x, skew, batch_members(d), is_output, role, owner);
}

/* As the gradient of one projection's output: d_q, d_k and d_v are runs of one array's heads. */
static void interleave_gradients(const drawing *d, attention *a, int64_t owner) {
  heads_array all = heads_shaped(d->reach->dtype, 1 + (a->queries > a->keys ? a->queries : a->keys),
                                 a->heads + 2 * a->kv_heads, a->dim > a->v_dim ? a->dim : a->v_dim);
  place(d, &all, true, "d_q, d_k and d_v", owner);
  heads_array *parts[] = {&a->d_q, &a->d_k, &a->d_v};
  for (int64_t i = 0, head = 0; i < COUNT_OF(parts); head += parts[i++]->heads) {
    matrix first = heads_at(&all, head);
    first.rows = parts[i]->first.rows;
    first.cols = parts[i]->first.cols;
    *parts[i] = (heads_array){first, parts[i]->heads, all.head_stride, all.members};
  }
}

static void draw_gradients(const drawing *d, attention *a, matrix dense_lse, int64_t owner) {
  attention_shape_gradients(a, d->reach->dtype);
  /* Now and then one of these arrays alone rules a fast kernel out. */
  drawing odd = *d;
  odd.is_tidy = odd.is_dense = false;
  int64_t which = rng_between(d->r, 0, 39);
  if (which == 0) { /* The gradient of a sum. */
    a->d_out.first.row_stride = a->d_out.first.col_stride = a->d_out.head_stride = 0;
    odd.is_dense = true;
  }
  place(which <= 2 ? &odd : d, &a->d_out, false, "d_out", owner);
  if (rng_percent(d->r, 25)) {
    interleave_gradients(d, a, owner);
  } else {
    place(which == 3 ? &odd : d, &a->d_q, true, "d_q", owner);
    place(which == 4 ? &odd : d, &a->d_k, true, "d_k", owner);
    place(which == 5 ? &odd : d, &a->d_v, true, "d_v", owner);
  }
  if (rng_percent(d->r, 60)) return;
  a->d_lse = dense_lse;
  a->d_lse.values = VALUES_REALS;
  a->strides.d_lse = place_per_query(d, &a->d_lse, false, "d_lse", owner);
}

static void draw_arrays(const drawing *d, attention *a, int64_t owner) {
  attention_shape_arrays(a, d->reach->dtype);
  place(d, &a->q, false, "q", owner);
  place(d, &a->k, false, "k", owner);
  place(d, &a->v, false, "v", owner);
  place(d, &a->out, true, "out", owner);
  if (is_backward(d)) draw_gradients(d, a, a->lse, owner);
  if (has_long_sums(d))
    a->q.first.values = a->v.first.values = a->d_out.first.values = VALUES_POSITIVE;
  /* Equal terms all round the same way. */
  if (has_long_sums(d) && rng_percent(d->r, 50))
    a->q.first.row_stride = a->v.first.row_stride = a->d_out.first.row_stride = 0;
  if (!is_backward(d) && rng_percent(d->r, 25))
    a->lse = (matrix){0};
  else
    a->strides.lse = place_per_query(d, &a->lse, true, "lse", owner);
  draw_score_arrays(d, a, owner);
}

static void draw_list(const drawing *d) {
  bool is_mixed = !d->is_dense && rng_percent(d->r, is_backward(d) ? 75 : 60);
  attention like = {0};
  int64_t most_queries = 0;
  for (int64_t i = 0; i < d->call->count; i++) {
    drawing own = *d;
    if (is_mixed && i > 0 && rng_percent(d->r, 15)) own.is_tidy = !own.is_tidy;
    if (is_mixed || i == 0) most_queries = draw_heads(&own, &like);
    attention *a = &d->call->members[i];
    *a = like;
    draw_lengths(&own, most_queries, &a->queries, &a->keys);
    draw_arrays(&own, a, i);
  }
}

static void spoil(rng *r, index_array *x, int64_t count, int64_t length) {
  x->values[rng_between(r, 0, count - 1)] = rng_wild_index(r, length, x->type == COVEY_INT64);
}

static int64_t draw_margin(rng *r, int percent, int64_t limit) {
  return rng_percent(r, percent) ? rng_between(r, 1, least(limit, rng_percent(r, 50) ? 8 : 300))
                                 : 0;
}

static void draw_packed(const drawing *d) {
  attention_call *call = d->call;
  rng *r = d->r;
  attention *whole = &call->whole;
  int64_t most_queries = draw_heads(d, whole), count = call->count;
  /* Spare queries count as tiles, and would keep blocks from sharing keys. */
  int64_t most_spare = least(most_queries, d->shape->queries.most);
  int64_t *q_offsets = call->q_offsets.values, *k_offsets = call->k_offsets.values;
  if (rng_percent(r, 35) || d->reach->is_paged)
    call->used_keys.values = must_allocate((size_t)count, sizeof(int64_t));
  q_offsets[0] = draw_margin(r, 20, most_spare);
  k_offsets[0] = draw_margin(r, 20, 300);
  for (int64_t s = 0; s < count; s++) {
    int64_t queries = 0, keys = 0;
    draw_lengths(d, most_queries, &queries, &keys);
    if (call->used_keys.values) {
      call->used_keys.values[s] = keys;
      keys += draw_margin(r, 70, keys + 4);
    }
    q_offsets[s + 1] = q_offsets[s] + queries;
    k_offsets[s + 1] = k_offsets[s] + keys;
  }
  whole->queries = q_offsets[count] + draw_margin(r, 35, most_spare);
  whole->keys = k_offsets[count] + draw_margin(r, 35, 300);
  index_array *indices[] = {&call->q_offsets, &call->k_offsets, &call->used_keys};
  for (int64_t i = 0; i < COUNT_OF(indices); i++)
    indices[i]->type = rng_percent(r, 60) ? COVEY_INT32 : COVEY_INT64;

  bool runs_bad_indices =
      call->memory->device->backend == COVEY_BACKEND_CUDA && !d->reach->is_paged;
  bool is_read = count > 0 && whole->queries > 0 && whole->v_dim > 0 &&
                 (!is_backward(d) || whole->heads * whole->dim > 0);
  if (runs_bad_indices && is_read && rng_percent(r, 15)) {
    int64_t which = rng_between(r, 0, call->used_keys.values ? 4 : 2);
    if (which == 0 || which == 2) spoil(r, &call->q_offsets, count + 1, whole->queries);
    if (which == 1 || which == 2) spoil(r, &call->k_offsets, count + 1, whole->keys);
    if (which > 2) spoil(r, &call->used_keys, count, whole->keys);
  }
  draw_arrays(d, whole, 0);
}

/* All members are as long as one, so fewer fit than a list would have. */
static void draw_batch(const drawing *d) {
  attention_call *call = d->call;
  attention *a = &call->whole;
  attention_shape shape = *d->shape;
  if (shape.short_percent > 50) shape.short_percent = 50;
  drawing own = *d;
  own.shape = &shape;
  draw_lengths(&own, draw_heads(d, a), &a->queries, &a->keys);
  int64_t elements = (a->queries * a->heads + a->keys * a->kv_heads) * (a->dim + a->v_dim + 16) / 2;
  call->count = call->member_count = least(call->count, 2 * shape.elements / (elements + 1) + 1);
  draw_arrays(d, a, 0);
}

/* A NaN member would spoil a sum over all of them. */
static bool sums_over_members(const attention_call *call) {
  const attention *a = &call->whole;
  if (call->form == FORM_PACKED) return matrix_exists(&a->d_sinks);
  return matrix_exists(&a->d_bias.first) && a->d_bias.members.stride == 0;
}

static int64_t draw_window(const drawing *d) {
  if (rng_percent(d->r, 8)) return rng_percent(d->r, 50) ? INT64_MAX : (INT64_C(1) << 32) + 1;
  return 1 + rng_extent(d->r, rng_percent(d->r, 30) ? 8 : d->shape->keys.most);
}

static void draw_options(const drawing *d, int64_t dim) {
  /* The scores' spread is a third of the sharpness: from a flat softmax to a few keys' alone. */
  static const double sharpnesses[] = {0.5, 3, 6, 6, 12, 40}, caps[] = {0.5, 2, 5, 30};
  covey_attention_options *options = &d->call->options;
  rng *r = d->r;
  options->causal = rng_percent(r, 45);
  /* From the top left, a few queries would see few of their many keys. */
  options->anchor =
      rng_percent(r, d->shape->queries.most > 8 ? 30 : 8) ? COVEY_TOP_LEFT : COVEY_BOTTOM_RIGHT;
  if (rng_percent(r, 28)) options->window_left = draw_window(d);
  if (rng_percent(r, 22)) options->window_right = draw_window(d);
  if (has_long_sums(d)) {
    options->causal = 0;
    options->window_left = options->window_right = 0;
  }
  if (rng_percent(r, 20)) options->softcap = RNG_PICK(r, caps);
  options->has_scale = rng_percent(r, 75);
  if (!options->has_scale) return;
  options->scale = RNG_PICK(r, sharpnesses) / sqrt((double)(dim ? dim : 1));
  if (!d->is_tidy && rng_percent(r, 20)) options->scale *= rng_percent(r, 30) ? 0 : -1;
}

attention_call attention_draw(arena *memory, rng *r, const attention_shape *shape,
                              attention_pass pass, attention_form form, const kernel_reach *reach) {
  int64_t count = rng_between(r, shape->members.least, shape->members.most);
  attention_call call = attention_create(memory, reach->dtype, form, count);
  call.pass = pass;
  call.options.kernel = reach->kernel;
  int tidy_percent = reach->needs_alignment ? 97 : reach->kernel ? 30 : 70;
  drawing d = {&call, r, shape, reach, .is_tidy = rng_percent(r, tidy_percent)};
  d.is_dense = rng_percent(r, form == FORM_LIST && count > 16 && pass == PASS_FORWARD ? 65 : 20);
  draw_score_options(&d);
  (form == FORM_LIST ? draw_list : form == FORM_PACKED ? draw_packed : draw_batch)(&d);
  draw_options(&d, form == FORM_LIST && count > 0 ? call.members[0].dim : call.whole.dim);
  if (call.count > 1 && !sums_over_members(&call) && rng_percent(r, 30))
    call.nan_member = rng_between(r, 0, call.count - 1);
  if (pass == PASS_BACKWARD) call.options.deterministic = rng_percent(r, 45);
  if (reach->is_paged) draw_pages(&d);
  attention_commit(&call);
  return call;
}
