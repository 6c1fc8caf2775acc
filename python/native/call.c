#include "call.h"

#include "contexts.h"
#include "outputs.h"
#include "problems.h"

static bool read_problems(gemm_call *call, tensor_use use) {
  call->problems = PyMem_Malloc((size_t)call->arguments.count * sizeof *call->problems);
  if (!call->problems) {
    PyErr_NoMemory();
    return false;
  }
  if (!tensor_reader_open(&call->reader, use) ||
      !problems_fill(&call->arguments, &call->reader, &call->options, call->problems) ||
      !torch_check_modes())
    return false;
  call->gpu = tensor_reader_gpu(&call->reader);
  call->context = context_for(call->gpu);
  return call->context != NULL;
}

bool call_prepare(PyObject *const *values, Py_ssize_t value_count, tensor_use use,
                  gemm_call *call) {
  *call = (gemm_call){.gpu = -1};
  if (!torch_load() || !arguments_parse(values, value_count, &call->arguments)) return false;
  const Py_ssize_t count = call->arguments.count;
  if (count > 0 && !read_problems(call, use)) return false;
  call->outputs = call->arguments.out
                      ? PySequence_List(call->arguments.out)
                      : outputs_create(call->problems, count, call->options.out_dtype, call->gpu);
  return call->outputs != NULL;
}

void call_release(gemm_call *call) {
  Py_XDECREF(call->outputs);
  PyMem_Free(call->problems);
  tensor_reader_close(&call->reader);
  arguments_release(&call->arguments);
}

PyObject *list_of_names(const char *const *names, Py_ssize_t count) {
  PyObject *list = PyList_New(count);
  for (Py_ssize_t i = 0; list && i < count; i++) {
    PyObject *name = PyUnicode_InternFromString(names[i]);
    if (!name || PyList_SetItem(list, i, name) != 0) Py_CLEAR(list);
  }
  return list;
}
