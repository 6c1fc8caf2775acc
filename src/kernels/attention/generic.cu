/* The generic attention kernel: Ampere and later, any dtype, dims, strides and alignment.
 *
 * A block takes one band, and each warp 16 of its rows. Long rows go in pieces: those of Q and K
 * add up to the scores, and each of V's takes a pass of its own over the keys. */

#include "kernels/attention/generic.cuh"

/* The second level of the output's accumulators and of the softmax's sums. It stays relative to the
 * largest scores of the last handover, so the steps between two need not touch it. */
template <class Element>
struct ForwardTotals {
  using Accum = Accumulator<Element>;
  using Outputs = BandTotals<Element>;
  Outputs &outputs;
  Softmax<Accum> earlier = {};

  DEVICE void take(Softmax<Accum> &softmax, Accum *accum, uint32_t steps) {
    catch_up(softmax, steps);
    outputs.take(accum, steps);
#pragma unroll
    for (int half = 0; half < 2; ++half) hand_over(softmax.total[half], earlier.total[half]);
  }

  DEVICE void give_back(Softmax<Accum> &softmax, Accum *accum, uint32_t steps) {
    if (!Outputs::has_taken(steps)) return;
    catch_up(softmax, steps);
    outputs.give_back(accum);
#pragma unroll
    for (int half = 0; half < 2; ++half) softmax.total[half] += earlier.total[half];
  }

private:
  DEVICE void catch_up(const Softmax<Accum> &softmax, uint32_t steps) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      earlier.raise_largest(half, softmax.largest[half], GenericScores<Accum>::SOFTMAX_FACTOR);
    if (!Outputs::has_taken(steps)) return;
    auto *totals = reinterpret_cast<Accum *>(outputs.level.memory);
#pragma unroll 1
    for (int at = 0; at < Outputs::COUNT; at += 16) earlier.template shrink_accum<16>(totals + at);
  }
};

/* Writes the output's elements from `v_first` on, as many as a piece has. */
template <class Element>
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
      k.load_step(tile, operands.columns(0), tile.kv_head, key, first, length);
      commit_copies();
      if (first == 0) v.load_step(tile, operands.columns(1), tile.kv_head, key, v_first, v_length);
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
    if (has_rows) add_weighted(accum, scores, v, v_length);
  }

  if (has_rows) totals.give_back(softmax, accum, steps);
  scoring.template normalise<PIECE / 2>(softmax, accum);
  if (v_first == 0) scoring.store_lse(softmax);
  store_band<Element>(accum, scoring.masks, operands.output(), v_first, v_length);
}

template <class Element, covey_attention_pass PASS, covey_attention_kernel KERNEL, bool HAS_EXTRAS>
DEVICE void run_attention(const covey_attention_table &table) {
  for_each_tile<Element, PASS>(
      table, [&](const covey_attention_tile &tile, const StepMap &map, uint32_t shared) {
#pragma unroll 1
        for (int first = 0; first == 0 || first < record_of(table, tile.sequence).v_dim;
             first += Rows<Element>::PIECE)
          attend<Element>(table, tile, map, first, shared);
      });
}

COVEY_KERNELS(DEFINE_ATTENTION_KERNEL)
