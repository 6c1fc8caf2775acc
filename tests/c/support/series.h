/* The frame of a random tester that makes one call for each case: its command line, a series of
 * cases for each dtype and kernel, one line for each failure, and a tally of the paths taken. */
#ifndef TESTS_SERIES_H
#define TESTS_SERIES_H

#include "support/arena.h"
#include "support/supervise.h"
#include "support/tester.h"

enum { DESCRIPTION_BYTES = 1900, VERDICT_BYTES = 2400 };

typedef struct series_settings {
  const char *backend, *kernel, *dtype, *variant, *shape, *pass, *weights;
  uint64_t seed;
  int64_t rounds, only_case; /* -1 for all. */
  bool memcheck, small;      /* The first brings the second. */
} series_settings;

typedef struct series {
  const series_settings *asked;
  arena *memory;
  progress *state;
  const precision *sums;
  const char *kernel;  /* Null lets covey choose. */
  const char *pass;    /* "forward", unless the tester says otherwise. */
  const char *weights; /* "plain" likewise; "quantized" if all are, or else "mixed". */
  int64_t number;      /* Of the current case. It runs on from round to round, whatever filters. */
  int64_t job;         /* Counts the selected cases of all series. */
  struct path *path;
} series;

typedef enum precision_set { ALL_PRECISIONS, ALL_BUT_TF32, ONLY_16_BITS } precision_set;

typedef struct series_tester {
  const char *usage;
  const char *variant_option; /* What else cases are selected and tallied by, such as "cut". */
  precision_set precisions;
  const char *(*kernel_name)(const covey_context *context, covey_dtype dtype, int32_t index);
  void (*run_round)(series *s);
} series_tester;

/* Moves on to the next case. True, with its seed in *r, if it is to be run. */
bool series_next(series *s, const char *variant, const char *shape, rng *r);

/* False if a case on this path has killed its process: deaths are slow, so the path is left alone.
 * `parts` is the number of blocks that share a tile. */
bool series_begin(series *s, const char *kernel, const char *variant, int32_t parts,
                  const char *description);

/* The verdict is null for a case that passed. The census gets its kind and its problems. */
void series_end(series *s, const char *kind, int64_t problems, const char *verdict);

/* Reads a random tester's command line, on which `variant` and `shape` go by these two names. Gives
 * up with the usage if it is wrong. */
series_settings series_arguments(const char *usage, const char *variant_option,
                                 const char *shape_option, int argc, char **argv);

/* Returns main's exit code. */
int series_main(const series_tester *tester, int argc, char **argv);

#endif
