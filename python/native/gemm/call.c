#include "native/gemm/call.h"

#include "native/core/arrays.h"
#include "native/core/contexts.h"
#include "native/core/outputs.h"
#include "native/gemm/problems.h"

/* The library checks this too, but only after each tensor would have been read, or allocated. */
static bool check_plan_length(Py_ssize_t count) {
  if (count <= COVEY_MAX_RESIDENT_PROBLEMS) return true;
  PyErr_Format(PyExc_ValueError, "A has length %zd; a plan holds at most %lld problems", count,
               (long long)COVEY_MAX_RESIDENT_PROBLEMS);
  return false;
}

bool call_check(PyObject *const *values, Py_ssize_t value_count, tensor_use use, gemm_call *call) {
  *call = (gemm_call){.gpu = -1};
  if (!gemm_arguments_parse(values, value_count, &call->arguments)) return false;
  if (call->arguments.count == 0) return true;
  if (use == USE_IN_PLAN && !check_plan_length(call->arguments.count)) return false;
  call->problems = PyMem_Malloc((size_t)call->arguments.count * sizeof *call->problems);
  if (!call->problems) {
    PyErr_NoMemory();
    return false;
  }
  return tensor_reader_open(&call->reader, use, PyTuple_GetItem(call->arguments.a, 0), "A[0]") &&
         problems_fill(&call->arguments, &call->reader, &call->options, call->problems);
}

static bool find_context(gemm_call *call) {
  call->gpu = tensor_reader_gpu(&call->reader);
  call->context = context_for(call->gpu);
  return call->context &&
         ((call->arguments.flags & FLAG_TRUE_F32) || torch_follow_tf32(call->gpu, &call->options));
}

static PyObject *find_outputs(const gemm_call *call) {
  const gemm_arguments *given = &call->arguments;
  if (given->count == 0) return PyList_New(0);
  if (given->out) return PySequence_List(given->out);
  if (call->reader.reads_arrays)
    return arrays_create(call->problems, given->count, call->options.out_dtype);
  const output_form form = {call->options.out_dtype, call->gpu, given->shares_storage,
                            given->by_columns};
  return outputs_create(call->problems, given->count, form);
}

bool call_prepare(PyObject *const *values, Py_ssize_t value_count, tensor_use use,
                  gemm_call *call) {
  if (!call_check(values, value_count, use, call)) return false;
  if (call->arguments.count > 0 && !find_context(call)) return false;
  call->options.fresh_outputs = !call->arguments.out;
  call->outputs = find_outputs(call);
  return call->outputs != NULL;
}

void call_release(gemm_call *call) {
  Py_XDECREF(call->outputs);
  PyMem_Free(call->problems);
  tensor_reader_close(&call->reader);
  gemm_arguments_release(&call->arguments);
}

PyObject *list_of_names(const char *const *names, Py_ssize_t count) {
  PyObject *list = PyList_New(count);
  for (Py_ssize_t i = 0; list && i < count; i++) {
    PyObject *name = PyUnicode_InternFromString(names[i]);
    if (!name || PyList_SetItem(list, i, name) != 0) Py_CLEAR(list);
  }
  return list;
}
