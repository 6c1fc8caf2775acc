/* How the CPU applies a covey_scores, to a vector of one row's products at a time. */
#ifndef COVEY_CPU_KERNELS_SCORES_H
#define COVEY_CPU_KERNELS_SCORES_H

#include <stdlib.h>

#include "cpu/kernels/exponential.h"
#include "cpu/kernels/pack.h"

/* A row's changes, as a number for each key. */
typedef struct changes_room {
  real addends[COVEY_CPU_BLOCK_KEYS + LANES]; /* -infinity hides the key. */
  real gains[COVEY_CPU_BLOCK_KEYS + LANES];   /* Dropout's factors. */
} changes_room;

/* A row's settings, in the kernels' own types. */
typedef struct scoring {
  int first, end; /* The keys that are seen, within the block. */
  real scale, factor, softcap;
  const real *addends, *gains; /* Each may be null. */
} scoring;

/* -infinity would hide a key that a finite bias does not. */
INLINE real narrowed(double x) { return REAL_BITS == 64 ? (real)x : covey_finite_float(x); }

INLINE void hide(const uint8_t *restrict shown, int64_t stride, int keys, real *restrict addends) {
  for (int key = 0; key < keys; ++key)
    addends[key] = shown[key * stride] ? addends[key] : -INFINITY;
}

static void find_addends(const covey_cpu_score_changes *changes, int keys, real *addends) {
  const covey_cpu_matrix bias = changes->bias;
  const bool is_mask = bias.dtype == COVEY_DTYPE_DEFAULT;
  if (bias.data && !is_mask && covey_accumulator_dtype(bias.dtype) == REAL_DTYPE) {
    pack(&bias, 1, keys, addends, 0);
  } else {
    for (int key = 0; key < keys; key += LANES) store(addends + key, splat(0));
    for (int key = 0; bias.data && !is_mask && key < keys; ++key)
      addends[key] = narrowed(covey_load_element(bias.data, key * bias.col_stride, bias.dtype));
  }
  if (changes->slope != 0) {
    const real slope = (real)changes->slope;
    for (int32_t key = 0, place = changes->place; key < keys; ++key)
      addends[key] -= slope * (real)abs(place - key);
  }
  if (bias.data && is_mask && bias.col_stride == 1) {
    hide((const uint8_t *)bias.data, 1, keys, addends);
  } else if (bias.data && is_mask) {
    hide((const uint8_t *)bias.data, bias.col_stride, keys, addends);
  }
  if (changes->shown) hide(changes->shown, 1, keys, addends);
}

static void find_gains(const covey_cpu_score_row *row, real *restrict gains) {
  const uint32_t threshold = row->scores->dropout.threshold, query = row->changes->query_word;
  const uint32_t *key_words = row->changes->key_words;
  const real gain = (real)row->scores->dropout.gain;
  const int keys = row->keys;
  store(gains + keys, splat(0));
  for (int key = 0; key < keys; ++key)
    gains[key] = covey_dropout_keeps(threshold, query, key_words[key]) ? gain : 0;
}

/* `room` is null for a row with no changes, which then leaves no test of them in a loop. */
INLINE scoring scoring_of(const covey_cpu_score_row *row, changes_room *room) {
  const int first = covey_clamped(row->seen.first, row->keys),
            end = covey_clamped(row->seen.end, row->keys);
  const double softcap = row->scores->softcap;
  scoring how = {.first = first,
                 .end = end < first ? first : end,
                 .scale = (real)row->scale,
                 .factor = (real)(softcap > 0 ? row->scale / softcap : row->scale),
                 .softcap = (real)softcap};
  if (!room) return how;
  const covey_cpu_score_changes *changes = row->changes;
  if (changes->bias.data || changes->shown || changes->slope != 0) {
    find_addends(changes, row->keys, room->addends);
    how.addends = room->addends;
  }
  if (changes->key_words) {
    find_gains(row, room->gains);
    how.gains = room->gains;
  }
  return how;
}

/* x for those of the keys from `key` on that are seen. */
INLINE vector where_seen(scoring how, int key, vector x, real otherwise) {
  if (how.addends) x = choose((words)(load(how.addends + key) == -INFINITY), splat(otherwise), x);
  if (key >= how.first && key + LANES <= how.end) return x;
  const words seen =
      (words)(lane_numbers() + (word)(key - how.first) < (word)(how.end - how.first));
  return choose(seen, x, splat(otherwise));
}

typedef struct scored {
  vector score;
  vector slope; /* The score's derivative by its product. */
} scored;

/* Both passes call this, so they round a score alike. It hides no key. */
INLINE scored score_products(scoring how, int key, vector products) {
  scored result = {products * how.factor, splat(how.scale)};
  if (how.softcap > 0) {
    const vector saturation = tanh_of(result.score);
    result.score = saturation * how.softcap;
    result.slope *= (1 - saturation) * (1 + saturation);
  }
  if (how.addends) result.score += load(how.addends + key);
  return result;
}

INLINE vector after_dropout(scoring how, int key, vector x) {
  return how.gains ? x * load(how.gains + key) : x;
}

#endif
