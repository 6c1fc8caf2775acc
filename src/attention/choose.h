/* How a launch of attention shares out its tiles: a pure function of what the host knows, which is
 * not a packed batch's offsets. */
#ifndef COVEY_ATTENTION_CHOOSE_H
#define COVEY_ATTENTION_CHOOSE_H

#include "attention/record.h"

/* Whether each of the call's records is followed by its covey_score_arrays. */
bool covey_has_score_arrays(const covey_attention_call *call);

static inline uint32_t covey_record_bytes(covey_attention_pass pass, bool has_arrays) {
  return (pass == COVEY_FORWARD ? sizeof(covey_attention_record) : sizeof(covey_backward_record)) +
         (has_arrays ? sizeof(covey_score_arrays) : 0);
}

/* Fills in the header of a table whose `records` are in place, but for its maps, flag and order.
 * Returns the blocks to launch, which for the decode kernel are covey_plan_decode's to say. */
uint32_t covey_plan_attention(const covey_attention_call *call, covey_gpu_facts gpu,
                              covey_attention_pass pass, covey_attention_kernel kernel,
                              covey_attention_table *table, int32_t records, bool has_arrays);

#endif
