/* Sends a list through each source of problems. */
#ifndef TESTS_GEMM_RUN_H
#define TESTS_GEMM_RUN_H

#include "support/gemm/verify.h"

typedef enum source { SOURCE_LIST, SOURCE_PLAN, SOURCE_TABLE, SOURCE_COUNT } source;

static const char *const source_names[SOURCE_COUNT] = {"list", "plan", "table"};

/* Fills the list and runs it through the named source, or each that takes it for null. Each source
 * runs it again, except a large list that goes through all. A source's runs must give the same
 * bits, and right ones. The last run's stay in `repeat`. */
bool gemm_list_try_source(gemm_list *list, const char *name);

static inline bool gemm_list_run_and_verify(gemm_list *list) {
  return gemm_list_try_source(list, NULL);
}

#endif
