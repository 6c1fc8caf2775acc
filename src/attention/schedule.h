/* All that one launch of attention is told, and how tiles cover a sequence. Shared by host and
 * device.
 *
 *   header | records, each perhaps with its covey_score_arrays | any covey_paging | tensor maps
 *
 * A tile's rows are tokens times some of the query heads that share a KV head, with the heads
 * varying fastest. So a single query still fills several rows, and reads its keys once. */
#ifndef COVEY_ATTENTION_SCHEDULE_H
#define COVEY_ATTENTION_SCHEDULE_H

#include "attention/call.h"
#include "attention/tiles.h"
#include "gemm/table.h"

typedef enum covey_attention_kernel {
  COVEY_ATTENTION_TILES(COVEY_TILE_ENUMERATOR) COVEY_ATTENTION_KERNEL_COUNT
} covey_attention_kernel;

COVEY_CONSTANT bool covey_is_score_mod(covey_attention_kernel kernel) {
  return kernel >= COVEY_SCORE_MOD_256 && kernel <= COVEY_LEAN_MOD_64;
}

/* Whether the tile leaves some calls to a wider one: those with extras, and backward passes that
 * are too short for deltas in scratch. */
COVEY_CONSTANT bool covey_is_narrow(covey_attention_kernel kernel) {
  return kernel == COVEY_SM90_192 || kernel == COVEY_SM90_192_128 || kernel == COVEY_SM90_96 ||
         kernel == COVEY_SM90_64_LONG;
}

/* In the order of launch. A problem has either ALL_GRADIENTS and ROUNDING, or KEY_GRADIENTS
 * and QUERY_GRADIENT. */
typedef enum covey_attention_pass {
  COVEY_SUMMARY, /* Writes a large bias's summary to scratch, for either pass. */
  COVEY_FORWARD,
  COVEY_DELTAS,        /* Writes each query's delta to scratch, and clears its sums there. */
  COVEY_ALL_GRADIENTS, /* d_k and d_v; and adds up d_q in scratch, in no fixed order. */
  COVEY_KEY_GRADIENTS,
  COVEY_QUERY_GRADIENT,
  COVEY_BIAS_GRADIENT,
  COVEY_SINKS_GRADIENT,
  COVEY_ROUNDING, /* Turns the sums in scratch into d_q. */
  COVEY_PASS_COUNT
} covey_attention_pass;

/* A helper has one kernel for all layouts. It goes by records, and knows nothing of sequences. */
COVEY_CONSTANT bool covey_is_helper(covey_attention_pass pass) {
  return pass == COVEY_SUMMARY || pass == COVEY_DELTAS || pass > COVEY_QUERY_GRADIENT;
}

COVEY_CONSTANT bool covey_rows_are_keys(covey_attention_pass pass) {
  return pass == COVEY_ALL_GRADIENTS || pass == COVEY_KEY_GRADIENTS;
}

/* Two whole gradients of dim 256 would not fit the registers, so with score_mod each half is a tile
 * of its own. */
COVEY_CONSTANT int covey_pieces_of(covey_attention_pass pass, covey_attention_kernel kernel) {
  return covey_rows_are_keys(pass) && kernel == COVEY_SCORE_MOD_256 ? 2 : 1;
}

/* A kernel's extras are none, or key masks and sinks, or sinks and paged keys. */
enum { COVEY_WITH_PAGES = 2, COVEY_KINDS_OF_EXTRAS };

/* The smaller of the forward parameter's two sizes. The other is COVEY_LARGE_TABLE, and that of the
 * other passes COVEY_MEDIUM_TABLE. */
#define COVEY_SMALL_ATTENTION_TABLE 4096

enum {
  COVEY_BAND_ROWS = 64, /* A warpgroup's share of a tile. */
  /* The most multiprocessors whose blocks can be scheduled by cost. */
  COVEY_MOST_ATTENTION_WORKERS = 160,
  /* Sequences are taken in this many sweeps, longest first, so that short jobs even out the end. */
  COVEY_SWEEPS = 5,
  COVEY_MOST_KEYS_BESIDE_PROMPTS = 8192,
  /* The sm90 kernels add up a head's tokens in one level, in which tensor cores lose about 6e-9
   * of the sum for each. Beyond this many, that outweighs the generic kernel's slowness. */
  COVEY_MOST_TOKENS_IN_ONE_LEVEL = 1 << 20
};

/* C would build a table that is not static at each call, and C++17 allows none that is. */
#ifdef __cplusplus
#define COVEY_LOCAL_TABLE const
#else
#define COVEY_LOCAL_TABLE static const
#endif

#define COVEY_SHAPES_OF_TILE(tile, name, dim, v_dim, forward, queries, keys, fused)                \
  {{dim, v_dim, forward}, {dim, v_dim, queries}, {dim, v_dim, keys}, {dim, v_dim, fused}},

/* A helper has the shape of the pass for d_q. Without bands, the tile has no such pass. */
COVEY_CONSTANT covey_attention_shape covey_attention_shape_of(covey_attention_pass pass,
                                                              covey_attention_kernel kernel) {
  COVEY_LOCAL_TABLE covey_attention_shape shapes[][4] = {
      COVEY_ATTENTION_TILES(COVEY_SHAPES_OF_TILE)};
  const int place = pass == COVEY_FORWARD         ? 0
                    : pass == COVEY_KEY_GRADIENTS ? 2
                    : pass == COVEY_ALL_GRADIENTS ? 3
                                                  : 1;
  return shapes[kernel][place];
}

static inline bool covey_is_map_stride(int64_t stride) {
  return stride > 0 && stride < INT64_C(1) << 39;
}

enum { COVEY_MAP_Q, COVEY_MAP_K, COVEY_MAP_V, COVEY_MAP_OUT, COVEY_ATTENTION_MAPS };

/* A stride along a side of length 1 or 0 is replaced by a harmless one. */
typedef struct covey_attention_record {
  covey_heads_input q, k, v;
  covey_heads_output out;
  covey_output lse;
  covey_record_scores scores;
  int32_t queries, keys;
  int32_t head_sets;    /* The heads, in sets of `pack`. */
  int32_t sets_per_kv;  /* Those that share a KV head. */
  int32_t pack_inverse; /* See covey_token_of_row. */
  int16_t dim, v_dim;
  uint8_t pack, band_tokens;
  union {
    uint8_t maps[COVEY_ATTENTION_MAPS]; /* Their places in the table. */
    struct {                            /* For the decode kernel, which has none. */
      uint8_t width_shift;              /* Both dims are at most 2^width_shift. */
      bool has_aligned_rows;            /* Whether those of q, k and v are whole 16 bytes. */
    };
  };
  /* Unless it is 0, two kernels share a packed batch, and the decode kernel takes the long
   * sequences of up to this many queries. */
  uint8_t decoded_queries;
} covey_attention_record;

/* From one member of a batch to the next, for the records' arrays of these names. Otherwise 0. */
typedef struct covey_record_strides {
  int64_t q, k, v, out, lse;
} covey_record_strides;

typedef struct __attribute__((aligned(COVEY_TABLE_ALIGNMENT))) covey_attention_table {
  covey_packing packing; /* Null offsets, unless it is a packed batch. */
  covey_mask mask;
  /* A list's records; a batch's members; or a packed batch's sequences, and the rows around them.
   */
  int32_t sequences;
  int64_t most_jobs; /* Whatever the offsets are. */
  uint64_t *error_flag;
  const void *map_base; /* What all maps count from. */
  double softcap;
  uint32_t record_bytes; /* 0 if all sequences share one record. */
  uint32_t maps_at;
  uint32_t split_kv;  /* Above 1, a cluster of that many blocks has one job: one tile. */
  int32_t sweep_keys; /* The average sequence's keys, or 0 for a single sweep. */
  uint8_t arrays_at;  /* In table alignments, from a record to its covey_score_arrays; or 0. */
  bool has_key_mask;
  bool pairs_tiles; /* A job is a late tile and an early one, which evens out a causal mask. */
  bool schedules_by_cost; /* Jobs go to the blocks that should be free first, not in turn. */
  bool rows_are_keys;     /* The offsets of queries and of keys change places too. */
  bool has_unused_rows;   /* Then a last sweep takes the keys that sequences do not use. */
  bool redoes_long;       /* It takes only sequences that were too long for the sm90 kernel. */
  bool follows;           /* An earlier launch belongs to the same call. */
  covey_record_strides strides;
} covey_attention_table;

static_assert(sizeof(covey_attention_table) == 192,
              "a short launch pays for each line that it reads");
static_assert(sizeof(covey_attention_record) % COVEY_TABLE_ALIGNMENT == 0, "maps follow records");

COVEY_INLINE const covey_attention_record *
covey_attention_record_at(const covey_attention_table *table, int32_t index) {
  return (const covey_attention_record *)((const char *)(table + 1) +
                                          (size_t)(table->record_bytes * (uint32_t)index));
}

/* Only if table->arrays_at is not 0. */
COVEY_INLINE const covey_score_arrays *covey_arrays_after(const covey_attention_table *table,
                                                          const covey_attention_record *record) {
  return (const covey_score_arrays *)((const char *)record +
                                      (size_t)table->arrays_at * COVEY_TABLE_ALIGNMENT);
}

COVEY_INLINE bool covey_is_paged(const covey_attention_table *table) {
  return table->packing.queries.ends && !table->packing.keys.ends;
}

/* A paged table has one record, with its covey_score_arrays. */
COVEY_INLINE const covey_paging *covey_paging_of(const covey_attention_table *table) {
  return (const covey_paging *)((const char *)(table + 1) + sizeof(covey_attention_record) +
                                sizeof(covey_score_arrays));
}

/* The keys of a box in which TMA loads a part of a page; or 0 if boxes would not hold whole rounds
 * of the swizzle, or a tile's first key might not start one. */
COVEY_INLINE int covey_box_keys_of(const covey_paging *paging, covey_mask mask) {
  const int32_t size = paging->page_size;
  if (size % 8 != 0 || paging->first_slots.data || mask.left < COVEY_ALL_KEYS) return 0;
  return size % 32 == 0 ? 32 : size & -size;
}

/* A GPU takes over a hundred cycles to divide, and the first tile waits for several quotients. */
COVEY_INLINE uint32_t covey_quotient(uint32_t dividend, uint32_t divisor) {
#ifdef __CUDA_ARCH__
  if ((divisor & (divisor - 1)) == 0) return dividend >> (31 - __clz((int)divisor));
#endif
  return dividend / divisor;
}

/* row / pack, for a row of a band. */
COVEY_INLINE int covey_token_of_row(const covey_attention_record *record, int row) {
  return row * record->pack_inverse >> 16;
}

/* A part of a record's tokens. */
typedef struct covey_sequence {
  int32_t number; /* Of its record in the launch, or else its own in a batch of either kind. */
  int32_t first_query, queries, first_key, keys;
} covey_sequence;

/* Where two kernels share a packed batch. Shorter sequences are better off among the other kernel's
 * tiles, where their loads overlap the prompts' products. */
COVEY_INLINE bool covey_is_left_to_decode(const covey_attention_record *record, covey_sequence s) {
  return s.queries <= record->decoded_queries && s.keys > COVEY_MOST_KEYS_BESIDE_PROMPTS;
}

/* `token` and `keys` count from the sequence's first. */
typedef struct covey_attention_tile {
  covey_sequence sequence;
  int32_t token, head, kv_head;
  covey_key_range keys; /* All that any of its rows sees. `end` is not below `first`. */
  bool has_gaps; /* Whether the key mask hides some of those; or of the rows, if they are keys. */
} covey_attention_tile;

/* For each set of heads. */
COVEY_INLINE uint32_t covey_query_tiles(const covey_attention_record *record, int bands,
                                        int32_t queries) {
  const uint32_t tokens = (uint32_t)bands * record->band_tokens;
  return covey_quotient((uint32_t)queries + tokens - 1, tokens);
}

COVEY_INLINE uint32_t covey_jobs_of_tiles(const covey_attention_table *table, uint32_t tiles) {
  return table->pairs_tiles ? (tiles + 1) / 2 : tiles;
}

COVEY_INLINE int covey_sweep_of(const covey_attention_table *table, int32_t keys) {
  const float own = (float)keys, mean = (float)table->sweep_keys;
  return (own < 2 * mean) + (own < 1.3F * mean) + (own < 0.7F * mean) + (own < 0.35F * mean);
}

/* What tokens from `first` on see together, `count` of them or as many as there are. */
COVEY_INLINE covey_key_range covey_keys_of_tokens(covey_mask mask, covey_sequence s, int32_t first,
                                                  int32_t count) {
  const int32_t last = (first + count < s.queries ? first + count : s.queries) - 1;
  covey_key_range range = {covey_keys_seen(mask, s.queries, s.keys, first).first,
                           covey_keys_seen(mask, s.queries, s.keys, last).end};
  if (range.end < range.first) range.end = range.first;
  return range;
}

COVEY_INLINE covey_attention_tile covey_attention_tile_at(const covey_attention_table *table,
                                                          int bands, covey_sequence sequence,
                                                          uint32_t head_set, uint32_t tile) {
  const covey_attention_record *record = covey_attention_record_at(table, sequence.number);
  const int32_t tokens = bands * record->band_tokens, token = (int32_t)tile * tokens;
  const covey_attention_tile found = {
      sequence,
      token,
      (int32_t)head_set * record->pack,
      (int32_t)covey_quotient(head_set, (uint32_t)record->sets_per_kv),
      covey_keys_of_tokens(table->mask, sequence, token, tokens),
      false};
  return found;
}

/* One of `parts` shares of a tile's keys, in whole steps. */
COVEY_INLINE covey_key_range covey_kv_split_of(covey_key_range keys, int step, uint32_t part,
                                               uint32_t parts) {
  const uint32_t steps = (uint32_t)(keys.end - keys.first + step - 1) / (uint32_t)step;
  const covey_key_range share = {
      keys.first + step * (int32_t)(steps * part / parts),
      covey_clamped(keys.first + step * (int32_t)(steps * (part + 1) / parts), keys.end)};
  return share;
}

#endif
