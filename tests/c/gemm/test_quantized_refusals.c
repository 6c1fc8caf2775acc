/* Each bad quantised operand gets its status and a message that names the cause, and nothing is
 * written. */
#include "support/gemm/checkpoint.h"
#include "support/ragged/layer.h"
#include "support/refusal.h"

enum { M = 8, N = 8, K = 32, FIRST_OPTIONS_SIZE = 32 };

/* A valid call, which each case copies and breaks. As a list, its product follows an empty one. */
typedef struct call {
  const arena *memory;
  covey_gemm_options options;
  covey_ragged_problem p;
  covey_quantization q, a; /* B's and A's. */
  covey_plan *plan;        /* Of the valid list; null for a ragged product. */
} call;

typedef struct pair {
  covey_gemm_problem problems[2];
  covey_quantization a_quantization[2], b_quantization[2];
} pair;

static pair pair_of(const call *c) {
  return (pair){.problems[1] = c->p.whole, .a_quantization[1] = c->a, .b_quantization[1] = c->q};
}

static bool keeps_the_plan(const call *c) {
  return c->options.dtype == COVEY_F16 && c->p.whole.m == M && c->p.whole.n == N &&
         c->p.whole.k == K;
}

static void expect_list_refused(int line, const call *c, covey_status status,
                                const char *const *words) {
  const device *on = c->memory->device;
  const pair list = pair_of(c);
  covey_gemm_options o = c->options;
  o.a_quantization = list.a_quantization;
  o.b_quantization = list.b_quantization;
  const char *kernels[2];
  covey_plan *plan = NULL;
  expect_message(line, covey_gemm_explain(on->context, &o, list.problems, 2, kernels), status,
                 words);
  expect_message(line, covey_gemm(on->context, &o, list.problems, 2, on->stream), status, words);
  CHECK_THAT(strstr(covey_last_error(), "problem 1"), "line %d: %s", line, covey_last_error());
  expect_message(line, covey_plan_create(on->context, &o, list.problems, 2, on->stream, &plan),
                 status, words);
  if (!keeps_the_plan(c)) return;
  expect_message(line,
                 covey_plan_rebind_quantized(c->plan, list.problems, list.a_quantization,
                                             list.b_quantization, 2, on->stream),
                 status, words);
}

static void expect_refusal(int line, const call *c, covey_status status, const char *const *words) {
  const device *on = c->memory->device;
  if (c->plan) {
    expect_list_refused(line, c, status, words);
  } else {
    covey_gemm_options o = c->options;
    o.a_quantization = &c->a;
    o.b_quantization = &c->q;
    const char *kernel = NULL;
    int32_t parts = 0;
    expect_message(line, covey_gemm_ragged_explain(on->context, &o, &c->p, &kernel, &parts), status,
                   words);
    expect_message(line, covey_gemm_ragged(on->context, &o, &c->p, on->stream), status, words);
  }
  expect_nothing_written(line, c->memory);
}

/* Every weight is 2. */
static ragged_call layer_of(arena *memory, covey_cut cut, const int64_t *ends, int64_t groups) {
  ragged_call layer = layer_of_ones((setting){memory, COVEY_F16, NULL}, cut, M, N, K, ends, groups);
  product_use_checkpoint(&layer.whole, memory, nvfp4, groups);
  layer_place(&layer, 0);
  checkpoint_set_all(&layer.whole.weights, memory, 0x22, 2);
  gemm_list_fill(&layer.pieces);
  arena_upload(memory);
  return layer;
}

static call call_of(const ragged_call *layer) {
  return (call){layer->pieces.memory,          layer->pieces.options,         layer->problem,
                *layer->pieces.b_quantization, *layer->pieces.a_quantization, NULL};
}

static void bad_formats(const call *valid) {
  INVALID(memset(&c.q.element, 0xff, sizeof c.q.element), "b_quantization.element", "-1");
  INVALID(c.q.element += 2, "b_quantization.element is 4");
  INVALID(c.q.pairing += 1, "b_quantization.pairing is 2");
  INVALID(c.q.reserved[4] = 1, "b_quantization", "reserved");
  INVALID(c.p.whole.k = K - 1, "B has 31 rows", "even");
  INVALID((c.q.pairing = COVEY_PAIRED_COLS, c.p.whole.n = N - 1), "B has 7 columns", "even");
  UNSUPPORTED(c.options.dtype = COVEY_F32, "B is quantised", "f16 or bf16", "f32");
  UNSUPPORTED(c.options.dtype = COVEY_F64, "B is quantised", "f64");
  UNSUPPORTED(c.p.whole.k = COVEY_MAX_QUANTIZED_SIDE + 2, "B is 1073741826 by 8", "2^30");
  UNSUPPORTED((c.p.whole.m = 0, c.p.whole.n = COVEY_MAX_QUANTIZED_SIDE + 1), "by 1073741825",
              "2^30");
}

static void bad_matrices(const call *valid) {
  INVALID(c.p.whole.k = -2, "k = -2");
  INVALID(c.p.whole.a.data = NULL, "A is null");
  INVALID(c.p.whole.b.data = NULL, "B is null");
  INVALID(c.p.whole.d.data = NULL, "D is null");
  INVALID(c.p.whole.b.row_stride = INT64_MAX, "B", "overflow");
  INVALID(c.p.whole.b.col_stride = INT64_MIN, "B", "overflow");
  INVALID(c.p.whole.b.data = c.p.whole.d.data, "overlaps", "B");
  INVALID(c.p.whole.a.data = c.p.whole.d.data, "overlaps", "A");
}

static covey_scales *scales_of(call *c, bool is_global) {
  return is_global ? &c->q.global_scales : &c->q.scales;
}

#define SCALES scales_of(&c, is_global)

static void bad_scales(const call *valid, bool is_global) {
  const char *field = is_global ? "b_quantization.global_scales" : "b_quantization.scales";
  const char *array = is_global ? "B's array of global scales" : "B's array of scales";
  INVALID(memset(&SCALES->type, 0xff, sizeof(covey_scale_type)), field, "type is -1");
  INVALID(SCALES->type += COVEY_SCALE_E8M0 + 1, field, "no covey_scale_type");
  INVALID(SCALES->block_rows = -3, field, "-3 by 1");
  INVALID(SCALES->block_cols = -5, field, "by -5");
  INVALID(SCALES->reserved = 1, "b_quantization", "reserved");
  INVALID((SCALES->type = COVEY_SCALE_F32, SCALES->data = (const char *)SCALES->data + 2), array,
          "aligned");
  INVALID((SCALES->type = COVEY_SCALE_BF16, SCALES->data = (const char *)SCALES->data + 1), array,
          "aligned");
  INVALID(SCALES->col_stride = INT64_MAX, array, "overflow");
  INVALID((SCALES->block_rows = 1, SCALES->row_stride = INT64_MIN), array, "overflow");
  INVALID(SCALES->data = c.p.whole.d.data, "overlaps", array);
  if (valid->plan) return;
  INVALID(SCALES->group_stride = INT64_MAX, array, "overflow");
  /* Only the last group's scales meet D. */
  INVALID((SCALES->type = COVEY_SCALE_E8M0, SCALES->group_stride = 128,
           SCALES->data = (const char *)c.p.whole.d.data - 256),
          "overlaps", array);
}

static void bad_arguments(const call *valid) {
  bad_formats(valid);
  bad_matrices(valid);
  bad_scales(valid, false);
  bad_scales(valid, true);
}

/* B's extent counts bytes, of two elements each. As a 16-bit matrix it would reach into D. */
static void bytes_may_end_where_d_starts(const call *valid) {
  const device *on = valid->memory->device;
  const char *before_d = (const char *)valid->p.whole.d.data - (ptrdiff_t)N * K / 2;
  INVALID(c.p.whole.b.data = before_d + 1, "overlaps", "B");
  pair list = pair_of(valid);
  list.problems[1].b.data = before_d;
  covey_gemm_options o = valid->options;
  o.b_quantization = list.b_quantization;
  const char *kernels[2];
  CHECK(covey_gemm_explain(on->context, &o, list.problems, 2, kernels) == COVEY_OK);
}

static void expect_plan_gives(const ragged_call *layer, covey_plan *plan, double value) {
  arena_restore(layer->pieces.memory);
  REQUIRE_OK(covey_plan_run(plan, layer->pieces.memory->device->stream));
  CHECK(layer_holds(layer, VALUES(value)));
}

/* A as a plain B, and then with options from before b_quantization. Each weight is 1. */
static void plain_again(const ragged_call *layer, const call *valid) {
  const device *on = valid->memory->device;
  pair list = pair_of(valid);
  list.problems[1].b = (covey_input){valid->p.whole.a.data, N, 1};
  REQUIRE_OK(covey_plan_rebind_quantized(valid->plan, list.problems, NULL, NULL, 2, on->stream));
  REQUIRE_OK(covey_plan_rebind(valid->plan, list.problems, 2, on->stream));
  expect_plan_gives(layer, valid->plan, K);
  covey_gemm_options o = valid->options;
  o.b_quantization = list.b_quantization;
  for (o.size = FIRST_OPTIONS_SIZE; o.size <= offsetof(covey_gemm_options, b_quantization);
       o.size += sizeof(int64_t)) {
    arena_restore(valid->memory);
    REQUIRE_OK(covey_gemm(on->context, &o, list.problems, 2, on->stream));
    CHECK(layer_holds(layer, VALUES(K)));
  }
}

static void lists_plans_and_tables(arena *memory) {
  const device *on = memory->device;
  ragged_call layer = layer_of(memory, COVEY_CUT_NONE, NULL, 1);
  call valid = call_of(&layer);
  const pair list = pair_of(&valid);
  covey_gemm_options o = valid.options;
  o.b_quantization = list.b_quantization;
  REQUIRE_OK(covey_plan_create(on->context, &o, list.problems, 2, on->stream, &valid.plan));
  bad_arguments(&valid);
  bytes_may_end_where_d_starts(&valid);
  FAILS(covey_plan_rebind(valid.plan, list.problems, 2, on->stream), COVEY_INVALID_ARGUMENT,
        "covey_plan_rebind_quantized");
  FAILS(covey_plan_rebind_quantized(NULL, list.problems, NULL, list.b_quantization, 2, on->stream),
        COVEY_INVALID_ARGUMENT, "plan is null");
  FAILS(covey_plan_rebind_quantized(valid.plan, list.problems, NULL, list.b_quantization, 1,
                                    on->stream),
        COVEY_INVALID_ARGUMENT, "count");
  void *table = device_copy_of(on, list.problems, sizeof list.problems);
  FAILS(covey_gemm_table(on->context, &o, table, 2, NULL, COVEY_INT32, on->stream),
        COVEY_UNSUPPORTED, "b_quantization", "table");
  on->memory->release(table);
  expect_nothing_written(__LINE__, memory);
  expect_plan_gives(&layer, valid.plan, 2 * K); /* No refused rebind has changed it. */
  plain_again(&layer, &valid);
  covey_plan_destroy(valid.plan);
  ragged_free(&layer);
}

static void ragged_products(arena *memory, covey_cut cut) {
  ragged_call layer = layer_of(memory, cut, ENDS(2, 5, 6));
  const call own = call_of(&layer), *valid = &own;
  bad_arguments(valid);
  if (cut == COVEY_CUT_N || cut == COVEY_CUT_K)
    INVALID(c.p.group_strides.b = 40, "group_strides.b", "40", "cut");
  else
    INVALID(c.p.group_strides.b = INT64_MAX, "B", "overflow");
  ragged_free(&layer);
}

/* ---- A is quantised too ---------------------------------------------------------------------- */

/* Each term is 6. */
static ragged_call fp8_layer_of(arena *memory, covey_cut cut, const int64_t *ends, int64_t groups) {
  ragged_call layer = layer_of_ones((setting){memory, COVEY_F16, NULL}, cut, M, N, K, ends, groups);
  product_use_quantized_a(&layer.whole, memory, group_fp8, groups);
  product_use_checkpoint(&layer.whole, memory, block_fp8, groups);
  layer_place(&layer, 0);
  checkpoint_set_all(&layer.whole.quantized_a, memory, 0x38, 3);
  checkpoint_set_all(&layer.whole.weights, memory, 0x38, 2);
  arena_upload(memory);
  return layer;
}

static void bad_recipes(const call *valid) {
  UNSUPPORTED(c.q.element = COVEY_NOT_QUANTIZED, "A is quantised", "other operand");
  UNSUPPORTED(c.a.element = COVEY_E2M1, "A has e2m1 elements", "e4m3");
  UNSUPPORTED(c.q.element = COVEY_INT4, "B has int4 elements", "e4m3");
  UNSUPPORTED(c.a.global_scales = c.a.scales, "A's array of global scales", "neither");
  UNSUPPORTED(c.q.global_scales = c.q.scales, "B's array of global scales", "neither");
  UNSUPPORTED(c.a.scales.block_cols = 16, "A has blocks of 16 along K", "multiple of 32");
  UNSUPPORTED(c.q.scales.block_rows = K - 1, "B has blocks of 31 along K", "multiple of 32");
  UNSUPPORTED(c.options.dtype = COVEY_F32, "A is quantised", "f16 or bf16", "out_dtype");
  UNSUPPORTED((c.p.whole.n = 0, c.p.whole.m = COVEY_MAX_QUANTIZED_SIDE + 1), "A is 1073741825 by",
              "2^30");
}

static void bad_quantized_a(const call *valid) {
  const char *const d = valid->p.whole.d.data, *const scales = "A's array of scales";
  bad_recipes(valid);
  INVALID(c.a.element += 3, "a_quantization.element is 4");
  INVALID(c.a.reserved[0] = 1, "a_quantization", "reserved");
  INVALID(c.a.scales.type += COVEY_SCALE_E8M0 + 1, "a_quantization.scales", "no covey_scale_type");
  INVALID(c.a.scales.block_rows = -3, "a_quantization.scales", "-3 by 128");
  INVALID(c.q.scales.block_rows = -32, "b_quantization.scales", "-32 by 128");
  INVALID(c.a.scales.data = (const char *)c.a.scales.data + 2, scales, "aligned");
  INVALID(c.a.scales.row_stride = INT64_MAX, scales, "overflow");
  INVALID(c.p.whole.m = -2, "m = -2");
  INVALID(c.p.whole.a.data = NULL, "A is null");
  INVALID(c.p.whole.b.data = NULL, "B is null");
  INVALID(c.p.whole.d.data = NULL, "D is null");
  INVALID(c.p.whole.a.col_stride = INT64_MIN, "A", "overflow");
  INVALID(c.p.whole.a.data = d - (ptrdiff_t)M * K + 1, "overlaps", "A");
  INVALID(c.a.scales.data = d - (M - 1) * sizeof(float), "overlaps", scales);
  INVALID(c.q.scales.data = d, "overlaps", "B's array of scales");
}

static void fp8_lists_plans_and_tables(arena *memory) {
  const device *on = memory->device;
  ragged_call layer = fp8_layer_of(memory, COVEY_CUT_NONE, NULL, 1);
  call valid = call_of(&layer);
  pair list = pair_of(&valid);
  covey_gemm_options o = valid.options;
  o.a_quantization = list.a_quantization;
  o.b_quantization = list.b_quantization;
  REQUIRE_OK(covey_plan_create(on->context, &o, list.problems, 2, on->stream, &valid.plan));
  bad_quantized_a(&valid);

  /* As a 16-bit matrix, A would reach into D. */
  const char *kernels[2];
  list.problems[1].a.data = (const char *)valid.p.whole.d.data - (ptrdiff_t)M * K;
  CHECK(covey_gemm_explain(on->context, &o, list.problems, 2, kernels) == COVEY_OK);

  list = pair_of(&valid);
  o.b_quantization = NULL;
  FAILS(covey_gemm(on->context, &o, list.problems, 2, on->stream), COVEY_UNSUPPORTED, "problem 1",
        "A is quantised");
  void *table = device_copy_of(on, list.problems, sizeof list.problems);
  FAILS(covey_gemm_table(on->context, &o, table, 2, NULL, COVEY_INT32, on->stream),
        COVEY_UNSUPPORTED, "a_quantization", "table");
  on->memory->release(table);
  expect_nothing_written(__LINE__, memory);
  expect_plan_gives(&layer, valid.plan, 6 * K); /* No refused rebind has changed it. */
  covey_plan_destroy(valid.plan);
  ragged_free(&layer);
}

static void fp8_ragged_products(arena *memory, covey_cut cut) {
  ragged_call layer = fp8_layer_of(memory, cut, ENDS(2, 5, 6));
  const call own = call_of(&layer), *valid = &own;
  bad_quantized_a(valid);
  INVALID(c.a.scales.group_stride = INT64_MAX, "A's array of scales", "overflow");
  if (cut == COVEY_CUT_M || cut == COVEY_CUT_K) {
    INVALID(c.p.group_strides.a = 40, "group_strides.a", "40", "cut");
  } else {
    INVALID(c.p.group_strides.a = INT64_MAX, "A", "overflow");
    /* Only the last byte of the last group meets D. */
    INVALID(c.p.whole.a.data = (const char *)c.p.whole.d.data - (ptrdiff_t)3 * M * K + 1,
            "overlaps", "A");
  }
  ragged_free(&layer);
}

/* The CPU refuses them. A GPU reports them later, and fills D with NaN. */
static void bad_offsets(arena *memory, ragged_call layer) {
  if (memory->device->backend == COVEY_BACKEND_CPU) {
    FAILS(ragged_launch(&layer), COVEY_INVALID_ARGUMENT, "offsets[2]");
    expect_nothing_written(__LINE__, memory);
  } else {
    char verdict[VERDICT_BYTES] = "";
    CHECK_THAT(layer.has_bad_offsets && ragged_try(&layer, verdict), "%s", verdict);
  }
  ragged_free(&layer);
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  lists_plans_and_tables(&memory);
  fp8_lists_plans_and_tables(&memory);
  for (covey_cut cut = COVEY_CUT_NONE; cut <= COVEY_CUT_K; cut++) {
    ragged_products(&memory, cut);
    fp8_ragged_products(&memory, cut);
    if (cut == COVEY_CUT_NONE) continue;
    static const int64_t bad_ends[] = {-1, 4, K + 1};
    for (int64_t i = 0; i < COUNT_OF(bad_ends); i++) {
      bad_offsets(&memory, layer_of(&memory, cut, ENDS(2, 5, bad_ends[i])));
      bad_offsets(&memory, fp8_layer_of(&memory, cut, ENDS(2, 5, bad_ends[i])));
    }
  }
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
