/* Random biases, masks, sinks, slopes and dropout. */
#include "support/attention/drawing.h"
#include "support/check.h"
#include "support/gemm/draw.h"

/* A larger bias is broadcast along one side after another, and a larger d_bias is summed. */
enum { MOST_BIAS_ELEMENTS = 1 << 20 };

static covey_dtype draw_dtype(const drawing *d, int own_percent) {
  if (!rng_percent(d->r, own_percent)) return RNG_PICK(d->r, all_dtypes);
  return rng_percent(d->r, 50) ? COVEY_DTYPE_DEFAULT : d->reach->dtype;
}

static covey_dtype resolved(const drawing *d, covey_dtype dtype) {
  return dtype == COVEY_DTYPE_DEFAULT ? d->reach->dtype : dtype;
}

static void draw_dropout(const drawing *d) {
  static const double chances[] = {0.01, 0.1, 0.1, 0.25, 0.5, 0.5, 0.8};
  attention_call *call = d->call;
  call->options.dropout = RNG_PICK(d->r, chances);
  call->options.seed = rng_percent(d->r, 20) ? 0 : rng_next(d->r);
  if (rng_percent(d->r, 60)) return;
  call->seed_addend = (index_array){must_allocate(1, sizeof(int64_t)), COVEY_INT64, 0};
  call->seed_addend.values[0] = (int64_t)rng_next(d->r);
}

void draw_score_options(drawing *d) {
  attention_call *call = d->call;
  rng *r = d->r;
  /* A bias or a slope would shorten a long sum. */
  bool may_bias = call->form != FORM_PACKED && !has_long_sums(d), drops = false;
  bool changes = rng_percent(r, d->reach->changed_percent) || d->reach->focus;
  if (d->reach->is_paged && has_long_sums(d)) changes = false;
  while (changes && !d->has_bias && !d->has_slopes && !drops) {
    d->has_bias = may_bias && (rng_percent(r, 60) || d->reach->focus);
    d->has_slopes = !has_long_sums(d) && rng_percent(r, 25);
    drops = rng_percent(r, 25) && !d->reach->is_paged;
  }
  if (drops) draw_dropout(d);
  /* One member's remainder takes a whole list off the barest kernels. */
  d->has_remainder = rng_percent(r, changes ? 40 : 10) && !d->reach->is_paged;
  d->has_sinks = rng_percent(r, 30);
  if (d->has_sinks) call->options.sinks_dtype = draw_dtype(d, 30);
  if (d->has_slopes) call->options.slopes_dtype = draw_dtype(d, 30);
  if (d->has_bias && d->reach->focus != FOCUS_GRADIENT)
    call->options.bias_is_mask = rng_percent(r, 30);
  if (d->has_bias && !call->options.bias_is_mask) call->options.bias_dtype = draw_dtype(d, 55);
  /* On a GPU a weight of 0 may still meet a gap's V, and a gradient of 0 its K. */
  bool is_cpu = call->memory->device->backend == COVEY_BACKEND_CPU;
  bool has_nans = call->form == FORM_BATCHED && rng_percent(r, 40);
  call->has_nan_k_in_gaps = has_nans && (is_cpu || !is_backward(d));
  call->has_nan_v_in_gaps = has_nans && is_cpu;
}

int64_t place_matrices(const drawing *d, matrix *x, int64_t skew, int64_t count, bool is_output,
                       const char *role, int64_t owner) {
  int64_t stride = matrix_span(x);
  if (rng_percent(d->r, 30)) stride += rng_between(d->r, 1, 9);
  if (rng_percent(d->r, 10)) stride = -stride;
  if (count == 0 || (!is_output && rng_percent(d->r, 40))) stride = 0;
  x->seed = rng_next(d->r);
  matrix_reserve_stack(x, d->call->memory, skew, count, stride, role);
  d->call->memory->buffers[x->buffer].owner = owner;
  return stride;
}

/* Aligned no better than it must be. */
static int64_t place_dense(const drawing *d, matrix *x, covey_dtype dtype, int64_t rows,
                           int64_t cols, int64_t count, bool is_output, const char *role,
                           int64_t owner) {
  *x = (matrix){dtype, rows, cols, .row_stride = cols, .col_stride = 1};
  return place_matrices(d, x, rng_between(d->r, 0, 3), count, is_output, role, owner);
}

typedef struct broadcast {
  bool members, heads, queries, keys;
} broadcast;

static heads_array shrunk(const drawing *d, const attention *a, broadcast along) {
  const covey_attention_options *options = &d->call->options;
  heads_array x = heads_shaped(
      options->bias_is_mask ? COVEY_DTYPE_DEFAULT : resolved(d, options->bias_dtype),
      along.queries ? 1 : a->queries, along.heads ? 1 : a->heads, along.keys ? 1 : a->keys);
  x.first.is_mask = options->bias_is_mask;
  x.members.count = along.members ? 0 : batch_members(d);
  return x;
}

static bool fits(const drawing *d, const attention *a, broadcast along) {
  heads_array x = shrunk(d, a, along);
  int64_t copies = d->call->form == FORM_LIST ? d->call->count / 4 : x.members.count;
  return (copies ? copies : 1) * x.heads * x.first.rows * x.first.cols <= MOST_BIAS_ELEMENTS;
}

static heads_array place_scores(const drawing *d, const attention *a, broadcast along,
                                bool is_output, int64_t owner) {
  heads_array x = shrunk(d, a, along);
  layout_style style = rng_percent(d->r, 45) ? LAYOUT_ALIGNED : draw_style(d->r);
  int64_t skew = heads_draw_strides(&x, d->r, style, is_output);
  if (along.keys) x.first.col_stride = 0;
  if (along.queries) x.first.row_stride = 0;
  if (along.heads) x.head_stride = 0;
  x.first.rows = a->queries;
  x.first.cols = a->keys;
  x.heads = a->heads;
  x.first.seed = rng_next(d->r);
  heads_reserve(&x, d->call->memory, skew, is_output ? "d_bias" : "bias", owner);
  return x;
}

static void draw_bias(const drawing *d, attention *a, int64_t owner) {
  rng *r = d->r;
  broadcast along;
  along.members = rng_percent(r, 50);
  along.heads = rng_percent(r, 40);
  along.queries = rng_percent(r, 15);
  along.keys = rng_percent(r, 5) && d->reach->focus != FOCUS_BLOCKS;
  along.heads |= !fits(d, a, along);
  along.members |= !fits(d, a, along);
  along.queries |= !fits(d, a, along);
  a->bias = place_scores(d, a, along, false, owner);
  bool is_mask = a->bias.first.is_mask;
  a->pattern = (bias_pattern)rng_between(r, PATTERN_SPECKS, PATTERN_BLOCKS);
  if (!is_mask && rng_percent(r, 35)) a->pattern = PATTERN_NONE;
  if (d->reach->focus == FOCUS_BLOCKS)
    a->pattern = rng_percent(r, 80) ? PATTERN_BLOCKS : PATTERN_BAND;
  a->hides_by_lowest = !is_mask && a->pattern != PATTERN_NONE &&
                       rng_percent(r, a->pattern == PATTERN_ROWS ? 60 : 25);

  if (!is_backward(d) || is_mask || (rng_percent(r, 35) && d->reach->focus != FOCUS_GRADIENT))
    return;
  broadcast sums = {along.members, along.heads, false, false};
  if (rng_percent(r, 15)) sums.members = !sums.members;
  if (rng_percent(r, 15)) sums.heads = !sums.heads;
  sums.heads |= !fits(d, a, sums);
  sums.members |= !fits(d, a, sums);
  if (fits(d, a, sums)) a->d_bias = place_scores(d, a, sums, true, owner);
}

static void draw_key_mask(const drawing *d, attention *a) {
  matrix *x = &a->key_mask;
  *x = (matrix){.rows = d->call->count, .cols = a->keys, .row_stride = a->keys, .col_stride = 1};
  x->is_mask = true;
  x->seed = rng_next(d->r);
  int64_t skew = rng_percent(d->r, 45) ? 0 : matrix_draw_strides(x, d->r, draw_style(d->r), false);
  if (rng_percent(d->r, 8)) x->row_stride = 0;
  matrix_reserve(x, d->call->memory, skew, "key_mask", 0);
}

static bool member_has(const drawing *d, bool call_has) {
  return call_has && (d->call->form != FORM_LIST || d->call->count == 1 || rng_percent(d->r, 80));
}

void draw_score_arrays(const drawing *d, attention *a, int64_t owner) {
  const attention_call *call = d->call;
  covey_dtype sums = d->reach->dtype == COVEY_F64 ? COVEY_F64 : COVEY_F32;
  int64_t members = batch_members(d);
  if (member_has(d, d->has_bias)) draw_bias(d, a, owner);
  if (member_has(d, d->has_sinks)) {
    a->strides.sinks = place_dense(d, &a->sinks, resolved(d, call->options.sinks_dtype), 1,
                                   a->heads, members, false, "sinks", owner);
    if (is_backward(d) && rng_percent(d->r, 75))
      a->strides.d_sinks =
          place_dense(d, &a->d_sinks, sums, 1, a->heads, members, true, "d_sinks", owner);
  }
  if (member_has(d, d->has_slopes))
    a->strides.slopes =
        place_dense(d, &a->slopes, resolved(d, call->options.slopes_dtype), 1, a->heads,
                    call->form == FORM_LIST ? 0 : call->count, false, "alibi_slopes", owner);
  if (a->hides_by_lowest || member_has(d, d->has_remainder))
    a->strides.remainder = place_dense(d, &a->remainder, sums, a->heads, a->queries, members, true,
                                       "lse_remainder", owner);
  if (call->form == FORM_BATCHED && rng_percent(d->r, 65)) draw_key_mask(d, a);
}
