/* What the generic kernels of the backward pass share: a step's two products, and its weights. */
#pragma once

#include "kernels/attention/generic.cuh"
#include "kernels/attention/query_terms.cuh"

template <class Element>
struct BackwardStep {
  using Accum = Accumulator<Element>;
  using Operand = Rows<Element>;
  using Scores = GenericScores<Accum>;
  static constexpr int KEYS = Operand::KEYS, PIECE = Operand::PIECE, SCORES = KEYS / 2;
  static_assert(
      2 * (COVEY_BAND_ROWS + KEYS) * Operand::PITCH <=
      covey_attention_shape_of(COVEY_QUERY_GRADIENT, COVEY_GENERIC_ATTENTION).shared_bytes);

  const Operands operands;
  const covey_attention_tile &tile;
  uint32_t shared;

  DEVICE Operand rows(int operand) const {
    return {shared + operand * COVEY_BAND_ROWS * Operand::PITCH};
  }
  DEVICE Operand columns(int operand) const {
    return {rows(2).address + operand * KEYS * Operand::PITCH};
  }
  DEVICE int dim(int operand) const {
    return operand ? operands.record.v_dim : operands.record.dim;
  }
  DEVICE int length(int operand, int first) const {
    return max(min(dim(operand) - first, PIECE), 0);
  }
  DEVICE bool has_pieces() const { return max(dim(0), dim(1)) > PIECE; }
  static DEVICE int top() { return 16 * warp_index(); }
  DEVICE bool has_rows() const { return row_of(operands.record, tile, 0, top()).exists; }

  DEVICE void load_columns(int operand, int first, int head, int key) const {
    columns(operand).load_step(tile, operands.columns(operand), head, key, first,
                               length(operand, first));
  }

  static DEVICE void await_loads() {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

  /* Where the rows are queries. */
  DEVICE void read_own_terms(QueryTerms<Accum> (&own)[2]) const {
    read_terms<Element, 2>(own, operands, false, [&](int half) {
      return row_in_record(operands.record, tile, 0, top() + lane_index() / 4 + 8 * half);
    });
  }

  /* Adds the first operands' products to `scores`, and if wanted, the second ones' to
   * `slopes`. It calls `meanwhile` once, while the first loads are on their way. */
  template <class Meanwhile>
  DEVICE void multiply(Accum *scores, Accum *slopes, bool wants_slopes, int head, int key,
                       bool has_new_rows, Meanwhile meanwhile) const {
#pragma unroll 1
    for (int first = 0; first == 0 || first < max(dim(0), dim(1)); first += PIECE) {
      __syncthreads(); /* All warps have finished with what the loads overwrite. */
#pragma unroll 1
      for (int operand = 0; operand < 2; ++operand) {
        if (has_new_rows || has_pieces())
          rows(operand).load_band(operands.record, tile, operands.rows(operand), first,
                                  length(operand, first));
        load_columns(operand, first, head, key);
      }
      if (first == 0) meanwhile();
      await_loads();
      if (!has_rows()) continue;
      add_scores(scores, rows(0), top(), columns(0), length(0, first));
      if (wants_slopes) add_scores(slopes, rows(1), top(), columns(1), length(1, first));
    }
  }

  /* Turns `scores` into what the wanted gradient adds up. terms(at) belong to product `at`. */
  template <class Terms>
  static DEVICE void weigh(Accum *scores, Accum *slopes, const Scores &scoring, GenericStep step,
                           typename Scores::Wanted wanted, Terms terms) {
    scoring.template differentiate<SCORES>(scores, slopes, step, wanted, terms);
    scoring.template hide<SCORES>(scores, step.key);
#pragma unroll
    for (int at = 0; at < SCORES; ++at) {
      const Accum weight = power_of_two(scores[at] * Accum(COVEY_LOG2_E));
      scores[at] = weight == 0 ? 0 : weight * slopes[at]; /* A hidden value may be NaN. */
    }
  }
};
