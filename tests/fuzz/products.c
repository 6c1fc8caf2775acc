/* Lists, plans, tables and ragged products. */
#include "draw.h"

typedef struct element_sizes {
  int in, out, bias;
} element_sizes;

static covey_gemm_options draw_options(drawing *d) {
  covey_gemm_options o = {.dtype = (covey_dtype)(1U + (unsigned)draw_enumerator(d, 4))};
  if (draw_below(d, 4) == 3) o.out_dtype = (covey_dtype)draw_enumerator(d, 5);
  if (draw_below(d, 4) == 3) o.bias_dtype = (covey_dtype)draw_enumerator(d, 5);
  o.allow_tf32 = draw_enumerator(d, 2);
  o.fresh_outputs = draw_enumerator(d, 2);
  o.kernel = draw_kernel(d, covey_kernel_name, o.dtype);
  return o;
}

static element_sizes sizes_of(covey_gemm_options o) {
  const covey_dtype out = o.out_dtype ? o.out_dtype : o.dtype;
  return (element_sizes){size_of_dtype(o.dtype), size_of_dtype(out),
                         size_of_dtype(o.bias_dtype ? o.bias_dtype : out)};
}

static void draw_sides(drawing *d, covey_gemm_problem *p) {
  p->m = draw_size(d, COVEY_MAX_EXTENT);
  p->n = draw_size(d, COVEY_MAX_EXTENT);
  p->k = draw_size(d, COVEY_MAX_EXTENT);
}

/* A matrix that the groups share out has no group stride. */
static covey_input draw_stack(drawing *d, role use, int bytes, int64_t groups, bool is_cut,
                              int64_t rows, int64_t cols, int64_t *group_stride) {
  const drawn_array array = draw_array(d, use, bytes, is_cut ? 1 : groups, rows, cols);
  *group_stride = is_cut && !draw_is_wild(d) ? 0 : array.strides[0];
  return (covey_input){array.data, array.strides[1], array.strides[2]};
}

/* An operand is plain if its pointer is null. */
typedef struct formats {
  covey_quantization *a, *b;
} formats;

/* Most formats are refused beside a quantised A, so they are mostly made to suit it. */
static void suit_fp8(drawing *d, covey_quantization *q, int64_t *block_k) {
  if (draw_is_wild(d)) return;
  q->global_scales.data = NULL;
  if (*block_k > 0 && *block_k < 32) *block_k = 32; /* That only makes the grid smaller. */
}

static void draw_matrices(drawing *d, element_sizes bytes, covey_ragged_problem *r, formats q) {
  covey_gemm_problem *p = &r->whole;
  covey_group_strides *s = &r->group_strides;
  const bool m = r->cut == COVEY_CUT_M, n = r->cut == COVEY_CUT_N, k = r->cut == COVEY_CUT_K;
  add_work(d, p->m, p->n, p->k / 16);
  p->alpha = draw_scalar(d);
  int64_t a_rows = p->m, a_cols = p->k, b_rows = p->k, b_cols = p->n;
  const int a_bytes =
      q.a ? draw_quantization(d, q.a, r->groups, &a_rows, &a_cols, bytes.in) : bytes.in;
  p->a = draw_stack(d, READ, a_bytes, r->groups, m || k, a_rows, a_cols, &s->a);
  const int b_bytes =
      q.b ? draw_quantization(d, q.b, r->groups, &b_rows, &b_cols, bytes.in) : bytes.in;
  if (q.a && q.b && q.a->element) {
    suit_fp8(d, q.a, &q.a->scales.block_cols);
    suit_fp8(d, q.b, &q.b->scales.block_rows);
  }
  p->b = draw_stack(d, READ, b_bytes, r->groups, n || k, b_rows, b_cols, &s->b);
  const covey_input out = draw_stack(d, WRITTEN, bytes.out, r->groups, m || n, p->m, p->n, &s->d);
  p->d = (covey_output){(void *)out.data, out.row_stride, out.col_stride};
  const int addends = draw_below(d, 8);
  if (addends & 1)
    p->bias = draw_stack(d, READ, bytes.bias, r->groups, false, p->m, p->n, &s->bias);
  if (addends & 2) p->c = draw_stack(d, READ, bytes.out, r->groups, m || n, p->m, p->n, &s->c);
  if (addends & 4) p->c = out, s->c = s->d;
  if (addends & 6) p->beta = draw_scalar(d);
  if (draw_is_wild(d)) p->reserved[draw_below(d, 4)] = 1;
}

static void draw_ragged(drawing *d, element_sizes bytes, formats q) {
  covey_ragged_problem r = {.cut = (covey_cut)draw_enumerator(d, 4)};
  r.groups = draw_size(d, COVEY_MAX_EXTENT);
  draw_sides(d, &r.whole);
  draw_matrices(d, bytes, &r, q);
  if (r.cut != COVEY_CUT_NONE || draw_is_wild(d)) {
    const int64_t sides[] = {0, r.whole.m, r.whole.n, r.whole.k};
    const covey_indices offsets = draw_offsets(d, r.groups, sides[r.cut & 3]);
    r.offsets = offsets.data;
    r.offset_type = offsets.type;
  }
  d->call.problems = draw_sized(d, &r, sizeof r);
}

/* With the sides of `like`, if there is one. */
static const covey_gemm_problem *draw_list(drawing *d, element_sizes bytes, int64_t length,
                                           const covey_gemm_problem *like, formats q) {
  if (draw_is_wild(d)) return NULL;
  covey_gemm_problem *list = any_call_allocate(&d->call, (size_t)length * sizeof *list, false);
  const uint8_t *start = d->next;
  for (int64_t index = 0; index < length; index++) {
    rewind_for_member(d, start, index);
    covey_ragged_problem one = {.groups = 1};
    if (like && !draw_is_wild(d)) {
      one.whole = (covey_gemm_problem){like[index].m, like[index].n, .k = like[index].k};
    } else {
      draw_sides(d, &one.whole);
    }
    draw_matrices(d, bytes, &one, (formats){q.a ? q.a + index : NULL, q.b ? q.b + index : NULL});
    list[index] = one.whole;
  }
  return list;
}

static formats room_for(drawing *d, bool quantizes, int64_t length) {
  const size_t bytes = (size_t)length * sizeof(covey_quantization);
  formats q = {NULL, NULL};
  if (quantizes && draw_below(d, 2)) q.a = any_call_allocate(&d->call, bytes, false);
  if (quantizes && !(q.a && draw_is_wild(d))) q.b = any_call_allocate(&d->call, bytes, false);
  return q;
}

void draw_products(drawing *d) {
  any_call *call = &d->call;
  covey_gemm_options o = draw_options(d);
  const element_sizes bytes = sizes_of(o);
  const bool quantizes =
      draw_quantizes(d, o.dtype) && (call->operation != ANY_TABLE || draw_is_wild(d));
  const int64_t length = call->operation == ANY_RAGGED ? 1 : draw_count(d);
  formats q = room_for(d, quantizes, length);
  o.a_quantization = q.a;
  o.b_quantization = q.b;
  call->options = draw_quantized_options(d, &o, sizeof o, quantizes);
  if (call->operation == ANY_RAGGED) {
    draw_ragged(d, bytes, q);
    return;
  }
  call->problems = draw_list(d, bytes, length, NULL, q);
  if (call->operation == ANY_PLAN) {
    q = room_for(d, quantizes != draw_is_wild(d), length);
    call->rebound_a = q.a;
    call->rebound_b = q.b;
    call->rebound = draw_list(d, bytes, length, call->problems, q);
  }
  if (call->operation == ANY_TABLE) {
    d->must_fail = false; /* Bad records are reported later. */
    if (draw_below(d, 2)) call->table_count = draw_offsets(d, 1, length);
    if (d->for_gpu && draw_below(d, 2)) call->count = draw_size(d, COVEY_MAX_RESIDENT_PROBLEMS);
  }
  d->must_fail |= call->count < 0 || call->count > COVEY_MAX_RESIDENT_PROBLEMS;
}
