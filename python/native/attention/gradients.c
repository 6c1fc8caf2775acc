#include "native/attention/gradients.h"

enum { FAST_ALIGNMENT = 16 }; /* Bytes. */

/* Reads a tensor that must have the shape and dtype of `like`. */
static bool read_like(tensor_reader *reader, PyObject *tensor, const char *argument,
                      Py_ssize_t index, const matrix *like, matrix *x) {
  if (!tensor_read(reader, tensor, argument, index, x)) return false;
  if (x->ndim == like->ndim && x->groups == like->groups && x->rows == like->rows &&
      x->columns == like->columns && x->dtype == like->dtype)
    return true;
  PyErr_Format(x->dtype == like->dtype ? PyExc_ValueError : PyExc_TypeError,
               "%s must have shape %s and dtype %S", name_in_call(argument, index).text,
               shape_of(like).text, PyTuple_GetItem(reader->dtypes, like->dtype));
  return false;
}

static bool steps_aligned(int64_t length, int64_t stride_bytes) {
  return length == 1 || (stride_bytes > 0 && stride_bytes % FAST_ALIGNMENT == 0);
}

/* Whether a contiguous copy could get a faster kernel. A sum's gradient, say, is broadcast. */
static bool gains_from_a_copy(const matrix *x) {
  const int64_t size = dtype_size(x->dtype);
  if (x->groups == 0 || x->rows == 0 || x->columns == 0) return false;
  if (x->columns > 1 && x->col_stride != 1) return true;
  if (x->columns * size % FAST_ALIGNMENT != 0) return false;
  return (uintptr_t)x->data % FAST_ALIGNMENT != 0 ||
         !steps_aligned(x->groups, x->group_stride * size) ||
         !steps_aligned(x->rows, x->row_stride * size);
}

bool attention_gradients_fill(attention_call *call, PyObject *const given[BACKWARD_COUNT],
                              Py_ssize_t index, const matrix *out, covey_attention_problem *problem,
                              covey_attention_gradients *gradients,
                              matrix layouts[GRADIENT_COUNT]) {
  tensor_reader *reader = &call->reader;
  const matrix lse_layout = attention_lse_layout(call, problem);
  matrix lse, d_out, d_lse = {0};
  if (!read_like(reader, given[BACKWARD_LSE], "lse", index, &lse_layout, &lse) ||
      !read_like(reader, given[BACKWARD_D_OUT], "d_out", index, out, &d_out) ||
      (given[BACKWARD_D_LSE] != Py_None &&
       !read_like(reader, given[BACKWARD_D_LSE], "d_lse", index, &lse_layout, &d_lse)))
    return false;
  if (gains_from_a_copy(&d_out) &&
      !tensor_read_copy(reader, given[BACKWARD_D_OUT], "d_out", index, &d_out))
    return false;

  attention_set_outputs(problem, out, &lse);
  *gradients = (covey_attention_gradients){
      .d_out = heads_input_of(&d_out), .d_lse = {d_lse.data, d_lse.row_stride, d_lse.col_stride}};
  layouts[0] = matrix_contiguous(3, problem->queries, problem->heads, problem->dim, out->dtype);
  layouts[1] = matrix_contiguous(3, problem->keys, problem->kv_heads, problem->dim, out->dtype);
  layouts[2] = matrix_contiguous(3, problem->keys, problem->kv_heads, problem->v_dim, out->dtype);
  return true;
}
