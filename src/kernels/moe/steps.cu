/* The kernels of the small steps between moe's products. */

#include "kernels/common/image.cuh"
#include "kernels/common/launch_order.cuh"
#include "kernels/moe/steps.cuh"

/* ---- Steps that copy and add up rows ---- */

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
    const auto weight =
        load_weight<Accumulator<Element>>(step.weights, step.weights_dtype, spot.row, nth);
    Accumulator<Element> weighted[RUN];
#pragma unroll
    for (int at = 0; at < RUN; ++at) weighted[at] = weight * run[at];
    Run<Element, RUN>::rounded(weighted).store(step.to, row, spot.col);
  }
}

/* A weighted sum of rows. A lane looks up one of 32 rows for its whole warp. */
template <class Element, int RUN>
struct RowSum {
  static constexpr int BATCH = 4; /* Rows whose loads overlap. */
  Accumulator<Element> sums[RUN] = {};

  /* Adds the rows of the first `lanes` lanes, in order. Row -1 is left out. */
  DEVICE void add(const covey_step &step, int col, int own_row, Accumulator<Element> own_weight,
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
        const Accumulator<Element> weight = from_lane(own_row >= 0 ? own_weight : 0, first + at);
#pragma unroll
        for (int j = 0; j < RUN; ++j) sums[j] += weight * runs[at][j];
      }
    }
  }

  DEVICE void hand_over_to(RowSum &total) {
#pragma unroll
    for (int at = 0; at < RUN; ++at) hand_over(sums[at], total.sums[at]);
  }

  DEVICE void spoil() {
#pragma unroll
    for (Accumulator<Element> &sum : sums) sum = NAN;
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
  /* A second level for whole runs would cost a resident block: see covey_choose_step. */
  constexpr bool HAS_LEVELS = RUN == 1;
  RowSum<Element, RUN> sum, total;
  for (int first = 0; first < top_k; first += 32) {
    const int nth = min(first + lane_index(), top_k - 1);
    const int row = step.route.rows[spot.row * top_k + nth];
    sum.add(step, spot.col, row < live && first + lane_index() < top_k ? row : -1,
            load_weight<Accumulator<Element>>(step.weights, step.weights_dtype, spot.row, nth),
            top_k - first);
    if (__any_sync(ALL_LANES, row >= live && is_in_doubt(step.route, spot.row, nth))) sum.spoil();
    if constexpr (HAS_LEVELS) sum.hand_over_to(total);
  }
  (HAS_LEVELS ? total : sum).store(step, spot);
}

/* Where the sums of the slab that starts at `row` lie. */
template <class Accum>
DEVICE Accum *slab_sums(const covey_step &step, int row) {
  return reinterpret_cast<Accum *>(in_global_memory(step.route.rows) + row);
}

DEVICE int64_t expert_of_row(const covey_route_problem &route, int row) {
  const uint32_t choice = route.order[row], top_k = route.choices.top_k;
  return covey_chosen(&route.choices, choice / top_k, choice % top_k);
}

/* The rows that a block sums. Those from `slabs_first` to `slabs_end` have been summed in slabs. */
struct SummedRows {
  int first, slabs_first, slabs_end, end;

  static DEVICE SummedRows of_expert(const covey_step_launch &launch, int64_t expert) {
    const int first = covey_first_row(&launch.step.route, expert);
    const int end = launch.step.route.offsets[expert], slab = launch.slab_rows;
    if (slab == 0 || end == COVEY_SPOILED_OFFSET) return {first, end, end, end};
    const int slabs_first = min((first + slab - 1) / slab * slab, end);
    return {first, slabs_first, max(end / slab * slab, slabs_first), end};
  }

  /* None, unless all belong to one expert. */
  static DEVICE SummedRows of_slab(const covey_step_launch &launch, int64_t slab) {
    const covey_route_problem &route = launch.step.route;
    const int first = static_cast<int>(slab) * launch.slab_rows,
              last = first + launch.slab_rows - 1;
    const int64_t expert = expert_of_row(route, first);
    const bool is_whole =
        covey_is_expert(&route.choices, expert) && expert == expert_of_row(route, last);
    return {first, first, first, is_whole ? last + 1 : first};
  }
};

/* A warp's share: a block's warps take turns, at 32 rows or one slab each. */
template <class Element, int RUN>
DEVICE RowSum<Element, RUN> sum_in_warp(const covey_step_launch &launch, SummedRows rows, int col) {
  const covey_step &step = launch.step;
  const auto top_k = static_cast<uint32_t>(step.route.choices.top_k);
  const int skipped = rows.slabs_end - rows.slabs_first, end = rows.end - skipped;
  const int warp = warp_index(); /* A shuffle, so it must come before any lane leaves. */
  RowSum<Element, RUN> sum, total;
  for (int first = rows.first + 32 * warp; first < end; first += COVEY_STEP_THREADS) {
    int row = min(first + lane_index(), end - 1);
    if (row >= rows.slabs_first) row += skipped;
    const uint32_t choice = step.route.order[row];
    const auto weight = load_weight<Accumulator<Element>>(step.weights, step.weights_dtype,
                                                          choice / top_k, choice % top_k);
    if (step.sums_tokens) row = static_cast<int>(choice / top_k);
    sum.add(step, col, first + lane_index() < end ? row : -1, weight, end - first);
    sum.hand_over_to(total);
  }
  if (col >= step.cols) return total;
#pragma unroll 1
  for (int row = rows.slabs_first + launch.slab_rows * warp; row < rows.slabs_end;
       row += launch.slab_rows * COVEY_STEP_WARPS) {
#pragma unroll
    for (int at = 0; at < RUN; ++at)
      sum.sums[at] += slab_sums<Accumulator<Element>>(step, row)[col + at];
    sum.hand_over_to(total);
  }
  return total;
}

/* A block has one piece of an expert's sums, or of a slab's. */
template <class Element, int RUN>
DEVICE void sum_rows(const covey_step_launch &launch) {
  __shared__ Accumulator<Element> of_warp[COVEY_STEP_WARPS][RUN][32];
  const covey_step &step = launch.step;
  const Spot spot = spot_of<RUN>(launch, blockIdx.x);
  const SummedRows rows = launch.sums_slabs ? SummedRows::of_slab(launch, spot.row)
                                            : SummedRows::of_expert(launch, spot.row);
  if (launch.sums_slabs && rows.end == rows.first) return;
  const int warp = warp_index(), lane = lane_index();
  auto sum = sum_in_warp<Element, RUN>(launch, rows, spot.col);
#pragma unroll
  for (int at = 0; at < RUN; ++at) of_warp[warp][at][lane] = sum.sums[at];
  __syncthreads();
  if (warp > 0 || spot.col >= step.cols) return;
#pragma unroll
  for (int at = RUN; at < COVEY_STEP_WARPS * RUN; ++at)
    sum.sums[at % RUN] += of_warp[at / RUN][at % RUN][lane];
  if (launch.sums_slabs) {
#pragma unroll
    for (int at = 0; at < RUN; ++at)
      slab_sums<Accumulator<Element>>(step, rows.first)[spot.col + at] = sum.sums[at];
    return;
  }
  if (rows.end == COVEY_SPOILED_OFFSET) sum.spoil();
  sum.store(step, spot);
}

/* ---- The activation and its gradients ---- */

template <class Element, int RUN>
DEVICE void activate(const covey_step_launch &launch) {
  const covey_step &step = launch.step;
  const Spot spot = spot_of<RUN>(launch, warp_number());
  if (spot.row >= covey_live_rows(&step.route) || spot.col >= step.cols) return;
  GateAndUp<Element, RUN>::load(step, spot.row, spot.col)
      .activated(step.gate)
      .store(step.to, spot.row, spot.col);
}

/* A run of d_activated, which may be wider than Element: see covey_d_activated_dtype. */
template <class Element, int RUN>
struct ActivatedGradient {
  using Stored = cuda::std::conditional_t<has_short_range<Element>, Accumulator<Element>, Element>;
  static constexpr int LENGTH = RUN == 1 ? 1 : ALIGNED_RUN<Stored>;
  Run<Stored, LENGTH> parts[RUN / LENGTH] = {};

  DEVICE ActivatedGradient(covey_input from, int64_t row, int col) {
    if (!from.data) return;
#pragma unroll
    for (int at = 0; at < RUN; at += LENGTH)
      parts[at / LENGTH] = Run<Stored, LENGTH>::load(from, row, col + at);
  }

  DEVICE Accumulator<Element> operator[](int at) const { return parts[at / LENGTH][at % LENGTH]; }
};

/* Returns the run's part of the routing weight's gradient. */
template <class Element, int RUN>
DEVICE Accumulator<Element> activate_run_backward(const covey_step &step, int64_t row, int col,
                                                  Accumulator<Element> weight) {
  using Part = Run<Element, RUN>;
  const covey_step_gradients &g = step.gradients;
  auto both = GateAndUp<Element, RUN>::load(step, row, col);
  const ActivatedGradient<Element, RUN> given(g.d_activated, row, col);
  Accumulator<Element> weighted[RUN], d_weight = 0;
  with_gate(step.gate, [&](covey_activation activation, covey_gate_clamp clamp) {
#pragma unroll
    for (int at = 0; at < RUN; ++at) {
      const Accumulator<Element> activated =
          differentiate_gated(activation, clamp, weight * given[at], both.gate[at], both.up[at]);
      d_weight += given[at] * activated;
      weighted[at] = weight * activated;
    }
  });
  if (g.weighted.data) Part::rounded(weighted).store(g.weighted, row, col);
  if (step.to.data) both.store(step, row, col);
  return d_weight;
}

/* A warp has a whole row, over which it sums the routing weight's gradient. */
template <class Element, int RUN>
DEVICE void activate_backward(const covey_step_launch &launch) {
  const covey_step &step = launch.step;
  const covey_step_gradients &g = step.gradients;
  const int64_t row = warp_number();
  if (row >= covey_choice_count(&step.route.choices)) return;
  const uint32_t choice = step.route.order[row], top_k = step.route.choices.top_k;
  uint32_t token = choice / top_k, nth = choice % top_k;
  Accumulator<Element> d_weight = 0;
  if (row < covey_live_rows(&step.route)) {
    const auto weight =
        load_weight<Accumulator<Element>>(step.weights, step.weights_dtype, token, nth);
    Accumulator<Element> part = 0;
#pragma unroll 1
    for (int col = lane_index() * RUN; col < step.cols; col += 32 * RUN) {
      part += activate_run_backward<Element, RUN>(step, row, col, weight);
      /* 16-bit factors hide what a lane's 65,536 runs can lose, and leave no register. */
      if constexpr (sizeof(Element) > 2) hand_over(part, d_weight);
    }
    hand_over(part, d_weight);
    /* Found again, since the loop has no registers for them. */
    const uint32_t again = step.route.order[row];
    token = again / top_k, nth = again % top_k;
    const int64_t expert = g.hidden_size ? covey_chosen(&step.route.choices, token, nth) : 0;
    for (int col = lane_index(); col < g.hidden_size; col += 32) {
      part += load_one<Element>(g.d_out, token, col) * load_one<Element>(g.down_bias, expert, col);
      hand_over(part, d_weight);
    }
  } else {
    if (is_in_doubt(step.route, token, nth)) d_weight = NAN;
    GateAndUp<Element, RUN> both;
#pragma unroll
    for (int at = 0; at < RUN; ++at) both.gate[at] = both.up[at] = d_weight;
    for (int col = lane_index() * RUN; col < step.cols && step.to.data; col += 32 * RUN)
      both.store(step, row, col);
  }
  d_weight = warp_sum(d_weight);
  if (g.d_weights.data && lane_index() == 0)
    store_weight(g.d_weights, step.weights_dtype, token, nth, d_weight);
}

/* ---- The kernels ---- */

/* Blocks on a multiprocessor. More hide memory's latency better, but leave fewer registers. */
template <class Element>
constexpr int least_blocks(covey_step_kind kind) {
  if (sizeof(Element) == 8) return 2;
  return kind == COVEY_ACTIVATE ? 6 : 4;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `function` names a template */
#define DEFINE_KERNEL(family, variant, threads, shared, bytes, function)                           \
  extern "C" __global__ void __launch_bounds__(threads,                                            \
                                               least_blocks<COVEY_ELEMENT>(COVEY_##variant))       \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ covey_step_launch launch) {            \
    begin_launch(false);                                                                           \
    if (launch.is_aligned) {                                                                       \
      function<COVEY_ELEMENT, ALIGNED_RUN<COVEY_ELEMENT>>(launch);                                 \
    } else {                                                                                       \
      function<COVEY_ELEMENT, 1>(launch);                                                          \
    }                                                                                              \
  }
/* NOLINTEND(bugprone-macro-parentheses) */

COVEY_KERNELS(DEFINE_KERNEL)
