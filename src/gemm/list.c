/* The calls on lists and tables: check what the host can see, and hand over to the back end. */
#include "core/error.h"
#include "core/error_flag.h"
#include "core/options.h"
#include "gemm/backend.h"
#include "gemm/check_quantized.h"
#include "gemm/options.h"

static covey_status read_list(const covey_context *context, const covey_gemm_options *options,
                              const covey_gemm_problem *problems, int64_t count,
                              covey_gemm_list *list) {
  COVEY_TRY(covey_read_gemm_options(context, options, list));
  COVEY_TRY(covey_set_problems(&list->call, problems, "problems", count, "count"));
  return covey_check_list(list);
}

covey_status covey_gemm(covey_context *context, const covey_gemm_options *options,
                        const covey_gemm_problem *problems, int64_t count, covey_stream stream) {
  COVEY_TRY(covey_take_fault(context));
  covey_gemm_list list;
  COVEY_TRY(read_list(context, options, problems, count, &list));
  return context->backend->gemm->list(context, &list, stream);
}

covey_status covey_gemm_explain(const covey_context *context, const covey_gemm_options *options,
                                const covey_gemm_problem *problems, int64_t count,
                                const char **kernels) {
  covey_gemm_list list;
  COVEY_TRY(read_list(context, options, problems, count, &list));
  if (count > 0 && !kernels) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "kernels is null");
  return context->backend->gemm->explain(context, &list, kernels);
}

covey_status covey_gemm_table(covey_context *context, const covey_gemm_options *options,
                              const covey_gemm_problem *table, int64_t capacity, const void *count,
                              covey_index_type count_type, covey_stream stream) {
  static const covey_names count_names = {"count", "count", NULL},
                           table_names = {"table", "table", NULL};
  COVEY_TRY(covey_take_fault(context));
  covey_gemm_list list;
  COVEY_TRY(covey_read_gemm_options(context, options, &list));
  if (list.a_quantization || list.b_quantization) {
    return COVEY_FAIL_OPTION(COVEY_UNSUPPORTED, "%s is set, but a table takes none",
                             list.a_quantization ? "a_quantization" : "b_quantization");
  }
  COVEY_TRY(covey_set_problems(&list.call, table, "table", capacity, "capacity"));
  COVEY_TRY(covey_check_resident_count(capacity, "capacity"));
  COVEY_TRY(covey_check_indices(&count_names, count, "count_type", count_type));
  COVEY_TRY(covey_check_aligned(&table_names, table, _Alignof(covey_gemm_problem)));
  return context->backend->gemm->table(context, &list.call, count, count_type, stream);
}
