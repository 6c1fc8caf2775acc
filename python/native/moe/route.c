/* covey.route. */
#include "native/moe/experts.h"

#include "native/core/arguments.h"
#include "native/core/launch.h"
#include "native/moe/problem.h"

enum { ROUTE_INDEX, ROUTE_EXPERTS, ROUTE_VALUE_COUNT };

static bool parse_experts(PyObject *value, int64_t *experts) {
  if (!arguments_check_number(value, "Integral", "experts", NOT_IN_A_LIST, "an int")) return false;
  *experts = PyNumber_AsSsize_t(value, NULL); /* It saturates. */
  if (*experts == -1 && PyErr_Occurred()) return false;
  if (0 <= *experts && *experts <= COVEY_MAX_EXPERTS) return true;
  PyErr_Format(PyExc_ValueError, "experts is %S; it must be 0 to %lld", value,
               (long long)COVEY_MAX_EXPERTS);
  return false;
}

static bool fill_choices(tensor_reader *reader, PyObject *const *values, covey_choices *choices) {
  matrix index;
  covey_index_type type = COVEY_INT32;
  if (!tensor_read_integers(reader, values[ROUTE_INDEX], "top_k_index", &index, &type))
    return false;
  if (index.ndim == 1 || index.ndim == 2)
    return choices_fill(&index, type, choices) &&
           parse_experts(values[ROUTE_EXPERTS], &choices->experts);
  PyErr_Format(PyExc_ValueError, "top_k_index must be [tokens, top_k] or [tokens], not %d-D",
               index.ndim);
  return false;
}

static bool launch(const tensor_reader *reader, const covey_route_problem *problem) {
  launch_site site;
  return launch_begin(tensor_reader_gpu(reader), &site) &&
         launch_end(&site, covey_route(site.context, problem, site.stream));
}

static PyObject *run(const tensor_reader *reader, covey_route_problem *problem) {
  const int64_t choices = problem->choices.tokens * problem->choices.top_k;
  PyObject *offsets = tensor_create_indices(reader, problem->choices.experts, &problem->offsets);
  PyObject *order = offsets ? tensor_create_indices(reader, choices, &problem->order) : NULL;
  PyObject *rows = order ? tensor_create_indices(reader, choices, &problem->rows) : NULL;
  PyObject *result = rows && launch(reader, problem) ? PyTuple_Pack(3, offsets, order, rows) : NULL;
  Py_XDECREF(offsets);
  Py_XDECREF(order);
  Py_XDECREF(rows);
  return result;
}

static PyObject *with_call(PyObject *const *values, Py_ssize_t value_count, tensor_use use) {
  tensor_reader reader = {0};
  covey_route_problem problem = {.size = sizeof problem};
  PyObject *result = NULL;
  if (arguments_check_count(value_count, ROUTE_VALUE_COUNT) &&
      tensor_reader_open(&reader, use, values[ROUTE_INDEX], "top_k_index") &&
      fill_choices(&reader, values, &problem.choices))
    result = use == USE_SHAPES ? Py_NewRef(Py_None) : run(&reader, &problem);
  return tensor_reader_finish(&reader, result);
}

PyObject *python_route(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, USE_OR_HAND_OVER);
}

PyObject *python_compute_route(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, USE_DIRECTLY);
}

PyObject *python_check_route(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  return with_call(values, value_count, USE_SHAPES);
}
