/* covey.gemm and covey.explain. */
#include "native/gemm/gemm.h"

#include "native/core/contexts.h"
#include "native/core/dtypes.h"
#include "native/operations.h"

static const covey_operand_table *const table = &covey_gemm_operands;

enum {
  FLAG_TRANSPOSE_A = 1,
  FLAG_TRANSPOSE_B = 2,
  FLAG_TRUE_F32 = 4, /* Whatever torch's setting. */
};

/* ---- Arguments ------------------------------------------------------------------------------- */

static double factor_at(const factor *given, Py_ssize_t index) {
  return given->each ? given->each[index] : given->shared;
}

static bool snapshot(PyObject *value, const char *name, Py_ssize_t count, PyObject **tuple) {
  return arguments_snapshot(value, name, "A", count, tuple);
}

static bool snapshot_if_given(PyObject *value, const char *name, Py_ssize_t count,
                              PyObject **tuple) {
  return value == Py_None || snapshot(value, name, count, tuple);
}

static bool parse_factor(PyObject *value, const char *name, Py_ssize_t count, factor *result) {
  if (!is_list(value))
    return arguments_parse_real(value, name, -1, "a real number or a list of them",
                                &result->shared);
  result->each = PyMem_Malloc((size_t)count * sizeof *result->each);
  if (!result->each) {
    PyErr_NoMemory();
    return false;
  }
  PyObject *tuple = NULL;
  bool ok = snapshot(value, name, count, &tuple);
  for (Py_ssize_t i = 0; ok && i < count; i++)
    ok =
        arguments_parse_real(PyTuple_GetItem(tuple, i), name, i, "a real number", &result->each[i]);
  Py_XDECREF(tuple);
  return ok;
}

static bool parse_beta(PyObject *value, gemm_call *call) {
  if (value == Py_None) {
    call->beta.shared = 1;
    return true;
  }
  if (!parse_factor(value, "beta", call->count, &call->beta)) return false;
  /* Such a caller most likely expects `out` to be added to. */
  for (Py_ssize_t i = 0; !call->lists[COVEY_GEMM_C] && i < call->count; i++) {
    if (factor_at(&call->beta, i) != 0) {
      PyErr_Format(PyExc_ValueError, "beta is %R, but there is no C; to accumulate, pass C=out",
                   value);
      return false;
    }
  }
  return true;
}

bool gemm_sort_values(PyObject *const *passed, Py_ssize_t count, PyObject *values[VALUE_COUNT]) {
  static const int in_options[] = {VALUE_ALPHA, VALUE_BETA, VALUE_OUT_DTYPE, VALUE_KERNEL};
  static const int after_options[] = {VALUE_OUT,   VALUE_A,         VALUE_B,
                                      VALUE_C,     VALUE_BIAS,      VALUE_SHARE_STORAGE,
                                      VALUE_FLAGS, VALUE_BY_COLUMNS};
  enum {
    OPTIONS = sizeof in_options / sizeof *in_options,
    OTHERS = VALUE_COUNT - OPTIONS,
    PRIVATE = VALUE_COUNT - VALUE_FLAGS
  };
  PyObject *options[OPTIONS];
  if ((count != 1 + OTHERS && !arguments_check_count(count, 1 + OTHERS - PRIVATE)) ||
      !arguments_read_options(passed[0], OPTIONS, options))
    return false;
  for (int i = 0; i < OPTIONS; i++) values[in_options[i]] = options[i];
  for (int i = 0; i < OTHERS; i++) values[after_options[i]] = 1 + i < count ? passed[1 + i] : NULL;
  return true;
}

static bool parse_options(PyObject *const *values, gemm_call *call) {
  call->options.size = sizeof call->options;
  if (values[VALUE_OUT_DTYPE] != Py_None) call->out_dtype = values[VALUE_OUT_DTYPE];
  if (!arguments_parse_kernel(values[VALUE_KERNEL], &call->options.kernel) ||
      !arguments_parse_switch(values[VALUE_SHARE_STORAGE], "share_storage", &call->shares_storage))
    return false;
  if (!values[VALUE_FLAGS]) return true;
  call->flags = PyLong_AsLong(values[VALUE_FLAGS]);
  return !PyErr_Occurred() &&
         snapshot_if_given(values[VALUE_BY_COLUMNS], "by_columns", call->count, &call->by_columns);
}

static bool parse(PyObject *const *values, gemm_call *call) {
  if (!snapshot(values[VALUE_A], "A", -1, &call->lists[COVEY_GEMM_A])) return false;
  call->count = PyTuple_Size(call->lists[COVEY_GEMM_A]);
  COVEY_UNROLLED for (int which = COVEY_GEMM_A + 1; which < COVEY_GEMM_MATRICES; which++) {
    const covey_operand_row *row = &table->operands[which];
    PyObject *value = values[matrix_values[which]];
    if ((value != Py_None || (row->readers & COVEY_MULTIPLIES)) &&
        !snapshot(value, covey_python_name(&row->names, 0), call->count, &call->lists[which]))
      return false;
  }
  return parse_factor(values[VALUE_ALPHA], "alpha", call->count, &call->alpha) &&
         parse_beta(values[VALUE_BETA], call) && parse_options(values, call);
}

/* ---- The rule for shapes and dtypes ---------------------------------------------------------- */

ROW_FUNCTION bool read_matrix(const gemm_call *call, operand_reader *reader, int which,
                              Py_ssize_t i) {
  return operand_read(reader, table, which, PyTuple_GetItem(call->lists[which], i)) &&
         operand_check_rank(reader, table, which);
}

static bool read_quantized(gemm_call *call, operand_reader *reader, int which, PyObject *weights) {
  const bool is_a = which == COVEY_GEMM_A;
  covey_quantization **each = is_a ? &call->a_quantization : &call->b_quantization;
  if (!*each) *each = PyMem_Calloc((size_t)call->count, sizeof **each);
  if (!*each) return FAIL((void)PyErr_NoMemory());
  *(is_a ? &call->options.a_quantization : &call->options.b_quantization) = *each;
  return operand_read_quantized(reader, table, which, weights,
                                (call->flags & (is_a ? FLAG_TRANSPOSE_A : FLAG_TRANSPOSE_B)) != 0,
                                &(*each)[reader->index]);
}

ROW_FUNCTION bool read_factor(gemm_call *call, operand_reader *reader, int which) {
  PyObject *x = PyTuple_GetItem(call->lists[which], reader->index);
  return (is_quantized(x) ? read_quantized(call, reader, which, x)
                          : operand_read(reader, table, which, x)) &&
         operand_check_rank(reader, table, which);
}

/* The first plain A is the model for the inputs' dtype, even if quantised ones come before it. */
static bool look_ahead_for_plain_a(gemm_call *call, operand_reader *reader) {
  for (Py_ssize_t i = 1; i < call->count && !reader->dtypes[COVEY_INPUT_DTYPE]; i++) {
    PyObject *a = PyTuple_GetItem(call->lists[COVEY_GEMM_A], i);
    matrix x;
    if (is_quantized(a)) continue;
    if (!tensor_read(&call->tensors, a, "A", i, &x)) return false;
    reader->dtypes[COVEY_INPUT_DTYPE] = x.dtype;
    reader->dtype_models[COVEY_INPUT_DTYPE] = COVEY_GEMM_A;
    reader->model_index = i;
  }
  return true;
}

bool match_quantized_factors(operand_reader *reader) {
  if (operand_is_quantized(reader, COVEY_GEMM_B))
    return !reader->dtypes[COVEY_INPUT_DTYPE] ||
           operand_match_weights_dtype(reader, table, COVEY_GEMM_A);
  PyErr_Format(PyExc_TypeError, "%s is a Quantized, so %s must be one too, not a tensor",
               operand_name(reader, table, COVEY_GEMM_A).text,
               operand_name(reader, table, COVEY_GEMM_B).text);
  return false;
}

static bool fill_product(gemm_call *call, operand_reader *reader, covey_gemm_problem *problem) {
  const Py_ssize_t i = reader->index;
  matrix *a = &reader->x[COVEY_GEMM_A], *b = &reader->x[COVEY_GEMM_B];
  if (!read_factor(call, reader, COVEY_GEMM_A) || !read_factor(call, reader, COVEY_GEMM_B))
    return false;
  if (i == 0 && operand_is_quantized(reader, COVEY_GEMM_A) && !look_ahead_for_plain_a(call, reader))
    return false;
  if (call->flags & FLAG_TRANSPOSE_A) *a = matrix_transposed(*a);
  if (call->flags & FLAG_TRANSPOSE_B) *b = matrix_transposed(*b);
  if (!match_factors(reader)) return false;
  operands_forget_sides(reader);
  if (!operand_match_sides(reader, table, COVEY_GEMM_A) ||
      !operand_match_sides(reader, table, COVEY_GEMM_B))
    return false;

  /* The library checks this too, but only after the output would have been allocated. */
  const long long m = a->rows, n = b->columns;
  long long elements = 0;
  if (__builtin_mul_overflow(m, n, &elements) || elements > COVEY_MAX_OUTPUT_ELEMENTS) {
    PyErr_Format(PyExc_ValueError,
                 "A[%zd] @ B[%zd] has shape [%lld, %lld], over the limit of %lld elements", i, i, m,
                 n, (long long)COVEY_MAX_OUTPUT_ELEMENTS);
    return false;
  }
  *problem =
      (covey_gemm_problem){.m = m, .n = n, .k = a->columns, .alpha = factor_at(&call->alpha, i)};
  operand_store(reader, table, COVEY_GEMM_A, problem);
  operand_store(reader, table, COVEY_GEMM_B, problem);
  return true;
}

bool check_out_dtype(PyObject *dtypes, const char *source, covey_dtype out_dtype,
                     covey_dtype dtype) {
  const covey_dtype wider = covey_accumulator_dtype(dtype);
  if (out_dtype == dtype || out_dtype == wider) return true;
  PyErr_Format(PyExc_TypeError, "%s is %S, but inputs of %S give that dtype %s%s", source,
               PyTuple_GetItem(dtypes, out_dtype), PyTuple_GetItem(dtypes, dtype),
               wider == dtype ? "only" : "or ", wider == dtype ? "" : python_dtypes[wider].name);
  return false;
}

bool follow_out_dtype(PyObject *dtypes, const char *source, covey_gemm_options *options) {
  if (!options->out_dtype) options->out_dtype = COVEY_BF16;
  options->dtype = covey_dtype_is_half(options->out_dtype) ? options->out_dtype : COVEY_BF16;
  if (options->out_dtype == options->dtype || options->out_dtype == COVEY_F32) return true;
  PyErr_Format(PyExc_TypeError,
               "%s is %S, but two quantised operands give bfloat16, float16 or float32", source,
               PyTuple_GetItem(dtypes, options->out_dtype));
  return false;
}

/* At the first problem. Before that, the options' out_dtype is what the caller asked for, or 0. */
static bool settle_dtypes(gemm_call *call, const operand_reader *reader) {
  covey_gemm_options *options = &call->options;
  options->dtype = reader->dtypes[COVEY_INPUT_DTYPE];
  const bool follows_out = !call->out_dtype && call->lists[COVEY_GEMM_D];
  if (!call->out_dtype)
    options->out_dtype = follows_out ? reader->x[COVEY_GEMM_D].dtype : options->dtype;
  const char *source = follows_out ? "out[0]'s dtype" : "out_dtype";
  call->has_plain_a = options->dtype != COVEY_DTYPE_DEFAULT;
  return call->has_plain_a
             ? check_out_dtype(call->tensors.dtypes, source, options->out_dtype, options->dtype)
             : follow_out_dtype(call->tensors.dtypes, source, options);
}

static bool fill_output(gemm_call *call, operand_reader *reader, covey_gemm_problem *problem) {
  const Py_ssize_t i = reader->index;
  if (!call->lists[COVEY_GEMM_D]) return i > 0 || settle_dtypes(call, reader);
  if (!read_matrix(call, reader, COVEY_GEMM_D, i) || (i == 0 && !settle_dtypes(call, reader)) ||
      !operand_check_dtype(reader, table, COVEY_GEMM_D, call->out_dtype ? "out_dtype" : "out[0]",
                           call->options.out_dtype) ||
      !operand_check_result(reader, table, COVEY_GEMM_D, "the product"))
    return false;
  operand_store(reader, table, COVEY_GEMM_D, problem);
  return true;
}

/* Reads a member of C or bias, and broadcasts it to the output's shape. */
ROW_FUNCTION bool fill_addend(operand_reader *reader, int which, PyObject *tensor,
                              covey_gemm_problem *problem) {
  if (!operand_read(reader, table, which, tensor)) return false;
  matrix *x = &reader->x[which];
  const bool all_rows = !sides_differ(x->rows, problem->m);
  const bool all_columns = !sides_differ(x->columns, problem->n);
  if (x->ndim <= 2 && (all_rows || x->rows == 1) && (all_columns || x->columns == 1)) {
    if (!all_rows) x->row_stride = 0;
    if (!all_columns) x->col_stride = 0;
    operand_store(reader, table, which, problem);
    return true;
  }
  PyObject *shape = PyObject_GetAttrString(tensor, "shape");
  PyObject *sides = shape ? PySequence_List(shape) : NULL;
  if (sides)
    PyErr_Format(PyExc_ValueError, "%s has shape %S, which does not broadcast to [%lld, %lld]",
                 operand_name(reader, table, which).text, sides, (long long)problem->m,
                 (long long)problem->n);
  Py_XDECREF(sides);
  Py_XDECREF(shape);
  return false;
}

static PyObject *optional_member(PyObject *list, Py_ssize_t index) {
  return list ? PyTuple_GetItem(list, index) : Py_None;
}

static bool fill_c(const gemm_call *call, operand_reader *reader, covey_gemm_problem *problem) {
  PyObject *tensor = optional_member(call->lists[COVEY_GEMM_C], reader->index);
  if (tensor == Py_None) return true;
  problem->beta = factor_at(&call->beta, reader->index);
  return fill_addend(reader, COVEY_GEMM_C, tensor, problem) &&
         operand_check_dtype(reader, table, COVEY_GEMM_C, "the output", call->options.out_dtype);
}

static bool fill_bias(gemm_call *call, operand_reader *reader, covey_gemm_problem *problem) {
  PyObject *tensor = optional_member(call->lists[COVEY_GEMM_BIAS], reader->index);
  if (tensor == Py_None) return true;
  covey_gemm_options *options = &call->options;
  if (!fill_addend(reader, COVEY_GEMM_BIAS, tensor, problem)) return false;
  if (options->bias_dtype)
    return operand_check_dtype(reader, table, COVEY_GEMM_BIAS, "the first bias",
                               options->bias_dtype);
  options->bias_dtype = reader->x[COVEY_GEMM_BIAS].dtype;
  if (!call->has_plain_a) follow_bias_dtype(options);
  return options->bias_dtype == options->dtype ||
         operand_check_dtype(reader, table, COVEY_GEMM_BIAS, "the output", options->out_dtype);
}

/* Without `out`, each d is left null. */
static bool fill_problems(gemm_call *call) {
  if (call->out_dtype &&
      !tensor_parse_out_dtype(&call->tensors, call->out_dtype, &call->options.out_dtype))
    return false;
  operand_reader reader;
  operands_start(&reader, &call->tensors);
  for (Py_ssize_t i = 0; i < call->count; i++) {
    covey_gemm_problem *problem = &call->problems[i];
    reader.index = i;
    if (!fill_product(call, &reader, problem) || !fill_output(call, &reader, problem) ||
        !fill_c(call, &reader, problem) || !fill_bias(call, &reader, problem))
      return false;
  }
  return true;
}

/* ---- Running --------------------------------------------------------------------------------- */

/* The library checks this too, but only after each tensor would have been read, or allocated. */
static bool check_plan_length(Py_ssize_t count) {
  if (count <= COVEY_MAX_RESIDENT_PROBLEMS) return true;
  PyErr_Format(PyExc_ValueError, "A has length %zd; a plan holds at most %lld problems", count,
               (long long)COVEY_MAX_RESIDENT_PROBLEMS);
  return false;
}

static bool read_call(PyObject *const *values, tensor_use use, gemm_call *call) {
  *call = (gemm_call){.gpu = -1};
  if (!parse(values, call)) return false;
  if (call->count == 0) return true;
  if (use == USE_IN_PLAN && !check_plan_length(call->count)) return false;
  call->problems = PyMem_Malloc((size_t)call->count * sizeof *call->problems);
  if (!call->problems) {
    PyErr_NoMemory();
    return false;
  }
  return tensor_reader_open(&call->tensors, use, PyTuple_GetItem(call->lists[COVEY_GEMM_A], 0),
                            "A[0]") &&
         fill_problems(call);
}

static bool find_context(gemm_call *call) {
  call->gpu = tensor_reader_gpu(&call->tensors);
  call->context = context_for(call->gpu);
  return call->context &&
         ((call->flags & FLAG_TRUE_F32) || torch_follow_tf32(call->gpu, &call->options));
}

static PyObject *find_outputs(const gemm_call *call) {
  if (call->count == 0) return PyList_New(0);
  if (call->lists[COVEY_GEMM_D]) return PySequence_List(call->lists[COVEY_GEMM_D]);
  const output_form form = {call->options.out_dtype, call->gpu, call->shares_storage,
                            call->by_columns};
  return tensors_create_products(&call->tensors, call->problems, call->count, form);
}

bool gemm_prepare(PyObject *const values[VALUE_COUNT], tensor_use use, gemm_call *call) {
  if (!read_call(values, use, call)) return false;
  if (call->count > 0 && !find_context(call)) return false;
  call->options.fresh_outputs = !call->lists[COVEY_GEMM_D];
  call->outputs = find_outputs(call);
  return call->outputs != NULL;
}

void gemm_release(gemm_call *call) {
  Py_XDECREF(call->outputs);
  PyMem_Free(call->problems);
  PyMem_Free(call->a_quantization);
  PyMem_Free(call->b_quantization);
  tensor_reader_close(&call->tensors);
  for (int which = 0; which < COVEY_GEMM_MATRICES; which++) Py_XDECREF(call->lists[which]);
  Py_XDECREF(call->by_columns);
  PyMem_Free(call->alpha.each);
  PyMem_Free(call->beta.each);
}

PyObject *list_of_names(const char *const *names, Py_ssize_t count) {
  PyObject *list = PyList_New(count);
  for (Py_ssize_t i = 0; list && i < count; i++) {
    PyObject *name = PyUnicode_InternFromString(names[i]);
    if (!name || PyList_SetItem(list, i, name) != 0) Py_CLEAR(list);
  }
  return list;
}

static PyObject *run(const gemm_call *call) {
  covey_stream stream = NULL;
  if (!torch_current_stream(call->gpu, &stream)) return NULL;
  const launch_site site = launch_begin_at(call->context, stream);
  const covey_status status =
      covey_gemm(site.context, &call->options, call->problems, call->count, site.stream);
  if (!launch_end(&site, status)) return NULL;

  if (call->lists[COVEY_GEMM_D] && !tensor_note_written(&call->tensors, call->outputs)) return NULL;
  return Py_NewRef(call->outputs);
}

static PyObject *name_kernels(const gemm_call *call) {
  if (!call->tensors.reads_arrays && !torch_check_modes()) return NULL;
  const Py_ssize_t count = call->count;
  const char **names = (const char **)PyMem_Malloc((size_t)count * sizeof *names);
  if (!names) return PyErr_NoMemory();
  const covey_status status =
      covey_gemm_explain(call->context, &call->options, call->problems, count, names);
  const bool ok = check_status(status);
  PyObject *list = ok ? list_of_names(names, count) : NULL;
  PyMem_Free((void *)names);
  return list;
}

static PyObject *with_call(PyObject *const *passed, Py_ssize_t count, tensor_use use,
                           PyObject *(*finish)(const gemm_call *)) {
  PyObject *values[VALUE_COUNT];
  if (!gemm_sort_values(passed, count, values)) return NULL;
  gemm_call call;
  PyObject *result = NULL;
  if (gemm_prepare(values, use, &call))
    result = call.count == 0 ? PyList_New(0) : finish(&call);
  else if (call.tensors.hands_over)
    result = Py_NewRef(Py_None);
  gemm_release(&call);
  return result;
}

static PyObject *with_shapes(PyObject *const *passed, Py_ssize_t count, tensor_use use) {
  PyObject *values[VALUE_COUNT];
  if (!gemm_sort_values(passed, count, values)) return NULL;
  gemm_call call;
  const bool ok = read_call(values, use, &call) && torch_load();
  PyObject *dtype = ok ? Py_NewRef(torch_dtype_object(call.options.out_dtype)) : NULL;
  gemm_release(&call);
  return dtype;
}

DEFINE_ENTRY(gemm, with_call, USE_OR_HAND_OVER, run)
DEFINE_ENTRY(compute, with_call, USE_DIRECTLY, run)
DEFINE_ENTRY(check, with_shapes, USE_SHAPES)
DEFINE_ENTRY(explain, with_call, USE_DIRECTLY, name_kernels)

bool gemm_add_to(PyObject *module) {
  static PyMethodDef functions[] = {
      {"gemm", FASTCALL(gemm), "covey.gemm by position, or None if torch must take part."},
      {"compute", FASTCALL(compute), "gemm below autograd, autocast and modes."},
      {"check", FASTCALL(check), "Checks descriptions as gemm would, and gives the dtype."},
      {"explain", FASTCALL(explain), "covey.explain, with every argument given by position."},
      {0}};
  return PyModule_AddFunctions(module, functions) == 0 &&
         PyModule_AddIntMacro(module, FLAG_TRANSPOSE_A) == 0 &&
         PyModule_AddIntMacro(module, FLAG_TRANSPOSE_B) == 0 &&
         PyModule_AddIntMacro(module, FLAG_TRUE_F32) == 0;
}
