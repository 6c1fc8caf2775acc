/* Copies attention's arrays to the layout of attention/repack.h, or back. */

#include "attention/repack.h"
#include "kernels/common/launch_order.cuh"

namespace {

/* Moves a chunk of which `count` elements exist, in Words. Those must lie `stride` apart. */
template <class Word>
DEVICE void move_chunk(uint16_t *own, int64_t stride, int count, uint4 *copy, bool writes_own) {
  constexpr int LENGTH = sizeof(Word) / 2;
  Word words[COVEY_REPACK_CHUNK / LENGTH] = {};
  uint4 whole = {};
  if (writes_own) {
    whole = *copy;
    memcpy(words, &whole, sizeof whole);
  }
#pragma unroll
  for (int at = 0; at < COVEY_REPACK_CHUNK; at += LENGTH) {
    if (at >= count) break;
    Word &word = *reinterpret_cast<Word *>(own + at * stride);
    if (writes_own) {
      word = words[at / LENGTH];
    } else {
      words[at / LENGTH] = word;
    }
  }
  if (writes_own) return;
  memcpy(&whole, words, sizeof whole);
  *copy = whole;
}

DEVICE void move(const covey_repacked_array &array, uint32_t chunk, bool writes_own) {
  const uint32_t chunks_of_row = (array.dim + COVEY_REPACK_CHUNK - 1) / COVEY_REPACK_CHUNK;
  const uint32_t row = chunk / chunks_of_row, matrix = row / array.tokens;
  const int first = static_cast<int>(chunk % chunks_of_row) * COVEY_REPACK_CHUNK;
  const covey_heads_output &heads = array.own;
  uint16_t *own = in_global_memory(static_cast<uint16_t *>(heads.data)) +
                  matrix / array.heads * array.member_stride +
                  matrix % array.heads * heads.head_stride +
                  row % array.tokens * heads.token_stride + first * heads.dim_stride;
  uint4 *copy = in_global_memory(static_cast<uint4 *>(array.copy)) + chunk;
  const int count = array.dim - first;
  if (heads.dim_stride == 1 && reinterpret_cast<uintptr_t>(own) % 4 == 0 && array.dim % 2 == 0) {
    move_chunk<uint32_t>(own, 1, count, copy, writes_own);
  } else {
    move_chunk<uint16_t>(own, heads.dim_stride, count, copy, writes_own);
  }
}

} // namespace

/* Blocks take turns among the arrays. */
extern "C" __global__ void __launch_bounds__(COVEY_REPACK_THREADS)
    covey_repack_heads(const __grid_constant__ covey_repacking launch) {
  const auto count = static_cast<uint32_t>(launch.count);
  const covey_repacked_array &array = launch.arrays[blockIdx.x % count];
  begin_launch(false);
#pragma unroll 1
  for (uint32_t chunk = blockIdx.x / count * COVEY_REPACK_THREADS + threadIdx.x;
       chunk < array.chunks; chunk += gridDim.x / count * COVEY_REPACK_THREADS)
    move(array, chunk, launch.writes_own);
}
