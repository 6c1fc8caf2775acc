/* Device tables. covey/_table.py checks the tensors, and passes their addresses. */
#include "native/core/contexts.h"
#include "native/gemm/gemm.h"
#include "native/operations.h"

#define WORD(member) (offsetof(covey_gemm_problem, member) / sizeof(int64_t))

static const struct {
  const char *name;
  size_t word;
} fields[] = {
    {"m", WORD(m)},
    {"n", WORD(n)},
    {"k", WORD(k)},
    {"a", WORD(a.data)},
    {"a_row_stride", WORD(a.row_stride)},
    {"a_col_stride", WORD(a.col_stride)},
    {"b", WORD(b.data)},
    {"b_row_stride", WORD(b.row_stride)},
    {"b_col_stride", WORD(b.col_stride)},
    {"c", WORD(c.data)},
    {"c_row_stride", WORD(c.row_stride)},
    {"c_col_stride", WORD(c.col_stride)},
    {"bias", WORD(bias.data)},
    {"bias_row_stride", WORD(bias.row_stride)},
    {"bias_col_stride", WORD(bias.col_stride)},
    {"d", WORD(d.data)},
    {"d_row_stride", WORD(d.row_stride)},
    {"d_col_stride", WORD(d.col_stride)},
    {"alpha", WORD(alpha)},
    {"beta", WORD(beta)},
};

/* Adds RECORD_WORDS, and RECORD_OFFSETS: a dict from each field's name to its word. */
static bool add_layout(PyObject *module) {
  PyObject *offsets = PyDict_New();
  bool ok = offsets != NULL;
  for (size_t i = 0; ok && i < sizeof fields / sizeof fields[0]; i++) {
    PyObject *word = PyLong_FromSize_t(fields[i].word);
    ok = word && PyDict_SetItemString(offsets, fields[i].name, word) == 0;
    Py_XDECREF(word);
  }
  const long words = sizeof(covey_gemm_problem) / sizeof(int64_t);
  ok = ok && PyModule_AddObjectRef(module, "RECORD_OFFSETS", offsets) == 0 &&
       PyModule_AddIntConstant(module, "RECORD_WORDS", words) == 0;
  Py_XDECREF(offsets);
  return ok;
}

static int parse_address(PyObject *value, void **address) {
  *address = PyLong_AsVoidPtr(value);
  return !PyErr_Occurred();
}

static bool parse_dtype_if_given(PyObject *value, const char *name, covey_dtype *dtype) {
  return value == Py_None || torch_parse_dtype(value, name, dtype);
}

static bool parse_options(PyObject *dtype, PyObject *out_dtype, PyObject *bias_dtype,
                          PyObject *kernel, covey_gemm_options *options) {
  *options = (covey_gemm_options){.size = sizeof *options};
  if (!torch_parse_dtype(dtype, "dtype", &options->dtype)) return false;
  options->out_dtype = options->dtype;
  if (!parse_dtype_if_given(out_dtype, "out_dtype", &options->out_dtype) ||
      !check_out_dtype(torch.dtypes, "out_dtype", options->out_dtype, options->dtype))
    return false;
  options->bias_dtype = options->out_dtype;
  if (!parse_dtype_if_given(bias_dtype, "bias_dtype", &options->bias_dtype)) return false;
  if (options->bias_dtype == options->dtype || options->bias_dtype == options->out_dtype)
    return arguments_parse_kernel(kernel, &options->kernel);
  PyErr_Format(PyExc_TypeError, "bias_dtype is %S; it must be the inputs' dtype or the output's",
               bias_dtype);
  return false;
}

static PyObject *gemm_table(PyObject *module, PyObject *values) {
  (void)module;
  int gpu = -1, count_is_64_bit = 0;
  long long capacity = 0;
  void *table = NULL, *count = NULL;
  PyObject *dtype = NULL, *out_dtype = NULL, *bias_dtype = NULL, *kernel = NULL;
  covey_gemm_options options;
  if (!PyArg_ParseTuple(values, "iO&LO&pOOOO", &gpu, parse_address, &table, &capacity,
                        parse_address, &count, &count_is_64_bit, &dtype, &out_dtype, &bias_dtype,
                        &kernel) ||
      !torch_load() || !parse_options(dtype, out_dtype, bias_dtype, kernel, &options))
    return NULL;
  launch_site site;
  if (!torch_follow_tf32(gpu, &options) || !launch_begin(gpu, &site)) return NULL;
  const covey_status status =
      covey_gemm_table(site.context, &options, table, capacity, count,
                       count_is_64_bit ? COVEY_INT64 : COVEY_INT32, site.stream);
  return launch_end(&site, status) ? Py_NewRef(Py_None) : NULL;
}

bool table_add_to(PyObject *module) {
  static PyMethodDef functions[] = {
      {"gemm_table", gemm_table, METH_VARARGS, "covey.gemm_table, on checked addresses."}, {0}};
  return PyModule_AddFunctions(module, functions) == 0 && add_layout(module);
}
