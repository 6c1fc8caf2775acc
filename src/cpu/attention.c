/* Cuts a call into sequences. */
#include "cpu/attention.h"

#include <stdlib.h>

#include "cpu/attention_passes.h"
#include "cpu/offsets.h"

static void attend(const covey_attention_call *call, int64_t index, covey_cpu_span queries,
                   covey_cpu_span keys, covey_cpu_scratch *scratch) {
  const covey_cpu_sequence sequence = {.call = call,
                                       .problem = &call->problems[index],
                                       .first_query = queries.first,
                                       .queries = queries.end - queries.first,
                                       .first_key = keys.first,
                                       .keys = keys.end - keys.first};
  if (call->gradients) {
    covey_cpu_attention_backward(&sequence, &call->gradients[index], scratch);
  } else {
    covey_cpu_attention_forward(&sequence, scratch);
  }
}

static void attend_list(const covey_attention_call *call, covey_cpu_scratch *scratch) {
  for (int64_t index = 0; index < call->count; ++index) {
    const covey_attention_problem *p = &call->problems[index];
    if (!covey_pass_writes(call, p)) continue;
    attend(call, index, (covey_cpu_span){0, (int32_t)p->queries},
           (covey_cpu_span){0, (int32_t)p->keys}, scratch);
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

/* Queries in no sequence make sequences with no keys; unused keys and those in no sequence make
 * sequences with no queries. */
static void attend_packed(const covey_attention_call *call, covey_cpu_scratch *scratch) {
  const covey_offsets *q_offsets = &call->packing->queries, *k_offsets = &call->packing->keys;
  const int64_t sequences = q_offsets->count - 1;
  const covey_cpu_span none = {0, 0};
  covey_cpu_span keys = none;
  attend(call, 0, (covey_cpu_span){0, offset_at(q_offsets, 0)}, none, scratch);
  for (int64_t at = 0; at < sequences; ++at) {
    const covey_cpu_span queries = {offset_at(q_offsets, at), offset_at(q_offsets, at + 1)};
    const int32_t first_key = offset_at(k_offsets, at);
    attend(call, 0, none, (covey_cpu_span){keys.end, first_key}, scratch);
    keys = (covey_cpu_span){first_key, first_key + (int32_t)used_keys_at(call->packing, at)};
    attend(call, 0, queries, keys, scratch);
  }
  const covey_attention_problem *whole = call->problems;
  attend(call, 0, (covey_cpu_span){offset_at(q_offsets, sequences), (int32_t)whole->queries}, none,
         scratch);
  attend(call, 0, none, (covey_cpu_span){keys.end, (int32_t)whole->keys}, scratch);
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
