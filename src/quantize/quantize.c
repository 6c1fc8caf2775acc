/* covey_quantize: its checks, and its passes in turn. */
#include "core/error_flag.h"
#include "core/options.h"
#include "core/overlap/overlap.h"
#include "core/quantization.h"
#include "quantize/backend.h"
#include "quantize/choose.h"

enum { FIRST_PROBLEM_SIZE = 264, SCRATCH_STEP = 128 };

static covey_status check_sizes(const covey_quantize_problem *p) {
  const int64_t index = COVEY_NOT_IN_A_LIST;
  COVEY_TRY(covey_check_size(index, "groups", p->groups, COVEY_MAX_QUANTIZED_SIDE));
  COVEY_TRY(covey_check_size(index, "rows", p->rows, COVEY_MAX_QUANTIZED_SIDE));
  COVEY_TRY(covey_check_size(index, "cols", p->cols, COVEY_MAX_QUANTIZED_SIDE));
  COVEY_TRY(covey_check_size(index, "rows * cols", p->rows * p->cols, COVEY_MAX_OUTPUT_ELEMENTS));
  if (p->groups == 0 || p->rows * p->cols <= COVEY_MAX_OUTPUT_ELEMENTS / p->groups) return COVEY_OK;
  return COVEY_FAIL(COVEY_UNSUPPORTED,
                    "x has %" PRId64 " matrices of %" PRId64 " elements; the limit is 2^38 in all",
                    p->groups, p->rows * p->cols);
}

static bool is_empty(const covey_quantize_problem *p) { return !p->groups || !p->rows || !p->cols; }

static covey_status check_recipe(const covey_quantize_problem *p) {
  const covey_quantization *q = &p->quantization;
  const covey_scales *global = &q->global_scales;
  if (q->element == COVEY_NOT_QUANTIZED)
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "quantization.element is COVEY_NOT_QUANTIZED");
  if (is_empty(p)) return COVEY_OK;
  if (!q->scales.data)
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "quantization.scales.data is null");
  if (!global->data || (q->scales.type == COVEY_SCALE_E4M3 && global->type == COVEY_SCALE_F32 &&
                        global->block_rows == 0 && global->block_cols == 0))
    return COVEY_OK;
  return COVEY_FAIL(COVEY_UNSUPPORTED, "quantization.global_scales must be null, or one f32 for "
                                       "each whole matrix beside scales of COVEY_SCALE_E4M3");
}

static covey_status check_arrays(const covey_quantize_problem *p) {
  static const covey_names x_names = {"x", "x", NULL};
  static const covey_quantized_names names = {"quantization",
                                              {{"data", "data", NULL},
                                               {"array of scales", "scales", NULL},
                                               {"array of global scales", "global_scale", NULL}}};
  const covey_quantized_operand result = {
      .names = &names,
      .quantization = &p->quantization,
      .bytes = {p->data.data, p->data.expert_stride, p->data.row_stride, p->data.col_stride},
      .groups = p->groups,
      .rows = p->rows,
      .cols = p->cols,
      .is_stack = true};
  /* No product is made, so the rule for a product's dtype must not apply. */
  COVEY_TRY(covey_check_quantized(COVEY_NOT_IN_A_LIST, &result, COVEY_F16));
  COVEY_TRY(check_recipe(p));
  covey_array arrays[1 + COVEY_QUANTIZED_ARRAYS] = {
      {.names = &x_names,
       .data = p->x.data,
       .dtype = p->dtype,
       .rank = 3,
       .lengths = {p->groups, p->rows, p->cols, 1},
       .strides = {p->x.expert_stride, p->x.row_stride, p->x.col_stride},
       .role = COVEY_READ}};
  covey_describe_quantized(&result, arrays + 1);
  const int count = COVEY_QUANTIZED_ARRAYS + (p->quantization.global_scales.data != NULL);
  if (is_empty(p)) return COVEY_OK;
  for (int at = 0; at < count; ++at) {
    if (at > 0) arrays[at].role = COVEY_WRITTEN;
    COVEY_TRY(covey_check_array(COVEY_NOT_IN_A_LIST, arrays[at]));
  }
  return p->fresh_outputs ? COVEY_OK : covey_check_overlaps_among(arrays, count);
}

static covey_status read_problem(const covey_quantize_problem *given, covey_quantize_problem *p) {
  COVEY_TRY(covey_read_sized(given, p, sizeof *p, FIRST_PROBLEM_SIZE, "problem",
                             "covey_quantize_problem"));
  if (!covey_dtype_is_known(p->dtype))
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "dtype is %d, which is no dtype", (int)p->dtype);
  if ((unsigned)p->fresh_outputs > 1) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "fresh_outputs is %d; it must be 0 or 1",
                      (int)p->fresh_outputs);
  }
  COVEY_TRY(check_sizes(p));
  return check_arrays(p);
}

static covey_status run_passes(covey_context *context, covey_quantize_work *work,
                               covey_stream stream) {
  for (int pass = COVEY_SURVEY_BLOCKS; pass <= COVEY_WRITE_ELEMENTS; ++pass) {
    covey_choose_quantize_pass(work, (covey_quantize_pass)pass);
    if (work->jobs) COVEY_TRY(context->backend->quantize->run_pass(context, work, stream));
  }
  return COVEY_OK;
}

covey_status covey_quantize(covey_context *context, const covey_quantize_problem *problem,
                            covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  if (!context) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "context is null");
  covey_quantize_problem p;
  COVEY_TRY(read_problem(problem, &p));
  if (is_empty(&p)) return COVEY_OK;
  const covey_backend_functions *backend = context->backend;
  covey_quantize_work work = covey_choose_quantize(&p, backend->quantize->has_tiles);
  const int64_t of_blocks = p.groups * work.blocks * work.block_parts;
  const int64_t bytes = (of_blocks + p.groups * work.matrix_parts) * (int64_t)sizeof(double);
  if (bytes == 0) return run_passes(context, &work, stream);

  char *scratch = NULL;
  COVEY_TRY(backend->allocate(context, (size_t)covey_ceil_div(bytes, SCRATCH_STEP) * SCRATCH_STEP,
                              stream, &scratch));
  work.of_blocks = (double *)scratch;
  work.of_matrices = work.of_blocks + of_blocks;
  return backend->release(context, scratch, stream, run_passes(context, &work, stream));
}
