#include "attention/choose.h"

#include "attention/score_arrays.h"
#include "gemm/split_k.h"

enum {
  /* A share of the keys must be long enough to pay for merging the shares. */
  LEAST_KEYS_OF_SPLIT = 512,
  /* Up to here, a block passes over all sequences quickly. Beyond, their order hardly matters. */
  FEW_SEQUENCES = 160,
  /* Ordering and scheduling by cost take a block about a microsecond for each window and each
   * sequence. That pays only if sequences have this many keys and jobs. */
  LEAST_KEYS_TO_BALANCE = 768,
  LEAST_JOBS_TO_SCHEDULE_BY_COST = 4,
  MOST_HELPER_BLOCKS = 1 << 14,
  MOST_BLOCKS = 1 << 20
};

/* Each sequence that has queries can begin one more tile. */
static int64_t most_tiles(const covey_attention_record *record, int bands, int64_t sequences) {
  const int64_t busy = covey_min(sequences, record->queries);
  return record->head_sets * (busy + (record->queries - busy) / (bands * record->band_tokens));
}

static int64_t helper_jobs(const covey_attention_table *table, const covey_attention_record *record,
                           covey_attention_pass pass) {
  const int64_t heads =
      (int64_t)covey_backward_of(record)->members * record->head_sets * record->pack;
  if (pass == COVEY_SINKS_GRADIENT) return heads;
  if (pass == COVEY_DELTAS || pass == COVEY_ROUNDING)
    return covey_ceil_div(heads * record->queries, COVEY_HELPER_ROWS);
  const covey_score_array array = pass == COVEY_SUMMARY ? covey_arrays_after(table, record)->bias
                                                        : covey_d_bias_of(table, record);
  const int64_t blocks =
      covey_blocks_in(covey_blocks_of_record(record, &array, COVEY_SUMMARY_SIDE));
  return pass == COVEY_SUMMARY ? covey_ceil_div(blocks, COVEY_HELPER_THREADS / 32) : blocks;
}

/* A helper's blocks take turns among the records, and ignore sequences. */
static uint32_t helper_blocks(const covey_attention_table *table, covey_attention_pass pass) {
  int64_t most = 1;
  for (int32_t at = 0; at < table->sequences; ++at) {
    const int64_t jobs = helper_jobs(table, covey_attention_record_at(table, at), pass);
    if (jobs > most) most = jobs;
  }
  return (uint32_t)(covey_min(most, MOST_HELPER_BLOCKS / table->sequences) * table->sequences);
}

bool covey_has_score_arrays(const covey_attention_call *call) {
  bool has =
      call->paging || covey_has_key_mask(call) || covey_is_score_mod(covey_forced_attention(call));
  for (int64_t index = 0; index < call->count; ++index)
    has |= call->problems[index].sinks || covey_needs_score_mod(call, &call->problems[index]);
  return has;
}

uint32_t covey_plan_attention(const covey_attention_call *call, covey_gpu_facts gpu,
                              covey_attention_pass pass, covey_attention_kernel kernel,
                              covey_attention_table *table, int32_t records, bool has_arrays) {
  const covey_attention_shape shape = covey_attention_shape_of(pass, kernel);
  *table = (covey_attention_table){
      .mask = call->scores.mask,
      .sequences = records,
      .split_kv = 1,
      .record_bytes = call->batch || call->packing ? 0 : covey_record_bytes(pass, has_arrays),
      .arrays_at =
          has_arrays ? (uint8_t)(covey_record_bytes(pass, false) / COVEY_TABLE_ALIGNMENT) : 0,
      .has_key_mask = covey_has_key_mask(call),
      .rows_are_keys = covey_rows_are_keys(pass),
      .strides = covey_record_strides_of(call, pass),
      .softcap = call->scores.softcap};
  if (covey_is_helper(pass)) return helper_blocks(table, pass);
  const int64_t members = covey_members_of(call);
  if (call->batch) table->sequences = (int32_t)members;
  if (table->rows_are_keys) table->mask = covey_transposed_mask(table->mask);
  if (call->packing) {
    table->packing = *call->packing;
    table->sequences = (int32_t)call->packing->queries.count + 1;
  }
  if (kernel == COVEY_DECODE) return 0;
  int64_t tiles = 0, keys = 0;
  for (int32_t at = 0; at < records; ++at) {
    const covey_attention_record *record = covey_attention_record_at(table, at);
    tiles += members * most_tiles(record, shape.bands, call->packing ? table->sequences : 1);
    keys += members * record->keys;
  }
  /* Unused keys are sequences of their own, which can each begin one more tile too. */
  table->has_unused_rows = table->rows_are_keys && table->packing.used_keys.data;
  table->most_jobs = table->has_unused_rows ? 2 * tiles : tiles;
  const int64_t sequences = covey_sequences_of(call->packing) * records * members;
  /* With pages the host knows only the capacity, and guesses that half is in use. */
  if (call->paging) keys = keys * sequences / 2;
  const int64_t places = (int64_t)gpu.multiprocessors * shape.blocks_per_multiprocessor;
  const bool is_few = sequences <= FEW_SEQUENCES;
  const bool balances = !call->batch && tiles > places && keys >= LEAST_KEYS_TO_BALANCE * sequences;
  if (balances && is_few && sequences > 1) table->sweep_keys = (int32_t)(keys / sequences);
  if (kernel == COVEY_GENERIC_ATTENTION)
    return (uint32_t)covey_min(tiles, is_few ? MOST_BLOCKS : places);

  const int64_t reach = covey_mask_reach(table->mask);
  if (pass == COVEY_FORWARD)
    table->split_kv =
        covey_parts_for(tiles, places, covey_min(keys / sequences, reach) / LEAST_KEYS_OF_SPLIT);
  table->pairs_tiles = tiles > 2 * places && covey_mask_is_triangular(table->mask);
  table->schedules_by_cost = balances && tiles >= LEAST_JOBS_TO_SCHEDULE_BY_COST * sequences &&
                             gpu.multiprocessors <= COVEY_MOST_ATTENTION_WORKERS;
  return (uint32_t)covey_min(tiles, places) * table->split_kv;
}
