/* Finds the few calls, among many drawn, that between them launch every kernel. It stands between
 * the library and its driver, where it learns the kernels' names and can hold launches back. */
#ifndef TESTS_TOUR_H
#define TESTS_TOUR_H

#include <stdbool.h>

#include "cuda/driver.h"

/* Before a context is created. Each kernel is to be launched `visits` times under each label. */
void tour_open(covey_driver *driver, int visits);

/* Until tour_is_new, launches are only noted. */
void tour_rehearse(void);

/* Whether the rehearsal met a kernel that is still due under `label`. If so, run the call and then
 * tour_arrive, which prints its kernels. */
bool tour_is_new(const char *label);
void tour_arrive(void);

void tour_forget_visits(void);

/* The index-th kernel that was loaded; null past the last. */
const char *tour_kernel(int index, bool *has_run);

#endif
