#include "support/gemm/verify.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/census.h"
#include "support/check.h"
#include "support/long_sums.h"
#include "support/parallel.h"

enum { BAND = 16, PANEL = 64, RUN = 128, MOST_ELEMENTS_SHOWN = 6, MOST_PROBLEMS_SHOWN = 3 };

typedef struct wrong_element {
  int64_t row, col;
  double got, expected, tolerance;
} wrong_element;

typedef struct findings {
  int64_t count, nans, first_row, last_row, first_col, last_col;
  wrong_element first[MOST_ELEMENTS_SHOWN];
} findings;

static void note(findings *found, wrong_element wrong) {
  census_count_wrong_element();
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
  const gemm_result *results;
  int result_count;
  bool in_f64;
  bool has_narrow_sums; /* It is inexact, and FP8 tensor cores compute it. */
  double input_error;   /* Relative, in a product of two inputs. */
  int64_t k;            /* 0 if A and B are not read, and 1 if all terms of a sum are equal. */
  double repeats;       /* Of each of those k terms. */
  int64_t steps, width; /* The last places that a sum may lose; the columns in a panel. */
  double *b;            /* [panels][k][width] */
  double *b_norm;       /* [n] */
  findings (*bands)[ARENA_RESULTS];
} reference;

static void unpack_panel(void *argument, int64_t panel) {
  const reference *job = argument;
  int64_t left = panel * PANEL;
  const product *p = job->p;
  matrix part = p->b;
  part.origin += left * part.col_stride * facts_of(part.dtype)->size;
  part.cols = p->n - left < PANEL ? p->n - left : PANEL;
  double squares[PANEL] = {0};
  for (int64_t l = 0; l < job->k; l++) {
    double *line = job->b + (panel * job->k + l) * job->width;
    weight_place at = {p->corner.group, p->corner.row + l, p->corner.col + left};
    if (p->weights.element)
      quantized_load_row(&p->weights, job->memory, at, part.cols, line);
    else
      matrix_load_row(&part, job->memory, job->memory->before, l, line);
    for (int64_t j = 0; j < part.cols; j++) squares[j] += line[j] * line[j];
  }
  /* A weight that is rounded to a subnormal number moves as far as the smallest normal one. */
  bool may_round = p->weights.element && !p->quantized_a.element;
  double least = may_round ? facts_of(p->a.dtype)->smallest_normal : 0;
  for (int64_t j = 0; j < part.cols; j++)
    job->b_norm[left + j] = sqrt(squares[j]) + least * sqrt((double)job->k);
}

#ifdef __x86_64__
#define WITH_WIDEST_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define WITH_WIDEST_VECTORS
#endif

typedef double lanes __attribute__((vector_size(32), aligned(8), may_alias));

/* sums[BAND][PANEL] = a[BAND][k] b[k][width], over the first rows and columns. The tests spend
 * most of their time here, so it goes by blocks that stay in registers. What one run of terms loses
 * on joining the sums starts the next run, so that the error does not grow with k. */
WITH_WIDEST_VECTORS static void multiply(double sums[BAND][PANEL], const double *a, const double *b,
                                         int64_t k, int64_t width, int64_t rows, int64_t cols) {
  for (int64_t j = 0; j < cols; j += 8) {
    for (int64_t i = 0; i < rows; i += 4) {
      lanes block[4][2] = {{{0}}}, run[4][2] = {{{0}}};
      for (int64_t l = 0; l < k;) {
        for (int64_t end = l + RUN < k ? l + RUN : k; l < end; l++) {
          const lanes *line = (const lanes *)&b[l * width + j];
          for (int r = 0; r < 4; r++)
            for (int half = 0; half < 2; half++) run[r][half] += a[(i + r) * k + l] * line[half];
        }
        for (int r = 0; r < 4; r++) {
          for (int half = 0; half < 2; half++) {
            lanes before = block[r][half];
            block[r][half] += run[r][half];
            run[r][half] -= block[r][half] - before;
          }
        }
      }
      for (int r = 0; r < 4; r++)
        for (int half = 0; half < 2; half++) ((lanes *)&sums[i + r][j])[half] = block[r][half];
    }
  }
}

/* What Hopper's FP8 tensor cores may lose of one row's sums in a panel. An instruction cuts its 32
 * terms, the sum so far and its result to 14 bits of the largest of them. The sum starts anew every
 * 128 terms. A term's exponent is taken to be that of its factors' largest neighbours, since the
 * hardware does not normalise a product of subnormal numbers. */
WITH_WIDEST_VECTORS static void bound_narrow_sums(double losses[PANEL], const double *a,
                                                  const double *b, int64_t k, int64_t width) {
  enum { TERMS = 32, TERMS_IN_SUM = 128 };
  double sums[PANEL] = {0};
  for (int64_t first = 0; first < k; first += TERMS) {
    double added[PANEL] = {0}, largest_b[PANEL] = {0}, largest_a = 0;
    if (first % TERMS_IN_SUM == 0) memset(sums, 0, sizeof sums);
    for (int64_t l = first; l < k && l < first + TERMS; l++) {
      largest_a = fmax(largest_a, fabs(a[l]));
      for (int64_t j = 0; j < width; j++) {
        const double weight = b[l * width + j];
        added[j] += a[l] * weight;
        largest_b[j] = fabs(weight) > largest_b[j] ? fabs(weight) : largest_b[j];
      }
    }
    for (int64_t j = 0; j < width; j++) {
      const double largest_sum = fmax(fabs(sums[j]), fabs(sums[j] + added[j]));
      losses[j] += (TERMS + 2) * 0x1p-13 * fmax(largest_a * largest_b[j], largest_sum);
      sums[j] += added[j];
    }
  }
}

/* `size` bounds the sum of the magnitudes of the k products. `loss` comes on top of f32's. */
static void check_element(const reference *job, findings *found, int64_t i, int64_t j, double sum,
                          double size, double loss) {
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
    /* Each step, and 3 more, may lose a whole last place: tensor cores truncate, and in f64 the
     * reference rounds too. Then the result is rounded once. */
    double last_place = job->in_f64 ? 0x1p-52 : 0x1p-23;
    double drift =
        (double)(job->steps + 3) * last_place * (fabs(alpha) * size + fabs(c) + fabs(bias));
    drift += job->input_error * (fabs(alpha) * size + drift) + fabs(alpha) * loss;
    tolerance = drift + out->roundoff * (fabs(expected) + drift + out->smallest_normal);
  }

  int64_t offset = matrix_offset(&p->d, memory, i, j);
  for (int r = 0; r < job->result_count; r++) {
    char *element = job->results[r].image + offset;
    double got = element_load(p->d.dtype, element);
    bool right =
        isnan(expected) ? isnan(got) : got == expected || fabs(got - expected) <= tolerance;
    right |= isinf(got) && got == element_round(p->d.dtype, expected + copysign(tolerance, got));
    if (!right) note(&found[r], (wrong_element){i, j, got, expected, tolerance});
    for (int64_t byte = 0; byte < out->size; byte += 2)
      memcpy(element + byte, memory->before + offset + byte, 2);
  }
}

static void check_band(void *argument, int64_t band) {
  const reference *job = argument;
  const product *p = job->p;
  int64_t top = band * BAND;
  int64_t rows = p->m - top < BAND ? p->m - top : BAND;
  double *a = must_allocate((size_t)(job->k * ((rows + 3) / 4 * 4)), sizeof *a);
  matrix terms = p->a;
  terms.cols = job->k;
  double a_norm[BAND] = {0};
  for (int64_t i = 0; i < rows && job->k > 0; i++) {
    double *line = a + i * job->k;
    weight_place at = {p->a_corner.group, p->a_corner.row + top + i, p->a_corner.col};
    if (p->quantized_a.element)
      quantized_load_row(&p->quantized_a, job->memory, at, job->k, line);
    else
      matrix_load_row(&terms, job->memory, job->memory->before, top + i, line);
    for (int64_t l = 0; l < job->k && !p->exact; l++) a_norm[i] += line[l] * line[l];
    a_norm[i] = sqrt(a_norm[i]);
  }
  for (int64_t left = 0; left < p->n; left += PANEL) {
    double sums[BAND][PANEL];
    multiply(sums, a, job->b + left * job->k, job->k, job->width, rows,
             p->n - left < PANEL ? p->n - left : PANEL);
    for (int64_t i = 0; i < rows; i++) {
      double losses[PANEL] = {0};
      if (job->has_narrow_sums)
        bound_narrow_sums(losses, a + i * job->k, job->b + left * job->k, job->k, job->width);
      for (int64_t j = left; j < p->n && j < left + PANEL; j++)
        check_element(job, job->bands[band], top + i, j, job->repeats * sums[i][j - left],
                      job->repeats * a_norm[i] * job->b_norm[j], losses[j - left]);
    }
  }
  free(a);
}

typedef struct verification {
  const gemm_list *list;
  const gemm_result *results;
  int result_count;
  findings (*found)[ARENA_RESULTS]; /* For each product. */
} verification;

/* TF32's 11 significant bits move each factor by at most 2^-11 of itself. */
static double input_error_of(const gemm_list *list, const product *p) {
  if (p->quantized_a.element) return 0x1p-22; /* Scaling takes a few roundings to f32. */
  if (p->weights.element) return weight_roundoff(list->options.dtype);
  bool rounds = list->options.allow_tf32 && list->options.dtype == COVEY_F32 &&
                list->memory->device->backend == COVEY_BACKEND_CUDA;
  return rounds ? 0x1p-10 + 0x1p-22 : 0;
}

static void check_product(void *argument, int64_t index) {
  const verification *whole = argument;
  const product *p = &whole->list->products[index];
  if (p->m == 0 || p->n == 0) return;
  int64_t panels = (p->n + PANEL - 1) / PANEL, bands = (p->m + BAND - 1) / BAND;
  reference job = {.memory = whole->list->memory,
                   .p = p,
                   .results = whole->results,
                   .result_count = whole->result_count,
                   .input_error = input_error_of(whole->list, p),
                   .in_f64 = whole->list->options.dtype == COVEY_F64,
                   .k = product_multiplies(p) ? p->k : 0};
  const char *kernel = whole->list->kernels[index];
  job.has_narrow_sums = !p->exact && kernel && strcmp(kernel, "fp8_wide") == 0;
  const covey_gemm_options *options = &whole->list->options;
  sum_kind kind = {job.memory->device->backend, options->dtype, p->d.dtype, options->allow_tf32,
                   p->m * p->n};
  job.steps = rounding_steps(kind, job.k);
  bool has_equal_terms =
      job.k > 0 && !p->weights.element && p->a.col_stride == 0 && p->b.row_stride == 0;
  job.repeats = has_equal_terms ? (double)job.k : 1;
  if (has_equal_terms) job.k = 1;
  job.width = p->n < PANEL ? (p->n + 7) / 8 * 8 : PANEL;
  job.b = must_allocate((size_t)(panels * job.k * job.width), sizeof *job.b);
  job.b_norm = must_allocate((size_t)p->n, sizeof *job.b_norm);
  job.bands = must_allocate((size_t)bands, sizeof *job.bands);
  parallel_for(panels, unpack_panel, &job);
  parallel_for(bands, check_band, &job);
  for (int64_t band = 0; band < bands; band++)
    for (int r = 0; r < job.result_count; r++) merge(&whole->found[index][r], &job.bands[band][r]);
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

bool gemm_list_images_agree(const gemm_list *list, const char *left, const char *right,
                            const char *complaint) {
  const arena_buffer *first = arena_compare(list->memory, left, right, complaint);
  if (first && first->owner < list->count) gemm_list_print(list, first->owner);
  return !first;
}

static bool report(const verification *whole, int r) {
  const gemm_list *list = whole->list;
  int64_t wrong = 0;
  for (int64_t i = 0; i < list->count; i++) {
    if (whole->found[i][r].count == 0 || wrong++ >= MOST_PROBLEMS_SHOWN) continue;
    gemm_list_print(list, i);
    print_findings(&whole->found[i][r]);
  }
  const gemm_result *result = &whole->results[r];
  if (gemm_list_images_agree(list, list->memory->before, result->image,
                             "written outside the outputs") &&
      wrong == 0)
    return true;
  printf("  the above is the %s's result, where %" PRId64 " of %" PRId64 " problems are wrong\n",
         result->source, wrong, list->count);
  return false;
}

bool gemm_list_verify_each(const gemm_list *list, const gemm_result *results, int count) {
  verification whole = {list, results, count,
                        must_allocate((size_t)list->count, sizeof *whole.found)};
  gemm_list_each(list, check_product, &whole);
  bool right = true;
  for (int r = 0; r < count; r++) right &= report(&whole, r);
  free(whole.found);
  return right;
}

bool gemm_list_verify(const gemm_list *list) {
  return gemm_list_verify_each(list, &(gemm_result){list->memory->after, "call"}, 1);
}

bool gemm_list_verify_briefly(const gemm_list *list, const char *noun, char *summary, size_t size) {
  const arena *memory = list->memory;
  verification whole = {list, &(gemm_result){memory->after, "call"}, 1,
                        must_allocate((size_t)list->count, sizeof *whole.found)};
  gemm_list_each(list, check_product, &whole);
  int64_t wrong = 0, first = 0;
  for (int64_t i = 0; i < list->count; i++)
    if (whole.found[i][0].count > 0 && wrong++ == 0) first = i;
  bool contained = !arena_compare(memory, memory->before, memory->after, "stray writes");
  snprintf(summary, size, "%s", contained ? "" : "written outside the outputs");
  if (wrong > 0) {
    const findings *found = whole.found[first];
    const product *p = &list->products[first];
    snprintf(summary, size,
             "%" PRId64 " wrong, first %s %" PRId64 " (%" PRId64 "x%" PRId64 "x%" PRId64
             "): %" PRId64 " elements (%" PRId64 " NaN) in rows %" PRId64 "..%" PRId64
             ", columns %" PRId64 "..%" PRId64 "; its (%" PRId64 ", %" PRId64 ") is %.9g, not %.9g",
             wrong, noun, first, p->m, p->n, p->k, found->count, found->nans, found->first_row,
             found->last_row, found->first_col, found->last_col, found->first->row,
             found->first->col, found->first->got, found->first->expected);
  }
  free(whole.found);
  return contained && wrong == 0;
}
