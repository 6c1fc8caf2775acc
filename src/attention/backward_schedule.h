/* The backward pass's records. Shared by host and device.
 *
 * Its kernels hold a tile of rows and stream columns past it, as the forward pass does:
 *
 *   weights = exp(scale * first(rows) . first(columns) - lse)
 *   slopes  = weights * (second(rows) . second(columns) - delta),  delta = d_out . out - d_lse
 *   gradient of first(rows)  = scale * slopes first(columns)
 *   gradient of second(rows) = weights second(columns)
 *
 * For d_q the rows are (q, d_out) and the columns (k, v). For d_k and d_v the two change places,
 * and so do the record's queries and keys and the mask's sides. */
#ifndef COVEY_ATTENTION_BACKWARD_SCHEDULE_H
#define COVEY_ATTENTION_BACKWARD_SCHEDULE_H

#include "attention/schedule.h"

enum {
  /* With up to this many keys, few tiles need a query's delta, and each works it out. */
  COVEY_KEYS_WITHOUT_SCRATCH = 128,
  COVEY_HELPER_THREADS = 128, /* Of the kernels before and after. */
  COVEY_HELPER_ROWS = 64      /* What a block of theirs takes at a time. */
};

typedef struct __attribute__((aligned(COVEY_TABLE_ALIGNMENT))) covey_backward_record {
  covey_attention_record first; /* q is the rows' first, k and v the columns', out q's gradient. */
  covey_heads_input second;
  covey_heads_output second_gradient; /* Only where the rows are keys. */
  covey_heads_input result;           /* The forward pass's out. */
  covey_input d_lse;
  void *deltas;  /* Scratch, heads by queries; or null. */
  float *q_sums; /* Scratch, heads by queries by covey_q_sums_pitch; or null. */
  double scale;
  int32_t column_heads; /* The heads of columns that each head of rows meets. */
  uint8_t second_map, second_gradient_map;
} covey_backward_record;

COVEY_INLINE const covey_backward_record *covey_backward_of(const covey_attention_record *record) {
  return (const covey_backward_record *)record;
}

/* Within each 16, sums lie in the order that lanes hold them: 0 1 8 9, 2 3 10 11, and so on. */
COVEY_INLINE int covey_q_sums_pitch(int dim) { return (dim + 15) / 16 * 16; }

#endif
