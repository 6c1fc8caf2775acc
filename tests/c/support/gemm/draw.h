/* Random lists of products. */
#ifndef TESTS_GEMM_DRAW_H
#define TESTS_GEMM_DRAW_H

#include "support/gemm/list.h"
#include "support/long_sums.h"

typedef struct list_shape {
  const char *name;
  int64_t least_count, most_count;
  int64_t most_side, most_k;
  /* The first `large_count` problems are between 3/4 of this size and all of it. */
  int64_t large_count, large_m, large_n, large_k;
} list_shape;

typedef struct quantized_list_shape {
  range count, m, n, k;
  int quantized_percent; /* Of the problems. The first is always among them. */
  quantized_style style; /* Under 100 percent, only half of the later ones have a quantised A. */
} quantized_list_shape;

/* From 0 up, it is often on or beside a multiple of a tile's side. */
int64_t draw_extent(rng *r, range within);

layout_style draw_style(rng *r);

/* An alpha or a beta. An exact one has few bits. */
double draw_scale(rng *r, bool exact, int zero_percent);

/* `kernel` is the one to force, or null. The list is committed but not filled. */
gemm_list gemm_list_draw(arena *memory, rng *r, const list_shape *shape, covey_dtype dtype,
                         const char *kernel);

gemm_list gemm_list_draw_long(arena *memory, rng *r, const long_shape *shape, covey_dtype dtype,
                              const char *kernel);

gemm_list gemm_list_draw_quantized(arena *memory, rng *r, const quantized_list_shape *shape,
                                   covey_dtype dtype, const char *kernel);

/* Keeps the options and sizes, and draws all else anew. */
gemm_list gemm_list_draw_like(arena *memory, rng *r, const gemm_list *model);

#endif
