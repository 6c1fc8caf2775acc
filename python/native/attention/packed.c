/* covey.varlen_attention, and its backward pass. */
#include "native/attention/attention.h"

#include "native/attention/gradients.h"
#include "native/core/launch.h"

enum { PACKED_CU_Q = ATTENTION_SHARED_COUNT, PACKED_CU_K, PACKED_SEQUSED_K, PACKED_VALUE_COUNT };

typedef struct packed_call {
  attention_call shared;
  PyObject *given_out; /* Borrowed, or null. */
  covey_varlen_problem problem;
  matrix out, lse;
} packed_call;

/* Reads a vector with an entry for each sequence, and `extra` more. */
static bool read_indices(packed_call *call, PyObject *tensor, const char *name, int64_t extra,
                         covey_indices *indices) {
  offset_list list;
  if (!tensor_read_offsets(&call->shared.reader, tensor, name, &list)) return false;
  *indices = (covey_indices){list.data, list.type};
  const long long sequences = call->problem.sequences;
  if (sequences == UNKNOWN_SIDE || !sides_differ(list.length, sequences + extra)) return true;
  PyErr_Format(PyExc_ValueError, "%s has length %lld, but cu_q's %lld sequences need %lld", name,
               (long long)list.length, sequences, sequences + extra);
  return false;
}

static bool fill_offsets(packed_call *call, PyObject *const *values) {
  covey_varlen_problem *problem = &call->problem;
  offset_list cu_q;
  if (!tensor_read_offsets(&call->shared.reader, values[PACKED_CU_Q], "cu_q", &cu_q)) return false;
  if (cu_q.length == 0) {
    PyErr_SetString(PyExc_ValueError,
                    "cu_q is empty; it needs one entry more than there are sequences");
    return false;
  }
  problem->sequences = cu_q.length == UNKNOWN_SIDE ? UNKNOWN_SIDE : cu_q.length - 1;
  problem->q_offsets = (covey_indices){cu_q.data, cu_q.type};
  return read_indices(call, values[PACKED_CU_K], "cu_k", 1, &problem->k_offsets) &&
         (values[PACKED_SEQUSED_K] == Py_None ||
          read_indices(call, values[PACKED_SEQUSED_K], "seqused_k", 0, &problem->used_keys));
}

static bool fill_problem(packed_call *call, PyObject *const *values, tensor_use use) {
  call->given_out = values[ATTENTION_OUT] == Py_None ? NULL : values[ATTENTION_OUT];
  call->problem.size = sizeof call->problem;
  const attention_operands given = {values[ATTENTION_Q], values[ATTENTION_K], values[ATTENTION_V],
                                    call->given_out, NOT_IN_A_LIST};
  if (!tensor_reader_open(&call->shared.reader, use, given.q, "q") ||
      !attention_problem_fill(&call->shared, given, &call->problem.whole, &call->out))
    return false;
  call->lse = attention_lse_layout(&call->shared, &call->problem.whole);
  return fill_offsets(call, values);
}

static bool launch(packed_call *call) {
  const tensor_reader *reader = &call->shared.reader;
  attention_set_outputs(&call->problem.whole, &call->out, &call->lse);
  launch_site site;
  if (!launch_begin(tensor_reader_gpu(reader), &site)) return false;
  const covey_status status =
      covey_varlen_attention(site.context, &call->shared.options, &call->problem, site.stream);
  return launch_end(&site, status) &&
         (!call->given_out || reader->reads_arrays || torch_increment_version(call->given_out));
}

static PyObject *run(packed_call *call) {
  const tensor_reader *reader = &call->shared.reader;
  PyObject *out = call->given_out ? Py_NewRef(call->given_out) : tensor_create(reader, &call->out);
  if (!out) return NULL;
  PyObject *lse = call->shared.returns_lse ? tensor_create(reader, &call->lse) : NULL;
  const bool ok = (lse || !call->shared.returns_lse) && launch(call);
  PyObject *result = ok ? attention_result(out, lse) : NULL;
  Py_DECREF(out);
  Py_XDECREF(lse);
  return result;
}

static PyObject *with_call(PyObject *const *values, Py_ssize_t value_count, tensor_use use) {
  packed_call call = {0};
  PyObject *result = NULL;
  if (attention_parse(values, value_count, PACKED_VALUE_COUNT, &call.shared) &&
      fill_problem(&call, values, use))
    result = use == USE_SHAPES ? Py_NewRef(Py_True) : run(&call);
  return tensor_reader_finish(&call.shared.reader, result);
}

PyObject *python_varlen_attention(PyObject *module, PyObject *const *values,
                                  Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, USE_OR_HAND_OVER);
}

PyObject *python_compute_varlen(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, USE_DIRECTLY);
}

PyObject *python_check_varlen(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, USE_SHAPES);
}

static bool launch_backward(const packed_call *call, const covey_attention_gradients *gradients) {
  covey_attention_options options = call->shared.options;
  options.fresh_outputs = 1;
  launch_site site;
  if (!launch_begin(tensor_reader_gpu(&call->shared.reader), &site)) return false;
  const covey_status status = covey_varlen_attention_backward(
      site.context, &options, &call->problem, gradients, site.stream);
  return launch_end(&site, status);
}

static PyObject *run_backward(packed_call *call, PyObject *const *given) {
  covey_attention_gradients gradients;
  matrix layouts[GRADIENT_COUNT];
  if (!attention_gradients_fill(&call->shared, given, NOT_IN_A_LIST, &call->out,
                                &call->problem.whole, &gradients, layouts))
    return NULL;
  PyObject *result = PyTuple_New(GRADIENT_COUNT);
  for (int i = 0; result && i < GRADIENT_COUNT; i++) {
    PyObject *gradient = tensor_create(&call->shared.reader, &layouts[i]);
    if (!gradient || PyTuple_SetItem(result, i, gradient) != 0) Py_CLEAR(result);
  }
  attention_set_gradients(&gradients, layouts);
  if (result && !launch_backward(call, &gradients)) Py_CLEAR(result);
  return result;
}

PyObject *python_varlen_gradients(PyObject *module, PyObject *const *values,
                                  Py_ssize_t value_count) {
  (void)module;
  packed_call call = {0};
  PyObject *result = NULL;
  if (attention_parse(values, value_count, PACKED_VALUE_COUNT + BACKWARD_COUNT, &call.shared) &&
      torch_load() && torch_follow_determinism(&call.shared.options) &&
      fill_problem(&call, values, USE_DIRECTLY))
    result = run_backward(&call, values + PACKED_VALUE_COUNT);
  tensor_reader_close(&call.shared.reader);
  return result;
}
