#include "native/core/operands.h"

name_text operand_name(const operand_reader *reader, const covey_operand_table *table, int which) {
  return name_in_call(covey_python_name(&table->operands[which].names, reader->index),
                      reader->index);
}

shape_text operand_shape(const operand_reader *reader, int which) {
  const matrix *x = &reader->x[which];
  matrix given =
      (reader->given_transposed >> which & 1) && x->ndim == 3 ? matrix_transposed(*x) : *x;
  if (reader->given_rows_first >> which & 1) given = matrix_rows_first(given);
  return shape_of(&given);
}

void operand_refuse_rank(const operand_reader *reader, const covey_operand_table *table,
                         int which) {
  const covey_operand_row *row = &table->operands[which];
  const bool swaps = (reader->given_transposed >> which & 1) && row->rank == 3;
  char sides[96] = "";
  for (int axis = 0; axis < row->rank && axis < COVEY_MAX_RANK; axis++) {
    const char *name = table->sides[row->sides[swaps && axis > 0 ? 3 - axis : axis]].python_name;
    if (!name) break;
    const size_t length = strlen(sides);
    PyOS_snprintf(sides + length, sizeof sides - length, "%s%s%s", axis == 0 ? " [" : " ", name,
                  axis == row->rank - 1 ? "]," : ",");
  }
  PyErr_Format(PyExc_ValueError, "%s must be %d-D,%s not %d-D",
               operand_name(reader, table, which).text, row->rank, sides, reader->x[which].ndim);
}

static name_text dtype_model(const operand_reader *reader, const covey_operand_table *table,
                             covey_dtype_rule rule) {
  if (rule == COVEY_ACCUMULATOR_DTYPE) return name_in_call("the accumulator", NOT_IN_A_LIST);
  const covey_names *names = &table->operands[reader->dtype_models[rule]].names;
  const Py_ssize_t first = reader->index == NOT_IN_A_LIST ? NOT_IN_A_LIST : reader->model_index;
  return name_in_call(covey_python_name(names, first), first);
}

void operand_refuse_dtype(const operand_reader *reader, const covey_operand_table *table, int which,
                          const char *model, covey_dtype wanted) {
  PyObject *dtypes = reader->tensors->dtypes;
  PyErr_Format(PyExc_TypeError, "%s has dtype %S, but %s has %S",
               operand_name(reader, table, which).text,
               PyTuple_GetItem(dtypes, reader->x[which].dtype),
               (model ? name_in_call(model, NOT_IN_A_LIST)
                      : dtype_model(reader, table, table->operands[which].dtype))
                   .text,
               PyTuple_GetItem(dtypes, wanted));
}

void operand_refuse_partner(const operand_reader *reader, const covey_operand_table *table,
                            int which) {
  PyErr_Format(PyExc_TypeError, "%s is quantised, so %s must be float16 or bfloat16, not %S",
               operand_name(reader, table, which).text,
               dtype_model(reader, table, table->operands[which].dtype).text,
               PyTuple_GetItem(reader->tensors->dtypes, operand_dtype(reader, table, which)));
}

void operand_refuse_shapes(const operand_reader *reader, const covey_operand_table *table,
                           const char *fault, int one, int other) {
  PyErr_Format(PyExc_ValueError, "%s: %s has shape %s and %s has %s%s", fault,
               operand_name(reader, table, one).text, operand_shape(reader, one).text,
               operand_name(reader, table, other).text, operand_shape(reader, other).text,
               reader->given_transposed & (1U << one | 1U << other) ? ", with transposed=True"
                                                                    : "");
}

void operand_refuse_limit(const operand_reader *reader, const covey_operand_table *table, int which,
                          const covey_side_row *side) {
  PyErr_Format(PyExc_ValueError, "%s has shape %s, over the limit of %lld %s%s",
               operand_name(reader, table, which).text, operand_shape(reader, which).text,
               (long long)side->limit, side->limit_words ? side->limit_words : "for ",
               side->limit_words ? "" : side->python_name);
}

void operand_refuse_result(const operand_reader *reader, const covey_operand_table *table,
                           int which, const char *model, const matrix *wanted) {
  PyErr_Format(PyExc_ValueError, "%s has shape %s, but %s has %s",
               operand_name(reader, table, which).text, operand_shape(reader, which).text, model,
               shape_of(wanted).text);
}
