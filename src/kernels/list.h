/* Every kernel instantiation. The kernel files define them from these lists, and the host loads
 * them from the same. X takes the family, the element, its covey_dtype and the table's size class.
 */
#ifndef COVEY_KERNELS_LIST_H
#define COVEY_KERNELS_LIST_H

#define COVEY_BOTH_SIZES(X, family, element, dtype)                                                \
  X(family, element, dtype, SMALL) X(family, element, dtype, LARGE)

#define COVEY_WIDE_KERNELS(X)                                                                      \
  COVEY_BOTH_SIZES(X, wide, f16, COVEY_F16) COVEY_BOTH_SIZES(X, wide, bf16, COVEY_BF16)

#define COVEY_GENERAL_MMA_KERNELS(X)                                                               \
  COVEY_BOTH_SIZES(X, general, f16, COVEY_F16) COVEY_BOTH_SIZES(X, general, bf16, COVEY_BF16)

#define COVEY_GENERAL_FMA_KERNELS(X)                                                               \
  COVEY_BOTH_SIZES(X, general, f32, COVEY_F32) COVEY_BOTH_SIZES(X, general, f64, COVEY_F64)

#endif
