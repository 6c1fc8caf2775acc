/* An expert layer's routing and small steps on the CPU. */
#include <inttypes.h>

#include "cpu/calls.h"
#include "cpu/context.h"
#include "cpu/element.h"
#include "cpu/long_sum.h"
#include "cpu/parallel.h"
#include "gemm/call.h"
#include "moe/activation.h"
#include "moe/quantized_row.h"

static int64_t expert_of(const covey_choices *choices, int32_t choice) {
  const int32_t top_k = (int32_t)choices->top_k;
  return covey_chosen(choices, choice / top_k, choice % top_k);
}

static covey_status check_choices(const covey_choices *choices, int32_t count) {
  for (int32_t choice = 0; choice < count; ++choice) {
    if (!covey_is_bad_choice(choices, expert_of(choices, choice))) continue;
    return COVEY_FAIL(
        COVEY_INVALID_ARGUMENT,
        "choice %" PRId32 " (token %" PRId64 ") has the index %" PRId64 "; with %" PRId64
        " experts it must be from -1 to that number, and both ends mean no expert",
        choice, choice / choices->top_k, expert_of(choices, choice), choices->experts);
  }
  return COVEY_OK;
}

/* A counting sort. Each offset starts as its expert's first row, and moves on to its end. */
static covey_status sort_choices(covey_context *context, const covey_route_problem *route,
                                 covey_route_use use, covey_stream stream) {
  (void)context;
  (void)use;
  (void)stream;
  const covey_choices *choices = &route->choices;
  const int32_t count = (int32_t)covey_choice_count(choices);
  COVEY_TRY(check_choices(choices, count));
  for (int64_t expert = 0; expert < choices->experts; ++expert) route->offsets[expert] = 0;
  for (int32_t choice = 0; choice < count; ++choice) {
    const int64_t expert = expert_of(choices, choice);
    if (covey_is_expert(choices, expert)) ++route->offsets[expert];
  }
  int32_t next_row = 0;
  for (int64_t expert = 0; expert < choices->experts; ++expert) {
    const int32_t rows = route->offsets[expert];
    route->offsets[expert] = next_row;
    next_row += rows;
  }
  for (int32_t choice = 0; choice < count; ++choice) {
    const int64_t expert = expert_of(choices, choice);
    const int32_t row = covey_is_expert(choices, expert) ? route->offsets[expert]++ : next_row++;
    route->order[row] = choice;
    route->rows[choice] = row;
  }
  return COVEY_OK;
}

/* Every step, in f64. */

enum {
  RUN = 256, /* Columns that are summed together. */
  /* Rough nanoseconds for an element. */
  SUM_COST = 1,
  QUANTIZING_COST = 3,
  ACTIVATION_COST = 10
};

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

/* A step as so many independent rows of its output. */
typedef struct row_job {
  const covey_step *step;
  void (*write_row)(const struct row_job *job, int64_t row);
  int64_t rows, element_cost;
} row_job;

static void gather(const row_job *job, int64_t row) {
  const covey_step *step = job->step;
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

static inline covey_factor gate_of(const row_job *job, int64_t row, int64_t col) {
  const covey_step *step = job->step;
  const double gate = load(step->from, step->dtype, row, covey_gate_col(step->gate.gating, col));
  return covey_gate_factor(step->gate.activation, step->gate.clamp.kind, step->gate.clamp.limit,
                           gate);
}

static inline covey_factor up_of(const row_job *job, int64_t row, int64_t col) {
  const covey_step *step = job->step;
  const covey_gating gating = step->gate.gating;
  if (gating == COVEY_GATE_NONE) return (covey_factor){1, 0};
  const double up = load(step->from, step->dtype, row, covey_up_col(gating, col, step->cols));
  return covey_up_factor(step->gate.clamp.kind, step->gate.clamp.limit, up);
}

/* Flattened, so that the slopes are not worked out. */
__attribute__((flatten)) static void activate(const row_job *job, int64_t row) {
  const covey_step *step = job->step;
  for (int64_t col = 0; col < step->cols; ++col)
    store(step->to, step->dtype, row, col,
          gate_of(job, row, col).value * up_of(job, row, col).value);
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

static void combine(const row_job *job, int64_t token) {
  const covey_step *step = job->step;
  const int64_t top_k = step->route.choices.top_k;
  sum_range(step, token, token * top_k, (token + 1) * top_k, true);
}

static void sum_rows(const row_job *job, int64_t expert) {
  const covey_step *step = job->step;
  sum_range(step, expert, covey_first_row(&step->route, expert), step->route.offsets[expert],
            false);
}

/* Returns the routing weight's gradient. */
static double activate_live_row_backward(const row_job *job, int64_t row, int64_t token,
                                         int64_t nth) {
  const covey_step *step = job->step;
  const covey_step_gradients *g = &step->gradients;
  const covey_dtype dtype = step->dtype;
  const covey_gating gating = step->gate.gating;
  const double weight = weight_of(step, step->route.order[row]);
  double d_weight = 0;
  for (int64_t col = 0; col < step->cols; ++col) {
    const covey_factor gate = gate_of(job, row, col), up = up_of(job, row, col);
    const double activated = gate.value * up.value;
    const double given =
        g->d_activated.data ? load(g->d_activated, covey_d_activated_dtype(dtype), row, col) : 0;
    d_weight += given * activated;
    if (g->weighted.data) store(g->weighted, dtype, row, col, weight * activated);
    if (!step->to.data) continue;
    store(step->to, dtype, row, covey_gate_col(gating, col),
          weight * given * (gate.slope * up.value));
    if (gating != COVEY_GATE_NONE)
      store(step->to, dtype, row, covey_up_col(gating, col, step->cols),
            weight * given * (gate.value * up.slope));
  }
  const int64_t expert = covey_chosen(&step->route.choices, token, nth);
  for (int64_t col = 0; col < g->hidden_size; ++col)
    d_weight += load(g->d_out, dtype, token, col) * load(g->down_bias, dtype, expert, col);
  return d_weight;
}

static void activate_backward(const row_job *job, int64_t row) {
  const covey_step *step = job->step;
  const int64_t top_k = step->route.choices.top_k, choice = step->route.order[row];
  const int64_t token = choice / top_k, nth = choice % top_k;
  double d_weight = 0;
  if (row < covey_live_rows(&step->route)) {
    d_weight = activate_live_row_backward(job, row, token, nth);
  } else if (step->to.data) {
    for (int64_t col = 0; col < covey_projected_width(step->gate.gating, step->cols); ++col)
      store(step->to, step->dtype, row, col, 0);
  }
  if (step->gradients.d_weights.data)
    store(step->gradients.d_weights, step->weights_dtype, token, nth, d_weight);
}

static row_job job_of(const covey_step *step) {
  const covey_choices *c = &step->route.choices;
  const int64_t live = covey_live_rows(&step->route);
  switch (step->kind) {
  case COVEY_GATHER: return (row_job){step, gather, live, SUM_COST};
  case COVEY_ACTIVATE: return (row_job){step, activate, live, ACTIVATION_COST};
  case COVEY_COMBINE: return (row_job){step, combine, c->tokens, SUM_COST * (c->top_k + 1)};
  case COVEY_SUM_ROWS:
    return (row_job){step, sum_rows, c->experts, SUM_COST * (live / (c->experts + 1) + 1)};
  case COVEY_ACTIVATE_BACKWARD:
    return (row_job){step, activate_backward, covey_choice_count(c), 2 * (int64_t)ACTIVATION_COST};
  case COVEY_GATHER_QUANTIZED:
  case COVEY_ACTIVATE_QUANTIZED:
  case COVEY_STEP_KINDS: break;
  }
  __builtin_unreachable();
}

static void write_rows(void *given, int64_t first, int64_t end) {
  const row_job *job = given;
  for (int64_t row = first; row < end; ++row) job->write_row(job, row);
}

/* Two steps of a 16-bit forward pass, in f32 vectors. Beside products in pairs, the steps in f64
 * would take a large share of its time. */

enum {
  STRETCH = 1024,     /* Columns that are taken at once. */
  MOST_CHOICES = 256, /* One run of an f32 sum. */
  /* Rough counts of the elements that a nanosecond takes. */
  ACTIVATED_IN_NANOSECOND = 2,
  SUMMED_IN_NANOSECOND = 4
};

typedef struct vector_job {
  const covey_step *step;
  const covey_cpu_kernels *kernels;
  covey_cpu_matrix from, to;
  void (*write_stretch)(const struct vector_job *job, int64_t row, int64_t col, int count);
} vector_job;

static void activate_into(const vector_job *job, int64_t row, int64_t col, int count,
                          covey_cpu_matrix to) {
  const covey_gating gating = job->step->gate.gating;
  covey_cpu_matrix gate = covey_cpu_from(job->from, row, covey_gate_col(gating, col)), up = {0};
  if (gating != COVEY_GATE_NONE)
    up = covey_cpu_from(job->from, row, covey_up_col(gating, col, job->step->cols));
  if (gating == COVEY_GATE_INTERLEAVED) up.col_stride = gate.col_stride *= 2;
  job->kernels->activate(job->step->gate.activation, job->step->gate.clamp, gate, up, to, count);
}

static void activate_stretch(const vector_job *job, int64_t row, int64_t col, int count) {
  activate_into(job, row, col, count, covey_cpu_from(job->to, row, col));
}

static void combine_stretch(const vector_job *job, int64_t token, int64_t col, int count) {
  const covey_step *step = job->step;
  const int64_t top_k = step->route.choices.top_k;
  _Alignas(COVEY_CPU_LINE) float room[STRETCH];
  const covey_cpu_matrix running = {(char *)room, 0, 1, COVEY_F32};
  covey_cpu_epilogue sum = {.rows = 1, .cols = count, .d = running, .alpha = 1};
  for (int64_t choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
    const int64_t row = step->route.rows[choice];
    if (row >= covey_live_rows(&step->route)) continue;
    sum.c = covey_cpu_from(job->from, row, col);
    sum.beta = weight_of(step, choice);
    job->kernels->finish(&sum);
    sum.sums = running;
  }
  sum.c.data = NULL;
  sum.d = covey_cpu_from(job->to, token, col);
  job->kernels->finish(&sum);
}

static void write_stretches(void *given, int64_t first, int64_t end) {
  const vector_job *job = given;
  const int64_t cols = job->step->cols;
  for (int64_t row = first; row < end; ++row) {
    for (int64_t col = 0; col < cols; col += STRETCH)
      job->write_stretch(job, row, col, (int)covey_min(STRETCH, cols - col));
  }
}

/* False, with nothing done, if the step has no such form. */
static bool step_in_vectors(covey_context *context, const covey_step *step) {
  const covey_choices *choices = &step->route.choices;
  const bool activates = step->kind == COVEY_ACTIVATE && step->gate.activation != COVEY_GELU;
  const bool combines = step->kind == COVEY_COMBINE && choices->top_k <= MOST_CHOICES;
  if (!covey_dtype_is_half(step->dtype) || !(activates || combines)) return false;
  vector_job job = {step, covey_cpu_instruction_set_for(context, NULL, step->dtype)->f32,
                    covey_cpu_matrix_of(step->from, step->dtype),
                    covey_cpu_matrix_of(covey_input_of(step->to), step->dtype),
                    activates ? activate_stretch : combine_stretch};
  const int64_t rows = activates ? covey_live_rows(&step->route) : choices->tokens;
  const int64_t cost = activates ? step->cols / ACTIVATED_IN_NANOSECOND
                                 : step->cols * (choices->top_k + 1) / SUMMED_IN_NANOSECOND;
  covey_cpu_for_ranges(context, rows, cost + 1, write_stretches, &job);
  return true;
}

/* The steps that quantise. Each stretch is first what the plain step would have written. */

static_assert(STRETCH % COVEY_ROW_BLOCK == 0, "a stretch has whole blocks");

static void quantize_stretch(const covey_step *step, covey_input plain, int64_t row, int64_t col,
                             int count) {
  uint8_t *codes = covey_row_codes(step->to, row) + col;
  float *scales = covey_row_scales(step->to, row, step->cols) + col / COVEY_ROW_BLOCK;
  for (int first = 0; first < count; first += COVEY_ROW_BLOCK) {
    const int64_t length = covey_min(COVEY_ROW_BLOCK, count - first);
    float values[COVEY_ROW_BLOCK];
    uint32_t largest = 0;
    for (int at = 0; at < length; ++at) {
      values[at] = (float)load(plain, step->dtype, 0, first + at);
      if (covey_magnitude_bits(values[at]) > largest) largest = covey_magnitude_bits(values[at]);
    }
    const covey_divisor scale = covey_row_block_scale(largest);
    scales[first / COVEY_ROW_BLOCK] = scale.scale;
    for (int at = 0; at < length; ++at)
      codes[first + at] = (uint8_t)covey_row_code(values[at], scale);
  }
}

static void gather_quantized(const vector_job *job, int64_t row, int64_t col, int count) {
  const covey_route_problem *route = &job->step->route;
  const covey_cpu_matrix token =
      covey_cpu_from(job->from, route->order[row] / route->choices.top_k, col);
  quantize_stretch(job->step, (covey_input){token.data, 0, token.col_stride}, row, col, count);
}

static void activate_quantized(const vector_job *job, int64_t row, int64_t col, int count) {
  const covey_step *step = job->step;
  _Alignas(COVEY_CPU_LINE) uint16_t room[STRETCH];
  if (step->gate.activation == COVEY_GELU) {
    const row_job in_f64 = {.step = step};
    for (int at = 0; at < count; ++at) {
      covey_store_element(room, at, step->dtype,
                          gate_of(&in_f64, row, col + at).value *
                              up_of(&in_f64, row, col + at).value);
    }
  } else {
    activate_into(job, row, col, count, (covey_cpu_matrix){(char *)room, 0, 1, step->dtype});
  }
  quantize_stretch(step, (covey_input){room, 0, 1}, row, col, count);
}

static void take_quantizing_step(covey_context *context, const covey_step *step) {
  vector_job job = {step, covey_cpu_instruction_set_for(context, NULL, step->dtype)->f32,
                    covey_cpu_matrix_of(step->from, step->dtype),
                    .write_stretch = step->kind == COVEY_GATHER_QUANTIZED ? gather_quantized
                                                                          : activate_quantized};
  covey_cpu_for_ranges(context, covey_live_rows(&step->route), QUANTIZING_COST * step->cols + 1,
                       write_stretches, &job);
}

static covey_status take_step(covey_context *context, const covey_step *step, covey_stream stream) {
  (void)stream;
  if (covey_step_quantizes(step->kind)) {
    take_quantizing_step(context, step);
    return COVEY_OK;
  }
  if (step_in_vectors(context, step)) return COVEY_OK;
  row_job job = job_of(step);
  covey_cpu_for_ranges(context, job.rows, job.element_cost * (step->cols + 1), write_rows, &job);
  return COVEY_OK;
}

const covey_moe_backend covey_cpu_moe = {.route = sort_choices, .step = take_step};
