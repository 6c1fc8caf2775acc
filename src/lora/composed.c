#include "lora/composed.h"

#include "core/error.h"
#include "gemm/backend.h"
#include "gemm/ragged.h"
#include "moe/backend.h"

size_t covey_lora_routing_bytes(const covey_lora_problem *p) {
  return sizeof(int32_t) *
         (size_t)(2 * covey_lora_padded(p->tokens) + covey_lora_padded(p->adapters + 1));
}

covey_route_problem covey_lora_routing(const covey_lora_problem *p, char *scratch) {
  int32_t *order = (int32_t *)scratch, *rows = order + covey_lora_padded(p->tokens);
  return (covey_route_problem){.size = sizeof(covey_route_problem),
                               .choices = {.tokens = p->tokens,
                                           .top_k = 1,
                                           .experts = p->adapters,
                                           .index = {p->index, p->index_stride, 0},
                                           .type = p->index_type},
                               .offsets = rows + covey_lora_padded(p->tokens),
                               .order = order,
                               .rows = rows};
}

typedef struct composition {
  covey_context *context;
  covey_stream stream;
  const covey_lora_call *call;
  covey_route_use use;
  /* Scratch. Its matrices are in the routing's order, and have k, n, rank and rank columns. */
  covey_route_problem route;
  covey_output narrow, d_narrow, x_side, out_side;
  /* A pass must not run out of memory after its first output. So it is rehearsed: while
   * `product_bytes` is set nothing is launched, and the products say what they will need. */
  size_t *product_bytes;
  char *product_scratch;
} composition;

static covey_status route(const composition *c) {
  if (c->product_bytes) return COVEY_OK;
  const covey_lora_work work = {c->call->options.dtype, c->call->problem, .route = c->route};
  return c->context->backend->lora->route(c->context, &work, c->use, c->stream);
}

static covey_status gather(const composition *c, covey_input from, covey_output to, int64_t cols) {
  if (c->product_bytes) return COVEY_OK;
  const covey_step step = {.kind = COVEY_GATHER,
                           .dtype = c->call->options.dtype,
                           .route = c->route,
                           .cols = cols,
                           .from = from,
                           .to = to};
  return c->context->backend->moe->step(c->context, &step, c->stream);
}

static covey_status scatter(const composition *c, covey_output from, covey_input base,
                            covey_output to, int64_t cols) {
  if (c->product_bytes || c->call->problem.tokens == 0 || cols == 0) return COVEY_OK;
  covey_lora_work work = {c->call->options.dtype, c->call->problem, c->route, from};
  work.problem.base = base;
  work.problem.out = to;
  work.problem.n = cols;
  return c->context->backend->lora->scatter(c->context, &work, c->use, c->stream);
}

static covey_status multiply(const composition *c, covey_cut cut, covey_gemm_problem whole,
                             covey_group_strides strides) {
  const covey_gemm_options options = {.size = sizeof options,
                                      .dtype = c->call->options.dtype,
                                      .allow_tf32 = c->call->options.allow_tf32,
                                      .fresh_outputs = 1 /* The call's own check covers them. */};
  const covey_ragged_problem problem = {.size = sizeof problem,
                                        .whole = whole,
                                        .group_strides = strides,
                                        .groups = c->call->problem.adapters,
                                        .offsets = c->route.offsets,
                                        .cut = cut};
  if (c->product_bytes)
    return covey_measure_gemm_ragged(c->context, &options, &problem, c->product_bytes);
  return covey_inner_gemm_ragged(c->context, &options, &problem, c->product_scratch,
                                 COVEY_OFFSETS_UNCHECKED, c->stream);
}

typedef struct factor {
  covey_stack_input stack;
  int64_t rows, cols;
} factor;

static factor a_of(const covey_lora_problem *p) { return (factor){p->lora.a, p->lora.rank, p->k}; }
static factor b_of(const covey_lora_problem *p) { return (factor){p->lora.b, p->n, p->lora.rank}; }

static factor transposed(factor f) {
  const covey_stack_input s = f.stack;
  return (factor){{s.data, s.expert_stride, s.col_stride, s.row_stride}, f.cols, f.rows};
}

/* Each row of `to` becomes alpha times that of `from` times its adapter's matrix. */
static covey_status project(const composition *c, double alpha, covey_output from, factor by,
                            covey_output to) {
  const covey_gemm_problem whole = {.m = c->call->problem.tokens,
                                    .n = by.cols,
                                    .k = by.rows,
                                    .a = covey_input_of(from),
                                    .b = {by.stack.data, by.stack.row_stride, by.stack.col_stride},
                                    .d = to,
                                    .alpha = alpha};
  return multiply(c, COVEY_CUT_M, whole, (covey_group_strides){.b = by.stack.expert_stride});
}

/* Each adapter's matrix in `to` becomes alpha times the sum of its rows' outer products. */
static covey_status sum_outer(const composition *c, double alpha, covey_output left,
                              covey_output right, factor like, covey_stack_output to) {
  const covey_gemm_problem whole = {.m = like.rows,
                                    .n = like.cols,
                                    .k = c->call->problem.tokens,
                                    .a = {left.data, left.col_stride, left.row_stride},
                                    .b = covey_input_of(right),
                                    .d = {to.data, to.row_stride, to.col_stride},
                                    .alpha = alpha};
  return multiply(c, COVEY_CUT_K, whole, (covey_group_strides){.d = to.expert_stride});
}

static covey_status forward(const composition *c) {
  const covey_lora_problem *p = &c->call->problem;
  COVEY_TRY(route(c));
  COVEY_TRY(gather(c, p->x, c->x_side, p->k));
  COVEY_TRY(project(c, 1, c->x_side, transposed(a_of(p)), c->narrow));
  COVEY_TRY(project(c, p->scale, c->narrow, transposed(b_of(p)), c->out_side));
  return scatter(c, c->out_side, p->base, p->out, p->n);
}

/* It keeps nothing from the forward pass: the shrink costs little beside the gathers. */
static covey_status backward(const composition *c) {
  const covey_lora_problem *p = &c->call->problem;
  const covey_apply_lora_gradients *g = &c->call->gradients;
  const covey_stack_output d_a = g->d_lora.d_a, d_b = g->d_lora.d_b;
  const double unless_ignored = p->scale != 0; /* An alpha of 0 reads neither factor. */
  COVEY_TRY(route(c));
  COVEY_TRY(gather(c, g->d_out, c->out_side, p->n));
  if (d_a.data || g->d_x.data) COVEY_TRY(project(c, p->scale, c->out_side, b_of(p), c->d_narrow));
  if (d_a.data || d_b.data) COVEY_TRY(gather(c, p->x, c->x_side, p->k));
  if (d_b.data) {
    COVEY_TRY(project(c, 1, c->x_side, transposed(a_of(p)), c->narrow));
    COVEY_TRY(sum_outer(c, p->scale, c->out_side, c->narrow, b_of(p), d_b));
  }
  if (d_a.data) COVEY_TRY(sum_outer(c, unless_ignored, c->d_narrow, c->x_side, a_of(p), d_a));
  if (!g->d_x.data) return COVEY_OK;
  COVEY_TRY(project(c, unless_ignored, c->d_narrow, a_of(p), c->x_side));
  return scatter(c, c->x_side, (covey_input){0}, g->d_x, p->k);
}

/* It is never followed, and is aligned as scratch is. */
enum { REHEARSAL_ADDRESS = 4096 };

/* NOLINTBEGIN(performance-no-int-to-ptr): a rehearsal has no memory */
static covey_output take_matrix(const composition *c, uintptr_t *next, int64_t cols) {
  const covey_output taken = {(void *)*next, covey_lora_padded(cols), 1};
  *next += (uintptr_t)(c->call->problem.tokens * taken.row_stride *
                       covey_dtype_size(c->call->options.dtype));
  return taken;
}

/* Returns the bytes that it takes from `start` on. */
static size_t lay_out(composition *c, uintptr_t start) {
  const covey_lora_problem *p = &c->call->problem;
  c->route = covey_lora_routing(p, (char *)start);
  uintptr_t next = start + covey_lora_routing_bytes(p);
  c->x_side = take_matrix(c, &next, p->k);
  c->out_side = take_matrix(c, &next, p->n);
  c->narrow = take_matrix(c, &next, p->lora.rank);
  c->d_narrow = take_matrix(c, &next, c->use == COVEY_ROUTE_FOR_BACKWARD ? p->lora.rank : 0);
  return next - start;
}
/* NOLINTEND(performance-no-int-to-ptr) */

static covey_status with_scratch(composition c, covey_status (*pass)(const composition *c)) {
  const covey_backend_functions *backend = c.context->backend;
  const size_t own_bytes = lay_out(&c, REHEARSAL_ADDRESS);
  size_t product_bytes = 0;
  if (backend->gemm->ragged_scratch) {
    composition rehearsal = c;
    rehearsal.product_bytes = &product_bytes;
    COVEY_TRY(pass(&rehearsal));
  }
  char *scratch = NULL;
  COVEY_TRY(backend->allocate(c.context, own_bytes + product_bytes, c.stream, &scratch));
  lay_out(&c, (uintptr_t)scratch);
  if (product_bytes) c.product_scratch = scratch + own_bytes;
  return backend->release(c.context, scratch, c.stream, pass(&c));
}

covey_status covey_compose_lora(covey_context *context, const covey_lora_call *call,
                                covey_stream stream) {
  return with_scratch((composition){context, stream, call, .use = COVEY_ROUTE_FOR_FORWARD},
                      forward);
}

covey_status covey_compose_lora_backward(covey_context *context, const covey_lora_call *call,
                                         covey_stream stream) {
  return with_scratch((composition){context, stream, call, .use = COVEY_ROUTE_FOR_BACKWARD},
                      backward);
}
