/* A drawn call of covey_apply_lora or of its backward pass, and the check of its results. */
#ifndef TESTS_LORA_CALL_H
#define TESTS_LORA_CALL_H

#include "support/matrix.h"
#include "support/range.h"
#include "support/series.h"

typedef struct lora_shape {
  const char *name;
  range tokens, adapters, k, n, rank;
  int tidy_percent; /* Of cases with aligned rows, and a k and n that are multiples of 8. */
} lora_shape;

typedef enum lora_role {
  LORA_X,
  LORA_A,
  LORA_B,
  LORA_BASE,
  LORA_OUT,
  LORA_D_OUT,
  LORA_D_X,
  LORA_D_A,
  LORA_D_B,
  LORA_ROLES
} lora_role;

extern const char *const lora_role_names[LORA_ROLES];

/* A matrix is a stack of one. */
typedef struct lora_stack {
  matrix first;
  int64_t count, stride;
} lora_stack;

typedef struct lora_call {
  const arena *memory;
  bool is_backward, is_in_place, has_bad_index;
  covey_lora_options options;
  covey_lora_problem problem;
  covey_apply_lora_gradients gradients;
  lora_stack stacks[LORA_ROLES];
  matrix index; /* One column. */
} lora_call;

/* What the call must not use is NaN. Only a GPU gets a bad index. */
lora_call lora_draw(arena *memory, rng *r, const lora_shape *shape, const precision *sums,
                    bool is_backward);

int64_t lora_index_at(const lora_call *call, int64_t token);

static inline matrix lora_matrix(const lora_call *call, lora_role role, int64_t adapter) {
  return matrix_moved(call->stacks[role].first, adapter * call->stacks[role].stride);
}

const char *lora_path(const lora_call *call);
void lora_describe(const lora_call *call, char description[DESCRIPTION_BYTES]);
covey_status lora_launch(const lora_call *call);

/* Runs it twice, and compares the results with each other and with f64. */
bool lora_try(const lora_call *call, char verdict[VERDICT_BYTES]);

#endif
