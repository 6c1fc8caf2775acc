#include "api/options.h"

#include <string.h>

#include "base/error.h"

/* A larger size is garbage, and following it would read far past the struct. */
enum { LARGEST_OPTIONS = 1024 };

covey_status covey_read_options(const void *given, void *ours, size_t our_size, size_t first_size,
                                const char *type_name) {
  if (!given) return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "options is null");
  const size_t size = *(const size_t *)given;
  if (size < first_size || size > LARGEST_OPTIONS) {
    return COVEY_FAIL(COVEY_INVALID_ARGUMENT, "options.size is %zu; set it to sizeof(%s)", size,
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
