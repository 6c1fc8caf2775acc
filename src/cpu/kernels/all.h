/* Every kernel, over the instruction set whose header came before this one. */
#ifndef COVEY_CPU_KERNELS_ALL_H
#define COVEY_CPU_KERNELS_ALL_H

#include "cpu/kernels/activate.h"
#include "cpu/kernels/carry.h"
#include "cpu/kernels/dots.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/outer.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/streams.h"

#define ALL_KERNELS                                                                                \
  {REAL_DTYPE,                                                                                     \
   multiply,                                                                                       \
   multiply_by_dots,                                                                               \
   multiply_by_streams,                                                                            \
   multiply_outer,                                                                                 \
   finish,                                                                                         \
   carry,                                                                                          \
   weigh,                                                                                          \
   differentiate,                                                                                  \
   dot,                                                                                            \
   activate}

#endif
