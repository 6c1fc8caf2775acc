/* Included ahead of the AMX kernels, in place of their instructions, on a processor without them.
 */
#ifndef COVEY_CPU_KERNELS_AMX_INSTRUCTIONS_H
#define COVEY_CPU_KERNELS_AMX_INSTRUCTIONS_H

#include "covey.h"

void model_configure(const void *config);
void model_save_config(void *config);
void model_release(void);
void model_zero(int number);
void model_load(int number, const void *from, int64_t pitch);
void model_store(int number, void *to, int64_t pitch);
void model_multiply(covey_dtype dtype, int sums, int a, int b);

#define TILE_CONFIGURE model_configure
#define TILE_SAVE_CONFIG model_save_config
#define TILE_RELEASE model_release
#define TILE_ZERO model_zero
#define TILE_LOAD model_load
#define TILE_STREAM model_load
#define TILE_STORE model_store
#define TILE_MULTIPLY model_multiply

#endif
