/* Cuts a call into sequences, and each sequence into tiles. */
#include "cpu/attention.h"

#include <stdlib.h>

#include "cpu/attention_tile.h"
#include "cpu/offsets.h"

/* A tile packs its keys anew, so it takes its rows from whichever side has more: when decoding,
 * that is the heads of one KV head. */
static void attend(const covey_attention_call *call, covey_cpu_sequence sequence,
                   covey_cpu_scratch *scratch) {
  const int32_t heads = (int32_t)sequence.problem->heads;
  const int32_t group = heads / (int32_t)sequence.problem->kv_heads;
  const bool across_heads = group > sequence.queries;
  const int32_t head_step = across_heads ? COVEY_CPU_TILE : 1;
  const int32_t query_step = across_heads ? 1 : COVEY_CPU_TILE;
  for (int32_t first_head = 0; first_head < heads; first_head += group) {
    for (int32_t member = 0; member < group; member += head_step) {
      for (int32_t query = 0; query < sequence.queries; query += query_step) {
        const int32_t left = across_heads ? group - member : sequence.queries - query;
        const covey_cpu_rows rows = {query, first_head + member,
                                     (int32_t)covey_min(COVEY_CPU_TILE, left), across_heads};
        covey_cpu_attention_tile(call, &sequence, rows, scratch);
      }
    }
  }
}

static void attend_list(const covey_attention_call *call, covey_cpu_scratch *scratch) {
  for (int64_t index = 0; index < call->count; ++index) {
    const covey_attention_problem *p = &call->problems[index];
    if (!covey_attention_has_output(p)) continue;
    attend(call, (covey_cpu_sequence){p, 0, (int32_t)p->queries, 0, (int32_t)p->keys}, scratch);
  }
}

/* For offsets that have been checked. */
static int32_t offset_at(const covey_offsets *offsets, int64_t at) {
  return (int32_t)covey_index_at(offsets->ends, offsets->type, at);
}

static int32_t length_at(const covey_offsets *offsets, int64_t at) {
  return offset_at(offsets, at + 1) - offset_at(offsets, at);
}

static int64_t used_keys_at(const covey_packing *packing, int64_t at) {
  const covey_indices used = packing->used_keys;
  return used.data ? covey_index_at(used.data, used.type, at) : length_at(&packing->keys, at);
}

static covey_status check_packing(const covey_packing *packing) {
  COVEY_TRY(covey_cpu_check_offsets("q_offsets", &packing->queries));
  COVEY_TRY(covey_cpu_check_offsets("k_offsets", &packing->keys));
  for (int64_t at = 0; at < packing->keys.count - 1; ++at) {
    const int64_t used = used_keys_at(packing, at), keys = length_at(&packing->keys, at);
    if (used >= 0 && used <= keys) continue;
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "used_keys[%" PRId64 "] is %" PRId64
                      ", which %s; it must be from 0 to %" PRId64,
                      at, used, used < 0 ? "is negative" : "passes its sequence's keys", keys);
  }
  return COVEY_OK;
}

/* The queries before the first sequence and after the last are two sequences with no keys. */
static void attend_packed(const covey_attention_call *call, covey_cpu_scratch *scratch) {
  const covey_attention_problem *whole = call->problems;
  const covey_offsets *queries = &call->packing->queries, *keys = &call->packing->keys;
  const int64_t sequences = queries->count - 1;
  attend(call, (covey_cpu_sequence){whole, 0, offset_at(queries, 0), 0, 0}, scratch);
  for (int64_t at = 0; at < sequences; ++at) {
    const covey_cpu_sequence sequence = {whole, offset_at(queries, at), length_at(queries, at),
                                         offset_at(keys, at),
                                         (int32_t)used_keys_at(call->packing, at)};
    attend(call, sequence, scratch);
  }
  const int32_t end = offset_at(queries, sequences);
  attend(call, (covey_cpu_sequence){whole, end, (int32_t)whole->queries - end, 0, 0}, scratch);
}

covey_status covey_cpu_attention(covey_context *context, const covey_attention_call *call,
                                 covey_stream stream) {
  (void)context;
  (void)stream;
  if (call->packing) COVEY_TRY(check_packing(call->packing));
  covey_cpu_scratch *scratch = NULL;
  COVEY_TRY(covey_cpu_new_scratch(&scratch));
  if (call->packing) {
    attend_packed(call, scratch);
  } else {
    attend_list(call, scratch);
  }
  free(scratch);
  return COVEY_OK;
}
