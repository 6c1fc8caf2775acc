#include "native/attention/scores.h"

/* ---- Biases and masks ------------------------------------------------------------------------ */

static bool broadcasts(int64_t length, int64_t wanted, int64_t *stride) {
  if (length == 1) *stride = 0;
  return length == 1 || !sides_differ(length, wanted);
}

/* Leaves reader->x[which] with a stride of 0 along each side that is broadcast. */
static bool read_scores(const attention_call *call, operand_reader *reader, int which,
                        PyObject *tensor) {
  const bool is_batched = call->form == FORM_BATCHED;
  const matrix all = {.members = is_batched ? reader->sides[COVEY_SIDE_MEMBERS] : 1,
                      .groups = reader->sides[COVEY_SIDE_HEADS],
                      .rows = reader->sides[COVEY_SIDE_QUERIES],
                      .columns = reader->sides[COVEY_SIDE_KEYS],
                      .ndim = is_batched ? 4 : 3};
  const char *sides = is_batched ? "[batch, heads, queries, keys]" : "[heads, queries, keys]";
  matrix *x = &reader->x[which];
  if (!tensor_read_mask(reader->tensors, tensor, table->operands[which].names.python, reader->index,
                        true, x))
    return false;
  if (x->ndim > all.ndim) {
    PyErr_Format(PyExc_ValueError, "%s is %d-D, but must broadcast to %s",
                 operand_name(reader, table, which).text, x->ndim, sides);
    return false;
  }
  if (broadcasts(x->members, all.members, &x->member_stride) &&
      broadcasts(x->groups, all.groups, &x->group_stride) &&
      broadcasts(x->rows, all.rows, &x->row_stride) &&
      broadcasts(x->columns, all.columns, &x->col_stride))
    return true;
  PyErr_Format(PyExc_ValueError, "%s has shape %s, but must broadcast to %s, which is %s",
               operand_name(reader, table, which).text, shape_of(x).text, sides,
               shape_of(&all).text);
  return false;
}

static PyObject *dtype_or_bool(const operand_reader *reader, covey_dtype dtype) {
  if (dtype == COVEY_DTYPE_DEFAULT) return PyUnicode_FromString("bool");
  return PyObject_Str(PyTuple_GetItem(reader->tensors->dtypes, dtype));
}

/* The first bias of a list settles the dtype of the others. */
static bool match_bias_dtype(covey_attention_options *options, const operand_reader *reader,
                             int which) {
  const covey_dtype dtype = reader->x[which].dtype;
  if (!options->bias_dtype && !options->bias_is_mask) {
    options->bias_dtype = dtype;
    options->bias_is_mask = dtype == COVEY_DTYPE_DEFAULT;
  }
  if (dtype == options->bias_dtype) return true;
  PyObject *given = dtype_or_bool(reader, dtype);
  PyObject *wanted = given ? dtype_or_bool(reader, options->bias_dtype) : NULL;
  if (wanted)
    PyErr_Format(PyExc_TypeError, "%s has dtype %U, but an earlier bias has %U",
                 operand_name(reader, table, which).text, given, wanted);
  Py_XDECREF(given);
  Py_XDECREF(wanted);
  return false;
}

/* A mask that all heads and queries share runs faster as the key mask. */
static bool serves_as_key_mask(const attention_call *call, const matrix *bias) {
  return call->form == FORM_BATCHED && !call->given[COVEY_ATTENTION_KEY_MASK] &&
         bias->dtype == COVEY_DTYPE_DEFAULT && bias->group_stride == 0 && bias->row_stride == 0;
}

bool attention_fill_bias(attention_call *call, operand_reader *reader, Py_ssize_t i) {
  static const int operands[] = {COVEY_ATTENTION_BIAS, COVEY_ATTENTION_D_BIAS};
  for (size_t at = 0; at < sizeof operands / sizeof *operands; at++) {
    const int which = operands[at];
    PyObject *tensor = tensor_of(call, i, which);
    if (!tensor) break;
    if (!read_scores(call, reader, which, tensor)) return false;
    const matrix *x = &reader->x[which];
    if (serves_as_key_mask(call, x)) {
      call->batch->key_mask = (covey_input){x->data, x->member_stride, x->col_stride};
      break;
    }
    if (!match_bias_dtype(&call->options, reader, which)) return false;
    store(call, which, x, i);
  }
  return true;
}

static bool fill_key_mask(const attention_call *call, operand_reader *reader) {
  PyObject *tensor = call->given[COVEY_ATTENTION_KEY_MASK];
  if (!tensor) return true;
  const int64_t members = call->batch->members, keys = call->problems->keys;
  matrix *x = &reader->x[COVEY_ATTENTION_KEY_MASK];
  if (!tensor_read_mask(reader->tensors, tensor, "key_mask", NOT_IN_A_LIST, false, x) ||
      !operand_check_rank(reader, table, COVEY_ATTENTION_KEY_MASK))
    return false;
  if (!broadcasts(x->rows, members, &x->row_stride) || sides_differ(x->columns, keys)) {
    PyErr_Format(PyExc_ValueError, "key_mask has shape %s, but [batch, keys] is [%lld, %lld]",
                 shape_of(x).text, (long long)members, (long long)keys);
    return false;
  }
  operand_store(reader, table, COVEY_ATTENTION_KEY_MASK, call->batch);
  return true;
}

/* ---- A value for each head ------------------------------------------------------------------- */

static int64_t count_sequences(const attention_call *call) {
  if (call->form == FORM_LIST) return call->count;
  return call->form == FORM_PACKED ? call->packed->sequences : call->batch->members;
}

/* All but the sinks may have a row for each sequence. */
static bool check_each_head(const attention_call *call, const matrix *x, int which, Py_ssize_t i) {
  const char *name = table->operands[which].names.python;
  const long long heads = call->problems[i].heads, sequences = count_sequences(call);
  const bool may_have_rows = which != COVEY_ATTENTION_SINKS;
  if (x->ndim != 1 && !(x->ndim == 2 && may_have_rows)) {
    PyErr_Format(PyExc_ValueError, "%s must be 1-D, [heads],%s not %d-D", name,
                 may_have_rows ? " or 2-D, [sequences, heads]," : "", x->ndim);
  } else if (sides_differ(x->columns, heads)) {
    const bool is_list = call->form == FORM_LIST;
    PyErr_Format(PyExc_ValueError, "%s has shape %s, but %s has %lld heads", name, shape_of(x).text,
                 name_in_call(is_list ? "Q" : "q", is_list ? i : NOT_IN_A_LIST).text, heads);
  } else if (x->ndim == 2 && sides_differ(x->rows, sequences)) {
    PyErr_Format(PyExc_ValueError, "%s has shape %s, but there are %lld sequences", name,
                 shape_of(x).text, sequences);
  } else {
    return true;
  }
  return false;
}

/* Leaves *dtype alone if the operand is not given. */
static bool fill_each_head(const attention_call *call, tensor_reader *tensors, int which,
                           covey_dtype *dtype) {
  PyObject *tensor = call->given[which];
  if (!tensor) return true;
  const char *name = table->operands[which].names.python;
  matrix x;
  if (!tensor_read(tensors, tensor, name, NOT_IN_A_LIST, &x)) return false;
  for (Py_ssize_t i = 0; i < call->count; i++) {
    if (!check_each_head(call, &x, which, i)) return false;
  }
  *dtype = x.dtype;
  if (tensors->use == USE_SHAPES) return true;
  if (x.columns > 1 && x.col_stride != 1 &&
      !tensor_read_copy(tensors, tensor, name, NOT_IN_A_LIST, &x))
    return false;
  if (call->form == FORM_PACKED && which == COVEY_ATTENTION_SLOPES)
    call->packed->slopes_stride = x.row_stride;
  for (Py_ssize_t i = 0; x.data && i < call->count; i++) {
    matrix row = x;
    row.data = (char *)x.data + i * x.row_stride * covey_dtype_size(x.dtype);
    store(call, which, &row, i);
  }
  return true;
}

/* ---- Dropout --------------------------------------------------------------------------------- */

static bool fill_seed(attention_call *call) {
  tensor_reader *tensors = &call->tensors;
  const double chance = call->options.dropout;
  if (call->is_paged || !(chance > 0 && chance < 1))
    return true; /* The library refuses all but 0. */
  if (tensors->reads_arrays) {
    PyErr_SetString(PyExc_TypeError,
                    "dropout draws from torch's generator, so it takes tensors, not NumPy arrays");
    return false;
  }
  if (!call->seed && tensors->use == USE_OR_HAND_OVER) return tensor_hand_over(tensors);
  matrix seed = {0};
  covey_index_type type = COVEY_INT64;
  if (call->seed && !tensor_read_integers(tensors, call->seed, "seed", false, &seed, &type))
    return false;
  call->options.seed_addend = seed.data;
  if (call->seed && seed.ndim == 0 && (type == COVEY_INT64 || tensors->use == USE_SHAPES))
    return true;
  PyErr_SetString(PyExc_ValueError, "with dropout, seed must be a 0-D tensor of int64");
  return false;
}

bool attention_fill_shared(attention_call *call, operand_reader *reader) {
  covey_attention_options *options = &call->options;
  covey_dtype of_sums = COVEY_DTYPE_DEFAULT;
  return fill_key_mask(call, reader) &&
         fill_each_head(call, reader->tensors, COVEY_ATTENTION_SINKS, &options->sinks_dtype) &&
         fill_each_head(call, reader->tensors, COVEY_ATTENTION_SLOPES, &options->slopes_dtype) &&
         fill_each_head(call, reader->tensors, COVEY_ATTENTION_D_SINKS, &of_sums) &&
         fill_seed(call);
}
