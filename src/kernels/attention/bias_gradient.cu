/* The bias's gradient. A block takes one band of queries by one step of keys. It works out their
 * scores' gradients again for each head and member that shares them, and adds those up in order. */

#include "kernels/attention/generic_backward.cuh"
#include "kernels/attention/helper_jobs.cuh"

static_assert(GENERIC_THREADS == COVEY_HELPER_THREADS &&
              int{COVEY_BAND_ROWS} == COVEY_SUMMARY_SIDE);

/* Adds one head's and member's part to `sums`. */
template <class Element>
DEVICE void add_part(const covey_attention_table &table, BlockPlace place,
                     Accumulator<Element> *sums) {
  using Step = BackwardStep<Element>;
  using Accum = Accumulator<Element>;
  extern __shared__ __align__(1024) char attention_shared[];
  const covey_attention_record &record = own_record(table);
  const int key = place.column * Step::KEYS;
  covey_attention_tile tile = covey_attention_tile_at(
      &table, 1, {own_record_number(table) + place.member, 0, record.queries, 0, record.keys},
      place.head, place.row);
  if (max(key, tile.keys.first) >= min(key + Step::KEYS, tile.keys.end)) return;
  tile.has_gaps = table.has_key_mask;

  const Step work = {operands_of(table, tile.sequence), tile, shared_address(attention_shared)};
  QueryTerms<Accum> own[2];
  Accum scores[Step::SCORES] = {}, slopes[Step::SCORES] = {};
  work.read_own_terms(own);
  work.multiply(scores, slopes, true, tile.kv_head, key, true, [] {});
  if (!work.has_rows()) return;
  const typename Step::Scores scoring(table, work.operands.backward(), tile, Step::top());
  Step::weigh(scores, slopes, scoring, {key, true}, Step::Scores::OF_BIAS,
              [&](int at) { return own[half_of(at)]; });
#pragma unroll
  for (int at = 0; at < Step::SCORES; ++at) sums[at] += scores[at];
}

template <int COUNT, class Accum>
DEVICE void store_block(const covey_attention_table &table, BlockPlace place, const Accum *totals) {
  const covey_attention_record &record = own_record(table);
  const MemberOutput to = Operands{table, record, place.member}.output();
  const int row = place.row * COVEY_BAND_ROWS + 16 * warp_index() + lane_index() / 4;
  const int column = place.column * 2 * COUNT + lane_index() % 4 * 2;
  const auto gain = static_cast<Accum>(covey_arrays_after(&table, &record)->dropout.gain);
  with_element(covey_arrays_after(&table, &record)->bias_dtype, [&](auto element) {
    using Value = decltype(element);
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      const int query = row + 8 * half_of(at), key = column + column_of(at);
      if (query >= record.queries || key >= record.keys) continue;
      in_global_memory(to.row_start<Value>(query, place.head))[key * to.heads.dim_stride] =
          static_cast<Value>(gain * totals[at]);
    }
  });
}

template <class Element, covey_attention_pass PASS, covey_attention_kernel KERNEL, bool HAS_EXTRAS>
DEVICE void run_attention(const covey_attention_table &table) {
  constexpr int KEYS = Rows<Element>::KEYS, SCORES = KEYS / 2, PARTS_IN_RUN = 16;
  const covey_attention_record &record = own_record(table);
  const covey_score_array d_bias = covey_d_bias_of(&table, &record);
  const covey_block_grid grid = covey_blocks_of_record(&record, &d_bias, KEYS);
  const int members = d_bias.member_stride ? 1 : covey_backward_of(&record)->members,
            heads = d_bias.head_stride ? 1 : record.head_sets;
  for_each_job<GENERIC_THREADS>(table, covey_blocks_in(grid), [&](int64_t job) {
    const BlockPlace place = block_at(grid, job);
    Accumulator<Element> sums[SCORES] = {}, totals[SCORES] = {};
#pragma unroll 1
    for (int member = 0; member < members; ++member) {
#pragma unroll 1
      for (int head = 0; head < heads; ++head) {
        add_part<Element>(
            table, {place.member + member, place.head + head, place.row, place.column}, sums);
        if ((static_cast<uint32_t>(member) * heads + head + 1) % PARTS_IN_RUN != 0) continue;
#pragma unroll
        for (int at = 0; at < SCORES; ++at) hand_over(sums[at], totals[at]);
      }
    }
#pragma unroll
    for (int at = 0; at < SCORES; ++at) totals[at] += sums[at];
    store_block<SCORES>(table, place, totals);
  });
}

COVEY_KERNELS(DEFINE_ATTENTION_KERNEL)
