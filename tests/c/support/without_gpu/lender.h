/* A caller's allocator on the fake driver, which makes one loan at a time, and one within it. */
#ifndef TESTS_LENDER_H
#define TESTS_LENDER_H

#include <stdbool.h>

#include "covey.h"

typedef struct lender_state {
  covey_stream stream;
  void *lent, *nested;
  size_t bytes; /* Of the latest loan, and any within it. */
  int loans, launches_at_release;
  bool refuses, refuses_nested;
} lender_state;

extern lender_state lender;

/* It lends for this stream alone. */
covey_allocator lender_for(covey_stream stream);

/* It lends any amount, at an address that points at nothing. It counts the loans that are out, and
 * adds up all their bytes. */
covey_allocator paper_lender(void);

#endif
