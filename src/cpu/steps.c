#include "cpu/steps.h"

#include <stdlib.h>

#include "core/error.h"
#include "cpu/element.h"
#include "cpu/long_sum.h"
#include "cpu/parallel.h"
#include "cpu/vector_steps.h"
#include "gemm/ragged_call.h"
#include "moe/activation.h"

enum {
  CACHE_LINE = 64,
  RUN = 256, /* Columns that are summed together. */
  /* Rough nanoseconds for an element. */
  SUM_COST = 1,
  ACTIVATION_COST = 10
};

covey_status covey_cpu_allocate(covey_context *context, size_t bytes, covey_stream stream,
                                char **scratch) {
  (void)context;
  (void)stream;
  *scratch = aligned_alloc(CACHE_LINE, bytes);
  return *scratch ? COVEY_OK
                  : COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for %zu bytes of scratch", bytes);
}

covey_status covey_cpu_release(covey_context *context, char *scratch, covey_stream stream,
                               covey_status status) {
  (void)context;
  (void)stream;
  free(scratch);
  return status;
}

static inline double load(covey_input matrix, covey_dtype dtype, int64_t row, int64_t col) {
  return covey_load_element(matrix.data, row * matrix.row_stride + col * matrix.col_stride, dtype);
}

static inline void store(covey_output matrix, covey_dtype dtype, int64_t row, int64_t col,
                         double value) {
  covey_store_element(matrix.data, row * matrix.row_stride + col * matrix.col_stride, dtype, value);
}

static double weight_of(const covey_step *step, int64_t choice) {
  const int64_t top_k = step->route.choices.top_k;
  return step->weights.data
             ? load(step->weights, step->weights_dtype, choice / top_k, choice % top_k)
             : 1;
}

static void gather(const covey_step *step, int64_t row) {
  const covey_dtype dtype = step->dtype;
  const int64_t token = step->route.order[row] / step->route.choices.top_k;
  if (step->weights.data) {
    const double weight = weight_of(step, step->route.order[row]);
    for (int64_t col = 0; col < step->cols; ++col)
      store(step->to, dtype, row, col, weight * load(step->from, dtype, token, col));
    return;
  }
  const size_t size = (size_t)covey_dtype_size(dtype);
  const int64_t run = step->from.col_stride == 1 ? step->cols : 1;
  for (int64_t col = 0; col < step->cols; col += run) {
    memcpy((void *)covey_element_of(covey_input_of(step->to), dtype, 0, row, col),
           covey_element_of(step->from, dtype, 0, token, col), size * (size_t)run);
  }
}

static double up_of(const covey_step *step, int64_t row, int64_t col) {
  const covey_gating gating = step->gate.gating;
  return gating == COVEY_GATE_NONE
             ? 1
             : load(step->from, step->dtype, row, covey_up_col(gating, col, step->cols));
}

static void activate(const covey_step *step, int64_t row) {
  for (int64_t col = 0; col < step->cols; ++col) {
    const double gate = load(step->from, step->dtype, row, covey_gate_col(step->gate.gating, col));
    store(step->to, step->dtype, row, col,
          covey_activate(step->gate.activation, gate) * up_of(step, row, col));
  }
}

/* Row `to_row` becomes the weighted sum of some live rows: of a range of choices, or of rows. */
static void sum_range(const covey_step *step, int64_t to_row, int64_t first, int64_t end,
                      bool of_choices) {
  const int32_t live = covey_live_rows(&step->route);
  for (int64_t col = 0; col < step->cols; col += RUN) {
    const int64_t length = covey_min(RUN, step->cols - col);
    double sums[RUN] = {0}, totals[RUN] = {0};
    for (int64_t at = first; at < end; ++at) {
      if (covey_cpu_is_time_to_carry(at - first))
        for (int64_t j = 0; j < length; ++j) covey_cpu_carry_one(&totals[j], &sums[j]);
      const int64_t row = of_choices ? step->route.rows[at] : at;
      if (row >= live) continue;
      const double weight = weight_of(step, step->route.order[row]);
      for (int64_t j = 0; j < length; ++j)
        sums[j] += weight * load(step->from, step->dtype, row, col + j);
    }
    for (int64_t j = 0; j < length; ++j)
      store(step->to, step->dtype, to_row, col + j, totals[j] + sums[j]);
  }
}

static void combine(const covey_step *step, int64_t token) {
  const int64_t top_k = step->route.choices.top_k;
  sum_range(step, token, token * top_k, (token + 1) * top_k, true);
}

static void sum_rows(const covey_step *step, int64_t expert) {
  sum_range(step, expert, covey_first_row(&step->route, expert), step->route.offsets[expert],
            false);
}

/* Returns the routing weight's gradient. */
static double activate_live_row_backward(const covey_step *step, int64_t row, int64_t token,
                                         int64_t nth) {
  const covey_step_gradients *g = &step->gradients;
  const covey_dtype dtype = step->dtype;
  const covey_gating gating = step->gate.gating;
  const double weight = weight_of(step, step->route.order[row]);
  double d_weight = 0;
  for (int64_t col = 0; col < step->cols; ++col) {
    const double gate = load(step->from, dtype, row, covey_gate_col(gating, col));
    const double up = up_of(step, row, col), opened = covey_activate(step->gate.activation, gate);
    const double given =
        g->d_activated.data ? load(g->d_activated, covey_d_activated_dtype(dtype), row, col) : 0;
    d_weight += given * (opened * up);
    if (g->weighted.data) store(g->weighted, dtype, row, col, weight * (opened * up));
    if (!step->to.data) continue;
    store(step->to, dtype, row, covey_gate_col(gating, col),
          weight * given * (covey_slope(step->gate.activation, gate) * up));
    if (gating != COVEY_GATE_NONE)
      store(step->to, dtype, row, covey_up_col(gating, col, step->cols), weight * given * opened);
  }
  const int64_t expert = covey_chosen(&step->route.choices, token, nth);
  for (int64_t col = 0; col < g->hidden_size; ++col)
    d_weight += load(g->d_out, dtype, token, col) * load(g->down_bias, dtype, expert, col);
  return d_weight;
}

static void activate_backward(const covey_step *step, int64_t row) {
  const int64_t top_k = step->route.choices.top_k, choice = step->route.order[row];
  const int64_t token = choice / top_k, nth = choice % top_k;
  double d_weight = 0;
  if (row < covey_live_rows(&step->route)) {
    d_weight = activate_live_row_backward(step, row, token, nth);
  } else if (step->to.data) {
    for (int64_t col = 0; col < covey_projected_width(step->gate.gating, step->cols); ++col)
      store(step->to, step->dtype, row, col, 0);
  }
  if (step->gradients.d_weights.data)
    store(step->gradients.d_weights, step->weights_dtype, token, nth, d_weight);
}

/* A step as so many independent rows of its output. */
typedef struct row_job {
  const covey_step *step;
  void (*write_row)(const covey_step *step, int64_t row);
  int64_t rows, element_cost;
} row_job;

static row_job job_of(const covey_step *step) {
  const covey_choices *c = &step->route.choices;
  const int64_t live = covey_live_rows(&step->route);
  switch (step->kind) {
  case COVEY_GATHER: return (row_job){step, gather, live, SUM_COST};
  case COVEY_ACTIVATE: return (row_job){step, activate, live, ACTIVATION_COST};
  case COVEY_COMBINE: return (row_job){step, combine, c->tokens, SUM_COST * (c->top_k + 1)};
  case COVEY_SUM_ROWS:
    return (row_job){step, sum_rows, c->experts, SUM_COST * (live / (c->experts + 1) + 1)};
  default:
    return (row_job){step, activate_backward, covey_choice_count(c), 2 * (int64_t)ACTIVATION_COST};
  }
}

static void write_rows(void *given, int64_t first, int64_t end) {
  const row_job *job = given;
  for (int64_t row = first; row < end; ++row) job->write_row(job->step, row);
}

covey_status covey_cpu_step(covey_context *context, const covey_step *step, covey_stream stream) {
  (void)stream;
  if (covey_cpu_step_in_vectors(context, step)) return COVEY_OK;
  row_job job = job_of(step);
  covey_cpu_for_ranges(context, job.rows, job.element_cost * (step->cols + 1), write_rows, &job);
  return COVEY_OK;
}
