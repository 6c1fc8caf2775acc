/* The tile shapes, and how tiles of one shape cover an output. Shared by host and device. */
#ifndef COVEY_GEMM_SHAPE_H
#define COVEY_GEMM_SHAPE_H

#include "core/inline.h"
#include "core/registry.h"

typedef enum covey_shape { COVEY_GEMM_TILES(COVEY_TILE_ENUMERATOR) COVEY_SHAPE_COUNT } covey_shape;

enum {
  COVEY_SM90_BOX = 64, /* The sm90 kernel loads squares of this side, and steps through K by it. */
  COVEY_SM90_CLUSTER = 2,
  COVEY_SM90_THREADS = 384,
  COVEY_SM90_SHARED_BYTES = 227 * 1024,
  COVEY_GENERIC_WARPS = 4,
  COVEY_GENERIC_THREADS = 32 * COVEY_GENERIC_WARPS,
  COVEY_GENERIC_BLOCKS_PER_SM = 4,
  COVEY_GENERIC_SHARED_BYTES = 54 * 1024,
  /* The generic kernel has shorter ways for a tile with a side of at most 8, and for a warp's tile
   * with both sides of at most 4. */
  COVEY_THIN_SIDE = 8,
  COVEY_DOTS_SIDE = 4,
  /* Tiles go down a band of this many tile rows before they move right. A taller band rereads B
   * less often; a shorter one keeps less of A in L2. Even, so that no pair spans two bands. */
  COVEY_BAND = 16
};

COVEY_INLINE bool covey_is_sm90(covey_shape shape) { return shape <= COVEY_SM90_128X64; }

COVEY_INLINE bool covey_is_generic(covey_shape shape) { return shape >= COVEY_GENERIC_64X128; }

COVEY_INLINE bool covey_is_staged(covey_shape shape) {
  return !covey_is_sm90(shape) && !covey_is_generic(shape);
}

/* Each shape's side in 32s, one hexadecimal digit each from the right: a look-up with no branch and
 * no memory. */
COVEY_CONSTANT int covey_side_of(uint64_t digits, covey_shape shape) {
  return 32 * (int)(digits >> 4 * shape & 0xF);
}

#define COVEY_ROWS_DIGIT(shape, name, rows, cols) | (rows) / UINT64_C(32) << 4 * (shape)
#define COVEY_COLS_DIGIT(shape, name, rows, cols) | (cols) / UINT64_C(32) << 4 * (shape)

COVEY_CONSTANT int covey_shape_rows(covey_shape shape) {
  return covey_side_of(0 COVEY_GEMM_TILES(COVEY_ROWS_DIGIT), shape);
}

COVEY_CONSTANT int covey_shape_cols(covey_shape shape) {
  return covey_side_of(0 COVEY_GEMM_TILES(COVEY_COLS_DIGIT), shape);
}

/* Within the public limits, down * across stays below 2^31. */
typedef struct covey_grid {
  uint32_t down, across;
} covey_grid;

/* Divides by 32 first, so that the division by the tile's side takes 32 bits. */
COVEY_INLINE uint32_t covey_tiles_along(int64_t extent, int side) {
  return (uint32_t)((uint64_t)(extent - 1) / 32) / ((uint32_t)side / 32) + 1;
}

COVEY_INLINE covey_grid covey_grid_of(covey_shape shape, int64_t m, int64_t n) {
  const covey_grid grid = {covey_tiles_along(m, covey_shape_rows(shape)),
                           covey_tiles_along(n, covey_shape_cols(shape))};
  return grid;
}

/* A job is what one worker takes at a time: a tile, or for an sm90 cluster a pair of tiles. */
COVEY_INLINE uint32_t covey_job_count(covey_shape shape, covey_grid grid) {
  const uint32_t tiles = grid.down * grid.across;
  return covey_is_sm90(shape) ? (tiles + 1) / COVEY_SM90_CLUSTER : tiles;
}

/* The part of an output that a tile covers. */
typedef struct covey_extent {
  int64_t row, col;
  int rows, cols;
} covey_extent;

/* Counted in tiles. */
typedef struct covey_place {
  uint32_t down, across;
} covey_place;

/* Tiles snake down and up each band, so tiles 2i and 2i + 1 always share their rows or their
 * columns, and a cluster can share one operand's loads. */
COVEY_INLINE covey_place covey_tile_place(covey_grid grid, uint32_t band, uint32_t tile) {
  const uint32_t top = grid.down > band ? tile / (band * grid.across) * band : 0;
  const uint32_t height = grid.down - top < band ? grid.down - top : band;
  const uint32_t in_band = tile - top * grid.across;
  const uint32_t across = in_band / height;
  const uint32_t along = in_band - across * height;
  const covey_place place = {top + (across % 2 ? height - 1 - along : along), across};
  return place;
}

COVEY_INLINE covey_extent covey_extent_at(covey_shape shape, int64_t m, int64_t n,
                                          covey_place place) {
  covey_extent extent;
  extent.row = (int64_t)place.down * covey_shape_rows(shape);
  extent.col = (int64_t)place.across * covey_shape_cols(shape);
  extent.rows = (int)covey_min(m - extent.row, covey_shape_rows(shape));
  extent.cols = (int)covey_min(n - extent.col, covey_shape_cols(shape));
  return extent;
}

COVEY_INLINE covey_extent covey_tile_extent(covey_shape shape, int64_t m, int64_t n,
                                            covey_grid grid, uint32_t tile) {
  return covey_extent_at(shape, m, n, covey_tile_place(grid, COVEY_BAND, tile));
}

#endif
