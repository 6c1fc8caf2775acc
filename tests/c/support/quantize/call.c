#include "support/quantize/call.h"

#include <float.h>
#include <inttypes.h>
#include <stdlib.h>

#include "support/check.h"
#include "support/element.h"
#include "support/quantized.h"

static const double tops[] = {[COVEY_E4M3] = 448, [COVEY_E2M1] = 6, [COVEY_INT4] = 7};

static const struct {
  covey_dtype dtype; /* The default for a byte. */
  uint32_t most, nan;
} scale_types[] = {[COVEY_SCALE_F32] = {COVEY_F32, 0x7f7fffff, 0x7fc00000},
                   [COVEY_SCALE_BF16] = {COVEY_BF16, 0x7f7f, 0x7fc0},
                   [COVEY_SCALE_F16] = {COVEY_F16, 0x7bff, 0x7e00},
                   [COVEY_SCALE_E4M3] = {COVEY_DTYPE_DEFAULT, 0x7e, 0x7f},
                   [COVEY_SCALE_E8M0] = {COVEY_DTYPE_DEFAULT, 0xfe, 0xff}};

static int64_t offset_of(const placed_stack *x, int64_t g, int64_t i, int64_t j) {
  return x->start + (g * x->strides[0] + i * x->strides[1] + j * x->strides[2]) * x->size;
}

static int64_t block_of(int64_t index, int64_t block) { return block ? index / block : 0; }

static int is_paired(const covey_quantization *q, covey_pairing side) {
  return q->element != COVEY_E4M3 && q->pairing == side;
}

/* ---- Drawing ---- */

/* `start` is within the buffer until the arena is committed. */
static placed_stack place(arena *memory, rng *r, const char *role, int64_t size, bool is_tidy,
                          const int64_t lengths[3]) {
  placed_stack x = {.size = size, .start = is_tidy ? 0 : rng_between(r, 0, 3) * size};
  const int64_t fastest = is_tidy || rng_percent(r, 50) ? 2 : rng_between(r, 0, 1);
  int64_t stride = is_tidy ? 1 : rng_between(r, 1, 2);
  const int64_t skew = x.start;
  for (int64_t step = 0; step < 3; step++) {
    const int64_t side = (fastest + 3 - step) % 3;
    const bool falls = !(is_tidy && side == 2) && rng_percent(r, 15);
    x.strides[side] = falls ? -stride : stride;
    if (falls) x.start += (lengths[side] - 1) * stride * size;
    stride = stride * lengths[side] + rng_between(r, 0, 1) * (is_tidy ? 16 : 1);
  }
  x.buffer = arena_reserve(memory, skew + stride * size, role, 0);
  return x;
}

static void *settle(placed_stack *x, const arena *memory) {
  const arena_buffer *buffer = &memory->buffers[x->buffer];
  char *address = buffer->on_device + x->start;
  x->start += buffer->start;
  return address;
}

static covey_scales scales_at(placed_stack *x, const arena *memory, covey_scales scales) {
  scales.data = settle(x, memory);
  scales.group_stride = x->strides[0];
  scales.row_stride = x->strides[1];
  scales.col_stride = x->strides[2];
  return scales;
}

/* Most matrices are of order 1, and the others lie at an end of the dtype's range or anywhere in
 * it. Some rows hold multiples of an eighth of the largest element, which gives ties. */
static void fill_matrix(const quantize_call *call, rng *r, int64_t g) {
  const covey_quantize_problem *p = &call->problem;
  const dtype_facts *facts = facts_of(p->dtype == COVEY_F64 ? COVEY_F32 : p->dtype);
  const double sizes[] = {
      1,
      1,
      1,
      facts->largest * (p->dtype == COVEY_F64 ? 1.001 : 1),
      facts->smallest_normal * facts->roundoff * 64,
      ldexp(1, (int)rng_between(r, ilogb(facts->smallest_normal), ilogb(facts->largest)))};
  const double size = RNG_PICK(r, sizes), top = tops[p->quantization.element];
  for (int64_t i = 0; i < p->rows; i++) {
    const int64_t kind = rng_between(r, 0, 9);
    const double row_size = ldexp(size, kind < 5 ? 0 : (int)-rng_between(r, 0, 20));
    for (int64_t j = 0; j < p->cols; j++) {
      double value = (double)(int64_t)rng_next(r) * 0x1p-63;
      if (kind < 2) value = rng_percent(r, 20) ? top / 512 : round(value * top * 4) / 2048;
      element_store(p->dtype, call->memory->before + offset_of(&call->x, g, i, j),
                    kind == 9 ? 0 : value * row_size);
    }
  }
  for (int64_t count = rng_between(r, -5, 2); count > 0; count--) {
    const double spoiled[] = {(double)NAN, (double)-INFINITY};
    const int64_t i = rng_between(r, 0, p->rows - 1), j = rng_between(r, 0, p->cols - 1);
    element_store(p->dtype, call->memory->before + offset_of(&call->x, g, i, j),
                  RNG_PICK(r, spoiled));
  }
}

quantize_call quantize_draw(arena *memory, rng *r, const quantize_shape *shape, covey_dtype dtype,
                            covey_element element, covey_scale_type scale_type) {
  static const int64_t sides[] = {0, 1, 1, 2, 3, 5, 16, 32, 48, 64, 128};
  quantize_call call = {memory, shape->name, .problem = {sizeof call.problem, .dtype = dtype}};
  covey_quantize_problem *p = &call.problem;
  covey_quantization *q = &p->quantization;
  const bool is_tidy = shape->is_tidy;
  q->element = element;
  q->pairing = is_tidy || rng_percent(r, 60) ? COVEY_PAIRED_COLS : COVEY_PAIRED_ROWS;
  q->scales.type = scale_type;
  q->scales.block_rows = shape->block_rows < 0 ? RNG_PICK(r, sides) : shape->block_rows;
  q->scales.block_cols = shape->block_cols < 0 ? RNG_PICK(r, sides) : shape->block_cols;
  const int down = is_paired(q, COVEY_PAIRED_ROWS), across = is_paired(q, COVEY_PAIRED_COLS);
  const int64_t col_mask = is_tidy ? 15 : across;
  p->groups = rng_between(r, shape->groups.least, shape->groups.most);
  p->rows = (rng_between(r, shape->rows.least, shape->rows.most) + down) & ~(int64_t)down;
  p->cols = (rng_between(r, shape->cols.least, shape->cols.most) + col_mask) & ~col_mask;
  const bool has_global = scale_type == COVEY_SCALE_E4M3 && rng_percent(r, 80);

  arena_clear(memory);
  call.x = place(memory, r, "x", facts_of(dtype)->size, is_tidy,
                 (int64_t[]){p->groups, p->rows, p->cols});
  call.data = place(memory, r, "data", 1, is_tidy,
                    (int64_t[]){p->groups, p->rows >> down, p->cols >> across});
  call.scales = place(memory, r, "scales", facts_of(scale_types[scale_type].dtype)->size, false,
                      (int64_t[]){p->groups, block_of(p->rows - 1, q->scales.block_rows) + 1,
                                  block_of(p->cols - 1, q->scales.block_cols) + 1});
  call.global_scales = place(memory, r, "global scales", 4, false, (int64_t[]){p->groups, 1, 1});
  arena_commit(memory);
  const int64_t *from = call.x.strides, *to = call.data.strides;
  p->x = (covey_stack_input){settle(&call.x, memory), from[0], from[1], from[2]};
  p->data = (covey_stack_output){settle(&call.data, memory), to[0], to[1], to[2]};
  q->scales = scales_at(&call.scales, memory, q->scales);
  if (has_global) q->global_scales = scales_at(&call.global_scales, memory, q->global_scales);
  for (int64_t g = 0; g < p->groups; g++) fill_matrix(&call, r, g);
  return call;
}

covey_status quantize_launch(const quantize_call *call) {
  const device *on = call->memory->device;
  return covey_quantize(on->context, &call->problem, on->stream);
}

/* ---- The reference ---- */

static double scale_value(covey_scale_type type, uint32_t code) {
  if (type == COVEY_SCALE_E4M3) return element_value(COVEY_E4M3, code);
  if (type == COVEY_SCALE_E8M0) return code == 0xff ? (double)NAN : ldexp(1, (int)code - 127);
  return element_load(scale_types[type].dtype, &(uint64_t){code});
}

/* The least code whose value, times `reach`, is at least `largest`; or NaN's. */
static uint32_t least_code(covey_scale_type type, double reach, double largest) {
  uint32_t low = 0, high = scale_types[type].most + 1;
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    if (scale_value(type, middle) * reach >= (largest == 0 ? reach : largest))
      high = middle;
    else
      low = middle + 1;
  }
  return low > scale_types[type].most ? scale_types[type].nan : low;
}

static unsigned nearest_code(covey_element element, double ratio) {
  if (isnan(ratio)) ratio = 0;
  const double top = tops[element], size = fmin(fabs(ratio), top);
  if (element == COVEY_INT4) return (unsigned)(8 + rint(copysign(size, ratio)));
  const unsigned sign = element == COVEY_E4M3 ? (signbit(ratio) ? 128 : 0) : (ratio < 0 ? 8 : 0);
  unsigned code = 0;
  for (unsigned bit = element == COVEY_E4M3 ? 64 : 4; bit; bit /= 2)
    if (element_value(element, code + bit) <= size) code += bit;
  if (size == top) return sign | code;
  const double middle = (element_value(element, code) + element_value(element, code + 1)) / 2;
  return sign | (code + (size > middle || (size == middle && code % 2)));
}

static double x_at(const quantize_call *call, int64_t g, int64_t i, int64_t j) {
  return element_load(call->problem.dtype, call->memory->before + offset_of(&call->x, g, i, j));
}

/* Each block's largest magnitude becomes its scale times the global one. */
static void expect_scales(const quantize_call *call, char *image, int64_t g, double *blocks,
                          int64_t count, int64_t across) {
  const covey_quantization *q = &call->problem.quantization;
  const covey_scale_type type = q->scales.type;
  const double top = tops[q->element];
  float global = 1;
  if (q->global_scales.data) {
    double largest = 0;
    for (int64_t at = 0; at < count; at++)
      if (blocks[at] <= FLT_MAX) largest = fmax(largest, blocks[at]);
    global = (float)scale_value(COVEY_SCALE_F32, least_code(COVEY_SCALE_F32, top * 448, largest));
    memcpy(image + offset_of(&call->global_scales, g, 0, 0), &global, sizeof global);
  }
  for (int64_t at = 0; at < count; at++) {
    uint32_t code = scale_types[type].nan;
    if (blocks[at] <= FLT_MAX) code = least_code(type, top * global, blocks[at]);
    const float scale = (float)scale_value(type, code) * global, most = scale * (float)top;
    code -= isinf(element_round(call->problem.dtype, most)) != 0;
    memcpy(image + offset_of(&call->scales, g, at / across, at % across), &code,
           (size_t)call->scales.size);
    blocks[at] = (float)scale_value(type, code) * global;
  }
}

static void expect_matrix(const quantize_call *call, char *image, int64_t g) {
  const covey_quantize_problem *p = &call->problem;
  const covey_quantization *q = &p->quantization;
  const int64_t height = q->scales.block_rows, width = q->scales.block_cols;
  const int64_t across = block_of(p->cols - 1, width) + 1;
  const int64_t count = across * (block_of(p->rows - 1, height) + 1);
  double *blocks = must_allocate((size_t)count, sizeof *blocks);
  for (int64_t i = 0; i < p->rows; i++) {
    for (int64_t j = 0; j < p->cols; j++) {
      double *largest = &blocks[block_of(i, height) * across + block_of(j, width)];
      const double x = x_at(call, g, i, j);
      *largest = fmax(*largest, isnan(x) ? (double)INFINITY : fabs(x));
    }
  }
  expect_scales(call, image, g, blocks, count, across);
  const int down = is_paired(q, COVEY_PAIRED_ROWS), along = is_paired(q, COVEY_PAIRED_COLS);
  for (int64_t i = 0; i < p->rows; i++) {
    for (int64_t j = 0; j < p->cols; j++) {
      const double scale = blocks[block_of(i, height) * across + block_of(j, width)];
      const double x = x_at(call, g, i, j);
      const unsigned code =
          nearest_code(q->element, p->dtype == COVEY_F64 ? x / scale : (float)x / (float)scale);
      uint8_t *byte = (uint8_t *)image + offset_of(&call->data, g, i >> down, j >> along);
      *byte = (uint8_t)((i & down) | (j & along) ? *byte | code << 4 : code);
    }
  }
  free(blocks);
}

void quantize_check(const quantize_call *call) {
  const arena *memory = call->memory;
  const covey_quantize_problem *p = &call->problem;
  const covey_quantization *q = &p->quantization;
  arena_upload(memory);
  REQUIRE_OK(quantize_launch(call));
  arena_download(memory, memory->after);
  memcpy(memory->repeat, memory->before, (size_t)memory->bytes);
  for (int64_t g = 0; g < p->groups; g++) expect_matrix(call, memory->repeat, g);
  CHECK_THAT(!arena_compare(memory, memory->repeat, memory->after, "not the reference's bytes"),
             "%s: %" PRId64 " of %" PRId64 " by %" PRId64 " in %s, element %d, scale type %d, "
             "blocks of %" PRId64 " by %" PRId64,
             call->name, p->groups, p->rows, p->cols, facts_of(p->dtype)->name, (int)q->element,
             (int)q->scales.type, q->scales.block_rows, q->scales.block_cols);
}
