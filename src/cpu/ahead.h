/* Memory that is needed next. Kernels prefetch it bit by bit as they multiply, so that fetching
 * the next operands takes no time of its own. */
#ifndef COVEY_CPU_AHEAD_H
#define COVEY_CPU_AHEAD_H

#include "cpu/matrix.h"

/* `runs` stretches of `bytes` each, `pitch` bytes apart. */
typedef struct covey_cpu_region {
  uintptr_t start;
  int64_t pitch, bytes, runs;
} covey_cpu_region;

typedef struct covey_cpu_ahead {
  int count;           /* The last region is fetched first. */
  int pace;            /* log2 of the bytes for each step through K. */
  int64_t spare_lines; /* Those that the steps will not get to. */
  int64_t done;        /* Bytes of the present run. */
  int64_t bytes;       /* Of all regions, before any was begun. */
  covey_cpu_region regions[3];
} covey_cpu_ahead;

static inline void covey_cpu_expect_nothing(covey_cpu_ahead *ahead) {
  ahead->count = 0;
  ahead->done = ahead->bytes = 0;
}

/* Puts a region, which may start anywhere, before what was expected so far. */
static inline void covey_cpu_expect_region(covey_cpu_ahead *ahead, covey_cpu_region region) {
  const int64_t skew = (int64_t)(region.start % COVEY_CPU_LINE);
  region.start -= (uintptr_t)skew;
  if (region.pitch >= 0 && region.pitch <= region.bytes + COVEY_CPU_LINE) {
    region.bytes += (region.runs - 1) * region.pitch;
    region.runs = 1;
  } else if (region.pitch % COVEY_CPU_LINE) {
    region.bytes += COVEY_CPU_LINE - 1; /* Each run has its own skew. */
  }
  region.bytes = (region.bytes + skew + COVEY_CPU_LINE - 1) & -COVEY_CPU_LINE;
  ahead->bytes += region.bytes * region.runs;
  ahead->regions[ahead->count++] = region;
}

/* The same for a matrix. One with no unit stride is left out. */
static inline void covey_cpu_expect(covey_cpu_ahead *ahead, covey_cpu_matrix x, int64_t rows,
                                    int64_t cols) {
  const bool by_rows = x.col_stride == 1;
  if (!x.data || rows <= 0 || cols <= 0 || (!by_rows && x.row_stride != 1)) return;
  const int64_t size = covey_dtype_size(x.dtype);
  covey_cpu_region region = {.start = (uintptr_t)x.data,
                             .bytes = (by_rows ? cols : rows) * size,
                             .runs = by_rows ? rows : cols};
  if (region.runs > 1) region.pitch = (by_rows ? x.row_stride : x.col_stride) * size;
  covey_cpu_expect_region(ahead, region);
}

/* Spreads the fetching over this many steps, as far as the kernels can keep up. */
static inline void covey_cpu_set_pace(covey_cpu_ahead *ahead, int64_t steps,
                                      int most_lines_in_step) {
  const int64_t lines = ahead->bytes / COVEY_CPU_LINE;
  ahead->pace = COVEY_CPU_LEAST_PACE;
  while ((steps << ahead->pace) < ahead->bytes &&
         (1 << ahead->pace) < most_lines_in_step * COVEY_CPU_LINE)
    ++ahead->pace;
  ahead->spare_lines = lines - steps * most_lines_in_step;
}

/* Takes the next stretch, for at most *steps steps of 2^pace bytes, and sets *steps to the number
 * that it lasts. */
static inline uintptr_t covey_cpu_take_stretch(covey_cpu_ahead *ahead, int pace, int64_t *steps) {
  covey_cpu_region *region = &ahead->regions[ahead->count - 1];
  const uintptr_t start = region->start + (uintptr_t)ahead->done;
  *steps = covey_min(*steps, ((region->bytes - ahead->done - 1) >> pace) + 1);
  ahead->done += *steps << pace;
  if (ahead->done >= region->bytes) {
    ahead->done = 0;
    region->start += (uintptr_t)region->pitch;
    ahead->count -= --region->runs == 0;
  }
  return start;
}

static inline void covey_cpu_fetch(covey_cpu_ahead *ahead, int64_t lines) {
  while (lines > 0 && ahead->count > 0) {
    int64_t taken = lines;
    const uintptr_t start = covey_cpu_take_stretch(ahead, __builtin_ctz(COVEY_CPU_LINE), &taken);
    for (int64_t at = 0; at < taken; ++at)
      __builtin_prefetch((const char *)start + at * COVEY_CPU_LINE, 0, 2);
    lines -= taken;
  }
}

/* For packing, which takes as long as the steps do if the rows are few. */
static inline void covey_cpu_fetch_spare(covey_cpu_ahead *ahead, int64_t lines) {
  if (ahead->spare_lines <= 0) return;
  ahead->spare_lines -= lines;
  covey_cpu_fetch(ahead, lines);
}

#endif
