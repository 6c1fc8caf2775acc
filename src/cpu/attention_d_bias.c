/* A part is a tile of d_bias. It works out d_scores for each member and head that the tile sums, in
 * their order, so no two threads add to one element. */
#include "cpu/attention_d_scores.h"
#include "cpu/attention_passes.h"
#include "cpu/element.h"

typedef struct cut {
  int64_t members; /* In each sum. */
  int32_t heads;   /* Likewise. */
  int32_t tile_rows;
  int64_t tiles_down, tiles_across;
} cut;

static cut cut_of(const covey_cpu_sequence *s) {
  const covey_batched_problem *batch = s->call->batch;
  const int32_t tile_rows = covey_cpu_rows_that_fit(s, COVEY_CPU_QUERY_ROWS);
  return (cut){batch && batch->strides.d_bias == 0 ? batch->members : 1,
               s->gradients->d_bias.head_stride == 0 ? (int32_t)s->problem->heads : 1, tile_rows,
               covey_ceil_div(s->queries, tile_rows),
               covey_ceil_div(s->keys, COVEY_CPU_BLOCK_KEYS)};
}

/* `sums` has a column for each of `keys`. */
static void add_head(const covey_cpu_rows *rows, covey_cpu_span keys, const covey_cpu_sums *sums) {
  covey_cpu_row_terms terms[COVEY_CPU_QUERY_ROWS];
  covey_cpu_block block;
  covey_cpu_start_blocks(&block, rows, covey_cpu_within(keys, covey_cpu_keys_of_tile(rows)));
  while (covey_cpu_next_block(&block)) {
    if (block.number == 0) covey_cpu_find_terms(rows, false, terms);
    const covey_cpu_sums more = covey_cpu_find_d_scores(&block, terms, COVEY_CPU_BY_SCORE).d_scores;
    const covey_cpu_matrix part = covey_cpu_from(sums->matrix, 0, block.keys.first - keys.first);
    rows->sequence->kernels->finish(&(covey_cpu_epilogue){.rows = more.rows,
                                                          .cols = more.cols,
                                                          .sums = more.matrix,
                                                          .bias = part,
                                                          .d = part,
                                                          .alpha = 1});
  }
}

static void write_tile(const covey_cpu_sequence *s, covey_cpu_long_sums *sums,
                       covey_cpu_matrix to) {
  if (covey_accumulator_dtype(to.dtype) == s->kernels->dtype) {
    covey_cpu_write(s, sums, NULL, to);
    return;
  }
  /* The kernels convert nothing to or from f64. */
  const covey_cpu_sums settled = covey_cpu_settle(s->kernels, sums);
  for (int row = 0; row < settled.rows; ++row) {
    const void *from = covey_cpu_row_of(&settled, row);
    for (int col = 0; col < settled.cols; ++col) {
      covey_store_element(to.data, row * to.row_stride + col * to.col_stride, to.dtype,
                          covey_load_element(from, col, s->kernels->dtype));
    }
  }
}

static void compute_tile(const covey_cpu_sequence *s, const cut *c, int32_t first_head,
                         int32_t query, int32_t key) {
  const int32_t count = (int32_t)covey_min(c->tile_rows, s->queries - query);
  const int32_t group = (int32_t)(s->problem->heads / s->problem->kv_heads);
  const covey_cpu_span keys = {key, (int32_t)covey_min(key + COVEY_CPU_BLOCK_KEYS, s->keys)};
  covey_cpu_long_sums sums = covey_cpu_long_sums_in(s, s->scratch->row_sums, s->scratch->row_totals,
                                                    count, keys.end - keys.first);
  covey_cpu_clear(&sums.running);
  for (int64_t at = 0, terms = 0; at < c->members; ++at) {
    covey_cpu_sequence member = *s;
    covey_cpu_member room;
    if (at > 0) covey_cpu_find_problem(&member, at, &room);
    for (int32_t head = first_head; head < first_head + c->heads; ++head, ++terms) {
      if (covey_cpu_is_time_to_carry(terms)) covey_cpu_carry(s->kernels, &sums, NULL);
      add_head(&(covey_cpu_rows){&member, query, head, head / group, count, false}, keys,
               &sums.running);
    }
  }
  const covey_scores_output d_bias = s->gradients->d_bias;
  const covey_dtype dtype = s->call->scores.bias_dtype;
  char *of_head = (char *)d_bias.data + first_head * d_bias.head_stride * covey_dtype_size(dtype);
  const covey_cpu_matrix whole = {of_head, d_bias.query_stride, d_bias.key_stride, dtype};
  write_tile(s, &sums, covey_cpu_from(whole, query, key));
}

static double cost_of(const covey_cpu_sequence *s) {
  if (!covey_has_bias_gradient(s->problem, s->gradients)) return 0;
  const int64_t members = cut_of(s).members;
  if (members > 1 && s->number > 0) return 0;
  covey_cpu_sequence typical = *s; /* One member's padding says nothing of the others'. */
  typical.unpadded = (covey_cpu_span){0, s->keys};
  return (double)members * covey_cpu_cost_of_products(&typical, 2);
}

static int64_t parts_of(const covey_cpu_sequence *s) {
  const cut c = cut_of(s);
  return s->problem->heads / c.heads * c.tiles_down * c.tiles_across;
}

static void compute(const covey_cpu_sequence *s, int64_t first_part, int64_t end_part) {
  const cut c = cut_of(s);
  for (int64_t part = first_part; part < end_part; ++part) {
    const int64_t band = part / c.tiles_across;
    compute_tile(s, &c, (int32_t)(band / c.tiles_down),
                 (int32_t)(band % c.tiles_down) * c.tile_rows,
                 (int32_t)(part % c.tiles_across) * COVEY_CPU_BLOCK_KEYS);
  }
}

const covey_cpu_pass covey_cpu_d_bias_pass = {cost_of, parts_of, compute};
