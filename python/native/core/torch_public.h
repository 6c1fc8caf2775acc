/* torch as Python code and DLPack offer it. Call torch_load before using anything else here. */
#ifndef COVEY_PYTHON_TORCH_PUBLIC_H
#define COVEY_PYTHON_TORCH_PUBLIC_H

#include "native/core/dlpack.h"

#include <covey.h>
#include <stdbool.h>

/* The Python objects are those of covey._torch, its inspection.py and its quantized.py, held for
 * the life of the process. */
typedef struct torch_public {
  const dlpack_exchange_table *exchange;
  PyObject *tensor_type, *parameter_type;
  PyObject *dtypes, *list_types, *blind_modes, *example_of;
  PyObject *in_memory, *bases_of, *empty, *empty_indices, *contiguous_copy, *is_grad_enabled,
      *increment_version;
  PyObject *quantized_type, *quantized_in_memory, *parts_of, *tensors_name, *format_name;
  PyObject *stream_object, *record_streams, *empty_cache;
  PyObject *forward_ad, *dual_level_name;
  PyObject *is_autocasting, *allows_tf32, *is_deterministic;
  uint64_t watching_keys, autocast_keys;
} torch_public;

extern torch_public torch;

/* Throughout the extension, a function that returns false or null has set a Python exception,
 * unless its name is a question. */

/* Sets an exception aside while cleaning up. Restoring it drops any that was raised meanwhile. */
typedef struct saved_error {
  PyObject *type, *value, *traceback;
} saved_error;

static inline saved_error error_save(void) {
  saved_error saved;
  PyErr_Fetch(&saved.type, &saved.value, &saved.traceback);
  return saved;
}

static inline void error_restore(saved_error saved) {
  PyErr_Restore(saved.type, saved.value, saved.traceback);
}

/* Whether anyone has imported torch. It needs no torch_load. */
bool torch_is_imported(void);

/* Imports torch, the first time. */
bool torch_load(void);

/* The torch.dtype, borrowed. */
PyObject *torch_dtype_object(covey_dtype dtype);

bool torch_parse_dtype(PyObject *object, const char *argument, covey_dtype *dtype);

/* Null for the CPU, which is a negative `gpu`. */
bool torch_current_stream(int gpu, covey_stream *stream);

/* Of a tensor, or of each in a list. */
bool torch_increment_version(PyObject *written);

/* Gives the GPU memory that torch holds but does not use back to the driver. */
bool torch_empty_cache(void);

bool torch_grad_enabled(bool *enabled);
bool torch_in_dual_level(bool *inside);
bool torch_autocasting(bool *enabled);

/* Sets allow_tf32 from torch's setting, where that matters: for f32 on a GPU. */
bool torch_follow_tf32(int gpu, covey_gemm_options *options);

/* Switches `deterministic` on if torch's setting asks for it. */
bool torch_follow_determinism(covey_attention_options *options);

/* Sets *watcher to the borrowed name of a mode, tracer or transform that is active, or to null. */
bool torch_find_watcher(PyObject **watcher);

/* Refuses to go on under a tracer or transform that would not see covey's work. */
bool torch_check_modes(void);

#endif
