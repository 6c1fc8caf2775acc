/* Each pass cuts a sequence into parts that write different elements, and so may run on different
 * threads. The cut depends on the sequence alone. */
#ifndef COVEY_CPU_ATTENTION_PASSES_H
#define COVEY_CPU_ATTENTION_PASSES_H

#include "cpu/attention_tile.h"

typedef struct covey_cpu_pass {
  int products; /* For each score: a measure of the pass's cost. */
  int64_t (*parts_of)(const covey_cpu_sequence *sequence);
  void (*compute)(const covey_cpu_sequence *sequence, int64_t first_part, int64_t end_part);
} covey_cpu_pass;

/* Writes the sequence's rows of out and lse. */
extern const covey_cpu_pass covey_cpu_forward_pass;

/* Writes the sequence's rows of d_q, d_k and d_v. */
extern const covey_cpu_pass covey_cpu_backward_pass;

#endif
