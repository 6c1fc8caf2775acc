/* The whole moe layer for a few tokens, in two launches. Its time is that of reading the weights,
 * so each warp simply works out one dot product, and a block puts its warps' together.
 *
 * Each kernel comes for a plain stack and, with IS_QUANTIZED, for a quantised one. */

#include "kernels/common/faults.cuh"
#include "kernels/common/image.cuh"
#include "kernels/common/launch_order.cuh"
#include "kernels/gemm/decode.cuh"
#include "kernels/moe/common.cuh"

template <class Element>
DEVICE covey_input matrix_of(covey_stack_input stack, int64_t expert) {
  return {static_cast<const Element *>(stack.data) + expert * stack.expert_stride, stack.row_stride,
          1};
}

/* Adds to `sum` a run of weights times the elements of `from` that start at (row, first). */
template <class Element, covey_element ELEMENT>
DEVICE void add_quantized_run(const uint32_t *words, f32 scale, covey_input from, int64_t row,
                              int first, f32 &sum) {
  constexpr int PART = ALIGNED_RUN<Element>, IN_WORD = 32 / covey_element_bits(ELEMENT);
  /* Scaling the run's sum is cheaper, but with bf16's range the unscaled sum could overflow. */
  const f32 of_weights = is_f16<Element> ? 1 : scale, of_sum = is_f16<Element> ? scale : 1;
  f32 own = 0;
#pragma unroll
  for (int start = 0; start < COVEY_QUANTIZED_RUN; start += PART) {
    const auto given = Run<Element, PART>::load(from, row, first + start);
#pragma unroll
    for (int j = 0; j < PART; j += 2) {
      const float2 two = decode_two<ELEMENT>(words[(start + j) / IN_WORD], (start + j) % IN_WORD);
      own += two.x * of_weights * given[j];
      own += two.y * of_weights * given[j + 1];
    }
  }
  sum += own * of_sum;
}

/* A lane's part in the product of row `col` of an expert's weights and one row of `from`. */
template <class Element, covey_element ELEMENT>
DEVICE f32 quantized_part(const covey_quantized &weights, int64_t expert, int32_t col,
                          covey_input from, int64_t row, int32_t length) {
  constexpr int RUN = COVEY_QUANTIZED_RUN, BATCH = 4;
  using Words = AlignedArray<uint32_t, RUN * covey_element_bits(ELEMENT) / 32>;
  const auto *runs =
      reinterpret_cast<const Words *>(in_global_memory(covey_byte_at(&weights, expert, col, 0)));
  f32 sum = 0, total = 0;
#pragma unroll 1
  for (int first = lane_index() * RUN; first < length; first += 32 * RUN * BATCH) {
    /* Past the end they repeat the last run, so that no branch comes between the loads. */
    const auto start_of = [&](int at) { return min(first + 32 * RUN * at, length - RUN); };
    Words words[BATCH];
#pragma unroll
    for (int at = 0; at < BATCH; ++at) words[at] = runs[start_of(at) / RUN];
    const auto scales =
        load_scales<BATCH>(weights, expert, [&](int at) { return int2{col, start_of(at)}; });
#pragma unroll
    for (int at = 0; at < BATCH; ++at) {
      if (first + 32 * RUN * at >= length) break;
      add_quantized_run<Element, ELEMENT>(words[at].values, scales.values[at], from, row,
                                          first + 32 * RUN * at, sum);
    }
    hand_over(sum, total);
  }
  return total;
}

/* Element `col` of an expert's projection of one row, rounded as a product's result is. */
template <class Element>
DEVICE Accumulator<Element> project(covey_stack_input weights, covey_input bias, int64_t expert,
                                    int64_t col, covey_input from, int64_t row, int64_t length) {
  constexpr int RUN = ALIGNED_RUN<Element>, BATCH = 4;
  using Part = Run<Element, RUN>;
  const covey_input matrix = matrix_of<Element>(weights, expert);
  const Accumulator<Element> addend = bias.data ? load_one<Element>(bias, expert, col) : 0;
  Accumulator<Element> sum = 0, total = 0;
#pragma unroll 1
  for (int first = lane_index() * RUN; first < length; first += 32 * RUN * BATCH) {
    /* All loads from main memory are under way before the first is used. */
    Part parts[BATCH] = {};
#pragma unroll
    for (int at = 0; at < BATCH; ++at)
      if (first + 32 * RUN * at < length)
        parts[at] = Part::load(matrix, col, first + 32 * RUN * at);
#pragma unroll
    for (int at = 0; at < BATCH; ++at) {
      if (first + 32 * RUN * at >= length) break;
      const Part given = Part::load(from, row, first + 32 * RUN * at);
#pragma unroll
      for (int j = 0; j < RUN; ++j) sum += parts[at][j] * given[j];
    }
    hand_over(sum, total);
  }
  return Accumulator<Element>(Element(warp_sum(total) + addend));
}

template <class Element>
DEVICE f32 project(const covey_quantized &stored, covey_input bias, int64_t expert, int64_t col,
                   covey_input from, int64_t row, int64_t length) {
  const f32 addend = bias.data ? load_one<Element>(bias, expert, col) : 0;
  f32 part = 0;
  with_quantized_element(stored.element, [&](auto element) {
    part = quantized_part<Element, decltype(element)::value>(
        stored, expert, static_cast<int32_t>(col), from, row, static_cast<int32_t>(length));
  });
  return f32(Element(warp_sum(part) + addend));
}

template <bool IS_QUANTIZED>
DEVICE const auto &stack_of(const covey_stack_input &plain, const covey_quantized &stored) {
  if constexpr (IS_QUANTIZED) {
    return stored;
  } else {
    return plain;
  }
}

template <class Element, bool IS_QUANTIZED>
DEVICE void few_up(const covey_few_launch &launch) {
  __shared__ Accumulator<Element> projected[COVEY_STEP_WARPS];
  const covey_fused_moe &moe = launch.moe;
  const covey_experts_problem &p = moe.problem;
  const covey_gating gating = moe.gate.gating;
  const uint32_t has_up = gating != COVEY_GATE_NONE, width = p.width, top_k = p.choices.top_k;
  const uint32_t number = warp_number(), element = number >> has_up, is_up = number & has_up;
  const uint32_t choice = element / width, col = element % width, token = choice / top_k;
  const int warp = warp_index();
  begin_launch(false);

  const int64_t expert = token < p.choices.tokens ? covey_chosen(&p.choices, token, choice % top_k)
                                                  : p.choices.experts;
  if (covey_is_bad_choice(&p.choices, expert) && col == 0 && !is_up && lane_index() == 0)
    report_fault(launch.error_flag, covey_fault_report(choice, COVEY_FAULT_CHOICE));
  const bool writes = covey_is_expert(&p.choices, expert) && lane_index() == 0;
  if (covey_is_expert(&p.choices, expert)) {
    const int64_t row = is_up ? covey_up_col(gating, col, width) : covey_gate_col(gating, col);
    const Accumulator<Element> value =
        project<Element>(stack_of<IS_QUANTIZED>(p.gate_up, moe.gate_up), p.gate_up_bias, expert,
                         row, p.hidden, token, p.hidden_size);
    if (writes) projected[warp] = value;
  }
  __syncthreads();
  if (!writes || is_up) return;
  store_one<Element>(moe.activated, choice, col,
                     activate_gated(moe.gate.activation, moe.gate.clamp, projected[warp],
                                    has_up ? projected[warp + 1] : 1));
}

template <class Element>
DEVICE void prefetch_row(covey_stack_input stack, int64_t expert, int64_t row, int64_t length) {
  const int at = lane_index() * static_cast<int>(128 / sizeof(Element));
  if (at >= length) return;
  prefetch_to_l2(static_cast<const Element *>(matrix_of<Element>(stack, expert).data) +
                 row * stack.row_stride + at);
}

template <class Element>
DEVICE void prefetch_row(const covey_quantized &stored, int64_t expert, int32_t row,
                         int64_t length) {
  const int at = lane_index() * 128 << stored.pairs_cols;
  if (at >= length) return;
  prefetch_to_l2(covey_byte_at(&stored, expert, row, at));
  if (stored.scales.data) prefetch_to_l2(covey_scale_address(&stored.scales, expert, row, at));
}

template <class Element, bool IS_QUANTIZED>
DEVICE void few_down(const covey_few_launch &launch) {
  __shared__ Accumulator<Element> terms[COVEY_MOST_FEW_CHOICES];
  const covey_fused_moe &moe = launch.moe;
  const covey_experts_problem &p = moe.problem;
  const int top_k = static_cast<int>(p.choices.top_k), warps = covey_warps_of_sum(top_k);
  const int sums = COVEY_STEP_WARPS / warps, sum = warp_index() / warps,
            first = warp_index() % warps;
  const uint32_t element = blockIdx.x * sums + sum, cols = p.hidden_size;
  const uint32_t token = element / cols, col = element % cols;
  const bool has_element = sum < sums && token < p.choices.tokens;
  const auto &down = stack_of<IS_QUANTIZED>(p.down, moe.down);
  /* The weights do not depend on few_up, so the first can be on their way while it ends. That
   * kernel let this one start only after the choices were complete. */
  if (has_element) {
    drop_cached_data();
    const int64_t expert = covey_chosen(&p.choices, token, first);
    if (covey_is_expert(&p.choices, expert)) prefetch_row<Element>(down, expert, col, p.width);
  }
  begin_launch(false);

  for (int nth = first; has_element && nth < top_k; nth += warps) {
    const int64_t expert = covey_chosen(&p.choices, token, nth);
    Accumulator<Element> term = covey_is_bad_choice(&p.choices, expert) ? NAN : 0;
    if (covey_is_expert(&p.choices, expert)) {
      term = load_weight<Accumulator<Element>>(p.weights, moe.weights_dtype, token, nth) *
             project<Element>(down, p.down_bias, expert, col, covey_input_of(moe.activated),
                              token * top_k + nth, p.width);
    }
    if (lane_index() == 0) terms[sum * top_k + nth] = term;
  }
  __syncthreads();
  if (!has_element || first > 0 || lane_index() > 0) return;
  Accumulator<Element> total = 0;
  for (int nth = 0; nth < top_k; ++nth) total += terms[sum * top_k + nth];
  store_one<Element>(p.out, token, col, total);
}

#define IS_QUANTIZED_moe false
#define IS_QUANTIZED_moe_quantized true

/* NOLINTBEGIN(bugprone-macro-parentheses): `function` names a template */
#define DEFINE_KERNEL(family, variant, threads, shared, bytes, function)                           \
  extern "C" __global__ void __launch_bounds__(threads, IS_QUANTIZED_##family ? 4 : 0)             \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ covey_few_launch launch) {             \
    function<COVEY_ELEMENT, IS_QUANTIZED_##family>(launch);                                        \
  }
/* NOLINTEND(bugprone-macro-parentheses) */

COVEY_KERNELS(DEFINE_KERNEL)
