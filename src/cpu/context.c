#include "cpu/context.h"

#include <stdio.h>
#include <stdlib.h>

#include "core/error.h"
#include "cpu/calls.h"

/* NOLINTNEXTLINE(readability-non-const-parameter): the GPU's sets it */
static covey_status explain_attention(const covey_context *context,
                                      const covey_attention_call *call, const char **kernels,
                                      int32_t *split_kv) {
  (void)split_kv;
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

static covey_status allocate(covey_context *context, size_t bytes, covey_stream stream,
                             char **scratch) {
  (void)context;
  (void)stream;
  *scratch = aligned_alloc(COVEY_CPU_LINE, bytes);
  return *scratch ? COVEY_OK
                  : COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for %zu bytes of scratch", bytes);
}

static covey_status release(covey_context *context, char *scratch, covey_stream stream,
                            covey_status status) {
  (void)context;
  (void)stream;
  free(scratch);
  return status;
}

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
  if (cpu->lent.run && covey_fork_depth() == 0) {
    snprintf(text, sizeof cpu->base.description, "CPU, %s, lent threads", title);
  } else {
    snprintf(text, sizeof cpu->base.description, "CPU, %s, %d thread%s", title, threads,
             threads == 1 ? "" : "s");
  }
}

static const covey_attention_backend attention = {
    .run = covey_cpu_attention, .explain = explain_attention, .append = covey_cpu_append};

static const covey_backend_functions functions = {.gemm = &covey_cpu_gemm,
                                                  .attention = &attention,
                                                  .moe = &covey_cpu_moe,
                                                  .lora = &covey_cpu_lora,
                                                  .quantize = &covey_cpu_quantize,
                                                  .kernel_name = kernel_name,
                                                  .attention_kernel_name = kernel_name,
                                                  .allocate = allocate,
                                                  .release = release,
                                                  .wait = wait,
                                                  .destroy = destroy};

covey_status covey_cpu_open(const covey_context_options *options, covey_context **context) {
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
