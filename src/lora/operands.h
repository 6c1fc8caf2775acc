/* The operands of covey_apply_lora and of its backward pass. */
#ifndef COVEY_LORA_OPERANDS_H
#define COVEY_LORA_OPERANDS_H

#include "core/operand.h"

enum { COVEY_LORA_TOKENS, COVEY_LORA_ADAPTERS, COVEY_LORA_K, COVEY_LORA_N, COVEY_LORA_RANK };

/* clang-format off */
static const covey_side_row covey_lora_sides[] = {
    [COVEY_LORA_TOKENS]   = {"tokens",    "tokens",       "numbers of tokens differ",   .limit = COVEY_MAX_CHOICES},
    [COVEY_LORA_ADAPTERS] = {"adapters",  "adapters",     "numbers of adapters differ", .limit = COVEY_MAX_EXPERTS},
    [COVEY_LORA_K]        = {"k",         "in_features",  "input sizes differ",         .limit = COVEY_MAX_LAYER_SIDE},
    [COVEY_LORA_N]        = {"n",         "out_features", "output sizes differ",        .limit = COVEY_MAX_LAYER_SIDE},
    [COVEY_LORA_RANK]     = {"lora.rank", "rank",         "ranks differ",               .limit = COVEY_MAX_LAYER_SIDE}};
/* clang-format on */

/* What a call does, as bits. A base that is the output itself does not count. */
enum { COVEY_LORA_FORWARD = 1, COVEY_LORA_BACKWARD = 2, COVEY_LORA_READS_BASE = 4 };

enum { COVEY_LORA_RECORD, COVEY_LORA_GRADIENTS_RECORD };

/* Python reads them in this order, and the first that has a side is the model for the others. */
enum {
  COVEY_LORA_X,
  COVEY_LORA_INDEX,
  COVEY_LORA_A,
  COVEY_LORA_B,
  COVEY_LORA_BASE,
  COVEY_LORA_OUT,
  COVEY_LORA_D_OUT,
  COVEY_LORA_D_X,
  COVEY_LORA_D_A,
  COVEY_LORA_D_B,
  COVEY_LORA_OPERANDS
};

#define ROWS(cols) COVEY_SIDES(COVEY_LORA_TOKENS, COVEY_LORA_##cols)
#define STACK(rows, cols) COVEY_SIDES(COVEY_LORA_ADAPTERS, COVEY_LORA_##rows, COVEY_LORA_##cols)
#define PROBLEM(member) COVEY_AT(COVEY_LORA_RECORD, covey_lora_problem, member)
#define GRADIENT(member) COVEY_AT(COVEY_LORA_GRADIENTS_RECORD, covey_apply_lora_gradients, member)
#define READ .readers = (COVEY_LORA_FORWARD | COVEY_LORA_BACKWARD)
#define WANTED .writers = COVEY_LORA_BACKWARD, .optional_for = COVEY_LORA_BACKWARD

/* clang-format off */
static const covey_operand_row covey_lora_rows[COVEY_LORA_OPERANDS] = {
    [COVEY_LORA_X]     = {{"x",          "x",     NULL}, ROWS(K),        PROBLEM(x),      READ},
    [COVEY_LORA_INDEX] = {{"index",      "index", NULL}, COVEY_SIDES(COVEY_LORA_TOKENS), PROBLEM(index), READ,
                          COVEY_INDEX_TYPE_AT(covey_lora_problem, index_type)},
    [COVEY_LORA_A]     = {{"lora.a",     "a",     NULL}, STACK(RANK, K), PROBLEM(lora.a), READ},
    [COVEY_LORA_B]     = {{"lora.b",     "b",     NULL}, STACK(N, RANK), PROBLEM(lora.b), READ},
    /* In Python, only what `out` holds is ever a base. */
    [COVEY_LORA_BASE]  = {{"base",       "out",   NULL}, ROWS(N),        PROBLEM(base),   .readers = COVEY_LORA_READS_BASE},
    [COVEY_LORA_OUT]   = {{"out",        "out",   NULL}, ROWS(N),        PROBLEM(out),    .writers = COVEY_LORA_FORWARD},
    [COVEY_LORA_D_OUT] = {{"d_out",      "d_out", NULL}, ROWS(N),        GRADIENT(d_out), .readers = COVEY_LORA_BACKWARD},
    [COVEY_LORA_D_X]   = {{"d_x",        "d_x",   NULL}, ROWS(K),        GRADIENT(d_x),        WANTED},
    [COVEY_LORA_D_A]   = {{"d_lora.d_a", "d_a",   NULL}, STACK(RANK, K), GRADIENT(d_lora.d_a), WANTED},
    [COVEY_LORA_D_B]   = {{"d_lora.d_b", "d_b",   NULL}, STACK(N, RANK), GRADIENT(d_lora.d_b), WANTED}};
/* clang-format on */

#undef ROWS
#undef STACK
#undef PROBLEM
#undef GRADIENT
#undef READ
#undef WANTED

COVEY_DEFINE_OPERAND_TABLE(covey_lora_operands, covey_lora_rows, covey_lora_sides);

#endif
