#include "moe/choose_gathering.h"

#include <stdlib.h>

#include "gemm/choose_ragged.h"

enum { RUN = COVEY_TMA_STEP, TILE_ROWS = 2 * COVEY_SM90_BOX, TILE_COLS = 4 * COVEY_SM90_BOX };

/* It stands in for the pitch of a matrix that has no map, so that any side suits it. */
static const int64_t any_pitch = 4 * COVEY_MAX_LAYER_SIDE;

/* Loaders and epilogues move whole runs, and keep a row's bytes and a token's offset in runs in
 * 32 bits. */
static bool has_whole_runs(const covey_gathering *g) {
  const covey_step *step = &g->step;
  const covey_input matrices[] = {g->tokens, covey_input_of(g->projected), step->from,
                                  covey_input_of(step->to), step->gradients.down_bias};
  for (size_t at = 0; at < sizeof matrices / sizeof matrices[0]; ++at)
    if (!covey_has_aligned_rows(matrices[at], step->dtype) ||
        (matrices[at].data && llabs(matrices[at].row_stride) > INT32_MAX / 2))
      return false;
  const int64_t pitch = g->tokens.row_stride / RUN;
  return (g->hidden_size | g->n | step->cols) % RUN == 0 && pitch >= 0 &&
         pitch <= UINT32_MAX / step->route.choices.tokens;
}

static covey_ragged_call call_of(const covey_gathering *g, covey_cut cut) {
  const covey_route_problem *route = &g->step.route;
  const covey_dtype dtype = g->step.dtype;
  return (covey_ragged_call){.options = {.dtypes = {dtype, dtype, dtype}},
                             .offsets = {route->offsets, route->choices.experts,
                                         covey_choice_count(&route->choices), COVEY_INT32},
                             .cut = cut};
}

static int64_t stride_bytes(const covey_gathering *g, int64_t expert_stride) {
  return g->step.route.choices.experts > 1 ? expert_stride * covey_dtype_size(g->step.dtype) : 0;
}

static bool has_whole_k(const covey_ragged *r) {
  return covey_is_sm90(r->shape) && r->split_k == 1 && !r->split_parts && !r->cuts_lines;
}

static bool choose_token_tiles(const covey_gathering *g, covey_gpu_facts gpu, covey_ragged *r) {
  covey_ragged_call call = call_of(g, COVEY_CUT_M);
  call.whole = (covey_gemm_problem){.m = call.offsets.limit,
                                    .n = g->n,
                                    .k = g->hidden_size,
                                    .a = {NULL, any_pitch, 1},
                                    .b = {g->stack.data, g->stack.col_stride, g->stack.row_stride},
                                    .bias = {g->bias.data, 0, g->bias.col_stride},
                                    .d = {NULL, any_pitch, 1},
                                    .alpha = 1};
  call.strides.b = stride_bytes(g, g->stack.expert_stride);
  call.strides.bias = g->bias.data ? stride_bytes(g, g->bias.row_stride) : 0;
  /* This leaves out the rows of skipped choices, which only the projection has. */
  call.accumulates = !g->projected.data;
  *r = covey_choose_ragged(&call, gpu);
  /* Both warpgroups take part in each tile's epilogue. */
  if (g->kind == COVEY_GATHERING_FORWARD) r->whole.n = covey_ceil_div(g->n, TILE_ROWS) * TILE_ROWS;
  return has_whole_k(r) && r->whole.k <= covey_sm90_span(g->step.dtype, 1);
}

/* A column-major D was chosen as its transpose, but the tokens must stay A. */
static void transpose(covey_ragged *r) {
  const covey_product p = r->whole;
  r->whole.m = p.n, r->whole.n = p.m;
  r->whole.a = p.b, r->whole.b = p.a;
  r->whole.d = (covey_output){p.d.data, p.d.col_stride, p.d.row_stride};
}

static bool choose_gradient(const covey_gathering *g, covey_gpu_facts gpu, covey_ragged *r) {
  covey_ragged_call call = call_of(g, COVEY_CUT_K);
  const covey_stack_output d = g->d_stack;
  call.whole = (covey_gemm_problem){.m = g->hidden_size,
                                    .n = g->n,
                                    .k = call.offsets.limit,
                                    .a = {NULL, 1, any_pitch},
                                    .b = g->step.from,
                                    .d = {d.data, d.col_stride, d.row_stride},
                                    .alpha = 1};
  call.strides.d = stride_bytes(g, d.expert_stride);
  /* A ragged product splits K in case one group has all of it. But each token chooses top_k
   * experts, so that many are busy. If their tiles keep the GPU busy too, K is passed off as short.
   */
  const int64_t tiles = covey_ceil_div(g->hidden_size, TILE_ROWS) * covey_ceil_div(g->n, TILE_COLS);
  if (2 * tiles * covey_min(g->step.route.choices.top_k, call.offsets.count) >= gpu.multiprocessors)
    call.whole.k = covey_min(call.whole.k, COVEY_SM90_BOX);
  *r = covey_choose_ragged(&call, gpu);
  r->whole.k = call.offsets.limit;
  if (covey_is_computed_transposed(&call.whole)) transpose(r);
  return has_whole_k(r) && r->stores_by_map;
}

bool covey_choose_gathering(const covey_gathering *product, covey_gpu_facts gpu,
                            covey_gathering_launch *launch) {
  const covey_choices *choices = &product->step.route.choices;
  if (!covey_choice_count(choices) || !choices->experts || !product->n || !product->hidden_size ||
      !has_whole_runs(product))
    return false;
  *launch = (covey_gathering_launch){.gathering = *product,
                                     .token_pitch = (uint32_t)(product->tokens.row_stride / RUN)};
  covey_ragged *r = &launch->ragged.product;
  return product->kind == COVEY_GATHERING_GRADIENT ? choose_gradient(product, gpu, r)
                                                   : choose_token_tiles(product, gpu, r);
}
