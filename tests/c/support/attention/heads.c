#include "support/attention/heads.h"

heads_array heads_shaped(covey_dtype dtype, int64_t tokens, int64_t heads, int64_t dim) {
  int64_t pitch = dim ? dim : 1;
  return (heads_array){
      {.dtype = dtype, .rows = tokens, .cols = dim, .row_stride = heads * pitch, .col_stride = 1},
      heads,
      pitch,
      {0, 0}};
}

void heads_stack(heads_array *x, int64_t members) {
  int64_t elements = x->first.rows * x->first.row_stride;
  x->members = (stacking){members, elements ? elements : 8};
}

typedef struct axis {
  int64_t length, *stride;
} axis;

static void swap(axis *x, axis *y) {
  axis kept = *x;
  *x = *y;
  *y = kept;
}

int64_t heads_draw_strides(heads_array *x, rng *r, layout_style style, bool is_output) {
  axis axes[] = {{x->first.cols, &x->first.col_stride},
                 {x->heads, &x->head_stride},
                 {x->first.rows, &x->first.row_stride},
                 {x->members.count, &x->members.stride}}; /* Innermost first. */
  const int64_t sides = x->members.count ? 4 : 3;
  if (rng_percent(r, 30)) swap(&axes[1], &axes[2]);
  if (sides == 4 && rng_percent(r, 25)) swap(&axes[2], &axes[3]);
  if (style == LAYOUT_GENERAL && rng_percent(r, 40)) swap(&axes[0], &axes[rng_between(r, 1, 2)]);
  /* Half of the others keep a fast path's alignment, so that one thing alone rules it out. */
  bool in_eights = style == LAYOUT_ALIGNED || (style != LAYOUT_PACKED && rng_percent(r, 50));
  int64_t stride = style == LAYOUT_GENERAL && rng_percent(r, 30) ? 2 : 1;
  for (const axis *a = axes; a < axes + sides; a++) {
    *a->stride = style == LAYOUT_GENERAL && rng_percent(r, 20) ? -stride : stride;
    bool is_outer = a->stride == &x->head_stride || a->stride == &x->members.stride;
    int zero_percent = style == LAYOUT_GENERAL ? 12 : is_outer ? 4 : 0;
    if ((!is_output || a->length == 1) && rng_percent(r, zero_percent)) *a->stride = 0;
    if (a->length > 0) stride *= a->length;
    if (style != LAYOUT_PACKED && rng_percent(r, 30)) stride += rng_between(r, 1, 16);
    if (in_eights) stride = (stride + 7) / 8 * 8;
  }
  if (style == LAYOUT_ODD && (in_eights || rng_percent(r, 50))) return rng_between(r, 1, 7);
  return 8 * rng_between(r, 0, 3);
}

void heads_reserve(heads_array *x, arena *memory, int64_t skew, const char *role, int64_t owner) {
  matrix_reserve_stacks(&x->first, memory, skew, (stacking){x->heads, x->head_stride}, x->members,
                        role);
  memory->buffers[x->first.buffer].owner = owner;
}

heads_array heads_slice(heads_array x, int64_t first, int64_t end) {
  x.first.origin += first * x.first.row_stride * facts_of(x.first.dtype)->size;
  x.first.rows = end - first;
  return x;
}

covey_heads_output heads_output(const heads_array *x, const arena *memory) {
  covey_output view = matrix_output(&x->first, memory);
  return (covey_heads_output){view.data, view.row_stride, x->head_stride, view.col_stride};
}

covey_heads_input heads_input(const heads_array *x, const arena *memory) {
  covey_input view = matrix_input(&x->first, memory);
  return (covey_heads_input){view.data, view.row_stride, x->head_stride, view.col_stride};
}
