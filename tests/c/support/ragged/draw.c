#include "support/ragged/draw.h"

#include <stdlib.h>

#include "support/gemm/draw.h"

/* A stack of inputs with more elements than this is mostly shared by all groups. */
enum { LARGE_STACK = 12 << 20 };
enum { MOST_LONG_GROUPS = 12, SHORT_GROUP = 70 };

/* Returns the length of the cut side. */
static int64_t draw_offsets(ragged_call *call, rng *r, range lengths, bool is_large) {
  static const int idle_percents[] = {0, 0, 10, 10, 30, 85};
  int idle = is_large ? 3 : RNG_PICK(r, idle_percents);
  int tiny = is_large ? 5 : rng_percent(r, 15) ? 90 : 20;
  int64_t multiple = rng_percent(r, 12) ? INT64_C(8) << rng_between(r, 0, 4) : 1, end = 0;
  if (multiple > lengths.most) multiple = 1;
  for (int64_t g = 0; g < call->groups; g++) {
    int64_t length = draw_extent(r, lengths);
    if (rng_percent(r, tiny)) length = rng_between(r, 1, 16);
    if (rng_percent(r, idle)) length = 0;
    call->offsets[g] = end += (length + multiple - 1) / multiple * multiple;
  }
  if (call->groups > 0 && rng_percent(r, 55)) return end;
  return end + rng_between(r, 1, rng_percent(r, 50) ? 20 : 600);
}

static void spoil_offsets(ragged_call *call, rng *r, int64_t length) {
  bool is_long = call->offset_type == COVEY_INT64;
  for (int64_t left = rng_between(r, 1, 3); left > 0; left--) {
    int64_t g = rng_between(r, 0, call->groups - 1);
    call->offsets[g] = rng_wild_index(r, length, is_long);
  }
}

static void draw_extents(ragged_call *call, rng *r, const ragged_shape *shape, bool swapped) {
  product *p = &call->whole;
  int64_t *length = swapped ? &p->n : &p->m, *side = swapped ? &p->m : &p->n;
  *length = draw_extent(r, shape->length);
  *side = draw_extent(r, shape->side);
  p->k = draw_extent(r, shape->depth);
  call->offset_type = rng_percent(r, 50) ? COVEY_INT32 : COVEY_INT64;
  if (call->cut == COVEY_CUT_NONE) return;
  bool along_k = call->cut == COVEY_CUT_K;
  int64_t total = draw_offsets(call, r, along_k ? shape->depth : shape->length, shape->is_large);
  *(along_k ? &p->k : length) = total;
  bool runs_bad_offsets = call->pieces.memory->device->backend == COVEY_BACKEND_CUDA;
  if (runs_bad_offsets && call->groups > 0 && !shape->is_large && rng_percent(r, 10))
    spoil_offsets(call, r, total);
}

static int64_t round_up_to_8(int64_t x) { return (x + 7) / 8 * 8; }

/* Lays out one matrix for each group, and returns their stride. */
static int64_t draw_stack(matrix *x, int64_t *skew, rng *r, int64_t groups, layout_style style,
                          bool is_output) {
  int64_t stride = 0;
  if (groups > 0 && rng_percent(r, 20)) { /* Blocks of one matrix, which may interleave. */
    matrix all = *x;
    bool side_by_side = rng_percent(r, 50);
    int64_t *side = side_by_side ? &all.cols : &all.rows;
    int64_t block = style == LAYOUT_ALIGNED ? round_up_to_8(*side) : *side;
    *side = block * groups;
    *skew = matrix_draw_strides(&all, r, style, is_output);
    x->row_stride = all.row_stride;
    x->col_stride = all.col_stride;
    stride = block * (side_by_side ? all.col_stride : all.row_stride);
  } else {
    *skew = matrix_draw_strides(x, r, style, is_output);
    stride = matrix_span(x);
    /* A few aligned ones are ruled out of a fast path by their group stride alone. */
    if (style == LAYOUT_ALIGNED)
      stride = round_up_to_8(stride) + (rng_percent(r, 4) ? 4 : 8 * rng_between(r, 0, 2));
  }
  bool is_large = groups * x->rows * x->cols > LARGE_STACK;
  if (!is_output && rng_percent(r, is_large ? 100 : 7)) return 0;
  return rng_percent(r, 7) ? -stride : stride;
}

typedef enum major { ANY_MAJOR, ROW_MAJOR, COLUMN_MAJOR } major;

/* Returns the group stride. Only an aligned matrix can be given a major. */
static int64_t place(ragged_call *call, rng *r, matrix *x, bool is_cut, layout_style style,
                     major wanted, const char *role) {
  bool is_output = x == &call->whole.d;
  int64_t skew = 0, stride = 0;
  x->seed = rng_next(r);
  do {
    if (is_cut)
      skew = matrix_draw_strides(x, r, style, is_output);
    else
      stride = draw_stack(x, &skew, r, call->groups, style, is_output);
  } while (wanted != ANY_MAJOR && (wanted == ROW_MAJOR ? x->col_stride : x->row_stride) != 1);
  matrix_reserve_stack(x, call->pieces.memory, skew, call->groups, stride, role);
  return stride;
}

static void draw_bias(ragged_call *call, rng *r, matrix like, bool is_cut, bool is_plain) {
  matrix *bias = &call->whole.bias;
  *bias = like;
  if (!is_plain && rng_percent(r, 40)) {
    call->strides.bias = place(call, r, bias, is_cut, draw_style(r), ANY_MAJOR, "bias");
    return;
  }
  /* A row for each group; less often a column, or one number. */
  int64_t kind = rng_between(r, 0, is_plain ? 5 : 9);
  bool by_column = is_plain && call->whole.d.col_stride != 1 && rng_percent(r, 80);
  bias->row_stride = by_column || kind == 7 || kind == 8;
  bias->col_stride = !by_column && kind < 7;
  bias->seed = rng_next(r);
  bool is_aligned = rng_percent(r, 70);
  int64_t stride = is_aligned ? round_up_to_8(matrix_span(bias)) : matrix_span(bias);
  call->strides.bias = rng_percent(r, 15) ? 0 : rng_percent(r, 10) ? -stride : stride;
  matrix_reserve_stack(bias, call->pieces.memory, is_aligned ? 0 : rng_between(r, 0, 7),
                       call->groups, call->strides.bias, "bias");
}

/* A plain call has an aligned D of its inputs' dtype, no C, and at most a row of bias. */
static void draw_output(ragged_call *call, rng *r, value_kind values, bool is_plain,
                        bool is_usual) {
  product *p = &call->whole;
  covey_gemm_options *options = &call->pieces.options;
  covey_dtype dtype = options->dtype;
  bool is_cut = call->cut == COVEY_CUT_M || call->cut == COVEY_CUT_N;
  bool widens = !is_plain && facts_of(dtype)->size == 2 && rng_percent(r, 35);
  options->out_dtype = widens ? COVEY_F32 : dtype;
  options->bias_dtype = rng_percent(r, 50) ? dtype : options->out_dtype;
  p->d = (matrix){.dtype = options->out_dtype, .rows = p->m, .cols = p->n};
  major whole_lines = call->cut == COVEY_CUT_N ? COLUMN_MAJOR : ROW_MAJOR;
  call->strides.d = place(call, r, &p->d, is_cut, is_plain ? LAYOUT_ALIGNED : draw_style(r),
                          is_plain && is_usual ? whole_lines : ANY_MAJOR, "D");

  bool accumulates = !is_plain && rng_percent(r, 30);
  p->beta = is_plain ? 0 : accumulates ? 1 : draw_scale(r, p->exact, 45);
  if (accumulates || (!is_plain && rng_percent(r, 20))) {
    p->c = p->d;
    call->strides.c = call->strides.d;
  } else if (p->beta != 0 || (!is_plain && rng_percent(r, 30))) {
    p->c = (matrix){.dtype = options->out_dtype, .rows = p->m, .cols = p->n};
    call->strides.c = place(call, r, &p->c, is_cut, draw_style(r), ANY_MAJOR, "C");
  }
  p->c.values = p->beta != 0 ? values : VALUES_PADDING;
  matrix bias = {.dtype = options->bias_dtype, .rows = p->m, .cols = p->n, .values = values};
  if (rng_percent(r, is_plain && call->cut == COVEY_CUT_K ? 15 : 35))
    draw_bias(call, r, bias, is_cut, is_plain);
}

/* With no style, A and B are plain. */
static void draw_matrices(ragged_call *call, rng *r, bool is_large, const quantized_style *style) {
  const bool quantizes = style != NULL, is_tidy = style && style->is_tidy;
  const bool quantizes_a = style && style->quantizes_a;
  covey_cut cut = call->cut;
  covey_dtype dtype = call->pieces.options.dtype;
  const char *kernel = call->pieces.options.kernel;
  product *p = &call->whole;
  bool is_plain = rng_percent(r, 50);
  p->exact = rng_percent(r, 60);
  p->alpha = is_plain && rng_percent(r, 70) ? 1 : draw_scale(r, p->exact, is_large ? 0 : 5);
  value_kind values = p->exact ? VALUES_INTEGERS : VALUES_REALS;
  int aligned_percent = !kernel ? 70 : strncmp(kernel, "wide_", 5) == 0 ? 97 : 35;
  bool aligned = is_large || is_tidy || rng_percent(r, aligned_percent);
  /* As in an expert layer, groups share out whole lines, and D's lines end at 16-byte bounds. */
  bool is_usual = aligned && rng_percent(r, is_plain ? 75 : 50);
  int64_t *line = cut == COVEY_CUT_N ? &p->m : &p->n;
  if (is_usual && is_plain) *line = round_up_to_8(*line);
  static const major of_a[CUT_COUNT] = {[COVEY_CUT_M] = ROW_MAJOR, [COVEY_CUT_K] = COLUMN_MAJOR};
  static const major of_b[CUT_COUNT] = {[COVEY_CUT_N] = COLUMN_MAJOR, [COVEY_CUT_K] = ROW_MAJOR};
  p->a = (matrix){.dtype = dtype, .rows = p->m, .cols = p->k};
  p->b = (matrix){.dtype = dtype, .rows = p->k, .cols = p->n};
  if (product_multiplies(p)) p->a.values = p->b.values = values;
  bool b_is_cut = cut == COVEY_CUT_N || cut == COVEY_CUT_K;
  if (!quantizes_a && (product_multiplies(p) || rng_percent(r, 50))) {
    const major wanted = is_tidy ? ROW_MAJOR : is_usual ? of_a[cut] : ANY_MAJOR;
    call->strides.a = place(call, r, &p->a, cut == COVEY_CUT_M || cut == COVEY_CUT_K,
                            aligned ? LAYOUT_ALIGNED : draw_style(r), wanted, "A");
    if (!quantizes)
      call->strides.b = place(call, r, &p->b, b_is_cut, aligned ? LAYOUT_ALIGNED : draw_style(r),
                              is_usual ? of_b[cut] : ANY_MAJOR, "B");
  } else {
    p->a = p->b = (matrix){0};
  }
  const quantized_request asked = {
      .groups = call->groups, .shares_bytes = b_is_cut, .is_tidy = is_tidy};
  if (quantizes_a) {
    product_quantize_both(p, call->pieces.memory, r, asked, cut);
    call->strides.a = p->quantized_a.bytes.stride;
  } else if (quantizes) {
    product_quantize(p, call->pieces.memory, r, asked);
  }
  if (quantizes) call->strides.b = p->weights.bytes.stride;
  draw_output(call, r, values, is_plain, is_usual);
  if (call->groups > 1 && rng_percent(r, 30)) call->nan_group = rng_between(r, 0, call->groups - 1);
}

ragged_call ragged_draw(arena *memory, rng *r, const ragged_shape *shape, covey_cut cut,
                        covey_dtype dtype, const char *kernel) {
  int64_t groups = rng_between(r, shape->groups.least, shape->groups.most);
  ragged_call call = ragged_create(memory, dtype, cut, groups);
  call.pieces.options.kernel = kernel;
  draw_extents(&call, r, shape, cut == COVEY_CUT_N || (cut != COVEY_CUT_M && rng_percent(r, 50)));
  draw_matrices(&call, r, shape->is_large, NULL);
  ragged_commit(&call);
  return call;
}

ragged_call ragged_draw_quantized(arena *memory, rng *r, const ragged_shape *shape, covey_cut cut,
                                  covey_dtype dtype, const char *kernel, quantized_style style) {
  int64_t groups = rng_between(r, shape->groups.least, shape->groups.most);
  ragged_call call = ragged_create(memory, dtype, cut, groups);
  call.pieces.options.kernel = kernel;
  draw_extents(&call, r, shape, cut == COVEY_CUT_N);
  call.whole.n = quantized_draw_side(r, call.whole.n);
  call.whole.k = quantized_draw_depth_in(r, call.whole.k, style);
  draw_matrices(&call, r, shape->is_large, &style);
  ragged_commit(&call);
  return call;
}

/* One group is `longest` long, and the others up to `others`. Returns the length of the cut side.
 */
static int64_t draw_uneven_offsets(ragged_call *call, rng *r, int64_t longest, int64_t others) {
  int64_t chosen = rng_between(r, 0, call->groups - 1), end = 0;
  for (int64_t g = 0; g < call->groups; g++)
    call->offsets[g] = end += g == chosen ? longest : rng_extent(r, others);
  return rng_percent(r, 55) ? end : end + rng_between(r, 1, 20);
}

ragged_call ragged_draw_long(arena *memory, rng *r, const long_shape *shape, covey_cut cut,
                             covey_dtype dtype, const char *kernel) {
  int64_t groups = rng_between(r, shape->count.least, shape->count.most);
  ragged_call call = ragged_create(memory, dtype, cut, groups);
  call.pieces.options.kernel = kernel;
  call.offset_type = rng_percent(r, 50) ? COVEY_INT32 : COVEY_INT64;
  bool is_lopsided = groups > MOST_LONG_GROUPS;
  extents e = draw_long_extents(r, shape, is_lopsided ? 1 : groups);
  if (cut != COVEY_CUT_NONE) {
    int64_t *side = cut == COVEY_CUT_M ? &e.m : cut == COVEY_CUT_N ? &e.n : &e.k;
    *side = draw_uneven_offsets(&call, r, *side, is_lopsided ? SHORT_GROUP : *side);
  }
  call.whole = (product){.m = e.m, .n = e.n, .k = shape->work ? e.k : 1};
  draw_matrices(&call, r, false, NULL);
  if (!shape->work) product_repeat_along_k(&call.whole, e.k);
  product_make_long(&call.whole);
  ragged_commit(&call);
  return call;
}
