/* wgmma, in every width that the kernels use. */
#pragma once

#include "kernels/common/ptx.cuh"

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving reads of the accumulators above the wait that makes them valid. */
template <int COUNT>
DEVICE void pin_registers(f32 *accum) {
#pragma unroll
  for (int at = 0; at < COUNT; ++at) asm volatile("" : "+f"(accum[at])::"memory");
}

/* Describes 128-byte lines under the 128-byte swizzle, in groups of eight lines that start
 * `group_bytes` apart. `panel_bytes` parts an M- or N-major operand's runs of 64; a K-major one
 * ignores it. */
DEVICE uint64_t wgmma_descriptor(uint32_t address, uint32_t panel_bytes,
                                 uint64_t group_bytes = 1024) {
  constexpr uint64_t swizzle_128 = 1;
  const uint32_t low = (address & 0x3FFFF) >> 4 | (panel_bytes >> 4) << 16;
  return low | (group_bytes >> 4) << 32 | swizzle_128 << 62;
}

/* The names and the operands of the N / 2 accumulators that a thread has of a tile N wide. */
#define COVEY_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define COVEY_NAMES_32 COVEY_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define COVEY_NAMES_48 COVEY_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define COVEY_NAMES_64 COVEY_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define COVEY_NAMES_80 COVEY_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define COVEY_NAMES_96 COVEY_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define COVEY_NAMES_112 COVEY_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define COVEY_NAMES_128 COVEY_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define COVEY_NAMES_144 COVEY_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define COVEY_NAMES_160 COVEY_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define COVEY_NAMES_176 COVEY_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define COVEY_NAMES_192 COVEY_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define COVEY_NAMES_208 COVEY_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define COVEY_NAMES_224 COVEY_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define COVEY_NAMES_240 COVEY_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define COVEY_NAMES_256 COVEY_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define COVEY_ACCUMS_4(i)                                                                          \
  "+f"(accum[i]), "+f"(accum[(i) + 1]), "+f"(accum[(i) + 2]), "+f"(accum[(i) + 3])
#define COVEY_ACCUMS_OF_16 COVEY_ACCUMS_4(0), COVEY_ACCUMS_4(4)
#define COVEY_ACCUMS_OF_32 COVEY_ACCUMS_OF_16, COVEY_ACCUMS_4(8), COVEY_ACCUMS_4(12)
#define COVEY_ACCUMS_OF_48 COVEY_ACCUMS_OF_32, COVEY_ACCUMS_4(16), COVEY_ACCUMS_4(20)
#define COVEY_ACCUMS_OF_64 COVEY_ACCUMS_OF_48, COVEY_ACCUMS_4(24), COVEY_ACCUMS_4(28)
#define COVEY_ACCUMS_OF_80 COVEY_ACCUMS_OF_64, COVEY_ACCUMS_4(32), COVEY_ACCUMS_4(36)
#define COVEY_ACCUMS_OF_96 COVEY_ACCUMS_OF_80, COVEY_ACCUMS_4(40), COVEY_ACCUMS_4(44)
#define COVEY_ACCUMS_OF_112 COVEY_ACCUMS_OF_96, COVEY_ACCUMS_4(48), COVEY_ACCUMS_4(52)
#define COVEY_ACCUMS_OF_128 COVEY_ACCUMS_OF_112, COVEY_ACCUMS_4(56), COVEY_ACCUMS_4(60)
#define COVEY_ACCUMS_OF_144 COVEY_ACCUMS_OF_128, COVEY_ACCUMS_4(64), COVEY_ACCUMS_4(68)
#define COVEY_ACCUMS_OF_160 COVEY_ACCUMS_OF_144, COVEY_ACCUMS_4(72), COVEY_ACCUMS_4(76)
#define COVEY_ACCUMS_OF_176 COVEY_ACCUMS_OF_160, COVEY_ACCUMS_4(80), COVEY_ACCUMS_4(84)
#define COVEY_ACCUMS_OF_192 COVEY_ACCUMS_OF_176, COVEY_ACCUMS_4(88), COVEY_ACCUMS_4(92)
#define COVEY_ACCUMS_OF_208 COVEY_ACCUMS_OF_192, COVEY_ACCUMS_4(96), COVEY_ACCUMS_4(100)
#define COVEY_ACCUMS_OF_224 COVEY_ACCUMS_OF_208, COVEY_ACCUMS_4(104), COVEY_ACCUMS_4(108)
#define COVEY_ACCUMS_OF_240 COVEY_ACCUMS_OF_224, COVEY_ACCUMS_4(112), COVEY_ACCUMS_4(116)
#define COVEY_ACCUMS_OF_256 COVEY_ACCUMS_OF_240, COVEY_ACCUMS_4(120), COVEY_ACCUMS_4(124)

/* The arguments after `n` number the operands that follow the accumulators. */
#define COVEY_WGMMA_OF(type, n, a_at, b_at, keep_at, a_major_at, b_major_at)                       \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #keep_at ", 0;"                                  \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                     \
               " {" COVEY_NAMES_##n "}, %" #a_at ", %" #b_at ", p, 1, 1, %" #a_major_at            \
                                    ", %" #b_major_at "; }"                                        \
               : COVEY_ACCUMS_OF_##n                                                               \
               : "l"(a), "l"(b), "r"(static_cast<int>(keep_accum)), "n"(A_K_MAJOR ? 0 : 1),        \
                 "n"(B_K_MAJOR ? 0 : 1))
#define COVEY_WGMMA(n, ...)                                                                        \
  if constexpr (N == (n) && is_f16<Element>) COVEY_WGMMA_OF("f16", n, __VA_ARGS__);                \
  if constexpr (N == (n) && !is_f16<Element>) COVEY_WGMMA_OF("bf16", n, __VA_ARGS__)

/* accum (64 by N) = a (64 by 16) b (16 by N) + (keep_accum ? accum : 0), by a whole warpgroup. */
template <class Element, int N, bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void wgmma(f32 *accum, uint64_t a, uint64_t b, bool keep_accum) {
  static_assert(is_half<Element> && N % 16 == 0 && N > 0 && N <= 256);
  COVEY_WGMMA(16, 8, 9, 10, 11, 12);
  COVEY_WGMMA(32, 16, 17, 18, 19, 20);
  COVEY_WGMMA(48, 24, 25, 26, 27, 28);
  COVEY_WGMMA(64, 32, 33, 34, 35, 36);
  COVEY_WGMMA(80, 40, 41, 42, 43, 44);
  COVEY_WGMMA(96, 48, 49, 50, 51, 52);
  COVEY_WGMMA(112, 56, 57, 58, 59, 60);
  COVEY_WGMMA(128, 64, 65, 66, 67, 68);
  COVEY_WGMMA(144, 72, 73, 74, 75, 76);
  COVEY_WGMMA(160, 80, 81, 82, 83, 84);
  COVEY_WGMMA(176, 88, 89, 90, 91, 92);
  COVEY_WGMMA(192, 96, 97, 98, 99, 100);
  COVEY_WGMMA(208, 104, 105, 106, 107, 108);
  COVEY_WGMMA(224, 112, 113, 114, 115, 116);
  COVEY_WGMMA(240, 120, 121, 122, 123, 124);
  COVEY_WGMMA(256, 128, 129, 130, 131, 132);
}

#define COVEY_WGMMA_FROM_REGISTERS_OF(type, n, a_names, b_at, keep_at, b_major_at)                 \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #keep_at ", 0;"                                  \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                     \
               " {" COVEY_NAMES_##n "}, {" a_names "}, %" #b_at ", p, 1, 1, %" #b_major_at "; }"   \
               : COVEY_ACCUMS_OF_##n                                                               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),                               \
                 "r"(static_cast<int>(keep_accum)), "n"(B_K_MAJOR ? 0 : 1))
#define COVEY_WGMMA_FROM_REGISTERS(n, ...)                                                         \
  if constexpr (N == (n) && is_f16<Element>) COVEY_WGMMA_FROM_REGISTERS_OF("f16", n, __VA_ARGS__); \
  if constexpr (N == (n) && !is_f16<Element>) COVEY_WGMMA_FROM_REGISTERS_OF("bf16", n, __VA_ARGS__)

/* The same, where a is in registers, in mma.sync's layout. */
template <class Element, int N, bool B_K_MAJOR>
DEVICE void wgmma_from_registers(f32 *accum, const uint32_t (&a)[4], uint64_t b, bool keep_accum) {
  static_assert(is_half<Element> && N % 16 == 0 && N > 0 && (N <= 128 || N == 256));
  COVEY_WGMMA_FROM_REGISTERS(16, "%8, %9, %10, %11", 12, 13, 14);
  COVEY_WGMMA_FROM_REGISTERS(32, "%16, %17, %18, %19", 20, 21, 22);
  COVEY_WGMMA_FROM_REGISTERS(48, "%24, %25, %26, %27", 28, 29, 30);
  COVEY_WGMMA_FROM_REGISTERS(64, "%32, %33, %34, %35", 36, 37, 38);
  COVEY_WGMMA_FROM_REGISTERS(80, "%40, %41, %42, %43", 44, 45, 46);
  COVEY_WGMMA_FROM_REGISTERS(96, "%48, %49, %50, %51", 52, 53, 54);
  COVEY_WGMMA_FROM_REGISTERS(112, "%56, %57, %58, %59", 60, 61, 62);
  COVEY_WGMMA_FROM_REGISTERS(128, "%64, %65, %66, %67", 68, 69, 70);
  COVEY_WGMMA_FROM_REGISTERS(256, "%128, %129, %130, %131", 132, 133, 134);
}

/* The same for 128 columns and 32 of K in e4m3, from shared memory. Both operands are K-major. */
DEVICE void wgmma_e4m3(f32 *accum, uint64_t a, uint64_t b, bool keep_accum) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %66, 0;"
               "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3"
               " {" COVEY_NAMES_128 "}, %64, %65, p, 1, 1; }"
               : COVEY_ACCUMS_OF_128
               : "l"(a), "l"(b), "r"(static_cast<int>(keep_accum)));
}

/* Starts accum (64 by N) = a (64 by 64) b (64 by N) + (keep_accum ? accum : 0) as one group.
 * Operands are swizzled panels of 64 by 64 in shared memory; B's follow each other. Of K, only the
 * 16s that begin below `depth` count. */
template <class Element, int N, bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void wgmma_panels(f32 *accum, uint32_t a_address, uint32_t b_address, bool keep_accum,
                         int depth = 64) {
  constexpr uint32_t PANEL_BYTES = 64 * 128;
  /* 16 of K is 32 bytes along a K-major line, or else 16 lines. Descriptors count 16 bytes. */
  constexpr uint64_t A_ADVANCE = A_K_MAJOR ? 2 : 128, B_ADVANCE = B_K_MAJOR ? 2 : 128;
  uint64_t a = wgmma_descriptor(a_address, PANEL_BYTES),
           b = wgmma_descriptor(b_address, PANEL_BYTES);
  if (depth > 48) {
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      wgmma<Element, N, A_K_MAJOR, B_K_MAJOR>(accum, a + slice * A_ADVANCE, b + slice * B_ADVANCE,
                                              keep_accum || slice > 0);
    }
    wgmma_commit();
    return;
  }
#pragma unroll 1
  do {
    wgmma_fence();
    wgmma<Element, N, A_K_MAJOR, B_K_MAJOR>(accum, a, b, keep_accum);
    wgmma_commit();
    a += A_ADVANCE, b += B_ADVANCE, keep_accum = true;
  } while ((depth -= 16) > 0);
}
