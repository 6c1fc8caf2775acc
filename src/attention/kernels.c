#include "attention/kernels.h"

static const char *const names[] = {COVEY_ATTENTION_TILES(COVEY_TILE_NAME)};

const char *covey_attention_name(covey_attention_kernel kernel) { return names[kernel]; }

bool covey_has_attention_kernel(covey_gpu_facts gpu, covey_dtype dtype,
                                covey_attention_kernel kernel) {
  if (kernel == COVEY_DECODE) return dtype != COVEY_F64;
  return kernel == COVEY_GENERIC_ATTENTION || (gpu.has_sm90 && covey_dtype_is_half(dtype));
}

covey_attention_kernel covey_forced_attention(const covey_attention_call *call) {
  covey_attention_kernel kernel = call->kernel ? 0 : COVEY_NO_ATTENTION_KERNEL;
  while (kernel < COVEY_NO_ATTENTION_KERNEL && call->kernel != names[kernel]) ++kernel;
  return kernel;
}
