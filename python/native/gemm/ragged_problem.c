#include "native/gemm/ragged_problem.h"

#include "native/gemm/problems.h"

/* `format` has a %s for each shape. */
static bool refuse_shapes(const char *format, const matrix *one, const matrix *other) {
  PyErr_Format(PyExc_ValueError, format, shape_of(one).text, shape_of(other).text);
  return false;
}

static bool read_tensor(ragged_call *call, PyObject *tensor, const char *name, int least_ndim,
                        matrix *result) {
  if (!tensor_read(&call->reader, tensor, name, NOT_IN_A_LIST, result)) return false;
  if (least_ndim <= result->ndim && result->ndim <= 3) return true;
  PyErr_Format(PyExc_ValueError, "%s must be %s2-D or 3-D, not %d-D", name,
               least_ndim == 1 ? "1-D, " : "", result->ndim);
  return false;
}

/* A 2-D operand has the side that is cut. */
static covey_cut cut_of(const matrix *a, const matrix *b) {
  if (a->ndim == 2) return b->ndim == 2 ? COVEY_CUT_K : COVEY_CUT_M;
  return b->ndim == 2 ? COVEY_CUT_N : COVEY_CUT_NONE;
}

static bool fill_equal_groups(ragged_call *call, const matrix *a, const matrix *b) {
  if (call->given.offs)
    return refuse_shapes("offs must be None if a and b are both 3-D, as %s and %s are", a, b);
  call->problem.groups = a->groups;
  return !sides_differ(a->groups, b->groups) ||
         refuse_shapes("numbers of groups differ: a has shape %s and b has %s", a, b);
}

static bool fill_offsets(ragged_call *call, const matrix *a, const matrix *b) {
  if (!call->given.offs)
    return refuse_shapes("offs is needed if a or b is 2-D: a has shape %s and b has %s", a, b);
  offset_list offs;
  if (!tensor_read_offsets(&call->reader, call->given.offs, "offs", &offs)) return false;
  call->problem.groups = offs.length;
  call->problem.offsets = offs.data;
  call->problem.offset_type = offs.type;

  const matrix *stack = a->ndim == 3 ? a : b;
  if (stack->ndim == 2 || !sides_differ(stack->groups, offs.length)) return true;
  PyErr_Format(PyExc_ValueError,
               "numbers of groups differ: offs has length %lld and %s has shape %s",
               (long long)offs.length, stack == a ? "a" : "b", shape_of(stack).text);
  return false;
}

static bool fill_product(ragged_call *call) {
  matrix a, b;
  if (!read_tensor(call, call->given.a, "a", 2, &a) ||
      !read_tensor(call, call->given.b, "b", 2, &b) ||
      !tensor_check_dtype(&call->reader, "b", b.dtype, "a", a.dtype))
    return false;
  if (sides_differ(a.columns, b.rows))
    return refuse_shapes("inner sizes differ: a has shape %s and b has %s", &a, &b);
  call->options = (covey_gemm_options){.size = sizeof call->options, .dtype = a.dtype};
  call->problem =
      (covey_ragged_problem){.size = sizeof call->problem,
                             .whole = {.m = a.rows,
                                       .n = b.columns,
                                       .k = a.columns,
                                       .a = input_of(&a),
                                       .b = input_of(&b),
                                       .alpha = 1},
                             .group_strides = {.a = a.group_stride, .b = b.group_stride},
                             .cut = cut_of(&a, &b)};
  return call->problem.cut == COVEY_CUT_NONE ? fill_equal_groups(call, &a, &b)
                                             : fill_offsets(call, &a, &b);
}

/* The library checks the limit too, but only after the output would have been allocated. */
static bool lay_out_result(const covey_ragged_problem *problem, matrix *d) {
  const bool is_stack = problem->cut == COVEY_CUT_K || problem->cut == COVEY_CUT_NONE;
  *d = (matrix){.groups = is_stack ? problem->groups : 1,
                .rows = problem->whole.m,
                .columns = problem->whole.n,
                .row_stride = problem->whole.n ? problem->whole.n : 1,
                .col_stride = 1,
                .ndim = is_stack ? 3 : 2};
  int64_t each = 0, all = 0;
  if (__builtin_mul_overflow(d->rows, d->columns, &each) ||
      __builtin_mul_overflow(each, d->groups, &all) || all > COVEY_MAX_OUTPUT_ELEMENTS) {
    PyErr_Format(PyExc_ValueError, "the product has shape %s, over the limit of %lld elements",
                 shape_of(d).text, (long long)COVEY_MAX_OUTPUT_ELEMENTS);
    return false;
  }
  if (is_stack) d->group_stride = d->rows ? d->rows * d->row_stride : d->row_stride;
  return true;
}

/* Reads a tensor that must have the shape of call->d. */
static bool read_out(ragged_call *call, PyObject *tensor, matrix *out) {
  const matrix *d = &call->d;
  if (!read_tensor(call, tensor, "out", 2, out)) return false;
  if (out->ndim == d->ndim && !sides_differ(out->groups, d->groups) &&
      !sides_differ(out->rows, d->rows) && !sides_differ(out->columns, d->columns))
    return true;
  return refuse_shapes("out has shape %s, but the product has %s", out, d);
}

static bool fill_output(ragged_call *call) {
  const ragged_arguments *given = &call->given;
  covey_gemm_options *options = &call->options;
  if (!lay_out_result(&call->problem, &call->d)) return false;
  options->out_dtype = options->dtype;
  if (given->out_dtype &&
      !tensor_parse_out_dtype(&call->reader, given->out_dtype, &options->out_dtype))
    return false;
  call->d.dtype = options->out_dtype;
  if (given->out) {
    matrix out;
    if (!read_out(call, given->out, &out)) return false;
    call->d = out;
    if (!given->out_dtype) options->out_dtype = out.dtype;
  }
  return check_out_dtype(call->reader.dtypes, given->out_dtype ? "out_dtype" : "out's dtype",
                         options->out_dtype, options->dtype) &&
         tensor_check_dtype(&call->reader, "out", call->d.dtype, "out_dtype", options->out_dtype);
}

static bool fill_c(ragged_call *call) {
  if (!call->given.c) return true;
  matrix c = call->d;
  if (call->given.c != call->given.out && !read_out(call, call->given.c, &c)) return false;
  call->problem.whole.c = input_of(&c);
  call->problem.whole.beta = 1;
  call->problem.group_strides.c = c.group_stride;
  return tensor_check_dtype(&call->reader, "out", c.dtype, "out_dtype", call->options.out_dtype);
}

/* Whether `side` broadcasts to `wanted`. A side of 1 loses its stride. */
static bool broadcasts(int64_t side, int64_t wanted, int64_t *stride) {
  if (side == 1) *stride = 0;
  return side == 1 || !sides_differ(side, wanted);
}

static bool fill_bias(ragged_call *call) {
  if (!call->given.bias) return true;
  covey_ragged_problem *problem = &call->problem;
  matrix given;
  if (!read_tensor(call, call->given.bias, "bias", 1, &given)) return false;
  matrix bias = given;
  if (given.ndim == 2) { /* A row for each group. */
    bias.groups = given.rows;
    bias.group_stride = given.row_stride;
    bias.rows = 1;
  }
  const matrix all = {
      .groups = problem->groups, .rows = problem->whole.m, .columns = problem->whole.n, .ndim = 3};
  if (!broadcasts(bias.groups, all.groups, &bias.group_stride) ||
      !broadcasts(bias.rows, all.rows, &bias.row_stride) ||
      !broadcasts(bias.columns, all.columns, &bias.col_stride))
    return refuse_shapes("bias has shape %s, but must broadcast to [n], [groups, n] or "
                         "[groups, m, n], which is %s",
                         &given, &all);
  problem->whole.bias = input_of(&bias);
  problem->group_strides.bias = bias.group_stride;
  call->options.bias_dtype = bias.dtype;
  return bias.dtype == call->options.dtype ||
         tensor_check_dtype(&call->reader, "bias", bias.dtype, "the output",
                            call->options.out_dtype);
}

bool ragged_problem_fill(ragged_call *call) {
  return fill_product(call) && fill_output(call) && fill_c(call) && fill_bias(call);
}
