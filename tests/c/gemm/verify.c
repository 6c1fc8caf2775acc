#include "gemm/verify.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/check.h"
#include "support/parallel.h"

enum { BAND = 16, PANEL = 64, MOST_ELEMENTS_SHOWN = 6, MOST_PROBLEMS_SHOWN = 3 };

typedef struct wrong_element {
  int64_t row, col;
  double got, expected, tolerance;
} wrong_element;

typedef struct findings {
  int64_t count, nans, first_row, last_row, first_col, last_col;
  wrong_element first[MOST_ELEMENTS_SHOWN];
} findings;

static void note(findings *found, wrong_element wrong) {
  if (found->count == 0 || wrong.row < found->first_row) found->first_row = wrong.row;
  if (found->count == 0 || wrong.col < found->first_col) found->first_col = wrong.col;
  if (wrong.row > found->last_row) found->last_row = wrong.row;
  if (wrong.col > found->last_col) found->last_col = wrong.col;
  if (found->count < MOST_ELEMENTS_SHOWN) found->first[found->count] = wrong;
  found->nans += isnan(wrong.got) != 0;
  found->count++;
}

/* `later` covers rows below those of `found`. */
static void merge(findings *found, const findings *later) {
  if (later->count == 0) return;
  if (found->count == 0) found->first_row = later->first_row;
  if (found->count == 0 || later->first_col < found->first_col) found->first_col = later->first_col;
  if (later->last_col > found->last_col) found->last_col = later->last_col;
  found->last_row = later->last_row;
  for (int64_t i = 0; i < later->count && found->count + i < MOST_ELEMENTS_SHOWN; i++)
    found->first[found->count + i] = later->first[i];
  found->nans += later->nans;
  found->count += later->count;
}

/* One product's check. B is unpacked into panels of columns, and each task takes a band of rows. */
typedef struct reference {
  const arena *memory;
  const product *p;
  bool in_f64;
  int64_t k;      /* 0 if A and B are not read. */
  double *b;      /* [panels][k][PANEL] */
  double *b_norm; /* [n] */
  findings *bands;
} reference;

static void unpack_panel(void *argument, int64_t panel) {
  const reference *job = argument;
  for (int64_t j = panel * PANEL; j < job->p->n && j < (panel + 1) * PANEL; j++) {
    double squares = 0;
    for (int64_t l = 0; l < job->k; l++) {
      double value = matrix_at(&job->p->b, job->memory, l, j);
      job->b[(panel * job->k + l) * PANEL + j % PANEL] = value;
      squares += value * value;
    }
    job->b_norm[j] = sqrt(squares);
  }
}

/* sums[BAND][PANEL] += a[k][BAND]' b[k][PANEL] */
static void multiply(double sums[restrict BAND][PANEL], const double *restrict a,
                     const double *restrict b, int64_t k) {
  for (int64_t l = 0; l < k; l++)
    for (int i = 0; i < BAND; i++)
      for (int j = 0; j < PANEL; j++) sums[i][j] += a[l * BAND + i] * b[l * PANEL + j];
}

/* `size` bounds the sum of the magnitudes of the k products. */
static void check_element(const reference *job, findings *found, int64_t i, int64_t j, double sum,
                          double size) {
  const product *p = job->p;
  const arena *memory = job->memory;
  double alpha = job->in_f64 ? p->alpha : (double)(float)p->alpha;
  double beta = job->in_f64 ? p->beta : (double)(float)p->beta;
  double c = beta != 0 ? beta * matrix_at(&p->c, memory, i, j) : 0;
  double bias = matrix_exists(&p->bias) ? matrix_at(&p->bias, memory, i, j) : 0;
  double expected = (job->k ? alpha * sum : 0) + c + bias;
  double tolerance = 0;
  const dtype_facts *out = facts_of(p->d.dtype);
  if (p->exact) {
    expected = element_round(p->d.dtype, expected);
  } else {
    /* Each of k + 3 steps may lose a whole last place: tensor cores truncate, and in f64 the
     * reference rounds too. Then the result is rounded once. */
    double last_place = job->in_f64 ? 0x1p-52 : 0x1p-23;
    double drift = (double)(job->k + 3) * last_place * (fabs(alpha) * size + fabs(c) + fabs(bias));
    tolerance = drift + out->roundoff * (fabs(expected) + drift + out->smallest_normal);
  }

  int64_t offset = matrix_offset(&p->d, memory, i, j);
  double got = element_load(p->d.dtype, memory->after + offset);
  bool right = isnan(expected) ? isnan(got) : got == expected || fabs(got - expected) <= tolerance;
  if (!right) note(found, (wrong_element){i, j, got, expected, tolerance});
  for (int64_t byte = 0; byte < out->size; byte += 2)
    memcpy(memory->after + offset + byte, memory->before + offset + byte, 2);
}

static void check_band(void *argument, int64_t band) {
  const reference *job = argument;
  const product *p = job->p;
  int64_t top = band * BAND;
  int64_t rows = p->m - top < BAND ? p->m - top : BAND;
  double *a = must_allocate((size_t)job->k * BAND, sizeof *a);
  double a_norm[BAND] = {0};
  for (int64_t i = 0; i < rows; i++) {
    for (int64_t l = 0; l < job->k; l++) {
      double value = a[l * BAND + i] = matrix_at(&p->a, job->memory, top + i, l);
      a_norm[i] += value * value;
    }
    a_norm[i] = sqrt(a_norm[i]);
  }
  for (int64_t left = 0; left < p->n; left += PANEL) {
    double sums[BAND][PANEL] = {{0}};
    multiply(sums, a, job->b + left * job->k, job->k);
    for (int64_t i = 0; i < rows; i++)
      for (int64_t j = left; j < p->n && j < left + PANEL; j++)
        check_element(job, &job->bands[band], top + i, j, sums[i][j - left],
                      a_norm[i] * job->b_norm[j]);
  }
  free(a);
}

typedef struct verification {
  const gemm_list *list;
  findings *found; /* One for each product. */
} verification;

static void check_product(void *argument, int64_t index) {
  const verification *whole = argument;
  const product *p = &whole->list->products[index];
  if (p->m == 0 || p->n == 0) return;
  int64_t panels = (p->n + PANEL - 1) / PANEL, bands = (p->m + BAND - 1) / BAND;
  reference job = {.memory = whole->list->memory,
                   .p = p,
                   .in_f64 = whole->list->options.dtype == COVEY_F64,
                   .k = product_multiplies(p) ? p->k : 0};
  job.b = must_allocate((size_t)(panels * job.k * PANEL), sizeof *job.b);
  job.b_norm = must_allocate((size_t)p->n, sizeof *job.b_norm);
  job.bands = must_allocate((size_t)bands, sizeof *job.bands);
  parallel_for(panels, unpack_panel, &job);
  parallel_for(bands, check_band, &job);
  for (int64_t band = 0; band < bands; band++) merge(&whole->found[index], &job.bands[band]);
  free(job.b);
  free(job.b_norm);
  free(job.bands);
}

static void print_findings(const findings *found) {
  printf("    %" PRId64 " wrong elements (%" PRId64 " NaN or unwritten) in rows %" PRId64
         "..%" PRId64 ", columns %" PRId64 "..%" PRId64 "\n",
         found->count, found->nans, found->first_row, found->last_row, found->first_col,
         found->last_col);
  for (int64_t i = 0; i < found->count && i < MOST_ELEMENTS_SHOWN; i++) {
    const wrong_element *wrong = &found->first[i];
    printf("      (%" PRId64 ", %" PRId64 ") is %.9g, not %.9g within %.2g\n", wrong->row,
           wrong->col, wrong->got, wrong->expected, wrong->tolerance);
  }
}

static bool images_agree(const gemm_list *list, const char *left, const char *right,
                         const char *complaint) {
  const arena_buffer *first = arena_compare(list->memory, left, right, complaint);
  if (first) gemm_list_print(list, first->owner);
  return !first;
}

bool gemm_list_verify(const gemm_list *list) {
  verification whole = {list, must_allocate((size_t)list->count, sizeof(findings))};
  gemm_list_each(list, check_product, &whole);
  int64_t wrong = 0;
  for (int64_t i = 0; i < list->count; i++) {
    if (whole.found[i].count == 0 || wrong++ >= MOST_PROBLEMS_SHOWN) continue;
    gemm_list_print(list, i);
    print_findings(&whole.found[i]);
  }
  if (wrong) printf("  %" PRId64 " of %" PRId64 " problems are wrong\n", wrong, list->count);
  free(whole.found);
  const arena *memory = list->memory;
  return images_agree(list, memory->before, memory->after, "written outside the outputs") &&
         wrong == 0;
}

static void print_first_problems(const gemm_list *list) {
  for (int64_t i = 0; i < list->count && i < MOST_PROBLEMS_SHOWN; i++) gemm_list_print(list, i);
}

static bool run(const gemm_list *list, char *image) {
  const device *on = list->memory->device;
  arena_upload(list->memory);
  covey_status status =
      covey_gemm(on->context, &list->options, list->problems, list->count, on->stream);
  if (status != COVEY_OK) printf("  %s: %s\n", covey_status_name(status), covey_last_error());
  const char *fault = on->memory->wait(on);
  if (status != COVEY_OK || fault) print_first_problems(list);
  if (fault) give_up("the device is lost: %s", fault);
  arena_download(list->memory, image);
  return status == COVEY_OK;
}

bool gemm_list_run_and_verify(gemm_list *list) {
  const arena *memory = list->memory;
  gemm_list_fill(list);
  if (!gemm_list_explain(list) || !run(list, memory->after) || !run(list, memory->repeat))
    return false;
  bool repeats = images_agree(list, memory->after, memory->repeat, "a second run differs");
  return gemm_list_verify(list) && repeats;
}
