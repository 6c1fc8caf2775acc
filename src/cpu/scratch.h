/* One worker's memory, which a context keeps from call to call. */
#ifndef COVEY_CPU_SCRATCH_H
#define COVEY_CPU_SCRATCH_H

#include "cpu/matrix.h"
#include "cpu/pool.h"

#define COVEY_CPU_LARGER(a, b) ((a) + ((b) > (a)) * ((b) - (a)))

#define COVEY_CPU_IN_DECODED_UNITS(count)                                                          \
  (((count) + COVEY_CPU_DECODED_UNIT - 1) & -COVEY_CPU_DECODED_UNIT)
/* In elements. Lines of 16-bit ones are an odd number of cache lines apart, to use every set. */
#define COVEY_CPU_DECODED_PITCH(length) (COVEY_CPU_IN_DECODED_UNITS(length) + COVEY_CPU_LINE / 2)
/* Room for a slab's lines, whichever way they run. */
#define COVEY_CPU_DECODED(depth, cols)                                                             \
  (COVEY_CPU_DECODED_PITCH(depth) * COVEY_CPU_DECODED_PITCH(cols))

enum {
  COVEY_CPU_DEEPEST =
      COVEY_CPU_LARGER(COVEY_CPU_LARGER(COVEY_CPU_SLAB_BYTES / 4, COVEY_MAX_HEAD_DIM),
                       COVEY_CPU_LARGER(COVEY_CPU_BLOCK_KEYS, COVEY_CPU_QUERY_ROWS)),
  COVEY_CPU_ROW_ROOM = COVEY_CPU_PADDED(
      COVEY_CPU_QUERY_ROWS, COVEY_CPU_LARGER(COVEY_CPU_BLOCK_KEYS, COVEY_CPU_HEAD_BYTES / 8)),
  COVEY_CPU_KEY_ROOM = COVEY_CPU_PADDED(COVEY_CPU_BLOCK_KEYS, COVEY_CPU_QUERY_ROWS), /* Scores^T. */
  COVEY_CPU_THIN_ROOM = COVEY_CPU_PADDED(COVEY_CPU_THIN_ROWS, COVEY_CPU_THIN_SIDE),
  COVEY_CPU_A_ROOM = COVEY_CPU_PADDED(
      COVEY_CPU_TILE_ROWS, COVEY_CPU_LARGER(COVEY_CPU_SLAB_BYTES / 8, COVEY_CPU_WHOLE_DEPTH)),
  COVEY_CPU_TILE_ROOM = COVEY_CPU_PADDED(COVEY_CPU_TILE_ROWS, COVEY_CPU_TILE_COLS),
  COVEY_CPU_SUMS_ROOM = COVEY_CPU_LARGER(COVEY_CPU_TILE_ROOM, COVEY_CPU_THIN_ROOM),
  COVEY_CPU_SPAN_ROOM = COVEY_CPU_PADDED(COVEY_CPU_SPAN_KEYS, COVEY_CPU_HEAD_BYTES / 8),
  COVEY_CPU_DECODED_ROOM = COVEY_CPU_LARGER(
      COVEY_CPU_DECODED(COVEY_CPU_SLAB_BYTES / 4, COVEY_CPU_TILE_COLS),
      COVEY_CPU_LARGER(COVEY_CPU_DECODED(COVEY_CPU_PAIR_DEPTH, COVEY_CPU_PAIR_COLS),
                       COVEY_CPU_DECODED(COVEY_CPU_AMX_DEPTH, COVEY_CPU_AMX_COLS))),
  COVEY_CPU_DECODED_A_ROOM =
      COVEY_CPU_LARGER(COVEY_CPU_DECODED(COVEY_CPU_SLAB_BYTES / 4, COVEY_CPU_TILE_ROWS),
                       COVEY_CPU_THIN_ROWS *COVEY_CPU_DECODED_PITCH(COVEY_CPU_THIN_SIDE)),
  COVEY_CPU_SCALES_ROOM =
      COVEY_CPU_SCALED_COLS * (COVEY_CPU_THIN_SIDE / COVEY_CPU_LEAST_RUN + COVEY_CPU_LINE / 4)
};

/* Each array starts on a cache line. They hold f32 unless the dtype is f64. */
typedef struct covey_cpu_scratch {
  double b[COVEY_CPU_DEEPEST * COVEY_CPU_PANEL_BYTES / 8];
  double a[COVEY_CPU_LARGER(COVEY_CPU_LARGER(COVEY_CPU_A_ROOM, COVEY_CPU_THIN_ROOM),
                            COVEY_CPU_LARGER(COVEY_CPU_ROW_ROOM, COVEY_CPU_KEY_ROOM))];
  union {
    struct {
      double sums[COVEY_CPU_SUMS_ROOM], totals[COVEY_CPU_SUMS_ROOM];
      double partial_sums[COVEY_CPU_PARTIAL_BYTES / 8];
      union { /* A slab of a quantised B, which is in f32 beside a quantised A. */
        uint16_t halves[COVEY_CPU_DECODED_ROOM];
        float singles[COVEY_CPU_DECODED(COVEY_CPU_SLAB_BYTES / 4, COVEY_CPU_TILE_COLS)];
      } decoded_b;
      float decoded_a[COVEY_CPU_DECODED_A_ROOM];
      float scales[COVEY_CPU_SCALES_ROOM]; /* Those of a few lines of either. */
    };
    struct {
      double weights[COVEY_CPU_ROW_ROOM];
      double row_sums[COVEY_CPU_ROW_ROOM]; /* For out, d_q or d_bias. */
      double d_scores[COVEY_CPU_ROW_ROOM];
      double d_k[COVEY_CPU_SPAN_ROOM], d_v[COVEY_CPU_SPAN_ROOM]; /* Or copies of paged keys. */
      union { /* A tile that adds to d_k sees too few keys to carry its rows' sums. */
        double row_totals[COVEY_CPU_ROW_ROOM], d_k_totals[COVEY_CPU_SPAN_ROOM];
      };
      double d_v_totals[COVEY_CPU_SPAN_ROOM];
    };
  };
} covey_cpu_scratch;

static_assert(COVEY_CPU_LARGER(COVEY_CPU_TILE_COLS, COVEY_CPU_PAIR_COLS) <= COVEY_CPU_THIN_SIDE &&
                  COVEY_CPU_LARGER(COVEY_CPU_AMX_COLS, COVEY_CPU_AMX_DEPTH) <=
                      COVEY_CPU_THIN_SIDE &&
                  COVEY_CPU_LARGER(COVEY_CPU_SLAB_BYTES / 4, COVEY_CPU_PAIR_DEPTH) <=
                      COVEY_CPU_THIN_SIDE,
              "no slab's lines may have more scales than a thin one's");
static_assert(COVEY_CPU_WHOLE_DEPTH <= COVEY_CPU_SLAB_BYTES / 4,
              "no slab may be deeper than f32's");
static_assert(COVEY_MAX_HEAD_DIM * 8 <= 2 * COVEY_CPU_HEAD_BYTES && COVEY_CPU_QUERY_ROWS >= 2,
              "half as many rows of the widest head must fit");
static_assert(COVEY_CPU_SPAN_KEYS <= COVEY_CPU_RUNS_IN_CARRY * COVEY_CPU_BLOCK_KEYS,
              "row_totals and d_k_totals must not be needed at once");

/* What no worker is using. It has no lock, which a fork could leave held. */
typedef struct covey_cpu_shelf {
  _Atomic(covey_cpu_scratch *) places[COVEY_CPU_MOST_THREADS];
} covey_cpu_shelf;

/* Null if there is no memory. */
covey_cpu_scratch *covey_cpu_take_scratch(covey_cpu_shelf *shelf);

void covey_cpu_return_scratch(covey_cpu_shelf *shelf, covey_cpu_scratch *scratch);

void covey_cpu_clear_shelf(covey_cpu_shelf *shelf);

#endif
