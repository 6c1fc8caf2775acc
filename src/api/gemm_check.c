/* Checks a host list's problems, and puts their faults into words. */
#include "api/gemm_check.h"

#include "api/array.h"
#include "base/error.h"
#include "base/fault.h"

#define SIZES "m = %" PRId64 ", n = %" PRId64 ", k = %" PRId64

const char *covey_faulty_matrix(int fault) {
  static const char *const names[] = {"", "A", "B", "C", "bias", "D"};
  return names[(fault & COVEY_FAULT_MATRIX) / COVEY_IN_A];
}

static covey_status refuse_matrix(int64_t index, int fault, covey_input matrix, int64_t rows,
                                  int64_t cols, covey_dtype dtype) {
  const covey_array array = {.name = covey_faulty_matrix(fault),
                             .data = matrix.data,
                             .dtype = dtype,
                             .sides = 2,
                             .lengths = {rows, cols},
                             .strides = {matrix.row_stride, matrix.col_stride}};
  return covey_refuse_array(index, fault & COVEY_FAULT_KIND, &array);
}

static covey_status refuse(const covey_gemm_call *call, int64_t index, int fault) {
  const covey_gemm_problem *p = &call->problems[index];
  const covey_dtypes dtypes = call->dtypes;
  const covey_input d = covey_input_of(p->d);
  switch (fault & COVEY_FAULT_MATRIX) {
  case COVEY_IN_A: return refuse_matrix(index, fault, p->a, p->m, p->k, dtypes.in);
  case COVEY_IN_B: return refuse_matrix(index, fault, p->b, p->k, p->n, dtypes.in);
  case COVEY_IN_C: return refuse_matrix(index, fault, p->c, p->m, p->n, dtypes.out);
  case COVEY_IN_BIAS: return refuse_matrix(index, fault, p->bias, p->m, p->n, dtypes.bias);
  case COVEY_IN_D: return refuse_matrix(index, fault, d, p->m, p->n, dtypes.out);
  default: break;
  }
  if (fault == COVEY_FAULT_NEGATIVE_SIZE) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, COVEY_PROBLEM "a size is negative: " SIZES, index,
                      p->m, p->n, p->k);
  }
  if (fault == COVEY_FAULT_TOO_LARGE) {
    return COVEY_FAIL(COVEY_UNSUPPORTED,
                      COVEY_PROBLEM SIZES " passes the limit of 2^35 for a size or 2^38 for m * n",
                      index, p->m, p->n, p->k);
  }
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT, COVEY_PROBLEM "reserved must be zero", index);
}

/* Lists are often cut from blocks, outputs in order from one and inputs from others. Seeing that in
 * passing spares two more passes over a long list. */
typedef struct address_ranges {
  uintptr_t first_output, last_output, lowest_input, highest_input;
  bool outputs_rise;
} address_ranges;

static inline void add_input(address_ranges *ranges, const void *input) {
  const uintptr_t address = (uintptr_t)input;
  ranges->lowest_input = address < ranges->lowest_input ? address : ranges->lowest_input;
  ranges->highest_input = address > ranges->highest_input ? address : ranges->highest_input;
}

static inline void add_problem(address_ranges *ranges, const covey_gemm_problem *p) {
  ranges->outputs_rise &= (uintptr_t)p->d.data > ranges->last_output;
  ranges->last_output = (uintptr_t)p->d.data;
  add_input(ranges, p->a.data);
  add_input(ranges, p->b.data);
  if (p->c.data) add_input(ranges, p->c.data);
  if (p->bias.data) add_input(ranges, p->bias.data);
}

covey_status covey_check_list(const covey_gemm_call *call) {
  if (call->count == 0) return COVEY_OK;
  const covey_dtypes dtypes = call->dtypes;
  address_ranges ranges = {(uintptr_t)call->problems[0].d.data, 0, UINTPTR_MAX, 0, true};
  for (int64_t index = 0; index < call->count; ++index) {
    covey_prefetch_problem(call, index);
    const int fault = covey_problem_fault(&call->problems[index], dtypes);
    if (fault) return refuse(call, index, fault);
    add_problem(&ranges, &call->problems[index]);
  }
  const bool apart =
      ranges.highest_input < ranges.first_output || ranges.lowest_input > ranges.last_output;
  return ranges.outputs_rise && apart ? COVEY_OK : covey_check_overlaps(call);
}
