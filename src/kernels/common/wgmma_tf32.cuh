/* wgmma in TF32, which reads only K-major operands from shared memory. */
#pragma once

#include "kernels/common/wgmma.cuh"

#define COVEY_WGMMA_TF32(n, a_names, b_at, keep_at, ...)                                           \
  if constexpr (N == (n))                                                                          \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #keep_at ", 0;"                                  \
               "wgmma.mma_async.sync.aligned.m64n" #n "k8.f32.tf32.tf32"                           \
               " {" COVEY_NAMES_##n "}, " a_names ", %" #b_at ", p, 1, 1; }"                       \
               : COVEY_ACCUMS_OF_##n                                                               \
               : __VA_ARGS__, "l"(b), "r"(static_cast<int>(keep_accum)))

/* accum (64 by N) = a (64 by 8) b (8 by N) + (keep_accum ? accum : 0), by a whole warpgroup. */
template <int N>
DEVICE void wgmma_tf32(f32 *accum, uint64_t a, uint64_t b, bool keep_accum) {
  static_assert(N % 64 == 0 && N > 0 && N <= 256);
  COVEY_WGMMA_TF32(64, "%32", 33, 34, "l"(a));
  COVEY_WGMMA_TF32(128, "%64", 65, 66, "l"(a));
  COVEY_WGMMA_TF32(192, "%96", 97, 98, "l"(a));
  COVEY_WGMMA_TF32(256, "%128", 129, 130, "l"(a));
}

/* The same, where a is in registers, in mma.sync's layout. */
template <int N>
DEVICE void wgmma_tf32(f32 *accum, const f32 (&a)[4], uint64_t b, bool keep_accum) {
  static_assert(N % 64 == 0 && N > 0 && N <= 256);
#define COVEY_FRAGMENT                                                                             \
  "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),              \
      "r"(__float_as_uint(a[3]))
  COVEY_WGMMA_TF32(64, "{%32, %33, %34, %35}", 36, 37, COVEY_FRAGMENT);
  COVEY_WGMMA_TF32(128, "{%64, %65, %66, %67}", 68, 69, COVEY_FRAGMENT);
  COVEY_WGMMA_TF32(192, "{%96, %97, %98, %99}", 100, 101, COVEY_FRAGMENT);
  COVEY_WGMMA_TF32(256, "{%128, %129, %130, %131}", 132, 133, COVEY_FRAGMENT);
#undef COVEY_FRAGMENT
}

/* The terms of a first-level sum. TF32's own rounding hides what tensor cores lose of so many. */
constexpr int TF32_SPAN = 8192;

/* Starts accum (64 by N) = a (64 by 32) b (32 by N) + (keep_accum ? accum : 0) as one group. Both
 * operands are swizzled lines of 128 bytes. */
template <int N>
DEVICE void wgmma_tf32_lines(f32 *accum, uint32_t a_address, uint32_t b_address, bool keep_accum) {
  const uint64_t a = wgmma_descriptor(a_address, 0), b = wgmma_descriptor(b_address, 0);
  wgmma_fence();
#pragma unroll
  for (uint64_t slice = 0; slice < 4; ++slice) /* Descriptors count 16 bytes. */
    wgmma_tf32<N>(accum, a + 2 * slice, b + 2 * slice, keep_accum || slice > 0);
  wgmma_commit();
}
