/* Counts what a random tester has checked, for a soak to add up. */
#ifndef TESTS_CENSUS_H
#define TESTS_CENSUS_H

#include <stdbool.h>
#include <stdint.h>

/* One call. `kind` must outlive the census. */
void census_count(const char *kind, int64_t problems, bool is_right);

/* Any thread may call this one. */
void census_count_wrong_element(void);

void census_print(void);

#endif
