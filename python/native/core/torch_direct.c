#include "native/core/torch_direct.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>

#include "native/core/dtypes.h"

/* ---- torch's objects, as far as covey reads them --------------------------------------------- */

/* c10::StorageImpl */
typedef struct storage_head {
  const void *vtable, *references;
  void *data, *owner[2];
  int64_t device, bytes;
} storage_head;

/* c10::VariableVersion::VersionCounter */
typedef struct version_counter {
  const void *vtable, *references;
  _Atomic uint32_t value;
} version_counter;

/* c10::TensorImpl begins so. */
typedef struct tensor_head {
  const void *vtable, *references;
  const storage_head *storage;
  const void *autograd, *extra;
  version_counter *version; /* Null in an inference tensor. */
} tensor_head;

/* at::Tensor. torch's C shim and its C++ references both pass the address of one. */
struct direct_tensor {
  tensor_head *head;
};

/* c10::TensorImpl ends so, at a distance that differs between releases. */
typedef struct tensor_tail {
  int64_t ndim, sizes[5], strides[5], offset, elements;
  uint64_t kind; /* The dtype, the device and some flags. */
  uint64_t keys;
} tensor_tail;

/* c10::IntArrayRef */
typedef struct integer_span {
  const int64_t *first;
  size_t length;
} integer_span;

/* C++ returns an at::Tensor through memory. C does the same only for a struct of this size. */
typedef struct returned_tensor {
  direct_tensor tensor;
  void *unused[2];
} returned_tensor;

static struct {
  /* torch's stable C shim. Zero means success, and a tensor that it makes lies on the heap. */
  int32_t (*empty_strided)(int64_t ndim, const int64_t *sizes, const int64_t *strides,
                           int32_t dtype, int32_t device_type, int32_t device,
                           direct_tensor **made);
  int32_t (*undefined)(direct_tensor **made);
  int32_t (*reinterpret)(direct_tensor *base, int64_t ndim, const int64_t *sizes,
                         const int64_t *strides, int64_t offset, direct_tensor **made);
  int32_t (*sizes)(direct_tensor *tensor, const int64_t **sizes);
  int32_t (*release)(direct_tensor *tensor);
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain,
                          void (*function)(int64_t begin, int64_t end, void *user), void *user);
  int32_t (*dtype[COVEY_DTYPE_COUNT])(void);
  int32_t (*cuda)(void);
  /* Private C++. The mangled names pin the parameter types. */
  PyObject *(*wrap)(direct_tensor *moved);
  bool (*is_neg)(const direct_tensor *tensor);
  bool (*requires_grad)(const tensor_head *head);
  bool (*grad_enabled)(void);
  /* What torch.empty_strided comes down to, without the dispatcher or a device guard. It may throw.
   */
  returned_tensor (*empty_from)(integer_span sizes, integer_span strides, void *allocator,
                                uint64_t keys, int8_t dtype);
  void *(*cpu_allocator)(void);
  /* Null in a torch without CUDA. */
  void *(*gpu_allocator)(void);
  int8_t (*current_gpu)(void);
} call;

static const struct {
  const char *name;
  void *slot;
} symbols[] = {
    {"aoti_torch_empty_strided", (void *)&call.empty_strided},
    {"aoti_torch_new_uninitialized_tensor", (void *)&call.undefined},
    {"aoti_torch__reinterpret_tensor", (void *)&call.reinterpret},
    {"aoti_torch_get_sizes", (void *)&call.sizes},
    {"aoti_torch_delete_tensor_object", (void *)&call.release},
    {"torch_parallel_for", (void *)&call.parallel_for},
    {"aoti_torch_device_type_cuda", (void *)&call.cuda},
    {"_Z16THPVariable_WrapON2at10TensorBaseE", (void *)&call.wrap},
    {"_ZN2at6native6is_negERKNS_6TensorE", (void *)&call.is_neg},
    {"_ZNK3c1010TensorImpl13requires_gradEv", (void *)&call.requires_grad},
    {"_ZN3c108GradMode10is_enabledEv", (void *)&call.grad_enabled},
    {"_ZN2at6detail21empty_strided_genericEN3c108ArrayRefIlEES3_PNS1_9AllocatorENS1_"
     "14DispatchKeySet"
     "ENS1_10ScalarTypeE",
     (void *)&call.empty_from},
    {"_ZN3c1015GetCPUAllocatorEv", (void *)&call.cpu_allocator},
};

static const char thread_keys_symbol[] = "_ZN3c104impl26raw_local_dispatch_key_setE";

static void *library;
static ptrdiff_t tail_at;
static uint64_t cpu_keys, gpu_keys;
static bool found, allowed_by_tests = true;

static direct_tensor *unwrap(PyObject *tensor) { return (direct_tensor *)(tensor + 1); }

static const tensor_tail *tail_of(const tensor_head *head) {
  return (const tensor_tail *)((const char *)head + tail_at);
}

/* ---- Opening the route ----------------------------------------------------------------------- */

static bool find_symbol(const char *name, void *slot) {
  void *address = dlsym(library, name);
  memcpy(slot, (const void *)&address, sizeof address);
  return address != NULL;
}

static bool has_symbols(const char *path) {
  /* The search covers the module's dependencies. The handle stays open, as the pointers stay. */
  library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (!library || !dlsym(library, thread_keys_symbol)) return false;
  for (size_t i = 0; i < sizeof symbols / sizeof symbols[0]; i++)
    if (!find_symbol(symbols[i].name, symbols[i].slot)) return false;
  FOR_EACH_DTYPE(dtype) {
    char name[64];
    PyOS_snprintf(name, sizeof name, "aoti_torch_dtype_%s", python_dtypes[dtype].name);
    if (!find_symbol(name, (void *)&call.dtype[dtype])) return false;
  }
  (void)find_symbol("_ZN2at4cuda22getCUDADeviceAllocatorEv", (void *)&call.gpu_allocator);
  (void)find_symbol("_ZN3c104cuda14current_deviceEv", (void *)&call.current_gpu);
  return true;
}

/* What Python says of a tensor. */
typedef struct probe_facts {
  PyObject *tensor;
  unsigned long long head, storage, data, keys;
  long long bytes, sizes[2], strides[2], offset, version;
} probe_facts;

/* Each pointer is followed only once its neighbours have been found in their places. */
static bool has_known_layout(const probe_facts *probe) {
  const tensor_head *head = unwrap(probe->tensor)->head;
  const int64_t *sizes = NULL;
  if ((uintptr_t)head != probe->head || (uintptr_t)head->storage != probe->storage ||
      call.sizes(unwrap(probe->tensor), &sizes) != 0)
    return false;
  tail_at = (ptrdiff_t)((uintptr_t)sizes - offsetof(tensor_tail, sizes) - (uintptr_t)head);
  if (tail_at < (ptrdiff_t)sizeof *head || tail_at > 2 * (ptrdiff_t)sizeof *head) return false;
  const tensor_tail *tail = tail_of(head);
  return tail->ndim == 2 && memcmp(tail->sizes, probe->sizes, sizeof probe->sizes) == 0 &&
         memcmp(tail->strides, probe->strides, sizeof probe->strides) == 0 &&
         tail->offset == probe->offset && tail->keys == probe->keys &&
         (uintptr_t)head->storage->data == probe->data && head->storage->bytes == probe->bytes &&
         head->autograd && !head->extra && head->version && head->version->value == probe->version;
}

bool direct_load(PyObject *library_path, PyObject *device_keys, PyObject *probe) {
  unsigned long long on_cpu = 0, on_gpu = 0;
  if (!PyArg_ParseTuple(device_keys, "KK", &on_cpu, &on_gpu)) return false;
  cpu_keys = on_cpu;
  gpu_keys = on_gpu;
  probe_facts f;
  if (!PyArg_ParseTuple(probe, "OKKKKL(LL)(LL)LL", &f.tensor, &f.head, &f.storage, &f.data, &f.keys,
                        &f.bytes, &f.sizes[0], &f.sizes[1], &f.strides[0], &f.strides[1], &f.offset,
                        &f.version))
    return false;
  PyObject *path = PyUnicode_EncodeFSDefault(library_path);
  if (!path) return false;
  found = has_symbols(PyBytes_AsString(path)) && has_known_layout(&f);
  Py_DECREF(path);
  return true;
}

bool direct_is_open(void) { return found && allowed_by_tests; }

void direct_allow(bool allowed) { allowed_by_tests = allowed; }

/* ---- Reading --------------------------------------------------------------------------------- */

direct_key_changes direct_thread_keys(void) {
  /* The variable is thread-local, and dlsym finds the calling thread's. */
  static _Thread_local const direct_key_changes *keys;
  if (!keys) keys = dlsym(library, thread_keys_symbol);
  return *keys;
}

bool direct_grad_enabled(void) { return call.grad_enabled(); }

bool direct_requires_grad(PyObject *tensor) {
  const tensor_head *head = unwrap(tensor)->head;
  return head->autograd && call.requires_grad(head);
}

bool direct_is_negated(PyObject *tensor) { return call.is_neg(unwrap(tensor)); }

bool direct_has_memory(PyObject *tensor, const dlpack_tensor *view) {
  const tensor_head *head = unwrap(tensor)->head;
  int64_t last = tail_of(head)->offset;
  for (int side = 0; side < view->ndim; side++)
    last += (view->shape[side] - 1) * view->strides[side];
  return head->storage && head->storage->data &&
         (last + 1) * (view->type_bits / 8) <= head->storage->bytes;
}

/* ---- Noticing changes ------------------------------------------------------------------------ */

direct_state direct_state_of(PyObject *tensor) {
  static const storage_head none;
  const tensor_head *head = unwrap(tensor)->head;
  const storage_head *storage = head->storage ? head->storage : &none;
  const tensor_tail *tail = tail_of(head);
  return (direct_state){.tensor = tensor,
                        .head = head,
                        .storage = storage,
                        .version = head->version,
                        .data = storage->data,
                        .owner = {storage->owner[0], storage->owner[1]},
                        .bytes = storage->bytes,
                        .ndim = tail->ndim,
                        .sizes = {tail->sizes[0], tail->sizes[1]},
                        .strides = {tail->strides[0], tail->strides[1]},
                        .offset = tail->offset,
                        .kind = tail->kind,
                        .keys = tail->keys};
}

/* A long list's tensors lie all over the heap. This many ahead hide a trip to main memory. */
enum { AHEAD = 16 };

/* The addresses may be stale, which a prefetch does not mind. */
static void prefetch_tensor(const direct_state *state) {
  __builtin_prefetch(unwrap(state->tensor));
  __builtin_prefetch(&state->storage->data);
  __builtin_prefetch(&state->storage->bytes);
  __builtin_prefetch(&state->head->storage);
  __builtin_prefetch(&tail_of(state->head)->ndim);
  __builtin_prefetch(&tail_of(state->head)->strides);
  __builtin_prefetch(&tail_of(state->head)->keys);
}

static bool is_unchanged(const direct_state *was) {
  const direct_state now = direct_state_of(was->tensor);
  return now.head == was->head && now.storage == was->storage && now.version == was->version &&
         now.data == was->data && now.owner[0] == was->owner[0] && now.owner[1] == was->owner[1] &&
         now.bytes == was->bytes && now.ndim == was->ndim && now.sizes[0] == was->sizes[0] &&
         now.sizes[1] == was->sizes[1] && now.strides[0] == was->strides[0] &&
         now.strides[1] == was->strides[1] && now.offset == was->offset && now.kind == was->kind &&
         now.keys == was->keys;
}

bool direct_are_settled(const direct_state *states, Py_ssize_t count, Py_ssize_t operands) {
  const Py_ssize_t differentiable = call.grad_enabled() ? operands : 0;
  for (Py_ssize_t i = 0; i < count; i++) {
    if (i + AHEAD < count) prefetch_tensor(&states[i + AHEAD]);
    if (!is_unchanged(&states[i]) || (i < differentiable && direct_requires_grad(states[i].tensor)))
      return false;
  }
  return true;
}

void direct_increment_versions(const direct_state *states, Py_ssize_t count) {
  for (Py_ssize_t i = 0; i < count; i++) {
    if (i + AHEAD < count) {
      __builtin_prefetch(unwrap(states[i + AHEAD].tensor));
      __builtin_prefetch(&states[i + AHEAD].head->version);
      __builtin_prefetch(states[i + AHEAD].version, 1);
    }
    version_counter *version = unwrap(states[i].tensor)->head->version;
    if (version) atomic_fetch_add_explicit(&version->value, 1, memory_order_relaxed);
  }
}

/* ---- Making tensors -------------------------------------------------------------------------- */

PyObject *direct_wrap(direct_tensor *tensor) {
  PyObject *object = call.wrap(tensor);
  call.release(tensor);
  return object;
}

void direct_release(direct_tensor *tensor) { call.release(tensor); }

static PyObject *reinterpret(direct_tensor *base, int64_t ndim, const int64_t *sizes,
                             const int64_t *strides, int64_t offset) {
  direct_tensor *made = NULL;
  if (call.reinterpret(base, ndim, sizes, strides, offset, &made)) return PyErr_NoMemory();
  return direct_wrap(made);
}

PyObject *direct_alias(PyObject *tensor, const dlpack_tensor *view) {
  return reinterpret(unwrap(tensor), view->ndim, view->shape, view->strides, 0);
}

PyObject *direct_cut(direct_tensor *block, int64_t offset, const matrix *layout) {
  const dimensions wanted = matrix_dimensions(layout);
  const int padding = MOST_DIMENSIONS - layout->ndim;
  return reinterpret(block, layout->ndim, wanted.shape + padding, wanted.strides + padding, offset);
}

typedef struct allocation {
  matrix *layouts;
  direct_tensor **made;
  int count, gpu, done;
} allocation;

/* Null where only the shim will do: a GPU's allocator serves the current device. */
static void *allocator_for(int gpu) {
  if (gpu < 0) return call.cpu_allocator();
  const bool is_current = call.gpu_allocator && call.current_gpu && call.current_gpu() == gpu;
  return is_current ? call.gpu_allocator() : NULL;
}

static bool allocate_one(const matrix *layout, int gpu, void *allocator, direct_tensor **made) {
  const dimensions wanted = matrix_dimensions(layout);
  const int padding = MOST_DIMENSIONS - layout->ndim;
  const integer_span sizes = {wanted.shape + padding, (size_t)layout->ndim};
  const integer_span strides = {wanted.strides + padding, (size_t)layout->ndim};
  const int32_t dtype = call.dtype[layout->dtype]();
  if (!allocator)
    return call.empty_strided(layout->ndim, sizes.first, strides.first, dtype, call.cuda(), gpu,
                              made) == 0;
  /* An undefined tensor holds no reference, so it may be overwritten. */
  if (call.undefined(made) != 0) return false;
  **made = call.empty_from(sizes, strides, allocator, gpu < 0 ? cpu_keys : gpu_keys, (int8_t)dtype)
               .tensor;
  return true;
}

static void allocate_all(int64_t begin, int64_t end, void *user) {
  (void)begin;
  (void)end;
  allocation *job = user;
  void *allocator = allocator_for(job->gpu);
  for (; job->done < job->count; job->done++) {
    matrix *layout = &job->layouts[job->done];
    direct_tensor **made = &job->made[job->done];
    *made = NULL;
    if (!allocate_one(layout, job->gpu, allocator, made)) return;
    layout->data = (*made)->head->storage->data;
  }
}

int direct_allocate(matrix *layouts, int count, int gpu, direct_tensor **made) {
  allocation job = {layouts, made, count, gpu, 0};
  made[0] = NULL;
  /* C cannot catch what empty_from throws. The shim does, and runs a loop of one in place. */
  (void)call.parallel_for(0, 1, 1, allocate_all, &job);
  if (job.done < count && made[job.done]) call.release(made[job.done]);
  return job.done;
}
