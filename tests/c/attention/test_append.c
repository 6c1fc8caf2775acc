/* Seeded random appends, each kind of fault that only the device can see, and the refusals. */
#include "support/attention/append.h"
#include "support/refusal.h"

enum { SOUND_CASES = 60, CASES_OF_A_FAULT = 6 };

static void random_appends(arena *memory, covey_dtype dtype) {
  for (int fault = APPEND_SOUND; fault < APPEND_FAULT_COUNT; fault++) {
    for (int number = 0; number < (fault ? CASES_OF_A_FAULT : SOUND_CASES); number++) {
      rng r = {rng_at(rng_at(dtype, (uint64_t)fault), (uint64_t)number)};
      const int failures = check_failure_count();
      const append_call call = append_draw(memory, &r, dtype, (append_fault)fault);
      append_check(&call);
      CHECK_THAT(check_failure_count() == failures, "the above: %s, fault %d, case %d",
                 facts_of(dtype)->name, fault, number);
    }
  }
}

typedef append_call call;

static void expect_refusal(int line, const call *c, covey_status status, const char *const *words) {
  expect_message(line, append_launch(c), status, words);
  expect_nothing_written(line, c->memory);
}

/* Its one fault lies in the device's memory, so the host finds only what a case adds. */
static void refusals(const call *valid) {
  const covey_append_problem *p = &valid->problem;
  const int64_t slots = p->pages.size * p->pages.width;
  arena_upload(valid->memory);
  INVALID(c.options.dtype = COVEY_DTYPE_DEFAULT, "options.dtype");
  INVALID(c.problem.size = 8, "problem.size", "covey_append_problem");
  INVALID(c.problem.tokens = -1, "tokens is negative");
  UNSUPPORTED(c.problem.v_dim = COVEY_MAX_HEAD_DIM + 1, "v_dim", "limit");
  UNSUPPORTED(c.problem.sequences = c.problem.tokens = 1 << 20, "sequences * tokens");
  UNSUPPORTED(c.problem.sequences = c.problem.queries = 1 << 20, "sequences * queries");
  INVALID(c.problem.pages.size = 0, "pages.size is 0");
  INVALID(c.problem.pages.table.data = NULL, "pages.table", "null");
  INVALID(c.problem.k.data = NULL, "k", "null");
  INVALID(c.problem.k_pages.data = NULL, "k_pages", "null");
  INVALID(c.problem.pages.v_stride = 0, "v_pages", "stride");
  INVALID(c.problem.v.data = p->k_pages.data, "overlaps");
  INVALID(c.problem.used_keys = (int32_t *)p->ends.data, "used_keys overlaps ends");
  INVALID(c.problem.rotary.dim = 1, "rotary.dim is 1");
  INVALID(c.problem.rotary.dim = p->dim / 2 * 2 + 2, "rotary.dim");
  INVALID(c.problem.rotary.dtype = COVEY_F64, "rotary.dtype", "COVEY_F32");
  INVALID(c.problem.rotary.interleaved = 2, "rotary.interleaved");
  INVALID(c.problem.rotary.queries_advance = -1, "rotary.queries_advance");
  UNSUPPORTED(c.problem.rotary.reserved = 1, "rotary.reserved");
  INVALID(c.problem.rotary.sin.data = NULL, "rotary.sin", "null");
  INVALID(c.problem.end = 1, "both ends and end");
  INVALID((c.problem.ends.data = NULL, c.problem.end = slots), "end is", "slots");
  INVALID(c.problem.own_pages = p->used_keys, "own_pages", "pages.table must be null");

  const device *on = valid->memory->device;
  const covey_varlen_problem attention = {.size = sizeof attention, .sequences = -1};
  FAILS(covey_append_keys(on->context, &valid->options, p, &attention, on->stream),
        COVEY_INVALID_ARGUMENT, "sequences is negative");
  expect_nothing_written(__LINE__, valid->memory);
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  for (int64_t at = 0; at < COUNT_OF(all_dtypes); at++) random_appends(&memory, all_dtypes[at]);
  const call valid = append_draw(&memory, &(rng){1}, COVEY_F16, APPEND_BAD_PAGE);
  refusals(&valid);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
