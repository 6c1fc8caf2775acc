/* The step from a long sum's first level to its second.
 *
 * One accumulator loses ever more of each term as it grows, and tensor cores lose it always in the
 * same direction. So a loop hands its sums over every so many terms. What that addition rounds away
 * is left in the sums, and the error then does not grow with the number of handovers. */
#pragma once

#include "kernels/common/ptx.cuh"

template <class Sum>
DEVICE void hand_over(Sum &sum, Sum &total) {
  const Sum added = total + sum;
  sum = isfinite(added) ? (total - added) + sum : Sum(0); /* Infinity has lost no NaN. */
  total = added;
}
