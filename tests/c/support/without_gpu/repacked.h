/* For tests that follow a call's own arrays through its launches. */
#ifndef COVEY_TESTS_REPACKED_H
#define COVEY_TESTS_REPACKED_H

#include "support/without_gpu/fake_driver.h"

/* After the library's headers, whose local names would shadow its types. */
#include "support/attention/call.h"
#include "support/check.h"

/* Whether its kernels get copies instead. It launches the call, unwatched. */
static inline bool runs_on_copies(const attention_call *call) {
  const fake_kernel *repack = fake.kernels;
  while (!repack->repacks) repack++;
  const int launches = repack->launches;
  void (*const watcher)(const fake_launch *) = fake.on_launch;
  fake.on_launch = NULL;
  REQUIRE_OK(attention_launch(call));
  fake.on_launch = watcher;
  return repack->launches > launches;
}

#endif
