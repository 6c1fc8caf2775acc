/* Reading arguments that several calls share. */
#ifndef COVEY_CORE_OPTIONS_H
#define COVEY_CORE_OPTIONS_H

#include "core/operand.h"

/* Copies the caller's struct, which begins with its size, into ours. Fields that it lacks become
 * zero; fields that we lack must be zero. `first_size` is the struct's size in its first release.
 */
covey_status covey_read_sized(const void *given, void *ours, size_t our_size, size_t first_size,
                              const char *name, const char *type_name);

covey_status covey_check_aligned(const covey_names *names, const void *address, size_t bytes);

/* An array of counts or offsets, which may be null, and its type. */
covey_status covey_check_indices(const covey_names *names, const void *address,
                                 const char *type_name, covey_index_type type);

/* An array that may be null only if it is empty. */
covey_status covey_check_counted(const char *name, const void *address, const char *count_name,
                                 int64_t count);

/* Both for a field of an options struct. A flag is 0 or 1. */
covey_status covey_check_dtype(const char *field, covey_dtype dtype);
covey_status covey_check_flag(const char *field, int64_t flag);

typedef const char *covey_kernel_lister(const covey_context *context, covey_dtype dtype,
                                        int32_t index);

/* Sets *found to the context's own copy of the name, since a plan outlives the caller's; or to null
 * if `wanted` is. */
covey_status covey_find_kernel(const covey_context *context, covey_kernel_lister *name_at,
                               covey_dtype dtype, const char *wanted, const char **found);

#endif
