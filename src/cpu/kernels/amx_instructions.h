/* Intel's tile instructions. Tiles are named by constants from 0 to 7, and pitches count bytes.
 *
 * GCC's intrinsics do not tell the compiler what memory they read, so it may drop or delay the
 * stores before them. */
#ifndef COVEY_CPU_KERNELS_AMX_INSTRUCTIONS_H
#define COVEY_CPU_KERNELS_AMX_INSTRUCTIONS_H

#define TILE_CONFIGURE(config) __asm__ volatile("ldtilecfg (%0)" : : "r"(config) : "memory")
#define TILE_RELEASE() __asm__ volatile("tilerelease")
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm%c0" : : "i"(tile))

#define TILE_MOVE(text, tile, address, pitch)                                                      \
  __asm__ volatile(text : : "i"(tile), "r"(address), "r"((int64_t)(pitch)) : "memory")
#define TILE_LOAD(tile, from, pitch) TILE_MOVE("tileloadd (%1,%2,1), %%tmm%c0", tile, from, pitch)
#define TILE_STORE(tile, to, pitch) TILE_MOVE("tilestored %%tmm%c0, (%1,%2,1)", tile, to, pitch)
/* For what should not push other lines out of the L1 cache. */
#define TILE_STREAM(tile, from, pitch)                                                             \
  TILE_MOVE("tileloaddt1 (%1,%2,1), %%tmm%c0", tile, from, pitch)

/* sums += a b, by TDPBF16PS or TDPFP16PS. They differ only in the prefix that their third byte
 * implies, and are spelled out since few assemblers know the second. */
#define TILE_MULTIPLY(dtype, sums, a, b)                                                           \
  __asm__ volatile(".byte 0xC4, 0xE2, %c0, 0x5C, %c1"                                              \
                   :                                                                               \
                   : "i"((15 - (b)) << 3 | ((dtype) == COVEY_F16 ? 3 : 2)),                        \
                     "i"(0xC0 | (sums) << 3 | (a)))

#endif
