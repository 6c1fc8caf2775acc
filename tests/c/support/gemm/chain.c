#include "support/gemm/chain.h"

#include "support/check.h"

/* A link averages each row and adds one, so a stale element shows in the last outputs. */
static void draw_links(gemm_list *list, rng *r) {
  arena *memory = list->memory;
  int64_t n = memory->device->backend == COVEY_BACKEND_CUDA ? 512 : 16, m = n / 4;
  matrix ones = matrix_of(memory, COVEY_F16, n, n, n, 1, 1);
  matrix start = matrix_of(memory, COVEY_F16, m, n, n, 1, 0);
  matrix one = matrix_of(memory, COVEY_F16, m, n, 0, 0, 1);
  /* An odd pitch sends its reader to the generic kernel. */
  matrix outputs[2 * CHAIN_LANES][2];
  for (int i = 0; i < 2 * CHAIN_LANES; i++)
    for (int odd = 0; odd < 2; odd++)
      outputs[i][odd] = matrix_of(memory, COVEY_F16, m, n, n + odd, 1, (double)NAN);
  for (int64_t i = 0; i < list->count; i++) {
    product *p = &list->products[i];
    *p = (product){m, n, n, .b = ones, .bias = one, .alpha = 1 / (double)n};
    p->a = i < CHAIN_LANES ? start : p[-CHAIN_LANES].d;
    p->d = outputs[i % (2 * CHAIN_LANES)][rng_percent(r, 50)];
  }
}

chain chain_draw(arena *memory, uint64_t seed) {
  const device *on = memory->device;
  rng r = {seed};
  chain c = {.list = gemm_list_create(memory, COVEY_F16, CHAIN_LINKS * CHAIN_LANES)};
  draw_links(&c.list, &r);
  gemm_list_commit(&c.list);
  /* Later links share the first one's constants, and read only what earlier links write. */
  matrix_fill(&c.list.products[0].a, memory);
  matrix_fill(&c.list.products[0].b, memory);
  matrix_fill(&c.list.products[0].bias, memory);
  for (int link = 0; link < CHAIN_LINKS; link++) {
    c.sources[link] = (source)rng_between(&r, 0, SOURCE_COUNT - 1);
    if (c.sources[link] != SOURCE_PLAN) continue;
    REQUIRE_OK(covey_plan_create(on->context, &c.list.options, c.list.problems + link * CHAIN_LANES,
                                 CHAIN_LANES, on->stream, &c.plans[link]));
  }
  c.records = device_copy_of(on, c.list.problems, (size_t)c.list.count * sizeof *c.records);
  arena_upload(memory);
  return c;
}

void chain_free(chain *c) {
  for (int link = 0; link < CHAIN_LINKS; link++) covey_plan_destroy(c->plans[link]);
  c->list.memory->device->memory->release(c->records);
  gemm_list_free(&c->list);
}

void chain_run(const chain *c) {
  const device *on = c->list.memory->device;
  const covey_gemm_options *options = &c->list.options;
  for (int link = 0; link < CHAIN_LINKS; link++) {
    int first = link * CHAIN_LANES;
    if (c->sources[link] == SOURCE_LIST)
      REQUIRE_OK(
          covey_gemm(on->context, options, c->list.problems + first, CHAIN_LANES, on->stream));
    else if (c->sources[link] == SOURCE_PLAN)
      REQUIRE_OK(covey_plan_run(c->plans[link], on->stream));
    else
      REQUIRE_OK(covey_gemm_table(on->context, options, c->records + first, CHAIN_LANES, NULL,
                                  COVEY_INT32, on->stream));
  }
}

bool chain_verify(const chain *c) {
  const arena *memory = c->list.memory;
  device_finish(memory->device);
  arena_download(memory, memory->after);
  bool right = true;
  for (int64_t i = c->list.count - CHAIN_LANES; i < c->list.count; i++)
    right &= matrix_is_full_of(&c->list.products[i].d, memory, memory->after, CHAIN_LINKS);
  return right;
}
