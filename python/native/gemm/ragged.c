#include "native/gemm/ragged.h"

#include "native/core/arguments.h"
#include "native/core/launch.h"
#include "native/gemm/ragged_problem.h"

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
  if (!has_extras && !arguments_check_count(value_count, RAGGED_COUNT)) return false;
  *given = (ragged_arguments){.a = values[RAGGED_A],
                              .b = values[RAGGED_B],
                              .offs = if_given(values[RAGGED_OFFS]),
                              .bias = if_given(values[RAGGED_BIAS]),
                              .out_dtype = if_given(values[RAGGED_OUT_DTYPE]),
                              .out = if_given(values[RAGGED_OUT]),
                              .c = has_extras ? if_given(values[RAGGED_C]) : NULL,
                              .true_f32 = has_extras && values[RAGGED_TRUE_F32] == Py_True};
  bool accumulates = false;
  if (!arguments_parse_switch(values[RAGGED_ACCUMULATE], "accumulate", &accumulates)) return false;
  if (!accumulates) return true;
  given->c = given->out;
  if (!given->out) PyErr_SetString(PyExc_ValueError, "accumulate is True, but there is no out");
  return given->out != NULL;
}

static bool launch(ragged_call *call, int gpu) {
  if (!call->given.true_f32 && !torch_follow_tf32(gpu, &call->options)) return false;
  call->problem.whole.d = output_of(&call->d);
  call->problem.group_strides.d = call->d.group_stride;
  call->options.fresh_outputs = !call->given.out;
  launch_site site;
  return launch_begin(gpu, &site) &&
         launch_end(&site,
                    covey_gemm_ragged(site.context, &call->options, &call->problem, site.stream));
}

static PyObject *run(ragged_call *call) {
  const int gpu = tensor_reader_gpu(&call->reader);
  const bool is_array = call->reader.reads_arrays;
  PyObject *out = call->given.out;
  if (out)
    return launch(call, gpu) && (is_array || torch_increment_version(out)) ? Py_NewRef(out) : NULL;
  PyObject *made = tensor_create(&call->reader, &call->d);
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
  return tensor_reader_finish(&call.reader, result);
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
