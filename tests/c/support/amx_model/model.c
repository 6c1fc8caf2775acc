/* AMX's tile instructions in software, as Intel's manual defines them for palette 1. What would
 * fault on the hardware ends the test. */
#include <immintrin.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/instruction_sets.h"
#include "support/amx_model/instructions.h"
#include "support/check.h"

enum { TILES = 8, MOST_ROWS = 16, MOST_BYTES = 64, SKIPPED = 77 };

/* Where a configuration's 64 bytes have their fields. All the others are 0. */
enum { PALETTE_AT = 0, ROW_BYTES_AT = 16, ROWS_AT = 48 };

/* MXCSR with subnormal inputs and results flushed, rounding to nearest, and no traps. */
enum { FLUSHING_MODES = 0x9FC0 };

typedef struct tile {
  int rows, bytes;
  uint16_t data[MOST_ROWS][MOST_BYTES / 2];
} tile;

static _Thread_local tile tiles[TILES];
static _Thread_local uint8_t loaded_config[64];

__attribute__((constructor)) static void skip_without_vectors(void) {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx512bf16")) exit(SKIPPED);
}

bool covey_cpu_may_use_amx(covey_dtype dtype) { return dtype == COVEY_F16 || dtype == COVEY_BF16; }

void model_release(void) {
  memset(tiles, 0, sizeof tiles);
  memset(loaded_config, 0, sizeof loaded_config);
}

void model_save_config(void *config) { memcpy(config, loaded_config, sizeof loaded_config); }

void model_configure(const void *config) {
  uint8_t bytes[64];
  memcpy(bytes, config, sizeof bytes);
  if (bytes[PALETTE_AT]-- != 1) give_up("LDTILECFG: not palette 1");
  model_release();
  memcpy(loaded_config, config, sizeof loaded_config);
  for (int at = 0; at < TILES; at++) {
    uint8_t *width = bytes + ROW_BYTES_AT + 2 * at, *height = bytes + ROWS_AT + at;
    tile *t = &tiles[at];
    t->bytes = width[0] | width[1] << 8;
    t->rows = *height;
    if (t->bytes > MOST_BYTES || t->rows > MOST_ROWS || !t->bytes != !t->rows)
      give_up("LDTILECFG: tile %d has a bad shape", at);
    width[0] = width[1] = *height = 0;
  }
  for (size_t at = 0; at < sizeof bytes; at++)
    if (bytes[at]) give_up("LDTILECFG: byte %zu is not 0", at);
}

static tile *configured(int number) {
  if (number < 0 || number >= TILES || !tiles[number].rows || tiles[number].bytes % 4)
    give_up("tile %d is not configured for use", number);
  return &tiles[number];
}

void model_zero(int number) { memset(configured(number)->data, 0, sizeof tiles->data); }

void model_load(int number, const void *from, int64_t pitch) {
  tile *t = configured(number);
  model_zero(number);
  for (int row = 0; row < t->rows; row++)
    memcpy(t->data[row], (const char *)from + row * pitch, (size_t)t->bytes);
}

void model_store(int number, void *to, int64_t pitch) {
  const tile *t = configured(number);
  for (int row = 0; row < t->rows; row++)
    memcpy((char *)to + row * pitch, t->data[row], (size_t)t->bytes);
}

/* The first or the second element of each pair in a row. f16's subnormal numbers are normal in f32.
 */
static __m512 widened(covey_dtype dtype, const uint16_t *row, bool is_second) {
  __m512i pairs = _mm512_loadu_si512(row);
  if (is_second) pairs = _mm512_srli_epi32(pairs, 16);
  return dtype == COVEY_F16 ? _mm512_cvtph_ps(_mm512_cvtepi32_epi16(pairs))
                            : _mm512_castsi512_ps(_mm512_slli_epi32(pairs, 16));
}

/* First and second elements have a sum each, from 0. Those two are added, and then join the tile.
 */
__attribute__((noinline)) static void add_products(covey_dtype dtype, tile *sums, const tile *a,
                                                   const tile *b) {
  __m512 b_rows[2][MOST_ROWS];
  for (int k = 0; k < 2 * b->rows; k++)
    b_rows[k % 2][k / 2] = widened(dtype, b->data[k / 2], k % 2);
  for (int row = 0; row < sums->rows; row++) {
    __m512 halves[2] = {_mm512_setzero_ps(), _mm512_setzero_ps()};
    for (int half = 0; half < 2; half++) {
      float factors[MOST_BYTES / 4];
      _mm512_storeu_ps(factors, widened(dtype, a->data[row], half));
      for (int k = 0; k < b->rows; k++)
        halves[half] = _mm512_fmadd_ps(_mm512_set1_ps(factors[k]), b_rows[half][k], halves[half]);
    }
    const __m512 total = _mm512_loadu_ps(sums->data[row]) + (halves[0] + halves[1]);
    _mm512_mask_storeu_ps(sums->data[row], (__mmask16)((1U << sums->bytes / 4) - 1), total);
  }
}

void model_multiply(covey_dtype dtype, int sums, int a, int b) {
  tile *s = configured(sums);
  const tile *left = configured(a), *right = configured(b);
  if (sums == a || sums == b || a == b) give_up("a tile product names a tile twice");
  if (s->rows != left->rows || s->bytes != right->bytes || left->bytes != 4 * right->rows)
    give_up("a tile product's shapes do not fit");
  const unsigned callers_modes = _mm_getcsr();
  _mm_setcsr(FLUSHING_MODES);
  add_products(dtype, s, left, right);
  _mm_setcsr(callers_modes);
}
