/* What a source of problems hands to a main loop, which knows nothing else. */
#pragma once

#include "schedule/product.h"
#include "schedule/shape.h"

/* Where a tile's sums go: D = alpha * sums + beta * C + bias, over `extent` of those matrices. */
struct TileOutput {
  covey_output d;
  covey_addends addends;
  double alpha;
  covey_extent extent;
  covey_dtype out_dtype, bias_dtype;
};

/* The general kernel multiplies the extent's rows of `a` by its columns of `b`, over 0 to k. */
struct GeneralInput {
  covey_operand a, b;
  int64_t k;
  bool allow_tf32;
};

/* The wide kernel multiplies `length` lines or elements of each map, from `first` on. */
struct WideOperand {
  const void *map;
  int first, length;
  bool k_major;
  bool shared; /* The cluster's other block needs the same ones. */
};

struct WideInput {
  WideOperand a, b;
  int k; /* The maps give zeros beyond it. */
};
