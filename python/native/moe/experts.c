/* covey.experts, its two halves, and their backward passes. */
#include "native/moe/experts.h"

#include "native/core/arguments.h"
#include "native/core/launch.h"
#include "native/moe/problem.h"

enum { MOST_VALUES = 13 };

/* One function of the library. Its values are its operator's arguments; but in place of `needs`, a
 * backward pass takes a tensor to write, or None, for each floating-point one. */
typedef struct stage {
  const char *name;
  covey_status (*forward)(covey_context *, const covey_experts_options *,
                          const covey_experts_problem *, covey_stream);
  covey_status (*backward)(covey_context *, const covey_experts_options *,
                           const covey_experts_problem *, const covey_experts_gradients *,
                           covey_stream);
  Py_ssize_t value_count;
  layer_value values[MOST_VALUES];
} stage;

#define UP_VALUES LAYER_HIDDEN, LAYER_INDEX, LAYER_GATE_UP, LAYER_GATE_UP_BIAS, LAYER_TRANSPOSED
#define DOWN_VALUES                                                                                \
  LAYER_PROJECTED, LAYER_INDEX, LAYER_WEIGHTS, LAYER_DOWN, LAYER_DOWN_BIAS, LAYER_ACTIVATION,      \
      LAYER_GATING, LAYER_TRANSPOSED
#define VALUES(...)                                                                                \
  .value_count = sizeof((layer_value[]){__VA_ARGS__}) / sizeof(layer_value), .values = {__VA_ARGS__}

static const stage stages[] = {
    {"experts", .forward = covey_experts,
     VALUES(LAYER_HIDDEN, LAYER_INDEX, LAYER_WEIGHTS, LAYER_GATE_UP, LAYER_DOWN, LAYER_GATE_UP_BIAS,
            LAYER_DOWN_BIAS, LAYER_ACTIVATION, LAYER_GATING, LAYER_TRANSPOSED)},
    {"experts_up", .forward = covey_experts_up, VALUES(UP_VALUES)},
    {"experts_down", .forward = covey_experts_down, VALUES(DOWN_VALUES)},
    {"experts_up_backward", .backward = covey_experts_up_backward,
     VALUES(UP_VALUES, LAYER_D_PROJECTED, LAYER_D_HIDDEN, LAYER_D_GATE_UP, LAYER_D_GATE_UP_BIAS)},
    {"experts_down_backward", .backward = covey_experts_down_backward,
     VALUES(DOWN_VALUES, LAYER_D_OUT, LAYER_D_PROJECTED, LAYER_D_WEIGHTS, LAYER_D_DOWN,
            LAYER_D_DOWN_BIAS)},
};
static const stage *const whole_layer = &stages[0];

static bool launch(experts_call *call, const stage *what) {
  const int gpu = tensor_reader_gpu(&call->reader);
  covey_gemm_options products = {.dtype = call->options.dtype};
  launch_site site;
  if (!torch_follow_tf32(gpu, &products) || !launch_begin(gpu, &site)) return false;
  call->options.allow_tf32 = products.allow_tf32;
  call->options.fresh_outputs = 1; /* No caller can pass an output. */
  const covey_experts_options *options = &call->options;
  return launch_end(&site, what->forward
                               ? what->forward(site.context, options, &call->problem, site.stream)
                               : what->backward(site.context, options, &call->problem,
                                                &call->gradients, site.stream));
}

static PyObject *run_forward(experts_call *call, const stage *what) {
  covey_experts_problem *problem = &call->problem;
  const covey_choices *choices = &problem->choices;
  const covey_dtype dtype = call->options.dtype;
  const bool projects = !call->given[LAYER_DOWN];
  matrix layout =
      projects ? matrix_contiguous(2, 1, choices->tokens * choices->top_k, problem->width, dtype)
               : matrix_contiguous(2, 1, choices->tokens, problem->hidden_size, dtype);
  PyObject *made = tensor_create(&call->reader, &layout);
  *(projects ? &problem->projected : &problem->out) = output_of(&layout);
  if (made && !launch(call, what)) Py_CLEAR(made);
  return made;
}

static PyObject *run(experts_call *call, const stage *what) {
  if (!what->forward) return launch(call, what) ? Py_NewRef(Py_None) : NULL;
  if (!call->has_function) return run_forward(call, what);
  if (call->reader.reads_arrays)
    PyErr_SetString(PyExc_TypeError, "with NumPy arrays, activation must be a name");
  else
    call->reader.hands_over = true;
  return NULL;
}

static PyObject *approve(experts_call *call, const stage *what) {
  (void)call;
  (void)what;
  return Py_NewRef(Py_None);
}

static PyObject *with_call(const stage *what, PyObject *const *values, Py_ssize_t value_count,
                           tensor_use use, PyObject *(*finish)(experts_call *, const stage *)) {
  if (!arguments_check_count(value_count, what->value_count)) return NULL;
  experts_call call = {0};
  for (Py_ssize_t i = 0; i < value_count; i++) call.given[what->values[i]] = values[i];
  PyObject *result = experts_problem_fill(&call, use) ? finish(&call, what) : NULL;
  return tensor_reader_finish(&call.reader, result);
}

/* The first value names the stage. */
static const stage *find_stage(PyObject *const *values, Py_ssize_t value_count) {
  const bool is_named = value_count > 0 && PyUnicode_Check(values[0]);
  for (size_t i = 0; is_named && i < sizeof stages / sizeof stages[0]; i++)
    if (PyUnicode_CompareWithASCIIString(values[0], stages[i].name) == 0) return &stages[i];
  PyErr_SetString(PyExc_TypeError, "the first argument must name an operator of the expert layer");
  return NULL;
}

PyObject *python_experts(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  return with_call(whole_layer, values, value_count, USE_OR_HAND_OVER, run);
}

PyObject *python_verify_experts(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  return with_call(whole_layer, values, value_count, USE_DIRECTLY, approve);
}

PyObject *python_compute_experts(PyObject *module, PyObject *const *values,
                                 Py_ssize_t value_count) {
  (void)module;
  const stage *what = find_stage(values, value_count);
  return what ? with_call(what, values + 1, value_count - 1, USE_DIRECTLY, run) : NULL;
}

PyObject *python_check_experts(PyObject *module, PyObject *const *values, Py_ssize_t value_count) {
  (void)module;
  const stage *what = find_stage(values, value_count);
  return what ? with_call(what, values + 1, value_count - 1, USE_SHAPES, approve) : NULL;
}
