/* A call of any of the library's operations, for tests that treat them all alike. */
#ifndef TESTS_ANY_CALL_H
#define TESTS_ANY_CALL_H

#include <stdbool.h>

#include "covey.h"

typedef enum operation {
  ANY_LIST,
  ANY_PLAN, /* Created, rebound, run and destroyed. */
  ANY_TABLE,
  ANY_RAGGED,
  ANY_ATTENTION,
  ANY_ATTENTION_BACKWARD,
  ANY_PACKED,
  ANY_PACKED_BACKWARD,
  ANY_BATCHED,
  ANY_BATCHED_BACKWARD,
  ANY_ROUTE,
  ANY_EXPERTS,
  ANY_UP,
  ANY_DOWN,
  ANY_FOR_TRAINING,
  ANY_DOWN_BACKWARD,
  ANY_UP_BACKWARD,
  ANY_LORA,
  ANY_LORA_BACKWARD,
  OPERATION_COUNT
} operation;

typedef struct any_block {
  struct any_block *next;
  unsigned char *data;
  size_t bytes;
  bool is_output;
} any_block;

/* An operation uses only its own arguments. */
typedef struct any_call {
  operation operation;
  const void *options;
  const void *problems; /* Or the one problem. */
  const void *gradients;
  int64_t count;
  const covey_gemm_problem *rebound;
  const covey_quantization *rebound_a,
      *rebound_b; /* If both are null, covey_plan_rebind is called. */
  covey_indices table_count;
  any_block *blocks;
} any_call;

const char *operation_name(operation which);

static inline bool is_attention_backward(operation which) {
  return which == ANY_ATTENTION_BACKWARD || which == ANY_PACKED_BACKWARD ||
         which == ANY_BATCHED_BACKWARD;
}

/* Zeroed memory that lives as long as the call, in an allocation of exactly this size. */
void *any_call_allocate(any_call *call, size_t bytes, bool is_output);

/* The same, holding a copy. */
void *any_call_keep(any_call *call, const void *value, size_t bytes);

/* A hash of all outputs, or of all other memory. */
uint64_t any_call_digest(const any_call *call, bool outputs);

covey_status any_call_run(covey_context *context, const any_call *call);

/* False if the operation has no such function. `names` has room for each problem. */
bool any_call_explain(const covey_context *context, const any_call *call, const char **names,
                      covey_status *status);

void any_call_free(any_call *call);

#endif
