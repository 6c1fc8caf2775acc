#include "attention/score_arrays.h"

/* A summary costs a launch, which a smaller problem or a single step of keys cannot win back. */
enum { LEAST_SUMMARISED_SCORES = 1 << 18, MOST_KEYS_WITHOUT_SUMMARY = 128 };
/* With fewer, heads that share their keys gain more from sharing a tile than from a mapped bias. */
enum { LEAST_UNPACKED_QUERIES = 128 };

static covey_score_array bias_of(const covey_attention_call *call,
                                 const covey_attention_problem *p) {
  return (covey_score_array){p->bias.data, covey_member_strides_of(call)->bias,
                             p->heads > 1 ? p->bias.head_stride : 0,
                             p->queries > 1 ? p->bias.query_stride : 0, p->bias.key_stride};
}

static covey_block_grid summary_blocks(const covey_attention_call *call,
                                       const covey_attention_problem *p) {
  const covey_score_array bias = bias_of(call, p);
  return covey_blocks_of(&bias, covey_members_of(call), (int32_t)p->heads, (int32_t)p->queries,
                         (int32_t)p->keys, COVEY_SUMMARY_SIDE);
}

size_t covey_summary_bytes(const covey_attention_call *call, const covey_attention_problem *p) {
  if (!p->bias.data || p->keys <= MOST_KEYS_WITHOUT_SUMMARY) return 0;
  const double scores = (double)(covey_members_of(call) * p->heads * p->queries) * (double)p->keys;
  return scores < LEAST_SUMMARISED_SCORES ? 0 : (size_t)covey_blocks_in(summary_blocks(call, p));
}

static covey_score_array summary_in(const void *memory, covey_block_grid grid) {
  const int64_t plane = (int64_t)grid.rows * grid.columns;
  return (covey_score_array){memory, grid.members > 1 ? grid.heads * plane : 0,
                             grid.heads > 1 ? plane : 0, grid.rows > 1 ? grid.columns : 0,
                             grid.columns > 1};
}

/* How many keys one of a map's 16-bit elements holds. */
static int keys_in_element(const covey_attention_call *call) {
  return call->scores.bias_dtype == COVEY_DTYPE_DEFAULT ? 2 : 1;
}

bool covey_maps_bias(const covey_attention_call *call, const covey_attention_problem *p) {
  const covey_score_array bias = bias_of(call, p);
  const int each = keys_in_element(call);
  const bool fills_tiles = p->heads == p->kv_heads || p->queries >= LEAST_UNPACKED_QUERIES;
  return bias.data && fills_tiles && (each == 2 || call->scores.bias_dtype == call->dtype) &&
         bias.column_stride == 1 && covey_is_map_stride(bias.row_stride) &&
         (uintptr_t)bias.data % 16 == 0 && p->keys % each == 0 &&
         (bias.member_stride | bias.head_stride | bias.row_stride) % (8L * each) == 0;
}

int64_t covey_mapped_bias_length(const covey_attention_call *call, int64_t keys) {
  return keys / keys_in_element(call);
}

static void transpose(covey_score_array *array) {
  const int64_t row_stride = array->row_stride;
  array->row_stride = array->column_stride;
  array->column_stride = row_stride;
}

covey_score_arrays covey_score_arrays_of(const covey_attention_call *call, int64_t index,
                                         covey_attention_pass pass, const void *summary) {
  const covey_attention_problem *p = &call->problems[index];
  const covey_member_strides *strides = covey_member_strides_of(call);
  covey_score_arrays arrays = {.sinks = {(void *)p->sinks, strides->sinks},
                               .remainder = {p->lse_remainder, strides->lse_remainder},
                               .dropout = call->scores.dropout,
                               .index = index,
                               .bias_dtype = call->scores.bias_dtype,
                               .sinks_dtype = call->scores.sinks_dtype,
                               .slopes_dtype = call->scores.slopes_dtype};
  if (call->batch) arrays.key_mask = call->batch->key_mask;
  if (!call->packing) {
    arrays.slopes = (covey_member_array){(void *)p->alibi_slopes, strides->alibi_slopes};
  } else if (call->packing->queries.count > 1) {
    arrays.slopes = (covey_member_array){(void *)p->alibi_slopes, call->slopes_stride};
  }
  if (p->heads == 0) arrays.slopes.data = NULL;
  if (p->heads == 0 || p->queries == 0 || p->keys == 0) return arrays;
  arrays.bias = bias_of(call, p);
  if (covey_maps_bias(call, p)) {
    const int each = keys_in_element(call);
    arrays.mapped_bias = (covey_heads_input){p->bias.data, arrays.bias.row_stride / each,
                                             arrays.bias.head_stride / each, 1};
    arrays.mapped_member_stride = arrays.bias.member_stride / each;
  }
  if (covey_summary_bytes(call, p)) arrays.summary = summary_in(summary, summary_blocks(call, p));
  if (covey_rows_are_keys(pass)) {
    transpose(&arrays.bias);
    transpose(&arrays.summary);
  }
  return arrays;
}
