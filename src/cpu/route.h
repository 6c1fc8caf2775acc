/* Sorts an expert layer's choices by expert. */
#ifndef COVEY_CPU_ROUTE_H
#define COVEY_CPU_ROUTE_H

#include "moe/step.h"

covey_status covey_cpu_route(covey_context *context, const covey_route_problem *route,
                             covey_route_use use, covey_stream stream);

#endif
