#include "draw.h"

#include <math.h>
#include <string.h>

#include "support/rng.h"

enum { FIRST_WILD_BYTE = 251, MOST_BYTES = 1 << 20, MOST_WORK = 1 << 19, MOST_OFFSETS = 1 << 12 };

int draw_below(drawing *d, int count) { return d->next < d->end ? *d->next++ % count : 0; }

bool draw_is_wild(drawing *d) { return draw_below(d, 256) >= FIRST_WILD_BYTE; }

int64_t draw_wild(drawing *d) {
  static const int beside[] = {0, -1, 1, -8, 8, -64};
  const int power = draw_below(d, 80), nudge = beside[draw_below(d, COUNT_OF(beside))];
  const uint64_t value = (UINT64_C(1) << power % 64) + (uint64_t)nudge;
  return (int64_t)(power < 64 ? value : 0 - (value << draw_below(d, 64)));
}

int32_t draw_enumerator(drawing *d, int count) {
  return draw_is_wild(d) ? (int32_t)draw_wild(d) : draw_below(d, count);
}

int64_t draw_size(drawing *d, int64_t limit) {
  const int kind = draw_below(d, 256);
  int64_t size = (kind + 1) % 9;
  if (kind >= 240) {
    size = draw_wild(d);
  } else if (kind >= 232) {
    size = limit >> draw_below(d, 12);
  } else if (kind >= 208) {
    size = d->for_gpu ? 64 << draw_below(d, 10) : draw_below(d, 256) + draw_below(d, 256);
  } else if (kind >= 160) {
    size = 8 * draw_below(d, 33);
  }
  d->must_fail |= size < 0 || size > limit;
  return size;
}

double draw_scalar(drawing *d) {
  static const double sound[] = {1, 0, -0.5, 3}, wild[] = {NAN, INFINITY, -1e300, 1e-300, 3e38};
  return draw_is_wild(d) ? wild[draw_below(d, COUNT_OF(wild))] : sound[draw_below(d, 4)];
}

void add_work(drawing *d, int64_t a, int64_t b, int64_t c) {
  const double copies = d->is_stacked && d->members > 1 ? (double)d->members : 1;
  if (a > 0 && b > 0 && c > 0) d->work += (double)a * (double)b * (double)c * copies;
  d->too_large |= d->work > MOST_WORK;
}

int64_t product_of(int64_t a, int64_t b) { return (int64_t)((uint64_t)a * (uint64_t)b); }

int size_of_dtype(covey_dtype dtype) { return dtype == COVEY_F64 ? 8 : dtype == COVEY_F32 ? 4 : 2; }

static void draw_strides(drawing *d, const int64_t lengths[3], int64_t strides[3]) {
  static const int inner_first[][3] = {{2, 1, 0}, {1, 2, 0}, {2, 0, 1}, {0, 1, 2}};
  const int *order = inner_first[draw_below(d, COUNT_OF(inner_first))];
  const int change = draw_below(d, 64), changed = change % 3;
  uint64_t stride = change == 63 ? 2 : 1;
  for (int at = 0; at < 3; at++) {
    strides[order[at]] = (int64_t)stride;
    stride *= (uint64_t)lengths[order[at]];
    if (change >= 40 && change < 52) stride = (stride + 7) / 8 * 8;
  }
  if (change >= 52 && change < 58) strides[changed] = product_of(strides[changed], -1);
  if (change >= 58 && change < 61) strides[changed] = 0;
  while (draw_is_wild(d)) strides[draw_below(d, 3)] = draw_wild(d);
}

/* It is far from real memory, and from the arrays before it. */
static void *on_paper(drawing *d) {
  static uintptr_t turn;
  d->too_large = true;
  return (void *)((UINT64_C(1) << 50) + (turn++ % (1 << 20) << 28));
}

static void *allocate(drawing *d, role use, double before, double after) {
  if (d->for_gpu || d->too_large || before + after > MOST_BYTES) return on_paper(d);
  static const int fills[] = {0x3c, 0, 0xff, 0x7b}; /* Small, zero, NaN and huge in any dtype. */
  const size_t bytes = (size_t)(before + after);
  char *start = any_call_allocate(&d->call, bytes, use == WRITTEN);
  return (char *)memset(start, fills[draw_below(d, COUNT_OF(fills))], bytes) + (size_t)before;
}

/* `span` is one member's, in elements. */
static int64_t draw_member_stride(drawing *d, double span) {
  if (draw_is_wild(d) || span >= 0x1p62) return draw_wild(d);
  const int kind = draw_below(d, 16);
  return kind == 15 ? 0 : kind == 14 ? -(int64_t)span : (int64_t)span;
}

static void *place_array(drawing *d, role use, int element_bytes, const int64_t lengths[3],
                         const int64_t strides[3]) {
  const bool is_empty =
      lengths[0] <= 0 || lengths[1] <= 0 || lengths[2] <= 0 || (d->is_stacked && d->members <= 0);
  add_work(d, lengths[0], lengths[1], lengths[2]);
  double before = 0, after = is_empty ? 0 : element_bytes;
  for (int side = 0; side < 3 && !is_empty; side++) {
    const double reach = (double)(lengths[side] - 1) * (double)strides[side] * element_bytes;
    *(reach < 0 ? &before : &after) += fabs(reach);
  }
  d->member_stride = d->is_stacked ? draw_member_stride(d, (before + after) / element_bytes) : 0;
  if (d->is_stacked && !is_empty) {
    const double reach = (double)(d->members - 1) * (double)d->member_stride * element_bytes;
    *(reach < 0 ? &before : &after) += fabs(reach);
  }
  uintptr_t address = (uintptr_t)allocate(d, use, before, after);
  switch (draw_is_wild(d) ? draw_below(d, 4) : -1) {
  case 0: address = 0; break;
  case 1: address += element_bytes > 1; break;
  case 2: address = (uintptr_t)on_paper(d) + (uintptr_t)element_bytes; break;
  case 3: address = d->address, d->too_large = true; break;
  default: break;
  }
  d->must_fail |= use == WRITTEN && address && before + after >= 0x1p63;
  d->address = address;
  return (void *)address;
}

drawn_array draw_array(drawing *d, role use, int element_bytes, int64_t outer, int64_t rows,
                       int64_t cols) {
  const int64_t lengths[] = {outer, rows, cols};
  drawn_array array = {0};
  draw_strides(d, lengths, array.strides);
  array.data = place_array(d, use, element_bytes, lengths, array.strides);
  return array;
}

void *draw_dense(drawing *d, role use, int element_bytes, int64_t rows, int64_t cols) {
  return place_array(d, use, element_bytes, (const int64_t[]){1, rows, cols},
                     (const int64_t[]){0, cols, 1});
}

covey_output draw_output(drawing *d, role use, int element_bytes, int64_t rows, int64_t cols) {
  const drawn_array array = draw_array(d, use, element_bytes, 1, rows, cols);
  return (covey_output){array.data, array.strides[1], array.strides[2]};
}

covey_input draw_input(drawing *d, int element_bytes, int64_t rows, int64_t cols) {
  const covey_output matrix = draw_output(d, READ, element_bytes, rows, cols);
  return (covey_input){matrix.data, matrix.row_stride, matrix.col_stride};
}

covey_stack_output draw_stack_output(drawing *d, role use, int bytes, int64_t experts, int64_t rows,
                                     int64_t cols) {
  const drawn_array array = draw_array(d, use, bytes, experts, rows, cols);
  return (covey_stack_output){array.data, array.strides[0], array.strides[1], array.strides[2]};
}

void store_index(const void *data, covey_index_type type, int64_t at, int64_t value) {
  if (type == COVEY_INT64) {
    ((int64_t *)data)[at] = value;
  } else {
    ((int32_t *)data)[at] = (int32_t)value;
  }
}

covey_indices draw_offsets(drawing *d, int64_t count, int64_t end) {
  const covey_index_type type = (covey_index_type)draw_enumerator(d, 2);
  if (draw_is_wild(d)) return (covey_indices){(void *)(uintptr_t)draw_below(d, 2), type};
  if (d->for_gpu || count < 0 || count > MOST_OFFSETS) return (covey_indices){on_paper(d), type};
  void *data = any_call_allocate(&d->call, (size_t)count * (type == COVEY_INT64 ? 8 : 4), false);
  for (int64_t at = 0, reached = 0; at < count; at++) {
    if (end > reached) reached += (end - reached) / (1 + draw_below(d, 16));
    store_index(data, type, at, draw_is_wild(d) ? draw_wild(d) : reached);
  }
  return (covey_indices){data, type};
}

const void *draw_sized(drawing *d, const void *value, size_t bytes) {
  size_t size = bytes;
  if (draw_is_wild(d)) size = draw_below(d, 2) ? bytes + 8 : (size_t)draw_wild(d);
  if (size == 0) return NULL;
  /* A struct is as long as it says, unless that is absurd. */
  const size_t room = size < sizeof size || size > MOST_BYTES ? sizeof size : size;
  unsigned char *copy = any_call_allocate(&d->call, room, false);
  memcpy(copy, value, room < bytes ? room : bytes);
  memcpy(copy, &size, sizeof size);
  if (room > bytes) copy[room - 1] = (unsigned char)draw_below(d, 2);
  return copy;
}

int64_t draw_count(drawing *d) {
  static const int64_t impossible[] = {-1, INT64_MIN, INT64_MAX, INT64_C(1) << 58};
  const int kind = draw_below(d, 256);
  int64_t length = (kind + 1) % 4;
  if (kind >= 250) length = draw_below(d, 256) << (d->for_gpu ? draw_below(d, 3) : 0);
  d->call.count = draw_is_wild(d) ? impossible[draw_below(d, COUNT_OF(impossible))] : length;
  return length;
}

void rewind_for_member(drawing *d, const uint8_t *start, int64_t index) {
  if (index % 3 == 0) d->next = start;
}

const char *draw_kernel(drawing *d,
                        const char *(*name_at)(const covey_context *, covey_dtype, int32_t),
                        covey_dtype dtype) {
  return draw_is_wild(d) ? "no %s kernel" : name_at(d->context, dtype, draw_below(d, 16) - 1);
}
