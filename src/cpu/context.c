#include "cpu/context.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/backend.h"
#include "core/error.h"
#include "core/fault.h"
#include "cpu/attention.h"
#include "cpu/products.h"
#include "cpu/ragged.h"
#include "cpu/route.h"
#include "cpu/state.h"
#include "cpu/steps.h"

typedef struct cpu_binding {
  covey_binding base;
  covey_gemm_call call;
  covey_gemm_problem problems[]; /* The kernels' names follow. */
} cpu_binding;

static const covey_gemm_problem *listed_at(const void *source, int64_t index,
                                           covey_gemm_problem *room) {
  (void)room;
  return &((const covey_gemm_call *)source)->problems[index];
}

static covey_status gemm(covey_context *context, const covey_gemm_call *call, covey_stream stream) {
  (void)stream;
  return covey_cpu_products(context, call, listed_at, call, call->count);
}

/* For a table that has bad records. */
static const covey_gemm_problem *checked_at(const void *source, int64_t index,
                                            covey_gemm_problem *room) {
  static const uint64_t nan_word = UINT64_MAX;
  const covey_gemm_call *call = source;
  *room = call->problems[index];
  if (!covey_problem_fault(room, call->dtypes)) return room;
  return covey_spoil_record(room, call->dtypes, &nan_word) ? room : NULL;
}

static covey_status gemm_table(covey_context *context, const covey_gemm_call *call,
                               const void *count, covey_index_type count_type,
                               covey_stream stream) {
  (void)stream;
  uint64_t report = 0;
  const int64_t length = covey_table_length(call, count, count_type, &report);
  for (int64_t index = 0; index < length && !report; ++index) {
    const int fault = covey_problem_fault(&call->problems[index], call->dtypes);
    if (fault) report = covey_fault_report(index, fault);
  }
  COVEY_TRY(covey_cpu_products(context, call, report ? checked_at : listed_at, call, length));
  uint64_t none = 0; /* An earlier report stays. */
  if (report) (void)atomic_compare_exchange_strong(context->error_flag, &none, report);
  return COVEY_OK;
}

static covey_status explain(const covey_context *context, const covey_gemm_call *call,
                            const char **kernels) {
  const char *kernel =
      covey_cpu_instruction_set_for(context, call->kernel, call->dtypes.in)->kernel;
  for (int64_t index = 0; index < call->count; ++index) {
    kernels[index] = covey_has_output(&call->problems[index]) ? kernel : COVEY_NO_KERNEL;
  }
  return COVEY_OK;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the GPU's sets it */
static const char *explain_ragged(const covey_context *context, const covey_ragged_call *call,
                                  int32_t *split_k) {
  (void)split_k;
  return covey_cpu_instruction_set_for(context, call->options.kernel, call->options.dtypes.in)
      ->kernel;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the GPU's sets it */
static covey_status explain_attention(const covey_context *context,
                                      const covey_attention_call *call, const char **kernels,
                                      int32_t *key_parts) {
  (void)key_parts;
  const char *kernel = covey_cpu_instruction_set_for(context, call->kernel, call->dtype)->kernel;
  for (int64_t index = 0; index < call->count; ++index) {
    const bool runs = covey_pass_writes(call, &call->problems[index]);
    kernels[index] = runs ? kernel : COVEY_NO_KERNEL;
  }
  return COVEY_OK;
}

static const char *kernel_name(const covey_context *context, covey_dtype dtype, int32_t index) {
  (void)context;
  const covey_cpu_instruction_set *set = covey_cpu_instruction_set_at(dtype, index);
  return set ? set->kernel : NULL;
}

static covey_status bind(covey_context *context, const covey_gemm_call *call, covey_stream stream,
                         covey_binding **binding) {
  (void)stream;
  cpu_binding *copy =
      malloc(sizeof *copy + (size_t)call->count * (sizeof(covey_gemm_problem) + sizeof(char *)));
  if (!copy)
    return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory to keep %" PRId64 " problems", call->count);
  for (int64_t index = 0; index < call->count; ++index)
    copy->problems[index] = call->problems[index];
  copy->call = *call;
  copy->call.problems = copy->problems;
  copy->base.kernels = (const char **)(copy->problems + call->count);
  *binding = &copy->base;
  return explain(context, call, copy->base.kernels);
}

static covey_status run(covey_context *context, covey_binding *binding, covey_stream stream) {
  return gemm(context, &((cpu_binding *)binding)->call, stream);
}

static void unbind(covey_binding *binding) { free(binding); }

/* Each call has finished before it returned. */
static covey_status wait(covey_context *context, covey_stream stream) {
  (void)context;
  (void)stream;
  return COVEY_OK;
}

static void destroy(covey_context *context) {
  covey_cpu_context *cpu = (covey_cpu_context *)context;
  covey_cpu_pool_close(&cpu->pool);
  covey_cpu_clear_shelf(&cpu->shelf);
  free(context);
}

/* Lent threads are not counted here, since their number may change from call to call. */
static void describe(covey_cpu_context *cpu) {
  char *text = cpu->base.description;
  const char *title = cpu->defaults.of_dtype[COVEY_BF16]->title;
  const int threads = (int)covey_min(cpu->pool.processors, cpu->max_threads);
  if (cpu->lent.run && covey_cpu_fork_depth() == 0) {
    snprintf(text, sizeof cpu->base.description, "CPU, %s, lent threads", title);
  } else {
    snprintf(text, sizeof cpu->base.description, "CPU, %s, %d thread%s", title, threads,
             threads == 1 ? "" : "s");
  }
}

covey_status covey_cpu_context_create(const covey_context_options *options,
                                      covey_context **context) {
  static const covey_backend_functions functions = {.gemm = gemm,
                                                    .explain = explain,
                                                    .kernel_name = kernel_name,
                                                    .bind = bind,
                                                    .run = run,
                                                    .unbind = unbind,
                                                    .gemm_table = gemm_table,
                                                    .gemm_ragged = covey_cpu_gemm_ragged,
                                                    .explain_ragged = explain_ragged,
                                                    .attention = covey_cpu_attention,
                                                    .explain_attention = explain_attention,
                                                    .attention_kernel_name = kernel_name,
                                                    .allocate = covey_cpu_allocate,
                                                    .release = covey_cpu_release,
                                                    .route = covey_cpu_route,
                                                    .step = covey_cpu_step,
                                                    .wait = wait,
                                                    .destroy = destroy};
  covey_cpu_defaults defaults = {0};
  COVEY_TRY(covey_cpu_choose_defaults(&defaults));
  covey_cpu_context *created = malloc(sizeof *created);
  if (!created) return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for a context");
  *created = (covey_cpu_context){
      .base = {.backend = &functions, .references = 1, .error_flag = &created->error_flag},
      .defaults = defaults};
  created->lent = options->threads;
  created->max_threads = (int32_t)covey_min(options->max_threads ? options->max_threads : INT32_MAX,
                                            COVEY_CPU_MOST_THREADS);
  covey_cpu_pool_open(&created->pool);
  describe(created);
  *context = &created->base;
  return COVEY_OK;
}
