/* A quantised B on the CPU. A quantised A is taken as the B of the transposed product. */
#ifndef COVEY_CPU_QUANTIZED_H
#define COVEY_CPU_QUANTIZED_H

#include "core/quantized.h"
#include "cpu/blocking.h"

/* The part of one group's matrix that starts at (row, col). Kernels decode down its columns. */
typedef struct covey_cpu_quantized {
  covey_quantized stack; /* Null data stands for a B that is plain, or is not read. */
  int64_t group;
  int32_t row, col;
  bool is_transposed; /* Whether all of that describes B's transpose. */
} covey_cpu_quantized;

typedef struct covey_cpu_factors {
  covey_cpu_quantized a_transposed, b;
} covey_cpu_factors;

/* A's transpose, from A's own place in its stack. */
covey_cpu_quantized covey_cpu_transposed_a(covey_cpu_quantized a);

/* Turns a B of k by n round if its rows are dense, and not its columns. */
void covey_cpu_orient_quantized(covey_cpu_quantized *b, int64_t k, int64_t n);

/* The same for A's transpose, of k by m. A thin one is never turned round: its slabs may be deep,
 * and scratch has no room for so many lines. */
void covey_cpu_orient_a(covey_cpu_quantized *a_transposed, int64_t k, int64_t m);

/* The part that starts at B's own (k, col). */
static inline covey_cpu_quantized covey_cpu_quantized_from(covey_cpu_quantized b, int64_t k,
                                                           int64_t col) {
  b.row += (int32_t)(b.is_transposed ? col : k);
  b.col += (int32_t)(b.is_transposed ? k : col);
  return b;
}

/* Whether vectors can decode it. */
static inline bool covey_cpu_has_runs(const covey_cpu_quantized *b) {
  return covey_has_runs_down(&b->stack, COVEY_CPU_LEAST_RUN) && b->row % COVEY_CPU_LEAST_RUN == 0;
}

#endif
