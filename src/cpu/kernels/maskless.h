/* The part of an instruction set that plain C says as well as any, if it has no masks for lanes. */
#ifndef COVEY_CPU_KERNELS_MASKLESS_H
#define COVEY_CPU_KERNELS_MASKLESS_H

/* b wherever either is NaN. */
INLINE vector greater(vector a, vector b) { return choose((words)(a > b), a, b); }

/* Gives all NaNs the same bits. Which of two NaNs an instruction passes on depends on the order of
 * its operands, which differs between copies of a loop, and so with how the work was shared out. */
/* NOLINTNEXTLINE(misc-redundant-expression) */
INLINE vector one_nan(vector x) { return (vector)((words)x | (words)(x != x)); }

/* The first `count` lanes, from 1 to all. No memory past them is touched, and the rest load as 0.
 */
INLINE vector load_first(const real *from, int count) {
  if (count == LANES) return load(from);
  vector x = {0};
  UNROLLED for (int lane = 0; lane < LANES - 1; ++lane) x[lane] =
      lane < count ? ((const loose_real *)from)[lane] : 0;
  return x;
}

INLINE void store_first(real *to, vector x, int count) {
  if (count == LANES) {
    store(to, x);
  } else {
    UNROLLED for (int lane = 0; lane < LANES - 1;
                  ++lane) if (lane < count)((loose_real *)to)[lane] = x[lane];
  }
}

#if REAL_BITS == 32
/* The same bits, in a vector's first half. The other may hold anything. */
INLINE vector vector_of_pairs(halves x) {
  vector pairs = {0};
  memcpy(&pairs, &x, sizeof x);
  return pairs;
}

INLINE words words_of_bytes(const uint8_t from[LANES]) {
  return (words){from[0], from[1], from[2], from[3]};
}

/* from[which[lane]] in each lane. Those are under LANES, and a whole vector may be read. */
INLINE vector load_lanes(const real *from, words which) {
  vector x = {0};
  UNROLLED for (int lane = 0; lane < LANES; ++lane) x[lane] = from[which[lane]];
  return x;
}
#endif

#endif
