#include "lora/call.h"

#include "core/error_flag.h"
#include "core/options.h"
#include "core/overlap/overlap.h"

enum { FIRST_OPTIONS_SIZE = 24, FIRST_PROBLEM_SIZE = 216, FIRST_GRADIENTS_SIZE = 120 };

static covey_status read_options(const covey_lora_options *given, covey_lora_options *o) {
  COVEY_TRY(
      covey_read_sized(given, o, sizeof *o, FIRST_OPTIONS_SIZE, "options", "covey_lora_options"));
  COVEY_TRY(covey_check_dtype("dtype", o->dtype));
  COVEY_TRY(covey_check_flag("allow_tf32", o->allow_tf32));
  return covey_check_flag("fresh_outputs", o->fresh_outputs);
}

static covey_status check_elements(const char *name, int64_t elements) {
  return covey_check_size(COVEY_NOT_IN_A_LIST, name, elements, COVEY_MAX_OUTPUT_ELEMENTS);
}

/* Each product then keeps within its own limits, so none fails after another has written. */
static covey_status check_products(const covey_lora_problem *p) {
  const int64_t matrix_size = p->lora.rank * (p->n > p->k ? p->n : p->k);
  COVEY_TRY(check_elements("tokens * k", p->tokens * p->k));
  COVEY_TRY(check_elements("tokens * n", p->tokens * p->n));
  COVEY_TRY(check_elements("tokens * rank", p->tokens * p->lora.rank));
  COVEY_TRY(check_elements("the size of an adapter's matrix", matrix_size));
  return check_elements("the size of the adapters' stack", p->adapters * matrix_size);
}

/* A stride counts only along a side that has a second element. */
static bool base_is_out(const covey_lora_problem *p) {
  return covey_adds_in_place(p) && (p->tokens <= 1 || p->base.row_stride == p->out.row_stride) &&
         (p->n <= 1 || p->base.col_stride == p->out.col_stride);
}

/* Flattened, so that the table's rows become constants. */
__attribute__((flatten)) covey_status covey_read_lora(const covey_context *context, int function,
                                                      const covey_lora_options *options,
                                                      const covey_lora_problem *problem,
                                                      const covey_apply_lora_gradients *gradients,
                                                      covey_lora_call *call) {
  if (!context) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "context is null");
  covey_lora_problem *p = &call->problem;
  COVEY_TRY(read_options(options, &call->options));
  COVEY_TRY(
      covey_read_sized(problem, p, sizeof *p, FIRST_PROBLEM_SIZE, "problem", "covey_lora_problem"));
  if (function == COVEY_LORA_BACKWARD) {
    COVEY_TRY(covey_read_sized(gradients, &call->gradients, sizeof call->gradients,
                               FIRST_GRADIENTS_SIZE, "gradients", "covey_apply_lora_gradients"));
  }
  const bool reads_base = function == COVEY_LORA_FORWARD && p->base.data && !base_is_out(p);
  const covey_problem_view view = {
      .records = {[COVEY_LORA_RECORD] = p, [COVEY_LORA_GRADIENTS_RECORD] = &call->gradients},
      .sides = {[COVEY_LORA_TOKENS] = p->tokens,
                [COVEY_LORA_ADAPTERS] = p->adapters,
                [COVEY_LORA_K] = p->k,
                [COVEY_LORA_N] = p->n,
                [COVEY_LORA_RANK] = p->lora.rank},
      .dtypes = {[COVEY_INPUT_DTYPE] = call->options.dtype},
      .uses = function | (reads_base ? COVEY_LORA_READS_BASE : 0)};
  COVEY_TRY(covey_check_sides(COVEY_NOT_IN_A_LIST, &covey_lora_operands, &view));
  if (p->reserved) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "reserved is not zero");
  const covey_operand_row *index = &covey_lora_rows[COVEY_LORA_INDEX];
  COVEY_TRY(covey_check_indices(&index->names, NULL, index->type_name, p->index_type));
  COVEY_TRY(check_products(p));
  if (call->options.dtype != COVEY_F64) p->scale = (float)p->scale;
  return covey_check_operands(&covey_lora_operands, &view, call->options.fresh_outputs);
}

covey_status covey_word_lora_fault(int fault, int64_t index, const char *ending) {
  if (fault != COVEY_FAULT_ADAPTER) return COVEY_OK;
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    "index[%" PRId64 "] of an earlier LoRA call was below -1 or past the last "
                    "adapter, so that token's result is NaN or was not added to, and the call's "
                    "gradients are NaN%s",
                    index, ending);
}
