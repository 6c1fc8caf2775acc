/* Facts about element types. */
#ifndef COVEY_CORE_DTYPE_H
#define COVEY_CORE_DTYPE_H

#include "core/inline.h"
#include "covey.h"

COVEY_INLINE bool covey_dtype_is_known(covey_dtype dtype) {
  return dtype >= COVEY_F16 && dtype <= COVEY_F64;
}

COVEY_INLINE int covey_dtype_size(covey_dtype dtype) {
  if (dtype == COVEY_F64) return 8;
  return dtype == COVEY_F32 ? 4 : 2;
}

static inline const char *covey_dtype_name(covey_dtype dtype) {
  static const char *const names[] = {"default", "f16", "bf16", "f32", "f64"};
  return names[dtype];
}

#endif
