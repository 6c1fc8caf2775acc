/* Attention's work on one row of scores. Rows in scratch are padded to whole vectors. */
#ifndef COVEY_CPU_KERNELS_SOFTMAX_H
#define COVEY_CPU_KERNELS_SOFTMAX_H

#include "cpu/kernels/convert.h"
#include "cpu/kernels/exponential.h"
#include "cpu/kernels/lanes.h"
#include "cpu/kernels/scores.h"

/* A NaN score is never the greatest, but its weight makes the total NaN. */
static void weigh(const covey_cpu_score_row *row, covey_cpu_softmax *softmax, void *values,
                  int count) {
  const scoring how = scoring_of(row);
  real *scores = row->products;
  const int keys = row->keys;
  vector peaks = splat((real)softmax->greatest);
  for (int key = 0; key < keys; key += LANES) {
    const vector score =
        where_seen(how, key, score_products(how, load(scores + key)).score, -INFINITY);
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
static void differentiate(const covey_cpu_score_row *row, double lse, double baseline,
                          void *d_scores) {
  scoring how = scoring_of(row);
  if (lse == -INFINITY) how.end = how.first;
  real *weights = row->products, *gradients = d_scores;
  for (int key = 0, keys = row->keys; key < keys; key += LANES) {
    const scored at = score_products(how, load(weights + key));
    const vector weight = exp_of(-greater(splat(0), (real)lse - at.score));
    const vector gradient = weight * (load(gradients + key) - (real)baseline) * at.slope;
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
