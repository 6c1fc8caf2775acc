/* The kernels of few_tokens.cu, for a quantised stack. Decoding one weight at a time would take
 * longer than reading it. So a block has 16 lines of an expert's weights, which its warps decode in
 * pairs, straight from global memory, and multiply on the tensor cores. */

#include "kernels/common/faults.cuh"
#include "kernels/common/image.cuh"
#include "kernels/common/launch_order.cuh"
#include "kernels/gemm/line_decoder.cuh"
#include "kernels/moe/common.cuh"

namespace {

constexpr int LINES = COVEY_FEW_LINES, STEP = 128;

/* A warp's share of one row's projection: every `parts`-th step of K, from step `part` on. A lane
 * has two of the 16 columns, and all eight columns of the tensor cores' B are the same row. */
template <class Element>
struct Projection {
  const covey_quantized &b;
  uint32_t expert, cols[2];
  int32_t length;
  int part, parts;

  DEVICE int32_t first_k() const { return STEP * part + lane_index() % 4 * 32; }

  DEVICE const uint8_t *codes_at(int32_t k, int line) const {
    return covey_byte_at(&b, expert, k, cols[line]);
  }

  /* How far ahead weights are fetched into L2, which can hold that much for all resident blocks. */
  DEVICE int32_t lead() const { return (4 * STEP << b.pairs_rows) * parts; }

  DEVICE void prefetch_first_steps() const {
#pragma unroll 1
    for (int32_t k = first_k(); k < min(length, lead()); k += STEP * parts) {
#pragma unroll
      for (int line = 0; line < 2; ++line) {
        prefetch_to_l2(codes_at(k, line));
        prefetch_to_l2(covey_scale_address(&b.scales, expert, k, cols[line]));
      }
    }
  }

  /* Writes the 16 sums. */
  DEVICE void multiply(const Element *row, f32 *sums) const {
    f32 totals[2] = {};
    with_format(covey_line_format_of(&b, ElementTraits<Element>::DTYPE),
                [&](auto format) { add_up<decltype(format)::value>(row, totals); });
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      if (lane_index() % 4 == 0)
        sums[lane_index() / 4 + 8 * line] =
            totals[line] * GlobalScale(b, expert, cols[line]).of_sums;
    }
  }

private:
  template <covey_line_format FORMAT>
  DEVICE void add_up(const Element *row, f32 (&totals)[2]) const {
    using Decoder = LineDecoder<Element, FORMAT>;
    using Run = cuda::std::remove_extent_t<typename Decoder::Codes>;
    const Run *const starts[2] = {reinterpret_cast<const Run *>(in_global_memory(codes_at(0, 0))),
                                  reinterpret_cast<const Run *>(in_global_memory(codes_at(0, 1)))};
    int32_t k = first_k();
    Decoder decoder(b, expert, b.scales.data + expert * b.scales.group_bytes, cols, length);
    decoder.load_scales(k);
    f32 accum[4] = {};
#pragma unroll 1
    for (int32_t left = length - STEP * part; left > 0; left -= STEP * parts, k += STEP * parts) {
      Run codes[2];
#pragma unroll
      for (int line = 0; line < 2; ++line) {
        /* Past the end of K they repeat the last run, which meets zeros. */
        const Run *own = starts[line] + static_cast<uint32_t>(min(k, length - 32)) / 32;
        codes[line] = *own;
        if (k + lead() < length) prefetch_to_l2(own + lead() / 32);
      }
      decoder.use_scales(k);
      decoder.load_scales(k + STEP * parts);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint4 runs[2] = {};
#pragma unroll
        for (int at = 0; at < 2; ++at) {
          if (k < length)
            runs[at] = reinterpret_cast<const uint4 *>(in_global_memory(row + k))[2 * half + at];
        }
        WeightFragments weights;
        decoder.template decode<1>(codes, half, &weights);
        __syncwarp();
#pragma unroll
        for (int at = 0; at < 2; ++at) {
          uint32_t pairs[4];
          pair_like_weights(runs[at], pairs);
          mma_16x8x16<Element>(accum, weights[2 * at], pairs[0], pairs[1]);
          mma_16x8x16<Element>(accum, weights[2 * at + 1], pairs[2], pairs[3]);
        }
      }
      hand_over(accum[0], totals[0]);
      hand_over(accum[2], totals[1]);
    }
  }
};

/* A column's parts in order and its bias, rounded as a product's result is. */
template <class Element>
DEVICE f32 finished(const f32 (*sums)[LINES], int parts, int line, covey_input bias, int64_t expert,
                    int64_t col) {
  f32 total = 0;
  for (int part = 0; part < parts; ++part) total += sums[part][line];
  return f32(Element(total + (bias.data ? load_one<Element>(bias, expert, col) : 0)));
}

/* A block has one choice, and 16 of its outputs, or the gates and the ups of 8. */
template <class Element>
DEVICE void few_up(const covey_few_launch &launch) {
  __shared__ f32 sums[COVEY_STEP_WARPS][LINES];
  const covey_fused_moe &moe = launch.moe;
  const covey_experts_problem &p = moe.problem;
  const covey_gating gating = moe.gate.gating;
  const bool has_up = gating != COVEY_GATE_NONE;
  const uint32_t width = p.width, top_k = p.choices.top_k, outputs = LINES >> has_up;
  const uint32_t blocks = (width + outputs - 1) / outputs, choice = blockIdx.x / blocks;
  const uint32_t first = blockIdx.x % blocks * outputs, token = choice / top_k;
  /* Lines past the last output repeat it. */
  const auto col_of = [&](uint32_t line) {
    const uint32_t output = min(first + line % outputs, width - 1);
    return static_cast<uint32_t>(line < outputs ? covey_gate_col(gating, output)
                                                : covey_up_col(gating, output, width));
  };
  const int warp = warp_index();
  begin_launch(false);

  const int64_t expert = covey_chosen(&p.choices, token, choice % top_k);
  if (covey_is_bad_choice(&p.choices, expert) && first == 0 && threadIdx.x == 0)
    report_fault(launch.error_flag, covey_fault_report(choice, COVEY_FAULT_CHOICE));
  if (!covey_is_expert(&p.choices, expert)) return;
  const Projection<Element> projection = {moe.gate_up,
                                          static_cast<uint32_t>(expert),
                                          {col_of(lane_index() / 4), col_of(lane_index() / 4 + 8)},
                                          static_cast<int32_t>(p.hidden_size),
                                          warp,
                                          COVEY_FEW_UP_WARPS};
  projection.prefetch_first_steps();
  projection.multiply(static_cast<const Element *>(p.hidden.data) + token * p.hidden.row_stride,
                      sums[warp]);
  __syncthreads();
  if (threadIdx.x >= outputs || first + threadIdx.x >= width) return;
  const auto projected = [&](uint32_t line) {
    return finished<Element>(sums, COVEY_FEW_UP_WARPS, line, p.gate_up_bias, expert, col_of(line));
  };
  store_one<Element>(moe.activated, choice, first + threadIdx.x,
                     activate_gated(moe.gate.activation, moe.gate.clamp, projected(threadIdx.x),
                                    has_up ? projected(threadIdx.x + outputs) : 1));
}

/* A block has 16 elements of a token's output. Its warps share out the choices, and then K. */
template <class Element>
DEVICE void few_down(const covey_few_launch &launch) {
  __shared__ f32 sums[COVEY_MOST_FEW_CHOICES][LINES];
  const covey_fused_moe &moe = launch.moe;
  const covey_experts_problem &p = moe.problem;
  const uint32_t cols = p.hidden_size, blocks = (cols + LINES - 1) / LINES;
  const uint32_t token = blockIdx.x / blocks, first = blockIdx.x % blocks * LINES;
  const int top_k = static_cast<int>(p.choices.top_k), warp = warp_index();
  const int parts = COVEY_STEP_WARPS / covey_warps_of_sum(top_k);
  const auto col_of = [&](uint32_t line) { return min(first + line, cols - 1); };
  const auto with_projection = [&](int job, auto work) {
    const int64_t expert = covey_chosen(&p.choices, token, job / parts);
    if (!covey_is_expert(&p.choices, expert)) return;
    work(Projection<Element>{moe.down,
                             static_cast<uint32_t>(expert),
                             {col_of(lane_index() / 4), col_of(lane_index() / 4 + 8)},
                             static_cast<int32_t>(p.width),
                             job % parts,
                             parts});
  };
  /* The first launch let this one start only after the choices were complete. */
  drop_cached_data();
  if (warp < top_k * parts)
    with_projection(warp, [](const auto &projection) { projection.prefetch_first_steps(); });
  begin_launch(false);

#pragma unroll 1
  for (int job = warp; job < top_k * parts; job += COVEY_STEP_WARPS) {
    const auto *row = static_cast<const Element *>(moe.activated.data) +
                      (token * top_k + job / parts) * moe.activated.row_stride;
    with_projection(job, [&](const auto &projection) { projection.multiply(row, sums[job]); });
  }
  __syncthreads();
  /* Each term takes the place of its first part. */
  const int line = static_cast<int>(threadIdx.x % LINES);
  for (int nth = static_cast<int>(threadIdx.x / LINES); nth < top_k;
       nth += COVEY_STEP_THREADS / LINES) {
    const int64_t expert = covey_chosen(&p.choices, token, nth);
    f32 term = covey_is_bad_choice(&p.choices, expert) ? NAN : 0;
    if (covey_is_expert(&p.choices, expert)) {
      term = load_weight<f32>(p.weights, moe.weights_dtype, token, nth) *
             finished<Element>(sums + nth * parts, parts, line, p.down_bias, expert, col_of(line));
    }
    sums[nth * parts][line] = term;
  }
  __syncthreads();
  if (threadIdx.x >= LINES || first + line >= cols) return;
  f32 total = 0;
  for (int nth = 0; nth < top_k; ++nth) total += sums[nth * parts][line];
  store_one<Element>(p.out, token, first + line, total);
}

} // namespace

/* NOLINTBEGIN(bugprone-macro-parentheses): `function` names a template */
#define DEFINE_KERNEL(family, variant, threads, shared, bytes, function)                           \
  extern "C" __global__ void __launch_bounds__(threads, (threads) == 128 ? 6 : 2)                  \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ covey_few_launch launch) {             \
    function<COVEY_ELEMENT>(launch);                                                               \
  }
/* NOLINTEND(bugprone-macro-parentheses) */

COVEY_KERNELS(DEFINE_KERNEL)
