/* The generic kernel of attention's backward pass, in the terms of attention/backward_schedule.h.
 *
 * A block takes one band. Each piece of each gradient takes a pass of its own over the columns. */

#include "kernels/attention/generic_backward.cuh"

/* Writes the elements from `out_first` on of the gradient of the rows' first operand, or second. */
template <class Element>
DEVICE void find_gradient(const BackwardStep<Element> &work, const StepMap &map, bool of_second,
                          int out_first) {
  using Step = BackwardStep<Element>;
  using Accum = Accumulator<Element>;
  using Scores = typename Step::Scores;
  constexpr int KEYS = Step::KEYS;
  __shared__ QueryTerms<Accum> column_terms[KEYS];
  const covey_attention_tile &tile = work.tile;
  const covey_backward_record &record = work.operands.backward();
  const bool transposed = work.operands.table.rows_are_keys;
  const Scores scoring(work.operands.table, record, tile, Step::top());
  QueryTerms<Accum> own[2] = {};
  if (!transposed && tile.keys.end > tile.keys.first) work.read_own_terms(own);
  Accum accum[Step::PIECE / 2] = {};
  BandTotals<Element> totals;
  uint32_t steps = 0;

#pragma unroll 1
  for (int head = tile.kv_head * record.column_heads;
       head < (tile.kv_head + 1) * record.column_heads; ++head) {
#pragma unroll 1
    for (int step = map.next(0); step < steps_of<KEYS>(tile); step = map.next(step + 1), ++steps) {
      const int key = tile.keys.first + step * KEYS;
      if (totals.is_due(steps)) totals.take(accum, steps);
      Accum scores[Step::SCORES] = {}, slopes[Step::SCORES] = {};
      work.multiply(scores, slopes, !of_second, head, key, steps == 0, [&] {
        const auto thread = static_cast<int>(thread_index());
        if (!transposed || thread >= KEYS) return;
        read_terms<Element, 1>(&column_terms[thread], work.operands, true,
                               [&](int /* at */) { return TileKeys{tile}.row(head, key, thread); });
      });
      if (work.has_pieces()) {
        __syncthreads();
        work.load_columns(of_second, out_first, head, key);
        Step::await_loads();
      }
      if (!work.has_rows()) continue;
      const QueryTerms<Accum> *columns = column_terms + lane_index() % 4 * 2;
      Step::weigh(scores, slopes, scoring, {key, map.changes(step), head},
                  of_second ? Scores::OF_VALUES : Scores::OF_PRODUCTS, [&](int at) {
                    return transposed ? QueryTerms<Accum>(columns[column_of(at)])
                                      : QueryTerms<Accum>(own[half_of(at)]);
                  });
      add_weighted<Element>(accum, scores, work.columns(of_second),
                            work.length(of_second, out_first));
    }
  }

  if (totals.has_taken(steps)) totals.give_back(accum);
  scoring.template scale_gradient<Step::PIECE / 2>(accum, of_second);
  store_band<Element>(accum, scoring.masks, work.operands.output(of_second), out_first,
                      work.length(of_second, out_first));
}

template <class Element, covey_attention_pass PASS, covey_attention_kernel KERNEL, bool HAS_EXTRAS>
DEVICE void run_attention(const covey_attention_table &table) {
  for_each_tile<Element, PASS>(
      table, [&](const covey_attention_tile &tile, const StepMap &map, uint32_t shared) {
        const BackwardStep<Element> work = {operands_of(table, tile.sequence), tile, shared};
#pragma unroll 1
        for (int operand = 0; operand < 1 + table.rows_are_keys; ++operand) {
#pragma unroll 1
          for (int first = 0; first < work.dim(operand); first += Rows<Element>::PIECE)
            find_gradient(work, map, operand, first);
        }
      });
}

COVEY_KERNELS(DEFINE_ATTENTION_KERNEL)
