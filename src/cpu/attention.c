/* Hands a call's sequences to the tile scheduler, once for each pass that it needs. */
#include "cpu/attention_pages.h"
#include "cpu/attention_passes.h"
#include "cpu/calls.h"
#include "cpu/context.h"
#include "cpu/tile_scheduler.h"

/* No stage reads what another writes, so their items all go on one line. */
typedef struct stage {
  const covey_cpu_pass *pass;
  covey_cpu_find_sequence *find;
  int64_t count;
} stage;

enum { D_BIAS, MAIN, D_SINKS, STAGES };

typedef struct batch {
  const covey_attention_call *call;
  const covey_cpu_kernels *kernels;
  const covey_cpu_pair_kernel *pairs;
  stage stages[STAGES];
} batch;

static const covey_cpu_pass *find_item(const batch *all, int64_t index, covey_cpu_sequence *s,
                                       covey_cpu_member *room) {
  const stage *at = all->stages;
  while (index >= at->count) index -= at++->count;
  s->call = all->call;
  s->kernels = all->kernels;
  s->pairs = all->pairs;
  at->find(s, index, room);
  return at->pass;
}

static double cost_of(const void *items, int64_t index) {
  covey_cpu_sequence sequence;
  covey_cpu_member room;
  return find_item(items, index, &sequence, &room)->cost_of(&sequence);
}

static void attend(const void *items, covey_cpu_worker *worker) {
  for (covey_cpu_share share; covey_cpu_next_share(worker, 0, &share);) {
    covey_cpu_sequence sequence = {.scratch = worker->scratch};
    covey_cpu_member room;
    const covey_cpu_pass *pass = find_item(items, share.index, &sequence, &room);
    const int64_t parts = pass->parts_of(&sequence);
    pass->compute(&sequence, covey_cpu_parts_before(&share, share.from, parts),
                  covey_cpu_parts_before(&share, share.to, parts));
  }
}

static void plan_stages(const covey_attention_call *call, stage *stages) {
  const covey_cpu_pass *pass = call->gradients ? &covey_cpu_backward_pass : &covey_cpu_forward_pass;
  const int64_t problems = covey_cpu_count_problems(call);
  stages[MAIN] = call->packing
                     ? (stage){pass, covey_cpu_find_packed, covey_cpu_count_packed(call->packing)}
                     : (stage){pass, covey_cpu_find_problem, problems};
  for (int64_t at = 0; call->gradients && at < call->count; ++at) {
    if (call->gradients[at].d_bias.data)
      stages[D_BIAS] = (stage){&covey_cpu_d_bias_pass, covey_cpu_find_problem, problems};
    if (call->gradients[at].d_sinks)
      stages[D_SINKS] = (stage){&covey_cpu_d_sinks_pass, covey_cpu_find_problem, problems};
  }
}

covey_status covey_cpu_attention(covey_context *context, const covey_attention_call *call,
                                 covey_stream stream) {
  (void)stream;
  if (call->packing)
    COVEY_TRY(call->paging ? covey_cpu_check_pages(call) : covey_cpu_check_packing(call->packing));
  const covey_cpu_instruction_set *set =
      covey_cpu_instruction_set_for(context, call->kernel, call->dtype);
  batch all = {
      .call = call, .kernels = covey_cpu_kernels_of(set, call->dtype), .pairs = set->pairs};
  plan_stages(call, all.stages);
  int64_t count = 0;
  for (int at = 0; at < STAGES; ++at) count += all.stages[at].count;
  return covey_cpu_run_tiles(context, &(covey_cpu_job){&all, count, cost_of, attend});
}
