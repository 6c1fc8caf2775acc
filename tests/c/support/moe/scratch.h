/* A context whose scratch memory starts out as NaN, and on a GPU has guard bytes behind it. */
#ifndef TESTS_EXPERTS_SCRATCH_H
#define TESTS_EXPERTS_SCRATCH_H

#include <stdbool.h>

#include "support/device.h"

/* A copy of `usual` with such a context; one at a time. For a memory checker, `exact` makes each
 * loan an allocation that ends with it. It waits for the stream, so it cannot be captured. */
device scratch_open(const device *usual, bool exact);
void scratch_close(device *poisoned);

/* Null, or how a call since the last complaint misused its scratch. */
const char *scratch_complaint(void);

#endif
