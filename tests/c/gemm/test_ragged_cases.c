/* Ragged products of the kinds that go wrong, with exact results, on every kernel and dtype.
 * Y = X W is a cut along M, as is dX = dY W'; dW = X' dY is a cut along K. */
#include "support/check.h"
#include "support/ragged/layer.h"

#define UNSTATED ((double)NAN)

static void make_column_major(matrix *x) {
  x->row_stride = 1;
  x->col_stride = x->rows;
}

static ragged_call forward(setting in, int64_t tokens, int64_t inputs, int64_t outputs,
                           const int64_t *ends, int64_t groups) {
  ragged_call call = layer_of_ones(in, COVEY_CUT_M, tokens, outputs, inputs, ends, groups);
  layer_place(&call, 0);
  layer_number_groups(&call);
  return call;
}

/* These two are not yet placed. */
static ragged_call input_gradient(setting in, int64_t tokens, int64_t inputs, int64_t outputs,
                                  const int64_t *ends, int64_t groups) {
  ragged_call call = layer_of_ones(in, COVEY_CUT_M, tokens, inputs, outputs, ends, groups);
  make_column_major(&call.whole.b);
  return call;
}

static ragged_call weight_gradient(setting in, int64_t tokens, int64_t inputs, int64_t outputs,
                                   const int64_t *ends, int64_t groups) {
  ragged_call call = layer_of_ones(in, COVEY_CUT_K, inputs, outputs, tokens, ends, groups);
  make_column_major(&call.whole.a);
  return call;
}

static void idle_experts(setting in) {
  ragged_call call = forward(in, 32, 16, 16, ENDS(0, 8, 16, 16, 32));
  CHECK(layer_gives(&call, VALUES(UNSTATED, 32, 48, UNSTATED, 80)));
  call = weight_gradient(in, 32, 16, 16, ENDS(0, 8, 16, 16, 32));
  layer_place(&call, 0);
  CHECK(layer_gives(&call, VALUES(0, 8, 8, 0, 16)));
}

static void no_tokens(setting in) {
  ragged_call call = forward(in, 0, 16, 32, ENDS(0, 0, 0, 0));
  call.problem.whole.a.data = call.problem.whole.d.data = NULL;
  CHECK(layer_gives(&call, NULL, 0));
  call = weight_gradient(in, 0, 16, 32, ENDS(0, 0, 0, 0));
  layer_place(&call, 0);
  call.problem.whole.a.data = call.problem.whole.b.data = NULL;
  CHECK(layer_gives(&call, VALUES(0, 0, 0, 0)));
}

static void no_groups(setting in) {
  ragged_call call = forward(in, 24, 16, 16, NULL, 0);
  call.problem.offsets = call.problem.whole.b.data = NULL;
  CHECK(layer_gives(&call, VALUES(0)));
  call = weight_gradient(in, 24, 16, 16, NULL, 0);
  layer_place(&call, 0);
  call.problem.offsets = call.problem.whole.d.data = NULL;
  CHECK(layer_gives(&call, NULL, 0));
}

/* Rows that belong to no group are never filled, so they hold NaN. */
static void rows_past_the_end(setting in) {
  ragged_call call = forward(in, 24, 16, 16, ENDS(5, 13));
  CHECK(layer_gives(&call, VALUES(16, 32, 0)));
  call = input_gradient(in, 24, 16, 16, ENDS(5, 13));
  layer_place(&call, 0);
  layer_number_groups(&call);
  CHECK(layer_gives(&call, VALUES(16, 32, 0)));
  call = weight_gradient(in, 24, 16, 16, ENDS(5, 13));
  layer_place(&call, 0);
  CHECK(layer_gives(&call, VALUES(5, 8)));
}

static void odd_pitch_and_address(setting in) {
  for (int64_t skew = 0; skew < 2; skew++) {
    ragged_call call = layer_of_ones(in, COVEY_CUT_M, 8, 512, 1025, ENDS(2, 4, 6, 8));
    make_column_major(&call.whole.b);
    layer_place(&call, skew);
    layer_number_groups(&call);
    matrix x = call.whole.a;
    matrix_fill(&x, in.memory);
    x.cols = 1024;
    x.constant = 0;
    matrix_fill(&x, in.memory);
    for (int g = 0; g < 4; g++) call.pieces.products[g].a.values = VALUES_PADDING; /* As it is. */
    CHECK(layer_gives(&call, VALUES(1, 2, 3, 4)));
  }
}

static void odd_cuts_along_k(setting in) {
  for (int variant = 0; variant < 8; variant++) {
    ragged_call call = layer_of_ones(in, COVEY_CUT_K, 16, 16, 32, ENDS(5, 12, 21, 32));
    if (variant & 1) make_column_major(&call.whole.a);
    if (variant & 2) make_column_major(&call.whole.b);
    layer_place(&call, 0);
    if (variant & 4) call.pieces.products[1].a.values = VALUES_PADDING;
    CHECK(layer_gives(&call, VALUES(5, variant & 4 ? UNSTATED : 7, 9, 11)));
  }
}

static void broadcast_gradient(setting in) {
  static const int64_t strides[][2] = {{0, 0}, {0, 1}, {1, 0}};
  for (int i = 0; i < 3; i++) {
    ragged_call call = input_gradient(in, 8, 16, 32, ENDS(3, 8));
    call.whole.a.row_stride = strides[i][0];
    call.whole.a.col_stride = strides[i][1];
    layer_place(&call, 0);
    layer_number_groups(&call);
    CHECK(layer_gives(&call, VALUES(32, 64)));
    call = weight_gradient(in, 8, 16, 32, ENDS(3, 8));
    call.whole.b.row_stride = strides[i][0];
    call.whole.b.col_stride = strides[i][1];
    layer_place(&call, 0);
    CHECK(layer_gives(&call, VALUES(3, 5)));
  }
}

/* Three groups, of which the second is idle, and a rest. C is D, full of threes. */
static ragged_call adding(setting in, covey_cut cut, double beta, bool has_bias) {
  ragged_call call = layer_of_ones(in, cut, 24, 24, 24, ENDS(5, 5, 13));
  call.whole.beta = beta;
  call.whole.c = (matrix){.dtype = in.dtype, .values = VALUES_CONSTANT, .constant = 3};
  if (has_bias)
    call.whole.bias = (matrix){in.dtype, 24, 24, 0, 1, .values = VALUES_CONSTANT, .constant = 100};
  layer_place(&call, 0);
  return call;
}

/* What is to be left alone holds NaN with payloads, which no arithmetic would keep in 16 bits. */
static void addends_outside_the_groups(setting in) {
  for (covey_cut cut = COVEY_CUT_M; cut <= COVEY_CUT_N; cut++) {
    ragged_call call = adding(in, cut, 2, true);
    CHECK(layer_gives(&call, VALUES(130, UNSTATED, 130, 6)));
    call = adding(in, cut, 1, true);
    CHECK(!matrix_exists(&call.pieces.products[3].d));
    CHECK(layer_gives(&call, VALUES(127, UNSTATED, 127)));
  }
  ragged_call call = adding(in, COVEY_CUT_K, 2, false);
  CHECK(layer_gives(&call, VALUES(11, 6, 14)));
  call = adding(in, COVEY_CUT_K, 1, true);
  CHECK(layer_gives(&call, VALUES(108, 103, 111)));
  call = adding(in, COVEY_CUT_K, 1, false);
  CHECK(!matrix_exists(&call.pieces.products[1].d));
  CHECK(layer_gives(&call, VALUES(8, UNSTATED, 11)));
}

static void equal_groups(setting in) {
  ragged_call call = layer_of_ones(in, COVEY_CUT_NONE, 9, 16, 8, NULL, 3);
  layer_place(&call, 0);
  layer_number_groups(&call);
  CHECK(layer_gives(&call, VALUES(8, 16, 24)));
}

/* ragged_try expects NaN of these, and an unchanged D of the one that accumulates. */
static void bad_offsets(setting in) {
  ragged_call call = forward(in, 12, 16, 16, ENDS(6, 2, 4)); /* Counts, by mistake. */
  CHECK(call.has_bad_offsets && layer_gives(&call, NULL, 0));
  for (int accumulates = 0; accumulates < 2; accumulates++) {
    call = weight_gradient(in, 24, 16, 16, ENDS(-3, 9, 4, 15, 99));
    call.whole.beta = 0.5 * accumulates;
    if (accumulates) call.whole.c = (matrix){in.dtype, .values = VALUES_CONSTANT, .constant = 6};
    layer_place(&call, 0);
    CHECK(accumulates ? layer_gives(&call, VALUES(6, 6, 6, 6, 6)) : layer_gives(&call, NULL, 0));
  }

  /* Only the last is bad, and most blocks' own tiles lie far before it. */
  enum { GROUPS = 700 };
  int64_t ends[GROUPS];
  for (int64_t g = 0; g < GROUPS; g++) ends[g] = g + 1;
  call = forward(in, GROUPS - 1, 16, 16, ends, GROUPS);
  CHECK(call.has_bad_offsets && layer_gives(&call, NULL, 0));
}

static void all_cases(arena *memory, covey_dtype dtype, const char *kernel) {
  setting in = {memory, dtype, kernel};
  idle_experts(in);
  no_tokens(in);
  no_groups(in);
  rows_past_the_end(in);
  if (dtype == COVEY_BF16 || !kernel) odd_pitch_and_address(in); /* The slowest to check. */
  odd_cuts_along_k(in);
  broadcast_gradient(in);
  addends_outside_the_groups(in);
  equal_groups(in);
  if (memory->device->backend == COVEY_BACKEND_CUDA) bad_offsets(in);
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  for_each_gemm_kernel(&memory, all_cases);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
