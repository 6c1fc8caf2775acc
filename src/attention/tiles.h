/* Attention's tiles, and how each cuts up the work of each pass. Shared by host and device. */
#ifndef COVEY_ATTENTION_TILES_H
#define COVEY_ATTENTION_TILES_H

/* How a kernel cuts up its work, and what it needs for that. */
typedef struct covey_attention_shape {
  int dim, v_dim; /* The most that it takes. */
  int bands;      /* Of a tile. */
  int keys;       /* Of a step. */
  int stages;     /* Each holds one of a step's two operands. */
  int buffers;    /* For rows. With more, a tile's rows arrive while earlier tiles run. */
  int threads, shared_bytes;
  int blocks_per_multiprocessor;
} covey_attention_shape;

/* clang-format off */

/* A pass's fields from `bands` on. A block of an sm90 kernel is alone on its multiprocessor, or one
 * of a pair. Its stages and buffers are as many as fit, and beside a bias fewer do. */
#define COVEY_ALONE(bands, keys, stages, buffers) \
  bands, keys, stages, buffers, (bands) == 3 ? 512 : 384, 227 * 1024, 1
#define COVEY_PAIRED(stages, shared_kb) 2, 64, stages, 2, 320, (shared_kb) * 1024, 2
#define COVEY_SMALL(shared_kb) 1, 64, 0, 0, 128, (shared_kb) * 1024, 2
#define COVEY_NEVER 0, 0, 0, 0, 0, 0, 0

/* X(enumerator, public name, most dim, most v_dim, forward, d_q, d_k and d_v, all three at once).
 * Each kind runs from wide to narrow, and a problem gets the last that takes it.
 *
 * Longer steps spread a step's fixed cost, and read shared memory less, so they are as long as the
 * registers allow. At dim 64 the exponentials take as long as the products. There, four warpgroups
 * on a multiprocessor hide each other's starts and ends on short sequences. Above dim 128 a
 * warpgroup cannot hold both d_k and d_v, so two share one band. The score_mod tiles also have a
 * bias, ALiBi and dropout. The lean one lacks the registers for a bias that TMA cannot load. The
 * decode kernel's steps follow the dims. */
#define COVEY_ATTENTION_TILES(X) \
  X(COVEY_SM90_256,          "hopper_256",           256, 256, COVEY_ALONE(2, 80, 4, 1),  COVEY_ALONE(2, 48, 4, 1),  COVEY_ALONE(1, 64, 4, 1),  COVEY_NEVER)               \
  X(COVEY_SM90_192,          "hopper_192",           192, 192, COVEY_ALONE(2, 112, 4, 1), COVEY_ALONE(2, 64, 4, 1),  COVEY_ALONE(1, 96, 4, 1),  COVEY_NEVER)               \
  X(COVEY_SM90_192_128,      "hopper_192_128",       192, 128, COVEY_ALONE(2, 128, 3, 1), COVEY_ALONE(2, 64, 4, 1),  COVEY_ALONE(1, 96, 4, 1),  COVEY_NEVER)               \
  X(COVEY_SM90_128,          "hopper_128",           128, 128, COVEY_ALONE(2, 128, 5, 2), COVEY_ALONE(2, 64, 6, 2),  COVEY_ALONE(2, 64, 6, 2),  COVEY_ALONE(2, 64, 4, 1))  \
  X(COVEY_SM90_96,           "hopper_96",            96,  96,  COVEY_ALONE(2, 128, 5, 2), COVEY_ALONE(2, 64, 6, 2),  COVEY_ALONE(2, 64, 6, 2),  COVEY_ALONE(2, 64, 6, 1))  \
  X(COVEY_SM90_64,           "hopper_64",            64,  64,  COVEY_PAIRED(8, 99),       COVEY_ALONE(2, 64, 10, 4), COVEY_ALONE(2, 64, 10, 4), COVEY_NEVER)               \
  X(COVEY_SM90_64_LONG,      "hopper_64_long",       64,  64,  COVEY_ALONE(3, 96, 8, 2),  COVEY_ALONE(2, 128, 8, 2), COVEY_ALONE(2, 128, 6, 2), COVEY_ALONE(2, 128, 4, 2)) \
  X(COVEY_SCORE_MOD_256,     "hopper_256_score_mod", 256, 256, COVEY_ALONE(2, 64, 4, 1),  COVEY_ALONE(2, 32, 4, 1),  COVEY_ALONE(2, 32, 4, 1),  COVEY_NEVER)               \
  X(COVEY_SCORE_MOD_128,     "hopper_128_score_mod", 128, 128, COVEY_ALONE(2, 128, 4, 2), COVEY_ALONE(2, 64, 6, 1),  COVEY_ALONE(2, 32, 6, 2),  COVEY_NEVER)               \
  X(COVEY_SCORE_MOD_64,      "hopper_64_score_mod",  64,  64,  COVEY_ALONE(2, 128, 5, 2), COVEY_ALONE(2, 64, 6, 4),  COVEY_ALONE(2, 64, 6, 4),  COVEY_ALONE(2, 64, 6, 2))  \
  X(COVEY_LEAN_MOD_64,       "hopper_64_lean_mod",   64,  64,  COVEY_PAIRED(5, 112),      COVEY_NEVER,               COVEY_NEVER,               COVEY_NEVER)               \
  X(COVEY_GENERIC_ATTENTION, "general",              512, 512, COVEY_SMALL(64),           COVEY_SMALL(96),           COVEY_SMALL(96),           COVEY_NEVER)               \
  X(COVEY_DECODE,            "decode",               512, 512, COVEY_SMALL(96),           COVEY_NEVER,               COVEY_NEVER,               COVEY_NEVER)

/* clang-format on */

#endif
