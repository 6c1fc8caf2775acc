/* Where an array's wrong elements lie, for the line that reports them. */
#ifndef TESTS_ATTENTION_FINDINGS_H
#define TESTS_ATTENTION_FINDINGS_H

#include <stdint.h>
#include <stdio.h>

/* A row is one head of one token. Zeroed findings hold none. */
typedef struct findings {
  int64_t rows, nans, first_token, last_token, first_head, last_head, first_dim, last_dim;
  int64_t token, head, dim; /* Of the first wrong element. */
  double got, expected, tolerance;
} findings;

/* For one row, with nothing wrong yet. */
findings findings_of_row(int64_t token, int64_t head);
void findings_judge(findings *row, int64_t dim, double got, double expected, double tolerance);

void findings_merge(findings *found, const findings *more);

/* `token` is "query" or "key". */
void findings_print(FILE *line, const findings *found, const char *token);

#endif
