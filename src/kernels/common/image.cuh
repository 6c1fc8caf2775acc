/* Names the kernels of the image being compiled. The build defines COVEY_KERNELS as the image's
 * list in core/registry.h, and COVEY_ELEMENT as its element type. */
#pragma once

#include "core/registry.h"

#define COVEY_JOINED_SYMBOL(family, element, variant) covey_##family##_##element##_##variant
#define COVEY_EXPANDED_SYMBOL(family, element, variant)                                            \
  COVEY_JOINED_SYMBOL(family, element, variant)
#define COVEY_SYMBOL(family, variant) COVEY_EXPANDED_SYMBOL(family, COVEY_ELEMENT, variant)
