#include "support/gemm/run.h"

#include <stdio.h>
#include <stdlib.h>

#include "support/check.h"
#include "support/gemm/table.h"

enum { MOST_PROBLEMS_SHOWN = 3, MOST_BYTES_REPEATED = 16 << 20, LONGEST_K_REPEATED = 1 << 20 };

_Static_assert((int)SOURCE_COUNT <= ARENA_RESULTS, "each source may give bits of its own");

/* The runs of one list. Sources mostly agree to the bit, and then one result stands for them all.
 */
typedef struct series {
  const gemm_list *list;
  gemm_result results[SOURCE_COUNT];
  int result_count;
  bool repeats;
  source from;
  int runs;                /* Of this source. */
  const gemm_table *table; /* Null for other sources. */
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
  char *image = memory->after;
  if (s->result_count > 0) {
    const char *latest = s->results[s->result_count - 1].image;
    arena_download(memory, memory->repeat);
    char complaint[96];
    snprintf(complaint, sizeof complaint, "%s differs from the first", call);
    if (!is_first) return gemm_list_images_agree(s->list, latest, memory->repeat, complaint);
    if (arena_equal(memory, latest, memory->repeat)) return true;
    image = memcpy(memory->others[s->result_count - 1], memory->repeat, (size_t)memory->bytes);
  } else {
    arena_download(memory, image);
  }
  s->results[s->result_count++] = (gemm_result){image, source_names[s->from]};
  return true;
}

static bool run_list(series *s) {
  const gemm_list *list = s->list;
  const device *on = list->memory->device;
  arena_restore(list->memory);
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
  arena_restore(s->list->memory);
  return collect(s, covey_plan_run(plan, s->list->memory->device->stream), call) &&
         explains_alike(s->list, plan);
}

static bool create_plan(const series *s, const covey_gemm_problem *problems,
                        const covey_quantization *a_quantization,
                        const covey_quantization *b_quantization, covey_plan **plan) {
  const gemm_list *list = s->list;
  const device *on = list->memory->device;
  covey_gemm_options options = list->options;
  options.a_quantization = a_quantization;
  options.b_quantization = b_quantization;
  return finishes(s,
                  covey_plan_create(on->context, &options, problems, list->count, on->stream, plan),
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

static covey_quantization *without_scales(const covey_quantization *each, int64_t count) {
  covey_quantization *unscaled = must_allocate((size_t)count, sizeof *unscaled);
  for (int64_t i = 0; i < count; i++) {
    unscaled[i].element = each[i].element;
    unscaled[i].pairing = each[i].pairing;
  }
  return unscaled;
}

/* The plan is made from arrays that are gone before it runs. Nothing has scales in it. */
static bool create_other_plan(const series *s, covey_plan **plan) {
  const gemm_list *list = s->list;
  covey_gemm_problem *others = in_other_layouts(list);
  covey_quantization *a = without_scales(list->a_quantization, list->count);
  covey_quantization *b = without_scales(list->b_quantization, list->count);
  bool is_made = create_plan(s, others, a, b, plan);
  free(others);
  free(a);
  free(b);
  return is_made;
}

static covey_status rebind(const gemm_list *list, covey_plan *plan, covey_stream stream) {
  if (!list->options.b_quantization)
    return covey_plan_rebind(plan, list->problems, list->count, stream);
  return covey_plan_rebind_quantized(plan, list->problems, list->options.a_quantization,
                                     list->b_quantization, list->count, stream);
}

static bool run_plans(series *s) {
  const gemm_list *list = s->list;
  covey_stream stream = list->memory->device->stream;
  covey_plan *plan = NULL;
  bool right = create_plan(s, list->problems, list->options.a_quantization,
                           list->options.b_quantization, &plan) &&
               run_plan(s, plan, "a plan's first run");
  if (right && s->repeats) {
    covey_plan *rebound = NULL;
    right = run_plan(s, plan, "a plan's second run") && create_other_plan(s, &rebound) &&
            finishes(s, covey_plan_run(rebound, stream), "a run on other layouts") &&
            finishes(s, rebind(list, rebound, stream), "a rebind") &&
            run_plan(s, rebound, "a rebound plan's run");
    covey_plan_destroy(rebound);
  }
  covey_plan_destroy(plan);
  return right;
}

static bool run_table(series *s, const gemm_table *table) {
  s->table = table;
  arena_restore(s->list->memory);
  bool ran = collect(s, gemm_table_run(table), "a table call");
  return gemm_table_verify(table) && ran;
}

static bool is_quick(const gemm_list *list) {
  for (int64_t i = 0; i < list->count; i++)
    if (list->products[i].k > LONGEST_K_REPEATED) return false;
  return list->memory->bytes <= MOST_BYTES_REPEATED;
}

bool gemm_list_try_source(gemm_list *list, const char *name) {
  const arena *memory = list->memory;
  gemm_list_fill(list);
  if (!gemm_list_explain(list)) return false;
  arena_upload(memory);
  gemm_table table = {0};
  series s = {.list = list, .repeats = name || is_quick(list)};
  bool right = true;
  for (int from = 0; from < SOURCE_COUNT; from++) {
    if (name && strcmp(name, source_names[from]) != 0) continue;
    if (from == SOURCE_TABLE && list->options.b_quantization) continue;
    s.from = (source)from;
    s.runs = 0;
    if (from == SOURCE_TABLE) table = gemm_table_draw(list);
    if (from == SOURCE_PLAN) right &= run_plans(&s);
    for (int run = 0; run <= s.repeats && from != SOURCE_PLAN; run++)
      right &= from == SOURCE_LIST ? run_list(&s) : run_table(&s, &table);
  }
  right &= gemm_list_verify_each(list, s.results, s.result_count);
  if (!right && table.list) gemm_table_print(&table);
  if (table.list) gemm_table_free(&table);
  return right;
}
