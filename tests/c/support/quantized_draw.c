/* Random formats and layouts of quantised matrices. */
#include "support/quantized.h"

typedef struct drawing {
  rng *r;
  bool runs_down;  /* Neighbours in a column, not in a row, lie side by side and share a scale. */
  int odd_percent; /* For each thing that can keep a matrix off a fast path. */
  bool is_tidy;
} drawing;

static bool is_odd(const drawing *how) { return rng_percent(how->r, how->odd_percent); }

static int64_t round_up(int64_t x, int64_t step) { return (x + step - 1) / step * step; }

int64_t quantized_draw_side(rng *r, int64_t length) {
  static const int64_t steps[] = {1, 1, 2, 2, 2, 16, 32, 32, 32, 128};
  int64_t step = RNG_PICK(r, steps);
  return round_up(length, step <= 4 * length ? step : 2);
}

int64_t quantized_draw_depth(rng *r, int64_t length, bool is_tidy) {
  return is_tidy ? round_up(length, 32) : quantized_draw_side(r, length);
}

int64_t quantized_draw_depth_in(rng *r, int64_t length, quantized_style style) {
  if (style.is_tidy && style.quantizes_a) return round_up(length, rng_percent(r, 70) ? 16 : 128);
  return quantized_draw_depth(r, length, style.is_tidy);
}

static void draw_format(const drawing *how, quantized *x) {
  x->element = rng_between(how->r, COVEY_E4M3, COVEY_INT4);
  bool pairs_rows = how->runs_down != is_odd(how);
  if ((pairs_rows ? x->rows : x->cols) % 2) pairs_rows = !pairs_rows;
  if ((pairs_rows ? x->rows : x->cols) % 2) x->element = COVEY_E4M3;
  /* Bytes that hold one element ignore their pairing. */
  if (x->element == COVEY_E4M3) pairs_rows = rng_percent(how->r, 50);
  x->pairing = pairs_rows ? COVEY_PAIRED_ROWS : COVEY_PAIRED_COLS;
}

/* Returns the elements from an aligned address to the lowest one. */
static int64_t draw_layout(const drawing *how, stored_stack *x, int64_t alignment) {
  rng *r = how->r;
  matrix *first = &x->first;
  int64_t skew = rng_percent(r, 30) ? alignment : 0;
  if (is_odd(how)) {
    skew = matrix_draw_strides(first, r, rng_between(r, LAYOUT_ALIGNED, LAYOUT_GENERAL), false);
  } else {
    int64_t pitch = how->runs_down ? first->rows : first->cols;
    if (rng_percent(r, 70) || (how->is_tidy && alignment > 1))
      pitch = round_up(pitch + rng_percent(r, 30), alignment);
    first->row_stride = how->runs_down ? 1 : pitch;
    first->col_stride = how->runs_down ? pitch : 1;
  }
  x->stride = round_up(matrix_span(first), alignment);
  if (!is_odd(how)) return skew;
  const int64_t strides[] = {0, -x->stride, x->stride + 1, x->stride + 4, -x->stride - 3};
  x->stride = RNG_PICK(r, strides);
  return rng_percent(r, 50) ? skew : rng_between(r, 1, 15);
}

static scale_grid draw_grid(const drawing *how, const quantized *x, covey_scale_type type,
                            int64_t along, int64_t across) {
  static const int64_t odd_sides[] = {0, 1, 2, 3, 5, 8, 17, 24, 48, 100, 129, INT64_C(1) << 40};
  if (is_odd(how)) along = RNG_PICK(how->r, odd_sides);
  if (is_odd(how)) across = RNG_PICK(how->r, odd_sides);
  scale_grid grid =
      packed_scales(x, type, how->runs_down ? along : across, how->runs_down ? across : along);
  draw_layout(how, &grid.at, 1);
  return grid;
}

static void draw_scales(const drawing *how, quantized *x) {
  static const int64_t blocks[][2] = {{16, 1}, {16, 1},    {32, 1},    {32, 1},  {32, 1}, {64, 1},
                                      {48, 1}, {128, 128}, {128, 128}, {128, 1}, {0, 1},  {0, 0}};
  rng *r = how->r;
  const int64_t *block = RNG_PICK(r, blocks);
  if (rng_percent(r, 95) || how->is_tidy)
    x->scales = draw_grid(how, x, rng_between(r, 0, COVEY_SCALE_E8M0), block[0], block[1]);
  if (rng_percent(r, 60)) return;
  /* One for the matrix, for each half of it, or for each of a checkpoint's rows. */
  const int64_t parts[] = {0, 0, ((how->runs_down ? x->cols : x->rows) + 1) / 2, 1};
  covey_scale_type type = is_odd(how) ? rng_between(r, 0, COVEY_SCALE_E8M0) : COVEY_SCALE_F32;
  x->global_scales = draw_grid(how, x, type, 0, RNG_PICK(r, parts));
}

/* Any kernel takes these scales in any type and layout, so a tidy matrix's are as odd as any. */
static void draw_fp8_scales(rng *r, quantized *x, quantized_request asked) {
  enum { MOST_GROUPS_WITH_OWN_GRIDS = 8 };
  if (rng_percent(r, 5)) return;
  const int64_t k = asked.k_is_rows ? x->rows : x->cols, huge = INT64_C(1) << 40;
  const int64_t depths[] = {128, 128, 128, 128, 128, 256, 384, 0, 0, k, huge, 32, 32, 64, 96, 160};
  const int64_t sides[] = {128, 128, 128, 256, 384, 0, huge, 1, 1, 1, 1, 2, 3, 17, 64, 100, 129};
  int64_t depth = 0, side = 0;
  for (bool suits = false; !suits;) {
    depth = RNG_PICK(r, depths);
    side = !asked.k_is_rows && rng_percent(r, 50) ? 1 : RNG_PICK(r, sides);
    const bool spans_k = depth == 0 || depth >= k;
    suits =
        !asked.is_tidy || spans_k || (depth % 128 == 0 && (!asked.k_is_rows || side % 128 == 0));
  }
  x->scales =
      packed_scales(x, rng_percent(r, 40) ? COVEY_SCALE_F32 : rng_between(r, 0, COVEY_SCALE_E8M0),
                    asked.k_is_rows ? depth : side, asked.k_is_rows ? side : depth);
  const drawing how = {r, .runs_down = rng_percent(r, 50), .odd_percent = 25};
  draw_layout(&how, &x->scales.at, 1);
  if (asked.shares_bytes && (x->groups > MOST_GROUPS_WITH_OWN_GRIDS || rng_percent(r, 70)))
    x->scales.at.stride = 0;
}

quantized quantized_draw(arena *memory, rng *r, quantized_request asked) {
  static const int odd_percents[] = {0, 0, 0, 10, 10, 60};
  drawing how = {r, .runs_down = asked.k_is_rows == rng_percent(r, 65)};
  how.odd_percent = RNG_PICK(r, odd_percents);
  if (asked.is_tidy) how = (drawing){r, .runs_down = asked.k_is_rows, .is_tidy = true};
  quantized x = {.groups = asked.groups, .rows = asked.rows, .cols = asked.cols, .amplitude = 1};
  x.seed = rng_next(r);
  draw_format(&how, &x);
  if (asked.is_fp8_factor) x.element = COVEY_E4M3;
  quantized_pack_bytes(&x);
  int64_t skew = draw_layout(&how, &x.bytes, 16);
  if (asked.shares_bytes) x.bytes.stride = 0;
  if (asked.is_fp8_factor)
    draw_fp8_scales(r, &x, asked);
  else
    draw_scales(&how, &x);
  quantized_reserve(&x, memory, skew, asked.owner);
  return x;
}
