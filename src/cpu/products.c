#include "cpu/products.h"

#include <stdlib.h>

#include "core/error.h"
#include "cpu/context.h"
#include "cpu/tile.h"
#include "cpu/tile_scheduler.h"

/* Puts a new one at the head of the list. */
static covey_status add_split(covey_cpu_split **list, int64_t index, size_t bytes) {
  covey_cpu_split *split = malloc(sizeof *split + bytes);
  if (!split)
    return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for %zu bytes of partial sums", bytes);
  split->index = index;
  atomic_init(&split->finished, 0);
  split->next = *list;
  *list = split;
  return COVEY_OK;
}

/* Null for a problem that is not split. */
static covey_cpu_split *find_split(covey_cpu_split *list, int64_t index) {
  while (list && list->index != index) list = list->next;
  return list;
}

static void free_splits(covey_cpu_split *list) {
  while (list) {
    covey_cpu_split *next = list->next;
    free(list);
    list = next;
  }
}

typedef struct products {
  const covey_cpu_kernels *kernels;
  const covey_cpu_pair_kernel *pairs;
  double cost_of_term, f32s_in_sum;
  covey_dtypes dtypes;
  covey_cpu_problem_finder *problem_at;
  covey_cpu_quantized_finder *quantized_at;
  const void *source;
  covey_cpu_split *splits;
} products;

/* A fixed part, the multiplications, and the traffic with memory. */
static double cost_of(const void *items, int64_t index) {
  const products *all = items;
  covey_gemm_problem room;
  const covey_gemm_problem *p = all->problem_at(all->source, index, &room);
  if (!p || !covey_has_output(p)) return 0;
  const double m = (double)p->m, n = (double)p->n, k = covey_has_product(p) ? (double)p->k : 0;
  const double in_f32 = all->cost_of_term * m * n * k + 0.15 * (m * k + k * n + m * n);
  return 100 + in_f32 * all->f32s_in_sum;
}

static void orient(const products *all, int64_t index, covey_cpu_product *product) {
  covey_gemm_problem room;
  const covey_gemm_problem *p = all->problem_at(all->source, index, &room);
  product->quantized.b.stack.data = product->quantized.a_transposed.stack.data = NULL;
  if (all->quantized_at && covey_has_product(p))
    all->quantized_at(all->source, index, &product->quantized);
  covey_cpu_orient(p, all->dtypes, product);
}

static covey_status split_k(void *items, int64_t index) {
  products *all = items;
  covey_cpu_product product;
  orient(all, index, &product);
  const size_t bytes = covey_cpu_partial_bytes(&product, all->dtypes, all->pairs);
  return bytes ? add_split(&all->splits, index, bytes) : COVEY_OK;
}

/* A worker's way through its tiles. It is a tile ahead, and so may be in two products. */
typedef struct walk {
  const products *all;
  covey_cpu_worker *worker;
  covey_cpu_product products[2];
  int latest;
  int64_t tile, end, cost_of_tile;
} walk;

static bool next_tile(walk *w, int64_t in_hand, covey_cpu_tile *tile) {
  covey_cpu_product *spare = &w->products[!w->latest];
  while (w->tile == w->end) {
    covey_cpu_share share;
    if (!covey_cpu_next_share(w->worker, in_hand, &share)) return false;
    orient(w->all, share.index, spare);
    covey_cpu_cut_product(spare, w->all->dtypes, w->all->pairs, share.parts_wanted,
                          find_split(w->all->splits, share.index));
    const int64_t jobs = covey_cpu_jobs_of(spare);
    w->tile = covey_cpu_parts_before(&share, share.from, jobs);
    w->end = covey_cpu_parts_before(&share, share.to, jobs);
    w->cost_of_tile = share.cost / jobs;
    if (w->tile < w->end) w->latest = !w->latest;
  }
  *tile = covey_cpu_tile_at(&w->products[w->latest], w->tile++);
  return true;
}

static void compute_tiles(const void *items, covey_cpu_worker *worker) {
  walk w; /* Clearing its products would show in the time of a tiny call. */
  w.all = items, w.worker = worker;
  w.latest = 0, w.tile = w.end = w.cost_of_tile = 0;
  covey_cpu_tile tile, next;
  while (next_tile(&w, 0, &tile)) {
    for (; next_tile(&w, w.cost_of_tile, &next); tile = next)
      covey_cpu_compute_tile(w.all->kernels, &tile, &next, worker->scratch);
    covey_cpu_compute_tile(w.all->kernels, &tile, NULL, worker->scratch);
  }
}

covey_status covey_cpu_products(covey_context *context, const covey_gemm_call *options,
                                covey_cpu_problem_finder *problem_at,
                                covey_cpu_quantized_finder *quantized_at, const void *source,
                                int64_t count) {
  const covey_cpu_instruction_set *set =
      covey_cpu_instruction_set_for(context, options->kernel, options->dtypes.in);
  products all = {.kernels = covey_cpu_kernels_of(set, options->dtypes.in),
                  .pairs = set->pairs,
                  .cost_of_term = set->pairs ? 0.016 / set->pairs->speed : 0.016,
                  .f32s_in_sum = covey_accumulator_size(options->dtypes.in) / (double)sizeof(float),
                  .dtypes = options->dtypes,
                  .problem_at = problem_at,
                  .quantized_at = quantized_at,
                  .source = source};
  const covey_cpu_job job = {&all, count, cost_of, compute_tiles};
  const covey_status status = covey_cpu_prepare_and_run_tiles(context, &job, split_k, &all);
  free_splits(all.splits);
  return status;
}
