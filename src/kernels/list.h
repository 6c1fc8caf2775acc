/* Every kernel instantiation. The build compiles an image, FAMILY_ELEMENT.cu, for each line of the
 * lists of images, and the host embeds and loads them from the same lines. The images that
 * serve all dtypes are NAME.cu. */
#ifndef COVEY_KERNELS_LIST_H
#define COVEY_KERNELS_LIST_H

/* The first decides which code the driver has picked. */
#define COVEY_SHARED_IMAGES(X) X(prepare) X(sort) X(add_parts) X(index_groups) X(tiny_batch)

#define COVEY_ELEMENTS(X) X(f16, COVEY_F16) X(bf16, COVEY_BF16) X(f32, COVEY_F32) X(f64, COVEY_F64)

#define COVEY_PRODUCT_IMAGES(X)                                                                    \
  X(wide, f16, COVEY_F16)                                                                          \
  X(wide, bf16, COVEY_BF16)                                                                        \
  X(general, f16, COVEY_F16)                                                                       \
  X(general, bf16, COVEY_BF16)                                                                     \
  X(general, f32, COVEY_F32)                                                                       \
  X(general, f64, COVEY_F64)

/* A product's kernels are named covey_FAMILY_ELEMENT_KIND. The kinds of source are a table in the
 * kernel's parameters, in three sizes; one in device memory; or offsets. */
#define COVEY_TABLE_KINDS(X, family, element)                                                      \
  X(family, element, SMALL)                                                                        \
  X(family, element, MEDIUM)                                                                       \
  X(family, element, LARGE) X(family, element, RESIDENT) X(family, element, RAGGED)

/* The long kinds have all that a long K needs: two levels, parts, and shorter ways for thin tiles.
 * That code would slow a short K down. The kernels that add parts up have the plain kinds alone. */
#define COVEY_PRODUCT_KINDS(X, family, element)                                                    \
  COVEY_TABLE_KINDS(X, family, element)                                                            \
  X(family, element, LONG_LARGE) X(family, element, LONG_RESIDENT) X(family, element, LONG_RAGGED)

#define COVEY_ATTENTION_IMAGES(X)                                                                  \
  X(attention_hopper, f16, COVEY_F16)                                                              \
  X(attention_hopper, bf16, COVEY_BF16)                                                            \
  X(attention_general, f16, COVEY_F16)                                                             \
  X(attention_general, bf16, COVEY_BF16)                                                           \
  X(attention_general, f32, COVEY_F32)                                                             \
  X(attention_general, f64, COVEY_F64)                                                             \
  X(backward_hopper, f16, COVEY_F16)                                                               \
  X(backward_hopper, bf16, COVEY_BF16)                                                             \
  X(backward_general, f16, COVEY_F16)                                                              \
  X(backward_general, bf16, COVEY_BF16)                                                            \
  X(backward_general, f32, COVEY_F32)                                                              \
  X(backward_general, f64, COVEY_F64)

/* Attention's are named covey_attention_KERNEL_ELEMENT_SIZE, by their parameter's size. */
#define COVEY_ATTENTION_SIZES(X, ...) X(__VA_ARGS__, SMALL) X(__VA_ARGS__, LARGE)
#define COVEY_HOPPER_ATTENTIONS(X, element)                                                        \
  COVEY_ATTENTION_SIZES(X, element, 64)                                                            \
  COVEY_ATTENTION_SIZES(X, element, 128) COVEY_ATTENTION_SIZES(X, element, 256)

/* The backward pass's have a pass in place of the size. Each general image has DELTAS, and
 * GRADIENTS, which serves for queries and for keys. The 16-bit ones also have ROUNDING. */
#define COVEY_HOPPER_BACKWARDS(X, element)                                                         \
  X(element, 64, QUERY_GRADIENT)                                                                   \
  X(element, 64, KEY_GRADIENTS)                                                                    \
  X(element, 128, QUERY_GRADIENT)                                                                  \
  X(element, 128, KEY_GRADIENTS)                                                                   \
  X(element, 128, ALL_GRADIENTS) X(element, 256, QUERY_GRADIENT) X(element, 256, KEY_GRADIENTS)

#define COVEY_LAYER_IMAGES(X)                                                                      \
  X(gated_wide, f16, COVEY_F16)                                                                    \
  X(gated_wide, bf16, COVEY_BF16)                                                                  \
  X(layer, f16, COVEY_F16)                                                                         \
  X(layer, bf16, COVEY_BF16) X(layer, f32, COVEY_F32) X(layer, f64, COVEY_F64)

/* A gated image has one kernel, of its own name. The others' are named covey_layer_ELEMENT_KIND. */
#define COVEY_STEP_KERNELS(X, element)                                                             \
  X(element, GATHER, gather)                                                                       \
  X(element, ACTIVATE, activate)                                                                   \
  X(element, COMBINE, combine)                                                                     \
  X(element, SUM_ROWS, sum_rows) X(element, ACTIVATE_BACKWARD, activate_backward)
#define COVEY_FEW_KERNELS(X, element) X(element, FEW_UP, few_up) X(element, FEW_DOWN, few_down)

#define COVEY_IMAGES(X) COVEY_PRODUCT_IMAGES(X) COVEY_ATTENTION_IMAGES(X) COVEY_LAYER_IMAGES(X)

#endif
