/* The addresses at which a list's outputs start: an open-addressed set, so that finding overlaps
 * takes time linear in the list's length. */
#ifndef COVEY_API_OUTPUT_SET_H
#define COVEY_API_OUTPUT_SET_H

#include <string.h>

#include "api/array.h"
#include "base/workspace.h"

/* An output's `data` member, whose own address tells which problem it belongs to. */
typedef void *const *covey_output_member;

typedef struct covey_output_set {
  covey_output_member *slots;
  int bits;
  uintptr_t lowest, highest; /* Outputs often share a block, which spares most look-ups. */
} covey_output_set;

/* An empty set with room for `outputs`, at least 1. After success, release the workspace. */
static inline covey_status covey_output_set_create(covey_output_set *set, uint64_t outputs,
                                                   covey_workspace *workspace) {
  const int bits = 65 - __builtin_clzll(outputs); /* Under half full, so that probes stay short. */
  const size_t slot_count = (size_t)1 << bits;
  COVEY_TRY(covey_workspace_acquire(workspace, slot_count, sizeof(covey_output_member)));
  memset(workspace->data, 0, slot_count * sizeof(covey_output_member));
  *set = (covey_output_set){.slots = workspace->data, .bits = bits, .lowest = UINTPTR_MAX};
  return COVEY_OK;
}

/* The slot of the output that starts at `address`, or the free slot where it would go. */
static inline covey_output_member *covey_output_slot(const covey_output_set *set,
                                                     const void *address) {
  const uint64_t golden_ratio = UINT64_C(0x9E3779B97F4A7C15);
  const uint64_t mask = (UINT64_C(1) << set->bits) - 1;
  uint64_t at = ((uintptr_t)address * golden_ratio) >> (64 - set->bits);
  while (set->slots[at] && *set->slots[at] != address) at = (at + 1) & mask;
  return &set->slots[at];
}

/* Returns null; or adds nothing, and returns the output that already starts there. */
static inline covey_output_member covey_add_output(covey_output_set *set,
                                                   covey_output_member output) {
  const uintptr_t address = (uintptr_t)*output;
  covey_output_member *slot = covey_output_slot(set, *output);
  if (*slot) return *slot;
  *slot = output;
  if (address < set->lowest) set->lowest = address;
  if (address > set->highest) set->highest = address;
  return NULL;
}

/* The output that starts at `address`, or null. */
static inline covey_output_member covey_output_at(const covey_output_set *set,
                                                  const void *address) {
  if ((uintptr_t)address < set->lowest || (uintptr_t)address > set->highest) return NULL;
  return *covey_output_slot(set, address);
}

/* The index of the problem that holds `member`. */
static inline int64_t covey_index_of(const void *member, const void *problems,
                                     size_t problem_size) {
  return ((const char *)member - (const char *)problems) / (int64_t)problem_size;
}

static inline covey_status covey_refuse_overlap(int64_t writer, const char *output_name,
                                                int64_t other, const char *other_name,
                                                const void *address, const char *detail) {
  return COVEY_FAIL(COVEY_INVALID_ARGUMENT,
                    COVEY_PROBLEM "the output %s overlaps %s of problem %" PRId64
                                  ": both start at %p%s",
                    writer, output_name, other_name, other, address, detail);
}

#endif
