#include "native/gemm/gemm.h"

#include "native/core/launch.h"
#include "native/gemm/call.h"

static PyObject *run(const gemm_call *call) {
  covey_stream stream = NULL;
  if (!torch_current_stream(call->gpu, &stream)) return NULL;
  const launch_site site = launch_begin_at(call->context, stream);
  const covey_status status =
      covey_gemm(site.context, &call->options, call->problems, call->arguments.count, site.stream);
  if (!launch_end_of_lists(&site, status)) return NULL;

  if (call->arguments.out && !call->reader.reads_arrays && !torch_increment_version(call->outputs))
    return NULL;
  return Py_NewRef(call->outputs);
}

static PyObject *name_kernels(const gemm_call *call) {
  if (!call->reader.reads_arrays && !torch_check_modes()) return NULL;
  const Py_ssize_t count = call->arguments.count;
  const char **names = (const char **)PyMem_Malloc((size_t)count * sizeof *names);
  if (!names) return PyErr_NoMemory();
  const covey_status status =
      covey_gemm_explain(call->context, &call->options, call->problems, count, names);
  const bool ok = status == COVEY_OK || launch_refuse(status, true);
  PyObject *list = ok ? list_of_names(names, count) : NULL;
  PyMem_Free((void *)names);
  return list;
}

static PyObject *with_call(PyObject *const *values, Py_ssize_t value_count, tensor_use use,
                           PyObject *(*finish)(const gemm_call *)) {
  gemm_call call;
  PyObject *result = NULL;
  if (call_prepare(values, value_count, use, &call))
    result = call.arguments.count == 0 ? PyList_New(0) : finish(&call);
  else if (call.reader.hands_over)
    result = Py_NewRef(Py_None);
  call_release(&call);
  return result;
}

PyObject *python_gemm(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, USE_OR_HAND_OVER, run);
}

PyObject *python_compute(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, USE_DIRECTLY, run);
}

PyObject *python_check(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  gemm_call call;
  const bool ok = call_check(values, value_count, USE_SHAPES, &call) && torch_load();
  PyObject *dtype = ok ? Py_NewRef(torch_dtype_object(call.options.out_dtype)) : NULL;
  call_release(&call);
  return dtype;
}

PyObject *python_explain(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, USE_DIRECTLY, name_kernels);
}
