/* Checks attentions' sizes and arrays. */
#include "attention/check.h"

#include "attention/operands.h"
#include "core/error_flag.h"
#include "core/options.h"
#include "core/overlap/overlap.h"

static inline covey_problem_view view_of(const covey_attention_call *call, int64_t index,
                                         int pass) {
  const covey_attention_problem *p = &call->problems[index];
  return (covey_problem_view){
      .records = {[COVEY_ATTENTION_RECORD] = p,
                  [COVEY_GRADIENTS_RECORD] =
                      pass == COVEY_IS_BACKWARD ? &call->gradients[index] : NULL},
      .sides = {[COVEY_SIDE_QUERIES] = p->queries,
                [COVEY_SIDE_KEYS] = p->keys,
                [COVEY_SIDE_HEADS] = p->heads,
                [COVEY_SIDE_KV_HEADS] = p->kv_heads,
                [COVEY_SIDE_DIM] = p->dim,
                [COVEY_SIDE_V_DIM] = p->v_dim},
      .dtypes = {[COVEY_INPUT_DTYPE] = call->dtype,
                 [COVEY_ACCUMULATOR_DTYPE] = covey_accumulator_dtype(call->dtype),
                 [COVEY_BIAS_DTYPE] = call->scores.bias_dtype,
                 [COVEY_SINKS_DTYPE] = call->scores.sinks_dtype,
                 [COVEY_SLOPES_DTYPE] = call->scores.slopes_dtype},
      .uses = pass};
}

/* All but the arrays. */
static inline covey_status check_numbers(int64_t index, const covey_problem_view *view) {
  const covey_attention_problem *p = view->records[COVEY_ATTENTION_RECORD];
  const covey_attention_gradients *g = view->records[COVEY_GRADIENTS_RECORD];
  COVEY_TRY(covey_check_sides(index, &covey_attention_operands, view));
  COVEY_TRY(covey_check_size(index, "queries * heads", p->queries * p->heads, COVEY_MAX_ROWS));
  if (p->heads != 0 && (p->kv_heads == 0 || p->heads % p->kv_heads != 0)) {
    return COVEY_FAIL_PROBLEM(index, COVEY_INVALID_ARGUMENT,
                              "kv_heads is %" PRId64 ", which does not divide heads, %" PRId64,
                              p->kv_heads, p->heads);
  }
  if (!(view->uses & COVEY_IS_BACKWARD)) return COVEY_OK;
  if (g->d_bias.data && (!p->bias.data || view->dtypes[COVEY_BIAS_DTYPE] == COVEY_DTYPE_DEFAULT)) {
    return COVEY_FAIL_PROBLEM(index, COVEY_INVALID_ARGUMENT, "d_bias is given but bias is %s",
                              p->bias.data ? "a mask" : "null");
  }
  if (g->d_sinks && !p->sinks)
    return COVEY_FAIL_PROBLEM(index, COVEY_INVALID_ARGUMENT, "d_sinks is given but sinks is null");
  return COVEY_OK;
}

/* ---- Lists ----------------------------------------------------------------------------------- */

static inline int operands_of(int pass) {
  return pass == COVEY_IS_BACKWARD ? COVEY_BACKWARD_OPERANDS : COVEY_FORWARD_OPERANDS;
}

/* A problem with nothing to write reads nothing. */
static inline void describe(const covey_attention_call *call, int64_t index, int pass,
                            covey_array *arrays) {
  covey_problem_view view = view_of(call, index, pass);
  if (!covey_pass_writes(call, &call->problems[index])) view.uses = 0;
  covey_arrays_of(&covey_attention_operands, operands_of(pass), &view, arrays);
}

__attribute__((flatten)) static void describe_forward(const void *call, int64_t index,
                                                      covey_array *arrays) {
  describe(call, index, COVEY_IS_FORWARD, arrays);
}

__attribute__((flatten)) static void describe_backward(const void *call, int64_t index,
                                                       covey_array *arrays) {
  describe(call, index, COVEY_IS_BACKWARD, arrays);
}

static inline covey_status check_list(const covey_attention_call *call, int pass) {
  const int count = operands_of(pass);
  covey_survey survey;
  covey_survey_start(&survey, count);
  for (int64_t index = 0; index < call->count; ++index) {
    const covey_problem_view view = view_of(call, index, pass);
    COVEY_TRY(check_numbers(index, &view));
    if (!covey_pass_writes(call, &call->problems[index])) continue;
    covey_array arrays[COVEY_BACKWARD_OPERANDS];
    covey_arrays_of(&covey_attention_operands, count, &view, arrays);
    COVEY_UNROLLED for (int at = 0; at < count; ++at) {
      COVEY_TRY(covey_check_array(index, arrays[at]));
    }
    if (!call->fresh_outputs && !survey.in_doubt) covey_survey_add(&survey, arrays, count);
  }
  if (call->fresh_outputs || covey_survey_is_clear(&survey, count)) return COVEY_OK;
  return covey_check_overlaps(&(covey_call_arrays){
      .call = call,
      .problems = call->count,
      .per_problem = count,
      .most_outputs = covey_count_outputs(&covey_attention_operands, pass),
      .describe = pass == COVEY_IS_BACKWARD ? describe_backward : describe_forward,
      .is_list = true});
}

/* Flattened, so that each pass gets loops of its own length. */
__attribute__((flatten)) covey_status covey_check_attentions(const covey_attention_call *call) {
  return call->gradients ? check_list(call, COVEY_IS_BACKWARD) : check_list(call, COVEY_IS_FORWARD);
}

/* ---- Packed batches, and batches ------------------------------------------------------------- */

/* `stack` gives an operand the side in front that its row does not name, if it has one. */
static inline covey_status
check_arrays(const covey_attention_call *call, const covey_problem_view *view,
             covey_array stack(const covey_attention_call *call, int operand, covey_array array)) {
  covey_array used[COVEY_ATTENTION_OPERANDS];
  int count = 0;
  COVEY_UNROLLED for (int at = 0; at < COVEY_ATTENTION_OPERANDS; ++at) {
    if (covey_role_of(&covey_attention_rows[at], view) == COVEY_UNUSED) continue;
    const covey_array array = stack(call, at, covey_array_of(&covey_attention_rows[at], view));
    COVEY_TRY(covey_check_array(COVEY_NOT_IN_A_LIST, array));
    if (!call->fresh_outputs) used[count++] = array;
  }
  return count ? covey_check_overlaps_among(used, count) : COVEY_OK;
}

static covey_array stack_sequences(const covey_attention_call *call, int operand,
                                   covey_array array) {
  const covey_paging *paging = call->paging;
  if (paging && (operand == COVEY_ATTENTION_K || operand == COVEY_ATTENTION_V)) {
    array.lengths[0] = paging->page_size;
    return covey_stack_of(array, paging->pages,
                          operand == COVEY_ATTENTION_K ? paging->k_stride : paging->v_stride);
  }
  if (operand != COVEY_ATTENTION_SLOPES) return array;
  return covey_stack_of(array, call->packing->queries.count - 1, call->slopes_stride);
}

static covey_array stack_members(const covey_attention_call *call, int operand, covey_array array) {
  if (operand >= COVEY_BACKWARD_OPERANDS) return array;
  const int64_t stride = covey_member_stride(&call->batch->strides, operand);
  const bool is_sum = covey_attention_rows[operand].sums_first_side && stride == 0;
  return covey_stack_of(array, is_sum ? 1 : call->batch->members, stride);
}

static inline covey_status check_packed(const covey_attention_call *call,
                                        const covey_varlen_problem *packed, int pass, int paged) {
  covey_problem_view view = view_of(call, 0, pass);
  view.records[COVEY_VARLEN_RECORD] = packed;
  view.sides[COVEY_SIDE_SEQUENCES] = packed->sequences;
  view.sides[COVEY_SIDE_OFFSETS] = packed->sequences + 1;
  view.sides[COVEY_SIDE_ENTRIES] = packed->pages.width;
  view.uses |= COVEY_IS_PACKED | paged;
  COVEY_UNROLLED for (int at = COVEY_BACKWARD_OPERANDS; at < COVEY_PACKED_OPERANDS; ++at) {
    const covey_operand_row *row = &covey_attention_rows[at];
    COVEY_TRY(covey_check_indices(&row->names, covey_address_of(row, &view), row->type_name,
                                  covey_index_type_of(row, &view)));
  }
  COVEY_TRY(check_numbers(COVEY_NOT_IN_A_LIST, &view));
  if (call->problems->bias.data) {
    return COVEY_FAIL(COVEY_UNSUPPORTED,
                      "whole.bias is given, but only a list or a batch can have a bias");
  }
  if (!covey_pass_writes(call, call->problems)) return COVEY_OK;
  return check_arrays(call, &view, stack_sequences);
}

__attribute__((flatten)) covey_status covey_check_packed(const covey_attention_call *call,
                                                         const covey_varlen_problem *packed) {
  if (call->paging) return check_packed(call, packed, COVEY_IS_FORWARD, COVEY_IS_PAGED);
  return call->gradients ? check_packed(call, packed, COVEY_IS_BACKWARD, 0)
                         : check_packed(call, packed, COVEY_IS_FORWARD, 0);
}

__attribute__((flatten)) covey_status covey_check_batched(const covey_attention_call *call) {
  const covey_attention_problem *p = call->problems;
  const int64_t members = call->batch->members;
  covey_problem_view view =
      view_of(call, 0, call->gradients ? COVEY_IS_BACKWARD : COVEY_IS_FORWARD);
  view.records[COVEY_BATCHED_RECORD] = call->batch;
  view.sides[COVEY_SIDE_MEMBERS] = members;
  view.uses |= COVEY_IS_BATCHED;
  COVEY_TRY(check_numbers(COVEY_NOT_IN_A_LIST, &view));
  if (members == 0 || !covey_pass_writes(call, p)) return COVEY_OK;
  if (p->queries * p->heads > COVEY_MAX_ROWS / members) {
    return COVEY_FAIL(COVEY_UNSUPPORTED,
                      "members * queries * heads is %" PRId64 " * %" PRId64 " * %" PRId64
                      "; the limit is %" PRId64,
                      members, p->queries, p->heads, COVEY_MAX_ROWS);
  }
  return check_arrays(call, &view, stack_members);
}

/* ---- Pages ----------------------------------------------------------------------------------- */

covey_status covey_read_pages(const covey_pages *pages, covey_paging *paging) {
  const int64_t index = COVEY_NOT_IN_A_LIST;
  COVEY_TRY(covey_check_size(index, "pages.size", pages->size, COVEY_MAX_TOKENS));
  COVEY_TRY(covey_check_size(index, "pages.count", pages->count,
                             covey_attention_sides[COVEY_SIDE_PAGES].limit));
  COVEY_TRY(covey_check_size(index, "pages.width", pages->width,
                             covey_attention_sides[COVEY_SIDE_ENTRIES].limit));
  if (pages->size == 0)
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "pages.size is 0; a page holds a token at least");
  *paging =
      (covey_paging){.table = pages->table.data,
                     .sequence_stride = pages->table.row_stride,
                     .entry_stride = pages->table.col_stride,
                     .k_stride = pages->k_stride,
                     .v_stride = pages->v_stride,
                     .first_slots = pages->first_slots,
                     .page_size = (int32_t)pages->size,
                     .pages = (int32_t)pages->count,
                     .slots = (int32_t)covey_min(pages->width * pages->size, COVEY_MAX_TOKENS)};
  return COVEY_OK;
}

/* ---- Faults that only the device could see --------------------------------------------------- */

static const struct {
  int fault, operand;
  const char *words;
} late_faults[] = {{COVEY_FAULT_Q_OFFSET, COVEY_ATTENTION_Q_OFFSETS, COVEY_OUT_OF_ORDER},
                   {COVEY_FAULT_K_OFFSET, COVEY_ATTENTION_K_OFFSETS, COVEY_OUT_OF_ORDER},
                   {COVEY_FAULT_USED_KEYS, COVEY_ATTENTION_USED_KEYS,
                    "was negative or passed its sequence's keys"},
                   {COVEY_FAULT_FIRST_SLOT, COVEY_ATTENTION_FIRST_SLOTS,
                    "was negative or passed its row of the page table"},
                   {COVEY_FAULT_PAGED_KEYS, COVEY_ATTENTION_USED_KEYS,
                    "was negative or passed its row of the page table"},
                   {COVEY_FAULT_PAGE, COVEY_ATTENTION_PAGE_TABLE, "used a page outside the cache"}};

covey_status covey_word_attention_fault(int fault, int64_t index, const char *ending) {
  for (size_t at = 0; at < sizeof late_faults / sizeof *late_faults; ++at) {
    if (late_faults[at].fault != fault) continue;
    const covey_names *names = &covey_attention_rows[late_faults[at].operand].names;
    return COVEY_FAIL_IN(language, COVEY_INVALID_ARGUMENT,
                         "%s[%" PRId64
                         "] of an earlier packed attention %s, so its outputs are NaN%s",
                         covey_name_in(language, names), index, late_faults[at].words, ending);
  }
  return covey_word_append_fault(fault, index, ending);
}
