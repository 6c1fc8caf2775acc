/* The ragged product: check what the host can see, and hand over to the back end. */
#include "gemm/ragged.h"

#include <inttypes.h>
#include <stdio.h>

#include "core/error.h"
#include "core/error_flag.h"
#include "core/options.h"
#include "core/overlap/overlap.h"
#include "gemm/backend.h"
#include "gemm/check_quantized.h"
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
  const covey_operand_row *offsets = &covey_gemm_rows[COVEY_GEMM_OFFSETS];
  COVEY_TRY(covey_check_indices(&offsets->names, p->offsets, offsets->type_name, p->offset_type));
  if (p->cut == COVEY_CUT_NONE && p->offsets)
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "offsets is given but cut is COVEY_CUT_NONE");
  if (p->cut != COVEY_CUT_NONE)
    COVEY_TRY(covey_check_counted("offsets", p->offsets, "groups", p->groups));
  const int64_t sides[] = {0, p->whole.m, p->whole.n, p->whole.k};
  call->cut = p->cut;
  call->offsets = (covey_offsets){p->offsets, p->groups, sides[p->cut], p->offset_type};
  return COVEY_OK;
}

static covey_factors factors_of(const covey_ragged_problem *p, const covey_ragged_call *call) {
  covey_factors factors =
      covey_factors_of(&call->whole, call->a_quantization, call->b_quantization);
  factors.a.is_stack = factors.b.is_stack = p->groups > 1;
  factors.a.groups = factors.b.groups = p->groups;
  factors.a.bytes.expert_stride = p->group_strides.a;
  factors.b.bytes.expert_stride = p->group_strides.b;
  return factors;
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
  if (call->a_quantization || call->b_quantization) {
    const covey_factors factors = factors_of(p, call);
    COVEY_TRY(covey_check_factors(COVEY_NOT_IN_A_LIST, whole, call->options.dtypes, &factors));
  } else {
    COVEY_TRY(covey_check_product(COVEY_NOT_IN_A_LIST, whole, call->options.dtypes));
  }
  const double elements = (double)whole->m * (double)whole->n * (double)p->groups;
  if (!covey_cuts_output(p->cut) && elements > (double)COVEY_MAX_OUTPUT_ELEMENTS) {
    return COVEY_FAIL(COVEY_UNSUPPORTED,
                      "%" PRId64 " groups of %" PRId64 " by %" PRId64
                      " pass the limit of 2^38 output elements",
                      p->groups, whole->m, whole->n);
  }
  return COVEY_OK;
}

/* "group_strides.d", or "out's stride between groups". */
__attribute__((cold, noinline)) static covey_phrase stride_name(covey_language language,
                                                                int matrix) {
  static const char *const fields[COVEY_GEMM_MATRICES] = {"a", "b", "c", "bias", "d"};
  covey_phrase name;
  if (language == COVEY_LANGUAGE_C)
    snprintf(name.text, sizeof name.text, "group_strides.%s", fields[matrix]);
  else
    snprintf(name.text, sizeof name.text, "%s's stride between groups",
             covey_gemm_rows[matrix].names.python);
  return name;
}

/* A bias may move on with the groups even so. */
static inline bool is_cut(int matrix, covey_cut cut) {
  static const int sides[] = {[COVEY_CUT_NONE] = -1,
                              [COVEY_CUT_M] = COVEY_SIDE_M,
                              [COVEY_CUT_N] = COVEY_SIDE_N,
                              [COVEY_CUT_K] = COVEY_SIDE_K};
  const covey_operand_row *row = &covey_gemm_rows[matrix];
  return matrix != COVEY_GEMM_BIAS && (row->sides[0] == sides[cut] || row->sides[1] == sides[cut]);
}

static inline covey_status check_stride(const covey_ragged_problem *p, int matrix, int64_t stride) {
  if (is_cut(matrix, p->cut)) {
    if (stride == 0) return COVEY_OK;
    return COVEY_FAIL_IN(language, COVEY_INVALID_ARGUMENT,
                         "%s is %" PRId64 "; it must be 0, since that matrix is cut",
                         stride_name(language, matrix).text, stride);
  }
  if (p->groups < 2) return COVEY_OK;
  if (stride == 0 && covey_gemm_rows[matrix].writers) {
    return COVEY_FAIL_IN(language, COVEY_INVALID_ARGUMENT,
                         "%s is 0, so all %" PRId64 " groups would write to one output",
                         stride_name(language, matrix).text, p->groups);
  }
  if (covey_reach_fits(p->groups, stride)) return COVEY_OK;
  return COVEY_FAIL_IN(language, COVEY_INVALID_ARGUMENT,
                       "%s is %" PRId64 ", which over %" PRId64
                       " groups overflows the address space",
                       stride_name(language, matrix).text, stride, p->groups);
}

/* Makes the groups the first side of a matrix that moves on with them. */
static inline void stack_up(covey_array *matrix, int64_t groups, int64_t group_bytes) {
  if (group_bytes == 0) return;
  for (int side = matrix->rank++; side > 0; --side) {
    matrix->lengths[side] = matrix->lengths[side - 1];
    matrix->strides[side] = matrix->strides[side - 1];
  }
  matrix->lengths[0] = groups;
  matrix->strides[0] = group_bytes / covey_dtype_size(matrix->dtype);
}

/* Turns the strides between groups into bytes, and looks for overlaps. The offsets are not read, so
 * each matrix counts whole. Flattened, so that the table's rows become constants. */
__attribute__((flatten)) static covey_status read_groups(covey_ragged_problem *p,
                                                         covey_ragged_call *call) {
  covey_problem_view view = covey_view_of_product(&call->whole, call->options.dtypes);
  view.records[COVEY_RAGGED_RECORD] = p;
  view.sides[COVEY_SIDE_GROUPS] = p->groups;
  if (p->offsets) view.uses |= COVEY_IS_CUT;
  COVEY_UNROLLED for (int at = 0; at < COVEY_GEMM_MATRICES; ++at) {
    const covey_operand_row *row = &covey_gemm_rows[at];
    if (covey_role_of(row, &view) == COVEY_UNUSED) continue;
    const int64_t stride = *covey_group_stride_of(&p->group_strides, at);
    COVEY_TRY(check_stride(p, at, stride));
    const bool is_in_bytes = (at == COVEY_GEMM_A && call->a_quantization) ||
                             (at == COVEY_GEMM_B && call->b_quantization);
    if (p->groups > 1)
      *covey_group_stride_of(&call->strides, at) =
          is_in_bytes ? stride : stride * covey_dtype_size(covey_dtype_of(row, &view));
  }
  if (call->options.fresh_outputs) return COVEY_OK;

  covey_array all[COVEY_GEMM_OPERANDS + COVEY_SCALE_ARRAYS];
  covey_arrays_of(&covey_gemm_operands, COVEY_GEMM_OPERANDS, &view, all);
  for (int at = 0; at < COVEY_GEMM_MATRICES; ++at)
    stack_up(&all[at], p->groups, *covey_group_stride_of(&call->strides, at));
  covey_excuse_in_place(all);
  if (!call->b_quantization) return covey_check_overlaps_among(all, COVEY_GEMM_OPERANDS);
  const covey_factors factors = factors_of(p, call);
  covey_replace_factors(&factors, all, all + COVEY_GEMM_OPERANDS);
  return covey_check_overlaps_among(all, COVEY_GEMM_OPERANDS + COVEY_SCALE_ARRAYS);
}

static covey_status read_call(const covey_context *context, const covey_gemm_options *options,
                              const covey_ragged_problem *given, covey_ragged_call *call) {
  *call = (covey_ragged_call){0};
  covey_ragged_problem problem;
  covey_gemm_list list = {0};
  COVEY_TRY(covey_read_gemm_options(context, options, &list));
  call->options = list.call;
  if (covey_is_quantized(list.a_quantization)) call->a_quantization = list.a_quantization;
  if (covey_is_quantized(list.b_quantization)) call->b_quantization = list.b_quantization;
  COVEY_TRY(covey_read_sized(given, &problem, sizeof problem, FIRST_RAGGED_PROBLEM_SIZE, "problem",
                             "covey_ragged_problem"));
  COVEY_TRY(read_cut(&problem, call));
  COVEY_TRY(read_whole(&problem, call));
  if (!covey_has_output(&call->whole)) return COVEY_OK;
  call->accumulates = call->whole.beta == 1 && call->whole.c.data == call->whole.d.data;
  return read_groups(&problem, call);
}

covey_status covey_gemm_ragged(covey_context *context, const covey_gemm_options *options,
                               const covey_ragged_problem *problem, covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_ragged_call call;
  COVEY_TRY(read_call(context, options, problem, &call));
  return covey_has_output(&call.whole) ? context->backend->gemm->ragged(context, &call, stream)
                                       : COVEY_OK;
}

covey_status covey_inner_gemm_ragged(covey_context *context, const covey_gemm_options *options,
                                     const covey_ragged_problem *problem, char *scratch,
                                     covey_offsets_state offsets_are, covey_stream stream) {
  covey_ragged_call call;
  COVEY_TRY(read_call(context, options, problem, &call));
  call.is_inner = true;
  call.scratch = scratch;
  call.offsets_are = offsets_are;
  return covey_has_output(&call.whole) ? context->backend->gemm->ragged(context, &call, stream)
                                       : COVEY_OK;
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
                                       int32_t *k_parts) {
  covey_ragged_call call;
  COVEY_TRY(read_call(context, options, problem, &call));
  if (!kernel || !k_parts)
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "%s is null", kernel ? "k_parts" : "kernel");
  *k_parts = 1;
  *kernel = covey_has_output(&call.whole)
                ? context->backend->gemm->explain_ragged(context, &call, k_parts)
                : COVEY_NO_KERNEL;
  return COVEY_OK;
}
