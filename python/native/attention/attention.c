/* The functions behind covey.attention, varlen_attention, batched_attention and
 * scaled_dot_product_attention, and their backward passes. */
#include "native/attention/options.h"
#include "native/attention/records.h"
#include "native/core/arguments.h"
#include "native/core/contexts.h"
#include "native/operations.h"

/* ---- Arguments ------------------------------------------------------------------------------- */

/* A function takes the options, the leading values, its form's own, the shared values and the seed.
 * A list adds share_storage. A backward pass takes all that, with the saved result as out, and then
 * its own. */
static const int leading_values[] = {COVEY_ATTENTION_OUT, COVEY_ATTENTION_Q, COVEY_ATTENTION_K,
                                     COVEY_ATTENTION_V};
static const int list_values[] = {COVEY_ATTENTION_BIAS};
static const int packed_values[] = {COVEY_ATTENTION_Q_OFFSETS, COVEY_ATTENTION_K_OFFSETS,
                                    COVEY_ATTENTION_USED_KEYS};
static const int paged_values[] = {COVEY_ATTENTION_Q_OFFSETS, COVEY_ATTENTION_USED_KEYS,
                                   COVEY_ATTENTION_PAGE_TABLE, COVEY_ATTENTION_FIRST_SLOTS};
static const int batched_values[] = {COVEY_ATTENTION_KEY_MASK, COVEY_ATTENTION_BIAS};
static const int shared_values[] = {COVEY_ATTENTION_SINKS, COVEY_ATTENTION_SLOPES};
static const int backward_values[] = {COVEY_ATTENTION_LSE,    COVEY_ATTENTION_D_OUT,
                                      COVEY_ATTENTION_D_LSE,  COVEY_ATTENTION_REMAINDER,
                                      COVEY_ATTENTION_D_BIAS, COVEY_ATTENTION_D_SINKS};

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

/* Whether None may stand for an operand: for one that the pass can do without, or can make. */
ROW_FUNCTION bool may_be_none(int which, int pass) {
  const covey_operand_row *row = &table->operands[which];
  return (row->optional_for | row->writers) & (pass | COVEY_IS_PACKED | COVEY_IS_BATCHED);
}

/* Sorts a run of values by operand, and returns its end. */
ROW_FUNCTION PyObject *const *take(PyObject *const *values, const int *operands, int count,
                                   int pass, PyObject **given) {
  COVEY_UNROLLED for (int i = 0; i < count; i++) {
    if (values[i] != Py_None || !may_be_none(operands[i], pass)) given[operands[i]] = values[i];
  }
  return values + count;
}

ROW_FUNCTION bool snapshot_lists(attention_call *call, PyObject *const *lists,
                                 PyObject *share_storage) {
  if (!arguments_snapshot(lists[COVEY_ATTENTION_Q], "Q", "Q", -1, &call->given[COVEY_ATTENTION_Q]))
    return false;
  call->count = PyTuple_Size(call->given[COVEY_ATTENTION_Q]);
  if (!arguments_parse_switch(share_storage, "share_storage", &call->shares_storage)) return false;
  for (int which = COVEY_ATTENTION_Q + 1; which < COVEY_BACKWARD_OPERANDS; which++) {
    if (!lists[which]) continue;
    if (is_shared(which))
      call->given[which] = Py_NewRef(lists[which]);
    else if (!arguments_snapshot(lists[which], covey_python_name(&table->operands[which].names, 0),
                                 "Q", call->count, &call->given[which]))
      return false;
  }
  return true;
}

ROW_FUNCTION bool parse(PyObject *const *values, Py_ssize_t value_count, const int *own_values,
                        int own_count, attention_call *call) {
  const int pass = call->pass, is_list = call->form == FORM_LIST;
  const int backward_count = pass == COVEY_IS_BACKWARD ? LENGTH(backward_values) : 0;
  if (!arguments_check_count(value_count, 1 + LENGTH(leading_values) + own_count +
                                              LENGTH(shared_values) + 1 + is_list +
                                              backward_count) ||
      !attention_parse_options(values[0], call))
    return false;
  PyObject *lists[COVEY_ATTENTION_OPERANDS] = {0}, **given = is_list ? lists : call->given;
  values = take(values + 1, leading_values, LENGTH(leading_values), pass, given);
  values = take(values, own_values, own_count, pass, given);
  values = take(values, shared_values, LENGTH(shared_values), pass, given);
  if (values[0] != Py_None) call->seed = values[0];
  if (backward_count)
    take(values + 1 + is_list, backward_values, LENGTH(backward_values), pass, given);
  call->options.fresh_outputs = pass == COVEY_IS_BACKWARD || !given[COVEY_ATTENTION_OUT];
  return !is_list || snapshot_lists(call, lists, values[1]);
}

/* ---- Running --------------------------------------------------------------------------------- */

static covey_status call_library(const attention_call *call, const launch_site *site) {
  const covey_attention_options *options = &call->options;
  const covey_attention_gradients *gradients = call->gradients;
  covey_context *context = site->context;
  covey_stream stream = site->stream;
  const bool is_forward = call->pass == COVEY_IS_FORWARD;
  if (call->form == FORM_PACKED) {
    return is_forward
               ? covey_varlen_attention(context, options, call->packed, stream)
               : covey_varlen_attention_backward(context, options, call->packed, gradients, stream);
  }
  if (call->form == FORM_BATCHED) {
    return is_forward
               ? covey_batched_attention(context, options, call->batch, stream)
               : covey_batched_attention_backward(context, options, call->batch, gradients, stream);
  }
  return is_forward ? covey_attention(context, options, call->problems, call->count, stream)
                    : covey_attention_backward(context, options, call->problems, gradients,
                                               call->count, stream);
}

static bool launch(const attention_call *call) {
  if (call->count == 0) return true;
  launch_site site;
  if (!launch_begin(tensor_reader_gpu(&call->tensors), &site) ||
      !launch_end(&site, call_library(call, &site)))
    return false;
  return call->options.fresh_outputs ||
         tensor_note_written(&call->tensors, call->given[COVEY_ATTENTION_OUT]);
}

/* A new tensor with its sides in the caller's order. */
static PyObject *create(const attention_call *call, matrix *layout) {
  matrix as_given = call->heads_first && layout->ndim == 4 ? matrix_rows_first(*layout) : *layout;
  PyObject *made = tensor_create(&call->tensors, &as_given);
  layout->data = as_given.data;
  return made;
}

/* A new reference to a tensor or a list of them: the caller's, or else new ones. */
ROW_FUNCTION PyObject *find_result(const attention_call *call, int which, matrix *layouts) {
  const bool is_list = call->form == FORM_LIST;
  PyObject *given = call->given[which];
  if (given) return is_list ? PySequence_List(given) : Py_NewRef(given);
  PyObject *made = is_list
                       ? tensors_create(&call->tensors, layouts, call->count, call->shares_storage)
                       : create(call, layouts);
  for (Py_ssize_t i = 0; made && i < call->count; i++) store(call, which, &layouts[i], i);
  return made;
}

/* Only a bias of floats can make a backward pass need the remainder of lse. */
static int count_results(const attention_call *call) {
  if (call->pass == COVEY_IS_BACKWARD) return MOST_RESULTS;
  if (!call->returns_lse) return 1;
  return call->is_saved && call->options.bias_dtype ? MOST_RESULTS : 2;
}

/* Gives the one result, or a tuple of several. */
ROW_FUNCTION PyObject *run(const attention_call *call, int pass) {
  PyObject *results[MOST_RESULTS] = {0};
  const int count = count_results(call);
  bool ok = true;
  COVEY_UNROLLED for (int at = 0; at < MOST_RESULTS; at++) {
    if (!ok || at >= count) break;
    results[at] = find_result(call, result_of(pass, at), call->layouts + at * call->count);
    ok = results[at] != NULL;
  }
  ok = ok && launch(call);
  if (ok && count == 1) return results[0];
  PyObject *all = ok ? PyTuple_New(count) : NULL;
  for (int at = 0; at < count; at++) {
    if (all)
      PyTuple_SetItem(all, at, results[at]);
    else
      Py_XDECREF(results[at]);
  }
  return all;
}

static PyObject *finish(attention_call *call, tensor_use use) {
  if (call->pass == COVEY_IS_BACKWARD &&
      !(torch_load() && torch_follow_determinism(&call->options)))
    return NULL;
  if (!attention_fill_records(call, use)) return NULL;
  if (use == USE_SHAPES) return Py_NewRef(Py_True);
  return call->pass == COVEY_IS_FORWARD ? run(call, COVEY_IS_FORWARD)
                                        : run(call, COVEY_IS_BACKWARD);
}

/* ---- The three forms ------------------------------------------------------------------------- */

static bool allocate_records(attention_call *call) {
  const size_t count = (size_t)call->count;
  const bool is_backward = call->pass == COVEY_IS_BACKWARD;
  const size_t results = is_backward || call->returns_lse ? MOST_RESULTS : 1;
  call->problems = PyMem_Malloc(count * sizeof *call->problems);
  call->layouts = PyMem_Malloc(results * count * sizeof *call->layouts);
  if (is_backward) call->gradients = PyMem_Malloc(count * sizeof *call->gradients);
  if (call->problems && call->layouts && (call->gradients || !is_backward)) return true;
  PyErr_NoMemory();
  return false;
}

static PyObject *with_list(PyObject *const *values, Py_ssize_t value_count, tensor_use use,
                           int pass) {
  attention_call call = {.pass = pass, .form = FORM_LIST};
  const bool ok = parse(values, value_count, list_values, LENGTH(list_values), &call) &&
                  allocate_records(&call);
  PyObject *result = tensor_reader_finish(&call.tensors, ok ? finish(&call, use) : NULL);
  PyMem_Free(call.problems);
  PyMem_Free(call.gradients);
  PyMem_Free(call.layouts);
  for (int which = 0; which < COVEY_BACKWARD_OPERANDS; which++) Py_XDECREF(call.given[which]);
  return result;
}

static PyObject *with_packed(PyObject *const *values, Py_ssize_t value_count, tensor_use use,
                             int pass, bool is_paged) {
  covey_varlen_problem packed = {.size = sizeof packed};
  covey_attention_gradients gradients;
  matrix layouts[MOST_RESULTS];
  attention_call call = {.pass = pass,
                         .form = FORM_PACKED,
                         .is_paged = is_paged,
                         .count = 1,
                         .problems = &packed.whole,
                         .gradients = &gradients,
                         .layouts = layouts,
                         .packed = &packed};
  const bool ok = is_paged
                      ? parse(values, value_count, paged_values, LENGTH(paged_values), &call)
                      : parse(values, value_count, packed_values, LENGTH(packed_values), &call);
  return tensor_reader_finish(&call.tensors, ok ? finish(&call, use) : NULL);
}

typedef struct batch_records {
  covey_batched_problem batch;
  covey_attention_gradients gradients;
  matrix layouts[MOST_RESULTS];
} batch_records;

static attention_call batched_call(batch_records *records, int pass) {
  records->batch = (covey_batched_problem){.size = sizeof records->batch};
  return (attention_call){.pass = pass,
                          .form = FORM_BATCHED,
                          .count = 1,
                          .problems = &records->batch.first,
                          .gradients = &records->gradients,
                          .layouts = records->layouts,
                          .batch = &records->batch};
}

static PyObject *with_batch(PyObject *const *values, Py_ssize_t value_count, tensor_use use,
                            int pass) {
  batch_records records;
  attention_call call = batched_call(&records, pass);
  const bool ok = parse(values, value_count, batched_values, LENGTH(batched_values), &call);
  return tensor_reader_finish(&call.tensors, ok ? finish(&call, use) : NULL);
}

/* ---- torch's signature ----------------------------------------------------------------------- */

/* Where torch takes less than a batch does. */
static bool torch_would_take(const attention_call *call, PyObject *enable_gqa) {
  const covey_attention_problem *p = call->problems;
  const covey_dtype bias = call->options.bias_dtype;
  return !call->tensors.reads_arrays && PyBool_Check(enable_gqa) &&
         (enable_gqa == Py_True || p->kv_heads == p->heads || p->kv_heads == 1) &&
         (!bias || bias == COVEY_F32 || bias == call->options.dtype);
}

/* Takes a batch's values and enable_gqa. It hands over whatever is no sound batch: Python then
 * broadcasts it, or refuses it by torch's names. */
static PyObject *with_torchs_rules(PyObject *const *values, Py_ssize_t value_count,
                                   tensor_use use) {
  batch_records records;
  attention_call call = batched_call(&records, COVEY_IS_FORWARD);
  if (parse(values, value_count - 1, batched_values, LENGTH(batched_values), &call) &&
      attention_fill_records(&call, use) && torch_would_take(&call, values[value_count - 1]))
    return tensor_reader_finish(&call.tensors, run(&call, COVEY_IS_FORWARD));
  if (PyErr_Occurred() &&
      (PyErr_ExceptionMatches(PyExc_TypeError) || PyErr_ExceptionMatches(PyExc_ValueError)))
    PyErr_Clear();
  call.tensors.hands_over = !PyErr_Occurred();
  return tensor_reader_finish(&call.tensors, NULL);
}

DEFINE_ENTRY(attention, with_list, USE_OR_HAND_OVER, COVEY_IS_FORWARD)
DEFINE_ENTRY(compute_attention, with_list, USE_DIRECTLY, COVEY_IS_FORWARD)
DEFINE_ENTRY(check_attention, with_list, USE_SHAPES, COVEY_IS_FORWARD)
DEFINE_ENTRY(attention_gradients, with_list, USE_DIRECTLY, COVEY_IS_BACKWARD)
DEFINE_ENTRY(varlen_attention, with_packed, USE_OR_HAND_OVER, COVEY_IS_FORWARD, false)
DEFINE_ENTRY(compute_varlen, with_packed, USE_DIRECTLY, COVEY_IS_FORWARD, false)
DEFINE_ENTRY(check_varlen, with_packed, USE_SHAPES, COVEY_IS_FORWARD, false)
DEFINE_ENTRY(varlen_gradients, with_packed, USE_DIRECTLY, COVEY_IS_BACKWARD, false)
DEFINE_ENTRY(paged_attention, with_packed, USE_OR_HAND_OVER, COVEY_IS_FORWARD, true)
DEFINE_ENTRY(compute_paged, with_packed, USE_DIRECTLY, COVEY_IS_FORWARD, true)
DEFINE_ENTRY(check_paged, with_packed, USE_SHAPES, COVEY_IS_FORWARD, true)
DEFINE_ENTRY(batched_attention, with_batch, USE_OR_HAND_OVER, COVEY_IS_FORWARD)
DEFINE_ENTRY(compute_batched, with_batch, USE_DIRECTLY, COVEY_IS_FORWARD)
DEFINE_ENTRY(check_batched, with_batch, USE_SHAPES, COVEY_IS_FORWARD)
DEFINE_ENTRY(batched_gradients, with_batch, USE_DIRECTLY, COVEY_IS_BACKWARD)
DEFINE_ENTRY(scaled_dot_product_attention, with_torchs_rules, USE_OR_HAND_OVER)

bool attention_add_to(PyObject *module) {
  static PyMethodDef functions[] = {
      {"attention", FASTCALL(attention), "As gemm, for covey.attention."},
      {"compute_attention", FASTCALL(compute_attention), "As compute, for covey.attention."},
      {"check_attention", FASTCALL(check_attention), "As check, for covey.attention."},
      {"attention_gradients", FASTCALL(attention_gradients), "The backward pass of a list."},
      {"varlen_attention", FASTCALL(varlen_attention), "As gemm, for packed attention."},
      {"compute_varlen", FASTCALL(compute_varlen), "As compute, for packed attention."},
      {"check_varlen", FASTCALL(check_varlen), "As check, for packed attention."},
      {"varlen_gradients", FASTCALL(varlen_gradients), "The backward pass of a packed call."},
      {"paged_attention", FASTCALL(paged_attention), "As gemm, for paged attention."},
      {"compute_paged", FASTCALL(compute_paged), "As compute, for paged attention."},
      {"check_paged", FASTCALL(check_paged), "As check, for paged attention."},
      {"batched_attention", FASTCALL(batched_attention), "As gemm, for a batch of attentions."},
      {"compute_batched", FASTCALL(compute_batched), "As compute, for a batch of attentions."},
      {"check_batched", FASTCALL(check_batched), "As check, for a batch of attentions."},
      {"batched_gradients", FASTCALL(batched_gradients), "The backward pass of a batch."},
      {"scaled_dot_product_attention", FASTCALL(scaled_dot_product_attention),
       "As batched_attention, under torch's rules."},
      {0}};
  return PyModule_AddFunctions(module, functions) == 0;
}
