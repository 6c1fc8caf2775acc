#ifndef TESTS_RANGE_H
#define TESTS_RANGE_H

#include <stdint.h>

/* Both ends are included. */
typedef struct range {
  int64_t least, most;
} range;

#endif
