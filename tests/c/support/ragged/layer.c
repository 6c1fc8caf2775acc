#include "support/ragged/layer.h"

#include <inttypes.h>
#include <stdio.h>

static matrix ones(covey_dtype dtype, int64_t rows, int64_t cols) {
  return (matrix){dtype, rows, cols, cols, 1, .values = VALUES_CONSTANT, .constant = 1};
}

ragged_call layer_of_ones(setting in, covey_cut cut, int64_t m, int64_t n, int64_t k,
                          const int64_t *ends, int64_t groups) {
  ragged_call call = ragged_create(in.memory, in.dtype, cut, groups);
  call.pieces.options.kernel = in.kernel;
  for (int64_t g = 0; ends && g < groups; g++) call.offsets[g] = ends[g];
  call.whole = (product){m, n, k, ones(in.dtype, m, k), ones(in.dtype, k, n), .alpha = 1};
  call.whole.d =
      (matrix){.dtype = in.dtype, .rows = m, .cols = n, .row_stride = n, .col_stride = 1};
  call.whole.exact = true;
  return call;
}

static int64_t place(ragged_call *call, matrix *x, bool is_cut, int64_t skew, const char *role) {
  if (!matrix_exists(x)) return 0;
  int64_t stride = is_cut ? 0 : matrix_span(x);
  matrix_reserve_stack(x, call->pieces.memory, skew, call->groups, stride, role);
  return stride;
}

void layer_place(ragged_call *call, int64_t skew) {
  product *p = &call->whole;
  bool m = call->cut == COVEY_CUT_M, n = call->cut == COVEY_CUT_N, k = call->cut == COVEY_CUT_K;
  if (m || k) p->quantized_a.bytes.stride = p->quantized_a.scales.at.stride = 0;
  call->strides.a =
      p->quantized_a.element ? p->quantized_a.bytes.stride : place(call, &p->a, m || k, skew, "A");
  if (n || k) p->weights.bytes.stride = 0;
  call->strides.b =
      p->weights.element ? p->weights.bytes.stride : place(call, &p->b, n || k, skew, "B");
  call->strides.bias = place(call, &p->bias, false, skew, "bias");
  call->strides.d = place(call, &p->d, m || n, 0, "D");
  if (matrix_exists(&p->c) && p->c.rows == 0) {
    matrix c = p->d;
    c.values = p->c.values;
    c.constant = p->c.constant;
    p->c = c;
    call->strides.c = call->strides.d;
  } else {
    call->strides.c = place(call, &p->c, m || n, skew, "C");
  }
  ragged_commit(call);
}

void layer_number_groups(ragged_call *call) {
  for (int64_t g = 0; g < call->groups; g++) call->pieces.products[g].b.constant = (double)(g + 1);
}

bool layer_holds(const ragged_call *call, const double *values, int64_t count) {
  const arena *memory = call->pieces.memory;
  device_finish(memory->device);
  arena_download(memory, memory->after);
  for (int64_t g = 0; g < count; g++) {
    if (isnan(values[g]) ||
        matrix_is_full_of(&call->pieces.products[g].d, memory, memory->after, values[g]))
      continue;
    printf("  the above is in group %" PRId64 "\n", g);
    return false;
  }
  return true;
}

bool layer_gives(ragged_call *call, const double *values, int64_t count) {
  char description[DESCRIPTION_BYTES], verdict[VERDICT_BYTES] = "";
  ragged_explain(call);
  bool right = ragged_try(call, verdict) && layer_holds(call, values, count);
  ragged_describe(call, description);
  if (!right) printf("  %s => %s\n", description, verdict);
  ragged_free(call);
  return right;
}
