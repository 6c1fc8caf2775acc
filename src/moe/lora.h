/* An adapter's products, which never form b a. Each function does nothing for a rank of 0. */
#ifndef COVEY_MOE_LORA_H
#define COVEY_MOE_LORA_H

#include "moe/moe.h"

/* A stack's adapter. The stack takes rows of k columns to rows of n. */
typedef struct covey_adapter {
  covey_lora factors;
  covey_lora_gradients gradients;
  int64_t n, k;
} covey_adapter;

static inline covey_adapter covey_gate_up_adapter(const covey_moe *moe) {
  const covey_moe_call *call = &moe->call;
  return (covey_adapter){call->options.gate_up_lora, call->gradients.d_gate_up_lora,
                         call->projected_width, call->problem.hidden_size};
}

static inline covey_adapter covey_down_adapter(const covey_moe *moe) {
  const covey_moe_call *call = &moe->call;
  return (covey_adapter){call->options.down_lora, call->gradients.d_down_lora,
                         call->problem.hidden_size, call->problem.width};
}

static inline bool covey_has_lora_gradients(covey_lora_gradients gradients) {
  return gradients.d_a.data || gradients.d_b.data;
}

/* The layer's `shrunk` becomes a times each row of `from`. */
covey_status covey_shrink(const covey_moe *moe, covey_adapter adapter, covey_rows from);

/* Adds b times each row of `shrunk` to `to`. */
covey_status covey_expand(const covey_moe *moe, covey_adapter adapter, covey_output to);

/* The layer's `d_shrunk` becomes the gradient of `shrunk`, from that of covey_expand's `to`. */
covey_status covey_expand_backward(const covey_moe *moe, covey_adapter adapter, covey_rows d_to);

/* From `d_shrunk`, adds the adapter's part to the gradient of covey_shrink's `from`. */
covey_status covey_shrink_backward(const covey_moe *moe, covey_adapter adapter, covey_output d_from,
                                   covey_dtype dtype);

/* Writes those of the adapter's gradients that are wanted. That of a needs `d_shrunk`. */
covey_status covey_lora_backward(const covey_moe *moe, covey_adapter adapter, covey_rows d_to,
                                 covey_rows from);

#endif
