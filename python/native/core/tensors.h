/* Reads the tensors of one call: where their values lie, and that they share a device. */
#ifndef COVEY_PYTHON_TENSORS_H
#define COVEY_PYTHON_TENSORS_H

#include "native/core/outputs.h"

typedef enum tensor_use {
  /* A public call. It hands over to Python if autograd, autocast, a mode or a subclass has a say.
   */
  USE_OR_HAND_OVER,
  USE_DIRECTLY, /* They have had their say. */
  USE_IN_PLAN,  /* It takes no stand-ins: they would go stale. */
  USE_IN_RUN,   /* The same, and it refuses a tensor whose gradient it would drop. */
  USE_SHAPES,   /* Members are covey._torch.tracing's Descriptions, with no memory. */
} tensor_use;

static inline bool is_for_a_plan(tensor_use use) { return use == USE_IN_PLAN || use == USE_IN_RUN; }

typedef struct tensor_reader {
  tensor_use use;
  bool reads_arrays;              /* The members are NumPy's. */
  bool grad_enabled;              /* Asked only where it can cause a hand-over or a refusal. */
  bool inspect_all;               /* Every tensor takes the slow path. */
  bool hands_over;                /* Why a function failed, if it set no exception. */
  int32_t device_type, device_id; /* Of the first tensor read. Zero before. */
  const char *first_name;         /* What errors call that tensor. */
  PyObject *dtypes;               /* torch's or NumPy's, by covey_dtype. Borrowed. */
  PyObject *copies;               /* Null, or a list of stand-ins that must outlive the launch. */
} tensor_reader;

/* `first` is the tensor to be read first, which tells NumPy's calls from torch's. */
bool tensor_reader_open(tensor_reader *reader, tensor_use use, PyObject *first,
                        const char *first_name);
void tensor_reader_close(tensor_reader *reader);

/* Closes the reader and gives `result`, or None if the call hands over. */
PyObject *tensor_reader_finish(tensor_reader *reader, PyObject *result);

/* Ends a call under USE_OR_HAND_OVER, which Python then takes over. */
static inline bool tensor_hand_over(tensor_reader *reader) {
  reader->hands_over = true;
  return false;
}

/* CUDA's number for the call's GPU, or -1 for the CPU. */
int tensor_reader_gpu(const tensor_reader *reader);

enum { NOT_IN_A_LIST = COVEY_NOT_IN_A_LIST };

typedef struct name_text {
  char text[48];
} name_text;

/* Errors call a tensor argument[index], or just argument if it is NOT_IN_A_LIST. */
name_text name_in_call(const char *argument, Py_ssize_t index);

bool tensor_read(tensor_reader *reader, PyObject *tensor, const char *argument, Py_ssize_t index,
                 matrix *result);

/* The same for a tensor of booleans, or also of floats if `may_be_floats`. */
bool tensor_read_mask(tensor_reader *reader, PyObject *tensor, const char *argument,
                      Py_ssize_t index, bool may_be_floats, matrix *result);

/* Reads a new contiguous copy of a tensor that has been read, which lives until the reader is
 * closed. */
bool tensor_read_copy(tensor_reader *reader, PyObject *tensor, const char *argument,
                      Py_ssize_t index, matrix *result);

/* An int32 or int64 tensor. The matrix has no dtype. Offsets must be a vector, and come dense;
 * under USE_SHAPES they are just their length. Others may have any shape and strides. */
bool tensor_read_integers(tensor_reader *reader, PyObject *tensor, const char *name,
                          bool are_offsets, matrix *result, covey_index_type *type);

/* The steps of tensor_read, for a reader of other dtypes. The first fills `view` if nothing about
 * the tensor needs Python's attention. */
bool tensor_is_readable(const tensor_reader *reader, PyObject *tensor, dlpack_tensor *view);

/* The slow path: `in_memory` explains a refusal, finds a stand-in, or takes the call over. The
 * result is borrowed until the reader is closed. */
PyObject *tensor_find_usable(tensor_reader *reader, PyObject *in_memory, PyObject *given,
                             const char *argument, Py_ssize_t index, bool may_be_mask);

bool tensor_check_device(tensor_reader *reader, PyObject *tensor, const dlpack_tensor *view,
                         const char *argument, Py_ssize_t index);

/* A new tensor or array, like those that were read. As output_create, it sets layout->data. */
PyObject *tensor_create(const tensor_reader *reader, matrix *layout);

/* The same for a vector of int32. */
PyObject *tensor_create_indices(const tensor_reader *reader, int64_t length, int32_t **data);

/* A new list of them, as outputs_create_as and outputs_create make. */
PyObject *tensors_create(const tensor_reader *reader, matrix *layouts, Py_ssize_t count,
                         bool shares_storage);
PyObject *tensors_create_products(const tensor_reader *reader, covey_gemm_problem *problems,
                                  Py_ssize_t count, output_form form);

/* Bumps the version of a tensor that the caller gave as an output, or of each in a list. */
bool tensor_note_written(const tensor_reader *reader, PyObject *written);

bool tensor_parse_out_dtype(const tensor_reader *reader, PyObject *given, covey_dtype *dtype);

#endif
