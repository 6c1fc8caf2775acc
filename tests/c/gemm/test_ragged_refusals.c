/* Each bad ragged product gets its status and a message that names the cause, and nothing is
 * written. */
#include "support/ragged/layer.h"
#include "support/refusal.h"

/* A valid call, which each case copies and breaks. */
typedef struct call {
  const arena *memory;
  covey_context *context;
  covey_gemm_options options;
  covey_ragged_problem p;
} call;

static void expect_refusal(int line, const call *c, covey_status status, const char *const *words) {
  const char *kernel = NULL;
  int32_t split_k = 0;
  expect_message(line, covey_gemm_ragged_explain(c->context, &c->options, &c->p, &kernel, &split_k),
                 status, words);
  expect_message(line, covey_gemm_ragged(c->context, &c->options, &c->p, c->memory->device->stream),
                 status, words);
  expect_nothing_written(line, c->memory);
}

static call call_of(arena *memory, covey_cut cut, const int64_t *ends, int64_t groups) {
  ragged_call layer = layer_of_ones((setting){memory, COVEY_F16, NULL}, cut, 8, 8, 8, ends, groups);
  layer.offset_type = COVEY_INT64;
  layer.whole.c = layer.whole.bias = layer.whole.a;
  layer.whole.beta = 2;
  layer_place(&layer, 0);
  gemm_list_fill(&layer.pieces);
  arena_upload(memory);
  ragged_explain(&layer);
  CHECK_THAT(layer.split_k == 1, "%s", covey_last_error());
  call made = {memory, memory->device->context, layer.pieces.options, layer.problem};
  ragged_free(&layer);
  return made;
}

static void bad_calls(const call *valid) {
  INVALID(c.context = NULL, "context");
  INVALID(c.options.dtype = COVEY_DTYPE_DEFAULT, "options.dtype");
  INVALID(c.options.kernel = "no_such_kernel", "no_such_kernel");
  UNSUPPORTED(c.options.out_dtype = COVEY_BF16, "out_dtype", "bf16");
  INVALID(c.p.size = 0, "problem.size", "covey_ragged_problem");
  INVALID(c.p.size = 263, "problem.size", "263");
  INVALID(c.p.size = SIZE_MAX, "problem.size");
  INVALID(memset(&c.p.cut, 0xff, sizeof c.p.cut), "cut", "-1");
  INVALID(c.p.cut = (covey_cut)(c.p.cut + CUT_COUNT), "cut");
  INVALID(c.p.groups = -7, "groups", "-7");
  UNSUPPORTED(c.p.groups = COVEY_MAX_EXTENT + 1, "groups", "34359738369");
  INVALID(memset(&c.p.offset_type, 0xff, sizeof c.p.offset_type), "offset_type", "-1");

  const char *kernel = NULL;
  int32_t split_k = 0;
  const covey_gemm_options *options = &valid->options;
  FAILS(covey_gemm_ragged(valid->context, NULL, &valid->p, NULL), COVEY_INVALID_ARGUMENT,
        "options");
  FAILS(covey_gemm_ragged(valid->context, options, NULL, NULL), COVEY_INVALID_ARGUMENT, "problem");
  FAILS(covey_gemm_ragged_explain(valid->context, options, &valid->p, NULL, &split_k),
        COVEY_INVALID_ARGUMENT, "kernel");
  FAILS(covey_gemm_ragged_explain(valid->context, options, &valid->p, &kernel, NULL),
        COVEY_INVALID_ARGUMENT, "k_parts");
}

static void bad_matrices(const call *valid) {
  INVALID(c.p.whole.m = -11, "m = -11");
  INVALID((c.p.groups = 0, c.p.whole.k = -13), "k = -13");
  UNSUPPORTED(c.p.whole.k = COVEY_MAX_EXTENT + 1, "k = 34359738369");
  INVALID(c.p.whole.reserved[3] = 1, "reserved");
  INVALID(c.p.whole.a.data = NULL, "A is null");
  INVALID(c.p.whole.b.data = NULL, "B is null");
  INVALID(c.p.whole.c.data = NULL, "C is null");
  INVALID(c.p.whole.d.data = NULL, "D is null");
  INVALID(c.p.whole.bias.data = (const char *)c.p.whole.bias.data + 1, "bias", "aligned");
  INVALID(c.p.whole.d.row_stride = 0, "D", "stride");
  INVALID(c.p.whole.b.data = c.p.whole.d.data, "overlaps", "B");
  INVALID(c.p.group_strides.bias = INT64_MAX, "group_strides.bias", "overflows");
  INVALID(c.p.group_strides.bias = INT64_MIN, "group_strides.bias", "overflows");
}

static void bad_groups(const call *valid) {
  covey_cut cut = valid->p.cut;
  if (cut == COVEY_CUT_NONE) {
    INVALID(c.p.offsets = c.p.whole.a.data, "offsets", "COVEY_CUT_NONE");
  } else {
    INVALID(c.p.offsets = NULL, "offsets is null");
    INVALID(c.p.offsets = (const char *)c.p.offsets + 4, "offsets", "aligned to 8");
    INVALID(c.p.offsets = c.p.whole.d.data, "overlaps offsets");
  }
  if (cut == COVEY_CUT_M || cut == COVEY_CUT_K)
    INVALID(c.p.group_strides.a = 40, "group_strides.a", "40", "cut");
  if (cut == COVEY_CUT_N || cut == COVEY_CUT_K)
    INVALID(c.p.group_strides.b = -40, "group_strides.b", "-40", "cut");
  if (cut == COVEY_CUT_M || cut == COVEY_CUT_N) {
    INVALID(c.p.group_strides.c = 40, "group_strides.c", "40", "cut");
    INVALID(c.p.group_strides.d = 40, "group_strides.d", "40", "cut");
    INVALID(c.p.whole.bias.data = c.p.whole.d.data, "overlaps bias");
  } else {
    INVALID(c.p.group_strides.d = 0, "group_strides.d is 0");
    INVALID((c.p.whole.c.data = c.p.whole.d.data, c.p.group_strides.c = 0), "overlaps C");
    UNSUPPORTED(c.p.groups = (INT64_C(1) << 32) + 1, "4294967297 groups", "2^38");
  }
}

/* The last offset is the bad one, so a call that checked as it went would have written. */
static void bad_offsets(arena *memory, covey_cut cut, int64_t last, const char *const *words) {
  call c = call_of(memory, cut, ENDS(2, 5, last));
  const device *on = memory->device;
  covey_status status = covey_gemm_ragged(c.context, &c.options, &c.p, on->stream);
  if (on->backend == COVEY_BACKEND_CPU) {
    expect_message(__LINE__, status, COVEY_INVALID_ARGUMENT, words);
    expect_nothing_written(__LINE__, memory);
  } else {
    CHECK(status == COVEY_OK);
    FAILS(covey_check_errors(c.context, on->stream), COVEY_INVALID_ARGUMENT, "offsets[2]",
          "earlier ragged product");
  }
  c.p.whole.m = 0; /* With no output they are not read. */
  CHECK(covey_gemm_ragged(c.context, &c.options, &c.p, on->stream) == COVEY_OK);
  CHECK(covey_check_errors(c.context, on->stream) == COVEY_OK);
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  for (covey_cut cut = COVEY_CUT_NONE; cut <= COVEY_CUT_K; cut++) {
    call valid = call_of(&memory, cut, ENDS(2, 5, 8));
    bad_calls(&valid);
    bad_matrices(&valid);
    bad_groups(&valid);
    if (cut == COVEY_CUT_NONE) continue;
    bad_offsets(&memory, cut, -1, WORDS("offsets[2] is -1", "negative"));
    bad_offsets(&memory, cut, 4, WORDS("offsets[2] is 4", "falls"));
    bad_offsets(&memory, cut, 9, WORDS("offsets[2] is 9", "passes the end"));
    bad_offsets(&memory, cut, (INT64_C(1) << 32) + 8, WORDS("offsets[2] is 4294967304"));
  }
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
