/* What the parts of the fake driver share. */
#ifndef TESTS_FAKE_CALLS_H
#define TESTS_FAKE_CALLS_H

#include "support/without_gpu/fake_driver.h"

#define FAKE_DECLARATION(name) __typeof__(name) fake_##name;
COVEY_DRIVER_FUNCTIONS(FAKE_DECLARATION)

/* Counts the call, and says whether it is the one to fail. */
bool fake_fails(const char *function);

#define MAY_FAIL()                                                                                 \
  if (fake_fails(__func__)) return fake.failure

void fake_require_context(void);

/* For calls that a capture on any thread would otherwise forbid. */
void fake_require_relaxed_mode(void);

/* Copies the parameters, as a launch does. */
void fake_queue_launch(fake_launch launch);

void fake_free_all(void);

#endif
