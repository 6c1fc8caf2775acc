/* What draw.c and its companions share while they draw one call. */
#ifndef TESTS_ATTENTION_DRAWING_H
#define TESTS_ATTENTION_DRAWING_H

#include "support/attention/draw.h"

typedef struct drawing {
  attention_call *call;
  rng *r;
  const attention_shape *shape;
  const kernel_reach *reach;
  bool is_tidy;  /* Aligned, with dims in eights and a positive scale, as a fast kernel needs. */
  bool is_dense; /* So a list's members share tensor maps, and many fit in one launch. */
  /* Some of a list's members have none all the same. */
  bool has_bias, has_sinks, has_slopes, has_remainder;
} drawing;

static inline bool is_backward(const drawing *d) { return d->call->pass == PASS_BACKWARD; }

static inline bool has_long_sums(const drawing *d) {
  return d->shape->queries.most >= LEAST_LONG_SIDE || d->shape->keys.most >= LEAST_LONG_SIDE;
}

/* 0 unless the call is a batch. */
static inline int64_t batch_members(const drawing *d) {
  return d->call->form == FORM_BATCHED ? d->call->count : 0;
}

/* Reserves `count` such matrices, or one if that is 0, and returns the stride between them. */
int64_t place_matrices(const drawing *d, matrix *x, int64_t skew, int64_t count, bool is_output,
                       const char *role, int64_t owner);

/* Which of bias, sinks, ALiBi and dropout the call has, and their options. */
void draw_score_options(drawing *d);

/* One attention's bias, sinks, slopes, remainder and key mask, and their gradients. */
void draw_score_arrays(const drawing *d, attention *a, int64_t owner);

/* Once all else is drawn. */
void draw_pages(const drawing *d);

#endif
