/* A layer at work: its scratch, its routing, and the products and steps that it is made of. */
#ifndef COVEY_MOE_MOE_H
#define COVEY_MOE_MOE_H

#include "core/error.h"
#include "gemm/call.h"
#include "moe/backend.h"
#include "moe/call.h"

/* Columns of the scratch matrices, each with a row for every choice. */
typedef struct covey_scratch_cols {
  int64_t tokens, projected, activated, shrunk, d_shrunk;
} covey_scratch_cols;

typedef struct covey_moe {
  covey_context *context;
  covey_stream stream;
  covey_moe_call call;
  covey_route_problem route;
  /* Scratch. The last two are what lies between an adapter's factors, and its gradient. */
  covey_output tokens, projected, activated, shrunk, d_shrunk;
  /* A pass with several outputs must not run out of memory after the first. So it is rehearsed:
   * while `product_bytes` is set nothing is launched, and the products say what they will need. */
  bool is_rehearsed;
  size_t *product_bytes;
  char *product_scratch;
  /* The products gather the tokens themselves. While `can_gather` is set, a rehearsal finds out
   * whether they all could. */
  bool gathers;
  bool *can_gather;
} covey_moe;

typedef covey_status covey_moe_work(const covey_moe *moe);

/* Calls `work` while the layer has its scratch. */
covey_status covey_with_scratch(covey_moe *moe, covey_scratch_cols cols, covey_moe_work *work);

/* Sets the layer's `gathers` if the back end takes all that `work` would then ask of it, with that
 * scratch. Nothing is launched. */
bool covey_try_gathering(covey_moe *moe, covey_scratch_cols cols, covey_moe_work *work);

covey_status covey_route_moe(const covey_moe *moe, covey_route_use use);

static inline covey_gate covey_gate_of(const covey_moe *moe) {
  const covey_experts_options *options = &moe->call.options;
  return (covey_gate){options->activation, options->gating, {options->clamp, options->limit}};
}

covey_step covey_step_of(const covey_moe *moe, covey_step_kind kind, covey_input from,
                         covey_output to, int64_t cols);
covey_status covey_take_step(const covey_moe *moe, covey_step step);

covey_status covey_run_gathering(const covey_moe *moe, covey_gathering product);

/* A matrix with a row for each choice; or for each token, which all of its choices then share. */
typedef struct covey_rows {
  covey_input matrix;
  bool are_tokens;
} covey_rows;

static inline covey_rows covey_rows_in(covey_output matrix) {
  return (covey_rows){covey_input_of(matrix), false};
}

/* Copies `cols` columns of each choice's token into scratch, unless the products gather. */
covey_status covey_gather(const covey_moe *moe, covey_input tokens, int64_t cols);

/* Where the products find those rows afterwards. */
static inline covey_rows covey_gathered(const covey_moe *moe, covey_input tokens) {
  return moe->gathers ? (covey_rows){tokens, true} : covey_rows_in(moe->tokens);
}

static inline covey_stack_input covey_transposed_stack(covey_stack_input stack) {
  return (covey_stack_input){stack.data, stack.expert_stride, stack.col_stride, stack.row_stride};
}

/* A stack of weights, and how it is stored. */
typedef struct covey_weights {
  covey_stack_input stack;
  const covey_quantization *quantization; /* Null if it is plain. */
} covey_weights;

static inline covey_weights covey_gate_up_of(const covey_moe *moe) {
  return (covey_weights){moe->call.problem.gate_up, moe->call.options.gate_up_quantization};
}

static inline covey_weights covey_down_of(const covey_moe *moe) {
  return (covey_weights){moe->call.problem.down, moe->call.options.down_quantization};
}

/* Each row of `to`, of n columns, becomes its expert's n by k weights times that row of `from`,
 * plus its expert's row of `bias`. With quantize_activations and quantised weights, `from` is
 * scratch that a quantising step has written. */
typedef struct covey_projection {
  covey_rows from;
  covey_weights weights;
  bool is_backward; /* The weights are k by n, and their transpose is meant. */
  covey_input bias;
  covey_output to;
  bool accumulates; /* The result is added to `to`. */
  int64_t n, k;
  covey_dtype to_dtype; /* The layer's by default. */
  covey_offsets_state offsets_are;
} covey_projection;

covey_status covey_project(const covey_moe *moe, covey_projection projection);

/* The gradient of a projection's weights, from those of its `to` and its `from`. */
covey_status covey_weight_gradient(const covey_moe *moe, covey_rows d_to, covey_rows from,
                                   covey_stack_output d_weights, int64_t n, int64_t k);

#endif
