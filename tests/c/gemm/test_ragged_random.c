/* The seeded random tester of ragged products: every kernel and cut, against f64. */
#include "support/ragged/draw.h"

static const char usage[] =
    "usage: test_ragged_random --backend cpu|cuda [--seed N] [--rounds N] [--kernel NAME|auto]\n"
    "                          [--dtype f16|bf16|f32|tf32|f64] [--cut none|m|n|k]\n"
    "                          [--shape NAME] [--case N] [--small] [--memcheck]";

/* On a GPU, 16-bit products that are not forced onto a generic kernel have the most paths, and get
 * the cases of SCALE_WIDE too. */
typedef enum scale { SCALE_CPU = 1, SCALE_GPU = 2, SCALE_WIDE = 4, SCALE_SMALL = 8 } scale;

/* Each row gives `cases` cases of each cut. "deep" has so few tiles that blocks share K; "swarm"
 * has more groups than a block has threads. */
static const struct suite {
  unsigned scales;
  int64_t cases;
  ragged_shape shape;
} suites[] = {
    {SCALE_GPU, 2, {"small", {0, 4}, {0, 40}, {1, 64}, {0, 100}, false}},
    {SCALE_GPU, 2, {"few", {1, 6}, {0, 300}, {65, 128}, {0, 300}, false}},
    {SCALE_GPU, 1, {"long", {1, 5}, {0, 700}, {129, 640}, {0, 200}, false}},
    {SCALE_GPU, 2, {"deep", {1, 4}, {0, 100}, {1, 200}, {500, 5000}, false}},
    {SCALE_GPU, 1, {"hundred", {20, 110}, {0, 70}, {0, 140}, {0, 140}, false}},
    {SCALE_GPU, 1, {"swarm", {900, 4000}, {0, 8}, {1, 24}, {0, 24}, false}},
    {SCALE_GPU, 3, {"tiny", {1, 300}, {1, 4}, {1, 4}, {0, 40}, false}},
    {SCALE_GPU, 2, {"dots", {1, 40}, {1, 4}, {1, 4}, {41, 1300}, false}},
    {SCALE_GPU, 1, {"vectors", {1, 3}, {1, 1}, {33, 300}, {500, 3000}, false}},
    {SCALE_WIDE, 6, {"widths", {2, 12}, {0, 300}, {1, 400}, {0, 200}, false}},
    {SCALE_WIDE, 2, {"shared", {1, 4}, {0, 300}, {1, 300}, {1024, 2500}, false}},
    {SCALE_WIDE, 2, {"eighths", {1, 3}, {1, 130}, {1, 130}, {4100, 6000}, true}},
    {SCALE_WIDE, 1, {"broad", {1, 12}, {0, 400}, {2100, 2600}, {0, 100}, false}},

    {SCALE_CPU, 12, {"small", {0, 4}, {0, 40}, {1, 64}, {0, 100}, false}},
    {SCALE_CPU, 6, {"few", {1, 6}, {0, 300}, {65, 128}, {0, 300}, false}},
    {SCALE_CPU, 2, {"long", {1, 5}, {0, 700}, {129, 640}, {0, 100}, false}},
    {SCALE_CPU, 2, {"deep", {1, 4}, {0, 40}, {1, 70}, {500, 5000}, false}},
    {SCALE_CPU, 3, {"hundred", {20, 110}, {0, 40}, {0, 70}, {0, 70}, false}},
    {SCALE_CPU, 2, {"swarm", {900, 4000}, {0, 8}, {1, 24}, {0, 24}, false}},

    {SCALE_SMALL, 2, {"few", {0, 5}, {0, 270}, {1, 270}, {0, 140}, false}},
    {SCALE_SMALL, 1, {"deep", {1, 3}, {0, 40}, {1, 70}, {500, 2500}, false}},
    {SCALE_SMALL, 1, {"hundred", {30, 140}, {0, 16}, {1, 40}, {0, 40}, false}},
};

/* So long a K that tiles of different widths keep pace, and so many that no blocks share one. It is
 * costly, so f16 has one case that cuts M, and bf16 one that cuts N. */
static const ragged_shape paced = {"paced", {18, 20}, {270, 400}, {129, 136}, {6000, 6100}, true};

/* Long sums. Without `has_each_cut` they cut K; "lopsided" and "endless" then have one huge group
 * among many small ones. */
static const struct long_suite {
  unsigned scales;
  bool is_for_each_kernel, has_each_cut;
  int64_t cases;
  long_shape shape;
} long_suites[] = {
    {SCALE_GPU, true, true, 4, {"middle", {1, 4}, {1, 600}, {500, 50000}, 1 << 29}},
    {SCALE_GPU, true, false, 1, {"lopsided", {150, 250}, {1, 140}, {1 << 15, 1 << 20}, 1 << 28}},
    {SCALE_GPU, false, true, 4, {"heavy", {1, 3}, {1, 600}, {2000, 50000}, INT64_C(1) << 31}},
    {SCALE_GPU, false, true, 8, {"equal", {1, 3}, {1, 70}, {1 << 14, 1 << 19}, 0}},
    {SCALE_GPU, false, false, 2, {"endless", {150, 250}, {1, 20}, {(1 << 24) + 1, 1 << 25}, 0}},

    {SCALE_CPU, true, true, 8, {"middle", {1, 4}, {1, 600}, {500, 50000}, 1 << 26}},
    {SCALE_CPU, true, false, 1, {"lopsided", {150, 250}, {1, 40}, {1 << 15, 1 << 19}, 1 << 27}},
    {SCALE_CPU, true, true, 4, {"equal", {1, 3}, {1, 20}, {1 << 14, 1 << 17}, 0}},
    {SCALE_CPU, false, false, 1, {"endless", {150, 250}, {1, 2}, {(1 << 24) + 1, 1 << 25}, 0}},

    {SCALE_SMALL, true, false, 1, {"lopsided", {20, 40}, {1, 40}, {8000, 20000}, 1 << 24}},
};

static unsigned scales_of(const series *s) {
  if (s->asked->small) return SCALE_SMALL;
  if (s->memory->device->backend == COVEY_BACKEND_CPU) return SCALE_CPU;
  bool is_generic = s->kernel && strncmp(s->kernel, "general_", 8) == 0;
  bool has_wide = facts_of(s->sums->dtype)->size == 2 || s->sums->allow_tf32;
  return has_wide && !is_generic ? SCALE_GPU | SCALE_WIDE : SCALE_GPU;
}

static void try_call(series *s, ragged_call call) {
  ragged_try_in_series(s, call, "ragged product");
}

static void run_case(series *s, const ragged_shape *shape, covey_cut cut) {
  rng r;
  if (series_next(s, cut_names[cut], shape->name, &r))
    try_call(s, ragged_draw(s->memory, &r, shape, cut, s->sums->dtype, s->kernel));
}

static void run_long_suite(series *s, const struct long_suite *suite) {
  if (!(suite->scales & scales_of(s)) || (s->kernel && !suite->is_for_each_kernel)) return;
  for (int64_t i = 0; i < suite->cases; i++) {
    covey_cut cut = suite->has_each_cut ? (covey_cut)(i % CUT_COUNT) : COVEY_CUT_K;
    rng r;
    if (series_next(s, cut_names[cut], suite->shape.name, &r))
      try_call(s, ragged_draw_long(s->memory, &r, &suite->shape, cut, s->sums->dtype, s->kernel));
  }
}

static void run_round(series *s) {
  for (const struct suite *suite = suites; suite < suites + COUNT_OF(suites); suite++) {
    if (!(suite->scales & scales_of(s))) continue;
    for (int64_t i = 0; i < suite->cases * CUT_COUNT; i++)
      run_case(s, &suite->shape, (covey_cut)(i % CUT_COUNT));
  }
  if (scales_of(s) & SCALE_WIDE)
    run_case(s, &paced, s->sums->dtype == COVEY_F16 ? COVEY_CUT_M : COVEY_CUT_N);
  for (int64_t i = 0; i < COUNT_OF(long_suites); i++) run_long_suite(s, &long_suites[i]);
}

int main(int argc, char **argv) {
  const series_tester tester = {usage, "cut", ALL_PRECISIONS, covey_kernel_name, run_round};
  return series_main(&tester, argc, argv);
}
