/* Which kernel an attention gets in each pass, and its record there: pure functions of one problem.
 */
#ifndef COVEY_ATTENTION_RECORD_H
#define COVEY_ATTENTION_RECORD_H

#include "attention/backward_schedule.h"
#include "attention/kernels.h"

/* Whether a sum over a sequence of that many tokens needs the generic kernel's two levels. */
bool covey_is_too_long_for_sm90(const covey_attention_call *call, int64_t tokens);

/* Whether TMA can load an array of 16-bit elements. */
bool covey_can_map(covey_heads_input given, int64_t tokens, int64_t heads, int64_t dim,
                   int64_t member_stride);

/* Fills in all of the record but decoded_queries and the maps. */
covey_attention_kernel covey_choose_attention(const covey_attention_call *call,
                                              const covey_attention_problem *problem,
                                              covey_gpu_facts gpu, bool is_decoded,
                                              covey_attention_record *record);

/* The same for the summary. */
covey_attention_kernel covey_choose_summary(const covey_attention_call *call,
                                            const covey_attention_problem *problem,
                                            covey_backward_record *record);

/* The same for a pass after the forward one. The problem's scratch starts at *scratch, which moves
 * on past it, by the same amount in every pass. */
covey_attention_kernel covey_choose_backward(const covey_attention_call *call, int64_t index,
                                             covey_attention_pass pass, covey_gpu_facts gpu,
                                             uintptr_t *scratch, covey_backward_record *record);

/* A problem's kernel in the call's pass, whichever that is. */
covey_attention_kernel covey_kernel_of(const covey_attention_call *call, int64_t index,
                                       covey_gpu_facts gpu);

covey_record_strides covey_record_strides_of(const covey_attention_call *call,
                                             covey_attention_pass pass);

#endif
