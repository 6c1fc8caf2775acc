#include "cpu/vector_steps.h"

#include "cpu/element.h"
#include "cpu/instruction_sets.h"
#include "cpu/parallel.h"
#include "gemm/call.h"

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

static void activate(const vector_job *job, int64_t row, int64_t col, int count) {
  const covey_gating gating = job->step->gate.gating;
  covey_cpu_matrix gate = covey_cpu_from(job->from, row, covey_gate_col(gating, col)), up = {0};
  if (gating != COVEY_GATE_NONE)
    up = covey_cpu_from(job->from, row, covey_up_col(gating, col, job->step->cols));
  if (gating == COVEY_GATE_INTERLEAVED) up.col_stride = gate.col_stride *= 2;
  job->kernels->activate(job->step->gate.activation, gate, up, covey_cpu_from(job->to, row, col),
                         count);
}

static void combine(const vector_job *job, int64_t token, int64_t col, int count) {
  const covey_step *step = job->step;
  const covey_cpu_matrix weights = covey_cpu_matrix_of(step->weights, step->weights_dtype);
  const int64_t top_k = step->route.choices.top_k;
  _Alignas(COVEY_CPU_LINE) float room[STRETCH];
  const covey_cpu_matrix running = {(char *)room, 0, 1, COVEY_F32};
  covey_cpu_epilogue sum = {.rows = 1, .cols = count, .d = running, .alpha = 1};
  for (int64_t nth = 0; nth < top_k; ++nth) {
    const int64_t row = step->route.rows[token * top_k + nth];
    if (row >= covey_live_rows(&step->route)) continue;
    sum.c = covey_cpu_from(job->from, row, col);
    sum.beta = weights.data
                   ? covey_load_element(covey_cpu_from(weights, token, nth).data, 0, weights.dtype)
                   : 1;
    job->kernels->finish(&sum);
    sum.sums = running;
  }
  sum.c.data = NULL;
  sum.d = covey_cpu_from(job->to, token, col);
  job->kernels->finish(&sum);
}

static void write_rows(void *given, int64_t first, int64_t end) {
  const vector_job *job = given;
  const int64_t cols = job->step->cols;
  for (int64_t row = first; row < end; ++row) {
    for (int64_t col = 0; col < cols; col += STRETCH)
      job->write_stretch(job, row, col, (int)covey_min(STRETCH, cols - col));
  }
}

bool covey_cpu_step_in_vectors(covey_context *context, const covey_step *step) {
  const covey_choices *choices = &step->route.choices;
  const bool activates = step->kind == COVEY_ACTIVATE && step->gate.activation != COVEY_GELU;
  const bool combines = step->kind == COVEY_COMBINE && choices->top_k <= MOST_CHOICES;
  if (!covey_dtype_is_half(step->dtype) || !(activates || combines)) return false;
  vector_job job = {step, covey_cpu_instruction_set_for(context, NULL, step->dtype)->f32,
                    covey_cpu_matrix_of(step->from, step->dtype),
                    covey_cpu_matrix_of(covey_input_of(step->to), step->dtype),
                    activates ? activate : combine};
  const int64_t rows = activates ? covey_live_rows(&step->route) : choices->tokens;
  const int64_t cost = activates ? step->cols / ACTIVATED_IN_NANOSECOND
                                 : step->cols * (choices->top_k + 1) / SUMMED_IN_NANOSECOND;
  covey_cpu_for_ranges(context, rows, cost + 1, write_rows, &job);
  return true;
}
