#include "support/arena.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/check.h"
#include "support/parallel.h"

enum { GUARD_BYTES = 256, CHUNK_BYTES = 1 << 20, MOST_BUFFERS_SHOWN = 4 };

int64_t arena_reserve(arena *memory, int64_t bytes, const char *role, int64_t owner) {
  if (memory->buffer_count == memory->buffer_capacity) {
    memory->buffer_capacity = 2 * memory->buffer_capacity + 16;
    memory->buffers =
        must_resize(memory->buffers, (size_t)memory->buffer_capacity * sizeof *memory->buffers);
  }
  int64_t start = memory->bytes + GUARD_BYTES;
  memory->bytes = start + (bytes / GUARD_BYTES + 2) * GUARD_BYTES;
  memory->buffers[memory->buffer_count] = (arena_buffer){start, bytes, role, owner, NULL};
  return memory->buffer_count++;
}

static int64_t chunk_count(const arena *memory) {
  return (memory->bytes + CHUNK_BYTES - 1) / CHUNK_BYTES;
}

static size_t chunk_size(const arena *memory, int64_t chunk) {
  int64_t left = memory->bytes - chunk * CHUNK_BYTES;
  return (size_t)(left < CHUNK_BYTES ? left : CHUNK_BYTES);
}

static void poison_chunk(void *argument, int64_t chunk) {
  const arena *memory = argument;
  /* Its payload differs from place to place, so that padding copied over padding shows. */
  uint64_t *words = (uint64_t *)(memory->before + chunk * CHUNK_BYTES);
  size_t count = chunk_size(memory, chunk) / sizeof *words;
  for (size_t i = 0; i < count; i++)
    words[i] = UINT64_C(0xfff1fff1fff1fff1) + i % 13 * UINT64_C(0x0001000100010001);
}

/* Guard bytes never come back from separate buffers, and new pages fault faster on many threads. */
static void copy_chunk(void *argument, int64_t chunk) {
  const arena *memory = argument;
  int64_t start = chunk * CHUNK_BYTES;
  memcpy(memory->after + start, memory->before + start, chunk_size(memory, chunk));
  memcpy(memory->repeat + start, memory->before + start, chunk_size(memory, chunk));
}

static void free_images(arena *memory) {
  free(memory->before);
  free(memory->after);
  free(memory->repeat);
  for (int i = 0; i < ARENA_RESULTS - 1; i++) free(memory->others[i]);
  if (memory->block) memory->device->memory->release(memory->block);
}

void arena_commit(arena *memory) {
  const device_memory *calls = memory->device->memory;
  if (memory->bytes > memory->capacity) {
    free_images(memory);
    memory->capacity = 2 * memory->bytes;
    memory->before = must_allocate((size_t)memory->capacity, 1);
    memory->after = must_allocate((size_t)memory->capacity, 1);
    memory->repeat = must_allocate((size_t)memory->capacity, 1);
    for (int i = 0; i < ARENA_RESULTS - 1; i++)
      memory->others[i] = must_allocate((size_t)memory->capacity, 1);
    memory->block = memory->separate ? NULL : calls->allocate(2 * (size_t)memory->capacity);
    memory->touched = 0;
  }
  for (int64_t i = 0; i < memory->buffer_count; i++) {
    arena_buffer *buffer = &memory->buffers[i];
    buffer->on_device =
        memory->separate ? calls->allocate((size_t)buffer->bytes) : memory->block + buffer->start;
  }
  parallel_for(chunk_count(memory), poison_chunk, memory);
  if (memory->separate || memory->bytes > memory->touched)
    parallel_for(chunk_count(memory), copy_chunk, memory);
  if (memory->bytes > memory->touched) memory->touched = memory->bytes;
}

void arena_upload(const arena *memory) {
  const device *on = memory->device;
  if (!memory->separate) {
    on->memory->copy(on, memory->block, memory->before, (size_t)memory->bytes);
    on->memory->copy(on, memory->block + memory->capacity, memory->block, (size_t)memory->bytes);
    return;
  }
  for (int64_t i = 0; i < memory->buffer_count; i++) {
    const arena_buffer *buffer = &memory->buffers[i];
    on->memory->copy(on, buffer->on_device, memory->before + buffer->start, (size_t)buffer->bytes);
  }
}

void arena_restore(const arena *memory) {
  const device *on = memory->device;
  if (memory->separate)
    arena_upload(memory);
  else
    on->memory->copy(on, memory->block, memory->block + memory->capacity, (size_t)memory->bytes);
}

void arena_download(const arena *memory, char *image) {
  const device *on = memory->device;
  if (!memory->separate) {
    on->memory->copy(on, image, memory->block, (size_t)memory->bytes);
    return;
  }
  for (int64_t i = 0; i < memory->buffer_count; i++) {
    const arena_buffer *buffer = &memory->buffers[i];
    on->memory->copy(on, image + buffer->start, buffer->on_device, (size_t)buffer->bytes);
  }
}

typedef struct comparison {
  const arena *memory;
  const char *left, *right;
  atomic_bool differs;
} comparison;

static void compare_chunk(void *argument, int64_t chunk) {
  comparison *job = argument;
  int64_t start = chunk * CHUNK_BYTES;
  if (memcmp(job->left + start, job->right + start, chunk_size(job->memory, chunk)) != 0)
    job->differs = true;
}

bool arena_equal(const arena *memory, const char *left, const char *right) {
  comparison job = {memory, left, right, false};
  parallel_for(chunk_count(memory), compare_chunk, &job);
  return !job.differs;
}

const arena_buffer *arena_compare(const arena *memory, const char *left, const char *right,
                                  const char *complaint) {
  if (arena_equal(memory, left, right)) return NULL;

  const arena_buffer *culprit = NULL;
  int shown = 0;
  for (int64_t i = 0; i < memory->buffer_count && shown < MOST_BUFFERS_SHOWN; i++) {
    const arena_buffer *buffer = &memory->buffers[i];
    int64_t end = i + 1 < memory->buffer_count ? buffer[1].start - GUARD_BYTES : memory->bytes;
    int64_t count = 0, first = 0, last = 0;
    for (int64_t at = buffer->start - GUARD_BYTES; at < end; at++) {
      if (left[at] == right[at]) continue;
      last = at - buffer->start;
      if (count++ == 0) first = last;
    }
    if (count == 0) continue;
    if (shown++ == 0) culprit = buffer;
    printf("  %s: %" PRId64 " bytes, from %" PRId64 " to %" PRId64 " of the %" PRId64
           "-byte buffer of problem %" PRId64 "'s %s\n",
           complaint, count, first, last, buffer->bytes, buffer->owner, buffer->role);
  }
  return culprit;
}

void arena_clear(arena *memory) {
  for (int64_t i = 0; memory->separate && i < memory->buffer_count; i++)
    memory->device->memory->release(memory->buffers[i].on_device);
  memory->buffer_count = 0;
  memory->bytes = 0;
}

void arena_free(arena *memory) {
  arena_clear(memory);
  free_images(memory);
  free(memory->buffers);
  *memory = (arena){.device = memory->device, .separate = memory->separate};
}

void expect_nothing_written(int line, const arena *memory) {
  device_finish(memory->device);
  arena_download(memory, memory->after);
  CHECK_THAT(!arena_compare(memory, memory->before, memory->after, "written"),
             "line %d: a refused call wrote", line);
}
