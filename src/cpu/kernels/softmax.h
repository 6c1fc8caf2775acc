/* Attention's work on one row of scores. Rows in scratch are padded to whole vectors. */
#ifndef COVEY_CPU_KERNELS_SOFTMAX_H
#define COVEY_CPU_KERNELS_SOFTMAX_H

#include "cpu/kernels/convert.h"
#include "cpu/kernels/exponential.h"
#include "cpu/kernels/fold.h"

/* A row's settings, in the kernels' own types. */
typedef struct scoring {
  int first, end; /* The keys that are seen, within the block. */
  real factor, softcap;
} scoring;

INLINE scoring scoring_of(const covey_cpu_scores *row) {
  const int first = covey_clamped(row->seen.first, row->keys),
            end = covey_clamped(row->seen.end, row->keys);
  return (scoring){first, end < first ? first : end,
                   (real)(row->softcap > 0 ? row->scale / row->softcap : row->scale),
                   (real)row->softcap};
}

/* x for those of the keys from `key` on that are seen. */
INLINE vector where_seen(scoring how, int key, vector x, real otherwise) {
  if (key >= how.first && key + LANES <= how.end) return x;
  const words seen =
      (words)(lane_numbers() + (word)(key - how.first) < (word)(how.end - how.first));
  return choose(seen, x, splat(otherwise));
}

/* A NaN score is never the greatest, but its weight makes the total NaN. */
static void weigh(const covey_cpu_scores *row, covey_cpu_softmax *softmax, void *values,
                  int count) {
  const scoring how = scoring_of(row);
  real *scores = row->products;
  const int keys = row->keys;
  vector peaks = splat((real)softmax->greatest);
  for (int key = 0; key < keys; key += LANES) {
    vector score = load(scores + key) * how.factor;
    if (how.softcap > 0) score = tanh_of(score) * how.softcap;
    score = where_seen(how, key, score, -INFINITY);
    store(scores + key, score);
    peaks = greater(score, peaks);
  }

  const real greatest = greatest_of_lanes(peaks);
  if (greatest > softmax->greatest && softmax->greatest != -INFINITY) {
    const vector shrink = exp_of(splat((real)softmax->greatest - greatest));
    softmax->total *= shrink[0];
    for (int at = 0; at < count; at += LANES)
      store((real *)values + at, load((real *)values + at) * shrink);
  }
  softmax->greatest = greatest;

  /* While all scores are -infinity, so that each weighs 0, any origin will do. */
  const real origin = greatest == -INFINITY ? 0 : greatest;
  vector totals = splat(0);
  for (int key = 0; key < keys; key += LANES) {
    const vector weights = exp_of(load(scores + key) - origin);
    store(scores + key, weights);
    totals += weights;
  }
  softmax->total += sum_of_lanes(totals);
}

/* Scores are rounded as they were for lse, however large both are. One that is still above it, as
 * when lse comes from another kernel, weighs 1. */
static void differentiate(const covey_cpu_scores *row, double lse, double baseline,
                          void *d_scores) {
  scoring how = scoring_of(row);
  if (lse == -INFINITY) how.end = how.first;
  real *weights = row->products, *gradients = d_scores;
  const real scale = (real)row->scale;
  for (int key = 0, keys = row->keys; key < keys; key += LANES) {
    vector score = load(weights + key) * how.factor, slope = splat(scale);
    if (how.softcap > 0) {
      const vector saturation = tanh_of(score);
      score = saturation * how.softcap;
      slope *= (1 - saturation) * (1 + saturation);
    }
    const vector weight = exp_of(-greater(splat(0), (real)lse - score));
    const vector gradient = weight * (load(gradients + key) - (real)baseline) * slope;
    store(weights + key, where_seen(how, key, weight, 0));
    store(gradients + key, where_seen(how, key, gradient, 0));
  }
}

static double dot(const covey_cpu_matrix *x, const covey_cpu_matrix *y, int count) {
  vector sums = splat(0);
  for (int at = 0; at < count; at += LANES) {
    const int lanes = lanes_within(count - at);
    sums = multiply_add(read_row(x, 0, at, lanes), read_row(y, 0, at, lanes), sums);
  }
  return sum_of_lanes(sums);
}

#endif
