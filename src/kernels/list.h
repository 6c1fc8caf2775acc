/* Every kernel instantiation: each product image holds one kernel for each kind of source, named
 * covey_FAMILY_ELEMENT_KIND. The build compiles FAMILY_ELEMENT.cu for each line, and the host
 * embeds and loads them from the same lines. covey_prepare, in prepare.cu, is the only other
 * kernel. */
#ifndef COVEY_KERNELS_LIST_H
#define COVEY_KERNELS_LIST_H

#define COVEY_PRODUCT_IMAGES(X)                                                                    \
  X(wide, f16, COVEY_F16)                                                                          \
  X(wide, bf16, COVEY_BF16)                                                                        \
  X(general, f16, COVEY_F16)                                                                       \
  X(general, bf16, COVEY_BF16)                                                                     \
  X(general, f32, COVEY_F32)                                                                       \
  X(general, f64, COVEY_F64)

/* A table in the kernel's parameters, in three sizes; one in device memory; or offsets. */
#define COVEY_TABLE_KINDS(X, family, element)                                                      \
  X(family, element, SMALL)                                                                        \
  X(family, element, MEDIUM)                                                                       \
  X(family, element, LARGE) X(family, element, RESIDENT) X(family, element, RAGGED)

#endif
