/* Moves across lanes: folding a vector into one number, and transposing a square of vectors. */
#ifndef COVEY_CPU_KERNELS_LANES_H
#define COVEY_CPU_KERNELS_LANES_H

/* Interleaving sets lane i beside lane i + LANES / 2, so each round halves the lanes that a vector
 * needs, and two vectors can become one. `count` is a power of two up to LANES. The sum of x[i]
 * ends in lane i * LANES / count, and x is overwritten. */
INLINE vector sums_of_lanes(vector *x, int count) {
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); ++round) {
    const int half = count >> (round + 1);
    UNROLLED for (int at = 0; at < half + (half == 0); ++at) {
      vector pair[2];
      interleave(x[at], x[at + half], pair);
      x[at] = pair[0] + pair[1];
    }
  }
  return x[0];
}

INLINE real sum_of_lanes(vector x) { return sums_of_lanes(&x, 1)[0]; }

INLINE real greatest_of_lanes(vector x) {
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); ++round) {
    vector pair[2];
    interleave(x, x, pair);
    x = greater(pair[0], pair[1]);
  }
  return x[0];
}

/* Moves the top bit of each element's vector number to the bottom of its lane number. `count` is a
 * power of two, from 2 to 16. */
INLINE void interleave_all(vector *x, int count) {
  vector mixed[16];
  UNROLLED for (int at = 0; at < count / 2; ++at)
      interleave(x[at], x[at + count / 2], &mixed[2 * at]);
  UNROLLED for (int at = 0; at < count; ++at) x[at] = mixed[at];
}

INLINE void transpose(vector square[LANES]) {
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); ++round) interleave_all(square, LANES);
}

#endif
