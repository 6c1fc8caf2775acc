/* The steps of a 16-bit expert layer's forward pass, in f32 vectors. Beside products in pairs, the
 * steps in f64 would take a large share of its time. */
#ifndef COVEY_CPU_VECTOR_STEPS_H
#define COVEY_CPU_VECTOR_STEPS_H

#include "moe/step.h"

/* False, with nothing done, if the step has no such form. */
bool covey_cpu_step_in_vectors(covey_context *context, const covey_step *step);

#endif
