#include "support/census.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "support/check.h"
#include "support/rng.h"

static struct row {
  const char *kind;
  int64_t calls, problems, failed;
} rows[8];

static atomic_long wrong_elements;

void census_count(const char *kind, int64_t problems, bool is_right) {
  struct row *row = rows;
  while (row->kind && strcmp(row->kind, kind) != 0)
    if (++row == rows + COUNT_OF(rows)) give_up("the census is full");
  *row = (struct row){kind, row->calls + 1, row->problems + problems, row->failed + !is_right};
}

void census_count_wrong_element(void) { wrong_elements++; }

void census_print(void) {
  for (const struct row *row = rows; row < rows + COUNT_OF(rows) && row->kind; row++)
    printf("%s: %" PRId64 " cases, %" PRId64 " problems, %" PRId64 " cases wrong\n", row->kind,
           row->calls, row->problems, row->failed);
  printf("wrong elements in all: %ld\n", (long)wrong_elements);
}
