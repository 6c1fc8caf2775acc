#include "gemm.h"

#include "contexts.h"
#include "outputs.h"
#include "problems.h"

typedef struct gemm_call {
  gemm_arguments arguments;
  tensor_reader reader;
  covey_gemm_options options;
  covey_gemm_problem *problems;
  covey_context *context;
  PyObject *outputs;
} gemm_call;

/* Everything up to the call into the library, for a list that is not empty. */
static bool prepare(gemm_call *call) {
  const gemm_arguments *arguments = &call->arguments;
  call->problems = PyMem_Malloc((size_t)arguments->count * sizeof *call->problems);
  if (!call->problems) {
    PyErr_NoMemory();
    return false;
  }
  if (!tensor_reader_open(&call->reader) ||
      !problems_fill(arguments, &call->reader, &call->options, call->problems) ||
      !torch_check_modes())
    return false;

  const int gpu = tensor_reader_gpu(&call->reader);
  call->context = context_for(gpu);
  if (!call->context) return false;
  call->outputs = arguments->out ? PySequence_List(arguments->out)
                                 : outputs_create(call->problems, arguments->count,
                                                  call->options.out_dtype, gpu);
  return call->outputs != NULL;
}

static PyObject *run(const gemm_call *call) {
  const int gpu = tensor_reader_gpu(&call->reader);
  covey_stream stream = NULL;
  if (gpu >= 0 && torch.exchange->current_stream(DLPACK_CUDA, gpu, &stream) != 0) return NULL;

  /* A GPU launch can block too, when the stream's queue is full. */
  PyThreadState *thread = PyEval_SaveThread();
  const covey_status status =
      covey_gemm(call->context, &call->options, call->problems, call->arguments.count, stream);
  PyEval_RestoreThread(thread);
  if (!check_status(status)) return NULL;

  if (call->arguments.out) {
    PyObject *none = PyObject_CallFunctionObjArgs(torch.increment_version, call->outputs, NULL);
    if (!none) return NULL;
    Py_DECREF(none);
  }
  return Py_NewRef(call->outputs);
}

static PyObject *name_kernels(const gemm_call *call) {
  const Py_ssize_t count = call->arguments.count;
  const char **names = (const char **)PyMem_Malloc((size_t)count * sizeof *names);
  if (!names) return PyErr_NoMemory();
  const covey_status status =
      covey_gemm_explain(call->context, &call->options, call->problems, count, names);
  PyObject *list = check_status(status) ? PyList_New(count) : NULL;
  for (Py_ssize_t i = 0; list && i < count; i++) {
    PyObject *name = PyUnicode_InternFromString(names[i]);
    if (!name || PyList_SetItem(list, i, name) != 0) Py_CLEAR(list);
  }
  PyMem_Free((void *)names);
  return list;
}

static PyObject *with_call(PyObject *const *values, Py_ssize_t value_count,
                           PyObject *(*finish)(const gemm_call *)) {
  gemm_call call = {0};
  PyObject *result = NULL;
  if (torch_load() && arguments_parse(values, value_count, &call.arguments)) {
    if (call.arguments.count == 0)
      result = PyList_New(0);
    else if (prepare(&call))
      result = finish(&call);
  }
  Py_XDECREF(call.outputs);
  PyMem_Free(call.problems);
  tensor_reader_close(&call.reader);
  arguments_release(&call.arguments);
  return result;
}

PyObject *python_gemm(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, run);
}

PyObject *python_explain(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, name_kernels);
}
