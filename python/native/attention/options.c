#include "native/attention/options.h"

#include "native/core/arguments.h"

/* The order of Python's tuple. */
enum {
  OPTION_CAUSAL,
  OPTION_SCALE,
  OPTION_WINDOW,
  OPTION_SOFTCAP,
  OPTION_DETERMINISTIC,
  OPTION_DROPOUT,
  OPTION_HEADS_FIRST,
  OPTION_RETURN_LSE,
  OPTION_IS_SAVED,
  OPTION_COUNT
};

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

bool attention_parse_options(PyObject *tuple, attention_call *call) {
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
      arguments_parse_switch(values[OPTION_DETERMINISTIC], "deterministic", &is_deterministic) &&
      arguments_parse_real(values[OPTION_DROPOUT], "dropout", NOT_IN_A_LIST, "a real number",
                           &options->dropout) &&
      arguments_parse_switch(values[OPTION_HEADS_FIRST], "heads_first", &call->heads_first) &&
      arguments_parse_switch(values[OPTION_RETURN_LSE], "return_lse", &call->returns_lse);
  options->deterministic = is_deterministic;
  call->is_saved = values[OPTION_IS_SAVED] == Py_True;
  return ok;
}
