/* AMX, with AVX-512 for packing and the epilogue. */
#ifndef COVEY_CPU_KERNELS_AMX_H
#define COVEY_CPU_KERNELS_AMX_H

#define TILE_SIDE 16
#include "cpu/kernels/amx_instructions.h"
#include "cpu/kernels/avx512.h"

#include "cpu/kernels/multiply.h"
#include "cpu/kernels/outer.h"

#define ROOM_OF(array) sizeof(((covey_cpu_scratch *)0)->array)
static_assert(sizeof(real) * COVEY_CPU_AMX_ROWS * (COVEY_CPU_AMX_DEPTH / 2 + LANES) <= ROOM_OF(a),
              "a slab's A must fit the scratch");
static_assert(COVEY_CPU_AMX_DEPTH / 2 * PANEL_VECTORS * VECTOR_BYTES <= ROOM_OF(b),
              "a panel must fit the scratch");
static_assert(sizeof(real) * COVEY_CPU_AMX_ROWS * (COVEY_CPU_AMX_COLS + LANES) <= ROOM_OF(sums),
              "a tile's sums must fit the scratch");

typedef struct tile_config {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} tile_config;
static_assert(sizeof(tile_config) == 64, "LDTILECFG reads 64 bytes");

#define FOR_EACH_TILE(x) {x, x, x, x, x, x, x, x}

/* Other code on this thread may shape the tiles otherwise, and may remember that it has, as torch's
 * brgemm does. So its configuration is put back. If there was none the tiles are released, and are
 * then not saved at a context switch. */
static void multiply_in_tiles(const covey_cpu_slab *slab, covey_cpu_ahead *ahead,
                              covey_cpu_scratch *scratch) {
  static const _Alignas(COVEY_CPU_LINE) tile_config whole_tiles = {
      .palette = 1, .row_bytes = FOR_EACH_TILE(VECTOR_BYTES), .rows = FOR_EACH_TILE(TILE_SIDE)};
  _Alignas(COVEY_CPU_LINE) tile_config found;
  TILE_SAVE_CONFIG(&found);
  TILE_CONFIGURE(&whole_tiles);
  multiply(slab, ahead, scratch);
  if (found.palette) {
    TILE_CONFIGURE(&found);
  } else {
    TILE_RELEASE();
  }
}

const covey_cpu_pair_kernel KERNELS = {.dtype = PAIR_DTYPE,
                                       .splits_f32 = SPLITS_F32,
                                       .multiply = multiply_in_tiles,
                                       .multiply_outer = multiply_outer,
                                       .speed = 6,
                                       .row_unit = BLOCK_ROWS,
                                       .tile_rows = COVEY_CPU_AMX_ROWS,
                                       .tile_cols = COVEY_CPU_AMX_COLS,
                                       .slab_depth = COVEY_CPU_AMX_DEPTH};

#endif
