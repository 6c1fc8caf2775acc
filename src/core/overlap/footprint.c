/* Each test asks whether one value of each term can add up to a target. A side reaches under 2^61
 * bytes, so no sum over the eight sides of two arrays passes 64 bits. */
#include "core/overlap/footprint.h"

#include <stdlib.h>

enum {
  MOST_TERMS = 2 * (COVEY_MAX_RANK + 1),
  /* Some milliseconds. It is enough for any matrix against itself, whose shorter side is at most
   * 2^19. Dense arrays and blocks of one array take a few steps, whatever their size. */
  MOST_STEPS = 1 << 21
};

/* Keeps strides rising, and returns the new count. */
static int insert(covey_term *terms, int count, covey_term term) {
  if (term.stride == 0 || term.steps == 0) return count;
  int at = count;
  for (; at > 0 && terms[at - 1].stride > term.stride; --at) terms[at] = terms[at - 1];
  terms[at] = term;
  return count + 1;
}

/* If the fine term fills the gaps of the coarse one, their sums are one term's values. */
static bool absorb(covey_term *fine, covey_term coarse) {
  if (coarse.stride - fine->stride > fine->stride * fine->steps) return false;
  const uint64_t ratio = fine->stride == 1 ? coarse.stride : coarse.stride / fine->stride;
  if (ratio * fine->stride != coarse.stride) return false;
  fine->steps += ratio * coarse.steps;
  return true;
}

static int merge(covey_term *terms, int count) {
  int kept = 0;
  for (int at = 0; at < count; ++at) {
    int fine = 0;
    while (fine < kept && !absorb(&terms[fine], terms[at])) ++fine;
    if (fine == kept) terms[kept++] = terms[at];
  }
  return kept;
}

/* Coarse terms add up to a multiple of their common divisor; the finer ones must reach the rest. */
static bool divisors_allow(const covey_term *terms, int count, uint64_t target) {
  uint64_t divisor = terms[count - 1].stride;
  for (int fine = count - 2; fine >= 0; --fine) {
    divisor = covey_gcd(divisor, terms[fine].stride);
    if (target % divisor > covey_reach_of(terms, fine)) return false;
  }
  return true;
}

/* Tries each value of the coarsest term that leaves the others a target within their reach. */
static covey_sharing search(const covey_term *terms, int count, uint64_t target, int *steps_left) {
  if (count == 0) return target == 0 ? COVEY_SHARED : COVEY_APART;
  const covey_term coarsest = terms[count - 1];
  const uint64_t others = covey_reach_of(terms, count - 1), fitting = target / coarsest.stride;
  const uint64_t least = target > others ? (target - others - 1) / coarsest.stride + 1 : 0;
  const uint64_t most = fitting < coarsest.steps ? fitting : coarsest.steps;
  if (most > least && most - least > 1 && !divisors_allow(terms, count, target)) return COVEY_APART;
  for (uint64_t steps = least; steps <= most; ++steps) {
    if (--*steps_left < 0) return COVEY_UNDECIDED;
    const covey_sharing found =
        search(terms, count - 1, target - steps * coarsest.stride, steps_left);
    if (found != COVEY_APART) return found;
  }
  return COVEY_APART;
}

static covey_sharing solve(covey_term *terms, int count, uint64_t target) {
  if (target > covey_reach_of(terms, count)) return COVEY_APART;
  int steps_left = MOST_STEPS;
  return search(terms, merge(terms, count), target, &steps_left);
}

static covey_term term_of(const covey_array *array, int side, uint64_t unit) {
  return (covey_term){(uint64_t)llabs(array->strides[side]) * unit,
                      (uint64_t)array->lengths[side] - 1};
}

covey_footprint covey_footprint_of(const covey_array *array) {
  const uint64_t size = (uint64_t)covey_element_size(array);
  covey_footprint all = {(uintptr_t)array->data, 1, {{1, size - 1}}};
  for (int side = 0; side < array->rank; ++side) {
    const covey_term term = term_of(array, side, size);
    if (array->strides[side] < 0) all.first -= term.stride * term.steps;
    all.count = insert(all.terms, all.count, term);
  }
  all.count = merge(all.terms, all.count);
  return all;
}

/* A shared byte lies some way after a's first and some way before b's last, and the two ways add
 * up to the distance between those. */
covey_sharing covey_sharing_between(const covey_footprint *a, const covey_footprint *b) {
  covey_term terms[MOST_TERMS];
  int count = 0;
  for (int at = 0; at < a->count; ++at) count = insert(terms, count, a->terms[at]);
  for (int at = 0; at < b->count; ++at) count = insert(terms, count, b->terms[at]);
  return solve(terms, count, b->first + covey_reach_of(b->terms, b->count) - a->first);
}

/* Two elements meet if one or more steps along a side are undone by steps, either way, along finer
 * sides. Those are counted from their far ends, so that no value is negative. */
covey_sharing covey_sharing_within(const covey_array *array) {
  covey_term sides[COVEY_MAX_RANK];
  int side_count = 0;
  for (int side = 0; side < array->rank; ++side)
    side_count = insert(sides, side_count, term_of(array, side, 1));
  for (int side = 1; side < side_count; ++side) {
    const uint64_t finer = covey_reach_of(sides, side);
    if (sides[side].stride > finer) continue;
    covey_term terms[COVEY_MAX_RANK];
    for (int at = 0; at < side; ++at)
      terms[at] = (covey_term){sides[at].stride, 2 * sides[at].steps};
    const int count = insert(terms, side, (covey_term){sides[side].stride, sides[side].steps - 1});
    const covey_sharing found = solve(terms, count, finer - sides[side].stride);
    if (found != COVEY_APART) return found;
  }
  return COVEY_APART;
}
