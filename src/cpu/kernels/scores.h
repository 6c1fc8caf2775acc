/* How the CPU applies a covey_scores, to a vector of one row's products at a time. */
#ifndef COVEY_CPU_KERNELS_SCORES_H
#define COVEY_CPU_KERNELS_SCORES_H

#include "cpu/kernels/exponential.h"

/* A row's settings, in the kernels' own types. */
typedef struct scoring {
  int first, end; /* The keys that are seen, within the block. */
  real scale, factor, softcap;
} scoring;

INLINE scoring scoring_of(const covey_cpu_score_row *row) {
  const int first = covey_clamped(row->seen.first, row->keys),
            end = covey_clamped(row->seen.end, row->keys);
  const double softcap = row->scores->softcap;
  return (scoring){first, end < first ? first : end, (real)row->scale,
                   (real)(softcap > 0 ? row->scale / softcap : row->scale), (real)softcap};
}

/* x for those of the keys from `key` on that are seen. */
INLINE vector where_seen(scoring how, int key, vector x, real otherwise) {
  if (key >= how.first && key + LANES <= how.end) return x;
  const words seen =
      (words)(lane_numbers() + (word)(key - how.first) < (word)(how.end - how.first));
  return choose(seen, x, splat(otherwise));
}

typedef struct scored {
  vector score;
  vector slope; /* The score's derivative by its product. */
} scored;

/* Both passes call this, so they round a score alike. It hides no key. */
INLINE scored score_products(scoring how, vector products) {
  scored result = {products * how.factor, splat(how.scale)};
  if (how.softcap > 0) {
    const vector saturation = tanh_of(result.score);
    result.score = saturation * how.softcap;
    result.slope *= (1 - saturation) * (1 + saturation);
  }
  return result;
}

#endif
