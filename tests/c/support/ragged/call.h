/* A ragged product whose matrices and offsets lie in an arena. The header defines it as one plain
 * product for each group, so it is filled and judged as a list of those. */
#ifndef TESTS_RAGGED_CALL_H
#define TESTS_RAGGED_CALL_H

#include "support/gemm/verify.h"
#include "support/series.h"

enum { CUT_COUNT = 4 };

static const char *const cut_names[CUT_COUNT] = {"none", "m", "n", "k"};

typedef struct ragged_call {
  /* For the caller to set, before ragged_commit. */
  product whole;
  covey_group_strides strides;
  int64_t *offsets; /* As the library gets them, so perhaps out of order. */
  covey_index_type offset_type;
  int64_t nan_group; /* Its own parts of A and B stay NaN. -1 for none. */

  covey_cut cut;
  int64_t groups;
  gemm_list pieces; /* The groups, then what lies past them. It holds the arena and the options. */
  covey_ragged_problem problem;
  int64_t offsets_buffer;
  bool has_bad_offsets;
  const char *kernel; /* Set by ragged_explain, like the next. */
  int32_t split_k;
} ragged_call;

/* Clears the arena. */
ragged_call ragged_create(arena *memory, covey_dtype dtype, covey_cut cut, int64_t groups);
void ragged_free(ragged_call *call);

/* Allocates the arena, and writes the problem, the offsets and the pieces. What the library must
 * ignore or leave alone will stay NaN. */
void ragged_commit(ragged_call *call);

void ragged_explain(ragged_call *call);
covey_status ragged_launch(const ragged_call *call);

/* Fills the pieces and runs the call, twice unless it is large. False, with the reason in
 * `verdict`, unless the runs agree to the bit, are right, and report just the bad offsets. Those
 * must give NaN, or leave a D that accumulates as it was. */
bool ragged_try(const ragged_call *call, char verdict[VERDICT_BYTES]);

/* The same as the current case of a series, which counts it under `kind`. It frees the call. */
void ragged_try_in_series(series *s, ragged_call call, const char *kind);

/* One line with all that decides the library's path. */
void ragged_describe(const ragged_call *call, char text[DESCRIPTION_BYTES]);

#endif
