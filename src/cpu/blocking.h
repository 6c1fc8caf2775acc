/* The sizes in which work is cut. A build may set each with -D. */
#ifndef COVEY_CPU_BLOCKING_H
#define COVEY_CPU_BLOCKING_H

/* A product's largest tile, and the bytes of K in one slab of it. Larger ones fetch and pack each
 * input less often, but two slabs and the tile's sums should fit the L2 cache. */
#ifndef COVEY_CPU_TILE_ROWS
#define COVEY_CPU_TILE_ROWS 192
#endif
#ifndef COVEY_CPU_TILE_COLS
#define COVEY_CPU_TILE_COLS 512
#endif
#ifndef COVEY_CPU_SLAB_BYTES
#define COVEY_CPU_SLAB_BYTES 640
#endif

/* A K of up to this length is one slab in any dtype. That saves a pass over the sums, and its panel
 * still fits the L1 cache. */
#ifndef COVEY_CPU_WHOLE_DEPTH
#define COVEY_CPU_WHOLE_DEPTH 128
#endif

/* A tile's columns and a slab's depth where vectors hold pairs. Twice the speed leaves half the
 * time to fetch a slab, so less should be evicted from the L2 cache meanwhile. */
#ifndef COVEY_CPU_PAIR_COLS
#define COVEY_CPU_PAIR_COLS 256
#endif
#ifndef COVEY_CPU_PAIR_DEPTH
#define COVEY_CPU_PAIR_DEPTH 256
#endif

/* The same with AMX, and its rows. A taller tile packs B less often. A deeper slab passes over the
 * sums less often, but its panel should fit the L1 cache. */
#ifndef COVEY_CPU_AMX_ROWS
#define COVEY_CPU_AMX_ROWS 384
#endif
#ifndef COVEY_CPU_AMX_COLS
#define COVEY_CPU_AMX_COLS 256
#endif
#ifndef COVEY_CPU_AMX_DEPTH
#define COVEY_CPU_AMX_DEPTH 512
#endif

/* Rows further apart than this many bytes crowd into few cache sets, and are worth packing. */
#ifndef COVEY_CPU_CROWDED_PITCH
#define COVEY_CPU_CROWDED_PITCH 2048
#endif

/* Prefetches in each step through K. More keep up with smaller problems, and take load slots. */
#ifndef COVEY_CPU_PREFETCHES
#define COVEY_CPU_PREFETCHES 1
#endif
/* log2 of the fewest bytes that a step moves them on. Less is smoother, and repeats more lines. */
#ifndef COVEY_CPU_LEAST_PACE
#define COVEY_CPU_LEAST_PACE 4
#endif

/* Steps by which a block fetches its panel ahead into the L1 cache, at the price of load slots.
 * 0 leaves that to the processor. */
#ifndef COVEY_CPU_PANEL_LEAD
#define COVEY_CPU_PANEL_LEAD 0
#endif

/* A claim, and a tile, is at most this fraction of a worker's even share of what is left. Finer
 * ones end more evenly; coarser ones contend less, and reuse more. */
#ifndef COVEY_CPU_CLAIMS_IN_SHARE
#define COVEY_CPU_CLAIMS_IN_SHARE 3
#endif
#ifndef COVEY_CPU_TILES_IN_SHARE
#define COVEY_CPU_TILES_IN_SHARE 2
#endif

/* Attention's rows in a tile, and keys in a block. More rows pack the keys less often, and more
 * keys shorten the softmax; fewer of either waste less beside a mask. */
#ifndef COVEY_CPU_QUERY_ROWS
#define COVEY_CPU_QUERY_ROWS 192
#endif
#ifndef COVEY_CPU_BLOCK_KEYS
#define COVEY_CPU_BLOCK_KEYS 256
#endif

/* Runs that a running sum takes before it is carried. Fewer round less, and take more passes. */
#ifndef COVEY_CPU_RUNS_IN_CARRY
#define COVEY_CPU_RUNS_IN_CARRY 32
#endif

/* The most bytes of partial sums that a product's parts of K have in all. With more, larger outputs
 * get more parts. */
#ifndef COVEY_CPU_PARTIAL_BYTES
#define COVEY_CPU_PARTIAL_BYTES (1 << 20)
#endif

enum {
  COVEY_CPU_LINE = 64,         /* Bytes in a cache line, and in the widest vector. */
  COVEY_CPU_PANEL_BYTES = 256, /* The widest kernel's share of a row of B. */
  COVEY_CPU_THIN_ROWS = 8,     /* With no more, a product takes as long as reading B does. */
  COVEY_CPU_LEAST_PAIRED = 16, /* With a shorter K, making pairs takes longer than it saves. */
  COVEY_CPU_THIN_SIDE = 4096,  /* The most columns, and the greatest depth, of a thin slab. */
  COVEY_CPU_LEAST_LEAD = 4096, /* The fewest bytes that a thin product prefetches ahead. */
  COVEY_CPU_LEAST_RUN = 16, /* The fewest neighbours that share a scale, if vectors decode them. */
  COVEY_CPU_DECODED_UNIT = 128, /* The 4-bit elements in the widest vector. */
  COVEY_CPU_SCALED_COLS = 16, /* Their scales are converted together, well before they are read. */
  COVEY_CPU_SPAN_KEYS = 512,  /* Keys whose gradients are summed at once. */
  COVEY_CPU_HEAD_BYTES = 2048 /* A head whose sums take more has half the rows and span. */
};

#endif
