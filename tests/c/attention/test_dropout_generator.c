/* Dropout's masks look like independent draws. Each statistic must lie within five standard
 * deviations of what those would give. */
#include <math.h>
#include <stdlib.h>

#include "attention/dropout.h"
#include "support/check.h"
#include "support/rng.h"

enum { SIDE = 1024, MOST_DEVIATIONS = 5 };

/* Where a square of scores starts. */
typedef struct corner {
  uint64_t seed;
  int64_t sequence;
  int32_t head, query, key;
} corner;

/* Each weight's fate, with mean 0 and variance 1. */
typedef float square[SIDE][SIDE];

static uint64_t state_of(corner at) {
  return covey_dropout_state(&(covey_dropout){.seed = at.seed}, at.sequence);
}

static void draw_square(corner at, double chance, square fates) {
  const uint32_t threshold = (uint32_t)(chance * 0x1p32);
  const float kept = (float)sqrt(chance / (1 - chance)), dropped = -1 / kept;
  uint32_t keys[SIDE];
  for (int32_t j = 0; j < SIDE; j++)
    keys[j] = covey_dropout_word(state_of(at), COVEY_HEAD_OF_KEYS, at.key + j);
  for (int32_t i = 0; i < SIDE; i++) {
    const uint32_t query = covey_dropout_word(state_of(at), at.head, at.query + i);
    for (int j = 0; j < SIDE; j++)
      fates[i][j] = covey_dropout_keeps(threshold, query, keys[j]) ? kept : dropped;
  }
}

/* Of terms with mean 0 and variance 1. */
static void expect_no_trend(const char *what, double chance, double sum, double terms) {
  const double deviations = sum / sqrt(terms);
  CHECK_THAT(fabs(deviations) < MOST_DEVIATIONS, "%s at %g: %.1f deviations", what, chance,
             deviations);
}

/* The rate, over all and within each row and each column; and patterns of four, which a product of
 * two words would show first. */
static void check_square(square x, double chance) {
  static double of_columns[SIDE];
  double all = 0, row_spread = 0, column_spread = 0, rectangles = 0, mirrored = 0;
  for (int j = 0; j < SIDE; j++) of_columns[j] = 0;
  for (int i = 0; i < SIDE; i++) {
    double of_row = 0;
    for (int j = 0; j < SIDE; j++) {
      of_row += (double)x[i][j];
      of_columns[j] += (double)x[i][j];
      if (j < i) mirrored += (double)(x[i][j] * x[j][i]);
      if (i % 2 && j % 2)
        rectangles += (double)(x[i][j] * x[i - 1][j] * x[i][j - 1] * x[i - 1][j - 1]);
    }
    all += of_row;
    row_spread += (of_row * of_row / SIDE - 1) / sqrt(2);
  }
  for (int j = 0; j < SIDE; j++)
    column_spread += (of_columns[j] * of_columns[j] / SIDE - 1) / sqrt(2);
  expect_no_trend("the rate", chance, all, SIDE * SIDE);
  expect_no_trend("the spread of the rows' rates", chance, row_spread, SIDE);
  expect_no_trend("the spread of the columns' rates", chance, column_spread, SIDE);
  expect_no_trend("a mask and its transpose", chance, mirrored, SIDE * (SIDE - 1) / 2.0);
  /* At a low chance these terms are too rare to be normal. */
  if (chance >= 0.1) expect_no_trend("two by two", chance, rectangles, SIDE * SIDE / 4.0);
}

static void check_neighbours(corner at, double chance) {
  static square first, second;
  draw_square(at, chance, first);
  check_square(first, chance);
  const struct {
    const char *name;
    corner step;
  } neighbours[] = {{"rows", {.query = 1}},
                    {"columns", {.key = 1}},
                    {"diagonals", {.query = 1, .key = 1}},
                    {"rows a tile apart", {.query = 64}},
                    {"columns a tile apart", {.key = 64}},
                    {"heads", {.head = 1}},
                    {"members", {.sequence = 1}},
                    {"seeds", {.seed = 1}},
                    {"seeds that differ in the high half", {.seed = UINT64_C(1) << 32}},
                    {"a later seed and an earlier member", {.seed = 1, .sequence = -1}}};
  for (int64_t n = 0; n < COUNT_OF(neighbours); n++) {
    const corner step = neighbours[n].step;
    draw_square((corner){at.seed + step.seed, at.sequence + step.sequence, at.head + step.head,
                         at.query + step.query, at.key + step.key},
                chance, second);
    double sum = 0;
    for (int i = 0; i < SIDE; i++)
      for (int j = 0; j < SIDE; j++) sum += (double)(first[i][j] * second[i][j]);
    expect_no_trend(neighbours[n].name, chance, sum, SIDE * SIDE);
  }
}

static int compare_words(const void *x, const void *y) {
  return (*(const uint64_t *)x > *(const uint64_t *)y) -
         (*(const uint64_t *)x < *(const uint64_t *)y);
}

/* A call may have far more than 2^32 scores. Two heads would share a mask, or part of one, only if
 * they shared their queries' words; here two words stand for each stretch of queries. */
static void no_two_heads_share_a_mask(void) {
  static const int64_t sequences[] = {0, 1, INT64_C(1) << 16, COVEY_MAX_TOKENS - 1};
  static const int32_t queries[] = {0, 1 << 16, COVEY_MAX_TOKENS - 2};
  const size_t most = (size_t)(COUNT_OF(sequences) * COUNT_OF(queries) * (COVEY_MAX_HEADS + 1));
  uint64_t *pairs = must_allocate(most, sizeof *pairs), *next = pairs;
  for (int64_t i = 0; i < COUNT_OF(sequences) * COUNT_OF(queries); i++) {
    const uint64_t state = state_of((corner){.sequence = sequences[i / COUNT_OF(queries)]});
    const int32_t query = queries[i % COUNT_OF(queries)];
    for (int32_t head = COVEY_HEAD_OF_KEYS; head < COVEY_MAX_HEADS; head++)
      *next++ = (uint64_t)covey_dropout_word(state, head, query) << 32 |
                covey_dropout_word(state, head, query + 1);
  }
  qsort(pairs, most, sizeof *pairs, compare_words);
  int repeats = 0;
  for (size_t i = 1; i < most; i++) repeats += pairs[i] == pairs[i - 1];
  CHECK_THAT(repeats == 0, "%d heads repeat another's words", repeats);
  free(pairs);
}

int main(void) {
  static const double chances[] = {0.01, 0.1, 0.5, 0.9};
  static const corner corners[] = {{.sequence = 1},
                                   {42, 7, 3, 5000, 100},
                                   {UINT64_MAX, COVEY_MAX_TOKENS - 2, COVEY_MAX_HEADS - 2,
                                    COVEY_MAX_TOKENS - 2 * SIDE, COVEY_MAX_TOKENS - 2 * SIDE}};
  for (int64_t i = 0; i < COUNT_OF(chances) * COUNT_OF(corners); i++)
    check_neighbours(corners[i / COUNT_OF(chances)], chances[i % COUNT_OF(chances)]);
  no_two_heads_share_a_mask();
  return check_summary();
}
