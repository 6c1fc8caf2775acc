/* What an instruction set supplies, here in plain C for the 128-bit vectors of any 64-bit CPU.
 * maskless.h has the rest. */
#ifndef COVEY_CPU_KERNELS_PORTABLE_H
#define COVEY_CPU_KERNELS_PORTABLE_H

#define VECTOR_BYTES 16
#include "cpu/kernels/vector.h"

#include "cpu/kernels/maskless.h"

/* A block's greatest width, up to 4 vectors, and the registers that its sums may fill. */
#ifdef __aarch64__
enum { MOST_VECTORS = 4, MOST_SUMS = 20 };
#else
enum { MOST_VECTORS = 2, MOST_SUMS = 10 };
#endif

/* a b + c. Whether it rounds once or twice, it does the same wherever it is used. */
INLINE vector multiply_add(vector a, vector b, vector c) {
#if defined(__FP_FAST_FMA) || defined(__ARM_FEATURE_FMA)
  vector sum = {0};
  for (int lane = 0; lane < LANES; ++lane)
    sum[lane] = _Generic(a[0], float: fmaf, double: fma)(a[lane], b[lane], c[lane]);
  return sum;
#else
  return a * b + c;
#endif
}

/* The lanes of a and b in turn: the first half of them, then the second. */
INLINE void interleave(vector a, vector b, vector pair[2]) {
#if REAL_BITS == 64
  pair[0] = (vector){a[0], b[0]};
  pair[1] = (vector){a[1], b[1]};
#else
  pair[0] = (vector){a[0], b[0], a[1], b[1]};
  pair[1] = (vector){a[2], b[2], a[3], b[3]};
#endif
}

#if REAL_BITS == 32
INLINE words words_of_halves(halves x) { return __builtin_convertvector(x, words); }

INLINE vector vector_of_f16(halves x) {
  typedef int32_t integers __attribute__((vector_size(VECTOR_BYTES)));
  const words bits = words_of_halves(x);
  const integers magnitude = (integers)(bits & 0x7FFF);
  const words normal =
      (((words)magnitude << 13) + COVEY_F16_REBIAS) | ((words)(magnitude >= 0x7C00) & 0x7F800000);
  const vector subnormal = __builtin_convertvector(magnitude, vector) * 0x1p-24F;
  return (vector)((words)choose((words)(magnitude < 0x0400), subnormal, (vector)normal) |
                  (bits & 0x8000) << 16);
}

/* The value of each lane's nth 4 bits, counted from the lowest. */
INLINE vector nibble_values(const nibble_table *table, words codes, int nth) {
  const words which = codes >> 4 * nth & 15;
  const float *values = table->values;
  return (vector){values[which[0]], values[which[1]], values[which[2]], values[which[3]]};
}

/* To nearest, with ties to even. */
INLINE halves f16_of_vector(vector x) {
  return (halves){covey_f16_of_float(x[0]), covey_f16_of_float(x[1]), covey_f16_of_float(x[2]),
                  covey_f16_of_float(x[3])};
}
#endif

#endif
