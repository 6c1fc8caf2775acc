/* The ragged product: check what the host can see, and hand over to the back end. */
#include "gemm/ragged.h"

#include <inttypes.h>

#include "core/error.h"
#include "core/error_flag.h"
#include "core/options.h"
#include "core/overlap/overlap.h"
#include "gemm/backend.h"
#include "gemm/check.h"
#include "gemm/fault.h"
#include "gemm/options.h"

enum { FIRST_RAGGED_PROBLEM_SIZE = 264 };

static covey_status read_cut(const covey_ragged_problem *p, covey_ragged_call *call) {
  if ((unsigned)p->cut > COVEY_CUT_K) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "cut is %d; it must be COVEY_CUT_NONE, _M, _N or _K",
                      (int)p->cut);
  }
  if (p->groups < 0)
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "groups is negative: %" PRId64, p->groups);
  if (p->groups > COVEY_MAX_EXTENT)
    return COVEY_FAIL(COVEY_UNSUPPORTED, "groups is %" PRId64 "; the limit is 2^35", p->groups);
  COVEY_TRY(covey_check_indices("offsets", p->offsets, "offset_type", p->offset_type));
  if (p->cut == COVEY_CUT_NONE && p->offsets)
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "offsets is given but cut is COVEY_CUT_NONE");
  if (p->cut != COVEY_CUT_NONE)
    COVEY_TRY(covey_check_counted("offsets", p->offsets, "groups", p->groups));
  const int64_t sides[] = {0, p->whole.m, p->whole.n, p->whole.k};
  call->cut = p->cut;
  call->offsets = (covey_offsets){p->offsets, p->groups, sides[p->cut], p->offset_type};
  return COVEY_OK;
}

/* With no groups, only a cut D is left to write, and only C to read. */
static covey_status read_whole(const covey_ragged_problem *p, covey_ragged_call *call) {
  covey_gemm_problem *whole = &call->whole;
  *whole = p->whole;
  if (p->groups == 0 && !covey_size_fault(whole)) {
    if (!covey_cuts_output(p->cut)) whole->m = 0;
    whole->k = 0;
    whole->bias.data = NULL;
  }
  covey_gemm_call list = call->options;
  list.problems = whole;
  COVEY_TRY(covey_check_problem(&list, 0));
  const double elements = (double)whole->m * (double)whole->n * (double)p->groups;
  if (!covey_cuts_output(p->cut) && elements > (double)COVEY_MAX_OUTPUT_ELEMENTS) {
    return COVEY_FAIL(COVEY_UNSUPPORTED,
                      "%" PRId64 " groups of %" PRId64 " by %" PRId64
                      " pass the limit of 2^38 output elements",
                      p->groups, whole->m, whole->n);
  }
  return COVEY_OK;
}

static covey_status read_stride(const char *name, int64_t stride, bool is_cut, int64_t groups,
                                covey_dtype dtype, int64_t *bytes) {
  if (is_cut && stride != 0) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "group_strides.%s is %" PRId64 "; it must be 0, since that matrix is cut",
                      name, stride);
  }
  if (groups < 2) return COVEY_OK;
  if (!covey_reach_fits(groups, stride)) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "group_strides.%s is %" PRId64 ", which over %" PRId64
                      " groups overflows the address space",
                      name, stride, groups);
  }
  *bytes = stride * covey_dtype_size(dtype);
  return COVEY_OK;
}

static covey_status read_strides(const covey_ragged_problem *p, covey_ragged_call *call) {
  const covey_group_strides given = p->group_strides;
  const covey_dtypes dtypes = call->options.dtypes;
  const bool m = p->cut == COVEY_CUT_M, n = p->cut == COVEY_CUT_N, k = p->cut == COVEY_CUT_K;
  covey_group_strides *bytes = &call->strides;
  if (covey_has_product(&call->whole)) {
    COVEY_TRY(read_stride("a", given.a, m || k, p->groups, dtypes.in, &bytes->a));
    COVEY_TRY(read_stride("b", given.b, n || k, p->groups, dtypes.in, &bytes->b));
  }
  if (call->whole.beta != 0)
    COVEY_TRY(read_stride("c", given.c, m || n, p->groups, dtypes.out, &bytes->c));
  if (call->whole.bias.data)
    COVEY_TRY(read_stride("bias", given.bias, false, p->groups, dtypes.bias, &bytes->bias));
  if (!covey_cuts_output(p->cut) && p->groups > 1 && given.d == 0) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "group_strides.d is 0, so all %" PRId64 " groups would write to one output",
                      p->groups);
  }
  return read_stride("d", given.d, m || n, p->groups, dtypes.out, &bytes->d);
}

/* Makes the groups the first side of a matrix that moves on with them. */
static void stack_up(covey_array *matrix, int64_t groups, int64_t group_bytes) {
  if (group_bytes == 0) return;
  for (int side = matrix->sides++; side > 0; --side) {
    matrix->lengths[side] = matrix->lengths[side - 1];
    matrix->strides[side] = matrix->strides[side - 1];
  }
  matrix->lengths[0] = groups;
  matrix->strides[0] = group_bytes / covey_dtype_size(matrix->dtype);
}

/* The offsets are not read, so each matrix counts whole. */
static covey_status check_overlaps(const covey_ragged_call *call) {
  const covey_offsets offsets = call->offsets;
  const covey_group_strides s = call->strides;
  const int64_t group_bytes[COVEY_MATRICES] = {s.a, s.b, s.c, s.bias, s.d};
  covey_array all[COVEY_MATRICES + 1];
  covey_matrices_of(&call->whole, call->options.dtypes, all);
  for (int at = 0; at < COVEY_MATRICES; ++at) stack_up(&all[at], offsets.count, group_bytes[at]);
  covey_excuse_in_place(all);
  all[COVEY_MATRICES] = covey_index_array("offsets", offsets.ends ? COVEY_READ : COVEY_UNUSED,
                                          offsets.ends, offsets.type, offsets.count);
  return covey_check_overlaps_among(all, COVEY_MATRICES + 1);
}

static covey_status read_call(const covey_context *context, const covey_gemm_options *options,
                              const covey_ragged_problem *given, covey_ragged_call *call) {
  *call = (covey_ragged_call){0};
  covey_ragged_problem problem;
  COVEY_TRY(covey_read_gemm_options(context, options, &call->options));
  COVEY_TRY(covey_read_sized(given, &problem, sizeof problem, FIRST_RAGGED_PROBLEM_SIZE, "problem",
                             "covey_ragged_problem"));
  COVEY_TRY(read_cut(&problem, call));
  COVEY_TRY(read_whole(&problem, call));
  if (!covey_has_output(&call->whole)) return COVEY_OK;
  COVEY_TRY(read_strides(&problem, call));
  call->accumulates = call->whole.beta == 1 && call->whole.c.data == call->whole.d.data;
  return call->options.fresh_outputs ? COVEY_OK : check_overlaps(call);
}

static covey_status run(covey_context *context, const covey_gemm_options *options,
                        const covey_ragged_problem *problem, bool is_inner, char *scratch,
                        covey_stream stream) {
  covey_ragged_call call;
  COVEY_TRY(read_call(context, options, problem, &call));
  if (!covey_has_output(&call.whole)) return COVEY_OK;
  call.is_inner = is_inner;
  call.scratch = scratch;
  return context->backend->gemm->ragged(context, &call, stream);
}

covey_status covey_gemm_ragged(covey_context *context, const covey_gemm_options *options,
                               const covey_ragged_problem *problem, covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  return run(context, options, problem, false, NULL, stream);
}

covey_status covey_inner_gemm_ragged(covey_context *context, const covey_gemm_options *options,
                                     const covey_ragged_problem *problem, char *scratch,
                                     covey_stream stream) {
  return run(context, options, problem, true, scratch, stream);
}

covey_status covey_measure_gemm_ragged(const covey_context *context,
                                       const covey_gemm_options *options,
                                       const covey_ragged_problem *problem, size_t *most_bytes) {
  covey_ragged_call call;
  COVEY_TRY(read_call(context, options, problem, &call));
  const size_t bytes =
      covey_has_output(&call.whole) ? context->backend->gemm->ragged_scratch(context, &call) : 0;
  if (bytes > *most_bytes) *most_bytes = bytes;
  return COVEY_OK;
}

covey_status covey_gemm_ragged_explain(const covey_context *context,
                                       const covey_gemm_options *options,
                                       const covey_ragged_problem *problem, const char **kernel,
                                       int32_t *split_k) {
  covey_ragged_call call;
  COVEY_TRY(read_call(context, options, problem, &call));
  if (!kernel || !split_k)
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "%s is null", kernel ? "split_k" : "kernel");
  *split_k = 1;
  *kernel = covey_has_output(&call.whole)
                ? context->backend->gemm->explain_ragged(context, &call, split_k)
                : COVEY_NO_KERNEL;
  return COVEY_OK;
}
