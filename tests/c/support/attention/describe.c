#include "support/attention/describe.h"

#include <inttypes.h>

enum { MOST_SHOWN = 10 };

/* As in "q(512,64,1)@2": the token, head and dim strides, and bytes past a multiple of 16. In a
 * batch the members' stride follows a semicolon. */
static void describe_heads(FILE *line, const char *role, const heads_array *x) {
  if (!matrix_exists(&x->first)) return;
  fprintf(line, " %s(%" PRId64 ",%" PRId64 ",%" PRId64, role, x->first.row_stride, x->head_stride,
          x->first.col_stride);
  if (x->members.count) fprintf(line, ";%" PRId64, x->members.stride);
  fprintf(line, ")@%" PRId64, x->first.origin % 16);
}

static void describe_matrix(FILE *line, const char *role, const matrix *x, int64_t member_stride) {
  if (!matrix_exists(x)) return;
  fprintf(line, " %s(%" PRId64 ",%" PRId64, role, x->row_stride, x->col_stride);
  if (member_stride) fprintf(line, ";%" PRId64, member_stride);
  fprintf(line, ")");
}

static void describe_dense(FILE *line, const char *role, const matrix *x, int64_t member_stride) {
  if (matrix_exists(x))
    fprintf(line, " %s(%s;%" PRId64 ")", role, facts_of(x->dtype)->name, member_stride);
}

static void describe_bias(FILE *line, const char *role, const heads_array *x) {
  if (!matrix_exists(&x->first)) return;
  fprintf(line,
          " %s(%s, head %" PRId64 ", query %" PRId64 ", key %" PRId64 ";%" PRId64 ")@%" PRId64,
          role, x->first.is_mask ? "bool" : facts_of(x->first.dtype)->name, x->head_stride,
          x->first.row_stride, x->first.col_stride, x->members.stride, x->first.origin % 16);
}

static void describe_scores(FILE *line, const attention *a) {
  static const char *const patterns[PATTERN_COUNT] = {"", "specks", "rows", "all but a band",
                                                      "blocks"};
  describe_bias(line, "BIAS", &a->bias);
  if (a->pattern != PATTERN_NONE)
    fprintf(line, " hiding %s%s", patterns[a->pattern], a->hides_by_lowest ? " by the lowest" : "");
  describe_bias(line, "D_BIAS", &a->d_bias);
  describe_dense(line, "SINKS", &a->sinks, a->strides.sinks);
  describe_dense(line, "D_SINKS", &a->d_sinks, a->strides.d_sinks);
  describe_dense(line, "ALIBI", &a->slopes, a->strides.slopes);
  describe_dense(line, "REMAINDER", &a->remainder, a->strides.remainder);
  describe_matrix(line, "KEY_MASK", &a->key_mask, 0);
  if (matrix_exists(&a->key_mask)) fprintf(line, "@%" PRId64, a->key_mask.origin % 16);
}

static void describe_layout(FILE *line, const char *kernel, const attention *a) {
  fprintf(line, " on %s, heads %" PRId64 "/%" PRId64 ", dims %" PRId64 "/%" PRId64 ",",
          kernel ? kernel : "?", a->heads, a->kv_heads, a->dim, a->v_dim);
  describe_scores(line, a);
  describe_heads(line, "q", &a->q);
  describe_heads(line, "k", &a->k);
  describe_heads(line, "v", &a->v);
  describe_heads(line, "out", &a->out);
  describe_matrix(line, "lse", &a->lse, a->strides.lse);
  describe_heads(line, "d_out", &a->d_out);
  describe_heads(line, "d_q", &a->d_q);
  describe_heads(line, "d_k", &a->d_k);
  describe_heads(line, "d_v", &a->d_v);
  describe_matrix(line, "d_lse", &a->d_lse, a->strides.d_lse);
}

static void describe_shown_keys(FILE *line, const attention *a, const arena *memory) {
  if (!matrix_exists(&a->key_mask)) return;
  int64_t first = 0, end = 0, shown = 0;
  for (int64_t key = 0; key < a->keys; key++) {
    if (!attention_shows_key(a, memory, key)) continue;
    if (shown++ == 0) first = key;
    end = key + 1;
  }
  fprintf(line, ", key_mask shows %" PRId64 " from %" PRId64 " up to %" PRId64, shown, first, end);
}

void attention_describe_member(FILE *line, const attention_call *call, int64_t member) {
  const attention *a = &call->members[member];
  fprintf(line, "%" PRId64 "x%" PRId64, a->queries, a->keys);
  if (call->form == FORM_LIST) describe_layout(line, call->kernels[member], a);
  describe_shown_keys(line, a, call->memory);
  if (member >= call->count)
    fprintf(line, ", %s the sequences", member > call->count ? "after" : "before");
}

static void describe_indices(FILE *line, const char *role, const index_array *x, int64_t count) {
  if (!x->values) return;
  fprintf(line, "; %s %s", role, x->type == COVEY_INT64 ? "i64" : "i32");
  for (int64_t i = 0; i < count; i++) {
    bool is_shown = i < MOST_SHOWN || i == count - 1;
    if (is_shown) fprintf(line, " %" PRId64, x->values[i]);
    if (!is_shown && i == MOST_SHOWN) fprintf(line, " ..");
  }
}

static void describe_pages(FILE *line, const attention_call *call) {
  const paged_keys *pages = &call->pages;
  if (!pages->size) return;
  fprintf(line, "; %" PRId64 " PAGES of %" PRId64 ", %" PRId64 " in a row%s,", pages->count,
          pages->size, pages->table.cols, pages->has_bad_entry ? ", one BAD" : "");
  describe_heads(line, "k", &pages->k);
  describe_heads(line, "v", &pages->v);
  describe_matrix(line, "table", &pages->table, 0);
  describe_indices(line, "first_slots", &pages->first_slots, call->count);
}

void attention_describe(const attention_call *call, char text[DESCRIPTION_BYTES]) {
  const covey_attention_options *options = &call->options;
  FILE *line = fmemopen(text, DESCRIPTION_BYTES, "w");
  if (!line) give_up("fmemopen failed");
  fprintf(line, "%s, %s of %" PRId64, pass_names[call->pass], form_names[call->form], call->count);
  if (options->deterministic) fprintf(line, ", deterministic");
  if (call->nan_member >= 0) fprintf(line, " (%" PRId64 " is NaN)", call->nan_member);
  if (options->causal) fprintf(line, ", causal");
  if (options->anchor == COVEY_TOP_LEFT) fprintf(line, ", top left");
  if (options->window_left || options->window_right)
    fprintf(line, ", window %" PRId64 "/%" PRId64, options->window_left, options->window_right);
  if (options->has_scale) fprintf(line, ", scale %.4g", options->scale);
  if (options->softcap > 0) fprintf(line, ", softcap %g", options->softcap);
  if (options->dropout > 0)
    fprintf(line, ", DROPOUT %g%s", options->dropout,
            options->seed_addend ? " with an addend" : "");
  if (call->has_nan_k_in_gaps && matrix_exists(&call->whole.key_mask))
    fprintf(line, ", NaN %s in gaps", call->has_nan_v_in_gaps ? "K and V" : "K");
  if (call->form != FORM_LIST) {
    fprintf(line, "; key_parts %d, %" PRId64 "x%" PRId64, call->key_parts, call->whole.queries,
            call->whole.keys);
    describe_layout(line, call->kernels[0], &call->whole);
    if (call->has_bad_indices) fprintf(line, "; BAD indices");
    describe_indices(line, "q_offsets", &call->q_offsets, call->count + 1);
    describe_indices(line, "k_offsets", &call->k_offsets, call->count + 1);
    describe_indices(line, "used_keys", &call->used_keys, call->count);
    describe_pages(line, call);
  } else if (call->count > 0) {
    fprintf(line, "; ");
    attention_describe_member(line, call, 0);
    for (int64_t i = 1; i < call->count && i < MOST_SHOWN; i++)
      fprintf(line, "; %" PRId64 "x%" PRId64, call->members[i].queries, call->members[i].keys);
  }
  fclose(line);
}
