#include "native/attention/pages.h"

bool pages_describe(const matrix *k, const matrix *v, const char *k_name, covey_pages *pages) {
  pages->size = k->groups;
  pages->count = k->members;
  pages->k_stride = k->member_stride;
  pages->v_stride = v->member_stride;
  if (pages->size != 0) return true;
  PyErr_Format(PyExc_ValueError, "%s has shape %s, but a page must hold a token at least", k_name,
               shape_of(k).text);
  return false;
}

bool pages_read_table(tensor_reader *tensors, PyObject *tensor, const char *name, int rank,
                      int64_t sequences, covey_pages *pages) {
  matrix x;
  covey_index_type type = COVEY_INT32;
  if (!tensor_read_integers(tensors, tensor, name, false, &x, &type)) return false;
  if (type != COVEY_INT32) {
    PyErr_Format(PyExc_TypeError, "%s has dtype int64; it must be int32", name);
    return false;
  }
  if (x.ndim != rank) {
    PyErr_Format(PyExc_ValueError, "%s must be %d-D, [sequences%s], not %d-D", name, rank,
                 rank == 2 ? ", most pages" : "", x.ndim);
    return false;
  }
  const matrix rows = rank == 2 ? x : matrix_transposed(x);
  pages->table = (covey_input){rows.data, rows.row_stride, rows.col_stride};
  pages->width = rows.columns;
  if (!sides_differ(rows.rows, sequences)) return true;
  PyErr_Format(PyExc_ValueError, "%s has shape %s, but there are %lld sequences", name,
               shape_of(&x).text, (long long)sequences);
  return false;
}
