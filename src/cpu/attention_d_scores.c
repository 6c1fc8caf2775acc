#include "cpu/attention_d_scores.h"

#include "cpu/element.h"

static double element_or_0(covey_cpu_matrix column, int row) {
  return column.data ? covey_load_element(column.data, row * column.row_stride, column.dtype) : 0;
}

void covey_cpu_find_terms(const covey_cpu_rows *rows, bool of_all, covey_cpu_row_terms *terms) {
  const covey_cpu_sequence *s = rows->sequence;
  const int v_dim = (int)s->problem->v_dim;
  const covey_cpu_matrix out = covey_cpu_of_rows(rows, covey_heads_as_input(s->problem->out));
  const covey_cpu_matrix d_out = covey_cpu_of_rows(rows, s->gradients->d_out);
  const covey_cpu_matrix lse = covey_cpu_lse_of_rows(rows),
                         remainder = covey_cpu_remainder_of_rows(rows);
  const covey_cpu_matrix d_lse = covey_cpu_column_of_rows(rows, s->gradients->d_lse);
  for (int row = 0; row < rows->count; ++row) {
    const covey_cpu_span seen = covey_cpu_keys_seen(rows, row);
    terms[row] = (covey_cpu_row_terms){-INFINITY, 0, 0};
    if (!of_all && seen.first >= seen.end) continue;
    const covey_cpu_matrix x = covey_cpu_from(out, row, 0), y = covey_cpu_from(d_out, row, 0);
    double product = s->kernels->dot(&x, &y, v_dim);
    /* The out of a row that sees nothing is 0 whatever its sink, so its d_out must not matter. */
    if (of_all && isnan(product) && s->kernels->dot(&x, &x, v_dim) == 0) product = 0;
    terms[row] = (covey_cpu_row_terms){element_or_0(lse, row), element_or_0(remainder, row),
                                       product - element_or_0(d_lse, row)};
  }
}

covey_cpu_d_scores covey_cpu_find_d_scores(covey_cpu_block *block, const covey_cpu_row_terms *terms,
                                           covey_cpu_variable by) {
  const covey_cpu_rows *rows = block->rows;
  const covey_cpu_sequence *s = rows->sequence;
  const covey_attention_problem *p = s->problem;
  const int count = block->keys.end - block->keys.first;
  const covey_cpu_matrix k = covey_cpu_of_keys(s, p->k, rows->kv_head, block->keys.first);
  const covey_cpu_matrix v = covey_cpu_of_keys(s, p->v, rows->kv_head, block->keys.first);
  const covey_cpu_d_scores found = {covey_cpu_sums_in(s, s->scratch->weights, rows->count, count),
                                    covey_cpu_sums_in(s, s->scratch->d_scores, rows->count, count)};
  covey_cpu_ahead ahead;
  covey_cpu_expect_nothing(&ahead);
  covey_cpu_expect(&ahead, v, count, p->v_dim);
  covey_cpu_multiply(s, covey_cpu_of_rows(rows, p->q), covey_cpu_transposed(k), p->dim,
                     &found.weights, false, &ahead);
  covey_cpu_multiply(s, covey_cpu_of_rows(rows, s->gradients->d_out), covey_cpu_transposed(v),
                     p->v_dim, &found.d_scores, false, NULL);
  for (int row = 0; row < rows->count; ++row) {
    const covey_cpu_score_row scores = covey_cpu_score_row_of(block, row, &found.weights);
    s->kernels->differentiate(&scores, &terms[row], by, covey_cpu_row_of(&found.d_scores, row));
  }
  return found;
}
