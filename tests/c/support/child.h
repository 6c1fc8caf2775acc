/* Checks that are made in a forked child. */
#ifndef TESTS_CHILD_H
#define TESTS_CHILD_H

#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/check.h"

enum { CHILD_HANG_SECONDS = 30 };

static inline void check_in_child(void (*checks)(void)) {
  fflush(NULL);
  const int failures = check_failure_count();
  const pid_t child = fork();
  if (child == 0) {
    alarm(CHILD_HANG_SECONDS);
    checks();
    fflush(NULL);
    _exit(check_failure_count() != failures);
  }
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) != child) give_up("cannot fork");
  CHECK_THAT(status == 0, "the child failed, crashed or hung: its wait status is %#x", status);
}

#endif
