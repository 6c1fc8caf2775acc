/* Each pass cuts a sequence into parts that write different elements, and so may run on different
 * threads. The cut depends on the sequence alone. */
#ifndef COVEY_CPU_ATTENTION_PASSES_H
#define COVEY_CPU_ATTENTION_PASSES_H

#include "cpu/attention_tile.h"

typedef struct covey_cpu_pass {
  double (*cost_of)(const covey_cpu_sequence *sequence); /* As the tile scheduler counts it. */
  int64_t (*parts_of)(const covey_cpu_sequence *sequence);
  void (*compute)(const covey_cpu_sequence *sequence, int64_t first_part, int64_t end_part);
} covey_cpu_pass;

/* Writes the sequence's rows of out, lse and lse_remainder. */
extern const covey_cpu_pass covey_cpu_forward_pass;

/* Writes the sequence's rows of d_q, d_k and d_v. */
extern const covey_cpu_pass covey_cpu_backward_pass;

/* These take whole problems. The first member of a batch writes a d_bias that all share. */
extern const covey_cpu_pass covey_cpu_d_bias_pass, covey_cpu_d_sinks_pass;

/* With that many products for each score. The middle query stands for all. A key is packed, and a
 * score weighed, in the time of some tens of multiplications. */
static inline double covey_cpu_cost_of_products(const covey_cpu_sequence *s, int products) {
  const covey_attention_problem *p = s->problem;
  const covey_cpu_span seen = covey_cpu_keys_of_query(s, s->queries / 2);
  const double rows = (double)s->queries * (double)p->heads,
               keys = (double)s->keys * (double)p->kv_heads;
  const double scores = rows * (seen.end - seen.first), dims = (double)(p->dim + p->v_dim);
  return 200 + products * (0.008 * scores * (dims + 30) + 0.2 * (rows + keys) * dims);
}

#endif
