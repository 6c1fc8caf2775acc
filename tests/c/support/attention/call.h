/* A list of attentions, a packed batch or a batch, in an arena. The header defines the last two as
 * one attention for each sequence or member, so all are filled and judged as a list of members. */
#ifndef TESTS_ATTENTION_CALL_H
#define TESTS_ATTENTION_CALL_H

#include "support/attention/heads.h"

typedef enum attention_form { FORM_LIST, FORM_PACKED, FORM_BATCHED, FORM_COUNT } attention_form;

static const char *const form_names[FORM_COUNT] = {"list", "packed", "batched"};

typedef enum attention_pass { PASS_FORWARD, PASS_BACKWARD, PASS_COUNT } attention_pass;

static const char *const pass_names[PASS_COUNT] = {"forward", "backward"};

/* Which scores a bias or a mask hides. */
typedef enum bias_pattern {
  PATTERN_NONE,
  PATTERN_SPECKS,
  PATTERN_ROWS,   /* Specks, and all of some rows. */
  PATTERN_BAND,   /* All but some diagonals. */
  PATTERN_BLOCKS, /* Each 64 by 64 is hidden, plain, either but for one score, or mixed. */
  PATTERN_COUNT
} bias_pattern;

typedef struct attention {
  int64_t queries, keys, heads, kv_heads, dim, v_dim;
  heads_array q, k, v, out;
  matrix lse;
  heads_array d_out, d_q, d_k, d_v;
  matrix d_lse;
  heads_array bias, d_bias;      /* Each head is queries by keys. */
  matrix sinks, slopes, d_sinks; /* One row each. */
  matrix remainder;              /* Like lse. */
  matrix key_mask;               /* Row 0 is this member's. */
  bias_pattern pattern;
  bool hides_by_lowest; /* With the dtype's most negative number, and not -infinity. */
  /* Between members, and for `slopes` between sequences too. A heads_array has its own. */
  struct {
    int64_t lse, d_lse, sinks, slopes, d_sinks, remainder;
  } strides;
  int64_t number;    /* In its list or batch. */
  int64_t first_key; /* Of a part of a packed batch. */
} attention;

typedef struct index_array {
  int64_t *values; /* As the library gets them, so perhaps out of order. Null for none. */
  covey_index_type type;
  int64_t buffer;
} index_array;

/* See pages.h. */
typedef struct paged_keys {
  int64_t size, count; /* A size of 0 for none. */
  heads_array k, v;    /* Their members are the pages. */
  matrix table;        /* Its dtype stands for any of four bytes. */
  int32_t *entries;    /* The table's, row by row. */
  int64_t *shared;     /* For each sequence, how many entries it starts with of the one before. */
  index_array first_slots;
  bool has_bad_entry; /* Among the used ones. Only nan_member may have one. */
} paged_keys;

typedef struct attention_call {
  arena *memory;
  attention_form form;
  int64_t count; /* Problems, sequences or members. */

  /* For the caller to set before attention_commit: `members` for a list, else `whole` and on. */
  attention_pass pass;
  covey_attention_options options;
  int64_t nan_member; /* Its inputs stay NaN, and its results may be anything. -1 for none. */
  attention *members; /* A packed batch has two more: the queries before and after all. */
  attention whole;    /* Or a batch's first member. */
  index_array q_offsets, k_offsets, used_keys;
  paged_keys pages;
  index_array seed_addend;                   /* One COVEY_INT64, or none. */
  bool has_nan_k_in_gaps, has_nan_v_in_gaps; /* Of key_mask. Its padding is always NaN. */

  int64_t member_count;
  /* A packed batch's keys that nothing sees: after each sequence, before and after all. */
  attention *unused;
  covey_attention_problem *problems;
  covey_attention_gradients *gradients; /* Only a list has several. */
  covey_varlen_problem packed;
  covey_batched_problem batched;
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

/* Clears the arena. A packed batch gets zeroed offsets and no used_keys. */
attention_call attention_create(arena *memory, covey_dtype dtype, attention_form form,
                                int64_t count);
void attention_free(attention_call *call);

/* Allocates the arena, and writes the records, the indices and a batch's members. */
void attention_commit(attention_call *call);

/* Writes a packed batch's indices and members again, after a change of the indices' values. */
void attention_cut(attention_call *call);

/* Fills the members' inputs. What the library must ignore stays NaN. */
void attention_fill(const attention_call *call);

/* The attentions that have a record: a list's members, or else the whole. */
static inline int64_t attention_record_count(const attention_call *call) {
  return call->form == FORM_LIST ? call->count : 1;
}

static inline const attention *attention_of_record(const attention_call *call, int64_t index) {
  return call->form == FORM_LIST ? &call->members[index] : &call->whole;
}

static inline bool attention_shows_key(const attention *a, const arena *memory, int64_t key) {
  return !matrix_exists(&a->key_mask) ||
         memory->before[matrix_offset(&a->key_mask, memory, 0, key)];
}

/* Returns the forced kernel if a member has it, else that of the first member with one. */
const char *attention_explain(attention_call *call);

covey_status attention_launch(const attention_call *call);

#endif
