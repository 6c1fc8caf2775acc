/* The libFuzzer target: one call of any entry point, on the CPU or on the fake driver. */
#include <stdlib.h>

#include "draw.h"
#include "support/check.h"
#include "support/rng.h"
#ifdef COVEY_HAS_CUDA
#include "support/without_gpu/lender.h"
#include "support/without_gpu/watch.h"
#endif

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

enum { MOST_NAMES = 1024 };

static void check_status(const drawing *d, covey_status status) {
  const char *name = operation_name(d->call.operation);
  CHECK_THAT(status <= COVEY_UNSUPPORTED, "%s: %s", name, covey_last_error());
  CHECK_THAT(status ? covey_last_error()[0] : !d->must_fail, "%s was not refused", name);
}

static void draw_call(drawing *d, const covey_context *context) {
  d->context = context;
  d->call.operation = (operation)draw_below(d, OPERATION_COUNT);
  if (d->call.operation <= ANY_RAGGED) {
    draw_products(d);
  } else if (d->call.operation <= ANY_BATCHED_BACKWARD) {
    draw_attentions(d);
  } else if (d->call.operation >= ANY_LORA) {
    draw_adapters(d);
  } else {
    draw_layer(d);
  }
}

/* A run gives what its explanation gave, unless the CPU finds bad offsets or choices. */
static covey_status explain_and_run(drawing *d, covey_context *context) {
  const char *names[MOST_NAMES];
  covey_status explained = COVEY_OK;
  const bool has_explanation = any_call_explain(context, &d->call, names, &explained);
  if (has_explanation) check_status(d, explained);
  if (d->too_large && !d->for_gpu && !explained) return COVEY_OK;
  const covey_status status = any_call_run(context, &d->call);
  check_status(d, status);
  if (explained || (has_explanation && d->for_gpu)) CHECK(status == explained);
  return status;
}

static void fuzz_cpu(drawing *d) {
  static covey_context *context;
  if (!context) REQUIRE_OK(covey_context_create(NULL, &context));
  draw_call(d, context);
  const uint64_t inputs = any_call_digest(&d->call, false);
  const uint64_t outputs = any_call_digest(&d->call, true);
  if (explain_and_run(d, context) != COVEY_OK) CHECK(any_call_digest(&d->call, true) == outputs);
  CHECK(any_call_digest(&d->call, false) == inputs);
  CHECK(covey_check_errors(context, NULL) == COVEY_OK || d->call.operation == ANY_TABLE);
}

#ifdef COVEY_HAS_CUDA
static void fuzz_gpu(drawing *d) {
  static const int multiprocessors[] = {132, 114, 108, 16};
  static covey_context *context;
  if (!context) {
    fake_reset(90, 132);
    context = open_fake_gpu();
    context->allocator = paper_lender();
  }
  covey_gpu_facts *gpu = &((covey_cuda_context *)context)->gpu;
  gpu->has_sm90 = draw_below(d, 4) < 3;
  gpu->multiprocessors = multiprocessors[draw_below(d, COUNT_OF(multiprocessors))];
  fake.launches = fake.calls = 0;
  d->for_gpu = true;
  draw_call(d, context);
  if (explain_and_run(d, context) != COVEY_OK) CHECK(fake.launches == 0);
  CHECK(lender.loans == 0 && fake.depth == 0);
}
#endif

static int32_t count_workers(void *user) { return (int32_t)(intptr_t)user; }

static void run_in_turn(void *user, int32_t workers, void (*work)(void *, int32_t), void *job) {
  CHECK(workers <= count_workers(user));
  while (workers-- > 0) work(job, workers);
}

/* A context with drawn options, or none at all, takes a call. No real GPU is ever opened. */
static void fuzz_context(drawing *d) {
  covey_context_options where = {.backend = (covey_backend)draw_enumerator(d, 1)};
  where.device = where.backend == COVEY_BACKEND_CUDA ? -1 : draw_enumerator(d, 1);
  where.max_threads = draw_is_wild(d) ? draw_wild(d) : draw_below(d, 4);
  if (draw_below(d, 2)) {
    where.threads = (covey_threads){count_workers, draw_is_wild(d) ? NULL : run_in_turn,
                                    (void *)(intptr_t)draw_enumerator(d, 256)};
  }
  covey_context *context = NULL;
  const covey_status status = covey_context_create(draw_sized(d, &where, sizeof where), &context);
  check_status(d, status);
  CHECK((status == COVEY_OK) == (covey_context_description(context)[0] != '\0'));
  CHECK(covey_status_name((covey_status)draw_enumerator(d, 8)) != NULL);
  draw_call(d, context);
  d->must_fail |= !context;
  explain_and_run(d, context);
  covey_context_destroy(context);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
  drawing d = {.next = bytes, .end = bytes + size};
  const int target = draw_below(&d, 256);
  if (target == 255) {
    fuzz_context(&d);
#ifdef COVEY_HAS_CUDA
  } else if (target % 2) {
    fuzz_gpu(&d);
#endif
  } else {
    fuzz_cpu(&d);
  }
  any_call_free(&d.call);
  if (check_failure_count() > 0) abort();
  return 0;
}
