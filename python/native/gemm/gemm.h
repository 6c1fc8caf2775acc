/* A list of products on its way from Python's arguments to the library. */
#ifndef COVEY_PYTHON_GEMM_H
#define COVEY_PYTHON_GEMM_H

#include "native/core/arguments.h"
#include "native/core/operands.h"

#include "gemm/operands.h"

/* A call's arguments. A plan can rebind those before VALUE_OUT_DTYPE. */
enum {
  VALUE_A,
  VALUE_B,
  VALUE_C,
  VALUE_ALPHA,
  VALUE_BETA,
  VALUE_BIAS,
  VALUE_OUT,
  VALUE_OUT_DTYPE,
  VALUE_KERNEL,
  VALUE_SHARE_STORAGE,
  /* Only covey's own Python code gives these two. They may be null. */
  VALUE_FLAGS,
  VALUE_BY_COLUMNS,
  VALUE_COUNT
};

/* Which value holds each matrix. */
static const int matrix_values[COVEY_GEMM_MATRICES] = {[COVEY_GEMM_A] = VALUE_A,
                                                       [COVEY_GEMM_B] = VALUE_B,
                                                       [COVEY_GEMM_C] = VALUE_C,
                                                       [COVEY_GEMM_BIAS] = VALUE_BIAS,
                                                       [COVEY_GEMM_D] = VALUE_OUT};

/* alpha or beta. */
typedef struct factor {
  double shared;
  double *each; /* One per problem, or null. */
} factor;

typedef struct gemm_call {
  Py_ssize_t count;
  /* Tuples, so that the tensors stay alive whatever happens to the caller's lists meanwhile.
   * Null where the argument was None. */
  PyObject *lists[COVEY_GEMM_MATRICES];
  factor alpha, beta;
  PyObject *out_dtype; /* Borrowed, and not yet checked. Null if not given. */
  bool shares_storage;
  long flags;
  PyObject *by_columns; /* Null, or a tuple that is True where a new output is column-major. */

  tensor_reader tensors;
  covey_gemm_options options;         /* Each dtype is zero until a tensor has settled it. */
  covey_gemm_problem *problems;       /* Null for an empty list, as is the context. */
  covey_quantization *b_quantization; /* One for each problem, or null if no B is quantised. */
  covey_quantization *a_quantization; /* Likewise. */
  bool has_plain_a;                   /* Otherwise the options' dtype only follows the others. */
  covey_context *context;
  int gpu;           /* CUDA's number, or -1 for the CPU. */
  PyObject *outputs; /* A new list, of `out` or of new tensors. */
} gemm_call;

/* Puts what Python passed in the order above. The values are borrowed. */
bool gemm_sort_values(PyObject *const *passed, Py_ssize_t count, PyObject *values[VALUE_COUNT]);

/* Does all up to the call into the library. Release after a failure too. */
bool gemm_prepare(PyObject *const values[VALUE_COUNT], tensor_use use, gemm_call *call);

void gemm_release(gemm_call *call);

/* Checks that inputs of `dtype` can give `out_dtype`, which errors call `source`. `dtypes` has the
 * objects that they show. */
bool check_out_dtype(PyObject *dtypes, const char *source, covey_dtype out_dtype,
                     covey_dtype dtype);

/* These check the dtypes of an A and a B that have been read. The first is for a quantised A. */
bool match_quantized_factors(operand_reader *reader);

ROW_FUNCTION bool match_factors(operand_reader *reader) {
  if (operand_is_quantized(reader, COVEY_GEMM_A)) return match_quantized_factors(reader);
  return operand_match_dtype(reader, &covey_gemm_operands, COVEY_GEMM_A) &&
         operand_match_weights_dtype(reader, &covey_gemm_operands, COVEY_GEMM_B);
}

/* Where every A is quantised, this sets the options' dtype to suit their out_dtype, which is
 * bfloat16 if it is still 0. The other arguments are check_out_dtype's. */
bool follow_out_dtype(PyObject *dtypes, const char *source, covey_gemm_options *options);

/* And to suit their bias_dtype, once that is known. */
static inline void follow_bias_dtype(covey_gemm_options *options) {
  if (options->out_dtype == COVEY_F32 && covey_dtype_is_half(options->bias_dtype))
    options->dtype = options->bias_dtype;
}

/* A new list of str. */
PyObject *list_of_names(const char *const *names, Py_ssize_t count);

#endif
