#include "support/moe/bounded.h"

#include <stdlib.h>

#include "support/check.h"

static const double tf32_roundoff = 0x1p-11;

/* No activation is steeper than this. */
static const double steepest = 1.13;

/* Operations in a smooth activation. Their errors scale with x rather than with the result, since
 * 1 + erf and 1 + tanh cancel. */
static const double activation_steps = 16;

static const double cubic_factor = 0.044715;

grid grid_create(int64_t rows, int64_t cols) {
  return (grid){rows, cols, must_allocate((size_t)(rows * cols), sizeof(bounded))};
}

grid grid_transposed(grid x) {
  grid result = grid_create(x.cols, x.rows);
  for (int64_t i = 0; i < x.rows; i++)
    for (int64_t j = 0; j < x.cols; j++) grid_row(result, j)[i] = grid_row(x, i)[j];
  return result;
}

static double largest_of(bounded x) { return fabs(x.value) + x.error; }

/* The relative error of each term of a sum, in any order. f32 adds integers below 2^24 exactly. */
static double sum_unit(const arithmetic *how, int64_t terms, double magnitude) {
  return how->exact && magnitude < 0x1p24 ? 0 : (double)(terms + 3) * how->unit;
}

static void add_multiples(int64_t n, const double *restrict b, double times, double slack,
                          double *restrict values, double *restrict errors) {
  for (int64_t j = 0; j < n; j++) {
    values[j] += times * b[j];
    errors[j] += slack * fabs(b[j]);
  }
}

grid grid_product(const arithmetic *how, grid a, grid b, const bounded *bias) {
  int64_t k = b.rows, n = b.cols;
  grid result = grid_create(a.rows, n);
  double *plain = must_allocate((size_t)((k + 2) * n), sizeof *plain);
  double *values = plain + k * n, *errors = values + n;
  double largest_b = 1;
  bool b_has_errors = false;
  for (int64_t i = 0; i < k * n; i++) {
    plain[i] = b.at[i].value;
    if (largest_of(b.at[i]) > largest_b) largest_b = largest_of(b.at[i]);
    b_has_errors |= b.at[i].error != 0;
  }
  for (int64_t i = 0; i < a.rows; i++) {
    const bounded *row = grid_row(a, i);
    double magnitude = 1;
    for (int64_t l = 0; l < k; l++) magnitude += largest_of(row[l]);
    double unit = sum_unit(how, k, magnitude * largest_b);
    for (int64_t j = 0; j < n; j++) {
      values[j] = bias ? bias[j].value : 0;
      errors[j] = unit * fabs(values[j]);
    }
    for (int64_t l = 0; l < k; l++) {
      double largest = largest_of(row[l]);
      bool loses_bits = how->tf32 && !(how->exact && largest * tf32_roundoff <= 1);
      double slack = row[l].error + largest * (unit + (loses_bits ? 2 * tf32_roundoff : 0));
      add_multiples(n, plain + l * n, row[l].value, slack, values, errors);
      for (int64_t j = 0; j < n && b_has_errors; j++)
        errors[j] += largest * (1 + unit) * grid_row(b, l)[j].error;
    }
    for (int64_t j = 0; j < n; j++) grid_row(result, i)[j] = (bounded){values[j], errors[j]};
  }
  free(plain);
  return result;
}

/* An instruction cuts its 32 terms, the sum so far and its result to 14 bits of the largest of
 * them, and the sum starts anew every 128 terms. A term's exponent is taken to be that of its
 * factors' largest neighbours, since the hardware does not normalise a product of subnormal
 * numbers. */
static double narrow_loss(const bounded *a, const bounded *b, int64_t k) {
  enum { TERMS = 32, TERMS_IN_SUM = 128 };
  double loss = 0;
  bounded sum = {0, 0};
  for (int64_t first = 0; first < k; first += TERMS) {
    if (first % TERMS_IN_SUM == 0) sum = (bounded){0, 0};
    double largest = largest_of(sum), largest_a = 0, largest_b = 0;
    for (int64_t l = first; l < k && l < first + TERMS; l++) {
      if (largest_of(a[l]) > largest_a) largest_a = largest_of(a[l]);
      if (largest_of(b[l]) > largest_b) largest_b = largest_of(b[l]);
      sum.value += a[l].value * b[l].value;
      sum.error += a[l].error * largest_of(b[l]);
    }
    largest = fmax(fmax(largest, largest_of(sum)), largest_a * largest_b);
    loss += (TERMS + 2) * 0x1p-13 * largest;
  }
  return loss;
}

void grid_allow_narrow_sums(grid product, grid a, grid b) {
  grid lines = grid_transposed(b);
  for (int64_t i = 0; i < product.rows; i++)
    for (int64_t j = 0; j < product.cols; j++)
      grid_row(product, i)[j].error += narrow_loss(grid_row(a, i), grid_row(lines, j), a.cols);
  free(lines.at);
}

static double nearest_e4m3(float x) {
  const double step = ldexp(1, (fabsf(x) < 0x1p-6F ? -6 : ilogbf(x)) - 3);
  return fmax(fmin(rint(x / step) * step, 448), -448);
}

/* The greatest value that one up to x can get, under a scale in that range. */
static double highest_quantized(double x, float least, float most) {
  return x > 0 ? nearest_e4m3((float)x / least) * most : nearest_e4m3((float)x / most) * least;
}

static void quantize_block(bounded *x, int64_t count) {
  float least = 1e-4F, most = least;
  bounded spoiled = {0, 0};
  for (int64_t j = 0; j < count; j++) {
    if (!isfinite(x[j].error)) spoiled.error = INFINITY;
    if (!isfinite(x[j].value)) spoiled.value = NAN;
    least = fmaxf(least, (float)(fabs(x[j].value) - x[j].error));
    most = fmaxf(most, (float)largest_of(x[j]));
  }
  least /= 448, most /= 448;
  for (int64_t j = 0; j < count; j++) {
    if (!isfinite(largest_of(spoiled))) {
      x[j] = spoiled;
      continue;
    }
    const double low = -highest_quantized(x[j].error - x[j].value, least, most);
    const double high = highest_quantized(x[j].value + x[j].error, least, most);
    x[j] = (bounded){(low + high) / 2, (high - low) / 2};
  }
}

void grid_quantize_rows(grid x) {
  for (int64_t i = 0; i < x.rows; i++)
    for (int64_t j = 0; j < x.cols; j += 128)
      quantize_block(grid_row(x, i) + j, x.cols - j < 128 ? x.cols - j : 128);
}

bool grid_is_integral(grid x) {
  for (const bounded *at = x.at; at < x.at + x.rows * x.cols; at++)
    if (!isnan(at->value) && (at->error != 0 || at->value != rint(at->value))) return false;
  return true;
}

bounded bounded_times(const arithmetic *how, bounded x, bounded y) {
  double largest = largest_of(x) * largest_of(y);
  return (bounded){x.value * y.value, x.error * largest_of(y) + fabs(x.value) * y.error +
                                          sum_unit(how, 0, largest) * largest};
}

bounded bounded_round(covey_dtype dtype, bounded x) {
  if (isnan(x.value) || dtype == COVEY_F64) return x;
  double low = element_round(dtype, x.value - x.error);
  double high = element_round(dtype, x.value + x.error);
  if (!isfinite(high - low)) return (bounded){0, INFINITY};
  return (bounded){(low + high) / 2, (high - low) / 2};
}

bounded bounded_may_round(const arithmetic *how, bounded x) {
  const dtype_facts *facts = facts_of(how->dtype);
  double largest = largest_of(x);
  if (largest > facts->largest) return (bounded){x.value, INFINITY};
  if (how->exact && largest * facts->roundoff <= 1) return x;
  return (bounded){x.value, x.error + facts->roundoff * fmax(largest, facts->smallest_normal)};
}

void bounded_add(bounded_sum *sum, bounded term) {
  sum->total.value += term.value;
  sum->total.error += term.error;
  sum->magnitude += largest_of(term);
  sum->terms++;
}

bounded bounded_total(const arithmetic *how, bounded_sum sum) {
  sum.total.error += sum_unit(how, sum.terms, sum.magnitude) * sum.magnitude;
  return sum.total;
}

static double tanh_argument(double x) { return sqrt(2 / M_PI) * (x + cubic_factor * x * x * x); }

/* Each smooth activation is x times this. */
static double share_of(covey_activation f, double x) {
  if (f == COVEY_SILU) return 1 / (1 + exp(-x));
  return f == COVEY_GELU ? erfc(-x / M_SQRT2) / 2 : 1 / (1 + exp(-2 * tanh_argument(x)));
}

static double slope_of_share(covey_activation f, double x) {
  if (f == COVEY_GELU) return exp(-x * x / 2) / sqrt(2 * M_PI);
  double spread = share_of(f, x) * share_of(f, -x);
  return f == COVEY_SILU ? spread : 2 * spread * sqrt(2 / M_PI) * (1 + 3 * cubic_factor * x * x);
}

bounded bounded_activation(const arithmetic *how, covey_activation f, bounded x) {
  if (f == COVEY_IDENTITY) return x;
  if (f == COVEY_RELU) return (bounded){x.value < 0 ? 0 : x.value, x.error};
  return (bounded){x.value * share_of(f, x.value),
                   steepest * x.error + activation_steps * how->unit * largest_of(x)};
}

bounded bounded_slope(const arithmetic *how, covey_activation f, double x) {
  if (isnan(x)) return (bounded){x, 0};
  if (f == COVEY_IDENTITY || f == COVEY_RELU) return (bounded){f == COVEY_IDENTITY || x > 0, 0};
  return (bounded){share_of(f, x) + x * slope_of_share(f, x),
                   activation_steps * how->unit * (1 + fabs(x))};
}

static double limit_of(const arithmetic *how, const covey_experts_options *options) {
  return how->dtype == COVEY_F64 ? options->limit : (double)(float)options->limit;
}

/* min(x, limit), with x's slope until x passes the limit. Where its error leaves that open, either
 * slope is right. */
static factor capped(factor x, double limit) {
  double past = x.value.value - limit, error = x.value.error;
  if (past > error) return (factor){{limit, 0}, {0, 0}};
  if (past > 0) x.value.value = limit;
  if (past > -error)
    x.slope = (bounded){x.slope.value / 2, fabs(x.slope.value) / 2 + x.slope.error};
  return x;
}

/* x / (1 + exp(-c x)) is SiLU(c x) / c, so its slope is SiLU's at c x. */
static factor gpt_oss_factor(const arithmetic *how, bounded x) {
  const double c = 1.702;
  bounded steep = bounded_times(how, x, (bounded){c, c * how->unit});
  return (factor){
      bounded_times(how, bounded_activation(how, COVEY_SILU, steep), (bounded){1 / c, 0}),
      bounded_slope(how, COVEY_SILU, steep.value)};
}

factor gate_factor(const arithmetic *how, const covey_experts_options *options, bounded x) {
  covey_clamp clamp = options->clamp;
  covey_activation f = options->activation;
  factor inner = {x, {1, 0}};
  if (clamp == COVEY_CLAMP_BEFORE || clamp == COVEY_CLAMP_GPT_OSS)
    inner = capped(inner, limit_of(how, options));
  factor outer = clamp == COVEY_CLAMP_GPT_OSS ? gpt_oss_factor(how, inner.value)
                                              : (factor){bounded_activation(how, f, inner.value),
                                                         bounded_slope(how, f, inner.value.value)};
  if (inner.slope.value == 0) outer.slope = inner.slope;
  return clamp == COVEY_CLAMP_AFTER ? capped(outer, limit_of(how, options)) : outer;
}

factor up_factor(const arithmetic *how, const covey_experts_options *options, bounded x) {
  if (!options->clamp) return (factor){x, {1, 0}};
  factor v = capped((factor){{fabs(x.value), x.error}, {1, 0}}, limit_of(how, options));
  v.value.value = copysign(v.value.value, x.value);
  if (options->clamp != COVEY_CLAMP_GPT_OSS) return v;
  v.value.value += 1;
  v.value.error += how->unit * largest_of(v.value);
  return v;
}
