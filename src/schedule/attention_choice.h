/* Which kernel an attention gets, and how a launch shares out its tiles: pure functions of what the
 * host knows, which is not a packed batch's offsets. */
#ifndef COVEY_SCHEDULE_ATTENTION_CHOICE_H
#define COVEY_SCHEDULE_ATTENTION_CHOICE_H

#include "schedule/attention.h"
#include "schedule/choose.h"

const char *covey_attention_name(covey_attention_kernel kernel);

bool covey_has_attention_kernel(covey_gpu_facts gpu, covey_dtype dtype,
                                covey_attention_kernel kernel);

/* For a problem that has an output. Fills in all of its record but the maps. */
covey_attention_kernel covey_choose_attention(const covey_attention_call *call,
                                              const covey_attention_problem *problem,
                                              covey_gpu_facts gpu, covey_attention_record *record);

/* Fills in the header of a table whose `records` are in place, but for its maps, flag and order.
 * Returns the blocks to launch. */
uint32_t covey_plan_attention(const covey_attention_call *call, covey_gpu_facts gpu,
                              covey_attention_kernel kernel, covey_attention_table *table,
                              int32_t records);

#endif
