/* Every kernel of an instruction set that takes pairs in its vector registers. */
#ifndef COVEY_CPU_KERNELS_ALL_PAIRS_H
#define COVEY_CPU_KERNELS_ALL_PAIRS_H

#include "cpu/kernels/dots.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/outer.h"
#include "cpu/kernels/streams.h"

#define ALL_PAIR_KERNELS                                                                           \
  {.dtype = PAIR_DTYPE,                                                                            \
   .multiply = multiply,                                                                           \
   .multiply_by_dots = multiply_by_dots,                                                           \
   .multiply_by_streams = multiply_by_streams,                                                     \
   .multiply_outer = multiply_outer,                                                               \
   .speed = 2,                                                                                     \
   .row_unit = 1,                                                                                  \
   .tile_rows = COVEY_CPU_TILE_ROWS,                                                               \
   .tile_cols = COVEY_CPU_PAIR_COLS,                                                               \
   .slab_depth = COVEY_CPU_PAIR_DEPTH}

#endif
