#include "native/core/outputs.h"

#include "native/core/torch_direct.h"

enum {
  BATCH = 64, /* Outputs that are allocated in one visit to torch. */
  /* With share_storage, neighbouring outputs share an allocation up to this size, which is thus the
   * most that a small survivor can pin. An allocation costs the host about as long as a GPU needs
   * to fill it. */
  SHARED_BYTES = 8 << 20,
  /* Starts are aligned as torch's own are, unless the padding would be over a sixteenth. */
  ALIGNMENT = 256,
  TINY_BYTES = 16 * ALIGNMENT,
  TINY_ALIGNMENT = 16,
};

typedef struct making {
  covey_gemm_problem *problems; /* One of these two describes the outputs. */
  matrix *layouts;
  PyObject *list;
  output_form form;
} making;

typedef struct byte_range {
  int64_t start, end;
} byte_range;

static int64_t elements_of(const making *job, Py_ssize_t index) {
  if (job->problems) return job->problems[index].m * job->problems[index].n;
  return job->layouts[index].groups * job->layouts[index].rows * job->layouts[index].columns;
}

/* Where an output lies in a block that is taken up to `used`. */
static byte_range place(const making *job, Py_ssize_t index, int64_t used) {
  const int64_t bytes = elements_of(job, index) * covey_dtype_size(job->form.dtype);
  const int64_t alignment = bytes < TINY_BYTES ? TINY_ALIGNMENT : ALIGNMENT;
  const int64_t start = (used + alignment - 1) & -alignment;
  return (byte_range){start, start + bytes};
}

static matrix layout_of(const making *job, Py_ssize_t index) {
  if (!job->problems) return job->layouts[index];
  const int64_t m = job->problems[index].m, n = job->problems[index].n;
  if (job->form.by_columns && PyTuple_GetItem(job->form.by_columns, index) == Py_True)
    return matrix_transposed(matrix_contiguous(2, 1, n, m, job->form.dtype));
  return matrix_contiguous(2, 1, m, n, job->form.dtype);
}

/* Takes over the reference to `tensor`. */
static void record(const making *job, Py_ssize_t index, const matrix *d, PyObject *tensor,
                   void *data) {
  if (job->problems)
    job->problems[index].d = (covey_output){data, d->row_stride, d->col_stride};
  else
    job->layouts[index].data = data;
  PyList_SetItem(job->list, index, tensor);
}

/* Passes on a new tensor, or a null, and finds its address. */
static PyObject *located(PyObject *tensor, void **data) {
  dlpack_tensor view;
  if (!tensor || torch.exchange->view(tensor, &view) != 0) {
    Py_XDECREF(tensor);
    return NULL;
  }
  *data = dlpack_data(&view);
  return tensor;
}

static PyObject *create_through_python(matrix *d, int gpu) {
  const dimensions wanted = matrix_dimensions(d);
  return located(PyObject_CallFunction(torch.empty, "NNii", dimensions_tuple(wanted.shape, d->ndim),
                                       dimensions_tuple(wanted.strides, d->ndim), (int)d->dtype,
                                       gpu),
                 &d->data);
}

static bool allocate_through_python(const making *job, Py_ssize_t first, Py_ssize_t end) {
  for (Py_ssize_t i = first; i < end; i++) {
    matrix d = layout_of(job, i);
    PyObject *tensor = create_through_python(&d, job->form.gpu);
    if (!tensor) return false;
    record(job, i, &d, tensor, d.data);
  }
  return true;
}

static bool allocate_batch(const making *job, Py_ssize_t first, int count) {
  matrix layouts[BATCH];
  direct_tensor *made[BATCH];
  for (int i = 0; i < count; i++) layouts[i] = layout_of(job, first + i);
  const int done = direct_allocate(layouts, count, job->form.gpu, made);
  for (int i = 0; i < done; i++) {
    PyObject *tensor = direct_wrap(made[i]);
    if (!tensor) {
      while (++i < done) direct_release(made[i]);
      return false;
    }
    record(job, first + i, &layouts[i], tensor, layouts[i].data);
  }
  /* The direct route loses torch's exception; this raises it, if memory is still short. */
  return allocate_through_python(job, first + done, first + count);
}

static bool allocate_each(const making *job, Py_ssize_t count) {
  for (Py_ssize_t first = 0; first < count; first += BATCH)
    if (!allocate_batch(job, first, count - first < BATCH ? (int)(count - first) : BATCH))
      return false;
  return true;
}

static bool allocate_together(const making *job, Py_ssize_t first, Py_ssize_t end, int64_t bytes) {
  const int size_shift = __builtin_ctzll((unsigned long long)covey_dtype_size(job->form.dtype));
  matrix whole = matrix_contiguous(1, 1, 1, bytes >> size_shift, job->form.dtype);
  direct_tensor *block = NULL;
  if (!direct_allocate(&whole, 1, job->form.gpu, &block))
    return allocate_through_python(job, first, end);

  bool ok = true;
  byte_range range = {0, 0};
  for (Py_ssize_t i = first; ok && i < end; i++) {
    range = place(job, i, range.end);
    const matrix d = layout_of(job, i);
    PyObject *tensor = direct_cut(block, range.start >> size_shift, &d);
    ok = tensor != NULL;
    if (ok) record(job, i, &d, tensor, (char *)whole.data + range.start);
  }
  direct_release(block);
  return ok;
}

static bool allocate_in_blocks(const making *job, Py_ssize_t count) {
  for (Py_ssize_t first = 0, end = 0; first < count; first = end) {
    int64_t bytes = place(job, first, 0).end;
    for (end = first + 1; end < count; end++) {
      const int64_t with_next = place(job, end, bytes).end;
      if (with_next > SHARED_BYTES) break;
      bytes = with_next;
    }
    if (!allocate_together(job, first, end, bytes)) return false;
  }
  return true;
}

static bool allocate(const making *job, Py_ssize_t count) {
  if (!direct_is_open()) return allocate_through_python(job, 0, count);
  return job->form.shares_storage ? allocate_in_blocks(job, count) : allocate_each(job, count);
}

static PyObject *create_all(making job, Py_ssize_t count) {
  job.list = PyList_New(count);
  if (!job.list) return NULL;
  if (allocate(&job, count)) return job.list;
  Py_DECREF(job.list);
  return NULL;
}

PyObject *outputs_create(covey_gemm_problem *problems, Py_ssize_t count, output_form form) {
  return create_all((making){.problems = problems, .form = form}, count);
}

PyObject *outputs_create_as(matrix *layouts, Py_ssize_t count, output_form form) {
  return create_all((making){.layouts = layouts, .form = form}, count);
}

PyObject *output_create(matrix *d, int gpu) {
  direct_tensor *made = NULL;
  if (direct_is_open() && direct_allocate(d, 1, gpu, &made)) return direct_wrap(made);
  return create_through_python(d, gpu);
}

PyObject *output_create_indices(int64_t length, int gpu, int32_t **data) {
  void *address = NULL;
  PyObject *tensor =
      located(PyObject_CallFunction(torch.empty_indices, "Li", (long long)length, gpu), &address);
  *data = address;
  return tensor;
}
