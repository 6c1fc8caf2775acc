#include "support/attention/findings.h"

#include <inttypes.h>
#include <math.h>

#include "support/census.h"

static int64_t least(int64_t x, int64_t y) { return x < y ? x : y; }
static int64_t most(int64_t x, int64_t y) { return x > y ? x : y; }

findings findings_of_row(int64_t token, int64_t head) {
  findings row = {.first_token = token, .last_token = token, .token = token};
  row.first_head = row.last_head = row.head = head;
  return row;
}

void findings_judge(findings *row, int64_t dim, double got, double expected, double tolerance) {
  if (fabs(got - expected) <= tolerance || got == expected) return;
  census_count_wrong_element();
  if (row->rows == 0) {
    row->rows = 1;
    row->dim = row->first_dim = row->last_dim = dim;
    row->got = got;
    row->expected = expected;
    row->tolerance = tolerance;
  }
  row->nans |= isnan(got) != 0;
  row->first_dim = least(row->first_dim, dim);
  row->last_dim = most(row->last_dim, dim);
}

void findings_merge(findings *found, const findings *more) {
  if (more->rows == 0) return;
  if (found->rows == 0) {
    *found = *more;
    return;
  }
  found->rows += more->rows;
  found->nans += more->nans;
  found->first_token = least(found->first_token, more->first_token);
  found->last_token = most(found->last_token, more->last_token);
  found->first_head = least(found->first_head, more->first_head);
  found->last_head = most(found->last_head, more->last_head);
  found->first_dim = least(found->first_dim, more->first_dim);
  found->last_dim = most(found->last_dim, more->last_dim);
}

void findings_print(FILE *line, const findings *found, const char *token) {
  fprintf(line,
          "%" PRId64 " rows (%" PRId64 " NaN or unwritten) in %s %" PRId64 "..%" PRId64
          ", head %" PRId64 "..%" PRId64 ", dim %" PRId64 "..%" PRId64 "; (%" PRId64 ",%" PRId64
          ",%" PRId64 ") is %.9g, not %.9g within %.2g",
          found->rows, found->nans, token, found->first_token, found->last_token, found->first_head,
          found->last_head, found->first_dim, found->last_dim, found->token, found->head,
          found->dim, found->got, found->expected, found->tolerance);
}
