/* covey_quantize against a reference, to the bit, and what it refuses. */
#include "support/element.h"
#include "support/quantize/call.h"
#include "support/refusal.h"

static const quantize_shape shapes[] = {
    {"any layout", {1, 3}, {1, 20}, {1, 70}, -1, -1, false},
    {"aligned rows", {1, 2}, {1, 70}, {1, 150}, -1, -1, true},
    {"1 by 16", {1, 2}, {1, 40}, {16, 560}, 1, 16, true},
    {"1 by 32", {1, 2}, {1, 40}, {16, 100}, 1, 32, true},
    {"1 by 128", {1, 2}, {30, 36}, {100, 560}, 1, 128, true},
    {"128 by 128", {1, 1}, {120, 140}, {120, 150}, 128, 128, true},
    {"by row", {1, 2}, {1, 5}, {500, 4200}, 1, 0, true},
    {"the longest rows", {1, 1}, {1, 2}, {16370, 16400}, 1, 0, true},
    {"by tensor", {1, 2}, {20, 50}, {400, 700}, 0, 0, true},
    {"large blocks", {1, 2}, {140, 160}, {130, 140}, 130, 0, false}};

/* Each shape meets every pair of an element and a scale type in every dtype. */
static void results_are_the_reference(arena *memory) {
  rng r = {1};
  for (int round = 0; round < COUNT_OF(all_dtypes); round++) {
    for (int64_t shape = 0; shape < COUNT_OF(shapes); shape++) {
      for (int format = 0; format < 3 * 5; format++) {
        const quantize_call call =
            quantize_draw(memory, &r, &shapes[shape], all_dtypes[(round + shape + format) % 4],
                          (covey_element)(COVEY_E4M3 + format / 5), (covey_scale_type)(format % 5));
        quantize_check(&call);
      }
    }
  }
}

typedef quantize_call call;

static void expect_refusal(int line, const call *c, covey_status status, const char *const *words) {
  expect_message(line, quantize_launch(c), status, words);
  expect_nothing_written(line, c->memory);
}

static void bad_arguments_change_nothing(arena *memory) {
  static const quantize_shape shape = {"valid", {2, 2}, {4, 4}, {32, 32}, 1, 16, true};
  const call drawn =
      quantize_draw(memory, &(rng){1}, &shape, COVEY_F32, COVEY_E2M1, COVEY_SCALE_F32);
  const call *valid = &drawn;
  const covey_scales scales = drawn.problem.quantization.scales;
  arena_upload(memory);
  FAILS(covey_quantize(NULL, &drawn.problem, NULL), COVEY_INVALID_ARGUMENT, "context is null");
  FAILS(covey_quantize(memory->device->context, NULL, NULL), COVEY_INVALID_ARGUMENT, "problem");
  INVALID(c.problem.size -= 8, "size");
  INVALID(c.problem.dtype = COVEY_DTYPE_DEFAULT, "dtype is 0");
  INVALID(c.problem.fresh_outputs = 2, "fresh_outputs is 2");
  INVALID(c.problem.groups = -1, "groups is negative");
  INVALID(c.problem.cols = 31, "31 columns", "even");
  UNSUPPORTED(c.problem.rows = COVEY_MAX_QUANTIZED_SIDE + 1, "rows is");
  UNSUPPORTED(c.problem.groups = c.problem.rows = 1 << 20, "matrices", "limit");
  INVALID(c.problem.quantization.element = COVEY_NOT_QUANTIZED, "quantization.element");
  INVALID(c.problem.quantization.scales.block_cols = -1, "quantization.scales has blocks");
  INVALID(c.problem.quantization.scales.data = NULL, "scales.data is null");
  UNSUPPORTED(c.problem.quantization.global_scales = scales, "global_scales");
  INVALID(c.problem.x.data = NULL, "x", "null");
  INVALID(c.problem.x.data = (const char *)c.problem.x.data + 2, "x", "aligned");
  INVALID(c.problem.data.row_stride = 0, "data", "stride");
  INVALID(c.problem.quantization.scales.group_stride = 0, "scales", "stride");
  INVALID(c.problem.data.data = (void *)c.problem.x.data, "data", "overlaps", "x");
  INVALID(c.problem.quantization.scales.data = c.problem.data.data, "scales", "overlaps", "data");

  call empty = {memory, .problem = {sizeof empty.problem, COVEY_F16, .groups = 2, .cols = 8}};
  empty.problem.quantization.element = COVEY_INT4;
  REQUIRE_OK(quantize_launch(&empty));
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  results_are_the_reference(&memory);
  bad_arguments_change_nothing(&memory);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
