/* A plan is a slot that holds the current binding, which a back end made and nobody changes. */
#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>

#include "core/error.h"
#include "core/error_flag.h"
#include "gemm/backend.h"
#include "gemm/check_quantized.h"
#include "gemm/options.h"

typedef struct sizes {
  int64_t m, n, k;
} sizes;

struct covey_plan {
  covey_context *context;
  covey_gemm_call call; /* Its problems are not kept. */
  /* A lock that makes reading `binding` and retaining it one step: 0, or 1 + its holder's fork
   * depth. A mutex that another thread held at a fork would stay locked in the child. */
  atomic_uint holder;
  covey_binding *binding;
  sizes sizes[];
};

static void lock(covey_plan *plan) {
  const unsigned this_process = covey_fork_depth() + 1;
  while (atomic_exchange(&plan->holder, this_process) == this_process) (void)sched_yield();
}

static void unlock(covey_plan *plan) {
  atomic_store_explicit(&plan->holder, 0, memory_order_release);
}

static covey_binding *retain_binding(covey_plan *plan) {
  lock(plan);
  covey_binding *binding = plan->binding;
  atomic_fetch_add(&binding->references, 1);
  unlock(plan);
  return binding;
}

static void release_binding(const covey_plan *plan, covey_binding *binding) {
  if (atomic_fetch_sub(&binding->references, 1) == 1) plan->context->backend->gemm->unbind(binding);
}

static covey_status bind(const covey_plan *plan, covey_gemm_list list, covey_stream stream,
                         covey_binding **binding) {
  COVEY_TRY(covey_check_list(&list));
  COVEY_TRY(plan->context->backend->gemm->bind(plan->context, &list, stream, binding));
  (*binding)->is_quantized = list.b_quantization != NULL;
  atomic_init(&(*binding)->references, 1);
  return COVEY_OK;
}

static covey_status check_count(const covey_plan *plan, int64_t count) {
  if (!plan) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "plan is null");
  if (count == plan->call.count) return COVEY_OK;
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    "count is %" PRId64 " but the plan has %" PRId64 " problems", count,
                    plan->call.count);
}

covey_status covey_plan_create(covey_context *context, const covey_gemm_options *options,
                               const covey_gemm_problem *problems, int64_t count,
                               covey_stream stream, covey_plan **plan) {
  if (!plan) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "plan is null");
  *plan = NULL;
  covey_gemm_list list;
  COVEY_TRY(covey_read_gemm_options(context, options, &list));
  COVEY_TRY(covey_set_problems(&list.call, problems, "problems", count, "count"));
  COVEY_TRY(covey_check_resident_count(count, "count"));

  covey_plan *created = malloc(sizeof *created + (size_t)count * sizeof(sizes));
  if (!created)
    return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for a plan of %" PRId64 " problems", count);
  created->context = context;
  const covey_status status = bind(created, list, stream, &created->binding);
  if (status != COVEY_OK) {
    free(created);
    return status;
  }
  created->call = list.call;
  created->call.problems = NULL;
  created->call.fresh_outputs = false; /* Nobody has vouched for a later binding. */
  atomic_init(&created->holder, 0);
  for (int64_t index = 0; index < count; ++index) {
    created->sizes[index] = (sizes){problems[index].m, problems[index].n, problems[index].k};
  }
  atomic_fetch_add(&context->references, 1);
  *plan = created;
  return COVEY_OK;
}

covey_status covey_plan_run(covey_plan *plan, covey_stream stream) {
  if (!plan) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "plan is null");
  COVEY_TRY(covey_take_fault(plan->context));
  covey_binding *binding = retain_binding(plan);
  const covey_status status = plan->context->backend->gemm->run(plan->context, binding, stream);
  release_binding(plan, binding);
  return status;
}

covey_status covey_plan_rebind(covey_plan *plan, const covey_gemm_problem *problems, int64_t count,
                               covey_stream stream) {
  COVEY_TRY(check_count(plan, count));
  lock(plan);
  const bool is_quantized = plan->binding->is_quantized;
  unlock(plan);
  if (!is_quantized) return covey_plan_rebind_quantized(plan, problems, NULL, NULL, count, stream);
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    "the plan has a quantised B, so rebind it with covey_plan_rebind_quantized");
}

covey_status covey_plan_rebind_quantized(covey_plan *plan, const covey_gemm_problem *problems,
                                         const covey_quantization *a_quantization,
                                         const covey_quantization *b_quantization, int64_t count,
                                         covey_stream stream) {
  COVEY_TRY(check_count(plan, count));
  covey_gemm_call call = plan->call;
  COVEY_TRY(covey_set_problems(&call, problems, "problems", count, "count"));
  for (int64_t index = 0; index < count; ++index) {
    const covey_gemm_problem *p = &problems[index];
    const sizes planned = plan->sizes[index];
    if (p->m == planned.m && p->n == planned.n && p->k == planned.k) continue;
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "problem %" PRId64 ": (m, n, k) is (%" PRId64 ", %" PRId64 ", %" PRId64
                      ") but the plan has (%" PRId64 ", %" PRId64 ", %" PRId64 ")",
                      index, p->m, p->n, p->k, planned.m, planned.n, planned.k);
  }
  covey_binding *binding = NULL;
  COVEY_TRY(bind(plan, (covey_gemm_list){call, b_quantization, a_quantization}, stream, &binding));

  lock(plan);
  covey_binding *previous = plan->binding;
  plan->binding = binding;
  unlock(plan);
  release_binding(plan, previous);
  return COVEY_OK;
}

covey_status covey_plan_explain(covey_plan *plan, const char **kernels, int64_t count) {
  COVEY_TRY(check_count(plan, count));
  if (count > 0 && !kernels) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "kernels is null");
  covey_binding *binding = retain_binding(plan);
  for (int64_t index = 0; index < count; ++index) kernels[index] = binding->kernels[index];
  release_binding(plan, binding);
  return COVEY_OK;
}

void covey_plan_destroy(covey_plan *plan) {
  if (!plan) return;
  release_binding(plan, plan->binding);
  covey_context_destroy(plan->context);
  free(plan);
}
