/* Puts faults into words. */
#include "api/gemm_check.h"

#include "api/array.h"
#include "base/error.h"
#include "base/fault.h"

#define SIZES "m = %" PRId64 ", n = %" PRId64 ", k = %" PRId64

static const char *matrix_name(int fault) {
  static const char *const names[] = {"", "A", "B", "C", "bias", "D"};
  return names[(fault & COVEY_FAULT_MATRIX) / COVEY_IN_A];
}

static covey_status refuse_matrix(int64_t index, int fault, covey_input matrix, int64_t rows,
                                  int64_t cols, covey_dtype dtype) {
  const covey_array array = {.name = matrix_name(fault),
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

static covey_status refuse_offset(const char *name, int64_t index, const char *owner) {
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    "%s[%" PRId64 "] of %s was negative, fell or passed the end, and was clamped",
                    name, index, owner);
}

covey_status covey_status_of_report(uint64_t report) {
  static const char *const reasons[] = {
      [COVEY_FAULT_NEGATIVE_SIZE] = "a size is negative",
      [COVEY_FAULT_TOO_LARGE] = "it passes the limit of 2^35 for a size or 2^38 for m * n",
      [COVEY_FAULT_RESERVED] = "reserved must be zero",
      [COVEY_FAULT_TOO_MANY] = "with its neighbours it passes the limit of 2^31 tiles",
      [COVEY_FAULT_NULL] = " is null",
      [COVEY_FAULT_MISALIGNED] = "'s address is not aligned to its elements",
      [COVEY_FAULT_OVERFLOW] = "'s strides overflow the address space",
      [COVEY_FAULT_ZERO_STRIDE] = " has a zero stride along a side longer than 1"};
  if (report == 0) return COVEY_OK;
  const int fault = (int)(report % (1U << COVEY_FAULT_BITS));
  const int64_t index = (int64_t)(report >> COVEY_FAULT_BITS);
  if (fault == COVEY_FAULT_COUNT) {
    return COVEY_FAIL(
        COVEY_INVALID_ARGUMENT,
        "a table's count was outside 0 to its capacity of %" PRId64 ", and was clamped", index);
  }
  if (fault == COVEY_FAULT_OFFSET) return refuse_offset("offsets", index, "a ragged product");
  if (fault == COVEY_FAULT_Q_OFFSET) return refuse_offset("q_offsets", index, "a packed attention");
  if (fault == COVEY_FAULT_K_OFFSET) return refuse_offset("k_offsets", index, "a packed attention");
  if (fault == COVEY_FAULT_CHOICE) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "choice %" PRId64 " had a negative index as its expert, and was skipped",
                      index);
  }
  if (fault == COVEY_FAULT_USED_KEYS) {
    return COVEY_FAIL(
        COVEY_INVALID_ARGUMENT,
        "used_keys[%" PRId64
        "] of a packed attention was negative or passed its sequence's keys, and was clamped",
        index);
  }
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "problem %" PRId64 " of a table was skipped: %s%s",
                    index, matrix_name(fault), reasons[fault & COVEY_FAULT_KIND]);
}
