/* Spreads the making and checking of data over the host's cores. */
#ifndef TESTS_PARALLEL_H
#define TESTS_PARALLEL_H

#include <stdint.h>

/* Calls body(argument, i) for each i below count. A call from inside a body runs in its thread. */
void parallel_for(int64_t count, void (*body)(void *argument, int64_t index), void *argument);

#endif
