/* Encodes the tensor maps through which TMA loads and stores. */
#ifndef COVEY_CUDA_TENSOR_MAP_H
#define COVEY_CUDA_TENSOR_MAP_H

#include "core/quantized.h"
#include "cuda/driver.h"
#include "gemm/schedule.h"

/* `map` is aligned to 64 bytes. */
covey_status covey_encode_map(const covey_driver *driver, const void *data, covey_map_layout layout,
                              void *map);

/* `count` matrices, of which the last of four coordinates picks one. With a stride of 0 there is
 * one. */
covey_status covey_encode_stack_map(const covey_driver *driver, const void *data,
                                    covey_map_layout layout, int64_t count, int64_t stride_bytes,
                                    void *map);

/* One map that can end its lines anywhere (an idea of Triton's): with lines up to `end`, line l is
 * at {element, COVEY_CLIP - end + l, COVEY_CLIP, end}. The pitch must be under 2^34 bytes. */
covey_status covey_encode_clipping_map(const covey_driver *driver, const void *data,
                                       covey_map_layout layout, void *map);

/* The bytes of `count` quantised matrices of k by n, whose columns are its lines. A box is
 * `box_cols` lines of one step. With a stride of 0 there is one matrix. */
covey_status covey_encode_weights_map(const covey_driver *driver, const covey_quantized *b,
                                      int64_t n, int64_t k, int64_t count, uint32_t box_cols,
                                      void *map);

/* In elements. With no box_heads, a map has no dimension for heads. */
typedef struct covey_heads_layout {
  int64_t dim, token_stride, box_tokens, head_stride, box_heads;
} covey_heads_layout;

/* One map for all tokens of a layout, wherever they lie. Its coordinates are the element, the head
 * if any, one of COVEY_CLIP tokens, and two digits to the base COVEY_CLIP that move by 16 bytes
 * from `base`, round all of memory. So any token can be made the map's last. */
covey_status covey_encode_heads_map(const covey_driver *driver, const void *base,
                                    covey_heads_layout layout, void *map);

/* covey_pack_launch, maps included. */
covey_status covey_pack_with_maps(const covey_driver *driver, covey_schedule *schedule,
                                  covey_table *table, uint32_t room, covey_launch *launch);

#endif
