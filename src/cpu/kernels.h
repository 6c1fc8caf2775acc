/* The vector code, which is compiled once for each instruction set and each of f32 and f64. */
#ifndef COVEY_CPU_KERNELS_H
#define COVEY_CPU_KERNELS_H

#include "attention/call.h"
#include "cpu/ahead.h"
#include "cpu/quantized.h"
#include "cpu/scratch.h"
#include "moe/step.h"

/* Of queries or of keys. */
typedef covey_key_range covey_cpu_span;

/* out = alpha (start + A B) + factor addend, small enough for the caches. No side is 0.
 * A and B may have any dtype and strides. The others are row-major in the kernels' dtype, and
 * `start` and `addend` may be absent. Each sum takes its terms one by one, in the order of K, and
 * then `start`. So its bits do not depend on the slab's rows and columns. */
typedef struct covey_cpu_slab {
  int rows, cols, depth;
  covey_cpu_matrix a, b, start, addend, out;
  double alpha, factor;
} covey_cpu_slab;

/* d = alpha sums + beta c + bias, rounded once. `sums` is in scratch; the others may have any dtype
 * and strides. All but d may be absent. */
typedef struct covey_cpu_epilogue {
  int rows, cols;
  covey_cpu_matrix sums, c, bias, d;
  double alpha, beta;
  const double *alphas; /* Null, or each row's own. Where that is 0, the sums are not read. */
} covey_cpu_epilogue;

/* What a row has beside its scale and softcap. Each array starts at the block's first key. */
typedef struct covey_cpu_score_changes {
  covey_cpu_matrix bias;     /* One row, or absent. A mask has COVEY_DTYPE_DEFAULT. */
  const uint8_t *shown;      /* Or null. 0 hides a key. */
  double slope;              /* ALiBi's, or 0. */
  int32_t place;             /* The query's, counted from the block's start. */
  uint32_t query_word;       /* Dropout's. */
  const uint32_t *key_words; /* Null without dropout. */
} covey_cpu_score_changes;

/* One row's dot products with a block of keys, in scratch, and how they become scores. */
typedef struct covey_cpu_score_row {
  void *products;
  int keys;
  covey_cpu_span seen; /* Counted from the block's start. It may pass either end. */
  double scale;        /* The problem's own. */
  const covey_scores *scores;
  const covey_cpu_score_changes *changes; /* Null for plain attention. */
} covey_cpu_score_row;

/* What the backward pass needs to know of a row. */
typedef struct covey_cpu_row_terms {
  double lse;       /* -infinity if nothing weighs in the row. */
  double remainder; /* What rounding took from lse. */
  double baseline;  /* d_out . out - d_lse, which is taken off each d_out . v. */
} covey_cpu_row_terms;

/* What a gradient is taken by: q . k, or the score itself and so its bias. */
typedef enum covey_cpu_variable { COVEY_CPU_BY_PRODUCT, COVEY_CPU_BY_SCORE } covey_cpu_variable;

typedef struct covey_cpu_softmax {
  double greatest, total;
} covey_cpu_softmax;

typedef void covey_cpu_thin_multiply(const covey_cpu_slab *slab, covey_cpu_scratch *scratch);

typedef struct covey_cpu_kernels {
  covey_dtype dtype;
  void (*multiply)(const covey_cpu_slab *slab, covey_cpu_ahead *ahead, covey_cpu_scratch *scratch);
  /* out = start + A B for a thin slab, where `out` is in scratch and `start` is it or is absent.
   * Dots are for a B with dense columns, and streams for one with dense rows. Both sum in short
   * runs of their own. */
  covey_cpu_thin_multiply *multiply_by_dots, *multiply_by_streams;
  /* For a K of at most COVEY_CPU_THIN_ROWS, with no `start`. `out` and `addend` have dense rows,
   * and share any dtype. */
  covey_cpu_thin_multiply *multiply_outer;
  /* These two are null in f64, and take a `b` that covey_cpu_has_runs. In dots it stands for the
   * slab's own. `decode` fills the dense columns of `to`, in whole COVEY_CPU_DECODED_UNITs.
   * They have 16 bits, or for e4m3 they may be f32. */
  void (*multiply_by_quantized_dots)(const covey_cpu_slab *slab, const covey_cpu_quantized *b,
                                     covey_cpu_scratch *scratch);
  void (*decode)(const covey_cpu_quantized *b, int rows, int cols, covey_cpu_matrix to,
                 covey_cpu_scratch *scratch);
  void (*finish)(const covey_cpu_epilogue *epilogue);
  /* totals = factor totals + sums, for a row in scratch. `sums` keeps what that addition lost. */
  void (*carry)(void *totals, double factor, void *sums, int count);

  /* Replaces the products with their weights, and those of hidden or dropped keys with 0. If the
   * greatest score rises, shrinks the total and the `count` values that the row has summed. */
  void (*weigh)(const covey_cpu_score_row *row, covey_cpu_softmax *softmax, void *values,
                int count);
  /* Replaces the products with weights after dropout, and each d_out . v with a gradient. */
  void (*differentiate)(const covey_cpu_score_row *row, const covey_cpu_row_terms *terms,
                        covey_cpu_variable by, void *d_scores);
  /* Of the first rows of x and y. */
  double (*dot)(const covey_cpu_matrix *x, const covey_cpu_matrix *y, int count);

  /* to = activation(gate) up, in their first rows. `up` may be absent. Not for the exact GELU. */
  void (*activate)(covey_activation activation, covey_gate_clamp clamp, covey_cpu_matrix gate,
                   covey_cpu_matrix up, covey_cpu_matrix to, int count);
} covey_cpu_kernels;

/* A faster `multiply` for the f32 kernels, from instructions that take 16-bit elements in pairs.
 * `out` and `addend` may both have that dtype too. The order of a sum's terms is
 * the instruction's, but still does not depend on the slab's rows and columns. */
typedef struct covey_cpu_pair_kernel {
  covey_dtype dtype; /* Of A and B. */
  bool splits_f32;   /* Whether A may be f32 instead, of which 16 bits then count. */
  void (*multiply)(const covey_cpu_slab *slab, covey_cpu_ahead *ahead, covey_cpu_scratch *scratch);
  /* Both null where the f32 kernels' are as fast. */
  covey_cpu_thin_multiply *multiply_by_dots, *multiply_by_streams;
  /* It takes no pairs, but may round to bf16 faster. */
  covey_cpu_thin_multiply *multiply_outer;
  int speed;                            /* Roughly, as a multiple of f32's. */
  int row_unit;                         /* A tile should have a multiple of this. */
  int tile_rows, tile_cols, slab_depth; /* The most that suit it. */
} covey_cpu_pair_kernel;

#endif
