/* A list of attentions, or a packed batch, in an arena. The header defines a batch as one attention
 * for each sequence, so both forms are filled and judged as a list of members. */
#ifndef TESTS_ATTENTION_CALL_H
#define TESTS_ATTENTION_CALL_H

#include "support/attention/heads.h"

typedef enum attention_form { FORM_LIST, FORM_PACKED, FORM_COUNT } attention_form;

static const char *const form_names[FORM_COUNT] = {"list", "packed"};

typedef enum attention_pass { PASS_FORWARD, PASS_BACKWARD, PASS_COUNT } attention_pass;

static const char *const pass_names[PASS_COUNT] = {"forward", "backward"};

typedef struct attention {
  int64_t queries, keys, heads, kv_heads, dim, v_dim;
  heads_array q, k, v, out;
  matrix lse;
  heads_array d_out, d_q, d_k, d_v;
  matrix d_lse;
  int64_t first_key; /* Of a part of a batch. */
} attention;

typedef struct index_array {
  int64_t *values; /* As the library gets them, so perhaps out of order. Null for none. */
  covey_index_type type;
  int64_t buffer;
} index_array;

typedef struct attention_call {
  arena *memory;
  attention_form form;
  int64_t count; /* Problems, or sequences. */

  /* For the caller to set before attention_commit: `members` for a list, else `whole` and on. */
  attention_pass pass;
  covey_attention_options options;
  int64_t nan_member; /* Its inputs stay NaN, and its results may be anything. -1 for none. */
  attention *members; /* A batch has two more: the queries before and after its sequences. */
  attention whole;
  index_array q_offsets, k_offsets, used_keys;

  int64_t member_count;
  attention
      *unused; /* A batch's keys that nothing sees: after each sequence, before and after all. */
  covey_attention_problem *problems;
  covey_attention_gradients *gradients; /* One for a batch. */
  covey_varlen_problem batch;
  bool has_bad_indices;
  const char **kernels; /* For each member. Set by attention_explain, like the next. */
  int32_t key_parts;
} attention_call;

/* Gives an attention whose extents are set its dense arrays, with no memory yet. */
void attention_shape_arrays(attention *a, covey_dtype dtype);

void attention_reserve_arrays(attention *a, arena *memory, value_kind inputs, int64_t owner);
covey_attention_problem attention_record(const attention *a, const arena *memory);

/* The same three for the gradients. d_lse is left out until it is given lse's shape. */
void attention_shape_gradients(attention *a, covey_dtype dtype);
void attention_reserve_gradients(attention *a, arena *memory, value_kind inputs, int64_t owner);
covey_attention_gradients attention_gradient_record(const attention *a, const arena *memory);

/* Clears the arena. A batch gets zeroed offsets and no used_keys. */
attention_call attention_create(arena *memory, covey_dtype dtype, attention_form form,
                                int64_t count);
void attention_free(attention_call *call);

/* Allocates the arena, and writes the records, the indices and a batch's members. */
void attention_commit(attention_call *call);

/* Writes a batch's indices and members again, after a change of the indices' values. */
void attention_cut(attention_call *call);

/* Fills the members' inputs. What the library must ignore stays NaN. */
void attention_fill(const attention_call *call);

/* Returns the forced kernel if a member has it, else that of the first member with one. */
const char *attention_explain(attention_call *call);

covey_status attention_launch(const attention_call *call);

#endif
