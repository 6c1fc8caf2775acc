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

/* A rank is seldom as long as a cache line, so its rows are padded only for TMA. */
static covey_output take_thin_matrix(uintptr_t *next, int64_t col_bytes, int64_t cols) {
  const int64_t pitch = covey_ceil_div(cols, 8) * 8;
  return (covey_output){take(next, 2 * padded(col_bytes * pitch / 2)), pitch, 1};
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
  moe->shrunk = take_thin_matrix(&next, col_bytes, cols.shrunk);
  moe->d_shrunk = take_thin_matrix(&next, col_bytes, cols.d_shrunk);
  return next - start;
}

bool covey_try_gathering(covey_moe *moe, covey_scratch_cols cols, covey_moe_work *work) {
  bool can_gather = moe->context->backend->moe->can_gather != NULL;
  if (!can_gather) return false;
  size_t unused = 0;
  lay_out(moe, cols, REHEARSAL_ADDRESS);
  moe->gathers = true, moe->can_gather = &can_gather, moe->product_bytes = &unused;
  work(moe);
  moe->gathers = can_gather, moe->can_gather = NULL, moe->product_bytes = NULL;
  return can_gather;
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

covey_status covey_gather(const covey_moe *moe, covey_input tokens, int64_t cols) {
  if (moe->gathers) return COVEY_OK;
  return covey_take_step(moe, covey_step_of(moe, COVEY_GATHER, tokens, moe->tokens, cols));
}

covey_status covey_run_gathering(const covey_moe *moe, covey_gathering product) {
  const covey_moe_backend *backend = moe->context->backend->moe;
  if (moe->can_gather && *moe->can_gather)
    *moe->can_gather = backend->can_gather(moe->context, &product);
  return moe->product_bytes ? COVEY_OK
                            : backend->run_gathering(moe->context, &product, moe->stream);
}

static covey_status multiply(const covey_moe *moe, covey_cut cut, covey_gemm_problem whole,
                             covey_group_strides strides, covey_dtype out_dtype,
                             const covey_quantization *a_quantization,
                             const covey_quantization *b_quantization,
                             covey_offsets_state offsets_are) {
  if (moe->can_gather) return COVEY_OK;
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

static covey_status project_tokens(const covey_moe *moe, covey_projection p) {
  const bool is_plain = !p.weights.quantization && !p.accumulates &&
                        (!p.to_dtype || p.to_dtype == moe->call.options.dtype);
  if (!is_plain && moe->can_gather) *moe->can_gather = false;
  covey_step no_step = covey_step_of(moe, COVEY_ACTIVATE, (covey_input){0}, (covey_output){0}, p.n);
  no_step.gate = (covey_gate){COVEY_IDENTITY, COVEY_GATE_NONE, {COVEY_CLAMP_NONE, 0}};
  return covey_run_gathering(
      moe, (covey_gathering){.kind = COVEY_GATHERING_FORWARD,
                             .step = no_step,
                             .tokens = p.from.matrix,
                             .n = p.n,
                             .hidden_size = p.k,
                             .stack = p.is_backward ? covey_transposed_stack(p.weights.stack)
                                                    : p.weights.stack,
                             .bias = p.bias,
                             .projected = p.to});
}

covey_status covey_project(const covey_moe *moe, covey_projection p) {
  if (p.from.are_tokens) return project_tokens(moe, p);
  covey_input from = p.from.matrix;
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
    const covey_output scratch = {(void *)from.data, from.row_stride, 1};
    from = covey_rows_as_input(scratch);
    of_rows = covey_rows_quantization(scratch, p.k);
  }
  const covey_gemm_problem whole = {.m = covey_choice_count(&moe->route.choices),
                                    .n = p.n,
                                    .k = p.k,
                                    .a = from,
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

static covey_status sum_over_tokens(const covey_moe *moe, covey_input rows, covey_input tokens,
                                    covey_stack_output d_stack, int64_t n, int64_t hidden_size) {
  return covey_run_gathering(
      moe, (covey_gathering){.kind = COVEY_GATHERING_GRADIENT,
                             .step = covey_step_of(moe, COVEY_SUM_ROWS, rows, (covey_output){0}, n),
                             .tokens = tokens,
                             .n = n,
                             .hidden_size = hidden_size,
                             .d_stack = d_stack});
}

covey_status covey_weight_gradient(const covey_moe *moe, covey_rows d_to, covey_rows from,
                                   covey_stack_output d_weights, int64_t n, int64_t k) {
  const covey_stack_output transposed = {d_weights.data, d_weights.expert_stride,
                                         d_weights.col_stride, d_weights.row_stride};
  if (from.are_tokens) return sum_over_tokens(moe, d_to.matrix, from.matrix, d_weights, n, k);
  if (d_to.are_tokens) return sum_over_tokens(moe, from.matrix, d_to.matrix, transposed, k, n);
  const covey_gemm_problem whole = {
      .m = n,
      .n = k,
      .k = covey_choice_count(&moe->route.choices),
      .a = {d_to.matrix.data, d_to.matrix.col_stride, d_to.matrix.row_stride},
      .b = from.matrix,
      .d = {d_weights.data, d_weights.row_stride, d_weights.col_stride},
      .alpha = 1};
  return multiply(moe, COVEY_CUT_K, whole, (covey_group_strides){.d = d_weights.expert_stride},
                  COVEY_DTYPE_DEFAULT, NULL, NULL, COVEY_OFFSETS_UNCHECKED);
}
