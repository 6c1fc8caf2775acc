/* covey.lora and its backward pass. */
#include "native/core/arguments.h"
#include "native/core/contexts.h"
#include "native/core/operands.h"
#include "native/operations.h"

#include "lora/operands.h"

static const covey_operand_table *const table = &covey_lora_operands;

/* After the options, which hold the scale alone, a pass takes a value for each of these operands.
 * Going forward, a base that is None stands for `out`, and an `out` that is None for a new tensor.
 * Going backward, a gradient that is None is not wanted. */
typedef struct pass {
  bool is_backward;
  Py_ssize_t value_count;
  int values[COVEY_LORA_OPERANDS];
} pass;

#define INPUTS COVEY_LORA_X, COVEY_LORA_INDEX, COVEY_LORA_A, COVEY_LORA_B
static const pass forward = {false, 6, {INPUTS, COVEY_LORA_BASE, COVEY_LORA_OUT}};
static const pass backward = {
    true, 8, {INPUTS, COVEY_LORA_D_OUT, COVEY_LORA_D_X, COVEY_LORA_D_A, COVEY_LORA_D_B}};

typedef struct lora_call {
  PyObject *given[COVEY_LORA_OPERANDS]; /* Borrowed. Null for what is absent. */
  tensor_reader tensors;
  covey_lora_problem problem;
  covey_apply_lora_gradients gradients;
} lora_call;

ROW_FUNCTION bool fill_operand(lora_call *call, operand_reader *reader, int which) {
  if (!call->given[which]) return true;
  if (!operand_read(reader, table, which, call->given[which]) ||
      !operand_check_rank(reader, table, which) || !operand_match_sides(reader, table, which) ||
      !operand_check_limits(reader, table, which) || !operand_match_dtype(reader, table, which))
    return false;
  const bool is_gradient = table->operands[which].record == COVEY_LORA_GRADIENTS_RECORD;
  operand_store(reader, table, which, is_gradient ? (void *)&call->gradients : &call->problem);
  return true;
}

/* The library checks this too, but not for tracers, and only once the output is allocated. */
static bool check_result_size(const covey_lora_problem *p) {
  if (p->tokens * p->n <= COVEY_MAX_OUTPUT_ELEMENTS) return true;
  PyErr_Format(PyExc_ValueError,
               "the result has shape (%lld, %lld), over the limit of %lld elements",
               (long long)p->tokens, (long long)p->n, (long long)COVEY_MAX_OUTPUT_ELEMENTS);
  return false;
}

static bool fill_records(lora_call *call, operand_reader *reader, tensor_use use) {
  if (!tensor_reader_open(&call->tensors, use, call->given[COVEY_LORA_X], "x")) return false;
  operands_start(reader, &call->tensors);
  COVEY_UNROLLED for (int which = 0; which < COVEY_LORA_OPERANDS; which++) {
    if (!fill_operand(call, reader, which)) return false;
  }
  covey_lora_problem *p = &call->problem;
  p->size = sizeof *p;
  p->tokens = reader->sides[COVEY_LORA_TOKENS];
  p->adapters = reader->sides[COVEY_LORA_ADAPTERS];
  p->n = reader->sides[COVEY_LORA_N];
  p->k = reader->sides[COVEY_LORA_K];
  p->lora.rank = reader->sides[COVEY_LORA_RANK];
  if (!call->given[COVEY_LORA_BASE]) p->base = covey_input_of(p->out);
  call->gradients.size = sizeof call->gradients;
  return check_result_size(p);
}

static bool launch(lora_call *call, const pass *what, covey_dtype dtype) {
  const int gpu = tensor_reader_gpu(&call->tensors);
  covey_gemm_options products = {.dtype = dtype};
  launch_site site;
  if (!torch_follow_tf32(gpu, &products) || !launch_begin(gpu, &site)) return false;
  const covey_lora_options options = {.size = sizeof options,
                                      .dtype = dtype,
                                      .allow_tf32 = products.allow_tf32,
                                      .fresh_outputs = !call->given[COVEY_LORA_OUT]};
  return launch_end(&site,
                    what->is_backward
                        ? covey_apply_lora_backward(site.context, &options, &call->problem,
                                                    &call->gradients, site.stream)
                        : covey_apply_lora(site.context, &options, &call->problem, site.stream));
}

static PyObject *run(lora_call *call, const operand_reader *reader, const pass *what) {
  const covey_dtype dtype = reader->dtypes[COVEY_INPUT_DTYPE];
  if (what->is_backward) return launch(call, what, dtype) ? Py_NewRef(Py_None) : NULL;
  PyObject *out = call->given[COVEY_LORA_OUT];
  if (out)
    return launch(call, what, dtype) && tensor_note_written(&call->tensors, out) ? Py_NewRef(out)
                                                                                 : NULL;
  matrix layout = operand_layout(reader, table, COVEY_LORA_OUT);
  PyObject *made = tensor_create(&call->tensors, &layout);
  operand_store_as(table, COVEY_LORA_OUT, &layout, &call->problem);
  if (made && !launch(call, what, dtype)) Py_CLEAR(made);
  return made;
}

static PyObject *with_pass(PyObject *const *values, Py_ssize_t value_count, const pass *what,
                           tensor_use use) {
  if (!arguments_check_count(value_count, 1 + what->value_count)) return NULL;
  lora_call call = {0};
  for (Py_ssize_t i = 0; i < what->value_count; i++) {
    const int which = what->values[i];
    const bool is_optional = which > COVEY_LORA_B && which != COVEY_LORA_D_OUT;
    if (!is_optional || values[1 + i] != Py_None) call.given[which] = values[1 + i];
  }
  operand_reader reader;
  PyObject *scale = NULL, *result = NULL;
  if (arguments_read_options(values[0], 1, &scale) &&
      arguments_parse_real(scale, "scale", NOT_IN_A_LIST, "a real number", &call.problem.scale) &&
      fill_records(&call, &reader, use))
    result = use == USE_SHAPES ? Py_NewRef(Py_None) : run(&call, &reader, what);
  return tensor_reader_finish(&call.tensors, result);
}

DEFINE_ENTRY(lora, with_pass, &forward, USE_OR_HAND_OVER)
DEFINE_ENTRY(compute_lora, with_pass, &forward, USE_DIRECTLY)
DEFINE_ENTRY(check_lora, with_pass, &forward, USE_SHAPES)
DEFINE_ENTRY(compute_lora_backward, with_pass, &backward, USE_DIRECTLY)

bool lora_add_to(PyObject *module) {
  static PyMethodDef functions[] = {
      {"lora", FASTCALL(lora), "As gemm, for covey.lora."},
      {"compute_lora", FASTCALL(compute_lora), "As compute, for covey.lora."},
      {"check_lora", FASTCALL(check_lora), "As check, for covey.lora."},
      {"compute_lora_backward", FASTCALL(compute_lora_backward), "Fills covey.lora's gradients."},
      {0}};
  return PyModule_AddFunctions(module, functions) == 0;
}
