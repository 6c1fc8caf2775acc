/* A quantised B on the CPU. */
#ifndef COVEY_CPU_QUANTIZED_H
#define COVEY_CPU_QUANTIZED_H

#include "core/quantized.h"

/* The part of one group's matrix that starts at (row, col). */
typedef struct covey_cpu_quantized {
  covey_quantized stack; /* Null data stands for a B that is plain, or is not read. */
  int64_t group;
  int32_t row, col;
} covey_cpu_quantized;

#endif
