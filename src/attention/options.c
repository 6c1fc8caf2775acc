/* Checks attention's options, and resolves them into a covey_scores. */
#include <float.h>
#include <inttypes.h>

#include "attention/check.h"
#include "core/error.h"
#include "core/options.h"

enum { FIRST_ATTENTION_OPTIONS_SIZE = 72 };

static covey_status read_window(const char *field, int64_t window, int32_t *beyond_place) {
  if (window < 0) {
    return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT,
                             "%s is negative: %" PRId64 "; 0 means no window", field, window);
  }
  *beyond_place = window == 0 ? COVEY_ALL_KEYS : (int32_t)covey_min(window - 1, COVEY_ALL_KEYS);
  return COVEY_OK;
}

static covey_status read_mask(const covey_attention_options *options, covey_mask *mask) {
  COVEY_TRY(covey_check_flag("causal", options->causal));
  if (options->anchor != COVEY_BOTTOM_RIGHT && options->anchor != COVEY_TOP_LEFT) {
    return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT,
                             "anchor is %d; it must be COVEY_BOTTOM_RIGHT or COVEY_TOP_LEFT",
                             (int)options->anchor);
  }
  mask->top_left = options->anchor == COVEY_TOP_LEFT;
  COVEY_TRY(read_window("window_left", options->window_left, &mask->left));
  COVEY_TRY(read_window("window_right", options->window_right, &mask->right));
  if (options->causal) mask->right = 0;
  return COVEY_OK;
}

/* Each comparison is written so that NaN fails it. */
static covey_status check_factors(const covey_attention_options *options) {
  const covey_dtype accumulator = covey_accumulator_dtype(options->dtype);
  const bool is_f64 = accumulator == COVEY_F64;
  const char *held_in = covey_dtype_name(accumulator);
  const double smallest = is_f64 ? DBL_TRUE_MIN : FLT_TRUE_MIN,
               largest = is_f64 ? DBL_MAX : FLT_MAX;
  const double scale = options->scale, softcap = options->softcap;
  COVEY_TRY(covey_check_flag("has_scale", options->has_scale));
  if (!options->has_scale && scale != 0) {
    return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT, "scale is %g but options.has_scale is 0",
                             scale);
  }
  if (!(fabs(scale) <= largest)) {
    return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT,
                             "scale is %g; it must be a finite number that %s holds", scale,
                             held_in);
  }
  if (softcap == 0) return COVEY_OK;
  if (!(softcap >= smallest && softcap <= largest)) {
    return COVEY_FAIL_OPTION(
        COVEY_INVALID_ARGUMENT,
        "softcap is %g; it must be 0, or a positive finite number that %s holds", softcap, held_in);
  }
  const double greatest_scale = options->has_scale ? fabs(scale) : 1;
  if (greatest_scale / softcap <= largest) return COVEY_OK;
  return COVEY_FAIL_OPTION(
      COVEY_INVALID_ARGUMENT,
      "softcap is %g; with a scale of up to %g, %s cannot hold scale / softcap", softcap,
      greatest_scale, held_in);
}

static covey_status read_dtype(const char *field, covey_dtype given, covey_dtype by_default,
                               covey_dtype *dtype) {
  *dtype = given == COVEY_DTYPE_DEFAULT ? by_default : given;
  return covey_check_dtype(field, *dtype);
}

static covey_status read_dtypes(const covey_attention_options *options, covey_scores *scores) {
  COVEY_TRY(read_dtype("sinks_dtype", options->sinks_dtype, options->dtype, &scores->sinks_dtype));
  COVEY_TRY(
      read_dtype("slopes_dtype", options->slopes_dtype, options->dtype, &scores->slopes_dtype));
  COVEY_TRY(covey_check_flag("bias_is_mask", options->bias_is_mask));
  if (!options->bias_is_mask)
    return read_dtype("bias_dtype", options->bias_dtype, options->dtype, &scores->bias_dtype);
  if (options->bias_dtype == COVEY_DTYPE_DEFAULT) return COVEY_OK;
  return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT, "bias_dtype is %d but options.bias_is_mask is 1",
                           (int)options->bias_dtype);
}

static covey_status read_dropout(const covey_attention_options *options, covey_dropout *dropout) {
  static const covey_names addend = {"options.seed_addend", "seed", NULL};
  const double chance = options->dropout;
  if (!(chance >= 0 && chance < 1)) {
    return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT,
                             "dropout is %g; it must be at least 0 and below 1", chance);
  }
  *dropout = (covey_dropout){options->seed, options->seed_addend, 1 / (1 - chance),
                             (uint32_t)(chance * 0x1p32)};
  return covey_check_aligned(&addend, options->seed_addend, sizeof *options->seed_addend);
}

covey_status covey_read_attention_options(const covey_context *context,
                                          const covey_attention_options *given,
                                          covey_attention_call *call) {
  if (!context) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "context is null");
  covey_attention_options options;
  COVEY_TRY(covey_read_sized(given, &options, sizeof options, FIRST_ATTENTION_OPTIONS_SIZE,
                             "options", "covey_attention_options"));
  COVEY_TRY(covey_check_dtype("dtype", options.dtype));
  COVEY_TRY(check_factors(&options));
  COVEY_TRY(covey_check_flag("deterministic", options.deterministic));
  COVEY_TRY(covey_check_flag("fresh_outputs", options.fresh_outputs));
  *call = (covey_attention_call){.dtype = options.dtype,
                                 .deterministic = options.deterministic,
                                 .fresh_outputs = options.fresh_outputs,
                                 .scores = {.has_scale = options.has_scale,
                                            .scale = options.scale,
                                            .softcap = options.softcap}};
  COVEY_TRY(read_mask(&options, &call->scores.mask));
  COVEY_TRY(read_dtypes(&options, &call->scores));
  COVEY_TRY(read_dropout(&options, &call->scores.dropout));
  return covey_find_kernel(context, covey_attention_kernel_name, call->dtype, options.kernel,
                           &call->kernel);
}
