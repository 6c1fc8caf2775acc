/* Hopper's instructions that cuda::ptx lacks. */
#pragma once

#include "kernels/ptx.cuh"

/* True in one lane. Unlike a test of the lane, it lets ptxas issue TMA without a loop over lanes.
 */
DEVICE bool elect_one_lane() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

DEVICE void prefetch_tensor_map(const void *map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving reads of the sums above the wait that makes them valid. */
template <int COUNT>
DEVICE void pin_registers(f32 *sums) {
#pragma unroll
  for (int at = 0; at < COUNT; ++at) asm volatile("" : "+f"(sums[at])::"memory");
}

/* Describes 128-byte lines under the 128-byte swizzle, in groups of eight lines that follow each
 * other. `panel_bytes` parts an M- or N-major operand's runs of 64; a K-major one ignores it. */
DEVICE uint64_t wgmma_descriptor(uint32_t address, uint32_t panel_bytes) {
  constexpr uint64_t group_bytes = 8 * UINT64_C(128), swizzle_128 = 1;
  const uint32_t low = (address & 0x3FFFF) >> 4 | (panel_bytes >> 4) << 16;
  return low | (group_bytes >> 4) << 32 | swizzle_128 << 62;
}

#define COVEY_NAMES_0                                                                              \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                                         \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define COVEY_NAMES_1                                                                              \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"                              \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define COVEY_NAMES_2                                                                              \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"                              \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define COVEY_NAMES_3                                                                              \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,"                  \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define COVEY_SUMS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define COVEY_SUMS_16(i)                                                                           \
  COVEY_SUMS_4(i), COVEY_SUMS_4((i) + 4), COVEY_SUMS_4((i) + 8), COVEY_SUMS_4((i) + 12)
#define COVEY_SUMS_32(i) COVEY_SUMS_16(i), COVEY_SUMS_16((i) + 16)

/* `descriptors`, `keep` and `majors` name the operands that follow the sums. */
#define COVEY_WGMMA_OF(type, n, names, descriptors, keep, majors, ...)                             \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " keep ", 0;"                                       \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" names          \
               "}, " descriptors ", p, 1, 1, " majors "; }"                                        \
               : __VA_ARGS__                                                                       \
               : "l"(a), "l"(b), "r"(static_cast<int>(keep_sums)), "n"(A_K_MAJOR ? 0 : 1),         \
                 "n"(B_K_MAJOR ? 0 : 1))
#define COVEY_WGMMA(...)                                                                           \
  if constexpr (is_f16<Element>) {                                                                 \
    COVEY_WGMMA_OF("f16", __VA_ARGS__);                                                            \
  } else {                                                                                         \
    COVEY_WGMMA_OF("bf16", __VA_ARGS__);                                                           \
  }

/* sums (64 by N) = a (64 by 16) b (16 by N) + (keep_sums ? sums : 0), by a whole warpgroup. */
template <class Element, int N, bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void wgmma(f32 *sums, uint64_t a, uint64_t b, bool keep_sums) {
  if constexpr (N == 64) {
    COVEY_WGMMA(64, COVEY_NAMES_0, "%32, %33", "%34", "%35, %36", COVEY_SUMS_32(0))
  } else if constexpr (N == 128) {
    COVEY_WGMMA(128, COVEY_NAMES_0 COVEY_NAMES_1, "%64, %65", "%66", "%67, %68", COVEY_SUMS_32(0),
                COVEY_SUMS_32(32))
  } else if constexpr (N == 192) {
    COVEY_WGMMA(192, COVEY_NAMES_0 COVEY_NAMES_1 COVEY_NAMES_2, "%96, %97", "%98", "%99, %100",
                COVEY_SUMS_32(0), COVEY_SUMS_32(32), COVEY_SUMS_32(64))
  } else {
    static_assert(N == 256);
    COVEY_WGMMA(256, COVEY_NAMES_0 COVEY_NAMES_1 COVEY_NAMES_2 COVEY_NAMES_3, "%128, %129", "%130",
                "%131, %132", COVEY_SUMS_32(0), COVEY_SUMS_32(32), COVEY_SUMS_32(64),
                COVEY_SUMS_32(96))
  }
}

/* Starts sums (64 by N) = a (64 by 64) b (64 by N) + (keep_sums ? sums : 0) as one group. Operands
 * are swizzled panels of 64 by 64 in shared memory; B's follow each other. */
template <class Element, int N, bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void wgmma_panels(f32 *sums, uint32_t a_address, uint32_t b_address, bool keep_sums) {
  constexpr uint32_t PANEL_BYTES = 64 * 128;
  /* 16 of K is 32 bytes along a K-major line, or else 16 lines. Descriptors count 16 bytes. */
  constexpr uint64_t A_ADVANCE = A_K_MAJOR ? 2 : 128, B_ADVANCE = B_K_MAJOR ? 2 : 128;
  const uint64_t a = wgmma_descriptor(a_address, PANEL_BYTES),
                 b = wgmma_descriptor(b_address, PANEL_BYTES);
  wgmma_fence();
#pragma unroll
  for (int slice = 0; slice < 4; ++slice) {
    wgmma<Element, N, A_K_MAJOR, B_K_MAJOR>(sums, a + slice * A_ADVANCE, b + slice * B_ADVANCE,
                                            keep_sums || slice > 0);
  }
  wgmma_commit();
}
