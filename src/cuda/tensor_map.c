#include "cuda/tensor_map.h"

#include "gemm/quantized_schedule.h"
#include "gemm/staged.h"

static_assert(sizeof(CUtensorMap) == COVEY_TENSOR_MAP_BYTES, "tables make room for this size");

enum { HALF_BYTES = 2 }; /* Maps move the bits of any 16-bit dtype alike. */

enum { STREAMING_ELEMENTS = 24 << 20 /* About what L2 holds. */, LONG_LINE = 2048 };

/* One box shape serves every tile shape and both majors of a product. */
static const cuuint32_t square[] = {COVEY_SM90_BOX, COVEY_SM90_BOX, 1, 1};
static const cuuint32_t tf32_square[] = {COVEY_TF32_BOX, COVEY_TF32_BOX, 1, 1};

static const cuuint32_t *square_for(covey_map_layout layout) {
  return layout.is_tf32 ? tf32_square : square;
}

static cuuint64_t pitch_bytes_of(covey_map_layout layout) {
  return (cuuint64_t)layout.pitch * (layout.is_tf32 ? sizeof(float) : HALF_BYTES);
}

/* TMA fills what is out of bounds with zeros, which ends K cleanly in both operands. */
static covey_status encode(const covey_driver *driver, const void *data, cuuint32_t rank,
                           const cuuint64_t *extents, const cuuint64_t *pitch_bytes,
                           const cuuint32_t *box, void *map) {
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  /* Fetching ahead along lines helps operands that stream from main memory, which a list's do only
   * if large. The rest of a short line is being loaded anyway. */
  const bool streams =
      rank > 2 || (extents[0] >= LONG_LINE && extents[0] * extents[1] >= STREAMING_ELEMENTS);
  const CUtensorMapL2promotion promotion =
      streams ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  const CUtensorMapDataType type = /* A map of TF32 rounds what it loads. */
      box == tf32_square ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  return COVEY_CU(driver, cuTensorMapEncodeTiled, map, type, rank, (void *)data, extents,
                  pitch_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

covey_status covey_encode_map(const covey_driver *driver, const void *data, covey_map_layout layout,
                              void *map) {
  const cuuint64_t extents[] = {(cuuint64_t)layout.length, (cuuint64_t)layout.lines};
  const cuuint64_t pitch_bytes[] = {pitch_bytes_of(layout)};
  return encode(driver, data, 2, extents, pitch_bytes, square_for(layout), map);
}

covey_status covey_encode_stack_map(const covey_driver *driver, const void *data,
                                    covey_map_layout layout, int64_t count, int64_t stride_bytes,
                                    void *map) {
  const cuuint64_t pitch = pitch_bytes_of(layout);
  const cuuint64_t extents[] = {(cuuint64_t)layout.length, (cuuint64_t)layout.lines, 1,
                                stride_bytes ? (cuuint64_t)count : 1};
  const cuuint64_t pitch_bytes[] = {pitch, pitch, stride_bytes ? (cuuint64_t)stride_bytes : pitch};
  return encode(driver, data, 4, extents, pitch_bytes, square_for(layout), map);
}

/* The third coordinate moves by 2^64 bytes, which is nowhere, less COVEY_CLIP lines. */
covey_status covey_encode_clipping_map(const covey_driver *driver, const void *data,
                                       covey_map_layout layout, void *map) {
  const cuuint64_t pitch = pitch_bytes_of(layout);
  const cuuint64_t extents[] = {(cuuint64_t)layout.length, COVEY_CLIP, COVEY_CLIP + 1,
                                COVEY_CLIP + 1};
  const cuuint64_t pitch_bytes[] = {pitch, (UINT64_C(1) << 34) - pitch, pitch};
  return encode(driver, data, 4, extents, pitch_bytes, square_for(layout), map);
}

covey_status covey_encode_weights_map(const covey_driver *driver, const covey_quantized *b,
                                      int64_t n, int64_t k, int64_t count, uint32_t box_cols,
                                      void *map) {
  const bool is_stack = b->group_bytes != 0;
  const cuuint64_t extents[] = {(cuuint64_t)k >> b->pairs_rows, (cuuint64_t)n,
                                is_stack ? (cuuint64_t)count : 1};
  const cuuint64_t pitch_bytes[] = {(cuuint64_t)b->col_bytes,
                                    (cuuint64_t)(is_stack ? b->group_bytes : b->col_bytes)};
  const cuuint32_t box[] = {COVEY_WIDE_STEP >> b->pairs_rows, box_cols, 1};
  const cuuint32_t steps[] = {1, 1, 1};
  /* Fetching further ahead along so short a box would make the loads come in bursts. */
  return COVEY_CU(driver, cuTensorMapEncodeTiled, map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3,
                  (void *)b->data, extents, pitch_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  b->pairs_rows ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

covey_status covey_encode_heads_map(const covey_driver *driver, const void *base,
                                    covey_heads_layout layout, void *map) {
  const cuuint64_t dim = (cuuint64_t)layout.dim,
                   token_bytes = (cuuint64_t)layout.token_stride * HALF_BYTES;
  const cuuint64_t fine = 16, coarse = fine * COVEY_CLIP;
  const cuuint32_t tokens = (cuuint32_t)layout.box_tokens, heads = (cuuint32_t)layout.box_heads;
  if (heads == 0) {
    return encode(driver, base, 4, (cuuint64_t[]){dim, COVEY_CLIP, COVEY_CLIP, COVEY_CLIP},
                  (cuuint64_t[]){token_bytes, fine, coarse},
                  (cuuint32_t[]){COVEY_SM90_BOX, tokens, 1, 1}, map);
  }
  return encode(
      driver, base, 5, (cuuint64_t[]){dim, heads, COVEY_CLIP, COVEY_CLIP, COVEY_CLIP},
      (cuuint64_t[]){(cuuint64_t)layout.head_stride * HALF_BYTES, token_bytes, fine, coarse},
      (cuuint32_t[]){COVEY_SM90_BOX, heads, tokens, 1, 1}, map);
}

covey_status covey_pack_with_maps(const covey_driver *driver, covey_schedule *schedule,
                                  covey_table *table, uint32_t room, covey_launch *launch) {
  *launch = covey_pack_launch(schedule, table, room);
  const covey_dtype dtype = schedule->call->dtypes.in;
  const covey_record *record = covey_first_record(table);
  for (uint32_t place = 0; launch->family == COVEY_FAMILY_SM90 && place < table->record_count;
       ++place) {
    const covey_product p = covey_unpack_record(record);
    char *maps = (char *)table + covey_maps_at(table, record);
    COVEY_TRY(covey_encode_map(driver, p.a.data, covey_map_layout_of(p.a, p.m, p.k, dtype), maps));
    COVEY_TRY(covey_encode_map(driver, p.b.data, covey_map_layout_of(p.b, p.n, p.k, dtype),
                               maps + COVEY_TENSOR_MAP_BYTES));
    record = covey_next_record(record);
  }
  return COVEY_OK;
}
