#include "cuda/scratch.h"

#include "core/error.h"
#include "cuda/scope.h"

covey_status covey_allocate_scratch(const covey_cuda_context *context, size_t bytes,
                                    CUstream stream, char **scratch) {
  const covey_allocator *lent = &context->base.allocator;
  if (lent->allocate) {
    *scratch = lent->allocate(lent->user, bytes, stream);
    return *scratch ? COVEY_OK
                    : COVEY_FAIL(COVEY_OUT_OF_MEMORY, "the allocator has no %zu bytes of scratch",
                                 bytes);
  }
  CUmemoryPool pool = NULL;
  CUdeviceptr memory = 0;
  COVEY_TRY(covey_pool_scratch(context->pool, context->device, &pool));
  COVEY_TRY(
      COVEY_CU_ALLOCATE(context->driver, cuMemAllocFromPoolAsync, &memory, bytes, pool, stream));
  *scratch = covey_pointer_of(memory);
  return COVEY_OK;
}

covey_status covey_release_scratch(const covey_cuda_context *context, char *scratch,
                                   CUstream stream, covey_status status) {
  const covey_allocator *lent = &context->base.allocator;
  if (lent->release) {
    lent->release(lent->user, scratch, stream);
    return status;
  }
  const CUresult result = context->driver->cuMemFreeAsync((uintptr_t)scratch, stream);
  return covey_first_failure(status, context->driver, "cuMemFreeAsync", result);
}
