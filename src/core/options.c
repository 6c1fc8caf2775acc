#include "core/options.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "core/array.h"
#include "core/backend.h"
#include "core/dtype.h"
#include "core/error.h"
#include "core/offsets.h"

/* A larger size is garbage, and following it would read far past the struct. */
enum { LARGEST_OPTIONS = 1024 };

enum { LARGEST_RECORD = sizeof(covey_attention_problem) };

covey_status covey_read_sized(const void *given, void *ours, size_t our_size, size_t first_size,
                              const char *name, const char *type_name) {
  if (!given) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "%s is null", name);
  const size_t size = *(const size_t *)given;
  if (size < first_size || size > LARGEST_OPTIONS) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "%s.size is %zu; set it to sizeof(%s)", name, size,
                      type_name);
  }
  for (size_t at = our_size; at < size; ++at) {
    if (((const unsigned char *)given)[at] != 0) {
      return COVEY_FAIL(COVEY_UNSUPPORTED, "%s sets a field at byte %zu, which covey %s lacks",
                        type_name, at, covey_version());
    }
  }
  memset(ours, 0, our_size);
  memcpy(ours, given, size < our_size ? size : our_size);
  return COVEY_OK;
}

covey_status covey_check_aligned(const covey_names *names, const void *address, size_t bytes) {
  if ((uintptr_t)address % bytes == 0) return COVEY_OK;
  return COVEY_FAIL_IN(language, COVEY_INVALID_ARGUMENT,
                       "%s's address %p is not aligned to %zu bytes",
                       covey_name_in(language, names), address, bytes);
}

covey_status covey_check_indices(const covey_names *names, const void *address,
                                 const char *type_name, covey_index_type type) {
  if (type != COVEY_INT32 && type != COVEY_INT64) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "%s is %d; it must be COVEY_INT32 or COVEY_INT64",
                      type_name, (int)type);
  }
  return covey_check_aligned(names, address, (size_t)covey_index_size(type));
}

covey_status covey_check_counted(const char *name, const void *address, const char *count_name,
                                 int64_t count) {
  if (count < 0)
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "%s is negative: %" PRId64, count_name, count);
  if (count > INT64_MAX / LARGEST_RECORD) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                      "%s is %" PRId64 ", which overflows the address space", count_name, count);
  }
  if (count == 0 || address) return COVEY_OK;
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "%s is null but %s is %" PRId64, name, count_name,
                    count);
}

/* "COVEY_F16, COVEY_BF16, COVEY_F32 or COVEY_F64". */
static void list_dtypes(char *text, size_t size) {
#define ENUMERATOR(unused, enumerator, ...) [enumerator] = #enumerator,
  static const char *const enumerators[COVEY_DTYPE_COUNT] = {COVEY_DTYPES(ENUMERATOR, )};
#undef ENUMERATOR
  size_t length = 0;
  for (int dtype = 1; dtype < COVEY_DTYPE_COUNT && length < size; ++dtype) {
    const char *separator = dtype == 1 ? "" : (dtype == COVEY_DTYPE_COUNT - 1 ? " or " : ", ");
    length += (size_t)snprintf(text + length, size - length, "%s%s", separator, enumerators[dtype]);
  }
}

covey_status covey_check_dtype(const char *field, covey_dtype dtype) {
  if (covey_dtype_is_known(dtype)) return COVEY_OK;
  char dtypes[256];
  list_dtypes(dtypes, sizeof dtypes);
  return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT, "%s is %d; it must be %s", field, (int)dtype,
                           dtypes);
}

covey_status covey_check_flag(const char *field, int64_t flag) {
  if (flag == 0 || flag == 1) return COVEY_OK;
  return COVEY_FAIL_OPTION(COVEY_INVALID_ARGUMENT, "%s is %" PRId64 "; it must be 0 or 1", field,
                           flag);
}

covey_status covey_find_kernel(const covey_context *context, covey_kernel_lister *name_at,
                               covey_dtype dtype, const char *wanted, const char **found) {
  *found = NULL;
  if (!wanted) return COVEY_OK;
  for (int32_t at = 0; (*found = name_at(context, dtype, at)); ++at) {
    if (strcmp(*found, wanted) == 0) return COVEY_OK;
  }
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    "there is no kernel \"%.64s\" for %s on this device (%s)", wanted,
                    covey_dtype_name(dtype), context->description);
}
