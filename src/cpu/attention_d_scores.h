/* What each gradient starts from. For a tile of rows and a block of keys, with s the scores:
 *
 *   p        = exp((s - lse) - remainder)
 *   weights  = dropout(p)
 *   d_scores = p * (dropout(d_out V^T) - d_out . out + d_lse)
 *
 * Taken by the product, d_scores has the further factor ds / d(q . k). */
#ifndef COVEY_CPU_ATTENTION_D_SCORES_H
#define COVEY_CPU_ATTENTION_D_SCORES_H

#include "cpu/attention_block.h"

/* Unless `of_all`, nothing is read for a row with no key in reach, in which then nothing weighs. */
void covey_cpu_find_terms(const covey_cpu_rows *rows, bool of_all, covey_cpu_row_terms *terms);

/* In scratch. */
typedef struct covey_cpu_d_scores {
  covey_cpu_sums weights, d_scores;
} covey_cpu_d_scores;

covey_cpu_d_scores covey_cpu_find_d_scores(covey_cpu_block *block, const covey_cpu_row_terms *terms,
                                           covey_cpu_variable by);

#endif
