/* A problem's bias, sinks and slopes, as a GPU's kernels get them. */
#ifndef COVEY_ATTENTION_SCORE_ARRAYS_H
#define COVEY_ATTENTION_SCORE_ARRAYS_H

#include "attention/backward_schedule.h"

/* Whether the problem needs more than the plain sm90 kernels have. */
static inline bool covey_needs_score_mod(const covey_attention_call *call,
                                         const covey_attention_problem *p) {
  return p->bias.data || p->alibi_slopes || p->lse_remainder || call->scores.dropout.threshold;
}

/* Whether TMA loads its bias, if it gets an sm90 kernel. A tile then has one head. */
bool covey_maps_bias(const covey_attention_call *call, const covey_attention_problem *p);

/* The 16-bit elements in a row of such a bias. */
int64_t covey_mapped_bias_length(const covey_attention_call *call, int64_t keys);

/* The scratch that the summary of a problem's bias takes, or 0 if it gets none. */
size_t covey_summary_bytes(const covey_attention_call *call, const covey_attention_problem *p);

/* `summary` is where that scratch lies. */
covey_score_arrays covey_score_arrays_of(const covey_attention_call *call, int64_t index,
                                         covey_attention_pass pass, const void *summary);

#endif
