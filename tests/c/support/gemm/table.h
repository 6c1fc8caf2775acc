/* A list as a device table, among records that must not run. */
#ifndef TESTS_GEMM_TABLE_H
#define TESTS_GEMM_TABLE_H

#include "support/gemm/list.h"

enum { MOST_INVALID_RECORDS = 3 };

typedef struct gemm_table {
  const gemm_list *list;
  covey_gemm_problem *records; /* On the device, like the next two. */
  void *count;                 /* May be null. */
  char *bystander;             /* The matrices of the records that must not run. */
  covey_index_type count_type;
  int64_t capacity, length, stated_length;
  int invalid_count;
  struct {
    int64_t index;
    const char *words; /* Of its report. */
    bool gives_nan;    /* Its D is sound, and does not accumulate. */
  } invalid[MOST_INVALID_RECORDS];
} gemm_table;

/* Keeps the list's order. The list's seed decides on empty and invalid records in between, garbage
 * past the count, and the count's type. */
gemm_table gemm_table_draw(const gemm_list *list);
void gemm_table_free(gemm_table *table);

covey_status gemm_table_run(const gemm_table *table);

/* After a run: nothing else ran, invalid records gave NaN, and faults are reported once. Prints
 * what is wrong. */
bool gemm_table_verify(const gemm_table *table);

void gemm_table_print(const gemm_table *table);

#endif
