/* Lists, tables, plans and ragged products on the CPU. Each is a source of problems for
 * covey_cpu_products. */
#include <inttypes.h>
#include <stdlib.h>

#include "cpu/calls.h"
#include "cpu/context.h"
#include "cpu/products.h"
#include "gemm/fault.h"
#include "gemm/operands.h"

static const covey_gemm_problem *listed_at(const void *source, int64_t index,
                                           covey_gemm_problem *room) {
  (void)room;
  return &((const covey_gemm_call *)source)->problems[index];
}

static void listed_factors_at(const void *source, int64_t index, covey_cpu_factors *factors) {
  const covey_gemm_list *list = source;
  const covey_gemm_problem *p = &list->call.problems[index];
  if (!covey_is_quantized(&list->b_quantization[index])) return;
  factors->b =
      (covey_cpu_quantized){.stack = covey_quantized_of(p->b, 0, &list->b_quantization[index])};
  if (!list->a_quantization || !covey_is_quantized(&list->a_quantization[index])) return;
  factors->a_transposed = covey_cpu_transposed_a(
      (covey_cpu_quantized){.stack = covey_quantized_of(p->a, 0, &list->a_quantization[index])});
}

static covey_status run_list(covey_context *context, const covey_gemm_list *list,
                             covey_stream stream) {
  static_assert(offsetof(covey_gemm_list, call) == 0, "listed_at takes a list for its call");
  (void)stream;
  return covey_cpu_products(context, &list->call, listed_at,
                            list->b_quantization ? listed_factors_at : NULL, list,
                            list->call.count);
}

/* For a table that has bad records. */
static const covey_gemm_problem *checked_at(const void *source, int64_t index,
                                            covey_gemm_problem *room) {
  static const uint64_t nan_word = UINT64_MAX;
  const covey_gemm_call *call = source;
  *room = call->problems[index];
  if (!covey_problem_fault(room, call->dtypes)) return room;
  return covey_spoil_record(room, call->dtypes, &nan_word) ? room : NULL;
}

static covey_status table(covey_context *context, const covey_gemm_call *call, const void *count,
                          covey_index_type count_type, covey_stream stream) {
  (void)stream;
  uint64_t report = 0;
  const int64_t length = covey_table_length(call, count, count_type, &report);
  for (int64_t index = 0; index < length && !report; ++index) {
    const int fault = covey_problem_fault(&call->problems[index], call->dtypes);
    if (fault) report = covey_fault_report(index, fault);
  }
  COVEY_TRY(covey_cpu_products(context, call, report ? checked_at : listed_at, NULL, call, length));
  uint64_t none = 0; /* An earlier report stays. */
  if (report) (void)atomic_compare_exchange_strong(context->error_flag, &none, report);
  return COVEY_OK;
}

static covey_status explain(const covey_context *context, const covey_gemm_list *list,
                            const char **kernels) {
  const covey_gemm_call *call = &list->call;
  const char *kernel =
      covey_cpu_instruction_set_for(context, call->kernel, call->dtypes.in)->kernel;
  for (int64_t index = 0; index < call->count; ++index) {
    kernels[index] = covey_has_output(&call->problems[index]) ? kernel : COVEY_NO_KERNEL;
  }
  return COVEY_OK;
}

typedef struct cpu_binding {
  covey_binding base;
  covey_gemm_list list;
  const char *kernels[]; /* The list's arrays follow. */
} cpu_binding;

static covey_status bind(covey_context *context, const covey_gemm_list *list, covey_stream stream,
                         covey_binding **binding) {
  (void)stream;
  const int64_t count = list->call.count;
  cpu_binding *copy =
      malloc(sizeof *copy + (size_t)count * sizeof(char *) + covey_list_bytes(list));
  if (!copy)
    return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory to keep %" PRId64 " problems", count);
  copy->list = covey_copy_list(list, (void *)(copy->kernels + count));
  copy->base.kernels = copy->kernels;
  *binding = &copy->base;
  return explain(context, list, copy->kernels);
}

static covey_status run(covey_context *context, covey_binding *binding, covey_stream stream) {
  return run_list(context, &((cpu_binding *)binding)->list, stream);
}

static void unbind(covey_binding *binding) { free(binding); }

/* In place, since copying a record that was just written takes longer than a tiny product. */
static void find_problem(const covey_ragged_call *call, covey_group group, covey_gemm_problem *p) {
  const covey_dtypes dtypes = call->options.dtypes;
  const covey_group_strides strides = call->strides;
  const int64_t g = group.index, length = group.end - group.start;
  int64_t row = 0, col = 0, k = 0;
  *p = call->whole;
  if (call->cut == COVEY_CUT_M) row = group.start, p->m = length;
  if (call->cut == COVEY_CUT_N) col = group.start, p->n = length;
  if (call->cut == COVEY_CUT_K) k = group.start, p->k = length;
  if (g == call->offsets.count) p->k = 0, p->bias.data = NULL;
  if (call->accumulates && !covey_has_product(p) && !p->bias.data) p->m = 0;
  if (!covey_has_output(p)) return;

  if (covey_has_product(p)) {
    if (!call->a_quantization) p->a.data = covey_element_of(p->a, dtypes.in, g * strides.a, row, k);
    if (!call->b_quantization) p->b.data = covey_element_of(p->b, dtypes.in, g * strides.b, k, col);
  }
  if (p->beta != 0) p->c.data = covey_element_of(p->c, dtypes.out, g * strides.c, row, col);
  if (p->bias.data)
    p->bias.data = covey_element_of(p->bias, dtypes.bias, g * strides.bias, row, col);
  p->d.data = (void *)covey_element_of(covey_input_of(p->d), dtypes.out, g * strides.d, row, col);
}

/* With no cut, a group's start and end are not used. */
static int64_t end_of(const covey_offsets *offsets, int64_t group) {
  if (group < 0) return 0;
  if (!offsets->ends || group == offsets->count) return offsets->limit;
  return covey_index_at(offsets->ends, offsets->type, group);
}

static const covey_gemm_problem *group_at(const void *source, int64_t index,
                                          covey_gemm_problem *room) {
  const covey_ragged_call *call = source;
  find_problem(
      call, (covey_group){index, end_of(&call->offsets, index - 1), end_of(&call->offsets, index)},
      room);
  return room;
}

static void group_factors_at(const void *source, int64_t index, covey_cpu_factors *factors) {
  const covey_ragged_call *call = source;
  const int32_t start = (int32_t)end_of(&call->offsets, index - 1);
  const int32_t k = call->cut == COVEY_CUT_K ? start : 0;
  factors->b = (covey_cpu_quantized){
      .stack = covey_quantized_of(call->whole.b, call->strides.b, call->b_quantization),
      .group = index,
      .row = k,
      .col = call->cut == COVEY_CUT_N ? start : 0};
  if (!call->a_quantization) return;
  factors->a_transposed = covey_cpu_transposed_a((covey_cpu_quantized){
      .stack = covey_quantized_of(call->whole.a, call->strides.a, call->a_quantization),
      .group = index,
      .row = call->cut == COVEY_CUT_M ? start : 0,
      .col = k});
}

static covey_status ragged(covey_context *context, const covey_ragged_call *call,
                           covey_stream stream) {
  (void)stream;
  if (call->offsets.ends)
    COVEY_TRY(covey_cpu_check_offsets(&covey_gemm_rows[COVEY_GEMM_OFFSETS], &call->offsets));
  return covey_cpu_products(context, &call->options, group_at,
                            call->b_quantization ? group_factors_at : NULL, call,
                            call->offsets.count + covey_cuts_output(call->cut));
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the GPU's sets it */
static const char *explain_ragged(const covey_context *context, const covey_ragged_call *call,
                                  int32_t *split_k) {
  (void)split_k;
  return covey_cpu_instruction_set_for(context, call->options.kernel, call->options.dtypes.in)
      ->kernel;
}

const covey_gemm_backend covey_cpu_gemm = {.list = run_list,
                                           .explain = explain,
                                           .bind = bind,
                                           .run = run,
                                           .unbind = unbind,
                                           .table = table,
                                           .ragged = ragged,
                                           .explain_ragged = explain_ragged};
