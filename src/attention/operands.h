/* The operands of attention, in a list, packed or batched, and of its backward pass. */
#ifndef COVEY_ATTENTION_OPERANDS_H
#define COVEY_ATTENTION_OPERANDS_H

#include "core/operand.h"

enum {
  COVEY_SIDE_QUERIES,
  COVEY_SIDE_KEYS,
  COVEY_SIDE_HEADS,
  COVEY_SIDE_KV_HEADS,
  COVEY_SIDE_DIM,
  COVEY_SIDE_V_DIM,
  COVEY_SIDE_SEQUENCES,
  COVEY_SIDE_OFFSETS, /* One more than the sequences. */
  COVEY_SIDE_MEMBERS,
  COVEY_SIDE_PAGES,
  COVEY_SIDE_ENTRIES /* Of a row of the page table. */
};

/* clang-format off */
static const covey_side_row covey_attention_sides[] = {
    [COVEY_SIDE_QUERIES]   = {"queries",  "tokens", "lengths differ",          COVEY_MAX_TOKENS,   "tokens"},
    [COVEY_SIDE_KEYS]      = {"keys",     "tokens", "lengths differ",          COVEY_MAX_TOKENS,   "tokens"},
    [COVEY_SIDE_HEADS]     = {"heads",    "heads",  "numbers of heads differ", COVEY_MAX_HEADS,    "heads"},
    [COVEY_SIDE_KV_HEADS]  = {"kv_heads", "heads",  "numbers of heads differ", COVEY_MAX_HEADS,    "heads"},
    [COVEY_SIDE_DIM]       = {"dim",      "dim",    "dims differ",             COVEY_MAX_HEAD_DIM, "for a head's dim"},
    [COVEY_SIDE_V_DIM]     = {"v_dim",    "dim",    "dims differ",             COVEY_MAX_HEAD_DIM, "for a head's dim"},
    [COVEY_SIDE_SEQUENCES] = {.limit = COVEY_MAX_TOKENS},
    [COVEY_SIDE_OFFSETS]   = {.limit = COVEY_MAX_TOKENS + 1},
    [COVEY_SIDE_MEMBERS]   = {"members",  "batch",  "batch sizes differ",      COVEY_MAX_TOKENS,   "members"},
    [COVEY_SIDE_PAGES]     = {NULL,       "pages",  "numbers of pages differ", INT32_MAX,          "pages"},
    [COVEY_SIDE_ENTRIES]   = {.limit = INT32_MAX, .limit_words = "entries in a row"}};
/* clang-format on */

/* What a call does. */
enum {
  COVEY_IS_FORWARD = 1,
  COVEY_IS_BACKWARD = 2,
  COVEY_IS_PACKED = 4,
  COVEY_IS_BATCHED = 8,
  COVEY_IS_PAGED = 16
};

enum { COVEY_ATTENTION_RECORD, COVEY_GRADIENTS_RECORD, COVEY_VARLEN_RECORD, COVEY_BATCHED_RECORD };

/* In four runs: the forward pass's, the gradients, a packed batch's own, and a batch's own. In a
 * batch, those of the first two runs have the members as one more side in front. */
enum {
  COVEY_ATTENTION_Q,
  COVEY_ATTENTION_K,
  COVEY_ATTENTION_V,
  COVEY_ATTENTION_OUT,
  COVEY_ATTENTION_LSE,
  COVEY_ATTENTION_BIAS,
  COVEY_ATTENTION_SINKS,
  COVEY_ATTENTION_SLOPES,
  COVEY_ATTENTION_REMAINDER,
  COVEY_FORWARD_OPERANDS,

  COVEY_ATTENTION_D_OUT = COVEY_FORWARD_OPERANDS,
  COVEY_ATTENTION_D_LSE,
  COVEY_ATTENTION_D_Q,
  COVEY_ATTENTION_D_K,
  COVEY_ATTENTION_D_V,
  COVEY_ATTENTION_D_BIAS,
  COVEY_ATTENTION_D_SINKS,
  COVEY_BACKWARD_OPERANDS,

  COVEY_ATTENTION_Q_OFFSETS = COVEY_BACKWARD_OPERANDS,
  COVEY_ATTENTION_K_OFFSETS,
  COVEY_ATTENTION_USED_KEYS,
  COVEY_ATTENTION_FIRST_SLOTS,
  COVEY_ATTENTION_PAGE_TABLE,
  COVEY_PACKED_OPERANDS,

  COVEY_ATTENTION_KEY_MASK = COVEY_PACKED_OPERANDS,
  COVEY_ATTENTION_OPERANDS
};

static_assert(sizeof(covey_member_strides) == COVEY_BACKWARD_OPERANDS * sizeof(int64_t) &&
                  offsetof(covey_member_strides, d_out) == COVEY_FORWARD_OPERANDS * sizeof(int64_t),
              "a stride for each operand of the first two runs, in their order");

static inline int64_t covey_member_stride(const covey_member_strides *strides, int operand) {
  return ((const int64_t *)strides)[operand];
}

#define HEADS(tokens, heads, dim)                                                                  \
  COVEY_SIDES(COVEY_SIDE_##tokens, COVEY_SIDE_##heads, COVEY_SIDE_##dim)
#define LSE COVEY_SIDES(COVEY_SIDE_HEADS, COVEY_SIDE_QUERIES), .dtype = COVEY_ACCUMULATOR_DTYPE
#define SCORES HEADS(HEADS, QUERIES, KEYS), .dtype = COVEY_BIAS_DTYPE
#define EACH_HEAD(rule)                                                                            \
  COVEY_SIDES(COVEY_SIDE_HEADS), .dtype = COVEY_##rule##_DTYPE, .is_dense = true
#define PROBLEM(member) COVEY_AT(COVEY_ATTENTION_RECORD, covey_attention_problem, member)
#define GRADIENT(member) COVEY_AT(COVEY_GRADIENTS_RECORD, covey_attention_gradients, member)
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define PACKING(side, member)                                                                      \
  COVEY_SIDES(COVEY_SIDE_##side), COVEY_AT(COVEY_VARLEN_RECORD, covey_varlen_problem, member),     \
      COVEY_INDEX_TYPE_AT(covey_varlen_problem, member.type), .is_dense = true,                    \
      .readers = COVEY_IS_PACKED
/* NOLINTEND(bugprone-macro-parentheses) */
#define INPUT .readers = (COVEY_IS_FORWARD | COVEY_IS_BACKWARD)
#define OPTIONAL .optional_for = (COVEY_IS_FORWARD | COVEY_IS_BACKWARD)
#define RESULT .writers = COVEY_IS_FORWARD, .readers = COVEY_IS_BACKWARD

/* clang-format off */
static const covey_operand_row covey_attention_rows[COVEY_ATTENTION_OPERANDS] = {
    [COVEY_ATTENTION_Q]   = {{"q", "q", "Q"},      HEADS(QUERIES, HEADS, DIM),   PROBLEM(q),   INPUT},
    [COVEY_ATTENTION_K]   = {{"k", "k", "K"},      HEADS(KEYS, KV_HEADS, DIM),   PROBLEM(k),   INPUT},
    [COVEY_ATTENTION_V]   = {{"v", "v", "V"},      HEADS(KEYS, KV_HEADS, V_DIM), PROBLEM(v),   INPUT},
    [COVEY_ATTENTION_OUT] = {{"out", "out", NULL}, HEADS(QUERIES, HEADS, V_DIM), PROBLEM(out), RESULT},
    [COVEY_ATTENTION_LSE] = {{"lse", "lse", NULL}, LSE,                          PROBLEM(lse), RESULT,
                             .optional_for = COVEY_IS_FORWARD},
    [COVEY_ATTENTION_BIAS]      = {{"bias", "bias", NULL},                   SCORES,                PROBLEM(bias),          INPUT,  OPTIONAL},
    [COVEY_ATTENTION_SINKS]     = {{"sinks", "sinks", NULL},                 EACH_HEAD(SINKS),      PROBLEM(sinks),         INPUT,  OPTIONAL},
    [COVEY_ATTENTION_SLOPES]    = {{"alibi_slopes", "alibi_slopes", NULL},   EACH_HEAD(SLOPES),     PROBLEM(alibi_slopes),  INPUT,  OPTIONAL},
    [COVEY_ATTENTION_REMAINDER] = {{"lse_remainder", "lse_remainder", NULL}, LSE, .is_dense = true, PROBLEM(lse_remainder), RESULT, OPTIONAL},

    [COVEY_ATTENTION_D_OUT] = {{"d_out", "d_out", NULL}, HEADS(QUERIES, HEADS, V_DIM), GRADIENT(d_out), .readers = COVEY_IS_BACKWARD},
    [COVEY_ATTENTION_D_LSE] = {{"d_lse", "d_lse", NULL}, LSE,                          GRADIENT(d_lse), .readers = COVEY_IS_BACKWARD,
                               .optional_for = COVEY_IS_BACKWARD},
    [COVEY_ATTENTION_D_Q]   = {{"d_q", "d_q", NULL},     HEADS(QUERIES, HEADS, DIM),   GRADIENT(d_q),   .writers = COVEY_IS_BACKWARD},
    [COVEY_ATTENTION_D_K]   = {{"d_k", "d_k", NULL},     HEADS(KEYS, KV_HEADS, DIM),   GRADIENT(d_k),   .writers = COVEY_IS_BACKWARD},
    [COVEY_ATTENTION_D_V]   = {{"d_v", "d_v", NULL},     HEADS(KEYS, KV_HEADS, V_DIM), GRADIENT(d_v),   .writers = COVEY_IS_BACKWARD},
    [COVEY_ATTENTION_D_BIAS]  = {{"d_bias", "d_bias", NULL},   SCORES,                 GRADIENT(d_bias),  .writers = COVEY_IS_BACKWARD, OPTIONAL,
                                 .sums_first_side = true},
    [COVEY_ATTENTION_D_SINKS] = {{"d_sinks", "d_sinks", NULL}, EACH_HEAD(ACCUMULATOR), GRADIENT(d_sinks), .writers = COVEY_IS_BACKWARD, OPTIONAL},

    [COVEY_ATTENTION_Q_OFFSETS] = {{"q_offsets", "cu_q", NULL},      PACKING(OFFSETS, q_offsets)},
    [COVEY_ATTENTION_K_OFFSETS] = {{"k_offsets", "cu_k", NULL},      PACKING(OFFSETS, k_offsets),
                                   .optional_for = COVEY_IS_PAGED},
    [COVEY_ATTENTION_USED_KEYS] = {{"used_keys", "seqused_k", NULL}, PACKING(SEQUENCES, used_keys),
                                   .optional_for = COVEY_IS_PACKED},
    [COVEY_ATTENTION_FIRST_SLOTS] = {{"pages.first_slots", "first_slots", NULL}, PACKING(SEQUENCES, pages.first_slots),
                                     .optional_for = COVEY_IS_PACKED},
    [COVEY_ATTENTION_PAGE_TABLE]  = {{"pages.table", "page_table", NULL}, COVEY_SIDES(COVEY_SIDE_SEQUENCES, COVEY_SIDE_ENTRIES),
                                     .dtype = COVEY_INT32_INDEX, COVEY_AT(COVEY_VARLEN_RECORD, covey_varlen_problem, pages.table),
                                     .readers = COVEY_IS_PAGED},

    [COVEY_ATTENTION_KEY_MASK] = {{"key_mask", "key_mask", NULL}, COVEY_SIDES(COVEY_SIDE_MEMBERS, COVEY_SIDE_KEYS), .dtype = COVEY_BOOLEANS,
                                  COVEY_AT(COVEY_BATCHED_RECORD, covey_batched_problem, key_mask),
                                  .readers = COVEY_IS_BATCHED, .optional_for = COVEY_IS_BATCHED}};
/* clang-format on */

#undef HEADS
#undef LSE
#undef SCORES
#undef EACH_HEAD
#undef PROBLEM
#undef GRADIENT
#undef PACKING
#undef INPUT
#undef OPTIONAL
#undef RESULT

COVEY_DEFINE_OPERAND_TABLE(covey_attention_operands, covey_attention_rows, covey_attention_sides);

#endif
