/* The types in which kernels are written, from REAL_BITS and VECTOR_BYTES. The compiler supplies
 * their arithmetic. An instruction set's header adds the rest, as portable.h describes. */
#ifndef COVEY_CPU_KERNELS_VECTOR_H
#define COVEY_CPU_KERNELS_VECTOR_H

#include "cpu/element.h"
#include "cpu/kernels.h"

#if REAL_BITS == 64
typedef double real;
typedef uint64_t word;
#define REAL_DTYPE COVEY_F64
#else
typedef float real;
typedef uint32_t word;
#define REAL_DTYPE COVEY_F32
#endif

enum { LANES = VECTOR_BYTES / sizeof(real) };

typedef real loose_real __attribute__((aligned(1))); /* It may stand for narrower elements. */
typedef real vector __attribute__((vector_size(VECTOR_BYTES)));
typedef word words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

/* What each 4-bit code stands for. Only the two top bytes of those f32 numbers are not 0. */
typedef struct nibble_table {
  float values[16];
  uint8_t high_bytes[16], low_bytes[16];
} nibble_table;

/* Arrays of vectors stay in registers only if their loops are unrolled with constant bounds. */
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLLED _Pragma("unroll")
#define NOT_UNROLLED _Pragma("nounroll")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#define NOT_UNROLLED _Pragma("GCC unroll 1")
#endif

INLINE vector load(const real *from) {
  vector x;
  memcpy(&x, from, sizeof x);
  return x;
}

INLINE void store(real *to, vector x) { memcpy(to, &x, sizeof x); }

/* For a vector with a few uses. GCC would rather load it again in each, which takes longer. */
INLINE vector held(vector x) {
#ifdef __AVX__
  __asm__("" : "+v"(x));
#endif
  return x;
}

/* Taking 0 away changes no bit, and makes the compiler fill each lane. */
INLINE vector splat(real value) { return value - (vector){0}; }

INLINE words lane_numbers(void) {
  words numbers = {0};
  UNROLLED for (int lane = 0; lane < LANES; ++lane) numbers[lane] = (word)lane;
  return numbers;
}

/* `where` comes from a comparison. */
INLINE vector choose(words where, vector chosen, vector other) {
  return (vector)((where & (words)chosen) | (~where & (words)other));
}

#endif
