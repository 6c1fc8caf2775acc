#include "support/long_sums.h"

enum {
  /* The CPU's longest run has 256 terms, and the levels above it take a few dozen steps each. */
  MOST_CPU_STEPS = 384,
  /* Terms for each last place lost. Tensor cores truncate a sum of 16, and the terms within it. */
  TENSOR_CORE_TERMS = 8,
  STEPS_TO_MERGE = 64, /* The partial sums of a split K. */
  THIN_SIDE = 8,
  WORK_PER_ELEMENT = 64, /* Filling and copying one, in multiplications. */
  MOST_EQUAL_INTEGERS = 1 << 14
};

static int64_t least(int64_t x, int64_t y) { return x < y ? x : y; }

/* From the terms that a GPU sums before it moves them into the second level. */
static int64_t most_gpu_steps(sum_kind kind) {
  if (kind.in == COVEY_F32 && kind.allow_tf32) return 8192 / TENSOR_CORE_TERMS;
  if (facts_of(kind.in)->size > 2) return 1024;
  if (kind.out != COVEY_F32) return 65536 / TENSOR_CORE_TERMS;
  return (kind.outputs < 1 << 21 ? 4096 : 16384) / TENSOR_CORE_TERMS;
}

int64_t rounding_steps(sum_kind kind, int64_t terms) {
  bool is_cpu = kind.backend == COVEY_BACKEND_CPU;
  return least(terms, is_cpu ? MOST_CPU_STEPS : most_gpu_steps(kind) + STEPS_TO_MERGE);
}

/* Half of these are even over the range, and half over its powers of two. */
static int64_t draw_size(rng *r, range within) {
  int64_t most = within.most;
  if (rng_percent(r, 50)) most >>= rng_between(r, 0, ilogb((double)most / (double)within.least));
  int64_t size =
      rng_between(r, most / 2 > within.least && most < within.most ? most / 2 : within.least, most);
  return rng_percent(r, 30) && size / 64 * 64 >= within.least ? size / 64 * 64 : size;
}

extents draw_long_extents(rng *r, const long_shape *shape, int64_t count) {
  extents e;
  e.m = draw_size(r, shape->side);
  e.n = draw_size(r, shape->side);
  e.k = draw_size(r, shape->depth);
  int64_t kind = rng_between(r, 0, 9), thin = rng_between(r, 1, least(THIN_SIDE, shape->side.most));
  if (kind == 0) e.m = thin;
  if (kind == 1) e.n = thin;
  if (kind == 2) *(rng_percent(r, 50) ? &e.m : &e.n) = 1;
  if (kind == 3) e.m = e.n = 1;
  while (shape->work && e.m * e.n > 1 &&
         (e.m * e.n + WORK_PER_ELEMENT * (e.m + e.n)) * e.k * count > shape->work) {
    int64_t *longer = e.m > e.n ? &e.m : &e.n;
    int64_t *shrunk = e.k * 2 / 3 >= shape->depth.least && rng_percent(r, 50) ? &e.k : longer;
    *shrunk = *shrunk * 2 / 3;
  }
  return e;
}

bool stays_exact(const matrix *a, const matrix *b) {
  return a->col_stride != 0 || b->row_stride != 0 || a->cols <= MOST_EQUAL_INTEGERS;
}
