/* A tensor or an array, as the rule for shapes and dtypes sees it. */
#ifndef COVEY_PYTHON_MATRIX_H
#define COVEY_PYTHON_MATRIX_H

#include <Python.h>
#include <covey.h>
#include <stdbool.h>
#include <string.h>

#include "core/operand.h"

/* A side of a traced tensor that only the run will know. */
enum { UNKNOWN_SIDE = -1 };

static inline bool sides_differ(int64_t one, int64_t other) {
  return one != other && one != UNKNOWN_SIDE && other != UNKNOWN_SIDE;
}

enum { MOST_DIMENSIONS = 4 };

/* Up to four dimensions, padded on the left with sides of 1 as broadcasting does. */
typedef struct matrix {
  void *data;
  int64_t groups, rows, columns, group_stride, row_stride, col_stride;
  int ndim; /* The tensor's own. Above 4, the sides and strides are those of its last four. */
  covey_dtype dtype;              /* COVEY_DTYPE_DEFAULT for integers, booleans and a Quantized. */
  int64_t members, member_stride; /* The side before the groups, which only attention has. */
} matrix;

static inline matrix matrix_from(void *data, int ndim, const int64_t *shape, const int64_t *strides,
                                 covey_dtype dtype) {
  return (matrix){.data = data,
                  .groups = ndim >= 3 ? shape[ndim - 3] : 1,
                  .rows = ndim >= 2 ? shape[ndim - 2] : 1,
                  .columns = ndim >= 1 ? shape[ndim - 1] : 1,
                  .group_stride = ndim >= 3 ? strides[ndim - 3] : 0,
                  .row_stride = ndim >= 2 ? strides[ndim - 2] : 0,
                  .col_stride = ndim >= 1 ? strides[ndim - 1] : 0,
                  .ndim = ndim,
                  .dtype = dtype,
                  .members = ndim >= 4 ? shape[ndim - 4] : 1,
                  .member_stride = ndim >= 4 ? strides[ndim - 4] : 0};
}

static inline matrix matrix_transposed(matrix x) {
  matrix swapped = x;
  swapped.rows = x.columns;
  swapped.columns = x.rows;
  swapped.row_stride = x.col_stride;
  swapped.col_stride = x.row_stride;
  return swapped;
}

static inline matrix matrix_rows_first(matrix x) {
  matrix swapped = x;
  swapped.groups = x.rows;
  swapped.rows = x.groups;
  swapped.group_stride = x.row_stride;
  swapped.row_stride = x.group_stride;
  return swapped;
}

/* In their last three sides. */
static inline bool shapes_differ(const matrix *one, const matrix *other) {
  return sides_differ(one->groups, other->groups) || sides_differ(one->rows, other->rows) ||
         sides_differ(one->columns, other->columns);
}

/* The shape and the strides, padded to four. The last ndim of each are the matrix's own. */
typedef struct dimensions {
  int64_t shape[MOST_DIMENSIONS], strides[MOST_DIMENSIONS];
} dimensions;

static inline dimensions matrix_dimensions(const matrix *x) {
  return (dimensions){{x->members, x->groups, x->rows, x->columns},
                      {x->member_stride, x->group_stride, x->row_stride, x->col_stride}};
}

/* A new tuple of the last `ndim`. */
static inline PyObject *dimensions_tuple(const int64_t padded[MOST_DIMENSIONS], int ndim) {
  const long long members = padded[0], groups = padded[1], rows = padded[2], columns = padded[3];
  if (ndim == 1) return Py_BuildValue("(L)", columns);
  if (ndim == 4) return Py_BuildValue("LLLL", members, groups, rows, columns);
  return ndim == 3 ? Py_BuildValue("LLL", groups, rows, columns)
                   : Py_BuildValue("LL", rows, columns);
}

typedef struct shape_text {
  char text[96];
} shape_text;

/* For up to four dimensions. */
static inline shape_text shape_of(const matrix *x) {
  const long long groups = x->groups, rows = x->rows, columns = x->columns;
  shape_text shape;
  if (x->ndim == 4)
    PyOS_snprintf(shape.text, sizeof shape.text, "[%lld, %lld, %lld, %lld]", (long long)x->members,
                  groups, rows, columns);
  else if (x->ndim == 3)
    PyOS_snprintf(shape.text, sizeof shape.text, "[%lld, %lld, %lld]", groups, rows, columns);
  else if (x->ndim == 2)
    PyOS_snprintf(shape.text, sizeof shape.text, "[%lld, %lld]", rows, columns);
  else
    PyOS_snprintf(shape.text, sizeof shape.text, x->ndim == 1 ? "[%lld]" : "[]", columns);
  return shape;
}

/* The layout of a new row-major tensor, with torch's strides. `groups` is 1 unless ndim is 3. */
static inline matrix matrix_contiguous(int ndim, int64_t groups, int64_t rows, int64_t columns,
                                       covey_dtype dtype) {
  const int64_t pitch = columns ? columns : 1;
  return (matrix){NULL, groups, rows, columns, (rows ? rows : 1) * pitch, pitch, 1,
                  ndim, dtype,  1,    0};
}

#endif
