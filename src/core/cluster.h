/* Where tiles are few and long, a cluster of blocks shares each one. */
#ifndef COVEY_CORE_CLUSTER_H
#define COVEY_CORE_CLUSTER_H

#include "core/inline.h"

enum { COVEY_MOST_PARTS = 8 }; /* The largest cluster that every Hopper GPU runs. */

/* The blocks for each tile: a power of two, and at most `worthwhile` if above 1. A cluster needs
 * its blocks' places side by side, so large ones leave some of `places` unused. */
static inline uint32_t covey_parts_for(int64_t tiles, int64_t places, int64_t worthwhile) {
  uint32_t parts = COVEY_MOST_PARTS;
  while (parts > 1 && (parts > worthwhile || tiles * parts > (parts > 2 ? places * 7 / 8 : places)))
    parts /= 2;
  return parts;
}

#endif
