/* An append on a GPU: one launch, with a warp for each row. */
#include "cuda/calls.h"
#include "cuda/context.h"

/* Enough to fill any GPU several times over. Beyond it, a warp takes several rows. */
enum { MOST_BLOCKS_FOR_A_MULTIPROCESSOR = 64 };

covey_status covey_cuda_append(covey_context *base, covey_append *append, covey_stream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  const int64_t rows = append->problem.sequences * covey_append_rows(&append->problem);
  const int64_t blocks =
      covey_min(rows ? covey_ceil_div(rows, COVEY_APPEND_THREADS / 32) : 1,
                (int64_t)MOST_BLOCKS_FOR_A_MULTIPROCESSOR * context->gpu.multiprocessors);
  append->error_flag = (uint64_t *)base->error_flag;
  const covey_kernel *kernel = covey_shared_kernel(&context->kernels, COVEY_KERNEL_append_to_pages);
  covey_scope scope;
  COVEY_TRY(covey_enter(context, &scope));
  return covey_leave(
      &scope, covey_launch_kernel(context->driver, kernel, (uint32_t)blocks, append, stream));
}
