/* How torch, DLPack and the buffer protocol name each of the library's dtypes. Their sizes are in
 * the library's own table. */
#ifndef COVEY_PYTHON_DTYPES_H
#define COVEY_PYTHON_DTYPES_H

#include "native/core/dlpack.h"

#include <string.h>

#include "core/operand.h"

static const struct python_dtype {
  const char *name; /* In torch, and in NumPy if that has it. */
  uint8_t dlpack_code;
  char buffer_format; /* 0 if NumPy lacks it. */
} python_dtypes[COVEY_DTYPE_COUNT] = {
    [COVEY_F16] = {"float16", DLPACK_FLOAT, 'e'},
    [COVEY_BF16] = {"bfloat16", DLPACK_BFLOAT, 0},
    [COVEY_F32] = {"float32", DLPACK_FLOAT, 'f'},
    [COVEY_F64] = {"float64", DLPACK_FLOAT, 'd'},
};

#define FOR_EACH_DTYPE(dtype)                                                                      \
  for (covey_dtype dtype = 1; (int)(dtype) < COVEY_DTYPE_COUNT;                                    \
       (dtype)++) /* NOLINT(*-parentheses) */

/* Both give COVEY_DTYPE_DEFAULT for a dtype that the library lacks. */

static inline covey_dtype dtype_from_dlpack(const dlpack_tensor *view) {
  COVEY_UNROLLED FOR_EACH_DTYPE(dtype) {
    if (view->type_code == python_dtypes[dtype].dlpack_code &&
        view->type_bits == covey_dtype_bits(dtype))
      return dtype;
  }
  return COVEY_DTYPE_DEFAULT;
}

/* NumPy puts a character before the letter if the array is misaligned or byte-swapped. */
static inline covey_dtype dtype_from_buffer(const char *format) {
  COVEY_UNROLLED FOR_EACH_DTYPE(dtype) {
    if (format[0] && format[0] == python_dtypes[dtype].buffer_format) return dtype;
  }
  return COVEY_DTYPE_DEFAULT;
}

typedef struct dtypes_text {
  char text[256];
} dtypes_text;

/* "float16, bfloat16, float32 or float64". */
static inline dtypes_text dtypes_in_words(void) {
  dtypes_text all = {""};
  FOR_EACH_DTYPE(dtype) {
    const size_t length = strlen(all.text);
    const char *separator = (int)dtype == COVEY_DTYPE_COUNT - 1 ? " or " : ", ";
    PyOS_snprintf(all.text + length, sizeof all.text - length, "%s%s", length ? separator : "",
                  python_dtypes[dtype].name);
  }
  return all;
}

#endif
