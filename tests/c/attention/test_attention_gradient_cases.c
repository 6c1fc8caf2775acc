/* The backward pass of the examples, in both forms and on every kernel and dtype. */
#include "support/attention/examples.h"
#include "support/attention/verify.h"
#include "support/each_kernel.h"
#ifdef COVEY_HAS_CUDA
#include "support/cuda.h"
#endif

/* In 16 bits an eighth's multiples are exact; others show the rounding of the weights and the sum.
 * Wider weights show that they are exponentials of a rounded lse. */
static double tolerance_of(covey_dtype dtype, double d_v) {
  const dtype_facts *facts = facts_of(dtype);
  double roundings = facts->size > 2 ? 16 : 8 * d_v == rint(8 * d_v) ? 0 : 2;
  return roundings * facts->roundoff * d_v;
}

/* As q is zero, so is d_k. */
static bool key_gives(const attention_call *call, const char *name, int64_t key, double d_v) {
  const attention *a = &call->whole;
  for (int64_t i = 0; i < a->kv_heads * a->dim && !isnan(d_v); i++) {
    const int64_t at[] = {key, i / a->dim, i % a->dim};
    if (!example_gives(call, name, &a->d_v, at, d_v, tolerance_of(call->options.dtype, d_v)) ||
        !example_gives(call, name, &a->d_k, at, 0, 0))
      return false;
  }
  return true;
}

static void check_example(const attention_call *call, const example *e, const double *d_v,
                          attention_form form) {
  example_run(call, form);
  example_expect_right(call, e->name, form);
  example_ask_for_means(call);
  example_run(call, form);
  for (int64_t key = 0; key < e->keys; key++)
    if (!key_gives(call, e->name, key, d_v[key])) break;
  example_expect_right(call, e->name, form);
}

static void all_cases(arena *memory, covey_dtype dtype, const char *kernel) {
  const double lone_d_v[MOST_KEYS] = {(double)mostly_empty.group};
  for (int form = 0; form <= FORM_PACKED; form++) {
    for (int64_t i = 0; i <= example_count; i++) {
      const example *e = i < example_count ? &examples[i] : &mostly_empty;
      attention_call call = example_call(memory, dtype, kernel, PASS_BACKWARD, e);
      check_example(&call, e, i < example_count ? e->d_v : lone_d_v, (attention_form)form);
      attention_free(&call);
    }
  }
}

#ifdef COVEY_HAS_CUDA
/* It is a new context's first call, and the context is gone before any replay. */
static cudaGraphExec_t capture_first_call(const attention_call *call, attention_form form) {
  const device *usual = call->memory->device;
  device fresh = *usual;
  fresh.context = device_new_context(usual);
  call->memory->device = &fresh;
  capture_begin(&fresh);
  example_launch(call, form);
  cudaGraphExec_t graph = capture_end(&fresh);
  call->memory->device = usual;
  covey_context_destroy(fresh.context);
  return graph;
}

static void replay(const attention_call *call, cudaGraphExec_t graph) {
  const char *complaint = attention_prepare_backward(call);
  CHECK_THAT(!complaint, "in the forward pass: %s", complaint);
  arena_upload(call->memory);
  REQUIRE_CUDA(cudaGraphLaunch(graph, call->memory->device->stream));
  example_collect(call->memory);
}

/* The batch is captured with its old offsets, and the list with the new lengths. */
static void replays(arena *memory, covey_dtype dtype, const char *kernel) {
  attention_call call = example_call(memory, dtype, kernel, PASS_BACKWARD, &halves);
  for (int form = FORM_PACKED; form >= FORM_LIST; form--) {
    cudaGraphExec_t graph = capture_first_call(&call, (attention_form)form);
    example_set_offsets(&call, one_and_the_rest, one_and_the_rest);
    attention_cut(&call);
    attention_fill(&call);
    replay(&call, graph);
    example_expect_right(&call, "a first replay", (attention_form)form);
    example_ask_for_means(&call);
    replay(&call, graph);
    /* Wider sums of 511 weights are not exact. */
    for (int64_t key = 0; key < halves.keys && facts_of(dtype)->size == 2; key++)
      if (!key_gives(&call, "a second replay", key, 1)) break;
    example_expect_right(&call, "a second replay", (attention_form)form);
    REQUIRE_CUDA(cudaGraphExecDestroy(graph));
  }
  attention_free(&call);
}
#endif

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
#ifdef COVEY_HAS_CUDA
  /* First, so that a capture meets kernels that have never run. */
  if (on.backend == COVEY_BACKEND_CUDA)
    for_each_kernel(&memory, covey_attention_kernel_name, replays);
#endif
  for_each_kernel(&memory, covey_attention_kernel_name, all_cases);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
