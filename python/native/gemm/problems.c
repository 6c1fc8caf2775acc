#include "native/gemm/problems.h"

typedef struct filling {
  const gemm_arguments *arguments;
  tensor_reader *reader;
  covey_gemm_options *options; /* Each dtype is zero until a tensor has settled it. */
  covey_dtype asked_out_dtype; /* Zero if not given. */
  Py_ssize_t index;
} filling;

static bool check_dtype(const filling *at, const char *name, covey_dtype dtype, const char *model,
                        covey_dtype wanted) {
  if (dtype == wanted) return true;
  PyErr_Format(PyExc_TypeError, "%s[%zd] has dtype %S, but %s has %S", name, at->index,
               PyTuple_GetItem(at->reader->dtypes, dtype), model,
               PyTuple_GetItem(at->reader->dtypes, wanted));
  return false;
}

static bool read_matrix(const filling *at, PyObject *list, const char *name, matrix *result) {
  if (!tensor_read(at->reader, PyTuple_GetItem(list, at->index), name, at->index, result))
    return false;
  if (result->ndim == 2) return true;
  PyErr_Format(PyExc_ValueError, "%s[%zd] must be 2-D, not %d-D", name, at->index, result->ndim);
  return false;
}

static bool fill_product(const filling *at, covey_gemm_problem *problem) {
  matrix a, b;
  if (!read_matrix(at, at->arguments->a, "A", &a) || !read_matrix(at, at->arguments->b, "B", &b))
    return false;
  if (at->arguments->flags & FLAG_TRANSPOSE_A) a = matrix_transposed(a);
  if (at->arguments->flags & FLAG_TRANSPOSE_B) b = matrix_transposed(b);
  if (at->index == 0) at->options->dtype = a.dtype;
  if (!check_dtype(at, "A", a.dtype, "A[0]", at->options->dtype) ||
      !check_dtype(at, "B", b.dtype, "A[0]", at->options->dtype))
    return false;

  const long long m = a.rows, n = b.columns, k = a.columns;
  if (sides_differ(k, b.rows)) {
    PyErr_Format(PyExc_ValueError,
                 "inner sizes differ: A[%zd] has shape [%lld, %lld] and B[%zd] has [%lld, %lld]",
                 at->index, m, k, at->index, (long long)b.rows, n);
    return false;
  }
  /* The library checks this too, but only after the output would have been allocated. */
  long long elements = 0;
  if (__builtin_mul_overflow(m, n, &elements) || elements > COVEY_MAX_OUTPUT_ELEMENTS) {
    PyErr_Format(PyExc_ValueError,
                 "A[%zd] @ B[%zd] has shape [%lld, %lld], over the limit of %lld elements",
                 at->index, at->index, m, n, (long long)COVEY_MAX_OUTPUT_ELEMENTS);
    return false;
  }
  *problem = (covey_gemm_problem){.m = m,
                                  .n = n,
                                  .k = k,
                                  .a = {a.data, a.row_stride, a.col_stride},
                                  .b = {b.data, b.row_stride, b.col_stride},
                                  .alpha = factor_at(&at->arguments->alpha, at->index)};
  return true;
}

bool check_out_dtype(PyObject *dtypes, const char *source, covey_dtype out_dtype,
                     covey_dtype dtype) {
  if (out_dtype == dtype || (out_dtype == COVEY_F32 && dtype_size(dtype) == 2)) return true;
  PyErr_Format(PyExc_TypeError, "%s is %S, but inputs of %S give that dtype%s", source,
               PyTuple_GetItem(dtypes, out_dtype), PyTuple_GetItem(dtypes, dtype),
               dtype_size(dtype) == 2 ? " or float32" : " only");
  return false;
}

static bool settle_out_dtype(const filling *at, const char *source, covey_dtype out_dtype) {
  at->options->out_dtype = out_dtype;
  return check_out_dtype(at->reader->dtypes, source, out_dtype, at->options->dtype);
}

static bool fill_output(const filling *at, covey_gemm_problem *problem) {
  const covey_dtype asked = at->asked_out_dtype;
  if (!at->arguments->out)
    return at->index > 0 || settle_out_dtype(at, "out_dtype", asked ? asked : at->options->dtype);

  matrix d;
  if (!read_matrix(at, at->arguments->out, "out", &d)) return false;
  if (at->index == 0 &&
      !settle_out_dtype(at, asked ? "out_dtype" : "out[0]'s dtype", asked ? asked : d.dtype))
    return false;
  if (!check_dtype(at, "out", d.dtype, asked ? "out_dtype" : "out[0]", at->options->out_dtype))
    return false;
  if (sides_differ(d.rows, problem->m) || sides_differ(d.columns, problem->n)) {
    PyErr_Format(PyExc_ValueError,
                 "out[%zd] has shape [%lld, %lld], but the product has [%lld, %lld]", at->index,
                 (long long)d.rows, (long long)d.columns, (long long)problem->m,
                 (long long)problem->n);
    return false;
  }
  problem->d = (covey_output){d.data, d.row_stride, d.col_stride};
  return true;
}

/* Reads a member of C or bias, and broadcasts it to the output's shape. */
static bool read_addend(const filling *at, PyObject *tensor, const char *name,
                        const covey_gemm_problem *problem, covey_input *input, covey_dtype *dtype) {
  matrix x;
  if (!tensor_read(at->reader, tensor, name, at->index, &x)) return false;
  const bool all_rows = !sides_differ(x.rows, problem->m);
  const bool all_columns = !sides_differ(x.columns, problem->n);
  if (x.ndim <= 2 && (all_rows || x.rows == 1) && (all_columns || x.columns == 1)) {
    *input = (covey_input){x.data, all_rows ? x.row_stride : 0, all_columns ? x.col_stride : 0};
    *dtype = x.dtype;
    return true;
  }
  PyObject *shape = PyObject_GetAttrString(tensor, "shape");
  PyObject *sides = shape ? PySequence_List(shape) : NULL;
  if (sides)
    PyErr_Format(PyExc_ValueError, "%s[%zd] has shape %S, which does not broadcast to [%lld, %lld]",
                 name, at->index, sides, (long long)problem->m, (long long)problem->n);
  Py_XDECREF(sides);
  Py_XDECREF(shape);
  return false;
}

static PyObject *optional_member(PyObject *list, Py_ssize_t index) {
  return list ? PyTuple_GetItem(list, index) : Py_None;
}

static bool fill_c(const filling *at, covey_gemm_problem *problem) {
  PyObject *tensor = optional_member(at->arguments->c, at->index);
  if (tensor == Py_None) return true;
  covey_dtype dtype = COVEY_DTYPE_DEFAULT;
  problem->beta = factor_at(&at->arguments->beta, at->index);
  return read_addend(at, tensor, "C", problem, &problem->c, &dtype) &&
         check_dtype(at, "C", dtype, "the output", at->options->out_dtype);
}

static bool fill_bias(const filling *at, covey_gemm_problem *problem) {
  PyObject *tensor = optional_member(at->arguments->bias, at->index);
  if (tensor == Py_None) return true;
  covey_gemm_options *options = at->options;
  covey_dtype dtype = COVEY_DTYPE_DEFAULT;
  if (!read_addend(at, tensor, "bias", problem, &problem->bias, &dtype)) return false;
  if (options->bias_dtype)
    return check_dtype(at, "bias", dtype, "the first bias", options->bias_dtype);
  options->bias_dtype = dtype;
  return dtype == options->dtype ||
         check_dtype(at, "bias", dtype, "the output", options->out_dtype);
}

static bool parse_out_dtype(filling *at) {
  PyObject *given = at->arguments->out_dtype;
  return !given || tensor_parse_out_dtype(at->reader, given, &at->asked_out_dtype);
}

bool problems_fill(const gemm_arguments *arguments, tensor_reader *reader,
                   covey_gemm_options *options, covey_gemm_problem *problems) {
  *options = (covey_gemm_options){.size = sizeof *options, .kernel = arguments->kernel};
  filling at = {.arguments = arguments, .reader = reader, .options = options};
  if (!parse_out_dtype(&at)) return false;
  for (; at.index < arguments->count; at.index++) {
    covey_gemm_problem *problem = &problems[at.index];
    if (!fill_product(&at, problem) || !fill_output(&at, problem) || !fill_c(&at, problem) ||
        !fill_bias(&at, problem))
      return false;
  }
  return true;
}
