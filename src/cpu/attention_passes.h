/* Each pass over one sequence, on the calling thread. */
#ifndef COVEY_CPU_ATTENTION_PASSES_H
#define COVEY_CPU_ATTENTION_PASSES_H

#include "cpu/attention_tile.h"

/* Writes the sequence's rows of out and lse. */
void covey_cpu_attention_forward(const covey_cpu_sequence *sequence, covey_cpu_scratch *scratch);

/* Writes the sequence's rows of d_q, d_k and d_v. */
void covey_cpu_attention_backward(const covey_cpu_sequence *sequence,
                                  const covey_attention_gradients *gradients,
                                  covey_cpu_scratch *scratch);

#endif
