/* LoRA for tokens that seldom share an adapter, as in decoding. Nothing is sorted: a token's blocks
 * read its adapter themselves, and the time is that of those reads.
 *
 * In one launch, each block shrinks the whole token and then expands a part of N. Where that would
 * be too much for a block, a first launch shares out the rank, and leaves the result in scratch. */

#include "kernels/lora/common.cuh"

constexpr int THREADS = COVEY_LORA_TOKEN_THREADS, WARPS = THREADS / 32;

template <class Element>
struct Shared {
  alignas(COVEY_RUN_BYTES) Element shrunk[COVEY_LORA_TOKEN_RANK];
  Accumulator<Element> of_warp[COVEY_LORA_TOKEN_RANK];
};

/* Whole words, which the compiler then has no reason to take apart into elements. */
template <class Element, int RUN>
using Bits = typename Run<Element, RUN>::Bits;

template <class Element, int RUN>
DEVICE Bits<Element, RUN> load_or_zeros(bool is_inside, covey_input matrix, int64_t row, int col) {
  if (!is_inside) return {};
  return *reinterpret_cast<const Bits<Element, RUN> *>(
      in_global_memory(static_cast<const Element *>(matrix.data)) + row * matrix.row_stride +
      (RUN == 1 ? col * matrix.col_stride : col));
}

template <class Element, int RUN>
DEVICE Accumulator<Element> add_dot(Accumulator<Element> sum, Bits<Element, RUN> left,
                                    Bits<Element, RUN> right) {
  Run<Element, RUN> one, other;
  memcpy(&one, &left, sizeof left);
  memcpy(&other, &right, sizeof right);
#pragma unroll
  for (int at = 0; at < RUN; ++at) sum += one[at] * other[at];
  return sum;
}

/* The lanes' results add up to the sum of all their runs' products. */
template <class Element, int RUN, int COUNT>
DEVICE Accumulator<Element> share_of_dot(const Bits<Element, RUN> (&left)[COUNT],
                                         const Bits<Element, RUN> (&right)[COUNT]) {
  Accumulator<Element> sums[4] = {};
  if constexpr (is_half<Element> && RUN > 1) {
    /* Each four lanes bring a row and a column to mma, so their sum lies on its diagonal. That
     * takes a tenth of the instructions that widening would. */
    f32 lower[4] = {}; /* Its last eight rows count, and the first eight of `sums`. */
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      const uint32_t rows[] = {left[at].x, left[at].y, left[at].z, left[at].w};
      mma_16x8x16<Element>(sums, rows, right[at].x, right[at].z);
      mma_16x8x16<Element>(lower, rows, right[at].y, right[at].w);
    }
    const int line = lane_index() / 4;
    return line / 2 != lane_index() % 4 ? 0 : (line % 2 ? sums[1] + lower[3] : sums[0] + lower[2]);
  } else {
#pragma unroll
    for (int at = 0; at < COUNT; ++at)
      sums[0] = add_dot<Element, RUN>(sums[0], left[at], right[at]);
    return sums[0];
  }
}

/* The share of one of `threads` threads in a row of a times the token. */
template <class Element, int RUN>
DEVICE Accumulator<Element> partial_dot(const covey_lora_problem &p, covey_input a, int row,
                                        int64_t token, int thread, int threads) {
  constexpr int BATCH = 8;
  const int k = static_cast<int>(p.k), step = threads * RUN;
  Accumulator<Element> sum = 0, total = 0;
#pragma unroll 1
  for (int start = 0; start < k; start += step * BATCH) {
    /* All loads are under way before the first is used. */
    Bits<Element, RUN> weights[BATCH], given[BATCH];
#pragma unroll
    for (int at = 0; at < BATCH; ++at) {
      const int col = start + step * at + thread * RUN;
      weights[at] = load_or_zeros<Element, RUN>(col < k, a, row, col);
      given[at] = load_or_zeros<Element, RUN>(col < k, p.x, token, col);
    }
    sum += share_of_dot<Element, RUN>(weights, given);
    hand_over(sum, total);
  }
  return total;
}

template <class Element>
DEVICE void shrink(const covey_lora_launch &launch, int64_t token, int64_t adapter, int first,
                   Shared<Element> &shared) {
  const covey_lora_problem &p = launch.work.problem;
  const covey_input a = factor_of<Element>(p.lora.a, adapter);
  const int rows = min(launch.cuts.shrink_parts.length, static_cast<int>(p.lora.rank) - first);
  const int warps = launch.cuts.warps_of_dot;
  for (int share = warp_index(); share < rows * warps; share += WARPS) {
    const int row = first + share / warps, thread = share % warps * 32 + lane_index();
    const Accumulator<Element> sum = warp_sum(
        launch.cuts.aligned_shrink
            ? partial_dot<Element, ALIGNED_RUN<Element>>(p, a, row, token, thread, 32 * warps)
            : partial_dot<Element, 1>(p, a, row, token, thread, 32 * warps));
    if (lane_index() == 0) shared.of_warp[share] = sum;
  }
  __syncthreads();
  for (int row = static_cast<int>(threadIdx.x); row < rows; row += THREADS) {
    Accumulator<Element> sum = 0;
    for (int warp = 0; warp < warps; ++warp) sum += shared.of_warp[row * warps + warp];
    if (launch.expands) {
      shared.shrunk[row] = Element(sum);
    } else {
      store_one<Element>(launch.work.rows, token, first + row, sum);
    }
  }
}

template <class Element, int RUN>
DEVICE void expand(const covey_lora_launch &launch, int64_t token, covey_input b, Columns cols,
                   const Element *shrunk) {
  constexpr int COLS = 4, RUNS = 2; /* Whose loads overlap. */
  const covey_lora_problem &p = launch.work.problem;
  const int rank = static_cast<int>(p.lora.rank), lanes = launch.cuts.lanes_of_dot;
  const int lane = cols.thread % lanes, apart = THREADS / lanes;
#pragma unroll 1
  for (int first = cols.first; first < cols.end; first += apart * COLS) {
    const int own = first + cols.thread / lanes;
    Accumulator<Element> sums[COLS] = {};
    Run<Element, 1> bases[COLS] = {};
#pragma unroll
    for (int col = 0; col < COLS; ++col) {
      if (p.base.data && lane == 0 && own + apart * col < cols.end)
        bases[col] = Run<Element, 1>::load(p.base, token, own + apart * col);
    }
#pragma unroll 1
    for (int start = lane * RUN; start < rank; start += lanes * RUN * RUNS) {
      Bits<Element, RUN> weights[RUNS][COLS], given[RUNS] = {};
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        const int at = start + lanes * RUN * run;
        if (at < rank) given[run] = *reinterpret_cast<const Bits<Element, RUN> *>(shrunk + at);
#pragma unroll
        for (int col = 0; col < COLS; ++col)
          weights[run][col] = load_or_zeros<Element, RUN>(at < rank && own + apart * col < cols.end,
                                                          b, own + apart * col, at);
      }
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
#pragma unroll
        for (int col = 0; col < COLS; ++col)
          sums[col] = add_dot<Element, RUN>(sums[col], weights[run][col], given[run]);
      }
    }
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (Accumulator<Element> &sum : sums) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    }
#pragma unroll
    for (int col = 0; col < COLS; ++col) {
      if (lane > 0 || own + apart * col >= cols.end) continue;
      store_one<Element>(p.out, token, own + apart * col,
                         bases[col][0] + static_cast<Accumulator<Element>>(p.scale) * sums[col]);
    }
  }
}

/* Brings the block's part of a dense b into L2 while the shrink runs. */
template <class Element>
DEVICE void prefetch(covey_input b, int64_t rank, Columns cols) {
  constexpr int LINE = 128 / sizeof(Element);
  if (b.col_stride != 1 || b.row_stride != rank) return;
  for (int64_t at = cols.first * rank + int64_t{cols.thread} * LINE; at < cols.end * rank;
       at += int64_t{THREADS} * LINE)
    prefetch_to_l2(static_cast<const Element *>(b.data) + at);
}

template <class Element>
DEVICE void by_token(const covey_lora_launch &launch) {
  __shared__ Shared<Element> shared;
  const covey_lora_problem &p = launch.work.problem;
  const bool shrinks = launch.shrinks, expands = launch.expands;
  const covey_lora_parts parts = expands ? launch.cuts.expand_parts : launch.cuts.shrink_parts;
  const uint32_t token = blockIdx.x / parts.count;
  const int first = static_cast<int>(blockIdx.x % parts.count) * parts.length;
  const Columns cols = {first, min(first + parts.length, static_cast<int>(p.n)),
                        static_cast<int>(threadIdx.x), THREADS};
  /* A first launch lets the second start only once the index is complete. */
  if (shrinks) {
    begin_launch(false);
  } else {
    drop_cached_data();
  }
  const int64_t adapter = covey_adapter_of(&p, token);
  const bool has_adapter = covey_is_adapter(&p, adapter);
  const covey_input b = factor_of<Element>(p.lora.b, has_adapter ? adapter : 0);
  if (expands && has_adapter) prefetch<Element>(b, p.lora.rank, cols);
  if (!shrinks) begin_launch(false);
  if (!has_adapter) {
    if (expands) pass_over<Element, 1>(launch, token, cols);
    return;
  }

  if (shrinks) {
    shrink(launch, token, adapter, expands ? 0 : first, shared);
  } else {
    for (int at = cols.thread; at < p.lora.rank; at += THREADS)
      shared.shrunk[at] = Element(load_one<Element>(covey_input_of(launch.work.rows), token, at));
  }
  if (!expands) return;
  __syncthreads();
  if (launch.cuts.aligned_b) {
    expand<Element, ALIGNED_RUN<Element>>(launch, token, b, cols, shared.shrunk);
  } else {
    expand<Element, 1>(launch, token, b, cols, shared.shrunk);
  }
}

COVEY_KERNELS(DEFINE_LORA_KERNEL)
