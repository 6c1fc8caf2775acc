/* covey.attention and covey.varlen_attention, and their backward passes. A packed batch is read as
 * one problem that is in no list. */
#include "native/core/arguments.h"
#include "native/core/contexts.h"
#include "native/core/operands.h"
#include "native/operations.h"

#include "attention/operands.h"

static const covey_operand_table *const table = &covey_attention_operands;

/* The order of Python's tuple. */
enum {
  OPTION_CAUSAL,
  OPTION_SCALE,
  OPTION_WINDOW,
  OPTION_SOFTCAP,
  OPTION_RETURN_LSE,
  OPTION_DETERMINISTIC,
  OPTION_COUNT
};

/* After the options come these. Then a list has share_storage, and a packed batch its own operands.
 * A backward pass takes all that, with the saved result as out, and then its own. */
static const int shared_values[] = {COVEY_ATTENTION_OUT, COVEY_ATTENTION_Q, COVEY_ATTENTION_K,
                                    COVEY_ATTENTION_V};
static const int packed_values[] = {COVEY_ATTENTION_Q_OFFSETS, COVEY_ATTENTION_K_OFFSETS,
                                    COVEY_ATTENTION_USED_KEYS};
static const int backward_values[] = {COVEY_ATTENTION_LSE, COVEY_ATTENTION_D_OUT,
                                      COVEY_ATTENTION_D_LSE};

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

typedef struct attention_call {
  int pass; /* COVEY_IS_FORWARD or COVEY_IS_BACKWARD. */
  bool is_packed, returns_lse, shares_storage;
  covey_attention_options options;
  tensor_reader tensors;
  /* Null if not given. A list has its own tuples, which keep the tensors alive. A packed batch
   * borrows the tensors themselves. */
  PyObject *given[COVEY_ATTENTION_OPERANDS];
  Py_ssize_t count;
  /* For each problem. */
  covey_attention_problem *problems;
  covey_attention_gradients *gradients;
  covey_varlen_problem *packed;
  matrix *layouts; /* Those of all problems' first output, then of their second, and so on. */
} attention_call;

/* ---- Arguments ------------------------------------------------------------------------------- */

static bool parse_causal(PyObject *value, covey_attention_options *options) {
  static const char wanted[] = "False, True, 'bottom_right' or 'top_left'";
  options->causal = value != Py_False;
  if (PyBool_Check(value)) return true;
  if (!PyUnicode_Check(value)) return refuse_type("causal", NOT_IN_A_LIST, wanted, value);
  if (PyUnicode_CompareWithASCIIString(value, "bottom_right") == 0) return true;
  options->anchor = COVEY_TOP_LEFT;
  if (PyUnicode_CompareWithASCIIString(value, "top_left") == 0) return true;
  PyErr_Format(PyExc_ValueError, "causal must be %s, not %R", wanted, value);
  return false;
}

static bool parse_scale(PyObject *value, covey_attention_options *options) {
  options->has_scale = value != Py_None;
  return value == Py_None || arguments_parse_real(value, "scale", NOT_IN_A_LIST,
                                                  "a real number or None", &options->scale);
}

/* The library counts the query's own place, which also turns -1 into its 0 for no limit. */
static bool parse_reach(PyObject *pair, Py_ssize_t side, int64_t *reach) {
  PyObject *value = PyTuple_GetItem(pair, side);
  Py_ssize_t keys = 0;
  if (!arguments_parse_integer(value, "window", side, &keys)) return false;
  *reach = keys >= COVEY_MAX_TOKENS ? 0 : keys + 1;
  if (keys >= -1) return true;
  PyErr_Format(PyExc_ValueError, "window[%zd] is %S; it must be 0 or more, or -1 for no limit",
               side, value);
  return false;
}

static bool parse_window(PyObject *value, covey_attention_options *options) {
  if (!is_list(value)) return refuse_type("window", NOT_IN_A_LIST, "a pair (left, right)", value);
  PyObject *pair = PySequence_Tuple(value);
  if (!pair) return false;
  const bool is_pair = PyTuple_Size(pair) == 2;
  if (!is_pair)
    PyErr_Format(PyExc_ValueError, "window must be a pair (left, right), not %R", value);
  const bool ok = is_pair && parse_reach(pair, 0, &options->window_left) &&
                  parse_reach(pair, 1, &options->window_right);
  Py_DECREF(pair);
  return ok;
}

static bool parse_options(PyObject *tuple, attention_call *call) {
  PyObject *values[OPTION_COUNT];
  if (!arguments_read_options(tuple, OPTION_COUNT, values)) return false;
  covey_attention_options *options = &call->options;
  options->size = sizeof *options;
  bool is_deterministic = false;
  const bool ok =
      parse_causal(values[OPTION_CAUSAL], options) && parse_scale(values[OPTION_SCALE], options) &&
      parse_window(values[OPTION_WINDOW], options) &&
      arguments_parse_real(values[OPTION_SOFTCAP], "softcap", NOT_IN_A_LIST, "a real number",
                           &options->softcap) &&
      arguments_parse_switch(values[OPTION_RETURN_LSE], "return_lse", &call->returns_lse) &&
      arguments_parse_switch(values[OPTION_DETERMINISTIC], "deterministic", &is_deterministic);
  options->deterministic = is_deterministic;
  return ok;
}

/* Whether None may stand for an operand: for one that the pass can do without, or can make. */
ROW_FUNCTION bool may_be_none(int which, int pass) {
  const covey_operand_row *row = &table->operands[which];
  return (row->optional_for | row->writers) & (pass | COVEY_IS_PACKED);
}

/* Sorts a run of values by operand, and returns its end. */
ROW_FUNCTION PyObject *const *take(PyObject *const *values, const int *operands, int count,
                                   int pass, PyObject **given) {
  COVEY_UNROLLED for (int i = 0; i < count; i++) {
    if (values[i] != Py_None || !may_be_none(operands[i], pass)) given[operands[i]] = values[i];
  }
  return values + count;
}

static bool snapshot_lists(attention_call *call, PyObject *const *lists, PyObject *share_storage) {
  if (!arguments_snapshot(lists[COVEY_ATTENTION_Q], "Q", "Q", -1, &call->given[COVEY_ATTENTION_Q]))
    return false;
  call->count = PyTuple_Size(call->given[COVEY_ATTENTION_Q]);
  if (!arguments_parse_switch(share_storage, "share_storage", &call->shares_storage)) return false;
  for (int which = COVEY_ATTENTION_Q + 1; which < COVEY_BACKWARD_OPERANDS; which++) {
    if (lists[which] &&
        !arguments_snapshot(lists[which], covey_python_name(&table->operands[which].names, 0), "Q",
                            call->count, &call->given[which]))
      return false;
  }
  return true;
}

static bool parse(PyObject *const *values, Py_ssize_t value_count, attention_call *call) {
  const int pass = call->pass, own_count = call->is_packed ? LENGTH(packed_values) : 1;
  const int backward_count = pass == COVEY_IS_BACKWARD ? LENGTH(backward_values) : 0;
  if (!arguments_check_count(value_count, 1 + LENGTH(shared_values) + own_count + backward_count) ||
      !parse_options(values[0], call))
    return false;
  PyObject *lists[COVEY_BACKWARD_OPERANDS] = {0}, **given = call->is_packed ? call->given : lists;
  PyObject *const *own = take(values + 1, shared_values, LENGTH(shared_values), pass, given);
  if (backward_count) take(own + own_count, backward_values, LENGTH(backward_values), pass, given);
  call->options.fresh_outputs = pass == COVEY_IS_BACKWARD || !given[COVEY_ATTENTION_OUT];
  if (!call->is_packed) return snapshot_lists(call, lists, own[0]);
  take(own, packed_values, LENGTH(packed_values), pass, call->given);
  call->count = 1;
  return true;
}

/* ---- The rule for shapes and dtypes ---------------------------------------------------------- */

/* One problem's tensor, borrowed. Null if it has none. */
ROW_FUNCTION PyObject *tensor_of(const attention_call *call, const operand_reader *reader,
                                 int which) {
  PyObject *given = call->given[which];
  if (!given || call->is_packed) return given;
  PyObject *member = PyTuple_GetItem(given, reader->index);
  return member == Py_None && (table->operands[which].optional_for & call->pass) ? NULL : member;
}

ROW_FUNCTION bool read_operand(operand_reader *reader, int which, PyObject *tensor) {
  return operand_read(reader, table, which, tensor) && operand_check_rank(reader, table, which) &&
         operand_match_dtype(reader, table, which);
}

static bool heads_divide(int64_t heads, int64_t kv_heads) {
  if (heads == 0 || heads == UNKNOWN_SIDE || kv_heads == UNKNOWN_SIDE) return true;
  return kv_heads > 0 && heads % kv_heads == 0;
}

/* What the table cannot say. q and v have all the sides between them. */
ROW_FUNCTION bool check_sides(const operand_reader *reader) {
  static const covey_side_row rows = {.limit = COVEY_MAX_ROWS,
                                      .limit_words = "for tokens times heads"};
  const int64_t *sides = reader->sides;
  if (!heads_divide(sides[COVEY_SIDE_HEADS], sides[COVEY_SIDE_KV_HEADS]))
    return FAIL(operand_refuse_shapes(reader, table, "the KV heads must divide the query heads",
                                      COVEY_ATTENTION_Q, COVEY_ATTENTION_K));
  return operand_check_limits(reader, table, COVEY_ATTENTION_Q) &&
         operand_check_limits(reader, table, COVEY_ATTENTION_V) &&
         (sides[COVEY_SIDE_QUERIES] * sides[COVEY_SIDE_HEADS] <= rows.limit ||
          FAIL(operand_refuse_limit(reader, table, COVEY_ATTENTION_Q, &rows)));
}

static bool fill_inputs(const attention_call *call, operand_reader *reader,
                        covey_attention_problem *problem) {
  bool is_read[COVEY_FORWARD_OPERANDS];
  COVEY_UNROLLED for (int which = 0; which < COVEY_FORWARD_OPERANDS; which++) {
    const covey_operand_row *row = &table->operands[which];
    PyObject *tensor = row->readers & COVEY_IS_FORWARD ? tensor_of(call, reader, which) : NULL;
    is_read[which] = (row->readers & COVEY_IS_FORWARD) && (tensor || !row->optional_for);
    if (is_read[which] && !read_operand(reader, which, tensor)) return false;
  }
  operands_forget_sides(reader);
  COVEY_UNROLLED for (int which = 0; which < COVEY_FORWARD_OPERANDS; which++) {
    if (is_read[which] && !operand_match_sides(reader, table, which)) return false;
  }
  if (!check_sides(reader)) return false;
  const int64_t *sides = reader->sides;
  *problem = (covey_attention_problem){.queries = sides[COVEY_SIDE_QUERIES],
                                       .keys = sides[COVEY_SIDE_KEYS],
                                       .heads = sides[COVEY_SIDE_HEADS],
                                       .kv_heads = sides[COVEY_SIDE_KV_HEADS],
                                       .dim = sides[COVEY_SIDE_DIM],
                                       .v_dim = sides[COVEY_SIDE_V_DIM]};
  COVEY_UNROLLED for (int which = 0; which < COVEY_FORWARD_OPERANDS; which++) {
    if (is_read[which]) operand_store(reader, table, which, problem);
  }
  return true;
}

static bool fill_out(const attention_call *call, operand_reader *reader,
                     covey_attention_problem *problem) {
  PyObject *tensor = tensor_of(call, reader, COVEY_ATTENTION_OUT);
  if (!tensor) return true;
  if (!read_operand(reader, COVEY_ATTENTION_OUT, tensor) ||
      !operand_check_result(reader, table, COVEY_ATTENTION_OUT, "the result"))
    return false;
  operand_store(reader, table, COVEY_ATTENTION_OUT, problem);
  return true;
}

/* cu_q says how many sequences there are. */
static bool count_sequences(operand_reader *reader) {
  const int64_t offsets = reader->x[COVEY_ATTENTION_Q_OFFSETS].columns;
  reader->sides[COVEY_SIDE_OFFSETS] = offsets;
  reader->sides[COVEY_SIDE_SEQUENCES] = offsets == UNKNOWN_SIDE ? UNKNOWN_SIDE : offsets - 1;
  if (offsets == 0)
    PyErr_SetString(PyExc_ValueError,
                    "cu_q is empty; it needs one entry more than there are sequences");
  return offsets != 0;
}

ROW_FUNCTION bool check_length(const operand_reader *reader, int which) {
  const covey_operand_row *row = &table->operands[which];
  const long long length = operand_length(&reader->x[which], row, 0);
  const long long wanted = reader->sides[row->sides[0]];
  if (!sides_differ(length, wanted)) return true;
  PyErr_Format(PyExc_ValueError, "%s has length %lld, but cu_q's %lld sequences need %lld",
               row->names.python, length, (long long)reader->sides[COVEY_SIDE_SEQUENCES], wanted);
  return false;
}

static bool fill_packing(const attention_call *call, operand_reader *reader) {
  COVEY_UNROLLED for (int which = COVEY_ATTENTION_Q_OFFSETS; which < COVEY_PACKED_OPERANDS;
                      which++) {
    if (!call->given[which]) continue;
    if (!operand_read(reader, table, which, call->given[which]) ||
        !(which == COVEY_ATTENTION_Q_OFFSETS ? count_sequences(reader)
                                             : check_length(reader, which)))
      return false;
    operand_store(reader, table, which, call->packed);
  }
  call->packed->sequences = reader->sides[COVEY_SIDE_SEQUENCES];
  return true;
}

/* Of problem i, the record that holds an operand. */
ROW_FUNCTION void *record_of(const attention_call *call, int which, Py_ssize_t i) {
  if (table->operands[which].record == COVEY_GRADIENTS_RECORD) return &call->gradients[i];
  return &call->problems[i];
}

/* For what covey's own Python code passes to a backward pass. */
ROW_FUNCTION bool check_saved(const operand_reader *reader, int which) {
  const matrix like = operand_layout(reader, table, which), *x = &reader->x[which];
  if (x->ndim == like.ndim && !shapes_differ(x, &like) && x->dtype == like.dtype) return true;
  PyErr_Format(x->dtype == like.dtype ? PyExc_ValueError : PyExc_TypeError,
               "%s must have shape %s and dtype %S", operand_name(reader, table, which).text,
               shape_of(&like).text, PyTuple_GetItem(reader->tensors->dtypes, like.dtype));
  return false;
}

enum { FAST_ALIGNMENT = 16 }; /* Bytes. */

static bool steps_aligned(int64_t length, int64_t stride_bytes) {
  return length == 1 || (stride_bytes > 0 && stride_bytes % FAST_ALIGNMENT == 0);
}

/* Whether a contiguous copy could get a faster kernel. A sum's gradient, say, is broadcast. */
static bool gains_from_a_copy(const matrix *x) {
  const int64_t size = covey_dtype_size(x->dtype);
  if (x->groups == 0 || x->rows == 0 || x->columns == 0) return false;
  if (x->columns > 1 && x->col_stride != 1) return true;
  if (x->columns * size % FAST_ALIGNMENT != 0) return false;
  return (uintptr_t)x->data % FAST_ALIGNMENT != 0 ||
         !steps_aligned(x->groups, x->group_stride * size) ||
         !steps_aligned(x->rows, x->row_stride * size);
}

static bool fill_backward(const attention_call *call, operand_reader *reader, Py_ssize_t i) {
  call->gradients[i] = (covey_attention_gradients){0};
  COVEY_UNROLLED for (int at = 0; at < LENGTH(backward_values); at++) {
    const int which = backward_values[at];
    PyObject *tensor = tensor_of(call, reader, which);
    if (!tensor) continue;
    if (!operand_read(reader, table, which, tensor) || !check_saved(reader, which)) return false;
    if (which == COVEY_ATTENTION_D_OUT && gains_from_a_copy(&reader->x[which]) &&
        !tensor_read_copy(reader->tensors, tensor, "d_out", reader->index, &reader->x[which]))
      return false;
    operand_store(reader, table, which, record_of(call, which, i));
  }
  return true;
}

ROW_FUNCTION void lay_out_outputs(const attention_call *call, const operand_reader *reader,
                                  Py_ssize_t i, int pass) {
  matrix *layout = &call->layouts[i];
  COVEY_UNROLLED for (int which = 0; which < COVEY_BACKWARD_OPERANDS; which++) {
    if (!(table->operands[which].writers & pass)) continue;
    *layout = operand_layout(reader, table, which);
    layout += call->count;
  }
}

/* Fills the records but for the outputs that the call makes, which get only their layouts. */
static bool fill_records(attention_call *call, tensor_use use) {
  if (call->count == 0) return true;
  PyObject *q = call->given[COVEY_ATTENTION_Q];
  if (!tensor_reader_open(&call->tensors, use, call->is_packed ? q : PyTuple_GetItem(q, 0),
                          call->is_packed ? "q" : "Q[0]"))
    return false;
  operand_reader reader;
  operands_start(&reader, &call->tensors);
  for (Py_ssize_t i = 0; i < call->count; i++) {
    if (!call->is_packed) reader.index = i;
    if (!fill_inputs(call, &reader, &call->problems[i]) ||
        !fill_out(call, &reader, &call->problems[i]) ||
        (call->is_packed && !fill_packing(call, &reader)))
      return false;
    if (call->pass == COVEY_IS_FORWARD) {
      lay_out_outputs(call, &reader, i, COVEY_IS_FORWARD);
    } else {
      if (!fill_backward(call, &reader, i)) return false;
      lay_out_outputs(call, &reader, i, COVEY_IS_BACKWARD);
    }
  }
  call->options.dtype = reader.dtypes[COVEY_INPUT_DTYPE];
  return true;
}

/* ---- Running --------------------------------------------------------------------------------- */

static covey_status call_library(const attention_call *call, const launch_site *site) {
  const covey_attention_options *options = &call->options;
  if (call->pass == COVEY_IS_FORWARD) {
    return call->is_packed
               ? covey_varlen_attention(site->context, options, call->packed, site->stream)
               : covey_attention(site->context, options, call->problems, call->count, site->stream);
  }
  return call->is_packed ? covey_varlen_attention_backward(site->context, options, call->packed,
                                                           call->gradients, site->stream)
                         : covey_attention_backward(site->context, options, call->problems,
                                                    call->gradients, call->count, site->stream);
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

/* A new reference to a tensor or a list of them: the caller's, or else new ones. */
ROW_FUNCTION PyObject *find_output(const attention_call *call, int which, matrix *layouts) {
  PyObject *given = call->given[which];
  if (given) return call->is_packed ? Py_NewRef(given) : PySequence_List(given);
  PyObject *made = call->is_packed
                       ? tensor_create(&call->tensors, layouts)
                       : tensors_create(&call->tensors, layouts, call->count, call->shares_storage);
  for (Py_ssize_t i = 0; made && i < call->count; i++)
    operand_store_as(table, which, &layouts[i], record_of(call, which, i));
  return made;
}

/* Gives the one output, or a tuple of several. */
ROW_FUNCTION PyObject *run(const attention_call *call, int pass) {
  PyObject *outputs[COVEY_BACKWARD_OPERANDS];
  int found = 0, seen = 0;
  bool ok = true;
  COVEY_UNROLLED for (int which = 0; which < COVEY_BACKWARD_OPERANDS; which++) {
    if (!(table->operands[which].writers & pass)) continue;
    matrix *layouts = call->layouts + seen++ * call->count;
    const bool is_optional = table->operands[which].optional_for & pass;
    if (!ok || (is_optional && !(which == COVEY_ATTENTION_LSE && call->returns_lse))) continue;
    outputs[found] = find_output(call, which, layouts);
    ok = outputs[found] != NULL;
    found += ok;
  }
  ok = ok && launch(call);
  if (ok && found == 1) return outputs[0];
  PyObject *all = ok ? PyTuple_New(found) : NULL;
  for (int at = 0; at < found; at++) {
    if (all)
      PyTuple_SetItem(all, at, outputs[at]);
    else
      Py_DECREF(outputs[at]);
  }
  return all;
}

static PyObject *finish(attention_call *call, tensor_use use) {
  if (call->pass == COVEY_IS_BACKWARD &&
      !(torch_load() && torch_follow_determinism(&call->options)))
    return NULL;
  if (!fill_records(call, use)) return NULL;
  if (use == USE_SHAPES) return Py_NewRef(Py_True);
  return call->pass == COVEY_IS_FORWARD ? run(call, COVEY_IS_FORWARD)
                                        : run(call, COVEY_IS_BACKWARD);
}

static bool allocate_records(attention_call *call) {
  const size_t count = (size_t)call->count;
  const bool is_backward = call->pass == COVEY_IS_BACKWARD;
  const int outputs = is_backward ? covey_count_outputs(table, COVEY_IS_BACKWARD)
                                  : covey_count_outputs(table, COVEY_IS_FORWARD);
  call->problems = PyMem_Malloc(count * sizeof *call->problems);
  call->layouts = PyMem_Malloc((size_t)outputs * count * sizeof *call->layouts);
  if (is_backward) call->gradients = PyMem_Malloc(count * sizeof *call->gradients);
  if (call->problems && call->layouts && (call->gradients || !is_backward)) return true;
  PyErr_NoMemory();
  return false;
}

static PyObject *with_list(PyObject *const *values, Py_ssize_t value_count, tensor_use use,
                           int pass) {
  attention_call call = {.pass = pass};
  const bool ok = parse(values, value_count, &call) && allocate_records(&call);
  PyObject *result = tensor_reader_finish(&call.tensors, ok ? finish(&call, use) : NULL);
  PyMem_Free(call.problems);
  PyMem_Free(call.gradients);
  PyMem_Free(call.layouts);
  for (int which = 0; which < COVEY_BACKWARD_OPERANDS; which++) Py_XDECREF(call.given[which]);
  return result;
}

static PyObject *with_packed(PyObject *const *values, Py_ssize_t value_count, tensor_use use,
                             int pass) {
  covey_varlen_problem packed = {.size = sizeof packed};
  covey_attention_gradients gradients;
  matrix layouts[COVEY_BACKWARD_OPERANDS];
  attention_call call = {.pass = pass,
                         .is_packed = true,
                         .problems = &packed.whole,
                         .gradients = &gradients,
                         .packed = &packed,
                         .layouts = layouts};
  PyObject *result = parse(values, value_count, &call) ? finish(&call, use) : NULL;
  return tensor_reader_finish(&call.tensors, result);
}

DEFINE_ENTRY(attention, with_list, USE_OR_HAND_OVER, COVEY_IS_FORWARD)
DEFINE_ENTRY(compute_attention, with_list, USE_DIRECTLY, COVEY_IS_FORWARD)
DEFINE_ENTRY(check_attention, with_list, USE_SHAPES, COVEY_IS_FORWARD)
DEFINE_ENTRY(attention_gradients, with_list, USE_DIRECTLY, COVEY_IS_BACKWARD)
DEFINE_ENTRY(varlen_attention, with_packed, USE_OR_HAND_OVER, COVEY_IS_FORWARD)
DEFINE_ENTRY(compute_varlen, with_packed, USE_DIRECTLY, COVEY_IS_FORWARD)
DEFINE_ENTRY(check_varlen, with_packed, USE_SHAPES, COVEY_IS_FORWARD)
DEFINE_ENTRY(varlen_gradients, with_packed, USE_DIRECTLY, COVEY_IS_BACKWARD)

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
      {0}};
  return PyModule_AddFunctions(module, functions) == 0;
}
