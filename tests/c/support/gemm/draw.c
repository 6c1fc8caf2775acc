#include "support/gemm/draw.h"

/* What the problems of one list have in common. */
typedef struct drawing {
  rng *r;
  arena *memory;
  covey_dtype dtype, out_dtype, bias_dtype;
  int aligned_percent; /* Of problems whose A and B both suit the tensor memory accelerator. */
  bool plain;       /* D = A B throughout: the commonest call, which may be packed its own way. */
  bool quantizes;   /* The B of the problem in hand. */
  bool quantizes_a; /* Its A too. */
  bool is_tidy;     /* It then suits Hopper's kernel. */
} drawing;

int64_t draw_extent(rng *r, range within) {
  if (within.least == 0) return rng_extent(r, within.most);
  int64_t extent = rng_between(r, within.least, within.most);
  return rng_percent(r, 40) && extent / 8 * 8 >= within.least ? extent / 8 * 8 : extent;
}

layout_style draw_style(rng *r) {
  static const layout_style styles[] = {LAYOUT_ALIGNED, LAYOUT_ALIGNED, LAYOUT_ALIGNED,
                                        LAYOUT_PACKED,  LAYOUT_ODD,     LAYOUT_GENERAL};
  return RNG_PICK(r, styles);
}

static matrix shaped(const drawing *how, covey_dtype dtype, int64_t rows, int64_t cols,
                     value_kind values) {
  return (matrix){
      .dtype = dtype, .rows = rows, .cols = cols, .values = values, .seed = rng_next(how->r)};
}

/* An input that will not be read is null or all NaN. */
static void place_input(const drawing *how, matrix *x, layout_style style, bool is_read,
                        const char *role, int64_t owner) {
  int64_t skew = 0;
  do skew = matrix_draw_strides(x, how->r, style, false);
  while (how->is_tidy && *role == 'A' && x->col_stride != 1);
  if (!is_read) x->values = VALUES_PADDING;
  if (!is_read && rng_percent(how->r, 50))
    x->dtype = COVEY_DTYPE_DEFAULT;
  else
    matrix_reserve(x, how->memory, skew, role, owner);
}

static matrix draw_output(const drawing *how, int64_t rows, int64_t cols, int64_t owner) {
  matrix d = shaped(how, how->out_dtype, rows, cols, VALUES_PADDING);
  int64_t skew = matrix_draw_strides(&d, how->r, draw_style(how->r), true);
  if (rows * cols == 0 && rng_percent(how->r, 50))
    d.dtype = COVEY_DTYPE_DEFAULT;
  else
    matrix_reserve(&d, how->memory, skew, "D", owner);
  return d;
}

/* Gives two problems parts of one matrix: its left and right, or its even and odd columns. */
static void interleave_outputs(const drawing *how, product *left, product *right, int64_t owner) {
  bool alternate = rng_percent(how->r, 30);
  right->m = left->m;
  if (alternate) right->n = left->n;
  matrix whole = draw_output(how, left->m, left->n + right->n, owner);
  left->d = right->d = whole;
  left->d.cols = left->n;
  right->d.cols = right->n;
  right->d.origin += (alternate ? 1 : left->n) * whole.col_stride * facts_of(whole.dtype)->size;
  if (alternate) left->d.col_stride = right->d.col_stride = 2 * whole.col_stride;
}

double draw_scale(rng *r, bool exact, int zero_percent) {
  static const double dyadic[] = {-1, 2, 0.5, -0.25, 3};
  if (rng_percent(r, zero_percent)) return 0;
  if (rng_percent(r, 50)) return 1;
  return exact ? RNG_PICK(r, dyadic) : (double)rng_between(r, -2000, 2000) / 997;
}

static matrix over_output(const drawing *how, const product *p, value_kind values) {
  matrix x = p->d;
  x.values = values;
  x.seed = rng_next(how->r);
  return x;
}

static void draw_addends(const drawing *how, product *p, value_kind values, int64_t index) {
  rng *r = how->r;
  bool written = p->m > 0 && p->n > 0;
  bool c_in_place = rng_percent(r, 30);
  if (c_in_place) {
    p->c = over_output(how, p, p->beta != 0 ? values : VALUES_PADDING);
  } else {
    p->c = shaped(how, how->out_dtype, p->m, p->n, values);
    place_input(how, &p->c, draw_style(r), written && p->beta != 0, "C", index);
  }
  if (rng_percent(r, 60)) return;
  if (!c_in_place && how->bias_dtype == how->out_dtype && rng_percent(r, 10)) {
    p->bias = over_output(how, p, values);
    return;
  }
  p->bias = shaped(how, how->bias_dtype, p->m, p->n, values);
  int64_t skew = matrix_draw_strides(&p->bias, r, draw_style(r), false);
  static const int64_t broadcasts[][2] = {{0, 1}, {0, 1}, {0, 1}, {1, 0}, {0, 0}};
  if (rng_percent(r, 70)) {
    const int64_t *strides = RNG_PICK(r, broadcasts);
    p->bias.row_stride = strides[0];
    p->bias.col_stride = strides[1];
  }
  matrix_reserve(&p->bias, how->memory, skew, "bias", index);
}

static void draw_inputs(const drawing *how, product *p, bool is_large, int64_t index) {
  rng *r = how->r;
  p->exact = rng_percent(r, 50);
  p->alpha = how->plain ? 1 : draw_scale(r, p->exact, is_large ? 0 : 6);
  p->beta = how->plain ? 0 : draw_scale(r, p->exact, 50);
  value_kind values = p->exact ? VALUES_INTEGERS : VALUES_REALS;
  bool aligned = (is_large && index == 0) || rng_percent(r, how->aligned_percent);
  bool is_read = p->m > 0 && p->n > 0 && product_multiplies(p);
  p->a = shaped(how, how->dtype, p->m, p->k, values);
  p->b = shaped(how, how->dtype, p->k, p->n, values);
  const quantized_request asked = {.groups = 1, .is_tidy = how->is_tidy, .owner = index};
  if (how->quantizes_a)
    product_quantize_both(p, how->memory, r, asked, COVEY_CUT_NONE);
  else
    place_input(how, &p->a, aligned ? LAYOUT_ALIGNED : draw_style(r), is_read, "A", index);
  if (how->quantizes && !how->quantizes_a) product_quantize(p, how->memory, r, asked);
  if (!how->quantizes)
    place_input(how, &p->b, aligned ? LAYOUT_ALIGNED : draw_style(r), is_read, "B", index);
  if (is_read && index > 0 && !is_large && rng_percent(r, 8)) {
    /* All NaN would spoil the next problem on this block; a few, the next row or column. */
    matrix *spoiled = rng_percent(r, 50) ? &p->a : &p->b;
    spoiled->nan_period = rng_percent(r, 50) ? 1 : (uint32_t)(4 * p->k);
  }
  if (!how->plain) draw_addends(how, p, values, index);
}

static int64_t draw_near(rng *r, int64_t size) { return rng_between(r, size * 3 / 4, size); }

static void draw_extents(rng *r, const list_shape *shape, product *p, int64_t index) {
  if (index < shape->large_count) {
    p->m = draw_near(r, shape->large_m);
    p->n = draw_near(r, shape->large_n);
    p->k = draw_near(r, shape->large_k);
    /* An odd number of 128-row tiles leaves one block of a pair without rows. */
    if (index == 0 && p->m > 128 && (p->m + 127) / 128 % 2 == 0) p->m -= 128;
    return;
  }
  p->m = rng_extent(r, shape->most_side);
  p->n = rng_extent(r, shape->most_side);
  p->k = rng_extent(r, shape->most_k);
}

static drawing draw_common(arena *memory, rng *r, covey_dtype dtype, const char *kernel) {
  drawing how = {.r = r, .memory = memory, .dtype = dtype};
  how.out_dtype = facts_of(dtype)->size == 2 && rng_percent(r, 35) ? COVEY_F32 : dtype;
  how.bias_dtype = rng_percent(r, 50) ? dtype : how.out_dtype;
  how.aligned_percent = kernel && strncmp(kernel, "wide_", 5) == 0 ? 95 : 40;
  how.plain = rng_percent(r, 20);
  return how;
}

static gemm_list draw_options(const drawing *how, int64_t count, const char *kernel) {
  gemm_list list = gemm_list_create(how->memory, how->dtype, count);
  list.options.kernel = kernel;
  if (how->out_dtype != how->dtype || rng_percent(how->r, 50))
    list.options.out_dtype = how->out_dtype;
  if (how->bias_dtype != how->out_dtype || rng_percent(how->r, 50))
    list.options.bias_dtype = how->bias_dtype;
  return list;
}

gemm_list gemm_list_draw(arena *memory, rng *r, const list_shape *shape, covey_dtype dtype,
                         const char *kernel) {
  drawing how = draw_common(memory, r, dtype, kernel);
  int64_t count = rng_between(r, shape->least_count, shape->most_count);
  gemm_list list = draw_options(&how, count, kernel);
  for (int64_t i = 0; i < count; i++) draw_extents(r, shape, &list.products[i], i);
  for (int64_t i = 0; i < count; i++) {
    product *p = &list.products[i];
    bool is_large = i < shape->large_count;
    if (!matrix_exists(&p->d)) {
      if (!is_large && i + 1 < count && p->m * p->n * p[1].n > 0 && rng_percent(r, 12))
        interleave_outputs(&how, p, p + 1, i);
      else
        p->d = draw_output(&how, p->m, p->n, i);
    }
    draw_inputs(&how, p, is_large, i);
  }
  list.seed = rng_next(r);
  gemm_list_commit(&list);
  return list;
}

gemm_list gemm_list_draw_long(arena *memory, rng *r, const long_shape *shape, covey_dtype dtype,
                              const char *kernel) {
  drawing how = draw_common(memory, r, dtype, kernel);
  int64_t count = rng_between(r, shape->count.least, shape->count.most);
  gemm_list list = draw_options(&how, count, kernel);
  for (int64_t i = 0; i < count; i++) {
    product *p = &list.products[i];
    extents e = draw_long_extents(r, shape, count);
    *p = (product){.m = e.m, .n = e.n, .k = shape->work ? e.k : 1};
    p->d = draw_output(&how, p->m, p->n, i);
    draw_inputs(&how, p, false, i);
    if (!shape->work) product_repeat_along_k(p, e.k);
    product_make_long(p);
  }
  list.seed = rng_next(r);
  gemm_list_commit(&list);
  return list;
}

gemm_list gemm_list_draw_quantized(arena *memory, rng *r, const quantized_list_shape *shape,
                                   covey_dtype dtype, const char *kernel) {
  drawing how = draw_common(memory, r, dtype, kernel);
  how.aligned_percent = shape->style.is_tidy ? 100 : 70;
  how.is_tidy = shape->style.is_tidy;
  int64_t count = rng_between(r, shape->count.least, shape->count.most);
  gemm_list list = draw_options(&how, count, kernel);
  for (int64_t i = 0; i < count; i++) {
    product *p = &list.products[i];
    p->m = draw_extent(r, shape->m);
    p->n = quantized_draw_side(r, draw_extent(r, shape->n));
    p->k = quantized_draw_depth_in(r, draw_extent(r, shape->k), shape->style);
    p->d = draw_output(&how, p->m, p->n, i);
    how.quantizes = i == 0 || rng_percent(r, shape->quantized_percent);
    how.quantizes_a = how.quantizes && shape->style.quantizes_a &&
                      (i == 0 || shape->quantized_percent == 100 || rng_percent(r, 50));
    draw_inputs(&how, p, false, i);
  }
  gemm_list_commit(&list);
  return list;
}

gemm_list gemm_list_draw_like(arena *memory, rng *r, const gemm_list *model) {
  const covey_gemm_options *options = &model->options;
  drawing how = {.r = r, .memory = memory, .dtype = options->dtype};
  how.out_dtype = options->out_dtype ? options->out_dtype : how.dtype;
  how.bias_dtype = options->bias_dtype ? options->bias_dtype : how.out_dtype;
  how.aligned_percent = (int)rng_between(r, 0, 100);
  gemm_list list = gemm_list_create(memory, how.dtype, model->count);
  list.options = *options;
  for (int64_t i = 0; i < list.count; i++) {
    product *p = &list.products[i];
    *p = (product){.m = model->products[i].m, .n = model->products[i].n, .k = model->products[i].k};
    p->d = draw_output(&how, p->m, p->n, i);
    draw_inputs(&how, p, false, i);
  }
  gemm_list_commit(&list);
  return list;
}
