/* Shares a wide launch's jobs among its clusters. The host does it, because a counter on the GPU
 * would be scratch memory that each stream and graph needs a cleared copy of. */
#ifndef COVEY_GEMM_BALANCE_H
#define COVEY_GEMM_BALANCE_H

#include "gemm/table.h"

enum {
  COVEY_MOST_CLUSTERS = 128,
  /* A longer chain evens out more, and costs host time and table space. */
  COVEY_LONGEST_CHAIN = 4 * COVEY_MOST_CLUSTERS
};

/* Given the records and chain_at, sets chain_from, writes the chain and returns its bytes. */
uint32_t covey_write_chain(covey_table *table, uint32_t clusters);

#endif
