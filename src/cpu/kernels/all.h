/* Defines KERNELS, the table of one instruction set's kernels for one dtype. For each such pair the
 * build writes a file that defines KERNELS, REAL_BITS and, for a 16-bit dtype, PAIR_DTYPE; and that
 * then includes the set's header and this one. */
#ifndef COVEY_CPU_KERNELS_ALL_H
#define COVEY_CPU_KERNELS_ALL_H

#ifndef TILE_SIDE /* A set that has tiles defines its own table. */
#include "cpu/kernels/dots.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/outer.h"
#include "cpu/kernels/streams.h"

#ifdef PAIR_DTYPE
const covey_cpu_pair_kernel KERNELS = {.dtype = PAIR_DTYPE,
                                       .multiply = multiply,
                                       .multiply_by_dots = multiply_by_dots,
                                       .multiply_by_streams = multiply_by_streams,
                                       .multiply_outer = multiply_outer,
                                       .speed = 2,
                                       .row_unit = 1,
                                       .tile_rows = COVEY_CPU_TILE_ROWS,
                                       .tile_cols = COVEY_CPU_PAIR_COLS,
                                       .slab_depth = COVEY_CPU_PAIR_DEPTH};
#else
#include "cpu/kernels/activate.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/softmax.h"
#if REAL_BITS == 32
#include "cpu/kernels/quantized_dots.h"
#endif

const covey_cpu_kernels KERNELS = {.dtype = REAL_DTYPE,
                                   .multiply = multiply,
                                   .multiply_by_dots = multiply_by_dots,
                                   .multiply_by_streams = multiply_by_streams,
                                   .multiply_outer = multiply_outer,
#if REAL_BITS == 32
                                   .multiply_by_quantized_dots = multiply_by_quantized_dots,
                                   .decode = decode,
#endif
                                   .finish = finish,
                                   .carry = carry,
                                   .weigh = weigh,
                                   .differentiate = differentiate,
                                   .dot = dot,
                                   .activate = activate};
#endif
#endif

#endif
