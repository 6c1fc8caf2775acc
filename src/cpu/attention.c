/* Cuts a call into sequences, and hands them to the tile scheduler. */
#include "attention/operands.h"
#include "core/fault.h"
#include "cpu/attention_passes.h"
#include "cpu/calls.h"
#include "cpu/context.h"
#include "cpu/tile_scheduler.h"

typedef struct batch {
  const covey_attention_call *call;
  const covey_cpu_kernels *kernels;
  const covey_cpu_pair_kernel *pairs;
  const covey_cpu_pass *pass;
} batch;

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
  COVEY_TRY(
      covey_cpu_check_offsets(&covey_attention_rows[COVEY_ATTENTION_Q_OFFSETS], &packing->queries));
  COVEY_TRY(
      covey_cpu_check_offsets(&covey_attention_rows[COVEY_ATTENTION_K_OFFSETS], &packing->keys));
  for (int64_t at = 0; at < packing->keys.count - 1; ++at) {
    if (!covey_packing_report(packing, at + 1)) continue;
    const int64_t used = used_keys_at(packing, at), keys = length_at(&packing->keys, at);
    return COVEY_FAIL_IN(
        language, COVEY_INVALID_ARGUMENT,
        "%s[%" PRId64 "] is %" PRId64 ", which %s; it must be from 0 to %" PRId64,
        covey_name_in(language, &covey_attention_rows[COVEY_ATTENTION_USED_KEYS].names), at, used,
        used < 0 ? "is negative" : "passes its sequence's keys", keys);
  }
  return COVEY_OK;
}

/* Each packed sequence stands between two gaps. A gap has the queries that lie in no sequence, and
 * the keys that lie in none or are unused. They see nothing of each other, so it makes two items.
 */
enum { GAP_QUERIES, GAP_KEYS, SEQUENCE, ITEMS_FOR_A_SEQUENCE };

static void find_packed(const covey_attention_call *call, int64_t index, covey_cpu_span *queries,
                        covey_cpu_span *keys) {
  const covey_offsets *q_offsets = &call->packing->queries, *k_offsets = &call->packing->keys;
  const int64_t at = index / ITEMS_FOR_A_SEQUENCE;
  const bool is_first = at == 0, is_last = at == q_offsets->count - 1;
  const int32_t query = offset_at(q_offsets, at), key = offset_at(k_offsets, at);
  if (index % ITEMS_FOR_A_SEQUENCE == GAP_QUERIES) {
    *queries =
        (covey_cpu_span){is_first ? 0 : query, is_last ? (int32_t)call->problems->queries : query};
  } else if (index % ITEMS_FOR_A_SEQUENCE == GAP_KEYS) {
    if (!is_first)
      keys->first = offset_at(k_offsets, at - 1) + (int32_t)used_keys_at(call->packing, at - 1);
    keys->end = is_last ? (int32_t)call->problems->keys : key;
  } else {
    *queries = (covey_cpu_span){query, offset_at(q_offsets, at + 1)};
    *keys = (covey_cpu_span){key, key + (int32_t)used_keys_at(call->packing, at)};
  }
}

static covey_cpu_sequence sequence_at(const batch *all, int64_t index) {
  const covey_attention_call *call = all->call;
  const int64_t member = call->packing ? 0 : index;
  const covey_attention_problem *p = &call->problems[member];
  covey_cpu_span queries = {0, 0}, keys = {0, 0};
  if (call->packing) {
    find_packed(call, index, &queries, &keys);
  } else if (covey_pass_writes(call, p)) {
    queries.end = (int32_t)p->queries;
    keys.end = (int32_t)p->keys;
  }
  return (covey_cpu_sequence){.call = call,
                              .problem = p,
                              .gradients = call->gradients ? &call->gradients[member] : NULL,
                              .first_query = queries.first,
                              .queries = queries.end - queries.first,
                              .first_key = keys.first,
                              .keys = keys.end - keys.first,
                              .kernels = all->kernels,
                              .pairs = all->pairs};
}

/* The middle query stands for all. A key is packed, and a score weighed, in the time of some tens
 * of multiplications. */
static double cost_of(const void *items, int64_t index) {
  const batch *all = items;
  const covey_cpu_sequence s = sequence_at(all, index);
  if (s.queries == 0 && (s.keys == 0 || !s.gradients)) return 0;
  const covey_attention_problem *p = s.problem;
  const covey_cpu_span seen =
      covey_keys_seen(s.call->scores.mask, s.queries, s.keys, s.queries / 2);
  const double rows = (double)s.queries * (double)p->heads,
               keys = (double)s.keys * (double)p->kv_heads;
  const double scores = rows * (seen.end - seen.first), dims = (double)(p->dim + p->v_dim);
  return 200 + all->pass->products * (0.008 * scores * (dims + 30) + 0.2 * (rows + keys) * dims);
}

static void attend(const void *items, covey_cpu_worker *worker) {
  const batch *all = items;
  for (covey_cpu_share share; covey_cpu_next_share(worker, 0, &share);) {
    covey_cpu_sequence sequence = sequence_at(all, share.index);
    sequence.scratch = worker->scratch;
    const int64_t parts = all->pass->parts_of(&sequence);
    all->pass->compute(&sequence, covey_cpu_parts_before(&share, share.from, parts),
                       covey_cpu_parts_before(&share, share.to, parts));
  }
}

covey_status covey_cpu_attention(covey_context *context, const covey_attention_call *call,
                                 covey_stream stream) {
  (void)stream;
  if (call->packing) COVEY_TRY(check_packing(call->packing));
  const covey_cpu_instruction_set *set =
      covey_cpu_instruction_set_for(context, call->kernel, call->dtype);
  const batch all = {call, covey_cpu_kernels_of(set, call->dtype), set->pairs,
                     call->gradients ? &covey_cpu_backward_pass : &covey_cpu_forward_pass};
  const int64_t count =
      call->packing ? call->packing->queries.count * ITEMS_FOR_A_SEQUENCE - 1 : call->count;
  return covey_cpu_run_tiles(context, &(covey_cpu_job){&all, count, cost_of, attend});
}
