#include "cpu/ragged.h"

#include "cpu/offsets.h"
#include "cpu/products.h"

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
    p->a.data = covey_element_of(p->a, dtypes.in, g * strides.a, row, k);
    p->b.data = covey_element_of(p->b, dtypes.in, g * strides.b, k, col);
  }
  if (p->beta != 0) p->c.data = covey_element_of(p->c, dtypes.out, g * strides.c, row, col);
  if (p->bias.data)
    p->bias.data = covey_element_of(p->bias, dtypes.bias, g * strides.bias, row, col);
  const covey_input d = {p->d.data, p->d.row_stride, p->d.col_stride};
  p->d.data = (void *)covey_element_of(d, dtypes.out, g * strides.d, row, col);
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

covey_status covey_cpu_gemm_ragged(covey_context *context, const covey_ragged_call *call,
                                   covey_stream stream) {
  (void)stream;
  if (call->offsets.ends) COVEY_TRY(covey_cpu_check_offsets("offsets", &call->offsets));
  return covey_cpu_products(context, &call->options, group_at, call,
                            call->offsets.count + covey_cuts_output(call->cut));
}
