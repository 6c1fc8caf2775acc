/* One tile of one attention, on the calling thread. */
#ifndef COVEY_CPU_ATTENTION_TILE_H
#define COVEY_CPU_ATTENTION_TILE_H

#include "base/attention_call.h"
#include "cpu/multiply.h"

/* The tokens of a problem that attend to each other: in a list, all of them. */
typedef struct covey_cpu_sequence {
  const covey_attention_problem *problem;
  int32_t first_query, queries, first_key, keys;
} covey_cpu_sequence;

/* From 1 to COVEY_CPU_TILE rows that share a KV head: successive queries of one head, or
 * successive heads of one query. */
typedef struct covey_cpu_rows {
  int32_t query, head; /* Of the first row. The query counts from the sequence's start. */
  int32_t count;
  bool across_heads;
} covey_cpu_rows;

/* Writes those rows of out and lse. */
void covey_cpu_attention_tile(const covey_attention_call *call, const covey_cpu_sequence *sequence,
                              covey_cpu_rows rows, covey_cpu_scratch *scratch);

#endif
