/* exp and tanh of a vector, to within a few last places. Both keep a NaN. */
#ifndef COVEY_CPU_KERNELS_EXPONENTIAL_H
#define COVEY_CPU_KERNELS_EXPONENTIAL_H

/* LN2_HIGH is short enough that its product with any exponent is exact. From LOWEST up
 * an exponential is a normal number. */
#if REAL_BITS == 64
enum { FRACTION_BITS = 52, EXPONENT_BIAS = 1023, TERMS = 13, LOWEST = -708 };
#define LN2_HIGH 0x1.62e42fefp-1
#define LN2_LOW 0x1.473de6af278edp-34
#else
enum { FRACTION_BITS = 23, EXPONENT_BIAS = 127, TERMS = 7, LOWEST = -87 };
#define LN2_HIGH 0x1.62e4p-1F
#define LN2_LOW 0x1.7f7d1cp-20F
#endif

/* exp(x) = power (1 + r series), where power is 2^n and r = x - n ln 2 is at most (ln 2) / 2. */
typedef struct reduced {
  vector power, r, series;
} reduced;

INLINE reduced reduce(vector x) {
  static const double inverse_factorials[] = {1,
                                              1.0 / 2,
                                              1.0 / 6,
                                              1.0 / 24,
                                              1.0 / 120,
                                              1.0 / 720,
                                              1.0 / 5040,
                                              1.0 / 40320,
                                              1.0 / 362880,
                                              1.0 / 3628800,
                                              1.0 / 39916800,
                                              1.0 / 479001600,
                                              1.0 / 6227020800};
  /* Adding this rounds to an integer, and leaves its biased exponent in the lowest bits. */
  const real rounder = (real)((word)3 << (FRACTION_BITS - 1)) + EXPONENT_BIAS;
  const vector rounded = multiply_add(x, splat((real)1.4426950408889634), splat(rounder));
  const vector n = rounded - rounder;
  const vector r = multiply_add(n, splat(-LN2_LOW), multiply_add(n, splat(-LN2_HIGH), x));
  vector series = splat((real)inverse_factorials[TERMS - 1]);
  UNROLLED for (int term = TERMS - 2; term >= 0; --term) series =
      multiply_add(series, r, splat((real)inverse_factorials[term]));
  return (reduced){(vector)((words)rounded << FRACTION_BITS), r, series};
}

/* For x up to 0. Below LOWEST it gives 0, since subnormal numbers are slow to multiply. */
INLINE vector exp_of(vector x) {
  const reduced parts = reduce(greater(splat(LOWEST), x));
  const vector value = multiply_add(parts.r, parts.series, splat(1)) * parts.power;
  return choose((words)(x < LOWEST), splat(0), value);
}

/* From exp(-2 |x|) - 1, which keeps its precision near 0. */
INLINE vector tanh_of(vector x) {
  const words sign = (words)x & ((word)1 << (REAL_BITS - 1));
  const reduced parts = reduce(greater(splat(LOWEST), (vector)((words)x ^ sign) * -2));
  const vector less_one = multiply_add(parts.r * parts.series, parts.power, parts.power - 1);
  return (vector)((words)((0 - less_one) / (less_one + 2)) | sign);
}

#endif
