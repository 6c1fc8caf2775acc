/* Which sequences the decode kernel takes, and how many blocks share them: pure functions of what
 * the host knows. */
#ifndef COVEY_ATTENTION_CHOOSE_DECODE_H
#define COVEY_ATTENTION_CHOOSE_DECODE_H

#include "attention/decode_schedule.h"
#include "gemm/choose.h"

enum { COVEY_DECODES_ALL = INT32_MAX };

/* The most queries of a sequence that it takes: 0 for none, or COVEY_DECODES_ALL. Only a packed
 * batch can get a number in between, and another kernel then takes the longer sequences. */
int32_t covey_decoded_queries(const covey_attention_call *call, const covey_attention_problem *p,
                              covey_gpu_facts gpu);

/* As in the record. */
int covey_width_shift_of(const covey_attention_problem *p);

/* The rows of its tile. */
int covey_decode_rows(const covey_attention_call *call, const covey_attention_problem *p);

/* For a table whose header and `records` are in place. The plan gets no scratch, but needs it
 * unless it has a share. */
covey_decode_plan covey_plan_decode(const covey_attention_call *call, covey_gpu_facts gpu,
                                    const covey_attention_table *table, int32_t records);

size_t covey_decode_scratch_bytes(covey_gpu_facts gpu);

#endif
