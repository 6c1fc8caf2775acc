/* Host memory for the length of one call. Short lists never reach malloc. */
#ifndef COVEY_CORE_WORKSPACE_H
#define COVEY_CORE_WORKSPACE_H

#include <stdlib.h>

#include "core/error.h"

typedef struct covey_workspace {
  void *data;
  _Alignas(16) unsigned char small[16384];
} covey_workspace;

/* Points workspace->data at `count` uninitialised items. Release it only after success. */
static inline covey_status covey_workspace_acquire(covey_workspace *workspace, size_t count,
                                                   size_t item_size) {
  size_t bytes = 0;
  if (__builtin_mul_overflow(count, item_size, &bytes)) {
    workspace->data = NULL;
  } else {
    workspace->data = bytes <= sizeof workspace->small ? workspace->small : malloc(bytes);
  }
  if (workspace->data) return COVEY_OK;
  return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no host memory for %zu items of %zu bytes", count,
                    item_size);
}

static inline void covey_workspace_release(covey_workspace *workspace) {
  if (workspace->data != workspace->small) free(workspace->data);
}

#endif
