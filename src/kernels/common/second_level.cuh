/* A long sum's second level.
 *
 * One accumulator loses ever more of each term as it grows, and tensor cores lose it always in the
 * same direction. So a loop hands its accumulators over every so many terms. What that addition
 * rounds away is left in the accumulators, and the error then does not grow with the number of
 * handovers. */
#pragma once

#include "kernels/common/ptx.cuh"

template <class Accum>
DEVICE void hand_over(Accum &sum, Accum &total) {
  const Accum added = total + sum;
  sum = isfinite(added) ? (total - added) + sum : Accum(0); /* Infinity has lost no NaN. */
  total = added;
}

/* The totals of a tile's long sums. The loops have no registers or shared memory to spare, so they
 * lie in local memory. */
template <int BYTES>
struct SecondLevel {
  alignas(16) unsigned char memory[BYTES];

  /* Of COUNT accumulators, the first `used` are set. `is_first` if nothing has been taken yet.
   * BATCH bytes are loaded at a time: more hide more latency, and need as many registers. */
  template <int COUNT, int BATCH, class Accum>
  DEVICE void take(Accum *accum, int used, bool is_first) {
    using Batch = AlignedArray<Accum, BATCH / sizeof(Accum)>;
    /* A real loop, or the compiler would overlap all batches. Registers take only fixed indices. */
#pragma unroll 1
    for (int batch = 0; batch * BATCH < used * static_cast<int>(sizeof(Accum)); ++batch) {
      Batch &place = batches<COUNT, Batch>()[batch];
      Batch totals = {};
      if (!is_first) totals = place;
      in_batch<COUNT>(batch, accum, totals,
                      [](Accum &sum, Accum &total) { hand_over(sum, total); });
      place = totals;
    }
  }

  template <int COUNT, int BATCH, class Accum>
  DEVICE void give_back(Accum *accum, int used) {
    using Batch = AlignedArray<Accum, BATCH / sizeof(Accum)>;
#pragma unroll 1
    for (int batch = 0; batch * BATCH < used * static_cast<int>(sizeof(Accum)); ++batch) {
      Batch totals = batches<COUNT, Batch>()[batch];
      in_batch<COUNT>(batch, accum, totals, [](Accum &sum, Accum &total) { sum += total; });
    }
  }

private:
  template <int COUNT, class Batch>
  DEVICE Batch *batches() {
    static_assert(COUNT * sizeof(Batch::values[0]) <= BYTES &&
                  COUNT * sizeof(Batch::values[0]) % sizeof(Batch) == 0);
    return reinterpret_cast<Batch *>(memory);
  }

  template <int COUNT, class Accum, int LENGTH, class Use>
  static DEVICE void in_batch(int batch, Accum *accum, AlignedArray<Accum, LENGTH> &totals,
                              Use use) {
#pragma unroll
    for (int fixed = 0; fixed < COUNT / LENGTH; ++fixed) {
      if (fixed != batch) continue;
#pragma unroll
      /* NOLINTNEXTLINE(*uninitialized*,*CallAndMessage): unset past the width, never stored */
      for (int at = 0; at < LENGTH; ++at) use(accum[LENGTH * fixed + at], totals.values[at]);
    }
  }
};
