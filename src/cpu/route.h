/* Sorts an expert layer's choices by expert. */
#ifndef COVEY_CPU_ROUTE_H
#define COVEY_CPU_ROUTE_H

#include "covey.h"

covey_status covey_cpu_route(covey_context *context, const covey_route_problem *route,
                             covey_stream stream);

#endif
