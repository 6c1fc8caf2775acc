/* The operands of an append. Their Python names are those of flash_attn_with_kvcache. */
#ifndef COVEY_ATTENTION_APPEND_OPERANDS_H
#define COVEY_ATTENTION_APPEND_OPERANDS_H

#include "core/operand.h"

enum {
  COVEY_APPEND_SEQUENCES,
  COVEY_APPEND_TOKENS,
  COVEY_APPEND_QUERIES,
  COVEY_APPEND_HEADS,
  COVEY_APPEND_KV_HEADS,
  COVEY_APPEND_DIM,
  COVEY_APPEND_V_DIM,
  COVEY_APPEND_PAGES,
  COVEY_APPEND_PAGE_SIZE,
  COVEY_APPEND_ENTRIES,
  COVEY_APPEND_POSITIONS,
  COVEY_APPEND_ANGLES,
  COVEY_APPEND_OFFSETS,
  COVEY_APPEND_Q_ELEMENTS
};

/* clang-format off */
static const covey_side_row covey_append_sides[] = {
    [COVEY_APPEND_SEQUENCES]  = {"sequences",        "batch",       "batch sizes differ",          COVEY_MAX_TOKENS,   "sequences"},
    [COVEY_APPEND_TOKENS]     = {"tokens",           "tokens",      "lengths differ",              COVEY_MAX_TOKENS,   "tokens"},
    [COVEY_APPEND_QUERIES]    = {"queries",          "tokens",      "lengths differ",              COVEY_MAX_TOKENS,   "tokens"},
    [COVEY_APPEND_HEADS]      = {"heads",            "heads",       "numbers of heads differ",     COVEY_MAX_HEADS,    "heads"},
    [COVEY_APPEND_KV_HEADS]   = {"kv_heads",         "heads",       "numbers of heads differ",     COVEY_MAX_HEADS,    "heads"},
    [COVEY_APPEND_DIM]        = {"dim",              "dim",         "dims differ",                 COVEY_MAX_HEAD_DIM, "for a head's dim"},
    [COVEY_APPEND_V_DIM]      = {"v_dim",            "dim",         "dims differ",                 COVEY_MAX_HEAD_DIM, "for a head's dim"},
    [COVEY_APPEND_PAGES]      = {NULL,               "pages",       "numbers of pages differ",     INT32_MAX,          "pages"},
    [COVEY_APPEND_PAGE_SIZE]  = {NULL,               "page_size",   "lengths differ",              COVEY_MAX_TOKENS,   "tokens"},
    [COVEY_APPEND_ENTRIES]    = {NULL,               "most pages",  NULL,                          INT32_MAX,          "entries in a row"},
    [COVEY_APPEND_POSITIONS]  = {"rotary.positions", "positions",   "numbers of positions differ", INT32_MAX,          "positions"},
    [COVEY_APPEND_ANGLES]     = {NULL,               "rotary_dim / 2", "numbers of angles differ", COVEY_MAX_HEAD_DIM / 2, "angles"},
    [COVEY_APPEND_OFFSETS]    = {0},
    [COVEY_APPEND_Q_ELEMENTS] = {0}};
/* clang-format on */

/* What a call has, beside what every append has. */
enum { COVEY_IS_APPEND = 1, COVEY_HAS_TOKENS = 2, COVEY_HAS_TABLE = 4, COVEY_HAS_Q_OUT = 8 };

/* The second record is covey_append_pages. */
enum { COVEY_APPEND_RECORD, COVEY_APPEND_PAGES_RECORD };

/* All the pages, as arrays of four sides. */
typedef struct covey_append_pages {
  covey_sequences_input k, v;
} covey_append_pages;

enum {
  COVEY_APPEND_Q,
  COVEY_APPEND_K_PAGES,
  COVEY_APPEND_V_PAGES,
  COVEY_APPEND_K,
  COVEY_APPEND_V,
  COVEY_APPEND_COS,
  COVEY_APPEND_SIN,
  COVEY_APPEND_ENDS,
  COVEY_APPEND_FIRST_SLOTS,
  COVEY_APPEND_TABLE,
  COVEY_APPEND_INPUTS,

  COVEY_APPEND_Q_OUT = COVEY_APPEND_INPUTS,
  COVEY_APPEND_Q_OFFSETS,
  COVEY_APPEND_USED_KEYS,
  COVEY_APPEND_OWN_PAGES,
  COVEY_APPEND_OPERANDS
};

#define FOUR(a, b, c, d)                                                                           \
  COVEY_SIDES(COVEY_APPEND_##a, COVEY_APPEND_##b, COVEY_APPEND_##c, COVEY_APPEND_##d)
#define AT(member) COVEY_AT(COVEY_APPEND_RECORD, covey_append_problem, member)
#define PAGES(member)                                                                              \
  COVEY_AT(COVEY_APPEND_PAGES_RECORD, covey_append_pages, member), .writers = COVEY_HAS_TOKENS
#define ANGLES                                                                                     \
  COVEY_SIDES(COVEY_APPEND_POSITIONS, COVEY_APPEND_ANGLES), .dtype = COVEY_WEIGHTS_DTYPE,          \
      .readers = COVEY_IS_APPEND
#define VECTOR(side)                                                                               \
  COVEY_SIDES(COVEY_APPEND_##side), .is_dense = true, .optional_for = COVEY_IS_APPEND
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define GIVEN(member)                                                                              \
  VECTOR(SEQUENCES), AT(member), COVEY_INDEX_TYPE_AT(covey_append_problem, member.type),           \
      .readers = COVEY_IS_APPEND
/* NOLINTEND(bugprone-macro-parentheses) */
#define NUMBERS(side) VECTOR(side), .dtype = COVEY_INT32_INDEX, .writers = COVEY_IS_APPEND

/* clang-format off */
static const covey_operand_row covey_append_operand_rows[COVEY_APPEND_OPERANDS] = {
    [COVEY_APPEND_Q]       = {{"q", "q", NULL},             FOUR(SEQUENCES, QUERIES, HEADS, DIM),     AT(q), .readers = COVEY_HAS_Q_OUT},
    [COVEY_APPEND_K_PAGES] = {{"k_pages", "k_cache", NULL}, FOUR(PAGES, PAGE_SIZE, KV_HEADS, DIM),    PAGES(k)},
    [COVEY_APPEND_V_PAGES] = {{"v_pages", "v_cache", NULL}, FOUR(PAGES, PAGE_SIZE, KV_HEADS, V_DIM),  PAGES(v)},
    [COVEY_APPEND_K]       = {{"k", "k", NULL},             FOUR(SEQUENCES, TOKENS, KV_HEADS, DIM),   AT(k), .readers = COVEY_IS_APPEND},
    [COVEY_APPEND_V]       = {{"v", "v", NULL},             FOUR(SEQUENCES, TOKENS, KV_HEADS, V_DIM), AT(v), .readers = COVEY_IS_APPEND},
    [COVEY_APPEND_COS]     = {{"rotary.cos", "rotary_cos", NULL}, ANGLES, AT(rotary.cos)},
    [COVEY_APPEND_SIN]     = {{"rotary.sin", "rotary_sin", NULL}, ANGLES, AT(rotary.sin)},
    [COVEY_APPEND_ENDS]        = {{"ends", "cache_seqlens", NULL},              GIVEN(ends)},
    [COVEY_APPEND_FIRST_SLOTS] = {{"pages.first_slots", "cache_leftpad", NULL}, GIVEN(pages.first_slots)},
    [COVEY_APPEND_TABLE]       = {{"pages.table", "block_table", NULL}, COVEY_SIDES(COVEY_APPEND_SEQUENCES, COVEY_APPEND_ENTRIES),
                                  .dtype = COVEY_INT32_INDEX, AT(pages.table), .readers = COVEY_HAS_TABLE},

    [COVEY_APPEND_Q_OUT]     = {{"q_out", "q_out", NULL},         VECTOR(Q_ELEMENTS), AT(q_out), .writers = COVEY_IS_APPEND},
    [COVEY_APPEND_Q_OFFSETS] = {{"q_offsets", "cu_q", NULL},      NUMBERS(OFFSETS),   AT(q_offsets)},
    [COVEY_APPEND_USED_KEYS] = {{"used_keys", "seqused_k", NULL}, NUMBERS(SEQUENCES), AT(used_keys)},
    [COVEY_APPEND_OWN_PAGES] = {{"own_pages", "own_pages", NULL}, NUMBERS(SEQUENCES), AT(own_pages)}};
/* clang-format on */

#undef FOUR
#undef AT
#undef PAGES
#undef ANGLES
#undef VECTOR
#undef GIVEN
#undef NUMBERS

COVEY_DEFINE_OPERAND_TABLE(covey_append_operands, covey_append_operand_rows, covey_append_sides);

#endif
