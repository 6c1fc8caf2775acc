/* The generic attention kernel: Ampere and later, any dtype, dims, strides and alignment.
 *
 * A block takes one band, and each warp 16 of its rows. Long rows go in pieces: those of Q and K
 * add up to the scores, and each of V's takes a pass of its own over the keys. */

#include "kernels/attention/generic.cuh"

/* Writes the output's elements from `v_first` on, as many as a piece has. */
template <class Element, bool IS_PAGED>
DEVICE void attend(const covey_attention_table &table, const covey_attention_tile &tile,
                   const StepMap &map, int v_first, uint32_t shared) {
  using Accum = Accumulator<Element>;
  using Operand = Rows<Element>;
  constexpr int KEYS = Operand::KEYS, PIECE = Operand::PIECE;
  static_assert((COVEY_BAND_ROWS + 2 * KEYS) * Operand::PITCH <=
                covey_attention_shape_of(COVEY_FORWARD, COVEY_GENERIC_ATTENTION).shared_bytes);
  const Operand q = {shared}, k = {q.address + COVEY_BAND_ROWS * Operand::PITCH},
                v = {k.address + KEYS * Operand::PITCH};
  const Operands operands = operands_of(table, tile.sequence);
  const covey_attention_record &record = operands.record;
  const int top = 16 * warp_index(), v_length = min(record.v_dim - v_first, PIECE);
  const bool has_rows = row_of(record, tile, 0, top).exists;
  const GenericScores<Accum> scoring(table, record, tile, top);
  Softmax<Accum> softmax;
  Accum accum[PIECE / 2] = {};
  BandTotals<Element> output_totals;
  ForwardTotals<Element> totals = {output_totals};
  uint32_t steps = 0;
  bool has_met_bad_page = false;
  const auto load_step = [&](Operand to, int which, int key, int first, int length) {
    if constexpr (IS_PAGED) {
      has_met_bad_page |= !to.load_pages(tile, operands, which, key, first, length);
    } else {
      to.load_step(tile, operands.columns(which), tile.kv_head, key, first, length);
    }
  };

#pragma unroll 1
  for (int step = map.next(0); step < steps_of<KEYS>(tile); step = map.next(step + 1), ++steps) {
    const int key = tile.keys.first + step * KEYS;
    if (has_rows && output_totals.is_due(steps)) totals.take(softmax, accum, steps);
    Accum scores[KEYS / 2] = {};
#pragma unroll 1
    for (int first = 0; first == 0 || first < record.dim; first += PIECE) {
      const int length = min(record.dim - first, PIECE);
      __syncthreads(); /* All warps have finished with what the loads overwrite. */
      if (steps == 0 || record.dim > PIECE)
        q.load_band(record, tile, operands.rows(), first, length);
      load_step(k, 0, key, first, length);
      commit_copies();
      if (first == 0) load_step(v, 1, key, v_first, v_length);
      commit_copies();
      wait_for_copies<1>();
      __syncthreads();
      if (has_rows) add_scores(scores, q, top, k, length);
    }
    if (has_rows) {
      scoring.template from_products<KEYS / 2>(scores, {key, map.changes(step)});
      scoring.template hide<KEYS / 2>(scores, key);
      scoring.template weigh<KEYS / 2>(softmax, scores, key);
      softmax.template shrink_accum<PIECE / 2>(accum);
    }
    wait_for_copies<0>();
    __syncthreads();
    if (has_rows) add_weighted<Element>(accum, scores, v, v_length);
  }

  if (has_rows) totals.give_back(softmax, accum, steps);
  if (IS_PAGED && __syncthreads_or(has_met_bad_page)) {
    if (thread_index() == 0) PagedKeys(table, tile).report_bad_page();
    for (Accum &total : softmax.total) total = cuda::std::numeric_limits<Accum>::quiet_NaN();
  }
  scoring.template normalise<PIECE / 2>(softmax, accum);
  if (v_first == 0) scoring.store_lse(softmax);
  store_band<Element>(accum, scoring.masks, operands.output(), v_first, v_length);
}

template <class Element, covey_attention_pass PASS, covey_attention_kernel KERNEL, int EXTRAS>
DEVICE void run_attention(const covey_attention_table &table) {
  constexpr bool IS_PAGED = EXTRAS == COVEY_WITH_PAGES;
  for_each_tile<Element, PASS, IS_PAGED>(
      table, [&](const covey_attention_tile &tile, const StepMap &map, uint32_t shared) {
#pragma unroll 1
        for (int first = 0; first == 0 || first < record_of(table, tile.sequence).v_dim;
             first += Rows<Element>::PIECE)
          attend<Element, IS_PAGED>(table, tile, map, first, shared);
      });
}

COVEY_KERNELS(DEFINE_ATTENTION_KERNEL)
