/* Reading an options struct from a program built against any version of the header. */
#ifndef COVEY_API_OPTIONS_H
#define COVEY_API_OPTIONS_H

#include "covey.h"

/* Copies the caller's struct, which begins with its size, into ours. Fields that it lacks become
 * zero; fields that we lack must be zero. `first_size` is the struct's size in its first release.
 */
covey_status covey_read_options(const void *given, void *ours, size_t our_size, size_t first_size,
                                const char *type_name);

#endif
