#include "support/moe/scratch.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "support/check.h"

enum { MOST_LOANS = 4, GUARD_BYTES = 1024, POISON = 0xff };

typedef struct loan {
  char *memory;
  size_t bytes, capacity;
  bool is_out;
} loan;

static struct {
  const device *on;
  size_t guard_bytes;
  loan loans[MOST_LOANS];
  const char *complaint;
} bank;

static void *lend(void *user, size_t bytes, covey_stream stream) {
  (void)user, (void)stream;
  const device_memory *calls = bank.on->memory;
  loan *l = bank.loans;
  while (l->is_out)
    if (++l == bank.loans + MOST_LOANS) give_up("too many loans of scratch at once");
  size_t needed = bytes + bank.guard_bytes;
  if (needed > l->capacity || bank.guard_bytes == 0) {
    if (l->memory) calls->release(l->memory);
    l->memory = calls->allocate(needed);
    l->capacity = needed;
  }
  char *poison = must_resize(NULL, needed);
  calls->copy(bank.on, l->memory, memset(poison, POISON, needed), needed);
  free(poison);
  l->bytes = bytes;
  l->is_out = true;
  return l->memory;
}

static void take_back(void *user, void *memory, covey_stream stream) {
  (void)user, (void)stream;
  loan *l = bank.loans;
  while (!l->is_out || l->memory != memory)
    if (++l == bank.loans + MOST_LOANS) give_up("scratch was released that is not on loan");
  unsigned char guard[GUARD_BYTES];
  device_finish(bank.on);
  bank.on->memory->copy(bank.on, guard, l->memory + l->bytes, bank.guard_bytes);
  for (size_t i = 0; i < bank.guard_bytes; i++)
    if (guard[i] != POISON) bank.complaint = "bytes past the end of the scratch changed";
  l->is_out = false;
}

device scratch_open(const device *usual, bool exact) {
  bank.on = usual;
  bank.guard_bytes = exact ? 0 : GUARD_BYTES;
  covey_context_options options = {.size = sizeof options, .backend = usual->backend};
  if (usual->backend == COVEY_BACKEND_CUDA)
    options.allocator = (covey_allocator){lend, take_back, NULL};
  else /* malloc fills new blocks with the complement of this number's low byte. */
    mallopt(M_PERTURB, 0x100);
  device poisoned = *usual;
  REQUIRE_OK(covey_context_create(&options, &poisoned.context));
  return poisoned;
}

void scratch_close(device *poisoned) {
  device_close(poisoned);
  mallopt(M_PERTURB, 0);
  for (loan *l = bank.loans; l < bank.loans + MOST_LOANS; l++) {
    if (l->memory) poisoned->memory->release(l->memory);
    *l = (loan){0};
  }
}

const char *scratch_complaint(void) {
  const char *complaint = bank.complaint;
  bank.complaint = NULL;
  for (const loan *l = bank.loans; l < bank.loans + MOST_LOANS; l++)
    if (l->is_out) complaint = "scratch was not released";
  return complaint;
}
