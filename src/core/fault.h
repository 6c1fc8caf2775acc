/* The kinds of fault in an argument, and how one is reported. Shared by host and device. */
#ifndef COVEY_CORE_FAULT_H
#define COVEY_CORE_FAULT_H

#include "core/dtype.h"
#include "core/offsets.h"

/* A fault is 0 for none, or a kind, or a kind plus the matrix that has it. */
enum {
  COVEY_FAULT_NEGATIVE_SIZE = 1,
  COVEY_FAULT_TOO_LARGE,
  COVEY_FAULT_RESERVED,
  COVEY_FAULT_COUNT,    /* A table's count, not a problem. */
  COVEY_FAULT_TOO_MANY, /* More tiles than a launch can number. */
  COVEY_FAULT_NULL,
  COVEY_FAULT_MISALIGNED,
  COVEY_FAULT_OVERFLOW,
  COVEY_FAULT_ZERO_STRIDE,
  COVEY_FAULT_OFFSET, /* Of a ragged product. */
  COVEY_FAULT_Q_OFFSET,
  COVEY_FAULT_K_OFFSET,
  COVEY_FAULT_USED_KEYS,
  COVEY_FAULT_CHOICE, /* Of an expert, in a layer. */
  COVEY_FAULT_ROUTE,  /* The same in covey_route. */
  COVEY_FAULT_KIND = 0x0F,

  COVEY_IN_A = 0x10,
  COVEY_IN_B = 0x20,
  COVEY_IN_C = 0x30,
  COVEY_IN_BIAS = 0x40,
  COVEY_IN_D = 0x50,
  COVEY_FAULT_MATRIX = 0xF0,

  /* Whole faults, above those that name a matrix. Each one's index is a paged sequence. */
  COVEY_FAULT_FIRST_SLOT = 0x80,
  COVEY_FAULT_PAGED_KEYS,
  COVEY_FAULT_PAGE,
  COVEY_FAULT_APPEND_END,
  COVEY_FAULT_APPEND_FIRST,
  COVEY_FAULT_APPEND_POSITION,
  COVEY_FAULT_APPEND_PAGE,

  COVEY_FAULT_ADAPTER = 0xF0, /* A whole fault too. Its index is a token. */

  COVEY_FAULT_BITS = 8
};

/* Keeps every byte offset, and the sum of a row's and a column's, inside int64_t. Along a side of
 * length 1, the stride itself is still turned into bytes. */
COVEY_INLINE bool covey_reach_fits(int64_t length, int64_t stride) {
  const double reach = (double)(length > 1 ? length - 1 : 1) * (double)stride;
  return reach < 0x1p58 && reach > -0x1p58;
}

/* What a context's error flag holds: one word, so that racing writers leave a whole report. */
COVEY_INLINE uint64_t covey_fault_report(int64_t index, int fault) {
  return (uint64_t)index << COVEY_FAULT_BITS | (uint64_t)fault;
}

#endif
