/* An expert layer's small steps, and the memory between them. */
#ifndef COVEY_CPU_STEPS_H
#define COVEY_CPU_STEPS_H

#include "moe/step.h"

covey_status covey_cpu_allocate(covey_context *context, size_t bytes, covey_stream stream,
                                char **scratch);
covey_status covey_cpu_release(covey_context *context, char *scratch, covey_stream stream,
                               covey_status status);

covey_status covey_cpu_step(covey_context *context, const covey_step *step, covey_stream stream);

#endif
