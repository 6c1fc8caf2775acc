/* Faults that only the device could see. */
#ifndef COVEY_CORE_ERROR_FLAG_H
#define COVEY_CORE_ERROR_FLAG_H

#include "covey.h"

/* Refuses a call, once, if earlier work has reported a fault. Every function that computes begins
 * with this. It does not wait, and leaves a null context to the call's own checks. */
covey_status covey_take_fault(covey_context *context);

#endif
