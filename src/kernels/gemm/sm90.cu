/* The sm90 product kernel, for each source of problems. */
#include "kernels/common/image.cuh"
#include "kernels/gemm/sm90.cuh"

/* A ragged product's launch gives its cluster's size. */
#define CLUSTER_SMALL __cluster_dims__(COVEY_SM90_CLUSTER)
#define CLUSTER_MEDIUM CLUSTER_SMALL
#define CLUSTER_LARGE CLUSTER_SMALL
#define CLUSTER_RESIDENT CLUSTER_SMALL
#define CLUSTER_LONG_LARGE CLUSTER_SMALL
#define CLUSTER_LONG_RESIDENT CLUSTER_SMALL
#define CLUSTER_RAGGED
#define CLUSTER_LONG_RAGGED

#define DEFINE_KERNEL(family, variant, threads, shared, bytes, is_long)                            \
  static_assert(sizeof(Parameter_##variant) == (bytes), "the registry has its size");              \
  extern "C" __global__ void __launch_bounds__(threads, 1) CLUSTER_##variant COVEY_SYMBOL(         \
      family, variant)(const __grid_constant__ Parameter_##variant parameter) {                    \
    run_sm90<COVEY_ELEMENT>(source_of<true, is_long, COVEY_ELEMENT>(parameter));                   \
  }

COVEY_KERNELS(DEFINE_KERNEL)
