/* A large layer's rows of hidden_size columns are the largest part of its scratch. Where a step
 * holds the most memory, a pass therefore takes those columns a slab at a time, at the price of
 * reading the products' other operand once for each. */
#ifndef COVEY_MOE_SLABS_H
#define COVEY_MOE_SLABS_H

#include "moe/call.h"

enum {
  COVEY_SLAB_BYTES = 128 << 20,
  COVEY_LEAST_SLAB = 1024,
  COVEY_SLAB_STEP = 256 /* The widest tile. */
};

/* The columns of that many equal slabs; or of fewer, where those would be too narrow. */
static inline int64_t covey_cols_of_slabs(const covey_moe_call *call, int64_t slabs) {
  const int64_t cols = call->problem.hidden_size;
  slabs = covey_min(slabs, cols / COVEY_LEAST_SLAB);
  return slabs > 1 ? covey_ceil_div(cols, slabs * COVEY_SLAB_STEP) * COVEY_SLAB_STEP : cols;
}

static inline int64_t covey_slab_cols(const covey_moe_call *call) {
  const int64_t bytes = covey_choice_count(&call->problem.choices) * call->problem.hidden_size *
                        covey_dtype_size(call->options.dtype);
  return covey_cols_of_slabs(call, covey_ceil_div(bytes, COVEY_SLAB_BYTES));
}

/* Where the slab from `first` on starts, in an array whose elements are `stride` apart along
 * hidden_size. Null stays null. */
static inline void *covey_slab_at(const covey_moe_call *call, const void *data, int64_t stride,
                                  int64_t first) {
  return (void *)covey_element_of((covey_input){data, 0, stride}, call->options.dtype, 0, 0, first);
}

#endif
