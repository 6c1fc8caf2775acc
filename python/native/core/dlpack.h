/* The part of DLPack's binary interface, major version 1, that the extension reads. */
#ifndef COVEY_PYTHON_DLPACK_H
#define COVEY_PYTHON_DLPACK_H

#include <Python.h>
#include <stdint.h>

enum { DLPACK_MAJOR = 1 };
enum { DLPACK_CPU = 1, DLPACK_CUDA = 2 };
enum { DLPACK_INT = 0, DLPACK_UINT = 1, DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4, DLPACK_BOOL = 6 };
enum { DLPACK_E4M3 = 10, DLPACK_E8M0 = 14 }; /* torch's float8_e4m3fn and float8_e8m0fnu. */

typedef struct dlpack_tensor {
  void *data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides; /* Borrowed: stale once Python code has run. */
  uint64_t byte_offset;
} dlpack_tensor;

static inline void *dlpack_data(const dlpack_tensor *view) {
  return (char *)view->data + view->byte_offset;
}

/* Its functions return 0, or -1 with a Python exception set. */
typedef struct dlpack_exchange_table {
  uint32_t major, minor;
  const struct dlpack_exchange_table *older;
  void (*owning_functions[3])(void);
  int (*view)(PyObject *tensor, dlpack_tensor *view);
  int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
} dlpack_exchange_table;

#endif
