/* covey.quantize, for which Python has checked the arguments and made the result. */
#include "native/core/arguments.h"
#include "native/core/contexts.h"
#include "native/core/quantized.h"
#include "native/operations.h"

enum { VALUE_X, VALUE_RESULT, VALUE_COUNT };

static bool read_problem(tensor_reader *reader, PyObject *const *values,
                         covey_quantize_problem *problem) {
  matrix x, to;
  covey_quantization quantization;
  if (!tensor_read(reader, values[VALUE_X], "x", NOT_IN_A_LIST, &x)) return false;
  if (!is_quantized(values[VALUE_RESULT]))
    return refuse_type("result", NOT_IN_A_LIST, "a covey.Quantized", values[VALUE_RESULT]);
  if (!quantized_read(reader, values[VALUE_RESULT], "result", NOT_IN_A_LIST, false, &to,
                      &quantization))
    return false;
  if (x.ndim > 3 || x.ndim != to.ndim || shapes_differ(&x, &to)) {
    PyErr_SetString(PyExc_ValueError, "x and its result must be matrices or stacks of one shape");
    return false;
  }
  *problem =
      (covey_quantize_problem){.size = sizeof *problem,
                               .dtype = x.dtype,
                               .fresh_outputs = 1,
                               .groups = x.groups,
                               .rows = x.rows,
                               .cols = x.columns,
                               .x = {x.data, x.group_stride, x.row_stride, x.col_stride},
                               .data = {to.data, to.group_stride, to.row_stride, to.col_stride},
                               .quantization = quantization};
  return true;
}

static PyObject *with_problem(PyObject *const *values, Py_ssize_t value_count, tensor_use use) {
  tensor_reader reader = {0};
  covey_quantize_problem problem;
  launch_site site;
  const bool is_done = arguments_check_count(value_count, VALUE_COUNT) &&
                       tensor_reader_open(&reader, use, values[VALUE_X], "x") &&
                       read_problem(&reader, values, &problem) &&
                       launch_begin(tensor_reader_gpu(&reader), &site) &&
                       launch_end(&site, covey_quantize(site.context, &problem, site.stream));
  return tensor_reader_finish(&reader, is_done ? Py_NewRef(Py_None) : NULL);
}

DEFINE_ENTRY(compute_quantize, with_problem, USE_DIRECTLY)

bool quantize_add_to(PyObject *module) {
  static PyMethodDef functions[] = {
      {"compute_quantize", FASTCALL(compute_quantize), "Fills a new Quantized from a tensor."},
      {0}};
  return PyModule_AddFunctions(module, functions) == 0;
}
