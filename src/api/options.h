/* Reading arguments that several calls share. */
#ifndef COVEY_API_OPTIONS_H
#define COVEY_API_OPTIONS_H

#include "covey.h"

/* Copies the caller's struct, which begins with its size, into ours. Fields that it lacks become
 * zero; fields that we lack must be zero. `first_size` is the struct's size in its first release.
 */
covey_status covey_read_sized(const void *given, void *ours, size_t our_size, size_t first_size,
                              const char *name, const char *type_name);

covey_status covey_check_aligned(const char *name, const void *address, size_t bytes);

/* An array of counts or offsets, which may be null, and its type. */
covey_status covey_check_indices(const char *name, const void *address, const char *type_name,
                                 covey_index_type type);

#endif
