/* covey.grouped_mm. */
#include "native/core/arguments.h"
#include "native/core/contexts.h"
#include "native/gemm/gemm.h"
#include "native/operations.h"

static const covey_operand_table *const table = &covey_gemm_operands;

/* The order in which Python passes them. */
enum {
  RAGGED_OPTIONS,
  RAGGED_OUT,
  RAGGED_A,
  RAGGED_B,
  RAGGED_OFFS,
  RAGGED_BIAS,
  RAGGED_C,
  RAGGED_COUNT
};
enum { OPTION_OUT_DTYPE, OPTION_TRUE_F32, OPTION_ACCUMULATE, OPTION_COUNT };

typedef struct ragged_call {
  /* Borrowed. All but a and b are null if not given. C is what is added to: out itself, or in a
   * traced call out's earlier value. */
  PyObject *given[COVEY_GEMM_OPERANDS];
  PyObject *out_dtype;
  bool accumulates;
  bool true_f32; /* Whatever torch's setting. */
  tensor_reader tensors;
  covey_gemm_options options;
  covey_quantization a_quantization, b_quantization;
  covey_ragged_problem problem;
  matrix d; /* out; or else the layout of a new output, with no memory yet. */
} ragged_call;

/* ---- Arguments ------------------------------------------------------------------------------- */

static PyObject *if_given(PyObject *value) { return value == Py_None ? NULL : value; }

static bool parse_options(PyObject *tuple, ragged_call *call) {
  PyObject *values[OPTION_COUNT];
  if (!arguments_read_options(tuple, OPTION_COUNT, values)) return false;
  call->options.size = sizeof call->options;
  call->out_dtype = if_given(values[OPTION_OUT_DTYPE]);
  call->true_f32 = values[OPTION_TRUE_F32] == Py_True;
  return arguments_parse_switch(values[OPTION_ACCUMULATE], "accumulate", &call->accumulates);
}

static bool parse(PyObject *const *values, Py_ssize_t value_count, ragged_call *call) {
  if (!arguments_check_count(value_count, RAGGED_COUNT) ||
      !parse_options(values[RAGGED_OPTIONS], call))
    return false;
  PyObject **given = call->given;
  given[COVEY_GEMM_A] = values[RAGGED_A];
  given[COVEY_GEMM_B] = values[RAGGED_B];
  given[COVEY_GEMM_C] = if_given(values[RAGGED_C]);
  given[COVEY_GEMM_BIAS] = if_given(values[RAGGED_BIAS]);
  given[COVEY_GEMM_D] = if_given(values[RAGGED_OUT]);
  given[COVEY_GEMM_OFFSETS] = if_given(values[RAGGED_OFFS]);
  if (!call->accumulates) return true;
  given[COVEY_GEMM_C] = given[COVEY_GEMM_D];
  if (!given[COVEY_GEMM_D])
    PyErr_SetString(PyExc_ValueError, "accumulate is True, but there is no out");
  return given[COVEY_GEMM_D] != NULL;
}

/* ---- The rule for shapes and dtypes ---------------------------------------------------------- */

/* `format` has a %s for each shape. */
static bool refuse_shapes(const char *format, const matrix *one, const matrix *other) {
  PyErr_Format(PyExc_ValueError, format, shape_of(one).text, shape_of(other).text);
  return false;
}

ROW_FUNCTION bool read_operand(ragged_call *call, operand_reader *reader, int which) {
  PyObject *given = call->given[which];
  const bool is_a = which == COVEY_GEMM_A;
  if ((!is_a && which != COVEY_GEMM_B) || !is_quantized(given))
    return operand_read(reader, table, which, given);
  covey_quantization *stored = is_a ? &call->a_quantization : &call->b_quantization;
  *(is_a ? &call->options.a_quantization : &call->options.b_quantization) = stored;
  return operand_read_quantized(reader, table, which, given, false, stored);
}

/* A matrix may be a stack of them, with one for each group. */
ROW_FUNCTION bool read_stack(ragged_call *call, operand_reader *reader, int which) {
  if (!read_operand(call, reader, which)) return false;
  const int ndim = reader->x[which].ndim, least_ndim = which == COVEY_GEMM_BIAS ? 1 : 2;
  if (least_ndim <= ndim && ndim <= 3) return true;
  PyErr_Format(PyExc_ValueError, "%s must be %s2-D or 3-D, not %d-D",
               table->operands[which].names.python, least_ndim == 1 ? "1-D, " : "", ndim);
  return false;
}

ROW_FUNCTION void store_stack(ragged_call *call, int which, const matrix *x) {
  operand_store_as(table, which, x, &call->problem.whole);
  *covey_group_stride_of(&call->problem.group_strides, which) = x->group_stride;
}

/* A 2-D operand has the side that is cut. */
static covey_cut cut_of(const matrix *a, const matrix *b) {
  if (a->ndim == 2) return b->ndim == 2 ? COVEY_CUT_K : COVEY_CUT_M;
  return b->ndim == 2 ? COVEY_CUT_N : COVEY_CUT_NONE;
}

static bool fill_equal_groups(ragged_call *call, const operand_reader *reader) {
  const matrix *a = &reader->x[COVEY_GEMM_A], *b = &reader->x[COVEY_GEMM_B];
  if (call->given[COVEY_GEMM_OFFSETS])
    return refuse_shapes("offs must be None if a and b are both 3-D, as %s and %s are", a, b);
  call->problem.groups = a->groups;
  return !sides_differ(a->groups, b->groups) ||
         FAIL(operand_refuse_shapes(reader, table, table->sides[COVEY_SIDE_GROUPS].mismatch,
                                    COVEY_GEMM_A, COVEY_GEMM_B));
}

/* Of a 2-D operand. Only the scales of a quantised one can make it several. */
static bool check_scale_groups(const matrix *x, const char *name, int64_t groups) {
  if (x->ndim == 3 || x->groups == 1 || x->groups == groups) return true;
  PyErr_Format(PyExc_ValueError, "%s: offs has length %lld and %s has scales for %lld",
               table->sides[COVEY_SIDE_GROUPS].mismatch, (long long)groups, name,
               (long long)x->groups);
  return false;
}

static bool fill_offsets(ragged_call *call, operand_reader *reader) {
  const matrix *a = &reader->x[COVEY_GEMM_A], *b = &reader->x[COVEY_GEMM_B];
  PyObject *offs = call->given[COVEY_GEMM_OFFSETS];
  if (!offs)
    return refuse_shapes("offs is needed if a or b is 2-D: a has shape %s and b has %s", a, b);
  if (!operand_read(reader, table, COVEY_GEMM_OFFSETS, offs)) return false;
  operand_store(reader, table, COVEY_GEMM_OFFSETS, &call->problem);
  const int64_t groups = call->problem.groups = reader->x[COVEY_GEMM_OFFSETS].columns;
  if (!check_scale_groups(a, "a", groups) || !check_scale_groups(b, "b", groups)) return false;

  const matrix *stack = a->ndim == 3 ? a : b;
  if (stack->ndim == 2 || !sides_differ(stack->groups, groups)) return true;
  PyErr_Format(PyExc_ValueError, "%s: offs has length %lld and %s has shape %s",
               table->sides[COVEY_SIDE_GROUPS].mismatch, (long long)groups, stack == a ? "a" : "b",
               shape_of(stack).text);
  return false;
}

static bool fill_product(ragged_call *call, operand_reader *reader) {
  const matrix *a = &reader->x[COVEY_GEMM_A], *b = &reader->x[COVEY_GEMM_B];
  if (!read_stack(call, reader, COVEY_GEMM_A) || !read_stack(call, reader, COVEY_GEMM_B) ||
      !match_factors(reader) || !operand_match_sides(reader, table, COVEY_GEMM_A) ||
      !operand_match_sides(reader, table, COVEY_GEMM_B))
    return false;
  covey_ragged_problem *problem = &call->problem;
  call->options.dtype = a->dtype;
  problem->size = sizeof *problem;
  problem->whole.m = a->rows;
  problem->whole.n = b->columns;
  problem->whole.k = a->columns;
  problem->whole.alpha = 1;
  problem->cut = cut_of(a, b);
  store_stack(call, COVEY_GEMM_A, a);
  store_stack(call, COVEY_GEMM_B, b);
  return problem->cut == COVEY_CUT_NONE ? fill_equal_groups(call, reader)
                                        : fill_offsets(call, reader);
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
ROW_FUNCTION bool read_result(ragged_call *call, operand_reader *reader, int which) {
  const matrix *x = &reader->x[which];
  if (!read_stack(call, reader, which)) return false;
  return (x->ndim == call->d.ndim && !shapes_differ(x, &call->d)) ||
         FAIL(operand_refuse_result(reader, table, which, "the product", &call->d));
}

static bool fill_output(ragged_call *call, operand_reader *reader) {
  covey_gemm_options *options = &call->options;
  const bool has_out = call->given[COVEY_GEMM_D] != NULL;
  if (!lay_out_result(&call->problem, &call->d)) return false;
  options->out_dtype = options->dtype;
  if (call->out_dtype &&
      !tensor_parse_out_dtype(&call->tensors, call->out_dtype, &options->out_dtype))
    return false;
  if (has_out) {
    if (!read_result(call, reader, COVEY_GEMM_D)) return false;
    call->d = reader->x[COVEY_GEMM_D];
    if (!call->out_dtype) options->out_dtype = call->d.dtype;
  }
  const char *source = call->out_dtype ? "out_dtype" : "out's dtype";
  if (operand_is_quantized(reader, COVEY_GEMM_A)
          ? !follow_out_dtype(call->tensors.dtypes, source, options)
          : !check_out_dtype(call->tensors.dtypes, source, options->out_dtype, options->dtype))
    return false;
  call->d.dtype = options->out_dtype;
  return !has_out ||
         operand_check_dtype(reader, table, COVEY_GEMM_D, "out_dtype", options->out_dtype);
}

static bool fill_c(ragged_call *call, operand_reader *reader) {
  if (!call->given[COVEY_GEMM_C]) return true;
  if (call->given[COVEY_GEMM_C] == call->given[COVEY_GEMM_D])
    reader->x[COVEY_GEMM_C] = call->d;
  else if (!read_result(call, reader, COVEY_GEMM_C))
    return false;
  call->problem.whole.beta = 1;
  store_stack(call, COVEY_GEMM_C, &reader->x[COVEY_GEMM_C]);
  return operand_check_dtype(reader, table, COVEY_GEMM_C, "out_dtype", call->options.out_dtype);
}

/* Whether `side` broadcasts to `wanted`. A side of 1 loses its stride. */
static bool broadcasts(int64_t side, int64_t wanted, int64_t *stride) {
  if (side == 1) *stride = 0;
  return side == 1 || !sides_differ(side, wanted);
}

static bool fill_bias(ragged_call *call, operand_reader *reader) {
  if (!call->given[COVEY_GEMM_BIAS]) return true;
  if (!read_stack(call, reader, COVEY_GEMM_BIAS)) return false;
  const covey_ragged_problem *problem = &call->problem;
  const matrix *given = &reader->x[COVEY_GEMM_BIAS];
  matrix bias = *given;
  if (given->ndim == 2) { /* A row for each group. */
    bias.groups = given->rows;
    bias.group_stride = given->row_stride;
    bias.rows = 1;
  }
  const matrix all = {
      .groups = problem->groups, .rows = problem->whole.m, .columns = problem->whole.n, .ndim = 3};
  if (!broadcasts(bias.groups, all.groups, &bias.group_stride) ||
      !broadcasts(bias.rows, all.rows, &bias.row_stride) ||
      !broadcasts(bias.columns, all.columns, &bias.col_stride))
    return refuse_shapes("bias has shape %s, but must broadcast to [n], [groups, n] or "
                         "[groups, m, n], which is %s",
                         given, &all);
  store_stack(call, COVEY_GEMM_BIAS, &bias);
  call->options.bias_dtype = bias.dtype;
  if (operand_is_quantized(reader, COVEY_GEMM_A)) follow_bias_dtype(&call->options);
  return bias.dtype == call->options.dtype ||
         operand_check_dtype(reader, table, COVEY_GEMM_BIAS, "the output", call->options.out_dtype);
}

/* Fills the options, d, and all of the problem but its D. */
static bool fill_problem(ragged_call *call, tensor_use use) {
  operand_reader reader;
  operands_start(&reader, &call->tensors);
  return tensor_reader_open(&call->tensors, use, call->given[COVEY_GEMM_A], "a") &&
         fill_product(call, &reader) && fill_output(call, &reader) && fill_c(call, &reader) &&
         fill_bias(call, &reader);
}

/* ---- Running --------------------------------------------------------------------------------- */

static bool launch(ragged_call *call) {
  const int gpu = tensor_reader_gpu(&call->tensors);
  if (!call->true_f32 && !torch_follow_tf32(gpu, &call->options)) return false;
  store_stack(call, COVEY_GEMM_D, &call->d);
  call->options.fresh_outputs = !call->given[COVEY_GEMM_D];
  launch_site site;
  return launch_begin(gpu, &site) &&
         launch_end(&site,
                    covey_gemm_ragged(site.context, &call->options, &call->problem, site.stream));
}

static PyObject *run(ragged_call *call) {
  PyObject *out = call->given[COVEY_GEMM_D];
  if (out) return launch(call) && tensor_note_written(&call->tensors, out) ? Py_NewRef(out) : NULL;
  PyObject *made = tensor_create(&call->tensors, &call->d);
  if (made && !launch(call)) Py_CLEAR(made);
  return made;
}

static PyObject *with_call(PyObject *const *values, Py_ssize_t value_count, tensor_use use) {
  ragged_call call = {0};
  PyObject *result = NULL;
  if (parse(values, value_count, &call) && fill_problem(&call, use))
    result = use == USE_SHAPES ? Py_NewRef(torch_dtype_object(call.options.out_dtype)) : run(&call);
  return tensor_reader_finish(&call.tensors, result);
}

DEFINE_ENTRY(grouped_mm, with_call, USE_OR_HAND_OVER)
DEFINE_ENTRY(compute_ragged, with_call, USE_DIRECTLY)
DEFINE_ENTRY(check_ragged, with_call, USE_SHAPES)

bool ragged_add_to(PyObject *module) {
  static PyMethodDef functions[] = {
      {"grouped_mm", FASTCALL(grouped_mm), "As gemm, for covey.grouped_mm."},
      {"compute_ragged", FASTCALL(compute_ragged), "As compute, for covey.grouped_mm."},
      {"check_ragged", FASTCALL(check_ragged), "As check, for covey.grouped_mm."},
      {0}};
  return PyModule_AddFunctions(module, functions) == 0;
}
