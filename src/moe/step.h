/* The small steps that an expert layer takes between its products. Shared by host and device. */
#ifndef COVEY_MOE_STEP_H
#define COVEY_MOE_STEP_H

#include "core/dtype.h"
#include "core/offsets.h"
#include "core/quantized.h"

typedef struct covey_gate_clamp {
  covey_clamp kind;
  double limit;
} covey_gate_clamp;

typedef struct covey_gate {
  covey_activation activation;
  covey_gating gating;
  covey_gate_clamp clamp;
} covey_gate;

/* Whom a routing is for. A GPU reports a bad choice, and sorts it among the skipped ones. Except
 * for the forward pass it also spoils the offsets, so that all that is made from them is NaN. */
typedef enum covey_route_use {
  COVEY_ROUTE_FOR_CALLER,
  COVEY_ROUTE_FOR_FORWARD, /* Only the token with that choice is in doubt. */
  COVEY_ROUTE_FOR_BACKWARD
} covey_route_use;

enum { COVEY_SPOILED_OFFSET = -1 };

/* A row is a choice in covey_route's order, and is live unless the choice is skipped. */
typedef enum covey_step_kind {
  COVEY_GATHER,   /* Each live row of `to` becomes its token's row of `from`, weighted. */
  COVEY_ACTIVATE, /* Each live row of `to` becomes the activation of that of `from`. */
  COVEY_COMBINE,  /* Each token's row of `to` becomes the weighted sum of its live rows. */
  /* Each expert's row of `to` becomes the weighted sum of its rows. It may overwrite the routing's
   * `rows`, so it comes last. */
  COVEY_SUM_ROWS,
  /* `from` is the projection, and all of `to`, unless it is null, becomes its gradient. */
  COVEY_ACTIVATE_BACKWARD,
  /* The last two leave their rows as quantized_row.h says, and take no weights. */
  COVEY_GATHER_QUANTIZED,
  COVEY_ACTIVATE_QUANTIZED,
  COVEY_STEP_KINDS
} covey_step_kind;

COVEY_INLINE bool covey_step_quantizes(covey_step_kind kind) {
  return kind >= COVEY_GATHER_QUANTIZED;
}

/* What only COVEY_ACTIVATE_BACKWARD has. All may be null. */
typedef struct covey_step_gradients {
  covey_input d_activated; /* For a routing weight of 1, in covey_d_activated_dtype. */
  covey_output weighted;   /* The activation times the routing weight. It may be d_activated. */
  covey_output d_weights;
  covey_input d_out, down_bias; /* For the bias's part in d_weights. */
  int64_t hidden_size;
} covey_step_gradients;

typedef struct covey_step {
  covey_step_kind kind;
  covey_dtype dtype, weights_dtype;
  covey_gate gate;
  covey_route_problem route;
  int64_t cols; /* Of `to`; or the layer's width, where there is an activation. */
  covey_input from;
  covey_output to;
  covey_input weights; /* Null for ones. */
  bool sums_tokens;    /* COVEY_SUM_ROWS reads each row's token. Only a GPU does. */
  covey_step_gradients gradients;
} covey_step;

/* Products that read each row from its token's row of `tokens`, and so need no COVEY_GATHER. Their
 * stacks are experts by n by hidden_size. */
typedef enum covey_gathering_kind {
  /* Each row of `projected`, unless it is null, becomes `stack` times its token, plus `bias`. The
   * step is a gated COVEY_ACTIVATE of those rows, unless its `to` is null. */
  COVEY_GATHERING_FORWARD,
  /* That product is the d_activated of the step, a COVEY_ACTIVATE_BACKWARD. */
  COVEY_GATHERING_BACKWARD,
  /* An expert's `d_stack` becomes the sum of its rows of the step's `from` times their tokens. */
  COVEY_GATHERING_GRADIENT
} covey_gathering_kind;

typedef struct covey_gathering {
  covey_gathering_kind kind;
  covey_step step;
  covey_input tokens;
  int64_t n, hidden_size;
  covey_stack_input stack;
  covey_input bias;
  covey_output projected;
  covey_stack_output d_stack;
  float *d_weight_parts; /* Scratch, with covey_d_weight_parts for each row. */
} covey_gathering;

/* A routing weight's gradient has a part for each so many columns of the activation. */
enum { COVEY_D_WEIGHT_COLS = 64 };

COVEY_INLINE int64_t covey_d_weight_parts(int64_t width) {
  return (width + COVEY_D_WEIGHT_COLS - 1) / COVEY_D_WEIGHT_COLS;
}

/* What a back end can do in place of several steps and products. */
typedef enum covey_fusion {
  COVEY_COMPOSED,   /* Nothing. */
  COVEY_FUSED_GATE, /* The gather, the first product and the activation, into `activated`. */
  COVEY_FEW_TOKENS  /* The whole layer, with no routing: each choice reads its weights itself. */
} covey_fusion;

typedef struct covey_fused_moe {
  covey_dtype dtype, weights_dtype;
  covey_gate gate;
  covey_experts_problem problem;
  /* These three are scratch, which need not be there yet to choose a fusion. */
  const int32_t *offsets, *order;
  covey_output activated;
  covey_quantized gate_up, down; /* As a product's B. All zero for a plain stack. */
  /* With this flag the gate reads token t from row t of `tokens`, which is scratch too. That and
   * `activated` then hold their rows as quantized_row.h says. */
  bool quantizes_activations;
  covey_output tokens;
} covey_fused_moe;

COVEY_INLINE int64_t covey_choice_count(const covey_choices *choices) {
  return choices->tokens * choices->top_k;
}

COVEY_INLINE int64_t covey_chosen(const covey_choices *choices, int64_t token, int64_t nth) {
  return covey_index_at(choices->index.data, choices->type,
                        token * choices->index.row_stride + nth * choices->index.col_stride);
}

/* Only -1 and the number of experts stand for no expert. */
COVEY_INLINE bool covey_is_bad_choice(const covey_choices *choices, int64_t expert) {
  return expert < -1 || expert > choices->experts;
}

COVEY_INLINE bool covey_is_expert(const covey_choices *choices, int64_t expert) {
  return expert >= 0 && expert < choices->experts;
}

/* Before the routing weight scales it down, that gradient can pass f16's range. */
COVEY_INLINE covey_dtype covey_d_activated_dtype(covey_dtype dtype) {
  return covey_dtype_has_short_range(dtype) ? covey_accumulator_dtype(dtype) : dtype;
}

/* Where an expert's rows start. Those of the skipped choices follow the last expert's. */
COVEY_INLINE int32_t covey_first_row(const covey_route_problem *route, int64_t expert) {
  return expert > 0 ? route->offsets[expert - 1] : 0;
}

COVEY_INLINE int32_t covey_live_rows(const covey_route_problem *route) {
  return covey_first_row(route, route->choices.experts);
}

COVEY_INLINE int64_t covey_projected_width(covey_gating gating, int64_t width) {
  return gating == COVEY_GATE_NONE ? width : 2 * width;
}

/* The columns of the projection that give the activation's column `col`. */
COVEY_INLINE int64_t covey_gate_col(covey_gating gating, int64_t col) {
  return gating == COVEY_GATE_INTERLEAVED ? 2 * col : col;
}

COVEY_INLINE int64_t covey_up_col(covey_gating gating, int64_t col, int64_t width) {
  return gating == COVEY_GATE_INTERLEAVED ? 2 * col + 1 : width + col;
}

/* Whether all rows start on 16 bytes and are dense. True of an absent matrix. */
COVEY_INLINE bool covey_has_aligned_rows(covey_input matrix, covey_dtype dtype) {
  const uintptr_t pitch = (uintptr_t)matrix.row_stride * (uintptr_t)covey_dtype_size(dtype);
  return !matrix.data || (matrix.col_stride == 1 && ((uintptr_t)matrix.data | pitch) % 16 == 0);
}

#endif
