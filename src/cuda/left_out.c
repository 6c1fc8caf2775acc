/* Stands in for this folder in a build without GPU code. */
#include "base/error.h"
#include "cuda/open.h"

covey_status covey_cuda_open(int32_t device, covey_context **context) {
  (void)context;
  return COVEY_FAIL(COVEY_NO_DEVICE,
                    "cannot use GPU %d: this build of covey has no GPU code; "
                    "build it again with CUDA's nvcc on the PATH",
                    device);
}
