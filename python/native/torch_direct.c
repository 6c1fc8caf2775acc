#include "torch_direct.h"

#include <dlfcn.h>
#include <string.h>

/* An at::Tensor is one pointer, to its TensorImpl. torch's C shim and its C++ references both pass
 * the address of that pointer. */
struct direct_block {
  void *impl;
};
typedef struct direct_block at_tensor;

static struct {
  /* torch's stable C shim. Zero means success. */
  int32_t (*empty_strided)(int64_t ndim, const int64_t *sizes, const int64_t *strides,
                           int32_t dtype, int32_t device_type, int32_t device, at_tensor **made);
  int32_t (*reinterpret)(at_tensor *base, int64_t ndim, const int64_t *sizes,
                         const int64_t *strides, int64_t offset, at_tensor **made);
  int32_t (*data_ptr)(at_tensor *tensor, void **data);
  int32_t (*storage_offset)(at_tensor *tensor, int64_t *offset);
  int32_t (*release)(at_tensor *tensor);
  int32_t (*dtype[COVEY_F64 + 1])(void);
  int32_t (*cpu)(void);
  int32_t (*cuda)(void);
  /* Private C++. The mangled names pin the parameter types. */
  PyObject *(*wrap)(at_tensor *moved);
  bool (*is_neg)(const at_tensor *tensor);
  bool (*requires_grad)(const void *impl);
  bool (*grad_enabled)(void);
} call;

static const struct {
  const char *name;
  void *slot;
} symbols[] = {
    {"aoti_torch_empty_strided", (void *)&call.empty_strided},
    {"aoti_torch__reinterpret_tensor", (void *)&call.reinterpret},
    {"aoti_torch_get_data_ptr", (void *)&call.data_ptr},
    {"aoti_torch_get_storage_offset", (void *)&call.storage_offset},
    {"aoti_torch_delete_tensor_object", (void *)&call.release},
    {"aoti_torch_dtype_float16", (void *)&call.dtype[COVEY_F16]},
    {"aoti_torch_dtype_bfloat16", (void *)&call.dtype[COVEY_BF16]},
    {"aoti_torch_dtype_float32", (void *)&call.dtype[COVEY_F32]},
    {"aoti_torch_dtype_float64", (void *)&call.dtype[COVEY_F64]},
    {"aoti_torch_device_type_cpu", (void *)&call.cpu},
    {"aoti_torch_device_type_cuda", (void *)&call.cuda},
    {"_Z16THPVariable_WrapON2at10TensorBaseE", (void *)&call.wrap},
    {"_ZN2at6native6is_negERKNS_6TensorE", (void *)&call.is_neg},
    {"_ZNK3c1010TensorImpl13requires_gradEv", (void *)&call.requires_grad},
    {"_ZN3c108GradMode10is_enabledEv", (void *)&call.grad_enabled},
};

static const char thread_keys_symbol[] = "_ZN3c104impl26raw_local_dispatch_key_setE";

static void *library;
static bool found, allowed_by_tests = true;

static at_tensor *unwrap(PyObject *tensor) { return (at_tensor *)(tensor + 1); }

static bool has_symbols(const char *path) {
  /* The search covers the module's dependencies. The handle stays open, as the pointers stay. */
  library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (!library || !dlsym(library, thread_keys_symbol)) return false;
  for (size_t i = 0; i < sizeof symbols / sizeof symbols[0]; i++) {
    void *address = dlsym(library, symbols[i].name);
    if (!address) return false;
    memcpy(symbols[i].slot, (const void *)&address, sizeof address);
  }
  return true;
}

/* Whether a Python tensor keeps its at::Tensor right after the object header. */
static bool has_known_layout(PyObject *probe) {
  PyObject *impl = PyObject_GetAttrString(probe, "_cdata");
  const bool known = impl && PyLong_AsVoidPtr(impl) == unwrap(probe)->impl;
  Py_XDECREF(impl);
  PyErr_Clear();
  return known;
}

bool direct_load(PyObject *library_path, PyObject *probe) {
  PyObject *path = PyUnicode_EncodeFSDefault(library_path);
  if (!path) return false;
  found = has_symbols(PyBytes_AsString(path)) && has_known_layout(probe);
  Py_DECREF(path);
  return true;
}

bool direct_is_open(void) { return found && allowed_by_tests; }

void direct_allow(bool allowed) { allowed_by_tests = allowed; }

direct_key_changes direct_thread_keys(void) {
  /* The variable is thread-local, and dlsym finds the calling thread's. */
  static _Thread_local const direct_key_changes *keys;
  if (!keys) keys = dlsym(library, thread_keys_symbol);
  return *keys;
}

bool direct_grad_enabled(void) { return call.grad_enabled(); }

bool direct_requires_grad(PyObject *tensor) { return call.requires_grad(unwrap(tensor)->impl); }

bool direct_is_negated(PyObject *tensor) { return call.is_neg(unwrap(tensor)); }

int64_t direct_storage_offset(PyObject *tensor) {
  int64_t offset = 0;
  call.storage_offset(unwrap(tensor), &offset);
  return offset;
}

PyObject *direct_block_wrap(direct_block *block) {
  PyObject *tensor = call.wrap(block);
  call.release(block);
  return tensor;
}

static PyObject *reinterpret(at_tensor *base, int64_t ndim, const int64_t *sizes,
                             const int64_t *strides, int64_t offset) {
  at_tensor *made = NULL;
  if (call.reinterpret(base, ndim, sizes, strides, offset, &made)) return PyErr_NoMemory();
  return direct_block_wrap(made);
}

PyObject *direct_alias(PyObject *tensor, const dlpack_tensor *view) {
  return reinterpret(unwrap(tensor), view->ndim, view->shape, view->strides, 0);
}

static at_tensor *allocate(int64_t ndim, const int64_t *sizes, const int64_t *strides,
                           covey_dtype dtype, int gpu, void **data) {
  const int32_t device_type = gpu < 0 ? call.cpu() : call.cuda();
  at_tensor *block = NULL;
  if (call.empty_strided(ndim, sizes, strides, call.dtype[dtype](), device_type, gpu, &block))
    return NULL;
  if (call.data_ptr(block, data) == 0) return block;
  call.release(block);
  return NULL;
}

direct_block *direct_block_create(int64_t elements, covey_dtype dtype, int gpu, void **data) {
  const int64_t stride = 1;
  return allocate(1, &elements, &stride, dtype, gpu, data);
}

direct_block *direct_block_create_as(matrix *d, int gpu) {
  const dimensions wanted = matrix_dimensions(d);
  const int padding = 3 - d->ndim;
  return allocate(d->ndim, wanted.shape + padding, wanted.strides + padding, d->dtype, gpu,
                  &d->data);
}

PyObject *direct_block_cut(direct_block *block, int64_t offset, const matrix *layout) {
  const dimensions wanted = matrix_dimensions(layout);
  const int padding = 3 - layout->ndim;
  return reinterpret(block, layout->ndim, wanted.shape + padding, wanted.strides + padding, offset);
}

void direct_block_release(direct_block *block) { call.release(block); }
