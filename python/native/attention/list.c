/* covey.attention, and its backward pass. */
#include "native/attention/attention.h"

#include "native/attention/gradients.h"
#include "native/core/arguments.h"
#include "native/core/arrays.h"
#include "native/core/launch.h"
#include "native/core/outputs.h"

enum { LIST_SHARE_STORAGE = ATTENTION_SHARED_COUNT, LIST_VALUE_COUNT };

typedef struct list_call {
  attention_call shared;
  Py_ssize_t count;
  PyObject *q, *k, *v, *out; /* Tuples, which keep the tensors alive. out may be null. */
  bool shares_storage;
  covey_attention_problem *problems;
  matrix *outs, *lses;
} list_call;

static bool parse(PyObject *const *values, Py_ssize_t value_count, Py_ssize_t wanted_count,
                  list_call *call) {
  if (!attention_parse(values, value_count, wanted_count, &call->shared) ||
      !arguments_snapshot(values[ATTENTION_Q], "Q", "Q", -1, &call->q))
    return false;
  call->count = PyTuple_Size(call->q);
  return arguments_parse_switch(values[LIST_SHARE_STORAGE], "share_storage",
                                &call->shares_storage) &&
         arguments_snapshot(values[ATTENTION_K], "K", "Q", call->count, &call->k) &&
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
  const output_form form = {layouts[0].dtype, tensor_reader_gpu(reader), call->shares_storage,
                            NULL};
  return outputs_create_as(layouts, call->count, form);
}

static bool launch(const list_call *call) {
  if (call->count == 0) return true;
  const tensor_reader *reader = &call->shared.reader;
  for (Py_ssize_t i = 0; i < call->count; i++)
    attention_set_outputs(&call->problems[i], &call->outs[i], &call->lses[i]);
  launch_site site;
  if (!launch_begin(tensor_reader_gpu(reader), &site)) return false;
  const covey_status status = covey_attention(site.context, &call->shared.options, call->problems,
                                              call->count, site.stream);
  return launch_end_of_lists(&site, status) &&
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

static void release(list_call *call) {
  PyMem_Free(call->problems);
  PyMem_Free(call->outs);
  tensor_reader_close(&call->shared.reader);
  Py_XDECREF(call->q);
  Py_XDECREF(call->k);
  Py_XDECREF(call->v);
  Py_XDECREF(call->out);
}

static PyObject *with_call(PyObject *const *values, Py_ssize_t value_count, tensor_use use) {
  list_call call = {0};
  PyObject *result = NULL;
  if (parse(values, value_count, LIST_VALUE_COUNT, &call) && fill_problems(&call, use))
    result = use == USE_SHAPES ? Py_NewRef(Py_True) : run(&call);
  else if (call.shared.reader.hands_over)
    result = Py_NewRef(Py_None);
  release(&call);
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

typedef struct backward_call {
  list_call forward;
  PyObject *given[BACKWARD_COUNT]; /* Tuples. */
  covey_attention_gradients *gradients;
  matrix *layouts; /* All of Q's gradients, then K's, then V's. */
} backward_call;

static bool fill_gradients(backward_call *call, PyObject *const *given) {
  static const char *const names[BACKWARD_COUNT] = {"lse", "d_out", "d_lse"};
  list_call *forward = &call->forward;
  const Py_ssize_t count = forward->count;
  for (int j = 0; j < BACKWARD_COUNT; j++)
    if (!arguments_snapshot(given[j], names[j], "Q", count, &call->given[j])) return false;
  call->gradients = PyMem_Malloc((size_t)count * sizeof *call->gradients);
  call->layouts = PyMem_Malloc(GRADIENT_COUNT * (size_t)count * sizeof *call->layouts);
  if (!call->gradients || !call->layouts) {
    PyErr_NoMemory();
    return false;
  }
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *own[BACKWARD_COUNT];
    matrix layouts[GRADIENT_COUNT];
    for (int j = 0; j < BACKWARD_COUNT; j++) own[j] = PyTuple_GetItem(call->given[j], i);
    if (!attention_gradients_fill(&forward->shared, own, i, &forward->outs[i],
                                  &forward->problems[i], &call->gradients[i], layouts))
      return false;
    for (int j = 0; j < GRADIENT_COUNT; j++) call->layouts[j * count + i] = layouts[j];
  }
  return true;
}

static bool launch_backward(const backward_call *call) {
  const list_call *forward = &call->forward;
  const Py_ssize_t count = forward->count;
  if (count == 0) return true;
  covey_attention_options options = forward->shared.options;
  options.fresh_outputs = 1;
  for (Py_ssize_t i = 0; i < count; i++) {
    const matrix own[] = {call->layouts[i], call->layouts[count + i], call->layouts[2 * count + i]};
    attention_set_gradients(&call->gradients[i], own);
  }
  launch_site site;
  if (!launch_begin(tensor_reader_gpu(&forward->shared.reader), &site)) return false;
  const covey_status status = covey_attention_backward(site.context, &options, forward->problems,
                                                       call->gradients, count, site.stream);
  return launch_end_of_lists(&site, status);
}

static PyObject *run_backward(const backward_call *call) {
  PyObject *result = PyTuple_New(GRADIENT_COUNT);
  for (int j = 0; result && j < GRADIENT_COUNT; j++) {
    PyObject *members = create(&call->forward, call->layouts + j * call->forward.count);
    if (!members || PyTuple_SetItem(result, j, members) != 0) Py_CLEAR(result);
  }
  if (result && !launch_backward(call)) Py_CLEAR(result);
  return result;
}

PyObject *python_attention_gradients(PyObject *module, PyObject *const *values,
                                     Py_ssize_t value_count) {
  (void)module;
  backward_call call = {0};
  PyObject *result = NULL;
  if (parse(values, value_count, LIST_VALUE_COUNT + BACKWARD_COUNT, &call.forward) &&
      torch_load() && torch_follow_determinism(&call.forward.shared.options) &&
      fill_problems(&call.forward, USE_DIRECTLY) &&
      fill_gradients(&call, values + LIST_VALUE_COUNT))
    result = run_backward(&call);
  for (int j = 0; j < BACKWARD_COUNT; j++) Py_XDECREF(call.given[j]);
  PyMem_Free(call.gradients);
  PyMem_Free(call.layouts);
  release(&call.forward);
  return result;
}
