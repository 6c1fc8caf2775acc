#include "cpu/attention_block.h"

#include "cpu/element.h"

/* One row's bias or mask, from `key` on. There must be one. */
static covey_cpu_matrix bias_of(const covey_cpu_rows *rows, int row, int32_t key) {
  const covey_scores_input bias = rows->sequence->problem->bias;
  const covey_dtype dtype = rows->sequence->call->scores.bias_dtype;
  const int64_t at = covey_cpu_head_of(rows, row) * bias.head_stride +
                     covey_cpu_query_of(rows, row) * bias.query_stride + key * bias.key_stride;
  const int64_t size = dtype == COVEY_DTYPE_DEFAULT ? 1 : covey_dtype_size(dtype);
  return (covey_cpu_matrix){(char *)bias.data + at * size, 0, bias.key_stride, dtype};
}

/* ---- The keys that some row sees ------------------------------------------------------------- */

/* With no conversion, so that the loops become vector code. */
#define MARK_UNLIKE(type, hidden)                                                                  \
  for (int at = 0; at < count; ++at) shown[at] |= ((const type *)x.data)[at * stride] != (hidden)

__attribute__((always_inline)) static inline void mark_shown(covey_cpu_matrix x, int64_t stride,
                                                             int count, uint8_t *restrict shown) {
  switch (x.dtype) {
  case COVEY_DTYPE_DEFAULT: MARK_UNLIKE(uint8_t, 0); break;
  case COVEY_F16: MARK_UNLIKE(uint16_t, covey_f16_of_float(-INFINITY)); break;
  case COVEY_BF16: MARK_UNLIKE(uint16_t, covey_bf16_of_float(-INFINITY)); break;
  case COVEY_F32: MARK_UNLIKE(float, -INFINITY); break;
  case COVEY_F64: MARK_UNLIKE(double, -INFINITY); break;
  }
}

/* The last row comes first, since under a causal mask it settles the most keys. */
static void scan_bias(const covey_cpu_rows *rows, covey_cpu_span keys, uint8_t *shown) {
  const size_t count = (size_t)(keys.end - keys.first);
  memset(shown, 0, count);
  for (int row = rows->count - 1; row >= 0 && memchr(shown, 0, count); --row) {
    const covey_cpu_span seen = covey_cpu_within(covey_cpu_keys_seen(rows, row), keys);
    if (seen.first == seen.end) continue;
    const covey_cpu_matrix bias = bias_of(rows, row, seen.first);
    uint8_t *marks = shown + (seen.first - keys.first);
    if (bias.col_stride == 1) {
      mark_shown(bias, 1, seen.end - seen.first, marks);
    } else {
      mark_shown(bias, bias.col_stride, seen.end - seen.first, marks);
    }
  }
}

static void scan(const covey_cpu_rows *rows, covey_cpu_span keys, uint8_t *shown) {
  const covey_cpu_sequence *s = rows->sequence;
  if (s->problem->bias.data) {
    scan_bias(rows, keys, shown);
  } else {
    memset(shown, 1, (size_t)(keys.end - keys.first));
  }
  for (int32_t key = keys.first; s->key_mask && key < keys.end; ++key)
    shown[key - keys.first] &= covey_cpu_key_mask_shows(s, key);
}

/* A key so large that its square overflows only ends its block early. */
static bool is_finite(const covey_cpu_rows *rows, int32_t key) {
  const covey_cpu_sequence *s = rows->sequence;
  const covey_attention_problem *p = s->problem;
  const covey_cpu_matrix k = covey_cpu_of_keys(s, p->k, rows->kv_head, key),
                         v = covey_cpu_of_keys(s, p->v, rows->kv_head, key);
  return isfinite(s->kernels->dot(&k, &k, (int)p->dim) + s->kernels->dot(&v, &v, (int)p->v_dim));
}

/* ---- Blocks ---------------------------------------------------------------------------------- */

static covey_cpu_span span_from(int32_t first, int32_t end) {
  return (covey_cpu_span){first, (int32_t)covey_min(first + COVEY_CPU_BLOCK_KEYS, end)};
}

static bool is_shown(const covey_cpu_block *block, int32_t key) {
  return block->shown[key - block->scanned.first];
}

/* Empty if no key is left. */
static covey_cpu_span next_shown(covey_cpu_block *block) {
  int32_t first = block->keys.end;
  for (;; ++first) {
    if (first >= block->end) return (covey_cpu_span){first, first};
    if (first == block->scanned.end) {
      block->scanned = span_from(first, block->end);
      scan(block->rows, block->scanned, block->shown);
    }
    if (is_shown(block, first)) break;
  }
  int32_t last = block->scanned.end - 1, end = first + 1;
  while (!is_shown(block, last)) --last;
  block->has_gaps = memchr(&block->shown[first - block->scanned.first], 0, (size_t)(last - first));
  if (!block->has_gaps) return (covey_cpu_span){first, last + 1};
  for (int32_t key = end; key <= last; ++key) {
    if (is_shown(block, key)) {
      end = key + 1;
    } else if (!is_finite(block->rows, key)) {
      break;
    }
  }
  return (covey_cpu_span){first, end};
}

void covey_cpu_start_blocks(covey_cpu_block *block, const covey_cpu_rows *rows,
                            covey_cpu_span keys) {
  const covey_cpu_sequence *s = rows->sequence;
  const covey_scores *scores = &s->call->scores;
  block->keys = block->scanned = (covey_cpu_span){keys.first, keys.first};
  block->number = -1;
  block->rows = rows;
  block->end = keys.end;
  block->scale = covey_scale_of(scores, s->problem->dim);
  block->has_gaps = false;
  if (scores->dropout.threshold)
    block->dropout_state = covey_dropout_state(&scores->dropout, s->number);
}

bool covey_cpu_next_block(covey_cpu_block *block) {
  const covey_cpu_sequence *s = block->rows->sequence;
  const covey_attention_problem *p = s->problem;
  const covey_cpu_span keys =
      p->bias.data || s->key_mask ? next_shown(block) : span_from(block->keys.end, block->end);
  if (keys.first >= keys.end) return false;
  block->keys = keys;
  ++block->number;
  const bool drops = s->call->scores.dropout.threshold;
  block->is_plain = !p->bias.data && !p->alibi_slopes && !drops && !block->has_gaps;
  for (int32_t key = keys.first; drops && key < keys.end; ++key) {
    block->key_words[key - keys.first] =
        covey_dropout_word(block->dropout_state, COVEY_HEAD_OF_KEYS, key);
  }
  return true;
}

const covey_cpu_score_changes *covey_cpu_changes_of(covey_cpu_block *block, int row) {
  const covey_cpu_sequence *s = block->rows->sequence;
  const covey_scores *scores = &s->call->scores;
  const int32_t query = covey_cpu_query_of(block->rows, row),
                head = covey_cpu_head_of(block->rows, row), key = block->keys.first;
  covey_cpu_score_changes *changes = &block->changes;
  *changes = (covey_cpu_score_changes){
      .place = covey_place_of(scores->mask, s->queries, s->keys, query) - key};
  if (s->problem->bias.data) changes->bias = bias_of(block->rows, row, key);
  if (s->key_mask && block->has_gaps) changes->shown = &block->shown[key - block->scanned.first];
  if (s->problem->alibi_slopes)
    changes->slope = covey_load_element(s->problem->alibi_slopes, head, scores->slopes_dtype);
  if (scores->dropout.threshold) {
    changes->query_word = covey_dropout_word(block->dropout_state, head, query);
    changes->key_words = block->key_words;
  }
  return changes;
}
