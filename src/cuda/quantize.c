/* A pass of covey_quantize on a GPU: one launch, with a block of threads for each job. */
#include "cuda/calls.h"
#include "cuda/context.h"

covey_status covey_cuda_quantize_pass(covey_context *base, covey_quantize_work *work,
                                      covey_stream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  const covey_kernel *kernel =
      work->tiling.count ? &context->kernels.all[work->dtype][COVEY_KERNEL_quantize_TILES]
                         : covey_shared_kernel(&context->kernels, COVEY_KERNEL_quantize_strided);
  covey_scope scope;
  COVEY_TRY(covey_enter(context, &scope));
  return covey_leave(&scope,
                     covey_launch_kernel(context->driver, kernel, work->jobs, work, stream));
}
