/* What the random testers' command lines have in common. */
#ifndef TESTS_TESTER_H
#define TESTS_TESTER_H

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/check.h"
#include "support/rng.h"

/* The name under which covey chooses the kernels. */
static const char unforced[] = "auto";

typedef struct precision {
  const char *name;
  covey_dtype dtype;
  bool allow_tf32;
} precision;

static const precision precisions[] = {{"f16", COVEY_F16, false},
                                       {"bf16", COVEY_BF16, false},
                                       {"f32", COVEY_F32, false},
                                       {"tf32", COVEY_F32, true},
                                       {"f64", COVEY_F64, false}};

/* The sm90 kernel takes f32 only as TF32. */
static inline bool can_take(const char *kernel, const precision *sums) {
  return !kernel || strncmp(kernel, "wide_", 5) != 0 || sums->dtype != COVEY_F32 ||
         sums->allow_tf32;
}

static inline bool selects(const char *filter, const char *name) {
  return !filter || strcmp(filter, name) == 0;
}

/* From names, not positions, so that filters do not change the draws that remain. */
static inline uint64_t mix_name(uint64_t seed, const char *name) {
  for (; *name; name++) seed = rng_at(seed, (unsigned char)*name);
  return seed;
}

static inline int64_t parse_number(const char *text) {
  char *end = NULL;
  int64_t number = strtoll(text, &end, 0);
  if (end == text || *end || number < 0) give_up("'%s' is not a number from 0 up", text);
  return number;
}

static inline void start_tester(void) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  /* Giving memory back after each check would stall every thread, and fault it in again. */
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
}

#endif
