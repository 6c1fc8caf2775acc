#include "ragged.h"

#include "arguments.h"
#include "arrays.h"
#include "contexts.h"
#include "outputs.h"
#include "ragged_problem.h"

/* The order in which Python passes them. */
enum {
  RAGGED_A,
  RAGGED_B,
  RAGGED_OFFS,
  RAGGED_BIAS,
  RAGGED_OUT_DTYPE,
  RAGGED_OUT,
  RAGGED_ACCUMULATE,
  RAGGED_COUNT,
  /* covey's own Python code may add these two. */
  RAGGED_C = RAGGED_COUNT,
  RAGGED_TRUE_F32,
  RAGGED_COUNT_WITH_EXTRAS
};

static PyObject *if_given(PyObject *value) { return value == Py_None ? NULL : value; }

static bool parse(PyObject *const *values, Py_ssize_t value_count, ragged_arguments *given) {
  const bool has_extras = value_count == RAGGED_COUNT_WITH_EXTRAS;
  if (value_count != RAGGED_COUNT && !has_extras) {
    PyErr_Format(PyExc_TypeError, "expected %d arguments, got %zd", RAGGED_COUNT, value_count);
    return false;
  }
  *given = (ragged_arguments){.a = values[RAGGED_A],
                              .b = values[RAGGED_B],
                              .offs = if_given(values[RAGGED_OFFS]),
                              .bias = if_given(values[RAGGED_BIAS]),
                              .out_dtype = if_given(values[RAGGED_OUT_DTYPE]),
                              .out = if_given(values[RAGGED_OUT]),
                              .c = has_extras ? if_given(values[RAGGED_C]) : NULL,
                              .true_f32 = has_extras && values[RAGGED_TRUE_F32] == Py_True};
  PyObject *accumulate = values[RAGGED_ACCUMULATE];
  if (accumulate == Py_False) return true;
  if (accumulate != Py_True) return refuse_type("accumulate", NOT_IN_A_LIST, "a bool", accumulate);
  given->c = given->out;
  if (!given->out) PyErr_SetString(PyExc_ValueError, "accumulate is True, but there is no out");
  return given->out != NULL;
}

static bool launch(ragged_call *call, int gpu) {
  covey_context *context = context_for(gpu);
  covey_stream stream = NULL;
  if (!context || !torch_current_stream(gpu, &stream)) return false;
  if (!call->given.true_f32 && !torch_follow_tf32(gpu, &call->options)) return false;
  call->problem.whole.d = (covey_output){call->d.data, call->d.row_stride, call->d.col_stride};
  call->problem.group_strides.d = call->d.group_stride;

  PyThreadState *thread = PyEval_SaveThread();
  const covey_status status = covey_gemm_ragged(context, &call->options, &call->problem, stream);
  PyEval_RestoreThread(thread);
  return check_status(status);
}

static PyObject *run(ragged_call *call) {
  const int gpu = tensor_reader_gpu(&call->reader);
  const bool is_array = call->reader.reads_arrays;
  PyObject *out = call->given.out;
  if (out)
    return launch(call, gpu) && (is_array || torch_increment_version(out)) ? Py_NewRef(out) : NULL;
  PyObject *made = is_array ? array_create(&call->d) : output_create(&call->d, gpu);
  if (made && !launch(call, gpu)) Py_CLEAR(made);
  return made;
}

static PyObject *result_dtype(ragged_call *call) {
  return Py_NewRef(torch_dtype_object(call->options.out_dtype));
}

static PyObject *with_call(PyObject *const *values, Py_ssize_t value_count, tensor_use use,
                           PyObject *(*finish)(ragged_call *)) {
  ragged_call call = {0};
  PyObject *result = NULL;
  if (parse(values, value_count, &call.given) &&
      tensor_reader_open(&call.reader, use, call.given.a, "a") && ragged_problem_fill(&call))
    result = finish(&call);
  else if (call.reader.hands_over)
    result = Py_NewRef(Py_None);
  tensor_reader_close(&call.reader);
  return result;
}

PyObject *python_grouped_mm(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, USE_OR_HAND_OVER, run);
}

PyObject *python_compute_ragged(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, USE_DIRECTLY, run);
}

PyObject *python_check_ragged(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, USE_SHAPES, result_dtype);
}
