/* The values of an attention call's inputs. */
#include "support/attention/pages.h"
#include "support/parallel.h"

enum { BLOCK_SIDE = 64 };

static char *element_of(const matrix *x, const arena *memory, int64_t i, int64_t j) {
  return memory->before + matrix_offset(x, memory, i, j);
}

/* From -1 to 1. */
static double real_of(uint64_t bits) { return (double)(bits >> 40) * 0x1p-23 - 1; }

/* Most masks hold only 0 and 1, but any other byte shows a key too. */
static char byte_of(const matrix *x, bool is_shown, uint64_t bits) {
  static const unsigned char others[] = {1, 2, 0x80, 0xff};
  return (char)(!is_shown ? 0 : x->seed % 4 ? 1 : others[bits >> 20 & 3]);
}

/* ---- Biases and masks ------------------------------------------------------------------------ */

typedef enum score_kind { HIDDEN, PLAIN, BIASED } score_kind;

static score_kind speck(uint64_t bits) { return bits % 10 < 3 ? HIDDEN : BIASED; }

static score_kind kind_in_block(const attention *a, uint64_t seed, int64_t query, int64_t key,
                                uint64_t bits) {
  int64_t top = query / BLOCK_SIDE * BLOCK_SIDE, left = key / BLOCK_SIDE * BLOCK_SIDE;
  /* Often two by two blocks agree, so that kernels with larger tiles meet whole ones too. */
  uint64_t four = rng_at(seed, (uint64_t)(top / 128 << 32 | left / 128));
  uint64_t own = rng_at(four, (uint64_t)(top << 32 | left));
  int64_t rows = a->queries - top < BLOCK_SIDE ? a->queries - top : BLOCK_SIDE;
  int64_t cols = a->keys - left < BLOCK_SIDE ? a->keys - left : BLOCK_SIDE;
  bool is_odd_one = query - top == (own >> 8 & 1 ? rows - 1 : (int64_t)(own >> 16) % rows) &&
                    key - left == (own >> 9 & 1 ? cols - 1 : (int64_t)(own >> 40) % cols);
  switch ((four >> 60 < 8 ? four : own) % 10) {
  case 0: return is_odd_one ? PLAIN : HIDDEN;
  case 1: return is_odd_one ? HIDDEN : PLAIN;
  case 2: return is_odd_one ? BIASED : PLAIN;
  case 3: return speck(bits);
  default: return (four >> 60 < 8 ? four : own) % 2 ? HIDDEN : PLAIN;
  }
}

static score_kind kind_of(const attention *a, uint64_t seed, int64_t query, int64_t key,
                          uint64_t bits) {
  switch (a->pattern) {
  case PATTERN_SPECKS: return speck(bits);
  case PATTERN_ROWS: return rng_at(~seed, (uint64_t)query) % 4 == 0 ? HIDDEN : speck(bits);
  case PATTERN_BAND: {
    int64_t behind = query + a->keys - a->queries - key;
    return behind >= 0 && behind <= (int64_t)(seed % (uint64_t)a->keys) ? PLAIN : HIDDEN;
  }
  case PATTERN_BLOCKS: return kind_in_block(a, seed, query, key, bits);
  default: return BIASED;
  }
}

static void fill_bias_head(const attention *a, const arena *memory, int64_t head) {
  matrix x = heads_at(&a->bias, head);
  uint64_t seed = rng_at(x.seed, (uint64_t)x.origin);
  double hidden = a->hides_by_lowest ? -facts_of(x.dtype)->largest : -(double)INFINITY;
  for (int64_t query = 0; query < x.rows && (query == 0 || x.row_stride); query++) {
    for (int64_t key = 0; key < x.cols && (key == 0 || x.col_stride); key++) {
      uint64_t bits = rng_at(seed + 1, (uint64_t)(query << 32 | key));
      score_kind kind = kind_of(a, seed, query, key, bits);
      char *to = element_of(&x, memory, query, key);
      if (x.is_mask)
        *to = byte_of(&x, kind != HIDDEN, bits);
      else
        element_store(x.dtype, to, kind == HIDDEN ? hidden : kind == PLAIN ? 0 : 4 * real_of(bits));
    }
  }
}

/* Padding on either side or both; and within it no gap, many, or one that may hold whole tiles. */
static void fill_key_mask(const attention *a, const arena *memory) {
  const matrix *x = &a->key_mask;
  if (!matrix_exists(x) || a->keys == 0) return;
  rng r = {rng_at(x->seed, (uint64_t)x->origin)};
  int64_t first = rng_percent(&r, 45) ? rng_extent(&r, a->keys) : 0, end = a->keys;
  if (first < end && rng_percent(&r, 50)) end = first + rng_extent(&r, end - first);
  if (rng_percent(&r, 5)) end = first;
  int64_t gaps = rng_between(&r, 0, 4);
  int64_t gap_first = rng_between(&r, first, end), gap_end = rng_between(&r, gap_first, end);
  for (int64_t key = 0; key < a->keys; key++) {
    uint64_t bits = rng_next(&r);
    bool is_in_gap =
        gaps == 0 ? speck(bits) == HIDDEN : gaps == 1 && gap_first <= key && key < gap_end;
    *element_of(x, memory, 0, key) = byte_of(x, first <= key && key < end && !is_in_gap, bits);
  }
}

static double sink_of(uint64_t bits) {
  return bits % 12 == 0 ? -(double)INFINITY : (bits % 12 == 1 ? 40 : 5) * real_of(bits);
}

static double slope_of(uint64_t bits) {
  if (bits % 16 < 2) return bits % 16 ? -0x1p-8 : 0;
  return exp2(-4.5 + 4 * real_of(bits));
}

static void fill_each_head(const matrix *x, const arena *memory, double (*value_of)(uint64_t)) {
  for (int64_t head = 0; matrix_exists(x) && head < x->cols; head++) {
    uint64_t bits = rng_at(x->seed, (uint64_t)matrix_offset(x, memory, 0, head));
    element_store(x->dtype, element_of(x, memory, 0, head), value_of(bits));
  }
}

static void fill_scores(const attention_call *call) {
  const arena *memory = call->memory;
  if (call->form == FORM_PACKED) fill_each_head(&call->whole.sinks, memory, sink_of);
  for (const attention *a = call->members; a < call->members + call->count; a++) {
    fill_each_head(&a->sinks, memory, sink_of);
    fill_each_head(&a->slopes, memory, slope_of);
    fill_key_mask(a, memory);
    bool is_filled = call->form == FORM_BATCHED && a->number > 0 && !a->bias.members.stride;
    if (is_filled || !matrix_exists(&a->bias.first)) continue;
    for (int64_t head = 0; head < a->heads && (head == 0 || a->bias.head_stride); head++)
      fill_bias_head(a, memory, head);
  }
}

/* ---- q, k, v and d_out ----------------------------------------------------------------------- */

typedef struct filling {
  const attention_call *call;
  int64_t shares; /* Tasks for each member, so that a few long ones keep all cores busy. */
} filling;

static void fill_tokens(const heads_array *x, const arena *memory, int64_t first, int64_t end) {
  heads_array part = heads_slice(*x, first, end);
  for (int64_t head = 0; head < part.heads; head++) {
    matrix one = heads_at(&part, head);
    matrix_fill(&one, memory);
  }
}

static void fill_share_of(const filling *job, int64_t share, const heads_array *x, int64_t first,
                          int64_t end) {
  fill_tokens(x, job->call->memory, first + (end - first) * share / job->shares,
              first + (end - first) * (share + 1) / job->shares);
}

static void fill_keys(const filling *job, int64_t share, const attention *a, const heads_array *x,
                      bool skips_gaps) {
  const arena *memory = job->call->memory;
  int64_t first = 0, end = a->keys;
  while (first < end && !attention_shows_key(a, memory, first)) first++;
  while (first < end && !attention_shows_key(a, memory, end - 1)) end--;
  for (int64_t key = first; skips_gaps && key < end; key++) {
    if (attention_shows_key(a, memory, key)) continue;
    if (first < key) fill_share_of(job, share, x, first, key);
    first = key + 1;
  }
  fill_share_of(job, share, x, first, end);
}

static void fill_share(void *argument, int64_t task) {
  const filling *job = argument;
  const attention_call *call = job->call;
  int64_t member = task / job->shares, share = task % job->shares;
  if (member == call->nan_member) return;
  const attention *a = &call->members[member];
  if (share == 0) matrix_fill(&a->d_lse, call->memory);
  fill_share_of(job, share, &a->d_out, 0, a->d_out.first.rows);
  if (member >= call->count) return;
  fill_share_of(job, share, &a->q, 0, a->queries);
  fill_keys(job, share, a, &a->k, call->has_nan_k_in_gaps);
  fill_keys(job, share, a, &a->v, call->has_nan_v_in_gaps);
}

void attention_fill(const attention_call *call) {
  fill_scores(call);
  filling job = {call, call->count < 16 && call->memory->bytes > 1 << 18 ? 8 : 1};
  /* d_sinks sums over the queries outside a packed batch's sequences too. */
  int64_t members = matrix_exists(&call->whole.d_sinks) ? call->member_count : call->count;
  parallel_for(members * job.shares, fill_share, &job);
  if (call->pages.size) pages_fill(call);
}
