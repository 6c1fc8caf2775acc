/* How a launch of attention shares out its tiles: a pure function of what the host knows, which is
 * not a packed batch's offsets. */
#ifndef COVEY_ATTENTION_CHOOSE_H
#define COVEY_ATTENTION_CHOOSE_H

#include "attention/record.h"

/* Fills in the header of a table whose `records` are in place, but for its maps, flag and order.
 * Returns the blocks to launch. */
uint32_t covey_plan_attention(const covey_attention_call *call, covey_gpu_facts gpu,
                              covey_attention_pass pass, covey_attention_kernel kernel,
                              covey_attention_table *table, int32_t records);

static inline uint32_t covey_attention_record_bytes(covey_attention_pass pass) {
  return pass == COVEY_FORWARD ? sizeof(covey_attention_record) : sizeof(covey_backward_record);
}

#endif
