#include "gemm/run.h"

#include <stdio.h>
#include <stdlib.h>

#include "gemm/table.h"
#include "support/check.h"

enum { MOST_PROBLEMS_SHOWN = 3 };

_Static_assert((int)SOURCE_COUNT <= ARENA_RESULTS, "each source may give bits of its own");

/* One source's runs. The first leaves its result in `image`, and the others must repeat it. */
typedef struct series {
  const gemm_list *list;
  const gemm_table *table; /* Null for other sources. */
  char *image;
  int runs;
} series;

static bool finishes(const series *s, covey_status status, const char *call) {
  const gemm_list *list = s->list;
  const device *on = list->memory->device;
  if (status != COVEY_OK)
    printf("  %s: %s: %s\n", call, covey_status_name(status), covey_last_error());
  const char *fault = on->memory->wait(on);
  if (status == COVEY_OK && !fault) return true;
  for (int64_t i = 0; i < list->count && i < MOST_PROBLEMS_SHOWN; i++) gemm_list_print(list, i);
  if (s->table) gemm_table_print(s->table);
  if (fault) give_up("the device is lost in %s: %s", call, fault);
  return false;
}

static bool collect(series *s, covey_status status, const char *call) {
  if (!finishes(s, status, call)) return false;
  const arena *memory = s->list->memory;
  bool is_first = s->runs++ == 0;
  arena_download(memory, is_first ? s->image : memory->repeat);
  char complaint[96];
  snprintf(complaint, sizeof complaint, "%s differs from the first", call);
  return is_first || gemm_list_images_agree(s->list, s->image, memory->repeat, complaint);
}

static bool run_list(series *s) {
  const gemm_list *list = s->list;
  const device *on = list->memory->device;
  arena_upload(list->memory);
  return collect(s,
                 covey_gemm(on->context, &list->options, list->problems, list->count, on->stream),
                 "a list call");
}

static bool explains_alike(const gemm_list *list, covey_plan *plan) {
  const char **names = (const char **)must_allocate((size_t)list->count, sizeof *names);
  bool alike = covey_plan_explain(plan, names, list->count) == COVEY_OK;
  for (int64_t i = 0; alike && i < list->count; i++)
    alike = strcmp(names[i], list->kernels[i]) == 0;
  if (!alike) printf("  covey_plan_explain and covey_gemm_explain differ\n");
  free((void *)names);
  return alike;
}

static bool run_plan(series *s, covey_plan *plan, const char *call) {
  arena_upload(s->list->memory);
  return collect(s, covey_plan_run(plan, s->list->memory->device->stream), call) &&
         explains_alike(s->list, plan);
}

static bool create_plan(const series *s, const covey_gemm_problem *problems, covey_plan **plan) {
  const gemm_list *list = s->list;
  const device *on = list->memory->device;
  return finishes(
      s, covey_plan_create(on->context, &list->options, problems, list->count, on->stream, plan),
      "a plan's creation");
}

/* The same sizes and buffers, but other kernels and records: broadcast inputs and no addends. */
static covey_gemm_problem *in_other_layouts(const gemm_list *list) {
  covey_gemm_problem *others = must_allocate((size_t)list->count, sizeof *others);
  for (int64_t i = 0; i < list->count; i++) {
    const covey_gemm_problem *p = &list->problems[i];
    others[i] = (covey_gemm_problem){p->m, p->n, p->k, p->a, p->b, .d = p->d, .alpha = -p->alpha};
    covey_input *flattened = i % 2 ? &others[i].a : &others[i].b;
    flattened->row_stride = flattened->col_stride = 0;
  }
  return others;
}

static bool run_plans(series *s) {
  const gemm_list *list = s->list;
  covey_stream stream = list->memory->device->stream;
  covey_gemm_problem *others = in_other_layouts(list);
  covey_plan *direct = NULL, *rebound = NULL;
  bool right =
      create_plan(s, list->problems, &direct) && run_plan(s, direct, "a plan's first run") &&
      run_plan(s, direct, "a plan's second run") && create_plan(s, others, &rebound) &&
      finishes(s, covey_plan_run(rebound, stream), "a run on other layouts") &&
      finishes(s, covey_plan_rebind(rebound, list->problems, list->count, stream), "a rebind") &&
      run_plan(s, rebound, "a rebound plan's run");
  covey_plan_destroy(direct);
  covey_plan_destroy(rebound);
  free(others);
  return right;
}

static bool run_table(series *s, const gemm_table *table) {
  s->table = table;
  arena_upload(s->list->memory);
  bool ran = collect(s, gemm_table_run(table), "a table call");
  return gemm_table_verify(table) && ran;
}

bool gemm_list_try_source(gemm_list *list, const char *name) {
  const arena *memory = list->memory;
  gemm_list_fill(list);
  if (!gemm_list_explain(list)) return false;
  gemm_table table = {0};
  gemm_result results[SOURCE_COUNT];
  int distinct = 0;
  bool right = true;
  for (int from = 0; from < SOURCE_COUNT; from++) {
    if (name && strcmp(name, source_names[from]) != 0) continue;
    series s = {list, .image = distinct ? memory->others[distinct - 1] : memory->after};
    if (from == SOURCE_TABLE) table = gemm_table_draw(list);
    if (from == SOURCE_PLAN) right &= run_plans(&s);
    for (int run = 0; run < 2 && from != SOURCE_PLAN; run++)
      right &= from == SOURCE_LIST ? run_list(&s) : run_table(&s, &table);
    /* Sources mostly agree to the bit, and then one check serves them all. */
    if (s.runs && !(distinct && arena_equal(memory, results[distinct - 1].image, s.image)))
      results[distinct++] = (gemm_result){s.image, source_names[from]};
  }
  right &= gemm_list_verify_each(list, results, distinct);
  if (!right && table.list) gemm_table_print(&table);
  if (table.list) gemm_table_free(&table);
  return right;
}
