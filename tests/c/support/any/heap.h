/* Counts the library's host memory and threads, and refuses them on demand. The build points a copy
 * of the library at these functions, so the tests' own memory stays out of it. */
#ifndef TESTS_HEAP_H
#define TESTS_HEAP_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct heap_state {
  int requests;
  int first_refused, last_refused; /* Values of `requests`. */
  int refusals, refused_threads;
  int live;      /* Allocations that have not been freed. */
  int64_t bytes; /* Ever given. */
} heap_state;

extern heap_state heap;

void *heap_malloc(size_t bytes);
void *heap_calloc(size_t count, size_t size);
void *heap_aligned_alloc(size_t alignment, size_t bytes);
void heap_free(void *memory);
int heap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *),
                        void *argument);

#endif
