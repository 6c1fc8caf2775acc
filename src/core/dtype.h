/* The table of element types. Shared by host and device. */
#ifndef COVEY_CORE_DTYPE_H
#define COVEY_CORE_DTYPE_H

#include "core/inline.h"
#include "covey.h"

/* clang-format off */

/* X(argument, enumerator, name, bits, accumulator, is half, has short range). A half is a 16-bit
 * float, which tensor cores multiply as it is. A short range is less than the accumulator's. */
#define COVEY_DTYPES(X, argument)                               \
  X(argument, COVEY_F64,  "f64",  64, COVEY_F64, false, false)  \
  X(argument, COVEY_F32,  "f32",  32, COVEY_F32, false, false)  \
  X(argument, COVEY_BF16, "bf16", 16, COVEY_F32, true,  false)  \
  X(argument, COVEY_F16,  "f16",  16, COVEY_F32, true,  true)

#define COVEY_NAME_COLUMN(name, ...) name
#define COVEY_BITS_COLUMN(name, bits, ...) bits
#define COVEY_SIZE_COLUMN(name, bits, ...) ((bits) / 8)
#define COVEY_ACCUMULATOR_COLUMN(name, bits, accumulator, ...) accumulator
#define COVEY_HALF_COLUMN(name, bits, accumulator, is_half, ...) is_half
#define COVEY_RANGE_COLUMN(name, bits, accumulator, is_half, has_short_range) has_short_range

/* clang-format on */

/* The count is the length of an array that dtypes index, where COVEY_DTYPE_DEFAULT comes first. */
#define COVEY_ROW_ENUMERATOR(unused, enumerator, ...) enumerator##_ROW,
enum { COVEY_DTYPE_DEFAULT_ROW, COVEY_DTYPES(COVEY_ROW_ENUMERATOR, ) COVEY_DTYPE_COUNT };
#define COVEY_FIRST_DTYPE COVEY_F16

/* Defines `function`, which reads one column. */
#ifdef __CUDACC__
/* A kernel picks among constants, since an array would cost it a load. It is given only dtypes that
 * have a row, so it need test only for those whose cell differs from the first dtype's. */
#define COVEY_IF_FIRST(column, enumerator, ...)                                                    \
  (enumerator) == COVEY_FIRST_DTYPE ? column(__VA_ARGS__):
#define COVEY_IF_OTHER(column, enumerator, ...)                                                    \
  (column(__VA_ARGS__) != first && dtype == (enumerator)) ? column(__VA_ARGS__):
#define COVEY_DTYPE_READER(type, function, column)                                                 \
  COVEY_INLINE type function(covey_dtype dtype) {                                                  \
    constexpr type first = COVEY_DTYPES(COVEY_IF_FIRST, column)(type) 0;                           \
    return COVEY_DTYPES(COVEY_IF_OTHER, column) first;                                             \
  }
#else
/* The array's length refuses a table that leaves out one of covey.h's dtypes. */
#define COVEY_CELL(column, enumerator, ...) [enumerator] = column(__VA_ARGS__),
#define COVEY_DTYPE_READER(type, function, column)                                                 \
  COVEY_INLINE type function(covey_dtype dtype) {                                                  \
    static const type cells[COVEY_DTYPE_COUNT] = {COVEY_DTYPES(COVEY_CELL, column)};               \
    return cells[dtype];                                                                           \
  }

static inline const char *covey_dtype_name(covey_dtype dtype) {
  static const char *const names[] = {"default", COVEY_DTYPES(COVEY_CELL, COVEY_NAME_COLUMN)};
  return names[dtype];
}
#endif

COVEY_DTYPE_READER(int, covey_dtype_bits, COVEY_BITS_COLUMN)
COVEY_DTYPE_READER(int, covey_dtype_size, COVEY_SIZE_COLUMN) /* In whole bytes. */
COVEY_DTYPE_READER(covey_dtype, covey_accumulator_dtype, COVEY_ACCUMULATOR_COLUMN)
COVEY_DTYPE_READER(bool, covey_dtype_is_half, COVEY_HALF_COLUMN)
COVEY_DTYPE_READER(bool, covey_dtype_has_short_range, COVEY_RANGE_COLUMN)

COVEY_INLINE int covey_accumulator_size(covey_dtype dtype) {
  return covey_dtype_size(covey_accumulator_dtype(dtype));
}

COVEY_INLINE bool covey_dtype_is_known(covey_dtype dtype) {
  return dtype >= COVEY_FIRST_DTYPE && (unsigned)dtype < COVEY_DTYPE_COUNT;
}

#endif
