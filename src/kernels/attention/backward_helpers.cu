/* The small kernels before and after the backward pass. They go over all of a record's queries,
 * whether or not those belong to a sequence. */

#include "kernels/attention/query_terms.cuh"
#include "kernels/common/image.cuh"
#include "kernels/common/launch_order.cuh"

constexpr int ROW_LANES = 8, ROWS_AT_ONCE = COVEY_HELPER_ROWS * ROW_LANES / COVEY_HELPER_THREADS;

/* Each ROW_LANES lanes call work(record, first token, head) for ROWS_AT_ONCE tokens, of which some
 * may be past the last. Heads vary fastest, as they usually do in memory. */
template <class Work>
DEVICE void for_all_rows(const covey_attention_table &table, Work work) {
  const auto records = static_cast<uint32_t>(table.sequences);
  const covey_backward_record &record =
      *covey_backward_of(covey_attention_record_at(&table, static_cast<int>(blockIdx.x % records)));
  const int heads = record.first.head_sets * record.first.pack;
  const int64_t count = int64_t{heads} * ((record.first.queries + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE);
  constexpr int64_t EACH = COVEY_HELPER_THREADS / ROW_LANES;
  begin_launch(table.follows);
  for (int64_t at = blockIdx.x / records * EACH + threadIdx.x / ROW_LANES; at < count;
       at += gridDim.x / records * EACH) {
    work(record, static_cast<int>(at / heads) * ROWS_AT_ONCE, static_cast<int>(at % heads));
  }
  end_launch(table.follows);
}

DEVICE float4 *q_sums_of(const covey_backward_record &record, int token, int head) {
  const int64_t row = int64_t{head} * record.first.queries + token;
  return reinterpret_cast<float4 *>(in_global_memory(record.q_sums) +
                                    row * covey_q_sums_pitch(record.first.dim));
}

template <class Element>
DEVICE void find_deltas(const covey_backward_record &record, int first, int head) {
  using Accum = Accumulator<Element>;
  const int lane = lane_index() % ROW_LANES, queries = record.first.queries;
  const uint32_t lanes = 0xFFU << (lane_index() - lane);
  Accum dots[ROWS_AT_ONCE];
#pragma unroll
  for (int at = 0; at < ROWS_AT_ONCE; ++at)
    dots[at] = dot_part<Element, ROW_LANES>(record, record.second, min(first + at, queries - 1),
                                            head, lane);
#pragma unroll
  for (int at = 0; at < ROWS_AT_ONCE; ++at) {
    const int token = first + at;
    if (token >= queries) break;
#pragma unroll
    for (int distance = 1; distance < ROW_LANES; distance *= 2)
      dots[at] += __shfl_xor_sync(lanes, dots[at], distance);
    if (lane == 0)
      in_global_memory(static_cast<Accum *>(record.deltas))[int64_t{head} * queries + token] =
          delta_of(record, dots[at], token, head);
    if (!record.q_sums) continue;
    for (int four = lane; 4 * four < covey_q_sums_pitch(record.first.dim); four += ROW_LANES)
      q_sums_of(record, token, head)[four] = {};
  }
}

/* Only for what the sm90 kernel takes: 16-bit elements, in aligned eights. */
template <class Element>
DEVICE void round_q_sums(const covey_backward_record &record, int first, int head) {
  static_assert(is_half<Element>);
  const auto scale = static_cast<f32>(record.scale);
  const int sixteen = lane_index() % ROW_LANES, left = record.first.dim - 16 * sixteen;
#pragma unroll 2
  for (int token = first; token < min(first + ROWS_AT_ONCE, record.first.queries) && left > 0;
       ++token) {
    uint32_t pairs[2][4];
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const float4 sums = q_sums_of(record, token, head)[4 * sixteen + at];
      pairs[0][at] = round_pair<Element>(scale * sums.x, scale * sums.y);
      pairs[1][at] = round_pair<Element>(scale * sums.z, scale * sums.w);
    }
    auto *to = reinterpret_cast<uint4 *>(
        in_global_memory(row_start<Element>(record.first.out, token, head)) + 16 * sixteen);
    to[0] = {pairs[0][0], pairs[0][1], pairs[0][2], pairs[0][3]};
    if (left > 8) to[1] = {pairs[1][0], pairs[1][1], pairs[1][2], pairs[1][3]};
  }
}

template <class Element, covey_attention_pass PASS>
DEVICE void run_helper(const covey_attention_table &table) {
  for_all_rows(table, [](auto &&...row) {
    if constexpr (PASS == COVEY_DELTAS) {
      find_deltas<Element>(row...);
    } else {
      round_q_sums<Element>(row...);
    }
  });
}

#define DEFINE_KERNEL(family, variant, threads, shared, bytes, pass, tile)                         \
  extern "C" __global__ void __launch_bounds__(threads, 6)                                         \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ AttentionParameter<bytes> parameter) { \
    run_helper<COVEY_ELEMENT, pass>(parameter.table());                                            \
  }

COVEY_KERNELS(DEFINE_KERNEL)
