/* The short cuts in checking and packing give what the long ways give, on both sides of each edge.
 */
#include <string.h>

#include "gemm/fault.h"
#include "gemm/record.h"
#include "support/check.h"
#include "support/rng.h"

enum { TRIALS = 300000 };

static void *address(int64_t value) { return (void *)(uintptr_t)value; }

static int64_t draw_edge(rng *r) {
  static const int powers[] = {0, 0, 0, 1, 18, 19, 29, 30, 31, 32, 35, 58, 62};
  int64_t value = (INT64_C(1) << RNG_PICK(r, powers)) + rng_between(r, -2, 3);
  return rng_percent(r, 15) ? -value : value;
}

/* A usual problem, with up to three fields moved to where a short cut might end. */
static covey_gemm_problem draw_near_usual(rng *r) {
  covey_gemm_problem p = {40,
                          50,
                          60,
                          {address(4096), 64, 1},
                          {address(8192), 56, 1},
                          .d = {address(12288), 56, 1},
                          .alpha = 1};
  if (rng_percent(r, 50)) p.b = (covey_input){p.b.data, 1, 64};
  int64_t *numbers[] = {&p.m,
                        &p.n,
                        &p.k,
                        &p.a.row_stride,
                        &p.a.col_stride,
                        &p.b.row_stride,
                        &p.b.col_stride,
                        &p.d.row_stride,
                        &p.d.col_stride};
  const void **inputs[] = {&p.a.data, &p.b.data, &p.c.data, &p.bias.data};
  static const int64_t addresses[] = {0, 16385, 16386, 16388, 16392};
  for (int64_t left = rng_between(r, 0, 3); left > 0; left--) {
    switch (rng_between(r, 0, 11)) {
    case 0: *RNG_PICK(r, inputs) = address(RNG_PICK(r, addresses)); break;
    case 1: p.d.data = address(RNG_PICK(r, addresses)); break;
    case 2: *(rng_percent(r, 50) ? &p.alpha : &p.beta) = (double)rng_between(r, 0, 1); break;
    case 3: p.reserved[rng_between(r, 0, 3)] = 1; break;
    default: *RNG_PICK(r, numbers) = draw_edge(r);
    }
  }
  return p;
}

static bool packs_alike(const covey_gemm_problem *p) {
  uint64_t quick[COVEY_LONGEST_RECORD / 8] = {0}, slow[COVEY_LONGEST_RECORD / 8] = {0};
  covey_product usual = covey_usual_product(p), general = covey_product_of(p);
  covey_pack_record((covey_record *)quick, &usual, covey_major_flags(&usual));
  covey_pack_record((covey_record *)slow, &general, covey_flags_of(&general));
  return memcmp(quick, slow, sizeof quick) == 0;
}

static void usual_problems(void) {
  int usual = 0, faulty = 0;
  for (int seed = 0; seed < TRIALS; seed++) {
    rng r = {(uint64_t)seed};
    covey_gemm_problem p = draw_near_usual(&r);
    if (!covey_is_usual(&p)) continue;
    covey_dtype in = (covey_dtype)rng_between(&r, COVEY_F16, COVEY_F64);
    covey_dtypes dtypes = {in, in < COVEY_F32 && rng_percent(&r, 50) ? COVEY_F32 : in, in};
    covey_gemm_problem unusual = p; /* A sound bias changes no verdict. */
    unusual.bias = (covey_input){address(20480), 0, 0};
    int fault = covey_problem_fault(&unusual, dtypes);
    CHECK_THAT(!covey_is_usual(&unusual) && covey_problem_fault(&p, dtypes) == fault, "seed %d",
               seed);
    CHECK_THAT(covey_has_output(&p) && packs_alike(&p), "seed %d", seed);
    usual++;
    faulty += fault != 0;
  }
  CHECK(faulty > TRIALS / 100 && usual > faulty && usual < TRIALS * 9 / 10);
}

int main(void) {
  usual_problems();
  return check_summary();
}
