/* Random attention calls. */
#ifndef TESTS_ATTENTION_DRAW_H
#define TESTS_ATTENTION_DRAW_H

#include "support/attention/call.h"
#include "support/range.h"

typedef struct attention_shape {
  const char *name;
  range members, queries, keys;
  int short_percent; /* Of the members have at most 6 queries and 6 keys. */
  /* Roughly the most elements of q, and of k. With kv_heads = 0, heads and dims are drawn freely
   * and queries are cut down to fit; else dims are. */
  int64_t elements, kv_heads;
} attention_shape;

/* What each call has, beside what chance gives it. */
typedef enum bias_focus {
  FOCUS_NONE,
  FOCUS_GRADIENT, /* A bias that is no mask, and in the backward pass its gradient. */
  FOCUS_BLOCKS    /* A bias or mask that hides whole blocks. */
} bias_focus;

/* What a kernel takes when it is forced. */
typedef struct kernel_reach {
  const char *kernel; /* Null lets covey choose. */
  covey_dtype dtype;
  range dims;
  int64_t most_v_dim;
  bool needs_alignment;
  int changed_percent; /* Of the calls have a bias, ALiBi or dropout. */
  bias_focus focus;
  bool is_paged; /* For a packed batch's forward pass. */
} kernel_reach;

/* The changed_percent of a fast kernel that leaves such calls to its twin. */
enum { RARELY_CHANGED = 10 };

/* Found by asking the library to explain problems. */
kernel_reach attention_reach(arena *memory, covey_dtype dtype, const char *kernel);

/* A committed call, most of which is within the kernel's reach. */
attention_call attention_draw(arena *memory, rng *r, const attention_shape *shape,
                              attention_pass pass, attention_form form, const kernel_reach *reach);

/* A shape with this many queries or keys has long sums. Its q, v and d_out are positive, and no
 * mask shortens the sums. */
enum { LEAST_LONG_SIDE = 10000 };

#endif
