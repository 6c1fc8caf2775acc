/* A checked list or ragged product, as the API hands it down, and what a problem touches. */
#ifndef COVEY_GEMM_CALL_H
#define COVEY_GEMM_CALL_H

#include "core/dtype.h"
#include "core/offsets.h"

static_assert(sizeof(covey_gemm_problem) == 192, "the public record's size is fixed");

/* Defaults are resolved. */
typedef struct covey_dtypes {
  covey_dtype in, out, bias;
} covey_dtypes;

typedef struct covey_gemm_call {
  covey_dtypes dtypes;
  bool allow_tf32, fresh_outputs;
  const char *kernel; /* One of the context's own static names, or null. */
  const covey_gemm_problem *problems;
  int64_t count;
} covey_gemm_call;

/* A list in the host's memory. Unlike the call, which a table has too, it goes to no kernel. */
typedef struct covey_gemm_list {
  covey_gemm_call call;
  const covey_quantization *b_quantization; /* One for each problem; null if none is quantised. */
  const covey_quantization *a_quantization; /* The same. Such an A has a quantised B. */
} covey_gemm_list;

COVEY_INLINE bool covey_has_output(const covey_gemm_problem *problem) {
  return problem->m > 0 && problem->n > 0;
}

/* Whether A and B are read, given that there is an output. */
COVEY_INLINE bool covey_has_product(const covey_gemm_problem *problem) {
  return problem->k > 0 && problem->alpha != 0;
}

/* The usual problem, for which checks and packing have short cuts: a bare product of row-major A
 * into row-major D, B in either major, no side under 2, and no value near a limit. */
COVEY_INLINE bool covey_is_usual(const covey_gemm_problem *p) {
  const uint64_t sizes = ((uint64_t)p->m - 2) | ((uint64_t)p->n - 2) | ((uint64_t)p->k - 2);
  const uint64_t strides = (uint64_t)(p->a.row_stride | p->b.row_stride | p->b.col_stride) |
                           ((uint64_t)p->d.row_stride - 1);
  const uint64_t unusual = sizes >> 18 | strides >> 29 |
                           (uint64_t)((p->a.col_stride ^ 1) | (p->d.col_stride ^ 1)) |
                           (uintptr_t)p->bias.data;
  return !unusual && (p->b.col_stride == 1 || p->b.row_stride == 1) && p->alpha != 0 &&
         p->beta == 0;
}

/* What is known of a call's offsets. All but the first are a forward pass's own, in int32. */
typedef enum covey_offsets_state {
  COVEY_OFFSETS_UNCHECKED,
  COVEY_OFFSETS_GOOD,   /* B and the bias were complete when the stream's last kernel started. */
  COVEY_OFFSETS_SETTLED /* So were they. */
} covey_offsets_state;

typedef struct covey_ragged_call {
  covey_gemm_call options; /* Its list is unused. */
  covey_gemm_problem whole;
  covey_group_strides strides; /* In bytes; zero for a matrix that is not read. */
  covey_offsets offsets;       /* Its count is that of the groups, even with no cut. */
  covey_cut cut;
  bool accumulates; /* C is D and beta is 1. */
  bool is_inner;    /* It is part of an expert layer, which reports bad choices itself. */
  char *scratch;    /* Null, or what the product would otherwise allocate. */
  const covey_quantization *b_quantization; /* Null unless B is quantised. */
  const covey_quantization *a_quantization; /* Null unless A is, and then B is too. */
  covey_offsets_state offsets_are;
} covey_ragged_call;

/* Whether all groups write parts of one D, which may then have a rest that no group covers. */
COVEY_INLINE bool covey_cuts_output(covey_cut cut) {
  return cut == COVEY_CUT_M || cut == COVEY_CUT_N;
}

/* Element (row, col) of the group that lies `group_bytes` on. Null stays null. */
COVEY_INLINE const void *covey_element_of(covey_input matrix, covey_dtype dtype,
                                          int64_t group_bytes, int64_t row, int64_t col) {
  const int64_t elements = row * matrix.row_stride + col * matrix.col_stride;
  return matrix.data ? (const char *)matrix.data + group_bytes + covey_dtype_size(dtype) * elements
                     : NULL;
}

#ifndef __CUDACC__
/* For a pass over a list too long for the caches. Processors stop looking ahead at each page. */
static inline void covey_prefetch_problem(const covey_gemm_call *call, int64_t index) {
  const int64_t ahead = index + 24;
  if (ahead >= call->count) return;
  for (size_t at = 0; at < sizeof(covey_gemm_problem); at += 64)
    __builtin_prefetch((const char *)&call->problems[ahead] + at);
}
#endif

#endif
