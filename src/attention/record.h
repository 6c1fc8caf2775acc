/* Which kernel an attention gets in each pass, and its record there: pure functions of one problem.
 */
#ifndef COVEY_ATTENTION_RECORD_H
#define COVEY_ATTENTION_RECORD_H

#include "attention/backward_schedule.h"
#include "attention/kernels.h"

/* Whether a sum over a sequence of that many tokens needs the generic kernel's two levels. */
bool covey_is_too_long_for_sm90(const covey_attention_call *call, int64_t tokens);

/* All but decoded_queries. */
void covey_make_decode_record(const covey_attention_call *call,
                              const covey_attention_problem *problem,
                              covey_attention_record *record);

/* Fills in all of the record but that and the maps. Where two kernels share a packed batch, this is
 * the one for its longer sequences. */
covey_attention_kernel covey_choose_attention(const covey_attention_call *call,
                                              const covey_attention_problem *problem,
                                              covey_gpu_facts gpu, covey_attention_record *record);

/* The same for the summary. */
covey_attention_kernel covey_choose_summary(const covey_attention_call *call,
                                            const covey_attention_problem *problem,
                                            covey_backward_record *record);

/* The same for a pass after the forward one. The problem's scratch starts at *scratch, which moves
 * on past it, by the same amount in every pass. */
covey_attention_kernel covey_choose_backward(const covey_attention_call *call, int64_t index,
                                             covey_attention_pass pass, covey_gpu_facts gpu,
                                             uintptr_t *scratch, covey_backward_record *record);

covey_record_strides covey_record_strides_of(const covey_attention_call *call,
                                             covey_attention_pass pass);

#endif
