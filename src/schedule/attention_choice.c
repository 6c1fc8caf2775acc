#include "schedule/attention_choice.h"

#include <float.h>

#include "schedule/cluster.h"

enum {
  /* A share of the keys must be long enough to pay for merging the shares. */
  LEAST_KEYS_OF_PART = 512,
  /* Up to here, a block passes over all sequences quickly. Beyond, their order hardly matters. */
  FEW_SEQUENCES = 160,
  /* Ordering and dealing take a block about a microsecond for each window and each sequence. That
   * pays only if sequences have this many keys and jobs. */
  LEAST_KEYS_TO_BALANCE = 768,
  LEAST_JOBS_TO_DEAL = 4,
  MOST_BLOCKS = 1 << 20
};

static const char *const names[COVEY_ATTENTION_KERNEL_COUNT] = {[COVEY_HOPPER_256] = "hopper_256",
                                                                [COVEY_HOPPER_128] = "hopper_128",
                                                                [COVEY_HOPPER_64] = "hopper_64",
                                                                [COVEY_GENERAL_ATTENTION] =
                                                                    "general"};

const char *covey_attention_name(covey_attention_kernel kernel) { return names[kernel]; }

bool covey_has_attention_kernel(covey_gpu_facts gpu, covey_dtype dtype,
                                covey_attention_kernel kernel) {
  return kernel == COVEY_GENERAL_ATTENTION || (gpu.has_wide && covey_dtype_size(dtype) == 2);
}

static covey_heads_input tidied(covey_heads_input given, int64_t tokens, int64_t heads,
                                int64_t dim) {
  const int64_t harmless = COVEY_MAX_HEAD_DIM;
  if (tokens == 0 || dim == 0) return (covey_heads_input){NULL, harmless, harmless, 1};
  return (covey_heads_input){given.data, tokens > 1 ? given.token_stride : harmless,
                             heads > 1 ? given.head_stride : harmless,
                             dim > 1 ? given.dim_stride : 1};
}

static bool is_map_stride(int64_t stride) { return stride > 0 && stride < INT64_C(1) << 39; }

/* TMA's rules, for 16-bit elements. A head's address is worked out, so its stride may be 0. */
static bool has_map(covey_heads_input heads, int64_t dim) {
  return dim > 0 && heads.dim_stride == 1 && is_map_stride(heads.token_stride) &&
         (uintptr_t)heads.data % 16 == 0 && (dim | heads.token_stride | heads.head_stride) % 8 == 0;
}

/* The Hopper kernels find a row's largest score before they scale it. */
static bool keeps_order(double factor) { return factor >= 2 * FLT_MIN && factor <= FLT_MAX / 2; }

/* The most heads of a group that fill a band nearly whole. Few queries fill no band anyway. */
static int pack_of(int64_t group, int64_t typical_queries) {
  for (int pack = (int)covey_min(group, COVEY_BAND_ROWS); pack > 1; --pack) {
    if (group % pack != 0) continue;
    if (COVEY_BAND_ROWS % pack <= 4 || typical_queries <= COVEY_BAND_ROWS / pack) return pack;
  }
  return 1;
}

static int64_t sequences_of(const covey_packing *packing) {
  return packing && packing->queries.count > 1 ? packing->queries.count - 1 : 1;
}

covey_attention_kernel covey_choose_attention(const covey_attention_call *call,
                                              const covey_attention_problem *p, covey_gpu_facts gpu,
                                              covey_attention_record *record) {
  const covey_heads_input given_out = {p->out.data, p->out.token_stride, p->out.head_stride,
                                       p->out.dim_stride};
  const covey_heads_input out = tidied(given_out, p->queries, p->heads, p->v_dim);
  const covey_heads_input q = tidied(p->q, p->keys > 0 ? p->queries : 0, p->heads, p->dim);
  const int64_t group = p->heads / p->kv_heads;
  const int pack = group > 1 && is_map_stride(q.head_stride) && is_map_stride(out.head_stride)
                       ? pack_of(group, covey_ceil_div(p->queries, sequences_of(call->packing)))
                       : 1;
  *record = (covey_attention_record){
      .q = q,
      .k = tidied(p->k, p->keys, p->kv_heads, p->dim),
      .v = tidied(p->v, p->keys, p->kv_heads, p->v_dim),
      .out = {p->out.data, out.token_stride, out.head_stride, out.dim_stride},
      .lse = p->lse,
      .scale = covey_scale_of(call, p->dim),
      .queries = (int32_t)p->queries,
      .keys = (int32_t)p->keys,
      .head_sets = (int32_t)p->heads / pack,
      .sets_per_kv = (int32_t)group / pack,
      .pack_inverse = 65536 / pack + 1,
      .dim = (int16_t)p->dim,
      .v_dim = (int16_t)p->v_dim,
      .pack = (uint8_t)pack,
      .band_tokens = (uint8_t)(COVEY_BAND_ROWS / pack)};

  const double factor = call->softcap > 0 ? call->softcap : record->scale;
  const bool fits_hopper = covey_has_attention_kernel(gpu, call->dtype, COVEY_HOPPER_64) &&
                           has_map(q, p->dim) && has_map(record->k, p->dim) &&
                           has_map(record->v, p->v_dim) && has_map(out, p->v_dim) &&
                           keeps_order(factor) && keeps_order(record->scale / factor);
  if (!fits_hopper || call->kernel == names[COVEY_GENERAL_ATTENTION])
    return COVEY_GENERAL_ATTENTION;
  const double cap_scale = call->softcap > 0 ? record->scale / factor : 0;
  record->log2_factor = (float)(factor * COVEY_LOG2_E);
  record->cap_scale = (float)cap_scale;
  const int64_t dim = p->dim > p->v_dim ? p->dim : p->v_dim;
  covey_attention_kernel kernel = COVEY_HOPPER_256;
  while (kernel != COVEY_HOPPER_64 && call->kernel != names[kernel] &&
         dim <= covey_attention_shape_of(kernel + 1).dim) {
    ++kernel;
  }
  return kernel;
}

/* Each sequence that has queries can begin one more tile. */
static int64_t most_tiles(const covey_attention_record *record, int bands, int64_t sequences) {
  const int64_t busy = covey_min(sequences, record->queries);
  return record->head_sets * (busy + (record->queries - busy) / (bands * record->band_tokens));
}

uint32_t covey_plan_attention(const covey_attention_call *call, covey_gpu_facts gpu,
                              covey_attention_kernel kernel, covey_attention_table *table,
                              int32_t records) {
  const covey_attention_shape shape = covey_attention_shape_of(kernel);
  *table = (covey_attention_table){
      .mask = call->mask, .sequences = records, .softcap = call->softcap, .key_parts = 1};
  if (call->packing) {
    table->packing = *call->packing;
    table->sequences = (int32_t)call->packing->queries.count + 1;
  }
  int64_t tiles = 0, keys = 0;
  for (int32_t at = 0; at < records; ++at) {
    const covey_attention_record *record = covey_attention_records(table) + at;
    tiles += most_tiles(record, shape.bands, call->packing ? table->sequences : 1);
    keys += record->keys;
  }
  table->most_jobs = tiles;
  const int64_t sequences = records * sequences_of(call->packing);
  const int64_t places = (int64_t)gpu.multiprocessors * shape.blocks_per_multiprocessor;
  const bool is_few = sequences <= FEW_SEQUENCES;
  const bool balances = tiles > places && keys >= LEAST_KEYS_TO_BALANCE * sequences;
  if (balances && is_few && sequences > 1) table->pass_keys = (int32_t)(keys / sequences);
  if (kernel == COVEY_GENERAL_ATTENTION)
    return (uint32_t)covey_min(tiles, is_few ? MOST_BLOCKS : places);

  const int64_t reach = (int64_t)call->mask.left + call->mask.right;
  table->key_parts =
      covey_parts_for(tiles, places, covey_min(keys / sequences, reach) / LEAST_KEYS_OF_PART);
  table->pairs_tiles = tiles > 2 * places &&
                       (call->mask.left < COVEY_ALL_KEYS) != (call->mask.right < COVEY_ALL_KEYS);
  table->deals_by_cost = balances && tiles >= LEAST_JOBS_TO_DEAL * sequences &&
                         gpu.multiprocessors <= COVEY_MOST_ATTENTION_WORKERS;
  return (uint32_t)covey_min(tiles, places) * table->key_parts;
}
