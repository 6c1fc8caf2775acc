/* Turning a square of vectors round, in registers. */
#ifndef COVEY_CPU_KERNELS_TRANSPOSE_H
#define COVEY_CPU_KERNELS_TRANSPOSE_H

/* Each round moves the top bit of an element's line number to the bottom of its lane number. */
INLINE void transpose(vector square[LANES]) {
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); ++round) {
    vector mixed[LANES];
    UNROLLED for (int at = 0; at < LANES / 2; ++at)
        interleave(square[at], square[at + LANES / 2], &mixed[2 * at]);
    UNROLLED for (int at = 0; at < LANES; ++at) square[at] = mixed[at];
  }
}

#endif
