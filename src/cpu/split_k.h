/* The products of a call whose parts of K go to different workers.
 *
 * Such a product has the same parts, added in the same order, as it has on one worker. So whether
 * it is split may depend on the threads and on the rest of the call, and no bit changes. */
#ifndef COVEY_CPU_SPLIT_K_H
#define COVEY_CPU_SPLIT_K_H

#include <stdatomic.h>

#include "covey.h"

typedef struct covey_cpu_split {
  int64_t index;            /* Of the problem. */
  _Atomic int64_t finished; /* Pairs of a tile and a part. */
  struct covey_cpu_split *next;
  double partial_sums[]; /* [parts][m][n], in the kernels' dtype. */
} covey_cpu_split;

/* Puts a new one at the head of the list. */
covey_status covey_cpu_add_split(covey_cpu_split **list, int64_t index, size_t bytes);

/* Null for a problem that is not split. */
covey_cpu_split *covey_cpu_find_split(covey_cpu_split *list, int64_t index);

void covey_cpu_free_splits(covey_cpu_split *list);

#endif
