#include "native/attention/arguments.h"

#include "native/core/arguments.h"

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

bool attention_parse(PyObject *const *values, Py_ssize_t value_count, Py_ssize_t wanted_count,
                     attention_call *call) {
  if (!arguments_check_count(value_count, wanted_count)) return false;
  covey_attention_options *options = &call->options;
  *options = (covey_attention_options){.size = sizeof *options};
  bool is_deterministic = false;
  const bool ok =
      parse_causal(values[ATTENTION_CAUSAL], options) &&
      parse_scale(values[ATTENTION_SCALE], options) &&
      parse_window(values[ATTENTION_WINDOW], options) &&
      arguments_parse_real(values[ATTENTION_SOFTCAP], "softcap", NOT_IN_A_LIST, "a real number",
                           &options->softcap) &&
      arguments_parse_switch(values[ATTENTION_RETURN_LSE], "return_lse", &call->returns_lse) &&
      arguments_parse_switch(values[ATTENTION_DETERMINISTIC], "deterministic", &is_deterministic);
  options->deterministic = is_deterministic;
  options->fresh_outputs = values[ATTENTION_OUT] == Py_None;
  return ok;
}
