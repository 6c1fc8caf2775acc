/* New keys and values into their pages, and the rotation. */
#include "attention/append_operands.h"
#include "cpu/attention_pages.h"
#include "cpu/calls.h"
#include "cpu/element.h"
#include "cpu/parallel.h"

enum { NANOSECONDS_FOR_AN_ELEMENT = 2 };

static const covey_names *names_of(int operand) {
  return &covey_append_operand_rows[operand].names;
}

static covey_status refuse_slots(const covey_append *a, int64_t s, covey_append_slots slots) {
  const covey_append_problem *p = &a->problem;
  if (slots.end < 0) {
    return COVEY_FAIL_IN(language, COVEY_INVALID_ARGUMENT, "%s[%" PRId64 "] is negative: %" PRId64,
                         covey_name_in(language, names_of(COVEY_APPEND_ENDS)), s, slots.end);
  }
  if (slots.report == covey_fault_report(s, COVEY_FAULT_APPEND_FIRST)) {
    return COVEY_FAIL_IN(
        language, COVEY_INVALID_ARGUMENT,
        "%s[%" PRId64 "] is %" PRId64 "; it must be from 0 to the keys' end, %" PRId64,
        covey_name_in(language, names_of(COVEY_APPEND_FIRST_SLOTS)), s, slots.first, slots.end);
  }
  const bool in_slots = slots.report == covey_fault_report(s, COVEY_FAULT_APPEND_END);
  return COVEY_FAIL_IN(language, COVEY_INVALID_ARGUMENT,
                       "%s[%" PRId64 "] is %" PRId64 ", but there are %" PRId64 " %s, and %" PRId64
                       " are needed from there",
                       covey_name_in(language, names_of(COVEY_APPEND_ENDS)), s, slots.end,
                       in_slots ? a->paging.slots : p->rotary.positions,
                       in_slots ? "slots" : "rotary positions",
                       in_slots ? p->tokens : covey_rotated_positions(p));
}

static covey_status check_sequence(const covey_append *a, int64_t sequence) {
  const covey_append_problem *p = &a->problem;
  const covey_append_slots slots = covey_append_slots_of(a, sequence);
  if (slots.report) return refuse_slots(a, sequence, slots);
  if (p->own_pages || p->tokens * p->kv_heads * (p->dim + p->v_dim) == 0) return COVEY_OK;
  return covey_cpu_check_entries(
      names_of(COVEY_APPEND_TABLE), &a->paging, sequence,
      (covey_cpu_span){(int32_t)slots.end, (int32_t)(slots.end + p->tokens)});
}

static double angle_at(const covey_rotary *rotary, covey_input table, int64_t position, int angle) {
  return covey_load_element(table.data, position * table.row_stride + angle * table.col_stride,
                            rotary->dtype);
}

static void write_row(const covey_append *a, const covey_append_row *row) {
  const covey_rotary *rotary = &a->problem.rotary;
  for (int32_t d = 0; d < row->dim; ++d) {
    double x = covey_load_element(row->from, row->from_at + d * row->from_stride, a->dtype);
    if (d < row->rotary_dim) {
      const covey_rotation turn = covey_rotation_of(rotary, d);
      const double partner =
          covey_load_element(row->from, row->from_at + turn.partner * row->from_stride, a->dtype);
      x = x * angle_at(rotary, rotary->cos, row->position, turn.angle) +
          turn.sign * partner * angle_at(rotary, rotary->sin, row->position, turn.angle);
    }
    covey_store_element(row->to, row->to_at + d * row->to_stride, a->dtype, x);
  }
}

static void write_rows(void *job, int64_t first, int64_t end) {
  const covey_append *a = job;
  const int64_t rows = covey_append_rows(&a->problem);
  for (int64_t at = first; at < end; ++at) {
    const int64_t sequence = at / rows, index = at % rows;
    const covey_append_slots slots = covey_append_slots_of(a, sequence);
    if (index == 0) covey_write_append_numbers(&a->problem, sequence, slots);
    const covey_append_row row = covey_append_row_at(a, sequence, slots, index);
    write_row(a, &row);
  }
}

covey_status covey_cpu_append(covey_context *context, covey_append *a, covey_stream stream) {
  (void)stream;
  const covey_append_problem *p = &a->problem;
  for (int64_t sequence = 0; sequence < p->sequences; ++sequence)
    COVEY_TRY(check_sequence(a, sequence));
  if (p->q_offsets) p->q_offsets[0] = 0;
  covey_cpu_for_ranges(context, p->sequences * covey_append_rows(p),
                       NANOSECONDS_FOR_AN_ELEMENT * (p->dim + 1), write_rows, a);
  return COVEY_OK;
}
