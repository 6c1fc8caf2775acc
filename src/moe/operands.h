/* The operands of an expert layer, of its halves and their backward passes, and of routing. */
#ifndef COVEY_MOE_OPERANDS_H
#define COVEY_MOE_OPERANDS_H

#include "core/operand.h"

enum {
  COVEY_SIDE_TOKENS,
  COVEY_SIDE_TOP_K,
  COVEY_SIDE_CHOICES,
  COVEY_SIDE_EXPERTS,
  COVEY_SIDE_HIDDEN,
  COVEY_SIDE_WIDTH,
  COVEY_SIDE_PROJECTION,
  COVEY_SIDE_GATE_UP_RANK,
  COVEY_SIDE_DOWN_RANK
};

/* clang-format off */
static const covey_side_row covey_moe_sides[] = {
    [COVEY_SIDE_TOKENS]     = {"choices.tokens",  "tokens",         "numbers of tokens differ",  .limit = COVEY_MAX_CHOICES},
    [COVEY_SIDE_TOP_K]      = {"choices.top_k",   "top_k",          "numbers of choices differ", .limit = COVEY_MAX_CHOICES},
    [COVEY_SIDE_CHOICES]    = {"tokens * top_k",  "tokens * top_k", "numbers of rows differ",    .limit = COVEY_MAX_CHOICES},
    [COVEY_SIDE_EXPERTS]    = {"choices.experts", "experts",        "numbers of experts differ", .limit = COVEY_MAX_EXPERTS},
    [COVEY_SIDE_HIDDEN]     = {"hidden_size",     "hidden_size",    "hidden sizes differ",       .limit = COVEY_MAX_LAYER_SIDE},
    [COVEY_SIDE_WIDTH]      = {"width",           "width",          "widths differ",             .limit = COVEY_MAX_LAYER_SIDE},
    [COVEY_SIDE_PROJECTION] = {NULL,              "projection",     "projections' sizes differ", .limit = COVEY_MAX_LAYER_SIDE},
    [COVEY_SIDE_GATE_UP_RANK] = {"gate_up_lora.rank", "rank", "ranks differ", .limit = COVEY_MAX_LAYER_SIDE},
    [COVEY_SIDE_DOWN_RANK]    = {"down_lora.rank",    "rank", "ranks differ", .limit = COVEY_MAX_LAYER_SIDE}};
/* clang-format on */

/* What a call does: the public functions, as bits, and the adapters that it reads. */
enum {
  COVEY_WHOLE_MOE = 1,
  COVEY_UP = 2,
  COVEY_DOWN = 4,
  COVEY_UP_BACKWARD = 8,
  COVEY_DOWN_BACKWARD = 16,
  COVEY_ROUTES = 32,
  COVEY_ADAPTS_GATE_UP = 64,
  COVEY_ADAPTS_DOWN = 128
};

enum { COVEY_MOE_RECORD, COVEY_MOE_GRADIENTS_RECORD, COVEY_MOE_OPTIONS_RECORD };

/* Python reads them in this order, and the first that has a side is the model for the others. */
enum {
  COVEY_MOE_HIDDEN,
  COVEY_MOE_INDEX,
  COVEY_MOE_WEIGHTS,
  COVEY_MOE_GATE_UP,
  COVEY_MOE_DOWN,
  COVEY_MOE_GATE_UP_BIAS,
  COVEY_MOE_DOWN_BIAS,
  COVEY_MOE_PROJECTED,
  COVEY_MOE_OUT,
  COVEY_MOE_D_OUT,
  COVEY_MOE_D_WEIGHTS,
  COVEY_MOE_D_DOWN,
  COVEY_MOE_D_DOWN_BIAS,
  COVEY_MOE_D_PROJECTED,
  COVEY_MOE_D_HIDDEN,
  COVEY_MOE_D_GATE_UP,
  COVEY_MOE_D_GATE_UP_BIAS,
  COVEY_MOE_GATE_UP_A,
  COVEY_MOE_GATE_UP_B,
  COVEY_MOE_DOWN_A,
  COVEY_MOE_DOWN_B,
  COVEY_MOE_D_GATE_UP_A,
  COVEY_MOE_D_GATE_UP_B,
  COVEY_MOE_D_DOWN_A,
  COVEY_MOE_D_DOWN_B,
  COVEY_MOE_OPERANDS
};

enum { COVEY_ROUTE_INDEX, COVEY_ROUTE_OFFSETS, COVEY_ROUTE_ORDER, COVEY_ROUTE_ROWS };

#define MATRIX(rows, cols) COVEY_SIDES(COVEY_SIDE_##rows, COVEY_SIDE_##cols)
#define STACK(rows, cols) COVEY_SIDES(COVEY_SIDE_EXPERTS, COVEY_SIDE_##rows, COVEY_SIDE_##cols)
#define PROBLEM(member) COVEY_AT(COVEY_MOE_RECORD, covey_experts_problem, member)
#define GRADIENT(member) COVEY_AT(COVEY_MOE_GRADIENTS_RECORD, covey_experts_gradients, member)
#define OPTION(member) COVEY_AT(COVEY_MOE_OPTIONS_RECORD, covey_experts_options, member)
#define INDEX(problem)                                                                             \
  {"choices.index", "top_k_index", NULL}, MATRIX(TOKENS, TOP_K),                                   \
      COVEY_AT(COVEY_MOE_RECORD, problem, choices.index),                                          \
      COVEY_INDEX_TYPE_AT(problem, choices.type)
#define ROUTED(member, side)                                                                       \
  {#member, #member, NULL}, COVEY_SIDES(COVEY_SIDE_##side),                                        \
      COVEY_AT(COVEY_MOE_RECORD, covey_route_problem, member), .dtype = COVEY_INT32_INDEX,         \
      .is_dense = true, .writers = COVEY_ROUTES
#define FIRST (COVEY_WHOLE_MOE | COVEY_UP)
#define SECOND (COVEY_WHOLE_MOE | COVEY_DOWN)
#define BOTH_FIRST (FIRST | COVEY_UP_BACKWARD)
#define BOTH_SECOND (SECOND | COVEY_DOWN_BACKWARD)
#define MAY_READ(functions) .readers = (functions), .optional_for = (functions)
#define MAY_WRITE(functions) .writers = (functions), .optional_for = (functions)

/* clang-format off */
static const covey_operand_row covey_moe_rows[COVEY_MOE_OPERANDS] = {
    [COVEY_MOE_HIDDEN]  = {{"hidden", "hidden", NULL}, MATRIX(TOKENS, HIDDEN), PROBLEM(hidden), .readers = BOTH_FIRST},
    [COVEY_MOE_INDEX]   = {INDEX(covey_experts_problem), .readers = ~COVEY_ROUTES},
    [COVEY_MOE_WEIGHTS] = {{"weights", "top_k_weights", NULL}, MATRIX(TOKENS, TOP_K), PROBLEM(weights),
                           .readers = BOTH_SECOND, .dtype = COVEY_WEIGHTS_DTYPE},
    [COVEY_MOE_GATE_UP] = {{"gate_up", "gate_up", NULL}, STACK(PROJECTION, HIDDEN), PROBLEM(gate_up), .readers = BOTH_FIRST},
    [COVEY_MOE_DOWN]    = {{"down", "down", NULL}, STACK(HIDDEN, WIDTH), PROBLEM(down), .readers = BOTH_SECOND},
    [COVEY_MOE_GATE_UP_BIAS] = {{"gate_up_bias", "gate_up_bias", NULL}, MATRIX(EXPERTS, PROJECTION),
                                PROBLEM(gate_up_bias), MAY_READ(FIRST)},
    [COVEY_MOE_DOWN_BIAS]    = {{"down_bias", "down_bias", NULL}, MATRIX(EXPERTS, HIDDEN),
                                PROBLEM(down_bias), MAY_READ(BOTH_SECOND)},
    /* In Python, only an activation function can make a wrong one. */
    [COVEY_MOE_PROJECTED] = {{"projected", "activation's result", NULL}, MATRIX(CHOICES, PROJECTION),
                             PROBLEM(projected), .writers = COVEY_UP, .readers = COVEY_DOWN | COVEY_DOWN_BACKWARD},
    [COVEY_MOE_OUT]       = {{"out", "out", NULL}, MATRIX(TOKENS, HIDDEN), PROBLEM(out), .writers = SECOND},

    [COVEY_MOE_D_OUT]       = {{"d_out", "d_out", NULL}, MATRIX(TOKENS, HIDDEN),
                               GRADIENT(d_out), .readers = COVEY_DOWN_BACKWARD},
    [COVEY_MOE_D_WEIGHTS]   = {{"d_weights", "d_top_k_weights", NULL}, MATRIX(TOKENS, TOP_K),
                               GRADIENT(d_weights), MAY_WRITE(COVEY_DOWN_BACKWARD), .dtype = COVEY_WEIGHTS_DTYPE},
    [COVEY_MOE_D_DOWN]      = {{"d_down", "d_down", NULL}, STACK(HIDDEN, WIDTH),
                               GRADIENT(d_down), MAY_WRITE(COVEY_DOWN_BACKWARD)},
    [COVEY_MOE_D_DOWN_BIAS] = {{"d_down_bias", "d_down_bias", NULL}, MATRIX(EXPERTS, HIDDEN),
                               GRADIENT(d_down_bias), MAY_WRITE(COVEY_DOWN_BACKWARD)},
    [COVEY_MOE_D_PROJECTED] = {{"d_projected", "d_projected", NULL}, MATRIX(CHOICES, PROJECTION),
                               GRADIENT(d_projected), MAY_WRITE(COVEY_DOWN_BACKWARD), .readers = COVEY_UP_BACKWARD},
    [COVEY_MOE_D_HIDDEN]    = {{"d_hidden", "d_hidden", NULL}, MATRIX(TOKENS, HIDDEN),
                               GRADIENT(d_hidden), MAY_WRITE(COVEY_UP_BACKWARD)},
    [COVEY_MOE_D_GATE_UP]   = {{"d_gate_up", "d_gate_up", NULL}, STACK(PROJECTION, HIDDEN),
                               GRADIENT(d_gate_up), MAY_WRITE(COVEY_UP_BACKWARD)},
    [COVEY_MOE_D_GATE_UP_BIAS] = {{"d_gate_up_bias", "d_gate_up_bias", NULL}, MATRIX(EXPERTS, PROJECTION),
                                  GRADIENT(d_gate_up_bias), MAY_WRITE(COVEY_UP_BACKWARD)},

    [COVEY_MOE_GATE_UP_A] = {{"gate_up_lora.a", "gate_up_lora[0]", NULL}, STACK(GATE_UP_RANK, HIDDEN),
                             OPTION(gate_up_lora.a), .readers = COVEY_ADAPTS_GATE_UP},
    [COVEY_MOE_GATE_UP_B] = {{"gate_up_lora.b", "gate_up_lora[1]", NULL}, STACK(PROJECTION, GATE_UP_RANK),
                             OPTION(gate_up_lora.b), .readers = COVEY_ADAPTS_GATE_UP},
    [COVEY_MOE_DOWN_A]    = {{"down_lora.a", "down_lora[0]", NULL}, STACK(DOWN_RANK, WIDTH),
                             OPTION(down_lora.a), .readers = COVEY_ADAPTS_DOWN},
    [COVEY_MOE_DOWN_B]    = {{"down_lora.b", "down_lora[1]", NULL}, STACK(HIDDEN, DOWN_RANK),
                             OPTION(down_lora.b), .readers = COVEY_ADAPTS_DOWN},
    [COVEY_MOE_D_GATE_UP_A] = {{"d_gate_up_lora.d_a", "d_gate_up_lora[0]", NULL}, STACK(GATE_UP_RANK, HIDDEN),
                               GRADIENT(d_gate_up_lora.d_a), MAY_WRITE(COVEY_UP_BACKWARD)},
    [COVEY_MOE_D_GATE_UP_B] = {{"d_gate_up_lora.d_b", "d_gate_up_lora[1]", NULL}, STACK(PROJECTION, GATE_UP_RANK),
                               GRADIENT(d_gate_up_lora.d_b), MAY_WRITE(COVEY_UP_BACKWARD)},
    [COVEY_MOE_D_DOWN_A]    = {{"d_down_lora.d_a", "d_down_lora[0]", NULL}, STACK(DOWN_RANK, WIDTH),
                               GRADIENT(d_down_lora.d_a), MAY_WRITE(COVEY_DOWN_BACKWARD)},
    [COVEY_MOE_D_DOWN_B]    = {{"d_down_lora.d_b", "d_down_lora[1]", NULL}, STACK(HIDDEN, DOWN_RANK),
                               GRADIENT(d_down_lora.d_b), MAY_WRITE(COVEY_DOWN_BACKWARD)}};

static const covey_operand_row covey_route_rows[] = {
    [COVEY_ROUTE_INDEX]   = {INDEX(covey_route_problem), .readers = COVEY_ROUTES},
    [COVEY_ROUTE_OFFSETS] = {ROUTED(offsets, EXPERTS)},
    [COVEY_ROUTE_ORDER]   = {ROUTED(order, CHOICES)},
    [COVEY_ROUTE_ROWS]    = {ROUTED(rows, CHOICES)}};
/* clang-format on */

#undef MATRIX
#undef STACK
#undef PROBLEM
#undef GRADIENT
#undef OPTION
#undef INDEX
#undef ROUTED
#undef FIRST
#undef SECOND
#undef BOTH_FIRST
#undef BOTH_SECOND
#undef MAY_READ
#undef MAY_WRITE

COVEY_DEFINE_OPERAND_TABLE(covey_moe_operands, covey_moe_rows, covey_moe_sides);
COVEY_DEFINE_OPERAND_TABLE(covey_route_operands, covey_route_rows, covey_moe_sides);

#endif
