/* mma.sync.m16n8k16, with the fragments that the PTX manual gives it. */
#include <math.h>

#include "core/bits.h"
#include "model.h"

enum { M = 16, N = 8, K = 16 };

static inline void widen(bool is_f16, uint32_t pair, double *low, double *high) {
  *low = is_f16 ? covey_float_of_f16((uint16_t)pair) : covey_float_of_bits(pair << 16);
  *high = is_f16 ? covey_float_of_f16(pair >> 16) : covey_float_of_bits(pair & 0xFFFF0000U);
}

/* Tensor cores cut a sum off, so a long one drifts towards zero. */
static inline float truncated(double sum) {
  const float nearest = (float)sum;
  const bool grew = fabsf(nearest) > fabs(sum) && !isinf(nearest);
  return covey_float_of_bits(covey_bits_of_float(nearest) - grew);
}

/* Lane l has the pair at 2 (l % 4) of line l / 4 in each 8 by 8 square, where lines are B's columns
 * and the others' rows. A's squares go down first. */
static void multiply(bool is_f16, const uint64_t brought[MODEL_LANES]) {
  double a[M][K], b[K][N], products[M][N] = {{0}};
  for (int lane = 0; lane < MODEL_LANES; lane++) {
    const model_fragments *own = (const model_fragments *)(uintptr_t)brought[lane];
    const int line = lane / 4, pair = lane % 4 * 2;
    for (int square = 0; square < 4; square++) {
      double *to = &a[square % 2 * 8 + line][square / 2 * 8 + pair];
      widen(is_f16, own->a[square], to, to + 1);
    }
    for (int square = 0; square < 2; square++)
      widen(is_f16, own->b[square], &b[8 * square + pair][line], &b[8 * square + pair + 1][line]);
  }
  for (int row = 0; row < M; row++) {
    for (int k = 0; k < K; k++)
      for (int col = 0; col < N; col++) products[row][col] += a[row][k] * b[k][col];
  }
  for (int lane = 0; lane < MODEL_LANES; lane++) {
    float *accum = ((const model_fragments *)(uintptr_t)brought[lane])->accum;
    for (int at = 0; at < 4; at++)
      accum[at] = truncated(accum[at] + products[at / 2 * 8 + lane / 4][lane % 4 * 2 + at % 2]);
  }
}

void model_mma_f16(const uint64_t brought[MODEL_LANES]) { multiply(true, brought); }

void model_mma_bf16(const uint64_t brought[MODEL_LANES]) { multiply(false, brought); }
