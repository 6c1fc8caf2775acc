/* What nvcc adds to C++, as far as the modelled kernels use it. */
#ifndef TESTS_GPU_MODEL_LANGUAGE_H
#define TESTS_GPU_MODEL_LANGUAGE_H

/* These must first be read as a host compiler reads them. */
#include <cuda/std/type_traits>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <math.h>
#include <string.h>

#include "model.h"

#define __CUDACC__
#define __CUDA_ARCH__ MODEL_ARCH
#undef __shared__
#define __shared__ static
#define __launch_bounds__(...)

template <class To, class From>
__forceinline__ To same_bits(From value) {
  To bits = {};
  memcpy(static_cast<void *>(&bits), &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return bits;
}

template <class T>
__forceinline__ T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
__forceinline__ T max(T a, T b) {
  return a < b ? b : a;
}

inline float __uint_as_float(uint32_t bits) { return same_bits<float>(bits); }
inline uint32_t __float_as_uint(float value) { return same_bits<uint32_t>(value); }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126F ? a * 0 : a / b; }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t choices) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t chosen = 0;
  for (int at = 0; at < 4; ++at) chosen |= (bytes >> 8 * (choices >> 4 * at & 7) & 0xFF) << 8 * at;
  return chosen;
}

/* A product of two 16-bit numbers is exact in a double. */
template <class Pair>
Pair __hfma2(Pair a, Pair b, Pair c) {
  using Element = decltype(a.x);
  const auto fused = [](float x, float y, float z) { return Element(double{x} * y + z); };
  return Pair(fused(a.x, b.x, c.x), fused(a.y, b.y, c.y));
}

/* No other thread runs meanwhile. */
inline int atomicAdd(int *to, int value) { return (*to += value) - value; }

/* ---- Meetings. They are inlined, so that each use has an instruction of its own. ---- */

/* As a default argument, it is the caller's place. */
inline model_place here(const char *file = __builtin_FILE(), int line = __builtin_LINE()) {
  return {file, line};
}

template <class T>
__forceinline__ const uint64_t *meet_warp(uint32_t lanes, T own, model_place place) {
  if (lanes != ~0U) __builtin_trap(); /* Only whole warps are modelled. */
  return model_meet_warp(place, same_bits<uint64_t>(own), nullptr);
}

template <class T>
__forceinline__ T __shfl_sync(uint32_t lanes, T own, uint32_t from, model_place place = here()) {
  return same_bits<T>(meet_warp(lanes, own, place)[from % MODEL_LANES]);
}

template <class T>
__forceinline__ T __shfl_up_sync(uint32_t lanes, T own, uint32_t by, model_place place = here()) {
  const uint32_t lane = threadIdx.x % MODEL_LANES;
  return __shfl_sync(lanes, own, lane < by ? lane : lane - by, place);
}

template <class T>
__forceinline__ T __shfl_xor_sync(uint32_t lanes, T own, uint32_t by, model_place place = here()) {
  return __shfl_sync(lanes, own, threadIdx.x ^ by, place);
}

inline uint32_t lanes_that_brought(uint64_t value, const uint64_t *brought) {
  uint32_t lanes = 0;
  for (int lane = 0; lane < MODEL_LANES; ++lane) lanes |= uint32_t{brought[lane] == value} << lane;
  return lanes;
}

__forceinline__ uint32_t __match_any_sync(uint32_t lanes, uint32_t own,
                                          model_place place = here()) {
  return lanes_that_brought(own, meet_warp(lanes, own, place));
}

__forceinline__ uint32_t __ballot_sync(uint32_t lanes, bool own, model_place place = here()) {
  return lanes_that_brought(1, meet_warp(lanes, uint32_t{own}, place));
}

__forceinline__ bool __any_sync(uint32_t lanes, bool own, model_place place = here()) {
  return __ballot_sync(lanes, own, place) != 0;
}

__forceinline__ bool __all_sync(uint32_t lanes, bool own, model_place place = here()) {
  return __ballot_sync(lanes, own, place) == lanes;
}

__forceinline__ void __syncwarp(model_place place = here()) { model_meet_warp(place, 0, nullptr); }

__forceinline__ void __syncthreads(model_place place = here()) { model_meet_block(place, false); }

__forceinline__ bool __syncthreads_or(bool own, model_place place = here()) {
  return model_meet_block(place, own);
}

#endif
