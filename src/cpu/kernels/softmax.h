/* Attention's work on one row of scores. Rows in scratch are padded to whole vectors. */
#ifndef COVEY_CPU_KERNELS_SOFTMAX_H
#define COVEY_CPU_KERNELS_SOFTMAX_H

#include "cpu/kernels/convert.h"
#include "cpu/kernels/exponential.h"
#include "cpu/kernels/lanes.h"
#include "cpu/kernels/scores.h"

/* A NaN score is never the greatest, but its weight makes the total NaN. */
INLINE void weigh_as(scoring how, const covey_cpu_score_row *row, covey_cpu_softmax *softmax,
                     void *values, int count) {
  real *scores = row->products;
  const int keys = row->keys;
  vector peaks = splat((real)softmax->greatest);
  for (int key = 0; key < keys; key += LANES) {
    const vector score =
        where_seen(how, key, score_products(how, key, load(scores + key)).score, -INFINITY);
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
    store(scores + key, after_dropout(how, key, weights));
    totals += weights;
  }
  softmax->total += sum_of_lanes(totals);
}

/* Apart, so that plain attention pays nothing for the room. */
__attribute__((noinline)) static void
weigh_changed(const covey_cpu_score_row *row, covey_cpu_softmax *softmax, void *values, int count) {
  changes_room room;
  weigh_as(scoring_of(row, &room), row, softmax, values, count);
}

static void weigh(const covey_cpu_score_row *row, covey_cpu_softmax *softmax, void *values,
                  int count) {
  if (row->changes) {
    weigh_changed(row, softmax, values, count);
  } else {
    weigh_as(scoring_of(row, NULL), row, softmax, values, count);
  }
}

/* Scores are rounded as they were for lse, however large both are. One that is still above it, as
 * when lse comes from another kernel, weighs 1. */
INLINE void differentiate_as(scoring how, const covey_cpu_score_row *row,
                             const covey_cpu_row_terms *terms, covey_cpu_variable by,
                             real *gradients) {
  const real lse = (real)terms->lse, remainder = (real)terms->remainder,
             baseline = (real)terms->baseline;
  if (lse == -INFINITY) how.end = how.first;
  real *weights = row->products;
  for (int key = 0, keys = row->keys; key < keys; key += LANES) {
    const scored at = score_products(how, key, load(weights + key));
    const vector weight = exp_of(-greater(splat(0), (lse - at.score) + remainder));
    vector gradient = weight * (after_dropout(how, key, load(gradients + key)) - baseline);
    if (by == COVEY_CPU_BY_PRODUCT) gradient *= at.slope;
    store(weights + key, where_seen(how, key, after_dropout(how, key, weight), 0));
    store(gradients + key, where_seen(how, key, gradient, 0));
  }
}

__attribute__((noinline)) static void differentiate_changed(const covey_cpu_score_row *row,
                                                            const covey_cpu_row_terms *terms,
                                                            covey_cpu_variable by, void *d_scores) {
  changes_room room;
  differentiate_as(scoring_of(row, &room), row, terms, by, d_scores);
}

/* Only a bias, which is a change, has its gradient taken by the score. */
static void differentiate(const covey_cpu_score_row *row, const covey_cpu_row_terms *terms,
                          covey_cpu_variable by, void *d_scores) {
  if (row->changes) {
    differentiate_changed(row, terms, by, d_scores);
  } else {
    differentiate_as(scoring_of(row, NULL), row, terms, COVEY_CPU_BY_PRODUCT, d_scores);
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
