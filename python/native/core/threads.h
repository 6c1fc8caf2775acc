/* Which threads do the CPU's work. Call these with the GIL; none imports torch or raises. */
#ifndef COVEY_PYTHON_THREADS_H
#define COVEY_PYTHON_THREADS_H

#include <covey.h>

/* torch's threads. All null until the program has imported torch 2.10 or later. */
covey_threads threads_to_lend(void);

/* 0, except in a forked child: that gets covey's own threads, and this is torch's count. */
int64_t threads_limit(void);

/* How many forks lie between the process that imported covey and this one. */
unsigned threads_fork_depth(void);

#endif
