#include "support/gemm/tally.h"

#include "support/check.h"

void tally_open(tally *t, const device *on) {
  int64_t side = on->backend == COVEY_BACKEND_CUDA ? 256 : 16;
  const int64_t sizes[TALLY_PROBLEMS][3] = {{side, side, 2 * side}, {33, 17, 8}, {70, 5, 4}};
  t->memory = (arena){.device = on};
  t->list = gemm_list_create(&t->memory, COVEY_F16, TALLY_PROBLEMS);
  t->list.options.out_dtype = COVEY_F32;
  for (int i = 0; i < TALLY_PROBLEMS; i++) {
    product *p = &t->list.products[i];
    *p = (product){.m = sizes[i][0], .n = sizes[i][1], .k = sizes[i][2], .beta = 1};
    p->a = matrix_of(&t->memory, COVEY_F16, p->m, p->k, p->k, 1, 1);
    p->b = matrix_of(&t->memory, COVEY_F16, p->k, p->n, p->n, 1, 1);
    p->c = p->d = matrix_of(&t->memory, COVEY_F32, p->m, p->n, p->n, 1, 0);
  }
  gemm_list_commit(&t->list);
  gemm_list_fill(&t->list);
  arena_upload(&t->memory);
}

void tally_close(tally *t) {
  gemm_list_free(&t->list);
  arena_free(&t->memory);
}

tally_records tally_adding(const tally *t, double step) {
  tally_records records;
  for (int i = 0; i < TALLY_PROBLEMS; i++) {
    records.problems[i] = t->list.problems[i];
    records.problems[i].alpha = step / (double)records.problems[i].k;
  }
  return records;
}

covey_plan *tally_plan(const tally *t, double step, covey_stream stream) {
  tally_records records = tally_adding(t, step);
  covey_plan *plan = NULL;
  REQUIRE_OK(covey_plan_create(t->memory.device->context, &t->list.options, records.problems,
                               TALLY_PROBLEMS, stream, &plan));
  return plan;
}

void tally_rebind(const tally *t, covey_plan *plan, double step, covey_stream stream) {
  tally_records records = tally_adding(t, step);
  REQUIRE_OK(covey_plan_rebind(plan, records.problems, TALLY_PROBLEMS, stream));
}

bool tally_is(const tally *t, double total) {
  device_finish(t->memory.device);
  arena_download(&t->memory, t->memory.after);
  bool right = true;
  for (int i = 0; i < TALLY_PROBLEMS; i++)
    right &= matrix_is_full_of(&t->list.products[i].d, &t->memory, t->memory.after, total);
  return right;
}
