/* All the memory of one call: a host image to fill, its copy on the device, and what came back.
 *
 * reserve each buffer -> commit -> fill `before` -> upload -> run -> download -> check `after` */
#ifndef TESTS_ARENA_H
#define TESTS_ARENA_H

#include <stdbool.h>
#include <stdint.h>

#include "support/device.h"

enum { ARENA_RESULTS = 3 };

typedef struct arena_buffer {
  int64_t start, bytes; /* In the images. Guard bytes lie on both sides. */
  const char *role;     /* With `owner`, names the buffer in reports. */
  int64_t owner;
  char *on_device;
} arena_buffer;

typedef struct arena {
  const device *device;
  bool separate; /* An exact allocation for each buffer, for tools that check bounds. */
  arena_buffer *buffers;
  int64_t buffer_count, buffer_capacity;
  int64_t bytes, capacity, touched;
  char *before, *after, *repeat;
  char *others[ARENA_RESULTS - 1]; /* Like `after`, for results that may differ from it. */
  char *block;                     /* On the device. Its second half keeps the last upload. */
} arena;

/* Returns the buffer's index. It starts at a multiple of 256 bytes. */
int64_t arena_reserve(arena *memory, int64_t bytes, const char *role, int64_t owner);

/* Allocates what was reserved, and fills `before` with bits that are NaN in every dtype. */
void arena_commit(arena *memory);

void arena_upload(const arena *memory);

/* Repeats the last upload, but faster. */
void arena_restore(const arena *memory);

void arena_download(const arena *memory, char *image);

bool arena_equal(const arena *memory, const char *left, const char *right);

/* Null if the images are equal. Else prints the complaint and where they differ, and returns the
 * first buffer in or beside which they do. */
const arena_buffer *arena_compare(const arena *memory, const char *left, const char *right,
                                  const char *complaint);

/* Forgets the buffers but keeps the large allocations, which are slow to make. */
void arena_clear(arena *memory);
void arena_free(arena *memory);

/* Fails a check, naming `line`, if the device's memory no longer equals `before`. */
void expect_nothing_written(int line, const arena *memory);

#endif
