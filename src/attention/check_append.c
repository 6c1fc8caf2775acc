/* Checks an append's sizes and arrays, and words what only the device could see of it. */
#include "attention/append_operands.h"
#include "attention/check.h"
#include "core/options.h"
#include "core/overlap/overlap.h"

enum { FIRST_APPEND_PROBLEM_SIZE = 464 };

static covey_status check_rotary(covey_append *a) {
  covey_rotary *rotary = &a->problem.rotary;
  if (rotary->dim < 0 || rotary->dim % 2 || rotary->dim > a->problem.dim) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "rotary.dim is %" PRId64 "; it must be an even number from 0 to %" PRId64,
                      rotary->dim, a->problem.dim);
  }
  if ((rotary->interleaved | rotary->queries_advance) & ~1) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "rotary.%s must be 0 or 1",
                      rotary->interleaved & ~1 ? "interleaved" : "queries_advance");
  }
  if (rotary->reserved) return COVEY_FAIL(COVEY_UNSUPPORTED, "rotary.reserved must be zero");
  if (rotary->dtype == COVEY_DTYPE_DEFAULT) rotary->dtype = a->dtype;
  if (rotary->dtype == a->dtype || rotary->dtype == covey_accumulator_dtype(a->dtype))
    return COVEY_OK;
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "rotary.dtype is %d; it must be that of k%s",
                    (int)rotary->dtype, covey_dtype_is_half(a->dtype) ? ", or COVEY_F32" : "");
}

static covey_status check_own_pages(const covey_append_problem *p) {
  if (!p->own_pages) return COVEY_OK;
  if (p->pages.table.data || p->pages.width != 1) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "own_pages is given, so pages.table must be null and pages.width 1");
  }
  if (p->pages.count >= p->sequences) return COVEY_OK;
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    "own_pages is given, but there are %" PRId64 " pages for %" PRId64 " sequences",
                    p->pages.count, p->sequences);
}

static covey_status check_numbers(covey_append *a, const covey_problem_view *view) {
  const covey_append_problem *p = &a->problem;
  const int64_t index = COVEY_NOT_IN_A_LIST;
  COVEY_TRY(covey_check_sides(index, &covey_append_operands, view));
  COVEY_TRY(
      covey_check_size(index, "sequences * tokens", p->sequences * p->tokens, COVEY_MAX_TOKENS));
  COVEY_TRY(
      covey_check_size(index, "sequences * queries", p->sequences * p->queries, COVEY_MAX_TOKENS));
  COVEY_TRY(covey_read_pages(&p->pages, &a->paging));
  COVEY_TRY(check_own_pages(p));
  COVEY_TRY(check_rotary(a));
  for (int at = COVEY_APPEND_ENDS; at <= COVEY_APPEND_FIRST_SLOTS; ++at) {
    const covey_operand_row *row = &covey_append_operand_rows[at];
    COVEY_TRY(covey_check_indices(&row->names, covey_address_of(row, view), row->type_name,
                                  covey_index_type_of(row, view)));
  }
  if (p->ends.data && p->end)
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "both ends and end are set");
  if (p->ends.data || (p->end >= 0 && p->end <= a->paging.slots - p->tokens)) return COVEY_OK;
  return COVEY_FAIL_IN(
      language, COVEY_INVALID_ARGUMENT,
      "%s is %" PRId64 ", but a sequence has %d slots and gets %" PRId64 " new keys",
      language == COVEY_LANGUAGE_C ? "end" : "cache_seqlens", p->end, a->paging.slots, p->tokens);
}

static covey_sequences_input all_pages(covey_heads_output first, int64_t stride) {
  return (covey_sequences_input){first.data, stride, first.token_stride, first.head_stride,
                                 first.dim_stride};
}

covey_status covey_read_append(covey_dtype dtype, const covey_append_problem *given,
                               covey_append *a) {
  covey_append_problem *p = &a->problem;
  COVEY_TRY(covey_read_sized(given, p, sizeof *p, FIRST_APPEND_PROBLEM_SIZE, "problem",
                             "covey_append_problem"));
  a->dtype = dtype;
  a->error_flag = NULL;
  const covey_append_pages pages = {all_pages(p->k_pages, p->pages.k_stride),
                                    all_pages(p->v_pages, p->pages.v_stride)};
  covey_problem_view view = {
      .records = {[COVEY_APPEND_RECORD] = p, [COVEY_APPEND_PAGES_RECORD] = &pages},
      .sides = {[COVEY_APPEND_SEQUENCES] = p->sequences,
                [COVEY_APPEND_TOKENS] = p->tokens,
                [COVEY_APPEND_QUERIES] = p->queries,
                [COVEY_APPEND_HEADS] = p->heads,
                [COVEY_APPEND_KV_HEADS] = p->kv_heads,
                [COVEY_APPEND_DIM] = p->dim,
                [COVEY_APPEND_V_DIM] = p->v_dim,
                [COVEY_APPEND_PAGES] = p->pages.count,
                [COVEY_APPEND_PAGE_SIZE] = p->pages.size,
                [COVEY_APPEND_ENTRIES] = p->pages.width,
                [COVEY_APPEND_POSITIONS] = p->rotary.positions,
                [COVEY_APPEND_ANGLES] = p->rotary.dim / 2},
      .uses = COVEY_IS_APPEND | (p->tokens ? COVEY_HAS_TOKENS : 0) |
              (p->own_pages ? 0 : COVEY_HAS_TABLE) | (p->q_out ? COVEY_HAS_Q_OUT : 0)};
  COVEY_TRY(check_numbers(a, &view));
  if (!p->q_out) p->heads = 0;
  view.sides[COVEY_APPEND_OFFSETS] = p->sequences + 1;
  view.sides[COVEY_APPEND_Q_ELEMENTS] = p->sequences * p->queries * p->heads * p->dim;
  view.dtypes[COVEY_INPUT_DTYPE] = dtype;
  view.dtypes[COVEY_WEIGHTS_DTYPE] = p->rotary.dtype;
  return covey_check_operands(&covey_append_operands, &view, false);
}

covey_status covey_word_append_fault(int fault, int64_t sequence, const char *ending) {
  static const struct {
    int fault, operand;
    const char *words;
  } faults[] = {
      {COVEY_FAULT_APPEND_END, COVEY_APPEND_ENDS, "was negative or left no room for the new keys"},
      {COVEY_FAULT_APPEND_FIRST, COVEY_APPEND_FIRST_SLOTS, "was negative or passed the keys' end"},
      {COVEY_FAULT_APPEND_POSITION, COVEY_APPEND_ENDS, "led past the last rotary position"},
      {COVEY_FAULT_APPEND_PAGE, COVEY_APPEND_TABLE, "used a page outside the cache"}};
  for (size_t at = 0; at < sizeof faults / sizeof *faults; ++at) {
    if (faults[at].fault != fault) continue;
    return COVEY_FAIL_IN(
        language, COVEY_INVALID_ARGUMENT,
        "%s[%" PRId64 "] of an earlier append %s, so keys were left out%s",
        covey_name_in(language, &covey_append_operand_rows[faults[at].operand].names), sequence,
        faults[at].words, ending);
  }
  return COVEY_OK;
}
