/* Walks launches' tables as the kernels do, and checks that together they compute the list. */
#ifndef TESTS_COVERAGE_H
#define TESTS_COVERAGE_H

#include "gemm/schedule.h"
#include "support/without_gpu/paper_list.h"

typedef struct covered_output {
  int records;       /* That name it. */
  covey_shape shape; /* Of its tiles. */
  covey_split split;
  int64_t m, n, k; /* As the record has them, which may be transposed. */
  int64_t area;
  uint64_t weight;
} covered_output;

typedef struct coverage {
  const paper_list *list;
  covered_output *outputs; /* One for each problem. */
  int launches;
  uint32_t parts_bytes;  /* The end of the scratch that launches which may overlap use. */
  uint64_t parts_weight; /* Of the bytes below it that they use. */
} coverage;

coverage coverage_begin(const paper_list *list);

/* The table must end within launch.bytes. */
void coverage_add(coverage *sum, const covey_table *table, covey_launch launch);

/* Checks that each element of each output lay in exactly one tile for each term of its sum. */
void coverage_check(const coverage *sum);

void coverage_free(coverage *sum);

#endif
