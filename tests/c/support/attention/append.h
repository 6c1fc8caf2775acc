/* Random appends in an arena. All values are small integers, the sines and cosines too, so every
 * result is exact. */
#ifndef TESTS_ATTENTION_APPEND_H
#define TESTS_ATTENTION_APPEND_H

#include "support/attention/heads.h"

/* What is wrong with the last sequence. */
typedef enum append_fault {
  APPEND_SOUND,
  APPEND_PAST_THE_TABLE,
  APPEND_NEGATIVE_END,
  APPEND_FIRST_PAST_END,
  APPEND_PAST_THE_POSITIONS,
  APPEND_BAD_PAGE,
  APPEND_FAULT_COUNT
} append_fault;

enum { MOST_APPENDED_SEQUENCES = 5, MOST_APPEND_ENTRIES = 12 };

typedef struct append_call {
  arena *memory;
  covey_attention_options options;
  covey_append_problem problem;
  append_fault fault;
  heads_array q, k, v, k_pages, v_pages;
  matrix cos, sin, q_out;
  matrix table, ends, first_slots, q_offsets, used_keys, own_pages; /* Floats stand for integers. */
  int64_t end_of[MOST_APPENDED_SEQUENCES], first_of[MOST_APPENDED_SEQUENCES];
  int32_t page_of[MOST_APPENDED_SEQUENCES][MOST_APPEND_ENTRIES];
} append_call;

/* Committed and filled. A call with a fault has all the optional parts. */
append_call append_draw(arena *memory, rng *r, covey_dtype dtype, append_fault fault);

covey_status append_launch(const append_call *call);

/* Runs it, and checks every byte and the report. */
void append_check(const append_call *call);

#endif
