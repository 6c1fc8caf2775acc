#include "moe/moe.h"

#include "core/quantization.h"
#include "gemm/backend.h"
#include "gemm/ragged.h"
#include "moe/quantized_row.h"

/* Scratch rows start on whole cache lines, and suit TMA. */
static int64_t padded(int64_t length) { return covey_ceil_div(length, 64) * 64; }

/* It is never followed, and is aligned as scratch is. */
enum { REHEARSAL_ADDRESS = 4096 };

static void *take(uintptr_t *next, int64_t bytes) {
  void *taken = (void *)*next; /* NOLINT(performance-no-int-to-ptr): a rehearsal has no memory */
  *next += (uintptr_t)bytes;
  return taken;
}

static covey_output take_matrix(uintptr_t *next, int64_t col_bytes, int64_t cols) {
  return (covey_output){take(next, col_bytes * padded(cols)), padded(cols), 1};
}

/* Returns the bytes that the layer takes from `start` on. They are never 0, so that an allocator
 * has no reason to return null. */
static size_t lay_out(covey_moe *moe, covey_scratch_cols cols, uintptr_t start) {
  const covey_choices *choices = &moe->call.problem.choices;
  const int64_t rows = covey_choice_count(choices);
  const int64_t col_bytes = rows * covey_dtype_size(moe->call.options.dtype);
  uintptr_t next = start;
  int32_t *order = take(&next, padded(rows) * (int64_t)sizeof(int32_t));
  int32_t *row_of_choice = take(&next, padded(rows) * (int64_t)sizeof(int32_t));
  int32_t *offsets = take(&next, padded(choices->experts + 1) * (int64_t)sizeof(int32_t));
  moe->route = (covey_route_problem){sizeof moe->route, *choices, offsets, order, row_of_choice};
  moe->tokens = take_matrix(&next, col_bytes, cols.tokens);
  moe->projected = take_matrix(&next, col_bytes, cols.projected);
  moe->activated = take_matrix(&next, col_bytes, cols.activated);
  moe->shrunk = take_matrix(&next, col_bytes, cols.shrunk);
  moe->d_shrunk = take_matrix(&next, col_bytes, cols.d_shrunk);
  return next - start;
}

covey_status covey_with_scratch(covey_moe *moe, covey_scratch_cols cols, covey_moe_work *work) {
  const covey_backend_functions *backend = moe->context->backend;
  const size_t own_bytes = lay_out(moe, cols, REHEARSAL_ADDRESS);
  size_t product_bytes = 0;
  if (moe->is_rehearsed && backend->gemm->ragged_scratch) {
    moe->product_bytes = &product_bytes;
    const covey_status status = work(moe);
    moe->product_bytes = NULL;
    COVEY_TRY(status);
  }
  char *scratch = NULL;
  COVEY_TRY(backend->allocate(moe->context, own_bytes + product_bytes, moe->stream, &scratch));
  lay_out(moe, cols, (uintptr_t)scratch);
  if (product_bytes) moe->product_scratch = scratch + own_bytes;
  return backend->release(moe->context, scratch, moe->stream, work(moe));
}

covey_status covey_route_moe(const covey_moe *moe, covey_route_use use) {
  if (moe->product_bytes) return COVEY_OK;
  return moe->context->backend->moe->route(moe->context, &moe->route, use, moe->stream);
}

covey_step covey_step_of(const covey_moe *moe, covey_step_kind kind, covey_input from,
                         covey_output to, int64_t cols) {
  const covey_experts_options *options = &moe->call.options;
  return (covey_step){.kind = kind,
                      .dtype = options->dtype,
                      .weights_dtype = options->weights_dtype,
                      .gate = covey_gate_of(moe),
                      .route = moe->route,
                      .cols = cols,
                      .from = from,
                      .to = to};
}

covey_status covey_take_step(const covey_moe *moe, covey_step step) {
  if (moe->product_bytes) return COVEY_OK;
  return moe->context->backend->moe->step(moe->context, &step, moe->stream);
}

static covey_status multiply(const covey_moe *moe, covey_cut cut, covey_gemm_problem whole,
                             covey_group_strides strides, covey_dtype out_dtype,
                             const covey_quantization *a_quantization,
                             const covey_quantization *b_quantization,
                             covey_offsets_state offsets_are) {
  const covey_gemm_options options = {.size = sizeof options,
                                      .dtype = moe->call.options.dtype,
                                      .out_dtype = out_dtype,
                                      .allow_tf32 = (int32_t)moe->call.options.allow_tf32,
                                      .b_quantization = b_quantization,
                                      .a_quantization = a_quantization,
                                      .fresh_outputs = 1 /* The layer's own check covers them. */};
  const covey_ragged_problem problem = {.size = sizeof problem,
                                        .whole = whole,
                                        .group_strides = strides,
                                        .groups = moe->route.choices.experts,
                                        .offsets = moe->route.offsets,
                                        .cut = cut};
  if (moe->product_bytes)
    return covey_measure_gemm_ragged(moe->context, &options, &problem, moe->product_bytes);
  return covey_inner_gemm_ragged(moe->context, &options, &problem, moe->product_scratch,
                                 offsets_are, moe->stream);
}

covey_status covey_project(const covey_moe *moe, covey_projection p) {
  const covey_stack_input w = p.weights.stack;
  covey_input b = {w.data, w.row_stride, w.col_stride};
  covey_quantization stored = {.element = COVEY_NOT_QUANTIZED};
  if (p.weights.quantization) stored = *p.weights.quantization;
  if (!p.is_backward) {
    b = (covey_input){w.data, w.col_stride, w.row_stride};
    stored = covey_transposed_quantization(&stored);
  }
  covey_quantization of_rows = {.element = COVEY_NOT_QUANTIZED};
  if (moe->call.options.quantize_activations && p.weights.quantization) {
    const covey_output scratch = {(void *)p.from.data, p.from.row_stride, 1};
    p.from = covey_rows_as_input(scratch);
    of_rows = covey_rows_quantization(scratch, p.k);
  }
  const covey_gemm_problem whole = {.m = covey_choice_count(&moe->route.choices),
                                    .n = p.n,
                                    .k = p.k,
                                    .a = p.from,
                                    .b = b,
                                    .c = p.accumulates ? covey_input_of(p.to) : (covey_input){0},
                                    .bias = {p.bias.data, 0, p.bias.col_stride},
                                    .d = p.to,
                                    .alpha = 1,
                                    .beta = p.accumulates};
  return multiply(moe, COVEY_CUT_M, whole,
                  (covey_group_strides){.b = w.expert_stride, .bias = p.bias.row_stride},
                  p.to_dtype, &of_rows, &stored, p.offsets_are);
}

covey_status covey_weight_gradient(const covey_moe *moe, covey_input d_to, covey_input from,
                                   covey_stack_output d_weights, int64_t n, int64_t k) {
  const covey_gemm_problem whole = {
      .m = n,
      .n = k,
      .k = covey_choice_count(&moe->route.choices),
      .a = {d_to.data, d_to.col_stride, d_to.row_stride},
      .b = from,
      .d = {d_weights.data, d_weights.row_stride, d_weights.col_stride},
      .alpha = 1};
  return multiply(moe, COVEY_CUT_K, whole, (covey_group_strides){.d = d_weights.expert_stride},
                  COVEY_DTYPE_DEFAULT, NULL, NULL, COVEY_OFFSETS_UNCHECKED);
}
