/* A call of covey_route or of one of an expert layer's functions, whose arrays lie in an arena.
 *
 * create -> choose layouts -> reserve -> commit -> set the choices -> fill -> launch */
#ifndef TESTS_EXPERTS_CALL_H
#define TESTS_EXPERTS_CALL_H

#include "support/quantized.h"

typedef enum layer_function {
  CALL_ROUTE,
  CALL_WHOLE,
  CALL_UP,
  CALL_DOWN,
  CALL_FOR_TRAINING,
  CALL_DOWN_BACKWARD,
  CALL_UP_BACKWARD,
  FUNCTION_COUNT
} layer_function;

typedef enum layer_role {
  INDEX,
  OFFSETS,
  ORDER,
  ROWS,
  HIDDEN,
  WEIGHTS,
  GATE_UP,
  GATE_UP_BIAS,
  DOWN,
  DOWN_BIAS,
  PROJECTED,
  OUT,
  D_OUT,
  D_WEIGHTS,
  D_DOWN,
  D_DOWN_BIAS,
  D_PROJECTED,
  D_HIDDEN,
  D_GATE_UP,
  D_GATE_UP_BIAS,
  ROLE_COUNT
} layer_role;

extern const char *const function_names[FUNCTION_COUNT], *const role_names[ROLE_COUNT];

typedef struct layer_sizes {
  int64_t tokens, top_k, experts, hidden_size, width;
} layer_sizes;

/* `count` matrices, `stride` elements apart. Integers pass as the float dtype of their size. */
typedef struct layer_array {
  matrix first;
  int64_t count, stride;
  int64_t skew; /* Elements from an aligned address to the lowest one. */
  bool is_null;
  quantized weights; /* Set by experts_quantize. The rest then describes its bytes. */
} layer_array;

typedef struct experts_call {
  arena *memory;
  layer_function function;
  layer_sizes sizes;
  covey_experts_options options;
  layer_array arrays[ROLE_COUNT];
  bool exact;        /* Inputs are small integers, and the activation is ReLU or the identity. */
  int64_t nan_token; /* Its rows of the inputs stay NaN. -1 for none. */
  uint64_t seed;

  /* Set by experts_commit. */
  covey_route_problem route;
  covey_experts_problem problem;
  covey_experts_gradients gradients;
  covey_quantization *quantizations; /* Of gate_up and down. The options point here. */

  /* Set by experts_sort. A skipped or bad choice's expert is sizes.experts. */
  int32_t *expert_of, *offsets, *order, *rows;
  bool has_bad_choice;
} experts_call;

/* Clears the arena. Arrays start out packed, and null unless the function reads or writes them. */
experts_call experts_create(arena *memory, layer_function function, layer_sizes sizes,
                            covey_experts_options options, covey_index_type index_type);
void experts_free(experts_call *call);

/* Makes GATE_UP or DOWN these weights, which are reserved, and drops its gradient. */
void experts_quantize(experts_call *call, layer_role role, quantized weights);

/* Reserves and allocates the arrays, and writes the library's structs. */
void experts_commit(experts_call *call);

void experts_set_choice(const experts_call *call, int64_t choice, int64_t expert);
int64_t experts_choice(const experts_call *call, int64_t choice);

/* A stable sort of the choices as they are stored, where strides may have made some overlap. */
void experts_sort(experts_call *call);

/* Sorts, and fills the inputs. What the library must ignore stays NaN. */
void experts_fill(experts_call *call);

covey_status experts_launch(const experts_call *call);

/* The path that the whole layer would take, or "refused"; for another function, its name. */
const char *experts_path(const experts_call *call);

bool experts_reads(layer_function function, layer_role role);
bool experts_writes(layer_function function, layer_role role);

static inline int64_t choice_count(const experts_call *call) {
  return call->sizes.tokens * call->sizes.top_k;
}

static inline int64_t first_row_of(const experts_call *call, int64_t expert) {
  return expert ? call->offsets[expert - 1] : 0;
}

static inline bool is_skipped(const experts_call *call, int64_t choice) {
  return call->expert_of[choice] == call->sizes.experts;
}

static inline bool is_bad_choice(const experts_call *call, int64_t choice) {
  return is_skipped(call, choice) && experts_choice(call, choice) != -1 &&
         experts_choice(call, choice) != call->sizes.experts;
}

static inline int64_t array_elements(const layer_array *array) {
  return array->count * array->first.rows * array->first.cols;
}

static inline matrix array_matrix(const layer_array *array, int64_t index) {
  matrix x = array->first;
  x.origin += index * array->stride * facts_of(x.dtype)->size;
  return x;
}

#endif
