/* From a vector's lanes to one number. */
#ifndef COVEY_CPU_KERNELS_FOLD_H
#define COVEY_CPU_KERNELS_FOLD_H

/* Interleaving x with itself sets lane i beside lane i + LANES / 2, so each round halves the
 * number of different lanes. */
INLINE real sum_of_lanes(vector x) {
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); ++round) {
    vector pair[2];
    interleave(x, x, pair);
    x = pair[0] + pair[1];
  }
  return x[0];
}

INLINE real greatest_of_lanes(vector x) {
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); ++round) {
    vector pair[2];
    interleave(x, x, pair);
    x = greater(pair[0], pair[1]);
  }
  return x[0];
}

#endif
