#include "native/moe/problem.h"

#include "native/core/arguments.h"

typedef enum side { TOKENS, TOP_K, EXPERTS, HIDDEN, PROJECTION, WIDTH, CHOICES, SIDE_COUNT } side;

static const struct {
  const char *name, *mismatch;
  int64_t limit;
} sides[SIDE_COUNT] = {
    [TOKENS] = {"tokens", "numbers of tokens differ", COVEY_MAX_CHOICES},
    [TOP_K] = {"top_k", "numbers of choices differ", COVEY_MAX_CHOICES},
    [EXPERTS] = {"experts", "numbers of experts differ", COVEY_MAX_EXPERTS},
    [HIDDEN] = {"hidden_size", "hidden sizes differ", COVEY_MAX_LAYER_SIDE},
    [PROJECTION] = {"projection", "projections' sizes differ", COVEY_MAX_LAYER_SIDE},
    [WIDTH] = {"width", "widths differ", COVEY_MAX_LAYER_SIDE},
    [CHOICES] = {"tokens * top_k", "numbers of rows differ", COVEY_MAX_CHOICES},
};

/* A stack is [experts, rows, columns], unless the call transposes it. */
static const struct {
  const char *name;
  side rows, columns;
  bool is_stack, may_be_none;
} tensors[LAYER_TENSOR_COUNT] = {
    [LAYER_HIDDEN] = {"hidden", TOKENS, HIDDEN, false, false},
    [LAYER_INDEX] = {"top_k_index", TOKENS, TOP_K, false, false},
    [LAYER_WEIGHTS] = {"top_k_weights", TOKENS, TOP_K, false, false},
    [LAYER_GATE_UP] = {"gate_up", PROJECTION, HIDDEN, true, false},
    [LAYER_DOWN] = {"down", HIDDEN, WIDTH, true, false},
    [LAYER_GATE_UP_BIAS] = {"gate_up_bias", EXPERTS, PROJECTION, false, true},
    [LAYER_DOWN_BIAS] = {"down_bias", EXPERTS, HIDDEN, false, true},
    /* Only an activation function can make a wrong one. */
    [LAYER_PROJECTED] = {"activation's result", CHOICES, PROJECTION, false, false},
    [LAYER_D_OUT] = {"d_out", TOKENS, HIDDEN, false, false},
    [LAYER_D_PROJECTED] = {"d_projected", CHOICES, PROJECTION, false, true},
    [LAYER_D_HIDDEN] = {"d_hidden", TOKENS, HIDDEN, false, true},
    [LAYER_D_WEIGHTS] = {"d_top_k_weights", TOKENS, TOP_K, false, true},
    [LAYER_D_GATE_UP] = {"d_gate_up", PROJECTION, HIDDEN, true, true},
    [LAYER_D_DOWN] = {"d_down", HIDDEN, WIDTH, true, true},
    [LAYER_D_GATE_UP_BIAS] = {"d_gate_up_bias", EXPERTS, PROJECTION, false, true},
    [LAYER_D_DOWN_BIAS] = {"d_down_bias", EXPERTS, HIDDEN, false, true},
};

/* The first tensor that has a side, or a dtype, is the model for the others. */
typedef struct reading {
  experts_call *call;
  bool transposed;
  matrix x[LAYER_TENSOR_COUNT]; /* As the caller shaped them. All zero if not given. */
  struct {
    bool is_set;
    int64_t length;
    layer_value model;
  } found[SIDE_COUNT];
  const char *dtype_model;
} reading;

/* `names` ends with a null. */
static bool parse_name(PyObject *value, const char *argument, const char *const *names,
                       const char *wanted, int *number) {
  if (!PyUnicode_Check(value)) return refuse_type(argument, NOT_IN_A_LIST, wanted, value);
  for (*number = 0; names[*number]; ++*number)
    if (PyUnicode_CompareWithASCIIString(value, names[*number]) == 0) return true;
  PyErr_Format(PyExc_ValueError, "%s must be %s, not %R", argument, wanted, value);
  return false;
}

static bool parse_activation(experts_call *call) {
  static const char *const activations[] = {"silu", "gelu", "gelu_tanh", "relu", "identity", NULL};
  static const char *const gatings[] = {"concatenated", "interleaved", "none", NULL};
  PyObject *given = call->given[LAYER_ACTIVATION];
  int activation = COVEY_IDENTITY, gating = COVEY_GATE_NONE;
  call->has_function = given && PyCallable_Check(given);
  if (given && !call->has_function &&
      !parse_name(given, "activation", activations,
                  "'silu', 'gelu', 'gelu_tanh', 'relu', 'identity' or a function", &activation))
    return false;
  if (given && !parse_name(call->given[LAYER_GATING], "gating", gatings,
                           "'concatenated', 'interleaved' or 'none'", &gating))
    return false;
  call->options = (covey_experts_options){.size = sizeof call->options,
                                          .activation = (covey_activation)activation,
                                          .gating = (covey_gating)gating};
  return true;
}

/* Its rows and columns are those of the table above. */
static matrix oriented(const reading *read, layer_value which) {
  const bool is_transposed = read->transposed && tensors[which].is_stack;
  return is_transposed ? matrix_transposed(read->x[which]) : read->x[which];
}

static bool refuse_shapes(const reading *read, const char *fault, layer_value one,
                          layer_value other) {
  PyErr_Format(PyExc_ValueError, "%s: %s has shape %s and %s has %s%s", fault, tensors[one].name,
               shape_of(&read->x[one]).text, tensors[other].name, shape_of(&read->x[other]).text,
               read->transposed ? ", with transposed=True" : "");
  return false;
}

static bool refuse_size(const char *name, const matrix *x, side which) {
  PyErr_Format(PyExc_ValueError, "%s has shape %s, over the limit of %lld for %s", name,
               shape_of(x).text, (long long)sides[which].limit, sides[which].name);
  return false;
}

/* The library checks the limits too, but not for tracers, and only once outputs are allocated. */
static bool match_side(reading *read, layer_value tensor, side which, int64_t length) {
  if (read->found[which].is_set)
    return !sides_differ(read->found[which].length, length) ||
           refuse_shapes(read, sides[which].mismatch, read->found[which].model, tensor);
  read->found[which].is_set = true;
  read->found[which].length = length;
  read->found[which].model = tensor;
  return length <= sides[which].limit || refuse_size(tensors[tensor].name, &read->x[tensor], which);
}

static bool match_shape(reading *read, layer_value which) {
  const bool is_stack = tensors[which].is_stack, swaps = is_stack && read->transposed;
  const side rows = tensors[which].rows, columns = tensors[which].columns;
  const matrix x = oriented(read, which);
  if (x.ndim != 2 + is_stack) {
    PyErr_Format(PyExc_ValueError, "%s must be %d-D, [%s%s, %s], not %d-D", tensors[which].name,
                 2 + is_stack, is_stack ? "experts, " : "", sides[swaps ? columns : rows].name,
                 sides[swaps ? rows : columns].name, x.ndim);
    return false;
  }
  return (!is_stack || match_side(read, which, EXPERTS, x.groups)) &&
         match_side(read, which, rows, x.rows) && match_side(read, which, columns, x.columns);
}

static bool match_dtype(reading *read, layer_value which) {
  experts_call *call = read->call;
  covey_experts_options *options = &call->options;
  const char *name = tensors[which].name;
  const covey_dtype dtype = read->x[which].dtype;
  if (which == LAYER_WEIGHTS) options->weights_dtype = dtype;
  if (which == LAYER_WEIGHTS || which == LAYER_D_WEIGHTS)
    return tensor_check_dtype(&call->reader, name, dtype, "top_k_weights", options->weights_dtype);
  if (!read->dtype_model) {
    read->dtype_model = name;
    options->dtype = dtype;
  }
  return tensor_check_dtype(&call->reader, name, dtype, read->dtype_model, options->dtype);
}

bool choices_fill(const matrix *index, covey_index_type type, covey_choices *choices) {
  const matrix x = index->ndim == 1 ? matrix_transposed(*index) : *index;
  *choices =
      (covey_choices){.tokens = x.rows, .top_k = x.columns, .index = input_of(&x), .type = type};
  return (x.rows <= COVEY_MAX_CHOICES && x.columns <= COVEY_MAX_CHOICES &&
          x.rows * x.columns <= COVEY_MAX_CHOICES) ||
         refuse_size(tensors[LAYER_INDEX].name, index, CHOICES);
}

static bool read_tensor(reading *read, layer_value which) {
  experts_call *call = read->call;
  PyObject *tensor = call->given[which];
  const char *name = tensors[which].name;
  matrix *x = &read->x[which];
  if (!tensor || (tensor == Py_None && tensors[which].may_be_none)) return true;
  if (which != LAYER_INDEX)
    return tensor_read(&call->reader, tensor, name, NOT_IN_A_LIST, x) && match_shape(read, which) &&
           match_dtype(read, which);
  covey_index_type type = COVEY_INT32;
  return tensor_read_integers(&call->reader, tensor, name, x, &type) && match_shape(read, which) &&
         choices_fill(x, type, &call->problem.choices);
}

static const char *width_fault(const reading *read, bool is_gated) {
  if (is_gated) return "a gated projection must be twice down's width";
  const bool lacks_gating = read->found[PROJECTION].model == LAYER_PROJECTED &&
                            read->found[PROJECTION].length == 2 * read->found[WIDTH].length;
  return lacks_gating ? "an activation function must do the gating too" : sides[WIDTH].mismatch;
}

/* The sides that follow from others. */
static bool check_derived_sides(const reading *read) {
  const experts_call *call = read->call;
  const int64_t tokens = read->found[TOKENS].length, top_k = read->found[TOP_K].length;
  if (read->found[CHOICES].is_set && tokens != UNKNOWN_SIDE && top_k != UNKNOWN_SIDE &&
      sides_differ(read->found[CHOICES].length, tokens * top_k))
    return refuse_shapes(read, "there must be a row for each choice", read->found[CHOICES].model,
                         LAYER_INDEX);
  const int64_t width = read->found[WIDTH].length;
  const bool is_gated = call->options.gating != COVEY_GATE_NONE;
  return !read->found[WIDTH].is_set || call->has_function || width == UNKNOWN_SIDE ||
         !sides_differ(read->found[PROJECTION].length, is_gated ? 2 * width : width) ||
         refuse_shapes(read, width_fault(read, is_gated), read->found[PROJECTION].model,
                       LAYER_DOWN);
}

/* Of the matrices with a row for each token or choice, which include the new output. */
static bool check_largest_matrix(const reading *read) {
  const int64_t tokens = read->found[TOKENS].length, top_k = read->found[TOP_K].length;
  const side widest =
      read->found[HIDDEN].length > read->found[PROJECTION].length ? HIDDEN : PROJECTION;
  const int64_t columns = read->found[widest].length;
  const int64_t rows = top_k == 0 && widest == HIDDEN ? tokens : tokens * top_k;
  if (rows * columns <= COVEY_MAX_OUTPUT_ELEMENTS) return true;
  PyErr_Format(PyExc_ValueError,
               "top_k_index has shape %s and %s has %s: %lld rows of %lld are over the limit of "
               "%lld elements",
               shape_of(&read->x[LAYER_INDEX]).text, tensors[read->found[widest].model].name,
               shape_of(&read->x[read->found[widest].model]).text, (long long)rows,
               (long long)columns, (long long)COVEY_MAX_OUTPUT_ELEMENTS);
  return false;
}

static covey_stack_input stack_input_of(matrix x) {
  return (covey_stack_input){x.data, x.group_stride, x.row_stride, x.col_stride};
}

static covey_stack_output stack_output_of(matrix x) {
  return (covey_stack_output){x.data, x.group_stride, x.row_stride, x.col_stride};
}

static void fill_records(const reading *read) {
  const matrix *x = read->x;
  covey_experts_problem *problem = &read->call->problem;
  problem->size = sizeof *problem;
  problem->choices.experts = read->found[EXPERTS].length;
  problem->hidden_size = read->found[HIDDEN].length;
  /* The first half alone has no gating, so that its projection may have any size. */
  problem->width = read->found[read->found[WIDTH].is_set ? WIDTH : PROJECTION].length;
  problem->hidden = input_of(&x[LAYER_HIDDEN]);
  problem->weights = input_of(&x[LAYER_WEIGHTS]);
  problem->gate_up = stack_input_of(oriented(read, LAYER_GATE_UP));
  problem->gate_up_bias = input_of(&x[LAYER_GATE_UP_BIAS]);
  problem->down = stack_input_of(oriented(read, LAYER_DOWN));
  problem->down_bias = input_of(&x[LAYER_DOWN_BIAS]);
  problem->projected = output_of(&x[LAYER_PROJECTED]);
  read->call->gradients =
      (covey_experts_gradients){.size = sizeof(covey_experts_gradients),
                                .d_out = input_of(&x[LAYER_D_OUT]),
                                .d_weights = output_of(&x[LAYER_D_WEIGHTS]),
                                .d_down = stack_output_of(oriented(read, LAYER_D_DOWN)),
                                .d_down_bias = output_of(&x[LAYER_D_DOWN_BIAS]),
                                .d_projected = output_of(&x[LAYER_D_PROJECTED]),
                                .d_hidden = output_of(&x[LAYER_D_HIDDEN]),
                                .d_gate_up = stack_output_of(oriented(read, LAYER_D_GATE_UP)),
                                .d_gate_up_bias = output_of(&x[LAYER_D_GATE_UP_BIAS])};
}

bool experts_problem_fill(experts_call *call, tensor_use use) {
  reading read = {.call = call};
  const layer_value first = call->given[LAYER_HIDDEN] ? LAYER_HIDDEN : LAYER_INDEX;
  if (!parse_activation(call) ||
      !arguments_parse_switch(call->given[LAYER_TRANSPOSED], "transposed", &read.transposed) ||
      !tensor_reader_open(&call->reader, use, call->given[first], tensors[first].name))
    return false;
  for (layer_value which = first; which < LAYER_TENSOR_COUNT; which++)
    if (!read_tensor(&read, which)) return false;
  fill_records(&read);
  return check_derived_sides(&read) && check_largest_matrix(&read);
}
