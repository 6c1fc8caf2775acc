/* Reads one problem's tensors as an operation's operand table describes them, and writes them into
 * the library's records.
 *
 * Each function takes the table and the number of a row. They are always inlined, so that a row
 * costs nothing where both are constants. */
#ifndef COVEY_PYTHON_OPERANDS_H
#define COVEY_PYTHON_OPERANDS_H

#include "native/core/quantized.h"

#define ROW_FUNCTION __attribute__((always_inline)) static inline

/* The first tensor that has a side, or falls under a dtype rule, is the model for the others. */
typedef struct operand_reader {
  tensor_reader *tensors;
  Py_ssize_t index;          /* The problem's, or NOT_IN_A_LIST. */
  uint32_t given_transposed; /* A bit for each operand that, if 3-D, came with its last two sides
                                swapped. */
  uint32_t given_rows_first; /* A bit for each operand whose groups and rows came swapped. */
  covey_dtype dtypes[COVEY_FLOAT_RULES]; /* Zero before the model. They hold for a whole list. */
  int dtype_models[COVEY_FLOAT_RULES];
  Py_ssize_t model_index; /* In a list, the problem that has those. */
  int64_t sides[COVEY_MOST_SIDES];
  bool has_side[COVEY_MOST_SIDES];
  int side_models[COVEY_MOST_SIDES];
  matrix x[COVEY_MOST_OPERANDS]; /* Of those that have been read. */
  covey_index_type index_types[COVEY_MOST_OPERANDS];
} operand_reader;

static inline void operands_forget_sides(operand_reader *reader) {
  memset(reader->has_side, 0, sizeof reader->has_side);
}

static inline void operands_start(operand_reader *reader, tensor_reader *tensors) {
  reader->tensors = tensors;
  reader->index = NOT_IN_A_LIST;
  reader->model_index = 0;
  reader->given_transposed = 0;
  reader->given_rows_first = 0;
  memset(reader->dtypes, 0, sizeof reader->dtypes);
  memset(reader->sides, 0, sizeof reader->sides);
  operands_forget_sides(reader);
}

/* ---- Messages -------------------------------------------------------------------------------- */

/* Such as "Q[3]". */
name_text operand_name(const operand_reader *reader, const covey_operand_table *table, int which);

/* As the caller gave it. */
shape_text operand_shape(const operand_reader *reader, int which);

/* Each refusal raises. FAIL makes it false where the compiler can see that no path goes on. */
#define REFUSAL __attribute__((cold)) void
#define FAIL(refusal) ((refusal), false)

REFUSAL operand_refuse_rank(const operand_reader *reader, const covey_operand_table *table,
                            int which);

/* `model` has the dtype `wanted`. Null stands for the model of the operand's rule. */
REFUSAL operand_refuse_dtype(const operand_reader *reader, const covey_operand_table *table,
                             int which, const char *model, covey_dtype wanted);

REFUSAL operand_refuse_partner(const operand_reader *reader, const covey_operand_table *table,
                               int which);

REFUSAL operand_refuse_shapes(const operand_reader *reader, const covey_operand_table *table,
                              const char *fault, int one, int other);

REFUSAL operand_refuse_limit(const operand_reader *reader, const covey_operand_table *table,
                             int which, const covey_side_row *side);

/* The operand should have had the shape of `wanted`, which the message calls `model`. */
REFUSAL operand_refuse_result(const operand_reader *reader, const covey_operand_table *table,
                              int which, const char *model, const matrix *wanted);

/* ---- Reading and checking -------------------------------------------------------------------- */

/* Sets reader->x[which], whatever the tensor's shape. */
ROW_FUNCTION bool operand_read(operand_reader *reader, const covey_operand_table *table, int which,
                               PyObject *tensor) {
  const covey_operand_row *row = &table->operands[which];
  const char *name = covey_python_name(&row->names, reader->index);
  if (!covey_holds_integers(row))
    return tensor_read(reader->tensors, tensor, name, reader->index, &reader->x[which]);
  return tensor_read_integers(reader->tensors, tensor, name, row->is_dense, &reader->x[which],
                              &reader->index_types[which]);
}

/* The same for a Quantized, as quantized_read does it. */
ROW_FUNCTION bool operand_read_quantized(operand_reader *reader, const covey_operand_table *table,
                                         int which, PyObject *weights, bool will_be_transposed,
                                         covey_quantization *quantization) {
  const char *name = covey_python_name(&table->operands[which].names, reader->index);
  return quantized_read(reader->tensors, weights, name, reader->index, will_be_transposed,
                        &reader->x[which], quantization);
}

/* Of a matrix of weights that has been read, or described by a tracer. */
ROW_FUNCTION bool operand_is_quantized(const operand_reader *reader, int which) {
  return reader->x[which].dtype == COVEY_DTYPE_DEFAULT;
}

ROW_FUNCTION bool operand_check_rank(const operand_reader *reader, const covey_operand_table *table,
                                     int which) {
  return reader->x[which].ndim == table->operands[which].rank ||
         FAIL(operand_refuse_rank(reader, table, which));
}

ROW_FUNCTION bool operand_check_dtype(const operand_reader *reader,
                                      const covey_operand_table *table, int which,
                                      const char *model, covey_dtype wanted) {
  return reader->x[which].dtype == wanted ||
         FAIL(operand_refuse_dtype(reader, table, which, model, wanted));
}

/* The dtype that an operand's rule has come to. */
ROW_FUNCTION covey_dtype operand_dtype(const operand_reader *reader,
                                       const covey_operand_table *table, int which) {
  const covey_dtype_rule rule = table->operands[which].dtype;
  if (rule != COVEY_ACCUMULATOR_DTYPE) return reader->dtypes[rule];
  return covey_accumulator_dtype(reader->dtypes[COVEY_INPUT_DTYPE]);
}

/* Checks the dtype against its rule's model, or makes the operand that model. */
ROW_FUNCTION bool operand_match_dtype(operand_reader *reader, const covey_operand_table *table,
                                      int which) {
  const covey_operand_row *row = &table->operands[which];
  if (covey_holds_integers(row)) return true;
  const covey_dtype wanted = operand_dtype(reader, table, which);
  if (wanted) return operand_check_dtype(reader, table, which, NULL, wanted);
  reader->dtypes[row->dtype] = reader->x[which].dtype;
  reader->dtype_models[row->dtype] = which;
  return true;
}

/* The same for weights, once their rule has its model. Quantised ones need that to have 16 bits. */
ROW_FUNCTION bool operand_match_weights_dtype(operand_reader *reader,
                                              const covey_operand_table *table, int which) {
  if (!operand_is_quantized(reader, which)) return operand_match_dtype(reader, table, which);
  return covey_dtype_is_half(operand_dtype(reader, table, which)) ||
         FAIL(operand_refuse_partner(reader, table, which));
}

/* Along a row's `axis`. A tensor with more dimensions than the row has its sides last. */
ROW_FUNCTION int64_t operand_length(const matrix *x, const covey_operand_row *row, int axis) {
  const int from_end = row->rank - axis;
  if (from_end == 4) return x->members;
  return from_end == 1 ? x->columns : (from_end == 2 ? x->rows : x->groups);
}

/* The same as operand_match_dtype, for each side. */
ROW_FUNCTION bool operand_match_sides(operand_reader *reader, const covey_operand_table *table,
                                      int which) {
  const covey_operand_row *row = &table->operands[which];
  COVEY_UNROLLED for (int axis = 0; axis < COVEY_MAX_RANK; axis++) {
    if (axis >= row->rank) break;
    const int side = row->sides[axis];
    const int64_t length = operand_length(&reader->x[which], row, axis);
    if (!reader->has_side[side]) {
      reader->has_side[side] = true;
      reader->sides[side] = length;
      reader->side_models[side] = which;
    } else if (sides_differ(reader->sides[side], length)) {
      return FAIL(operand_refuse_shapes(reader, table, table->sides[side].mismatch,
                                        reader->side_models[side], which));
    }
  }
  return true;
}

/* The library checks the limits too, but not for tracers, and only once outputs are allocated. */
ROW_FUNCTION bool operand_check_limits(const operand_reader *reader,
                                       const covey_operand_table *table, int which) {
  const covey_operand_row *row = &table->operands[which];
  COVEY_UNROLLED for (int axis = 0; axis < COVEY_MAX_RANK; axis++) {
    if (axis >= row->rank) break;
    const covey_side_row *side = &table->sides[row->sides[axis]];
    if (operand_length(&reader->x[which], row, axis) > side->limit)
      return FAIL(operand_refuse_limit(reader, table, which, side));
  }
  return true;
}

/* That of a new contiguous tensor, from the sides and dtypes found so far. */
ROW_FUNCTION matrix operand_layout(const operand_reader *reader, const covey_operand_table *table,
                                   int which) {
  const covey_operand_row *row = &table->operands[which];
  const int rank = row->rank;
  return matrix_contiguous(
      rank, rank >= 3 ? reader->sides[row->sides[rank - 3]] : 1,
      rank >= 2 ? reader->sides[row->sides[rank - 2]] : 1, reader->sides[row->sides[rank - 1]],
      covey_holds_integers(row) ? COVEY_DTYPE_DEFAULT : operand_dtype(reader, table, which));
}

/* For an output that the caller gives, whose sides are all known. */
ROW_FUNCTION bool operand_check_result(const operand_reader *reader,
                                       const covey_operand_table *table, int which,
                                       const char *model) {
  const matrix layout = operand_layout(reader, table, which);
  if (!shapes_differ(&reader->x[which], &layout)) return true;
  const matrix wanted = layout; /* A copy, so that a sound call need not build one. */
  return FAIL(operand_refuse_result(reader, table, which, model, &wanted));
}

/* ---- Writing records ------------------------------------------------------------------------- */

/* `record` is the one that the row names. */
ROW_FUNCTION void operand_store_as(const covey_operand_table *table, int which, const matrix *x,
                                   void *record) {
  const covey_operand_row *row = &table->operands[which];
  char *place = (char *)record + row->at;
  memcpy(place, (const void *)&x->data, sizeof x->data);
  if (row->is_dense) return;
  int64_t *stride = (int64_t *)(place + sizeof x->data);
  if (row->rank == 4) *stride++ = x->member_stride;
  if (row->rank >= 3) *stride++ = x->group_stride;
  if (row->rank >= 2) *stride++ = x->row_stride;
  *stride = x->col_stride;
}

/* The same for an operand that has been read. */
ROW_FUNCTION void operand_store(const operand_reader *reader, const covey_operand_table *table,
                                int which, void *record) {
  const covey_operand_row *row = &table->operands[which];
  operand_store_as(table, which, &reader->x[which], record);
  if (row->dtype == COVEY_ANY_INDEX)
    *(covey_index_type *)((char *)record + row->type_at) = reader->index_types[which];
}

#endif
