/* covey.attention. */
#include "attention.h"

#include "arguments.h"
#include "arrays.h"
#include "attention_problem.h"
#include "contexts.h"
#include "outputs.h"

enum { LIST_SEPARATE_OUTPUTS = ATTENTION_SHARED_COUNT, LIST_VALUE_COUNT };

typedef struct list_call {
  attention_call shared;
  Py_ssize_t count;
  PyObject *q, *k, *v, *out; /* Tuples, which keep the tensors alive. out may be null. */
  bool separate_outputs;
  covey_attention_problem *problems;
  matrix *outs, *lses;
} list_call;

static bool parse(PyObject *const *values, Py_ssize_t value_count, list_call *call) {
  if (!attention_parse(values, value_count, LIST_VALUE_COUNT, &call->shared) ||
      !arguments_snapshot(values[ATTENTION_Q], "Q", "Q", -1, &call->q))
    return false;
  call->count = PyTuple_Size(call->q);
  call->separate_outputs = values[LIST_SEPARATE_OUTPUTS] == Py_True;
  return arguments_snapshot(values[ATTENTION_K], "K", "Q", call->count, &call->k) &&
         arguments_snapshot(values[ATTENTION_V], "V", "Q", call->count, &call->v) &&
         (values[ATTENTION_OUT] == Py_None ||
          arguments_snapshot(values[ATTENTION_OUT], "out", "Q", call->count, &call->out));
}

static bool fill_problems(list_call *call, tensor_use use) {
  if (call->count == 0) return true;
  if (!tensor_reader_open(&call->shared.reader, use, PyTuple_GetItem(call->q, 0), "Q[0]"))
    return false;
  call->problems = PyMem_Malloc((size_t)call->count * sizeof *call->problems);
  call->outs = PyMem_Malloc(2 * (size_t)call->count * sizeof *call->outs);
  if (!call->problems || !call->outs) {
    PyErr_NoMemory();
    return false;
  }
  call->lses = call->outs + call->count;
  for (Py_ssize_t i = 0; i < call->count; i++) {
    const attention_operands given = {PyTuple_GetItem(call->q, i), PyTuple_GetItem(call->k, i),
                                      PyTuple_GetItem(call->v, i),
                                      call->out ? PyTuple_GetItem(call->out, i) : NULL, i};
    if (!attention_problem_fill(&call->shared, given, &call->problems[i], &call->outs[i]))
      return false;
    call->lses[i] = attention_lse_layout(&call->shared, &call->problems[i]);
  }
  return true;
}

static PyObject *create(const list_call *call, matrix *layouts) {
  const tensor_reader *reader = &call->shared.reader;
  if (call->count == 0) return PyList_New(0);
  if (reader->reads_arrays) return arrays_create_as(layouts, call->count);
  const output_form form = {layouts[0].dtype, tensor_reader_gpu(reader), call->separate_outputs,
                            NULL};
  return outputs_create_as(layouts, call->count, form);
}

static bool launch(const list_call *call) {
  if (call->count == 0) return true;
  const tensor_reader *reader = &call->shared.reader;
  const int gpu = tensor_reader_gpu(reader);
  covey_context *context = context_for(gpu);
  covey_stream stream = NULL;
  if (!context || !torch_current_stream(gpu, &stream)) return false;
  for (Py_ssize_t i = 0; i < call->count; i++)
    attention_set_outputs(&call->problems[i], &call->outs[i], &call->lses[i]);

  PyThreadState *thread = PyEval_SaveThread();
  const covey_status status =
      covey_attention(context, &call->shared.options, call->problems, call->count, stream);
  PyEval_RestoreThread(thread);
  return check_status(status) &&
         (!call->out || reader->reads_arrays || torch_increment_version(call->out));
}

static PyObject *run(const list_call *call) {
  PyObject *out = call->out ? PySequence_List(call->out) : create(call, call->outs);
  if (!out) return NULL;
  PyObject *lse = call->shared.returns_lse ? create(call, call->lses) : NULL;
  const bool ok = (lse || !call->shared.returns_lse) && launch(call);
  PyObject *result = ok ? attention_result(out, lse) : NULL;
  Py_DECREF(out);
  Py_XDECREF(lse);
  return result;
}

static PyObject *with_call(PyObject *const *values, Py_ssize_t value_count, tensor_use use) {
  list_call call = {0};
  PyObject *result = NULL;
  if (parse(values, value_count, &call) && fill_problems(&call, use))
    result = use == USE_SHAPES ? Py_NewRef(Py_True) : run(&call);
  else if (call.shared.reader.hands_over)
    result = Py_NewRef(Py_None);
  PyMem_Free(call.problems);
  PyMem_Free(call.outs);
  tensor_reader_close(&call.shared.reader);
  Py_XDECREF(call.q);
  Py_XDECREF(call.k);
  Py_XDECREF(call.v);
  Py_XDECREF(call.out);
  return result;
}

PyObject *python_attention(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, USE_OR_HAND_OVER);
}

PyObject *python_compute_attention(PyObject *module, PyObject *const *values,
                                   Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, USE_DIRECTLY);
}

PyObject *python_check_attention(PyObject *module, PyObject *const *values,
                                 Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, USE_SHAPES);
}
