#include "support/supervise.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/check.h"

enum { MOST_DEATHS = 5 };

int supervise(void (*worker)(const void *, progress *), const void *argument) {
  progress *state =
      mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (state == MAP_FAILED) give_up("mmap failed");
  for (int deaths = 0; deaths < MOST_DEATHS; deaths++) {
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
      worker(argument, state);
      exit(state->failures ? EXIT_FAILURE : EXIT_SUCCESS);
    }
    int status = 0;
    if (child < 0 || waitpid(child, &status, 0) < 0) give_up("could not run a child process");
    if (WIFSIGNALED(status)) printf("FAIL %s\n", strsignal(WTERMSIG(status)));
    if (!state->doing[0])
      return WIFEXITED(status) && !state->failures ? WEXITSTATUS(status) : EXIT_FAILURE;
    printf("FAIL died in: %s\n", state->doing);
    state->doing[0] = '\0';
    state->failures++;
  }
  printf("FAIL stopped after %d deaths\n", MOST_DEATHS);
  return EXIT_FAILURE;
}
