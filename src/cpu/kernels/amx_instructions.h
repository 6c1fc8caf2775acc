/* Intel's tile instructions. Tiles are named by constants from 0 to 7, and pitches count bytes.
 *
 * GCC's intrinsics do not tell the compiler what memory they read, so it may drop or delay the
 * stores before them. */
#ifndef COVEY_CPU_KERNELS_AMX_INSTRUCTIONS_H
#define COVEY_CPU_KERNELS_AMX_INSTRUCTIONS_H

#define TILE_CONFIGURE(config) __asm__ volatile("ldtilecfg (%0)" : : "r"(config) : "memory")
#define TILE_SAVE_CONFIG(config) __asm__ volatile("sttilecfg %0" : "=m"(*(config)))
#define TILE_RELEASE() __asm__ volatile("tilerelease")
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm%c0" : : "i"(tile))

#define TILE_AND_MEMORY(tile, address, pitch) "i"(tile), "r"(address), "r"((int64_t)(pitch))
#define TILE_LOAD(...)                                                                             \
  __asm__ volatile("tileloadd (%1,%2,1), %%tmm%c0" : : TILE_AND_MEMORY(__VA_ARGS__) : "memory")
#define TILE_STORE(...)                                                                            \
  __asm__ volatile("tilestored %%tmm%c0, (%1,%2,1)" : : TILE_AND_MEMORY(__VA_ARGS__) : "memory")
/* A load of what should not push other lines out of the L1 cache. */
#define TILE_STREAM(...)                                                                           \
  __asm__ volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" : : TILE_AND_MEMORY(__VA_ARGS__) : "memory")

/* sums += a b, by TDPBF16PS or TDPFP16PS. They differ only in the prefix that their third byte
 * implies, and are spelled out since few assemblers know the second. */
#define TILE_MULTIPLY(dtype, sums, a, b)                                                           \
  __asm__ volatile(".byte 0xC4, 0xE2, %c0, 0x5C, %c1"                                              \
                   :                                                                               \
                   : "i"((15 - (b)) << 3 | ((dtype) == COVEY_F16 ? 3 : 2)),                        \
                     "i"(0xC0 | (sums) << 3 | (a)))

#endif
