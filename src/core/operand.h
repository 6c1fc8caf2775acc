/* The form of an operation's operand table. The library's checks, its messages and the Python
 * extension's reader all walk these tables, so this header calls nothing in the library.
 *
 * The tables are constants. A function here that is inlined for one row costs what the same code
 * written out for that operand would. */
#ifndef COVEY_CORE_OPERAND_H
#define COVEY_CORE_OPERAND_H

#include <stddef.h>

#include "core/dtype.h"

/* For a loop over a table's rows or an array's sides. */
#define COVEY_UNROLLED _Pragma("GCC unroll 29")

enum {
  COVEY_MOST_OPERANDS = 29,
  COVEY_MOST_SIDES = 14,
  COVEY_MOST_RECORDS = 4,
  COVEY_MAX_RANK = 4
};

/* Stands for a problem's index where a call has one problem and takes no list. */
enum { COVEY_NOT_IN_A_LIST = -1 };

typedef struct covey_names {
  const char *c, *python;
  const char *python_list; /* Of a list of such tensors, if that differs. */
} covey_names;

static inline const char *covey_python_name(const covey_names *names, int64_t index) {
  return index != COVEY_NOT_IN_A_LIST && names->python_list ? names->python_list : names->python;
}

/* One of a problem's sizes, which several operands may share. */
typedef struct covey_side_row {
  const char *c_name;      /* Null if the library derives it, or checks it by other means. */
  const char *python_name; /* As in "[tokens, heads, dim]". Null if messages name no sides. */
  const char *mismatch;    /* What Python says of two tensors that disagree on it. */
  int64_t limit;
  const char *limit_words; /* What follows "over the limit of 256", if not "for" and the name. */
} covey_side_row;

/* Operands with the same rule have the same dtype. */
typedef enum covey_dtype_rule {
  COVEY_INPUT_DTYPE,
  COVEY_OUTPUT_DTYPE,
  COVEY_BIAS_DTYPE,
  COVEY_WEIGHTS_DTYPE,     /* Of routing weights, or of rotary tables. */
  COVEY_ACCUMULATOR_DTYPE, /* That of the inputs' sums. */
  COVEY_SINKS_DTYPE,
  COVEY_SLOPES_DTYPE,
  COVEY_BOOLEANS, /* Its dtype stays COVEY_DTYPE_DEFAULT, which in an array stands for bytes. */
  COVEY_FLOAT_RULES,
  COVEY_ANY_INDEX = COVEY_FLOAT_RULES, /* int32 or int64, as the record says. */
  COVEY_INT32_INDEX
} covey_dtype_rule;

typedef struct covey_operand_row {
  covey_names names;
  int rank, sides[COVEY_MAX_RANK];
  covey_dtype_rule dtype;
  /* Sets of the operation's own bits, which say what a call does: see covey_problem_view. */
  int readers, writers, optional_for;
  /* The address lies at byte `at` of a record. A stride for each side follows, unless it is a dense
   * vector or matrix. */
  bool is_dense;
  bool sums_first_side; /* An output whose first stride may be 0, and which then gets a sum. */
  int record;
  size_t at;
  /* Where that record has the covey_index_type, under COVEY_ANY_INDEX. */
  size_t type_at;
  const char *type_name;
} covey_operand_row;

#define COVEY_SIDES(...) .rank = sizeof((int[]){__VA_ARGS__}) / sizeof(int), .sides = {__VA_ARGS__}
#define COVEY_AT(number, type, member) .record = (number), .at = offsetof(type, member)
#define COVEY_INDEX_TYPE_AT(type, member)                                                          \
  .dtype = COVEY_ANY_INDEX, .type_at = offsetof(type, member), .type_name = #member

typedef struct covey_operand_table {
  const covey_operand_row *operands;
  const covey_side_row *sides;
  int operand_count, side_count;
} covey_operand_table;

#define COVEY_DEFINE_OPERAND_TABLE(name, operands, sides)                                          \
  static_assert(sizeof(operands) / sizeof *(operands) <= COVEY_MOST_OPERANDS &&                    \
                    sizeof(sides) / sizeof *(sides) <= COVEY_MOST_SIDES,                           \
                "a check holds them all");                                                         \
  static const covey_operand_table name = {operands, sides, sizeof(operands) / sizeof *(operands), \
                                           sizeof(sides) / sizeof *(sides)}

/* What a table's rows refer to, for one problem. */
typedef struct covey_problem_view {
  const void *records[COVEY_MOST_RECORDS];
  int64_t sides[COVEY_MOST_SIDES];
  covey_dtype dtypes[COVEY_FLOAT_RULES];
  int uses; /* An operand is read or written if its `readers` or `writers` have one of these. */
} covey_problem_view;

static inline bool covey_holds_integers(const covey_operand_row *row) {
  return row->dtype >= COVEY_FLOAT_RULES;
}

/* How many operands a call writes, at most. */
static inline int covey_count_outputs(const covey_operand_table *table, int uses) {
  int count = 0;
  for (int at = 0; at < table->operand_count; ++at)
    count += (table->operands[at].writers & uses) != 0;
  return count;
}

#endif
