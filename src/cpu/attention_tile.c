#include "cpu/attention_tile.h"

#include "cpu/element.h"

/* A tile packs its keys anew, so it takes its rows from whichever side has more: when decoding,
 * that is the heads of one KV head. */
typedef struct row_grid {
  int32_t group, longer, shorter, tiles_along;
  bool across_heads;
} row_grid;

static row_grid grid_of(const covey_cpu_sequence *sequence, covey_cpu_span queries) {
  const covey_attention_problem *p = sequence->problem;
  const int32_t group = p->kv_heads > 0 ? (int32_t)(p->heads / p->kv_heads) : 0;
  const int32_t length = queries.end > queries.first ? queries.end - queries.first : 0;
  const bool across_heads = group > length;
  const int32_t longer = across_heads ? group : length;
  const int32_t most = covey_cpu_rows_that_fit(sequence, COVEY_CPU_QUERY_ROWS);
  return (row_grid){group, longer, across_heads ? length : group, (longer + most - 1) / most,
                    across_heads};
}

int64_t covey_cpu_row_tiles(const covey_cpu_sequence *sequence, covey_cpu_span queries) {
  const row_grid grid = grid_of(sequence, queries);
  return (int64_t)grid.tiles_along * grid.shorter;
}

covey_cpu_rows covey_cpu_rows_at(const covey_cpu_sequence *sequence, covey_cpu_span queries,
                                 int32_t kv_head, int64_t index) {
  const row_grid grid = grid_of(sequence, queries);
  if (grid.tiles_along == 0) return (covey_cpu_rows){.sequence = sequence};
  const int64_t tile = index % grid.tiles_along;
  const int32_t along = (int32_t)(tile * grid.longer / grid.tiles_along);
  const int32_t across = (int32_t)(index / grid.tiles_along);
  return (covey_cpu_rows){.sequence = sequence,
                          .query = queries.first + (grid.across_heads ? across : along),
                          .head = kv_head * grid.group + (grid.across_heads ? along : across),
                          .kv_head = kv_head,
                          .count = (int32_t)((tile + 1) * grid.longer / grid.tiles_along) - along,
                          .across_heads = grid.across_heads};
}

/* `heads` has a row for each token and a column for each head. */
static covey_cpu_matrix of_rows(const covey_cpu_rows *rows, covey_cpu_matrix heads,
                                int64_t dim_stride) {
  covey_cpu_matrix x = covey_cpu_from(heads, rows->sequence->first_query + rows->query, rows->head);
  if (rows->across_heads) x.row_stride = x.col_stride;
  x.col_stride = dim_stride;
  return x;
}

static covey_cpu_matrix heads_of(const covey_cpu_sequence *sequence, covey_heads_input array) {
  return (covey_cpu_matrix){(char *)array.data, array.token_stride, array.head_stride,
                            sequence->call->dtype};
}

covey_cpu_matrix covey_cpu_of_rows(const covey_cpu_rows *rows, covey_heads_input array) {
  return of_rows(rows, heads_of(rows->sequence, array), array.dim_stride);
}

covey_cpu_matrix covey_cpu_column_of_rows(const covey_cpu_rows *rows, covey_input array) {
  return of_rows(
      rows, covey_cpu_transposed(covey_cpu_matrix_of(array, rows->sequence->kernels->dtype)), 1);
}

double covey_cpu_sink_of(const covey_cpu_sequence *sequence, int32_t head) {
  const void *sinks = sequence->problem->sinks;
  if (!sinks) return -INFINITY;
  const double sink = covey_load_element(sinks, head, sequence->call->scores.sinks_dtype);
  return sequence->kernels->dtype == COVEY_F64 ? sink : covey_finite_float(sink);
}

covey_cpu_matrix covey_cpu_of_keys(const covey_cpu_sequence *sequence, covey_heads_input array,
                                   int32_t kv_head, int32_t key) {
  covey_cpu_matrix x =
      covey_cpu_from(heads_of(sequence, array), sequence->first_key + key, kv_head);
  x.col_stride = array.dim_stride;
  return x;
}

/* A split weight is within 2^-16 of itself, as much as a run of this many terms may round anyway.
 * With fewer rows, packing takes all the time that splitting would save. */
enum { LEAST_SPLIT_DEPTH = 128, LEAST_SPLIT_ROWS = 16 };

/* For scores only the dim decides, so both passes round them alike. */
static bool takes_pairs(const covey_cpu_pair_kernel *pairs, const covey_cpu_slab *slab) {
  if (!pairs) return false;
  if (slab->a.dtype == pairs->dtype) return slab->depth >= COVEY_CPU_LEAST_PAIRED;
  return pairs->splits_f32 && slab->depth >= LEAST_SPLIT_DEPTH && slab->rows >= LEAST_SPLIT_ROWS;
}

void covey_cpu_multiply(const covey_cpu_sequence *sequence, covey_cpu_matrix a, covey_cpu_matrix b,
                        int64_t depth, const covey_cpu_sums *sums, bool adds,
                        covey_cpu_ahead *ahead) {
  if (depth == 0 && !adds) covey_cpu_clear(sums);
  if (depth == 0 || sums->rows == 0 || sums->cols == 0) return;
  covey_cpu_slab slab = {.rows = sums->rows,
                         .cols = sums->cols,
                         .depth = (int)depth,
                         .a = a,
                         .b = b,
                         .out = sums->matrix,
                         .alpha = 1};
  if (adds) slab.start = sums->matrix;
  covey_cpu_ahead nothing;
  covey_cpu_expect_nothing(&nothing);
  const covey_cpu_pair_kernel *pairs = sequence->pairs;
  (takes_pairs(pairs, &slab) ? pairs->multiply : sequence->kernels->multiply)(
      &slab, ahead ? ahead : &nothing, sequence->scratch);
}

void covey_cpu_write(const covey_cpu_sequence *sequence, covey_cpu_long_sums *sums,
                     const double *factors, covey_cpu_matrix to) {
  const covey_cpu_sums settled = covey_cpu_settle(sequence->kernels, sums);
  sequence->kernels->finish(&(covey_cpu_epilogue){.rows = settled.rows,
                                                  .cols = settled.cols,
                                                  .sums = settled.matrix,
                                                  .d = to,
                                                  .alpha = 1,
                                                  .alphas = factors});
}
