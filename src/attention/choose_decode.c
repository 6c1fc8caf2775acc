#include "attention/choose_decode.h"

#include "attention/kernels.h"
#include "attention/score_arrays.h"

enum {
  /* With fewer, a tile is too short to split, and the other kernels start one sooner. */
  LEAST_KEYS = 512,
  /* A packed batch of short sequences may hide a long one, which matters from this many in all. */
  LEAST_KEYS_TO_HIDE_LONG_ONE = 1 << 15,
  /* With more rows, wgmma keeps up with memory better, if it has enough KV heads to fill a GPU. */
  MOST_ROWS_BESIDE_WGMMA = 16,
  MOST_KV_HEADS_TO_SPLIT_ANYWAY = 16,
  /* A packed batch that seems to decode may hold one prompt and empty sequences, as when it is
   * padded for a graph. With so few queries in all, that does no harm. */
  MOST_QUERIES_ON_TRUST = 64,
  MOST_BLOCKS_OF_TEAM = 12,
  MOST_BRIEF_BYTES =
      5 * COVEY_DECODE_STEP_BYTES, /* Of a block: little more than its stages hold. */
  UNITS_TO_MERGE = 16              /* What the second launch costs. */
};

int covey_width_shift_of(const covey_attention_problem *p) {
  return covey_shift_for((int32_t)(p->dim > p->v_dim ? p->dim : p->v_dim));
}

int covey_decode_rows(const covey_attention_call *call, const covey_attention_problem *p) {
  return covey_decode_shape_of(covey_width_shift_of(p), (int)covey_dtype_size(call->dtype)).rows;
}

/* Whether the other kernel is likely to be one of Hopper's. */
static bool has_wgmma(const covey_attention_call *call, const covey_attention_problem *p,
                      covey_gpu_facts gpu) {
  return covey_has_attention_kernel(gpu, call->dtype, COVEY_SM90_256) &&
         (p->dim | p->v_dim) % 8 == 0 &&
         1 << covey_width_shift_of(p) <=
             covey_attention_shape_of(COVEY_FORWARD, COVEY_SM90_256).dim;
}

/* A batch that fills that kernel's waves evenly has nothing to gain. */
static bool fills_waves(const covey_attention_problem *p, int64_t tiles, covey_gpu_facts gpu) {
  const covey_attention_shape narrow = covey_attention_shape_of(COVEY_FORWARD, COVEY_SM90_64);
  const int64_t places =
      (int64_t)gpu.multiprocessors *
      (1 << covey_width_shift_of(p) <= narrow.dim ? narrow.blocks_per_multiprocessor : 1);
  return 10 * tiles >= 9 * covey_ceil_div(tiles, places) * places;
}

static int64_t queries_of_tile(const covey_attention_call *call, const covey_attention_problem *p) {
  const int64_t group = p->heads / p->kv_heads, rows = covey_decode_rows(call, p);
  return rows > group ? rows / group : 1;
}

/* The most queries that are few, if any are. */
static int64_t few_queries(const covey_attention_call *call, const covey_attention_problem *p,
                           covey_gpu_facts gpu) {
  const int64_t kv_heads =
      covey_sequences_of(call->packing) * covey_members_of(call) * call->count * p->kv_heads;
  if (kv_heads <= MOST_KV_HEADS_TO_SPLIT_ANYWAY || !has_wgmma(call, p, gpu))
    return queries_of_tile(call, p);
  if (call->batch && fills_waves(p, kv_heads, gpu)) return 0;
  return MOST_ROWS_BESIDE_WGMMA / (p->heads / p->kv_heads);
}

int32_t covey_decoded_queries(const covey_attention_call *call, const covey_attention_problem *p,
                              covey_gpu_facts gpu) {
  if (call->gradients || call->dtype == COVEY_F64 || !covey_attention_has_output(p)) return 0;
  if (call->kernel) return covey_forced_attention(call) == COVEY_DECODE ? COVEY_DECODES_ALL : 0;
  const int64_t longest = covey_min(p->keys, covey_mask_reach(call->scores.mask) + 1);
  /* Only the other kernels skip the keys that a large bias hides. */
  if (longest < LEAST_KEYS || covey_summary_bytes(call, p)) return 0;
  const int64_t sequences = covey_sequences_of(call->packing), few = few_queries(call, p, gpu);
  if (sequences <= 1) return p->queries <= few ? COVEY_DECODES_ALL : 0;

  /* Of a packed batch's lengths the host knows the averages, and with pages only a bound. */
  const int64_t typical = call->paging ? p->keys : p->keys / sequences;
  const bool may_hide_long_one = p->keys >= LEAST_KEYS_TO_HIDE_LONG_ONE;
  if (p->queries <= few * sequences) {
    const bool is_trusted = p->queries <= MOST_QUERIES_ON_TRUST;
    if (typical >= LEAST_KEYS ? is_trusted || !has_wgmma(call, p, gpu)
                              : is_trusted && may_hide_long_one)
      return COVEY_DECODES_ALL;
  }
  const int64_t taken = queries_of_tile(call, p);
  const bool may_have_few = call->paging || p->queries <= taken * sequences;
  const bool may_have_long = longest > COVEY_MOST_KEYS_BESIDE_PROMPTS &&
                             (typical > COVEY_MOST_KEYS_BESIDE_PROMPTS || may_hide_long_one);
  return may_have_few && may_have_long ? (int32_t)taken : 0;
}

static uint32_t most_blocks(covey_gpu_facts gpu) {
  return (
      uint32_t)(gpu.multiprocessors *
                covey_attention_shape_of(COVEY_FORWARD, COVEY_DECODE).blocks_per_multiprocessor);
}

size_t covey_decode_scratch_bytes(covey_gpu_facts gpu) {
  return most_blocks(gpu) * sizeof(covey_block_scratch);
}

/* The largest that divides all records' heads, and leaves hardly any block out. */
static uint32_t team_of(const covey_attention_table *table, int32_t records, uint32_t blocks) {
  for (uint32_t team = MOST_BLOCKS_OF_TEAM; team > 1; --team) {
    bool fits = blocks % team <= blocks / 32;
    for (int32_t at = 0; fits && at < records; ++at)
      fits = (uint32_t)covey_attention_record_at(table, at)->head_sets % team == 0;
    if (fits) return team;
  }
  return 1;
}

/* Of K and V; with pages, at most. */
static double bytes_of(const covey_attention_call *call, const covey_attention_table *table,
                       int32_t records) {
  double elements = 0;
  for (int32_t at = 0; at < records; ++at) {
    const covey_attention_record *record = covey_attention_record_at(table, at);
    elements += (double)record->keys * record->head_sets * (record->dim + record->v_dim);
  }
  const int64_t copies = call->paging ? covey_sequences_of(call->packing) : covey_members_of(call);
  return elements * (double)copies * (double)covey_dtype_size(call->dtype);
}

static bool may_crowd(const covey_attention_call *call, covey_gpu_facts gpu,
                      const covey_attention_record *record) {
  if (!gpu.has_sm90 || !covey_dtype_is_half(call->dtype)) return false;
  const int64_t rows = covey_min(record->queries, record->band_tokens) * record->pack;
  return covey_ceil_div(rows, 16) * 16
             << covey_decode_shape_of(record->width_shift, 2).pitch_shift <=
         COVEY_CROWDED_QUERY_BYTES;
}

covey_decode_plan covey_plan_decode(const covey_attention_call *call, covey_gpu_facts gpu,
                                    const covey_attention_table *table, int32_t records) {
  const uint32_t blocks = most_blocks(gpu), team = team_of(table, records, blocks);
  covey_decode_plan plan = {.team = team, .teams = blocks / team};
  plan.is_brief = bytes_of(call, table, records) <= (double)blocks * MOST_BRIEF_BYTES;
  if (!call->batch) return plan;

  /* A batch's tiles are all alike. If whole ones keep enough blocks busy, none is split. */
  const covey_attention_record *record = covey_attention_record_at(table, 0);
  const covey_decode_stretch member = covey_decode_stretch_of(
      record, table->mask, (covey_sequence){.queries = record->queries, .keys = record->keys},
      (int)covey_dtype_size(call->dtype), team);
  const int64_t tiles = (int64_t)member.tiles * covey_members_of(call);
  const int64_t crowded_teams = (int64_t)gpu.multiprocessors * COVEY_CROWDED_BLOCKS / team;
  plan.is_crowded = tiles > plan.teams && tiles <= crowded_teams && may_crowd(call, gpu, record);
  const int64_t each = plan.is_crowded ? 1 : covey_ceil_div(tiles, plan.teams);
  /* In units, what splitting would take off the longest share. */
  const int64_t gain = each * member.length - tiles * member.length / plan.teams;
  if (gain > UNITS_TO_MERGE) return plan;
  plan.teams = (uint32_t)covey_ceil_div(tiles, each);
  plan.share = each * member.length;
  return plan;
}
