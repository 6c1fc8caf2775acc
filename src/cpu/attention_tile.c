#include "cpu/attention_tile.h"

/* A tile packs its keys anew, so it takes its rows from whichever side has more: when decoding,
 * that is the heads of one KV head. */
covey_cpu_rows covey_cpu_rows_at(const covey_cpu_sequence *sequence, covey_cpu_span queries,
                                 int32_t kv_head, int64_t index) {
  const int32_t group = (int32_t)(sequence->problem->heads / sequence->problem->kv_heads);
  const int32_t length = queries.end - queries.first;
  const bool across_heads = group > length;
  const int32_t longer = across_heads ? group : length, shorter = across_heads ? length : group;
  const int64_t tiles_along = covey_ceil_div(longer, COVEY_CPU_TILE);
  if (index >= tiles_along * shorter) return (covey_cpu_rows){.sequence = sequence};
  const int32_t along = (int32_t)(index % tiles_along) * COVEY_CPU_TILE;
  const int32_t across = (int32_t)(index / tiles_along);
  return (covey_cpu_rows){.sequence = sequence,
                          .query = queries.first + (across_heads ? across : along),
                          .head = kv_head * group + (across_heads ? along : across),
                          .kv_head = kv_head,
                          .count = (int32_t)covey_min(COVEY_CPU_TILE, longer - along),
                          .across_heads = across_heads};
}

covey_cpu_operand covey_cpu_row_lines(const covey_cpu_rows *rows, covey_heads_input input) {
  return (covey_cpu_operand){input.data, rows->sequence->call->dtype,
                             covey_cpu_row_start(rows, 0, input.token_stride, input.head_stride),
                             rows->across_heads ? input.head_stride : input.token_stride,
                             input.dim_stride};
}

covey_cpu_operand covey_cpu_key_lines(const covey_cpu_rows *rows, covey_heads_input input,
                                      int32_t key) {
  const int64_t token = rows->sequence->first_key + key;
  return (covey_cpu_operand){input.data, rows->sequence->call->dtype,
                             token * input.token_stride + rows->kv_head * input.head_stride,
                             input.token_stride, input.dim_stride};
}

covey_cpu_sums covey_cpu_dot_products(const covey_cpu_rows *rows, covey_heads_input of_rows,
                                      covey_cpu_span block, covey_heads_input of_keys, int64_t dim,
                                      void *memory, covey_cpu_scratch *scratch) {
  const covey_cpu_sums products = covey_cpu_zero_sums(memory, rows->sequence->call->dtype,
                                                      rows->count, block.end - block.first);
  if (dim == 0) return products;
  const covey_cpu_operand a = covey_cpu_row_lines(rows, of_rows);
  const covey_cpu_operand b = covey_cpu_key_lines(rows, of_keys, block.first);
  covey_cpu_multiply(&a, &b, dim, &products, scratch);
  return products;
}

void covey_cpu_sum_over_keys(const covey_cpu_rows *rows, const covey_cpu_sums *factors,
                             covey_heads_input of_keys, int32_t key, const covey_cpu_sums *sums,
                             covey_cpu_scratch *scratch) {
  if (sums->cols == 0) return;
  const covey_cpu_operand a = covey_cpu_operand_of(factors);
  const covey_cpu_operand b = covey_cpu_transposed(covey_cpu_key_lines(rows, of_keys, key));
  covey_cpu_multiply(&a, &b, factors->cols, sums, scratch);
}
