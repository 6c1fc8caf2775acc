/* The steps that copy and add up rows. */
#pragma once

#include "kernels/layer/run.cuh"

/* A thread's run: its warp has one piece of a row. */
struct Spot {
  int64_t row;
  int col;
};

template <int RUN>
DEVICE Spot spot_of(const covey_step_launch &launch, int64_t piece) {
  const int64_t row = piece / launch.pieces;
  return {row, (static_cast<int>(piece - row * launch.pieces) * 32 + lane_index()) * RUN};
}

/* By token, so that each is read once. */
template <class Element, int RUN>
DEVICE void gather(const covey_step_launch &launch) {
  const covey_step &step = launch.step;
  const Spot spot = spot_of<RUN>(launch, warp_number());
  if (spot.row >= step.route.choices.tokens || spot.col >= step.cols) return;
  const auto run = Run<Element, RUN>::load(step.from, spot.row, spot.col);
  const int live = covey_live_rows(&step.route), top_k = static_cast<int>(step.route.choices.top_k);
  const int32_t *rows = step.route.rows + spot.row * top_k;
  for (int nth = 0; nth < top_k; ++nth) {
    const int row = rows[nth];
    if (row >= live) continue;
    if (!step.weights.data) {
      run.store(step.to, row, spot.col);
      continue;
    }
    const auto weight = load_weight<Real<Element>>(step.weights, step.weights_dtype, spot.row, nth);
    Real<Element> weighted[RUN];
#pragma unroll
    for (int at = 0; at < RUN; ++at) weighted[at] = weight * run[at];
    Run<Element, RUN>::rounded(weighted).store(step.to, row, spot.col);
  }
}

/* A weighted sum of rows. A lane looks up one of 32 rows for its whole warp. */
template <class Element, int RUN>
struct RowSum {
  static constexpr int BATCH = 4; /* Rows whose loads overlap. */
  Real<Element> sums[RUN] = {};

  /* Adds the rows of the first `lanes` lanes, in order. Row -1 is left out. */
  DEVICE void add(const covey_step &step, int col, int own_row, Real<Element> own_weight,
                  int lanes) {
#pragma unroll 1
    for (int first = 0; first < min(lanes, 32); first += BATCH) {
      Run<Element, RUN> runs[BATCH] = {};
#pragma unroll
      for (int at = 0; at < BATCH; ++at) {
        const int row = from_lane(own_row, first + at);
        if (row >= 0 && col < step.cols) runs[at] = Run<Element, RUN>::load(step.from, row, col);
      }
#pragma unroll
      for (int at = 0; at < BATCH; ++at) {
        const Real<Element> weight = from_lane(own_row >= 0 ? own_weight : 0, first + at);
#pragma unroll
        for (int j = 0; j < RUN; ++j) sums[j] += weight * runs[at][j];
      }
    }
  }

  DEVICE void spoil() {
#pragma unroll
    for (Real<Element> &sum : sums) sum = NAN;
  }

  DEVICE void store(const covey_step &step, Spot spot) const {
    if (spot.col < step.cols) Run<Element, RUN>::rounded(sums).store(step.to, spot.row, spot.col);
  }
};

template <class Element, int RUN>
DEVICE void combine(const covey_step_launch &launch) {
  const covey_step &step = launch.step;
  const Spot spot = spot_of<RUN>(launch, warp_number());
  if (spot.row >= step.route.choices.tokens) return;
  const int live = covey_live_rows(&step.route), top_k = static_cast<int>(step.route.choices.top_k);
  RowSum<Element, RUN> sum;
  for (int first = 0; first < top_k; first += 32) {
    const int nth = min(first + lane_index(), top_k - 1);
    const int row = step.route.rows[spot.row * top_k + nth];
    sum.add(step, spot.col, row < live && first + lane_index() < top_k ? row : -1,
            load_weight<Real<Element>>(step.weights, step.weights_dtype, spot.row, nth),
            top_k - first);
    if (__any_sync(ALL_LANES, row >= live && is_in_doubt(step.route, spot.row, nth))) sum.spoil();
  }
  sum.store(step, spot);
}

/* A block has one piece of an expert's row. Its warps take that expert's rows in turn. */
template <class Element, int RUN>
DEVICE void sum_rows(const covey_step_launch &launch) {
  __shared__ Real<Element> of_warp[COVEY_STEP_WARPS][RUN][32];
  const covey_step &step = launch.step;
  const Spot spot = spot_of<RUN>(launch, blockIdx.x);
  const int end = step.route.offsets[spot.row], warp = warp_index(), lane = lane_index();
  const auto top_k = static_cast<uint32_t>(step.route.choices.top_k);
  RowSum<Element, RUN> sum;
  for (int first = covey_first_row(&step.route, spot.row) + 32 * warp; first < end;
       first += COVEY_STEP_THREADS) {
    const uint32_t choice = step.route.order[min(first + lane, end - 1)];
    const auto weight = load_weight<Real<Element>>(step.weights, step.weights_dtype, choice / top_k,
                                                   choice % top_k);
    sum.add(step, spot.col, first + lane < end ? first + lane : -1, weight, end - first);
  }
#pragma unroll
  for (int at = 0; at < RUN; ++at) of_warp[warp][at][lane] = sum.sums[at];
  __syncthreads();
  if (warp > 0) return;
#pragma unroll
  for (int at = RUN; at < COVEY_STEP_WARPS * RUN; ++at)
    sum.sums[at % RUN] += of_warp[at / RUN][at % RUN][lane];
  if (end == COVEY_SPOILED_OFFSET) sum.spoil();
  sum.store(step, spot);
}
