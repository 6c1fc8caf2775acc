/* covey.experts, its two halves and their backward passes, and covey.route. */
#include "native/core/arguments.h"
#include "native/core/contexts.h"
#include "native/core/operands.h"
#include "native/operations.h"

#include "moe/operands.h"

static const covey_operand_table *const table = &covey_moe_operands;

/* ---- Arguments ------------------------------------------------------------------------------- */

/* The order of Python's tuple. A backward pass lacks the last. */
enum {
  OPTION_ACTIVATION,
  OPTION_GATING,
  OPTION_TRANSPOSED,
  OPTION_CLAMP,
  OPTION_LIMIT,
  OPTION_QUANTIZE,
  OPTION_COUNT
};

/* One function of the library. After the options, its values are its operator's tensors. A backward
 * pass also takes a tensor to write, or None, for each floating-point input. */
typedef struct stage {
  const char *name;
  covey_status (*forward)(covey_context *, const covey_experts_options *,
                          const covey_experts_problem *, covey_stream);
  covey_status (*backward)(covey_context *, const covey_experts_options *,
                           const covey_experts_problem *, const covey_experts_gradients *,
                           covey_stream);
  Py_ssize_t value_count;
  bool is_first_half; /* Its only options are OPTION_TRANSPOSED and OPTION_QUANTIZE. */
  int values[COVEY_MOE_OPERANDS];
} stage;

#define UP_VALUES COVEY_MOE_HIDDEN, COVEY_MOE_INDEX, COVEY_MOE_GATE_UP, COVEY_MOE_GATE_UP_BIAS
#define DOWN_VALUES                                                                                \
  COVEY_MOE_PROJECTED, COVEY_MOE_INDEX, COVEY_MOE_WEIGHTS, COVEY_MOE_DOWN, COVEY_MOE_DOWN_BIAS
#define LAYER_VALUES                                                                               \
  COVEY_MOE_HIDDEN, COVEY_MOE_INDEX, COVEY_MOE_WEIGHTS, COVEY_MOE_GATE_UP, COVEY_MOE_DOWN,         \
      COVEY_MOE_GATE_UP_BIAS, COVEY_MOE_DOWN_BIAS
#define UP_GRADIENTS                                                                               \
  COVEY_MOE_D_PROJECTED, COVEY_MOE_D_HIDDEN, COVEY_MOE_D_GATE_UP, COVEY_MOE_D_GATE_UP_BIAS
#define DOWN_GRADIENTS                                                                             \
  COVEY_MOE_D_OUT, COVEY_MOE_D_PROJECTED, COVEY_MOE_D_WEIGHTS, COVEY_MOE_D_DOWN,                   \
      COVEY_MOE_D_DOWN_BIAS
#define LORA(stack) COVEY_MOE_##stack##_A, COVEY_MOE_##stack##_B
#define VALUES(...)                                                                                \
  .value_count = sizeof((int[]){__VA_ARGS__}) / sizeof(int), .values = {__VA_ARGS__}

static const stage stages[] = {
    {"experts", .forward = covey_experts, VALUES(LAYER_VALUES)},
    {"lora_experts", .forward = covey_experts, VALUES(LAYER_VALUES, LORA(GATE_UP), LORA(DOWN))},
    {"experts_for_training", .forward = covey_experts_for_training, VALUES(LAYER_VALUES)},
    {"lora_experts_for_training", .forward = covey_experts_for_training,
     VALUES(LAYER_VALUES, LORA(GATE_UP), LORA(DOWN))},
    {"experts_up", .forward = covey_experts_up, .is_first_half = true, VALUES(UP_VALUES)},
    {"experts_down", .forward = covey_experts_down, VALUES(DOWN_VALUES)},
    {"experts_up_backward", .backward = covey_experts_up_backward, .is_first_half = true,
     VALUES(UP_VALUES, UP_GRADIENTS)},
    {"experts_down_backward", .backward = covey_experts_down_backward,
     VALUES(DOWN_VALUES, DOWN_GRADIENTS)},
    {"lora_experts_up", .forward = covey_experts_up, .is_first_half = true,
     VALUES(UP_VALUES, LORA(GATE_UP))},
    {"lora_experts_down", .forward = covey_experts_down, VALUES(DOWN_VALUES, LORA(DOWN))},
    {"lora_experts_up_backward", .backward = covey_experts_up_backward, .is_first_half = true,
     VALUES(UP_VALUES, LORA(GATE_UP), UP_GRADIENTS, LORA(D_GATE_UP))},
    {"lora_experts_down_backward", .backward = covey_experts_down_backward,
     VALUES(DOWN_VALUES, LORA(DOWN), DOWN_GRADIENTS, LORA(D_DOWN))},
};
static const stage *const whole_layer = &stages[0], *const adapted_layer = &stages[1];

typedef struct moe_call {
  PyObject *given[COVEY_MOE_OPERANDS]; /* Borrowed. Null where the stage has no such value. */
  tensor_reader tensors;
  bool has_function; /* The activation is the caller's own. */
  bool is_transposed;
  covey_experts_options options;
  covey_quantization gate_up_quantization, down_quantization;
  covey_experts_problem problem;
  covey_experts_gradients gradients;
} moe_call;

/* `names` ends with a null. */
static bool parse_name(PyObject *value, const char *argument, const char *const *names,
                       const char *wanted, int *number) {
  if (!PyUnicode_Check(value)) return refuse_type(argument, NOT_IN_A_LIST, wanted, value);
  for (*number = 0; names[*number]; ++*number)
    if (PyUnicode_CompareWithASCIIString(value, names[*number]) == 0) return true;
  PyErr_Format(PyExc_ValueError, "%s must be %s, not %R", argument, wanted, value);
  return false;
}

/* The library checks these too, but not for tracers. Null if the options go together. */
static const char *clamp_fault(const moe_call *call, bool has_limit) {
  const covey_experts_options *options = &call->options;
  if (options->clamp == COVEY_CLAMP_NONE) return "limit is given, but there is no clamp";
  if (!has_limit) return "clamp is given, but there is no limit";
  if (call->has_function) return "clamp is given, but an activation function must do its own";
  if (options->gating == COVEY_GATE_NONE) return "clamp is given, but gating is 'none'";
  if (options->clamp == COVEY_CLAMP_GPT_OSS && options->activation != COVEY_SILU)
    return "clamp is 'gpt_oss', so activation must be 'silu'";
  return NULL;
}

static bool parse_clamp(PyObject *clamp, PyObject *limit, moe_call *call) {
  static const char *const clamps[] = {"before", "after", "gpt_oss", NULL};
  int place = -1;
  if ((clamp != Py_None &&
       !parse_name(clamp, "clamp", clamps, "'before', 'after', 'gpt_oss' or None", &place)) ||
      (limit != Py_None && !arguments_parse_real(limit, "limit", NOT_IN_A_LIST,
                                                 "a real number or None", &call->options.limit)))
    return false;
  call->options.clamp = (covey_clamp)(COVEY_CLAMP_BEFORE + place);
  const char *fault = clamp_fault(call, limit != Py_None);
  if (!fault && call->options.limit > 0) return true;
  if (fault)
    PyErr_SetString(PyExc_ValueError, fault);
  else
    PyErr_Format(PyExc_ValueError, "limit is %R; it must be above 0", limit);
  return false;
}

static bool read_options(PyObject *tuple, const stage *what, PyObject **values) {
  const int absent = what->forward ? 0 : 1;
  if (!what->is_first_half) return arguments_read_options(tuple, OPTION_COUNT - absent, values);
  PyObject *own[] = {NULL, values[OPTION_QUANTIZE]};
  if (!arguments_read_options(tuple, 2 - absent, own)) return false;
  values[OPTION_TRANSPOSED] = own[0];
  values[OPTION_QUANTIZE] = own[1];
  return true;
}

static bool parse_options(PyObject *tuple, const stage *what, moe_call *call) {
  static const char *const activations[] = {"silu", "gelu", "gelu_tanh", "relu", "identity", NULL};
  static const char *const gatings[] = {"concatenated", "interleaved", "none", NULL};
  PyObject *values[OPTION_COUNT] = {
      [OPTION_CLAMP] = Py_None, [OPTION_LIMIT] = Py_None, [OPTION_QUANTIZE] = Py_False};
  if (!read_options(tuple, what, values)) return false;
  PyObject *given = values[OPTION_ACTIVATION];
  int activation = COVEY_IDENTITY, gating = COVEY_GATE_NONE;
  call->has_function = given && PyCallable_Check(given);
  if (given && !call->has_function &&
      !parse_name(given, "activation", activations,
                  "'silu', 'gelu', 'gelu_tanh', 'relu', 'identity' or a function", &activation))
    return false;
  if (given && !parse_name(values[OPTION_GATING], "gating", gatings,
                           "'concatenated', 'interleaved' or 'none'", &gating))
    return false;
  bool quantizes = false;
  if (!arguments_parse_switch(values[OPTION_QUANTIZE], "quantize_activations", &quantizes))
    return false;
  call->options = (covey_experts_options){.size = sizeof call->options,
                                          .activation = (covey_activation)activation,
                                          .gating = (covey_gating)gating,
                                          .quantize_activations = quantizes};
  PyObject *clamp = values[OPTION_CLAMP], *limit = values[OPTION_LIMIT];
  return arguments_parse_switch(values[OPTION_TRANSPOSED], "transposed", &call->is_transposed) &&
         ((clamp == Py_None && limit == Py_None) || parse_clamp(clamp, limit, call));
}

/* ---- The rule for shapes and dtypes ---------------------------------------------------------- */

/* Applies the limit on choices to an index of [tokens, top_k]. */
static bool are_few_enough(const matrix *index) {
  return index->rows <= COVEY_MAX_CHOICES && index->columns <= COVEY_MAX_CHOICES &&
         index->rows * index->columns <= COVEY_MAX_CHOICES;
}

ROW_FUNCTION void *record_of(moe_call *call, int which) {
  if (table->operands[which].record == COVEY_MOE_GRADIENTS_RECORD) return &call->gradients;
  if (table->operands[which].record == COVEY_MOE_OPTIONS_RECORD) return &call->options;
  return &call->problem;
}

/* Adapters and their gradients come last in the table, and `transposed` leaves them alone. */
ROW_FUNCTION bool is_of_adapter(int which) { return which >= COVEY_MOE_GATE_UP_A; }

/* An adapter is absent if both of its factors are None. */
ROW_FUNCTION bool is_absent(const moe_call *call, int which) {
  if (call->given[which] != Py_None) return !call->given[which];
  if (table->operands[which].optional_for) return true;
  if (!is_of_adapter(which)) return false;
  return call->given[(which - COVEY_MOE_GATE_UP_A) % 2 ? which - 1 : which + 1] == Py_None;
}

ROW_FUNCTION bool is_stack_of_weights(int which) {
  return which == COVEY_MOE_GATE_UP || which == COVEY_MOE_DOWN;
}

ROW_FUNCTION bool read_operand(moe_call *call, operand_reader *reader, int which) {
  PyObject *given = call->given[which];
  if (!is_stack_of_weights(which) || !is_quantized(given))
    return operand_read(reader, table, which, given);
  const bool is_down = which == COVEY_MOE_DOWN;
  covey_quantization *stored = is_down ? &call->down_quantization : &call->gate_up_quantization;
  *(is_down ? &call->options.down_quantization : &call->options.gate_up_quantization) = stored;
  return operand_read_quantized(reader, table, which, given, call->is_transposed, stored);
}

ROW_FUNCTION bool has_quantized(const moe_call *call, const operand_reader *reader, int which) {
  return is_stack_of_weights(which) && call->given[which] && operand_is_quantized(reader, which);
}

ROW_FUNCTION bool fill_operand(moe_call *call, operand_reader *reader, int which) {
  const covey_operand_row *row = &table->operands[which];
  if (is_absent(call, which)) return true;
  if (!read_operand(call, reader, which) || !operand_check_rank(reader, table, which)) return false;
  matrix *x = &reader->x[which];
  if (row->rank == 3 && call->is_transposed && !is_of_adapter(which)) *x = matrix_transposed(*x);
  if (!operand_match_sides(reader, table, which) || !operand_check_limits(reader, table, which) ||
      !(has_quantized(call, reader, which) || operand_match_dtype(reader, table, which)))
    return false;
  operand_store(reader, table, which, record_of(call, which));
  return which != COVEY_MOE_INDEX || are_few_enough(x) ||
         FAIL(operand_refuse_limit(reader, table, which, &table->sides[COVEY_SIDE_CHOICES]));
}

static const char *width_fault(const operand_reader *reader, bool is_gated) {
  if (is_gated) return "a gated projection must be twice down's width";
  const bool lacks_gating =
      reader->side_models[COVEY_SIDE_PROJECTION] == COVEY_MOE_PROJECTED &&
      reader->sides[COVEY_SIDE_PROJECTION] == 2 * reader->sides[COVEY_SIDE_WIDTH];
  return lacks_gating ? "an activation function must do the gating too"
                      : table->sides[COVEY_SIDE_WIDTH].mismatch;
}

/* The sides that follow from others. */
static bool check_derived_sides(const moe_call *call, const operand_reader *reader) {
  const int64_t *sides = reader->sides;
  const int64_t tokens = sides[COVEY_SIDE_TOKENS], top_k = sides[COVEY_SIDE_TOP_K];
  if (reader->has_side[COVEY_SIDE_CHOICES] && tokens != UNKNOWN_SIDE && top_k != UNKNOWN_SIDE &&
      sides_differ(sides[COVEY_SIDE_CHOICES], tokens * top_k))
    return FAIL(operand_refuse_shapes(reader, table, "there must be a row for each choice",
                                      reader->side_models[COVEY_SIDE_CHOICES], COVEY_MOE_INDEX));
  const int64_t width = sides[COVEY_SIDE_WIDTH];
  const bool is_gated = call->options.gating != COVEY_GATE_NONE;
  return !reader->has_side[COVEY_SIDE_WIDTH] || call->has_function || width == UNKNOWN_SIDE ||
         !sides_differ(sides[COVEY_SIDE_PROJECTION], is_gated ? 2 * width : width) ||
         FAIL(operand_refuse_shapes(reader, table, width_fault(reader, is_gated),
                                    reader->side_models[COVEY_SIDE_PROJECTION], COVEY_MOE_DOWN));
}

/* Of the matrices with a row for each token or choice, which include the new output. */
static bool check_largest_matrix(const operand_reader *reader) {
  const int64_t *sides = reader->sides;
  const int64_t tokens = sides[COVEY_SIDE_TOKENS], top_k = sides[COVEY_SIDE_TOP_K];
  const int widest = sides[COVEY_SIDE_HIDDEN] > sides[COVEY_SIDE_PROJECTION]
                         ? COVEY_SIDE_HIDDEN
                         : COVEY_SIDE_PROJECTION;
  const int64_t rows = top_k == 0 && widest == COVEY_SIDE_HIDDEN ? tokens : tokens * top_k;
  if (rows * sides[widest] <= COVEY_MAX_OUTPUT_ELEMENTS) return true;
  const int model = reader->side_models[widest];
  PyErr_Format(PyExc_ValueError,
               "top_k_index has shape %s and %s has %s: %lld rows of %lld are over the limit of "
               "%lld elements",
               operand_shape(reader, COVEY_MOE_INDEX).text, operand_name(reader, table, model).text,
               operand_shape(reader, model).text, (long long)rows, (long long)sides[widest],
               (long long)COVEY_MAX_OUTPUT_ELEMENTS);
  return false;
}

/* Fills the records from what is given. New outputs are left to be set. */
static bool fill_records(moe_call *call, operand_reader *reader, tensor_use use) {
  const int first = call->given[COVEY_MOE_HIDDEN] ? COVEY_MOE_HIDDEN : COVEY_MOE_INDEX;
  if (!tensor_reader_open(&call->tensors, use, call->given[first],
                          table->operands[first].names.python))
    return false;
  operands_start(reader, &call->tensors);
  if (call->is_transposed) reader->given_transposed = (1U << COVEY_MOE_GATE_UP_A) - 1;
  COVEY_UNROLLED for (int which = 0; which < COVEY_MOE_OPERANDS; which++) {
    if (!fill_operand(call, reader, which)) return false;
  }
  /* Only now, since the second half's dtype may come from an operand that is read after down. */
  COVEY_UNROLLED for (int which = COVEY_MOE_GATE_UP; which <= COVEY_MOE_DOWN; which++) {
    if (has_quantized(call, reader, which) && !operand_match_weights_dtype(reader, table, which))
      return false;
  }
  const int64_t *sides = reader->sides;
  covey_experts_problem *problem = &call->problem;
  problem->size = sizeof *problem;
  problem->choices.tokens = sides[COVEY_SIDE_TOKENS];
  problem->choices.top_k = sides[COVEY_SIDE_TOP_K];
  problem->choices.experts = sides[COVEY_SIDE_EXPERTS];
  problem->hidden_size = sides[COVEY_SIDE_HIDDEN];
  /* The first half alone has no gating, so that its projection may have any size. */
  problem->width =
      sides[reader->has_side[COVEY_SIDE_WIDTH] ? COVEY_SIDE_WIDTH : COVEY_SIDE_PROJECTION];
  call->gradients.size = sizeof call->gradients;
  call->options.gate_up_lora.rank = sides[COVEY_SIDE_GATE_UP_RANK];
  call->options.down_lora.rank = sides[COVEY_SIDE_DOWN_RANK];
  call->options.dtype = reader->dtypes[COVEY_INPUT_DTYPE];
  call->options.weights_dtype = reader->dtypes[COVEY_WEIGHTS_DTYPE];
  return check_derived_sides(call, reader) && check_largest_matrix(reader);
}

/* ---- The layer ------------------------------------------------------------------------------- */

static bool launch(moe_call *call, const stage *what) {
  const int gpu = tensor_reader_gpu(&call->tensors);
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

static PyObject *new_output(moe_call *call, const operand_reader *reader, int which) {
  matrix layout = operand_layout(reader, table, which);
  PyObject *made = tensor_create(&call->tensors, &layout);
  operand_store_as(table, which, &layout, &call->problem);
  return made;
}

static PyObject *new_outputs(moe_call *call, const operand_reader *reader, const stage *what) {
  if (what->is_first_half) return new_output(call, reader, COVEY_MOE_PROJECTED);
  PyObject *out = new_output(call, reader, COVEY_MOE_OUT);
  if (!out || what->forward != covey_experts_for_training) return out;
  PyObject *projected = new_output(call, reader, COVEY_MOE_PROJECTED);
  PyObject *both = projected ? PyTuple_Pack(2, projected, out) : NULL;
  Py_XDECREF(projected);
  Py_DECREF(out);
  return both;
}

static PyObject *run_forward(moe_call *call, operand_reader *reader, const stage *what) {
  reader->sides[COVEY_SIDE_CHOICES] =
      reader->sides[COVEY_SIDE_TOKENS] * reader->sides[COVEY_SIDE_TOP_K];
  PyObject *made = new_outputs(call, reader, what);
  if (made && !launch(call, what)) Py_CLEAR(made);
  return made;
}

static PyObject *run(moe_call *call, operand_reader *reader, const stage *what) {
  if (!what->forward) return launch(call, what) ? Py_NewRef(Py_None) : NULL;
  if (!call->has_function) return run_forward(call, reader, what);
  if (call->tensors.reads_arrays)
    PyErr_SetString(PyExc_TypeError, "with NumPy arrays, activation must be a name");
  else
    call->tensors.hands_over = true;
  return NULL;
}

typedef enum purpose { TO_RUN, TO_CHECK } purpose;

static PyObject *with_stage(PyObject *const *values, Py_ssize_t value_count, const stage *what,
                            tensor_use use, purpose aim) {
  if (!arguments_check_count(value_count, 1 + what->value_count)) return NULL;
  moe_call call = {0};
  for (Py_ssize_t i = 0; i < what->value_count; i++) call.given[what->values[i]] = values[1 + i];
  operand_reader reader;
  PyObject *result = NULL;
  if (parse_options(values[0], what, &call) && fill_records(&call, &reader, use))
    result = aim == TO_RUN ? run(&call, &reader, what) : Py_NewRef(Py_None);
  return tensor_reader_finish(&call.tensors, result);
}

/* The first value names the stage. */
static PyObject *with_named_stage(PyObject *const *values, Py_ssize_t value_count, tensor_use use,
                                  purpose aim) {
  const bool is_named = value_count > 0 && PyUnicode_Check(values[0]);
  for (size_t i = 0; is_named && i < sizeof stages / sizeof stages[0]; i++)
    if (PyUnicode_CompareWithASCIIString(values[0], stages[i].name) == 0)
      return with_stage(values + 1, value_count - 1, &stages[i], use, aim);
  PyErr_SetString(PyExc_TypeError, "the first argument must name an operator of the expert layer");
  return NULL;
}

/* ---- Routing --------------------------------------------------------------------------------- */

enum { ROUTE_OPTIONS, ROUTE_INDEX, ROUTE_VALUE_COUNT };

static bool parse_experts(PyObject *value, int64_t *experts) {
  if (!arguments_check_number(value, "Integral", "experts", NOT_IN_A_LIST, "an int")) return false;
  *experts = PyNumber_AsSsize_t(value, NULL); /* It saturates. */
  if (*experts == -1 && PyErr_Occurred()) return false;
  if (0 <= *experts && *experts <= COVEY_MAX_EXPERTS) return true;
  PyErr_Format(PyExc_ValueError, "experts is %S; it must be 0 to %lld", value,
               (long long)COVEY_MAX_EXPERTS);
  return false;
}

static bool fill_choices(operand_reader *reader, PyObject *const *values,
                         covey_route_problem *problem) {
  const covey_operand_table *routing = &covey_route_operands;
  matrix *index = &reader->x[COVEY_ROUTE_INDEX];
  if (!operand_read(reader, routing, COVEY_ROUTE_INDEX, values[ROUTE_INDEX])) return false;
  if (index->ndim != 1 && index->ndim != 2) {
    PyErr_Format(PyExc_ValueError, "top_k_index must be [tokens, top_k] or [tokens], not %d-D",
                 index->ndim);
    return false;
  }
  if (!are_few_enough(index))
    return FAIL(operand_refuse_limit(reader, routing, COVEY_ROUTE_INDEX,
                                     &routing->sides[COVEY_SIDE_CHOICES]));
  if (index->ndim == 1) *index = matrix_transposed(*index);
  problem->choices.tokens = index->rows;
  problem->choices.top_k = index->columns;
  operand_store(reader, routing, COVEY_ROUTE_INDEX, problem);
  PyObject *experts = NULL;
  return arguments_read_options(values[ROUTE_OPTIONS], 1, &experts) &&
         parse_experts(experts, &problem->choices.experts);
}

static bool launch_route(const tensor_reader *tensors, const covey_route_problem *problem) {
  launch_site site;
  return launch_begin(tensor_reader_gpu(tensors), &site) &&
         launch_end(&site, covey_route(site.context, problem, site.stream));
}

static PyObject *run_route(const tensor_reader *tensors, covey_route_problem *problem) {
  const int64_t choices = problem->choices.tokens * problem->choices.top_k;
  PyObject *offsets = tensor_create_indices(tensors, problem->choices.experts, &problem->offsets);
  PyObject *order = offsets ? tensor_create_indices(tensors, choices, &problem->order) : NULL;
  PyObject *rows = order ? tensor_create_indices(tensors, choices, &problem->rows) : NULL;
  PyObject *result =
      rows && launch_route(tensors, problem) ? PyTuple_Pack(3, offsets, order, rows) : NULL;
  Py_XDECREF(offsets);
  Py_XDECREF(order);
  Py_XDECREF(rows);
  return result;
}

static PyObject *with_route(PyObject *const *values, Py_ssize_t value_count, tensor_use use) {
  tensor_reader tensors = {0};
  operand_reader reader;
  operands_start(&reader, &tensors);
  covey_route_problem problem = {.size = sizeof problem};
  PyObject *result = NULL;
  if (arguments_check_count(value_count, ROUTE_VALUE_COUNT) &&
      tensor_reader_open(&tensors, use, values[ROUTE_INDEX], "top_k_index") &&
      fill_choices(&reader, values, &problem))
    result = use == USE_SHAPES ? Py_NewRef(Py_None) : run_route(&tensors, &problem);
  return tensor_reader_finish(&tensors, result);
}

DEFINE_ENTRY(experts, with_stage, whole_layer, USE_OR_HAND_OVER, TO_RUN)
DEFINE_ENTRY(lora_experts, with_stage, adapted_layer, USE_OR_HAND_OVER, TO_RUN)
DEFINE_ENTRY(verify_experts, with_named_stage, USE_DIRECTLY, TO_CHECK)
DEFINE_ENTRY(compute_experts, with_named_stage, USE_DIRECTLY, TO_RUN)
DEFINE_ENTRY(check_experts, with_named_stage, USE_SHAPES, TO_CHECK)
DEFINE_ENTRY(route, with_route, USE_OR_HAND_OVER)
DEFINE_ENTRY(compute_route, with_route, USE_DIRECTLY)
DEFINE_ENTRY(check_route, with_route, USE_SHAPES)

bool moe_add_to(PyObject *module) {
  static PyMethodDef functions[] = {
      {"experts", FASTCALL(experts), "As gemm, for covey.experts."},
      {"lora_experts", FASTCALL(lora_experts), "The same with adapters."},
      {"verify_experts", FASTCALL(verify_experts), "Checks tensors as compute_experts would."},
      {"compute_experts", FASTCALL(compute_experts), "As compute, for a stage of the layer."},
      {"check_experts", FASTCALL(check_experts), "As check, for a stage of the layer."},
      {"route", FASTCALL(route), "As gemm, for covey.route."},
      {"compute_route", FASTCALL(compute_route), "As compute, for covey.route."},
      {"check_route", FASTCALL(check_route), "As check, for covey.route."},
      {0}};
  return PyModule_AddFunctions(module, functions) == 0;
}
