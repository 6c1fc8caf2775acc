/* The generic kernel of attention's backward pass, in the terms of attention/backward_schedule.h.
 *
 * A block takes one band. Each piece of each gradient takes a pass of its own over the columns. */

#include "kernels/attention/generic.cuh"
#include "kernels/attention/query_terms.cuh"
#include "kernels/common/image.cuh"

template <class Element>
struct GenericGradient {
  using Accum = Accumulator<Element>;
  using Operand = Rows<Element>;
  static constexpr int KEYS = Operand::KEYS, PIECE = Operand::PIECE, SCORES = KEYS / 2;
  static_assert(
      2 * (COVEY_BAND_ROWS + KEYS) * Operand::PITCH <=
      covey_attention_shape_of(COVEY_QUERY_GRADIENT, COVEY_GENERIC_ATTENTION).shared_bytes);

  const covey_attention_table &table;
  const covey_attention_tile &tile;
  const covey_backward_record &record;
  uint32_t shared;
  bool of_second; /* Which of the rows' operands the gradient belongs to. */
  int out_first;  /* Its piece's first element. */

  DEVICE Operand rows(int operand) const {
    return {shared + operand * COVEY_BAND_ROWS * Operand::PITCH};
  }
  DEVICE Operand columns(int operand) const {
    return {rows(2).address + operand * KEYS * Operand::PITCH};
  }
  DEVICE int dim(int operand) const { return operand ? record.first.v_dim : record.first.dim; }
  DEVICE int length(int operand, int first) const {
    return max(min(dim(operand) - first, PIECE), 0);
  }
  DEVICE bool has_pieces() const { return max(dim(0), dim(1)) > PIECE; }

  DEVICE void load_rows(int operand, int first) const {
    const covey_heads_input &from = operand ? record.second : record.first.q;
    rows(operand).load(
        COVEY_BAND_ROWS, first, length(operand, first), from.dim_stride, [&](int at) {
          const Row row = row_of(record.first, tile, 0, at);
          return row.exists ? row_start<const Element>(from, tile.sequence.first_query + row.token,
                                                       row.head)
                            : nullptr;
        });
  }

  DEVICE void load_columns(int operand, int first, int head, int key) const {
    const covey_heads_input &from = operand ? record.first.v : record.first.k;
    columns(operand).load(KEYS, first, length(operand, first), from.dim_stride, [&](int at) {
      return TileKeys{tile}.start<Element>(from, head, key, at);
    });
  }

  static DEVICE void await_loads() {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

  /* Turns products into weights, or into slopes. terms(at) belong to product `at`. */
  template <class Terms>
  DEVICE void weigh(Accum *scores, Accum *slopes, const GenericScores<Accum> &scoring, int key,
                    Terms terms) const {
    scoring.template differentiate<SCORES>(scores, slopes, key, terms);
    scoring.template hide<SCORES>(scores, key);
#pragma unroll
    for (int at = 0; at < SCORES; ++at)
      scores[at] = power_of_two(scores[at] * Accum(COVEY_LOG2_E)) * (of_second ? 1 : slopes[at]);
  }

  DEVICE void run() const {
    __shared__ QueryTerms<Accum> column_terms[KEYS];
    const int top = 16 * warp_index(), thread = static_cast<int>(threadIdx.x);
    const bool has_rows = row_of(record.first, tile, 0, top).exists,
               transposed = table.rows_are_keys;
    const GenericScores<Accum> scoring(table, record, tile, top);
    QueryTerms<Accum> own[2] = {};
    if (!transposed && tile.keys.end > tile.keys.first) {
      read_terms<Element, 2>(own, record, false, [&](int half) {
        return query_of_row(record.first, tile, 0, top + lane_index() / 4 + 8 * half);
      });
    }
    Accum accum[PIECE / 2] = {};
    BandTotals<Element> totals;
    uint32_t steps = 0;

#pragma unroll 1
    for (int head = tile.kv_head * record.column_heads;
         head < (tile.kv_head + 1) * record.column_heads; ++head) {
#pragma unroll 1
      for (int key = tile.keys.first; key < tile.keys.end; key += KEYS, ++steps) {
        if (totals.is_due(steps)) totals.take(accum, steps);
        Accum scores[SCORES] = {}, slopes[SCORES] = {};
#pragma unroll 1
        for (int first = 0; first == 0 || first < max(dim(0), dim(1)); first += PIECE) {
          __syncthreads(); /* All warps have finished with what the loads overwrite. */
#pragma unroll 1
          for (int operand = 0; operand < 2; ++operand) {
            if (steps == 0 || has_pieces()) load_rows(operand, first);
            load_columns(operand, first, head, key);
          }
          if (transposed && first == 0 && thread < KEYS) {
            read_terms<Element, 1>(&column_terms[thread], record, true, [&](int /* at */) {
              return TileKeys{tile}.row(head, key, thread);
            });
          }
          await_loads();
          if (has_rows) add_scores(scores, rows(0), top, columns(0), length(0, first));
          if (has_rows && !of_second)
            add_scores(slopes, rows(1), top, columns(1), length(1, first));
        }
        if (has_pieces()) {
          __syncthreads();
          load_columns(of_second, out_first, head, key);
          await_loads();
        }
        if (!has_rows) continue;
        weigh(scores, slopes, scoring, key, [&](int at) {
          return transposed ? QueryTerms<Accum>(column_terms[lane_index() % 4 * 2 + column_of(at)])
                            : QueryTerms<Accum>(own[half_of(at)]);
        });
        add_weighted(accum, scores, columns(of_second), length(of_second, out_first));
      }
    }

    if (totals.has_taken(steps)) totals.give_back(accum);
    scoring.template scale_gradient<PIECE / 2>(accum, of_second);
    store_band<Element>(accum, scoring.masks, of_second ? record.second_gradient : record.first.out,
                        out_first, length(of_second, out_first));
  }
};

template <class Element>
DEVICE void run_generic_backward(const covey_attention_table &table) {
  for_each_tile<Element, COVEY_QUERY_GRADIENT>(
      table, [&](const covey_attention_tile &tile, uint32_t shared) {
        GenericGradient<Element> gradient = {
            table, tile, *covey_backward_of(&record_of(table, tile.sequence)), shared, false, 0};
#pragma unroll 1
        for (int operand = 0; operand < 1 + table.rows_are_keys; ++operand) {
          gradient.of_second = operand;
#pragma unroll 1
          for (gradient.out_first = 0; gradient.out_first < gradient.dim(operand);
               gradient.out_first += Rows<Element>::PIECE)
            gradient.run();
        }
      });
}

#define DEFINE_KERNEL(family, variant, threads, shared, bytes, pass, tile)                         \
  extern "C" __global__ void __launch_bounds__(                                                    \
      threads, covey_attention_shape_of(pass, tile).blocks_per_multiprocessor)                     \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ AttentionParameter<bytes> parameter) { \
    run_generic_backward<COVEY_ELEMENT>(parameter.table());                                        \
  }

COVEY_KERNELS(DEFINE_KERNEL)
