/* Strides, offsets and extents that do not fit in 32 bits. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "support/attention/verify.h"
#include "support/each_kernel.h"
#include "support/ragged/layer.h"

#define FAR_BYTES ((INT64_C(1) << 33) + (1 << 20))
#define POOL_BYTES (FAR_BYTES + (1 << 20))
#define LONG_SIDE ((INT64_C(1) << 31) + 1000)

enum { SLOT_BYTES = 4096, WINDOW = 4096, PERIOD = 61 };

/* On the CPU this is only address space, but for the pages that get touched. */
static char *pool;

static char *allocate_pool(const device *on) {
  if (on->backend == COVEY_BACKEND_CUDA) return on->memory->allocate(POOL_BYTES);
  void *space = mmap(NULL, POOL_BYTES, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (space == MAP_FAILED) skip_test("the system grants no 8 GiB of address space");
  madvise(space, POOL_BYTES, MADV_NOHUGEPAGE);
  return space;
}

typedef enum far_layout { ROWS_APART, COLUMNS_APART, ROWS_BACKWARDS, FAR_LAYOUTS } far_layout;

/* Spreads the lines of packed square matrices over the whole pool, each in the given slot. */
static covey_output spread(const matrix *x, int64_t lines, const arena *memory, far_layout layout,
                           int64_t slot) {
  int64_t size = facts_of(x->dtype)->size;
  int64_t pitch = FAR_BYTES / size / (lines - 1) / 8 * 8;
  char *first = pool + slot * SLOT_BYTES;
  if (layout == ROWS_BACKWARDS) {
    first += (lines - 1) * pitch * size;
    pitch = -pitch;
  }
  const device *on = memory->device;
  const char *packed = memory->before + matrix_offset(x, memory, 0, 0);
  for (int64_t line = 0; line < lines; line++)
    on->memory->copy(on, first + line * pitch * size, packed + line * x->rows * size,
                     (size_t)(x->rows * size));
  return layout == COLUMNS_APART ? (covey_output){first, 1, pitch}
                                 : (covey_output){first, pitch, 1};
}

static void gather(const matrix *x, int64_t lines, const arena *memory, covey_output from) {
  int64_t size = facts_of(x->dtype)->size, pitch = from.row_stride * from.col_stride;
  const device *on = memory->device;
  char *packed = memory->after + matrix_offset(x, memory, 0, 0);
  for (int64_t line = 0; line < lines; line++)
    on->memory->copy(on, packed + line * x->rows * size, (char *)from.data + line * pitch * size,
                     (size_t)(x->rows * size));
}

static void check_far_lines(arena *memory, covey_dtype dtype, const char *kernel, int64_t side,
                            far_layout layout) {
  gemm_list list = gemm_list_create(memory, dtype, 1);
  list.options.kernel = kernel;
  product *p = list.products;
  *p = (product){.m = side, .n = side, .k = side, .alpha = 1, .beta = 2, .exact = true};
  matrix *operands[] = {&p->a, &p->b, &p->c, &p->bias, &p->d};
  bool by_column = layout == COLUMNS_APART;
  for (int i = 0; i < 5; i++) {
    *operands[i] = matrix_of(memory, dtype, side, side, by_column ? 1 : side, by_column ? side : 1,
                             (double)NAN);
    if (operands[i] != &p->d) operands[i]->values = VALUES_INTEGERS;
  }
  gemm_list_commit(&list);
  gemm_list_fill(&list);
  covey_gemm_problem *far = list.problems;
  covey_input *inputs[] = {&far->a, &far->b, &far->c, &far->bias};
  for (int i = 0; i < 4; i++) {
    covey_output view = spread(operands[i], side, memory, layout, i);
    *inputs[i] = (covey_input){view.data, view.row_stride, view.col_stride};
  }
  far->d = spread(&p->d, side, memory, layout, 4);

  const device *on = memory->device;
  CHECK(gemm_list_explain(&list));
  CHECK_THAT(covey_gemm(on->context, &list.options, far, 1, on->stream) == COVEY_OK, "%s",
             covey_last_error());
  const char *fault = on->memory->wait(on);
  if (fault) give_up("%s, side %" PRId64 ", layout %d: %s", list.kernels[0], side, layout, fault);
  memcpy(memory->after, memory->before, (size_t)memory->bytes);
  gather(&p->d, side, memory, far->d);
  CHECK_THAT(gemm_list_verify(&list), "the above, with strides (%" PRId64 ", %" PRId64 ")",
             far->d.row_stride, far->d.col_stride);
  gemm_list_free(&list);
}

/* Both the offsets and the group strides carry addresses past 2^32. */
static void check_far_groups(setting in, covey_cut cut, far_layout layout) {
  enum { SIDE = 24, GROUPS = 3 };
  ragged_call call = layer_of_ones(in, cut, SIDE, SIDE, SIDE, ENDS(13, 17, 23));
  product *p = &call.whole;
  p->a.values = p->b.values = VALUES_INTEGERS;
  p->c = p->a;
  p->beta = 2;
  matrix *operands[] = {&p->a, &p->b, &p->c, &p->d};
  for (int i = 0; i < 4 && layout == COLUMNS_APART; i++) {
    operands[i]->row_stride = 1;
    operands[i]->col_stride = SIDE;
  }
  layer_place(&call, 0);
  gemm_list_fill(&call.pieces);
  arena_upload(in.memory);
  covey_gemm_problem *far = &call.problem.whole;
  covey_group_strides *by = &call.problem.group_strides;
  covey_input *inputs[] = {&far->a, &far->b, &far->c};
  int64_t *strides[] = {&by->a, &by->b, &by->c, &by->d};
  for (int i = 0; i < 4; i++) {
    far->d = spread(operands[i], *strides[i] ? GROUPS * SIDE : SIDE, in.memory, layout, i);
    if (i < 3) *inputs[i] = (covey_input){far->d.data, far->d.row_stride, far->d.col_stride};
    if (*strides[i]) *strides[i] = SIDE * far->d.row_stride * far->d.col_stride;
  }

  CHECK_THAT(ragged_launch(&call) == COVEY_OK, "%s", covey_last_error());
  const char *fault = in.memory->device->memory->wait(in.memory->device);
  if (fault) give_up("cut %s, layout %d: %s", cut_names[cut], layout, fault);
  memcpy(in.memory->after, in.memory->before, (size_t)in.memory->bytes);
  gather(&p->d, by->d ? GROUPS * SIDE : SIDE, in.memory, far->d);
  char verdict[VERDICT_BYTES];
  CHECK_THAT(gemm_list_verify_briefly(&call.pieces, "group", verdict, sizeof verdict),
             "cut %s, layout %d: %s", cut_names[cut], layout, verdict);
  ragged_free(&call);
}

/* With two lines the stride itself is huge; with many, only its multiples are. */
static void far_lines(arena *memory, covey_dtype dtype, const char *kernel) {
  for (int layout = 0; layout < FAR_LAYOUTS; layout++) {
    check_far_lines(memory, dtype, kernel, 2, (far_layout)layout);
    check_far_lines(memory, dtype, kernel, 40, (far_layout)layout);
    for (int cut = 0; cut < CUT_COUNT; cut++)
      check_far_groups((setting){memory, dtype, kernel}, (covey_cut)cut, (far_layout)layout);
  }
}

typedef struct far_attention {
  attention_pass pass;
  attention_form form;
  bool head_major; /* Then the head stride carries addresses past 2^32, else the token stride. */
  far_layout layout;
  int64_t tokens;
} far_attention;

enum { FAR_HEADS = 2, FAR_DIM = 40 };

/* The arrays in the order of their slots, which lse and d_lse follow. */
enum { Q, K, V, OUT, D_OUT, D_Q, D_K, D_V, HEADS_ARRAYS };

static heads_array *array_at(attention *a, int slot) {
  return (heads_array *[]){
      &a->q, &a->k, &a->v, &a->out, &a->d_out, &a->d_q, &a->d_k, &a->d_v}[slot];
}

/* Dense and filled; for a backward pass, with out and lse too. */
static attention_call near_attention(setting in, far_attention how) {
  attention_call call =
      attention_create(in.memory, in.dtype, how.form, how.form == FORM_LIST ? 1 : 2);
  call.pass = how.pass;
  call.options.kernel = in.kernel;
  attention *a = how.form == FORM_LIST ? call.members : &call.whole;
  *a = (attention){how.tokens, how.tokens, FAR_HEADS, FAR_HEADS, .dim = FAR_DIM, .v_dim = FAR_DIM};
  attention_shape_arrays(a, in.dtype);
  attention_shape_gradients(a, in.dtype);
  a->d_lse = a->lse;
  for (int slot = 0; slot < HEADS_ARRAYS && how.head_major; slot++) {
    array_at(a, slot)->first.row_stride = FAR_DIM;
    array_at(a, slot)->head_stride = how.tokens * FAR_DIM;
  }
  attention_reserve_arrays(a, in.memory, VALUES_REALS, 0);
  attention_reserve_gradients(a, in.memory, VALUES_REALS, 0);
  for (int s = 1; s <= 2 && how.form == FORM_PACKED; s++)
    call.q_offsets.values[s] = call.k_offsets.values[s] = s == 1 ? 13 : how.tokens - 2;
  attention_commit(&call);
  attention_fill(&call);
  const char *complaint = how.pass == PASS_BACKWARD ? attention_prepare_backward(&call) : NULL;
  CHECK_THAT(!complaint, "in the forward pass: %s", complaint);
  arena_upload(in.memory);
  return call;
}

/* For spread and gather, which take a line's length from the rows. */
static matrix in_lines_of(matrix x, int64_t length) {
  x.rows = length;
  return x;
}

static covey_heads_input as_input(covey_heads_output x) {
  return (covey_heads_input){x.data, x.token_stride, x.head_stride, x.dim_stride};
}

static void check_far_heads(setting in, far_attention how) {
  attention_call call = near_attention(in, how);
  attention *a = how.form == FORM_LIST ? call.members : &call.whole;
  bool is_forward = how.pass == PASS_FORWARD;
  int64_t count = how.tokens * FAR_HEADS;
  int first_output = is_forward ? OUT : D_Q, end = is_forward ? D_OUT : HEADS_ARRAYS;
  covey_output lines[HEADS_ARRAYS];
  covey_heads_output far[HEADS_ARRAYS] = {0};
  for (int slot = 0; slot < end; slot++) {
    matrix near = in_lines_of(array_at(a, slot)->first, FAR_DIM);
    lines[slot] = spread(&near, count, in.memory, how.layout, slot);
    int64_t pitch = lines[slot].row_stride;
    far[slot] = (covey_heads_output){lines[slot].data, pitch * (how.head_major ? 1 : FAR_HEADS),
                                     pitch * (how.head_major ? how.tokens : 1), 1};
  }
  matrix lse = in_lines_of(a->lse, how.tokens), d_lse = in_lines_of(a->d_lse, how.tokens);
  covey_attention_problem *p = how.form == FORM_LIST ? call.problems : &call.packed.whole;
  p->q = as_input(far[Q]);
  p->k = as_input(far[K]);
  p->v = as_input(far[V]);
  p->out = far[OUT];
  p->lse = spread(&lse, FAR_HEADS, in.memory, how.layout, HEADS_ARRAYS);
  covey_output far_d_lse = spread(&d_lse, FAR_HEADS, in.memory, how.layout, HEADS_ARRAYS + 1);
  *call.gradients = (covey_attention_gradients){as_input(far[D_OUT]),
                                                {far_d_lse.data, far_d_lse.row_stride, 1},
                                                far[D_Q],
                                                far[D_K],
                                                .d_v = far[D_V]};

  char label[120], verdict[VERDICT_BYTES];
  snprintf(label, sizeof label, "%s, %s, %s of %d, layout %d, head-major %d",
           attention_explain(&call), pass_names[how.pass], form_names[how.form], (int)how.tokens,
           how.layout, how.head_major);
  CHECK_THAT(attention_launch(&call) == COVEY_OK, "%s", covey_last_error());
  const char *fault = in.memory->device->memory->wait(in.memory->device);
  if (fault) give_up("%s: %s", label, fault);
  memcpy(in.memory->after, in.memory->before, (size_t)in.memory->bytes);
  for (int slot = first_output; slot < end; slot++) {
    matrix near = in_lines_of(array_at(a, slot)->first, FAR_DIM);
    gather(&near, count, in.memory, lines[slot]);
  }
  if (is_forward) gather(&lse, FAR_HEADS, in.memory, p->lse);
  CHECK_THAT(attention_verify(&call, verdict), "%s: %s", label, verdict);
  attention_free(&call);
}

/* A backward pass takes other paths from 129 keys on. */
static void far_heads(arena *memory, covey_dtype dtype, const char *kernel) {
  static const far_attention cases[] = {{PASS_FORWARD, FORM_LIST, false, ROWS_APART, 40},
                                        {PASS_FORWARD, FORM_LIST, true, ROWS_APART, 40},
                                        {PASS_FORWARD, FORM_LIST, true, ROWS_BACKWARDS, 40},
                                        {PASS_FORWARD, FORM_PACKED, false, ROWS_APART, 40},
                                        {PASS_FORWARD, FORM_PACKED, true, ROWS_APART, 40},
                                        {PASS_FORWARD, FORM_PACKED, false, ROWS_BACKWARDS, 40},
                                        {PASS_BACKWARD, FORM_LIST, false, ROWS_APART, 20},
                                        {PASS_BACKWARD, FORM_PACKED, true, ROWS_APART, 20},
                                        {PASS_BACKWARD, FORM_LIST, true, ROWS_BACKWARDS, 20},
                                        {PASS_BACKWARD, FORM_PACKED, false, ROWS_APART, 150}};
  for (int64_t i = 0; i < COUNT_OF(cases); i++)
    check_far_heads((setting){memory, dtype, kernel}, cases[i]);
}

/* Copies the first `filled` elements over the rest. */
static void repeat(const device *on, uint16_t *vector, int64_t filled) {
  for (; filled < LONG_SIDE; filled *= 2) {
    int64_t count = filled < LONG_SIDE - filled ? filled : LONG_SIDE - filled;
    on->memory->copy(on, vector + filled, vector, (size_t)count * sizeof *vector);
  }
}

static bool window_is_doubled(const device *on, const uint16_t *output, int64_t first) {
  uint16_t window[WINDOW];
  on->memory->copy(on, window, output + first, sizeof window);
  for (int64_t i = 0; i < WINDOW; i++) {
    double got = element_load(COVEY_F16, &window[i]);
    if (!CHECK_THAT(got == (double)(2 * ((first + i) % PERIOD)), "element %" PRId64 " is %g",
                    first + i, got))
      return false;
  }
  return true;
}

/* Doubles a column, or a row, of more than 2^31 elements. */
static void long_side(const device *on, const char *kernel, bool is_column, bool is_ragged) {
  uint16_t *two = (uint16_t *)pool, *input = two + 8, *output = input + LONG_SIDE;
  uint16_t values[PERIOD];
  for (int i = 0; i < PERIOD; i++) element_store(COVEY_F16, &values[i], i);
  on->memory->copy(on, two, &values[2], sizeof *two);
  on->memory->copy(on, input, values, sizeof values);
  repeat(on, input, PERIOD);
  memset(values, 0xff, sizeof values);
  on->memory->copy(on, output, values, sizeof values);
  repeat(on, output, PERIOD);

  covey_gemm_problem p = {.m = 1, .n = 1, .k = 1, .d = {output, 1, 1}, .alpha = 1};
  *(is_column ? &p.m : &p.n) = LONG_SIDE;
  p.a = is_column ? (covey_input){input, 1, LONG_SIDE} : (covey_input){two, 8, 1};
  p.b = is_column ? (covey_input){two, 8, 1} : (covey_input){input, LONG_SIDE, 1};
  covey_gemm_options options = {.size = sizeof options, .dtype = COVEY_F16, .kernel = kernel};
  printf("a long %s%s, kernel %s\n", is_ragged ? "ragged " : "", is_column ? "column" : "row",
         kernel ? kernel : "auto");
  const int64_t ends[] = {77, (INT64_C(1) << 31) + 333, LONG_SIDE};
  void *offsets = device_copy_of(on, ends, sizeof ends);
  covey_ragged_problem ragged = {.size = sizeof ragged,
                                 .whole = p,
                                 .groups = COUNT_OF(ends),
                                 .offsets = offsets,
                                 .offset_type = COVEY_INT64,
                                 .cut = is_column ? COVEY_CUT_M : COVEY_CUT_N};
  covey_status status = is_ragged ? covey_gemm_ragged(on->context, &options, &ragged, on->stream)
                                  : covey_gemm(on->context, &options, &p, 1, on->stream);
  CHECK_THAT(status == COVEY_OK, "%s", covey_last_error());
  device_finish(on);
  CHECK_THAT(covey_check_errors(on->context, on->stream) == COVEY_OK, "%s", covey_last_error());
  on->memory->release(offsets);
  /* The windows straddle each multiple of 2^25, and the last one 2^31. */
  bool right =
      window_is_doubled(on, output, 0) && window_is_doubled(on, output, LONG_SIDE - WINDOW);
  for (int64_t at = 1 << 25; right && at + WINDOW < LONG_SIDE; at += 1 << 25)
    right = window_is_doubled(on, output, at - WINDOW / 2);
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  pool = allocate_pool(&on);
  for_each_gemm_kernel(&memory, far_lines);
  for_each_kernel(&memory, covey_attention_kernel_name, far_heads);
  if (on.backend == COVEY_BACKEND_CUDA) { /* The CPU would need 8 GiB and minutes. */
    long_side(&on, NULL, true, false);
    long_side(&on, NULL, false, false);
    long_side(&on, NULL, true, true);
    long_side(&on, covey_kernel_name(on.context, COVEY_F16, 0), true, false);
  }
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
