/* The upper level of a long sum; see long_sum.h. Rows in scratch are padded to whole vectors. */
#ifndef COVEY_CPU_KERNELS_CARRY_H
#define COVEY_CPU_KERNELS_CARRY_H

static void carry(void *totals, double factor, void *sums, int count) {
  for (int at = 0; at < count; at += LANES) {
    const vector old = load((real *)totals + at) * (real)factor, more = load((real *)sums + at);
    const vector total = old + more, taken = total - old;
    const vector lost = (old - (total - taken)) + (more - taken);
    store((real *)totals + at, total);
    /* Beside an infinite total, what was lost comes out as NaN. */
    store((real *)sums + at, choose((words)(lost * 0 == 0), lost, splat(0)));
  }
}

#endif
