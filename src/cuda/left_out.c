/* Stands in for this folder in a build without GPU code. */
#include "core/backend.h"
#include "core/error.h"

covey_status covey_cuda_open(int32_t device, covey_context **context) {
  (void)context;
  return COVEY_FAIL(COVEY_NO_DEVICE,
                    "cannot use GPU %d: this build of covey has no GPU code; "
                    "install it again without COVEY_CUDA=OFF: pip then fetches nvcc, while CMake "
                    "and make need CUDA 13's on the PATH",
                    device);
}
