#include "support/any/heap.h"

#include <errno.h>
#include <stdlib.h>

#include "support/check.h"

heap_state heap;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static bool grants(size_t bytes, bool is_thread) {
  pthread_mutex_lock(&lock);
  heap.requests++;
  const bool refused = heap.requests >= heap.first_refused && heap.requests <= heap.last_refused;
  heap.refusals += refused;
  heap.refused_threads += refused && is_thread;
  heap.live += !refused && !is_thread;
  heap.bytes += refused ? 0 : (int64_t)bytes;
  pthread_mutex_unlock(&lock);
  return !refused;
}

void *heap_malloc(size_t bytes) { return grants(bytes, false) ? malloc(bytes) : NULL; }

void *heap_calloc(size_t count, size_t size) {
  return grants(count * size, false) ? calloc(count, size) : NULL;
}

void *heap_aligned_alloc(size_t alignment, size_t bytes) {
  return grants(bytes, false) ? aligned_alloc(alignment, bytes) : NULL;
}

void heap_free(void *memory) {
  if (!memory) return;
  pthread_mutex_lock(&lock);
  CHECK_THAT(heap.live-- > 0, "the library frees memory from a function that is not counted");
  pthread_mutex_unlock(&lock);
  free(memory);
}

int heap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *),
                        void *argument) {
  return grants(0, true) ? pthread_create(thread, attributes, body, argument) : EAGAIN;
}
