/* LoRA's routing and scatter on the CPU. */
#include "cpu/calls.h"
#include "cpu/context.h"
#include "cpu/parallel.h"
#include "gemm/call.h"

static covey_status route(covey_context *context, const covey_lora_work *work, covey_route_use use,
                          covey_stream stream) {
  const covey_lora_problem *p = &work->problem;
  for (int64_t token = 0; token < p->tokens; ++token) {
    if (!covey_is_bad_adapter(p, covey_adapter_of(p, token))) continue;
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "index[%" PRId64 "] is %" PRId64 "; with %" PRId64
                      " adapters it must be from -1, for none, to %" PRId64,
                      token, covey_adapter_of(p, token), p->adapters, p->adapters - 1);
  }
  return covey_cpu_moe.route(context, &work->route, use, stream);
}

enum {
  STRETCH = 1024,         /* Columns that are taken at once. */
  ADDED_IN_NANOSECOND = 2 /* Roughly, in elements. */
};

typedef struct scatter_job {
  const covey_lora_work *work;
  const covey_cpu_kernels *kernels;
} scatter_job;

static void add_row(const scatter_job *job, int64_t token) {
  const covey_lora_work *work = job->work;
  const covey_lora_problem *p = &work->problem;
  const covey_cpu_matrix rows = covey_cpu_matrix_of(covey_input_of(work->rows), work->dtype);
  const covey_cpu_matrix base = covey_cpu_matrix_of(p->base, work->dtype);
  const covey_cpu_matrix out = covey_cpu_matrix_of(covey_input_of(p->out), work->dtype);
  for (int64_t col = 0; col < p->n; col += STRETCH) {
    const covey_cpu_epilogue sum = {.rows = 1,
                                    .cols = (int)covey_min(STRETCH, p->n - col),
                                    .c = covey_cpu_from(base, token, col),
                                    .bias = covey_cpu_from(rows, work->route.rows[token], col),
                                    .d = covey_cpu_from(out, token, col),
                                    .beta = 1};
    job->kernels->finish(&sum);
  }
}

/* Bit for bit, which a sum would not be. */
static void copy_base(const covey_lora_work *work, int64_t token) {
  const covey_lora_problem *p = &work->problem;
  const bool is_dense = p->out.col_stride == 1 && (!p->base.data || p->base.col_stride == 1);
  const int64_t run = is_dense ? p->n : 1;
  const size_t bytes = (size_t)(run * covey_dtype_size(work->dtype));
  for (int64_t col = 0; col < p->n; col += run) {
    char *to = (char *)covey_element_of(covey_input_of(p->out), work->dtype, 0, token, col);
    if (p->base.data) {
      memcpy(to, covey_element_of(p->base, work->dtype, 0, token, col), bytes);
    } else {
      memset(to, 0, bytes);
    }
  }
}

static void scatter_range(void *given, int64_t first, int64_t end) {
  const scatter_job *job = given;
  const covey_lora_problem *p = &job->work->problem;
  for (int64_t token = first; token < end; ++token) {
    if (covey_is_adapter(p, covey_adapter_of(p, token))) {
      add_row(job, token);
    } else if (!covey_adds_in_place(p)) {
      copy_base(job->work, token);
    }
  }
}

static covey_status scatter(covey_context *context, const covey_lora_work *work,
                            covey_route_use use, covey_stream stream) {
  (void)use;
  (void)stream;
  const covey_cpu_instruction_set *set = covey_cpu_instruction_set_for(context, NULL, work->dtype);
  scatter_job job = {work, covey_cpu_kernels_of(set, work->dtype)};
  covey_cpu_for_ranges(context, work->problem.tokens, work->problem.n / ADDED_IN_NANOSECOND + 1,
                       scatter_range, &job);
  return COVEY_OK;
}

const covey_lora_backend covey_cpu_lora = {.route = route, .scatter = scatter};
