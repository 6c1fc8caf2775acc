/* The blocks of keys that a tile of rows goes through, and each row's scores in them.
 *
 * Keys that a mask hides from the whole tile are left out where a block would begin or end with
 * them. So is such a key whose K or V is not finite, since its weight of 0 would make a NaN. */
#ifndef COVEY_CPU_ATTENTION_BLOCK_H
#define COVEY_CPU_ATTENTION_BLOCK_H

#include "cpu/attention_tile.h"

typedef struct covey_cpu_block {
  covey_cpu_span keys; /* Up to COVEY_CPU_BLOCK_KEYS. */
  int64_t number;      /* From 0, and -1 until there has been one. */

  const covey_cpu_rows *rows;
  int32_t end; /* Of all the blocks. */
  double scale;
  bool is_plain, has_gaps;
  covey_cpu_span scanned; /* The keys that `shown` tells of. */
  uint8_t shown[COVEY_CPU_BLOCK_KEYS];
  uint64_t dropout_state;
  uint32_t key_words[COVEY_CPU_BLOCK_KEYS];
  covey_cpu_score_changes changes; /* Of the last row that was asked for. */
} covey_cpu_block;

/* `keys` must be among covey_cpu_keys_of_tile's. */
void covey_cpu_start_blocks(covey_cpu_block *block, const covey_cpu_rows *rows,
                            covey_cpu_span keys);

/* False if there is none. */
bool covey_cpu_next_block(covey_cpu_block *block);

const covey_cpu_score_changes *covey_cpu_changes_of(covey_cpu_block *block, int row);

/* One row of the tile's products with the block's keys. It holds until the next is asked for. */
static inline covey_cpu_score_row covey_cpu_score_row_of(covey_cpu_block *block, int row,
                                                         const covey_cpu_sums *products) {
  const covey_cpu_sequence *s = block->rows->sequence;
  const covey_cpu_span seen = covey_keys_seen(s->call->scores.mask, s->queries, s->keys,
                                              covey_cpu_query_of(block->rows, row));
  return (covey_cpu_score_row){covey_cpu_row_of(products, row),
                               products->cols,
                               {seen.first - block->keys.first, seen.end - block->keys.first},
                               block->scale,
                               &s->call->scores,
                               block->is_plain ? NULL : covey_cpu_changes_of(block, row)};
}

#endif
