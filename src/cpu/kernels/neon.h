/* Arm's Advanced SIMD: 32 registers. See portable.h for what each part means. */
#ifndef COVEY_CPU_KERNELS_NEON_H
#define COVEY_CPU_KERNELS_NEON_H

#include <arm_neon.h>

#define VECTOR_BYTES 16
#include "cpu/kernels/vector.h"

#include "cpu/kernels/maskless.h"

/* Each row of a block takes a register for A too, so 24 sums would spill. */
enum { MOST_VECTORS = 4, MOST_SUMS = 20 };

#if REAL_BITS == 64
#define INTRINSIC(name) name##_f64
#else
#define INTRINSIC(name) name##_f32
#endif

INLINE vector multiply_add(vector a, vector b, vector c) { return INTRINSIC(vfmaq)(c, a, b); }

INLINE void interleave(vector a, vector b, vector pair[2]) {
  pair[0] = INTRINSIC(vzip1q)(a, b);
  pair[1] = INTRINSIC(vzip2q)(a, b);
}

#if REAL_BITS == 32
INLINE words words_of_halves(halves x) { return vmovl_u16(x); }

INLINE vector vector_of_f16(halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }

/* Unlike the others, this follows the thread's rounding mode. */
INLINE halves f16_of_vector(vector x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

/* Four values of `nth` share each look-up. */
INLINE vector nibble_values(const nibble_table *table, words codes, int nth) {
  const uint8x16_t which = nth & 1 ? (uint8x16_t)codes >> 4 : (uint8x16_t)codes & 15;
  const uint8x16_t low = vqtbl1q_u8(vld1q_u8(table->low_bytes), which);
  const uint8x16_t high = vqtbl1q_u8(vld1q_u8(table->high_bytes), which);
  const words pairs = (words)(nth & 2 ? vtrn2q_u8(low, high) : vtrn1q_u8(low, high));
  return (vector)(nth & 4 ? pairs & 0xFFFF0000 : pairs << 16);
}
#endif

#ifdef PAIR_DTYPE
/* BFDOT adds a pair's two products together first, and rounds to odd. */
INLINE vector add_terms(vector a, vector b, vector sums) {
  return vbfdotq_f32(sums, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
}
#endif

#endif
