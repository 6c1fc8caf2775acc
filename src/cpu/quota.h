/* The processor time that Linux's control groups allow this process, as in a container. */
#ifndef COVEY_CPU_QUOTA_H
#define COVEY_CPU_QUOTA_H

#include <stdint.h>

/* In processors, rounded up; INT64_MAX if there is no limit. `memberships` is the file that lists
 * the process's groups, and `mounts` the folder where their hierarchies are mounted. */
int64_t covey_cpu_quota(const char *memberships, const char *mounts);

#endif
