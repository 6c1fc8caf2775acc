/* Scratch memory is an ordinary tensor, so it follows torch's stream order, comes from a graph's
 * private pool during a capture, and shows in torch's statistics. */
#include "native/core/scratch.h"

#include "native/core/outputs.h"

static PyObject *owners; /* From an address to what keeps it allocated. Guarded by the GIL. */

static void *allocate_with_gil(int gpu, size_t bytes) {
  if (!owners) owners = PyDict_New();
  if (!owners) return NULL;
  covey_gemm_problem row = {.m = 1, .n = (int64_t)((bytes + sizeof(double) - 1) / sizeof(double))};
  PyObject *owner = outputs_create(&row, 1, (output_form){.dtype = COVEY_F64, .gpu = gpu});
  PyObject *address = owner ? PyLong_FromVoidPtr(row.d.data) : NULL;
  const bool kept = address && PyDict_SetItem(owners, address, owner) == 0;
  Py_XDECREF(address);
  Py_XDECREF(owner);
  return kept ? row.d.data : NULL;
}

static void *allocate(void *user, size_t bytes, covey_stream stream) {
  (void)stream;
  const PyGILState_STATE gil = PyGILState_Ensure();
  void *memory = allocate_with_gil((int)(intptr_t)user, bytes);
  PyGILState_Release(gil);
  return memory;
}

static void release(void *user, void *memory, covey_stream stream) {
  (void)user;
  (void)stream;
  const PyGILState_STATE gil = PyGILState_Ensure();
  const saved_error earlier = error_save();
  PyObject *address = PyLong_FromVoidPtr(memory);
  if (address) PyDict_DelItem(owners, address);
  Py_XDECREF(address);
  error_restore(earlier);
  PyGILState_Release(gil);
}

covey_allocator scratch_allocator(int gpu) {
  return (covey_allocator){allocate, release, (void *)(intptr_t)gpu}; /* NOLINT(*-int-to-ptr) */
}
