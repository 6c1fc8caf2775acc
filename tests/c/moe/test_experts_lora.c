/* A layer with adapters, against the same layer with merged weights. Small integers make both
 * exact. */
#include <stdlib.h>

#include "support/device.h"
#include "support/refusal.h"
#include "support/rng.h"

enum { TOKENS = 21, TOP_K = 2, EXPERTS = 4, SIDE = 10, WIDTH = 7, P = 2 * WIDTH };
enum { MOST_ELEMENTS = TOKENS * TOP_K * P, MOST_ARRAYS = 64 };

typedef struct stack {
  int64_t rows, cols;
  float values[MOST_ELEMENTS];
} stack;

typedef struct adapted {
  stack base, a, b;
} adapted;

static device on;
static rng generator = {1};
static void *arrays[MOST_ARRAYS];
static int array_count;

static stack new_stack(int64_t rows, int64_t cols) {
  stack x = {.rows = rows, .cols = cols};
  for (int at = 0; at < MOST_ELEMENTS; ++at) x.values[at] = (float)rng_between(&generator, -1, 1);
  return x;
}

static adapted new_adapted(int64_t n, int64_t k, int64_t rank) {
  return (adapted){new_stack(n, k), new_stack(rank, k), new_stack(n, rank)};
}

static float element(const stack *x, bool is_transposed, int64_t expert, int64_t i, int64_t j) {
  return x
      ->values[expert * x->rows * x->cols + (is_transposed ? j * x->cols + i : i * x->cols + j)];
}

/* Adds x y, for each expert. */
static void add_product(stack *to, const stack *x, bool turns_x, const stack *y, bool turns_y) {
  for (int64_t at = 0; at < EXPERTS * to->rows * to->cols; ++at) {
    const int64_t j = at % to->cols, i = at / to->cols % to->rows, e = at / to->cols / to->rows;
    for (int64_t k = 0; k < (turns_x ? x->rows : x->cols); ++k)
      to->values[at] += element(x, turns_x, e, i, k) * element(y, turns_y, e, k, j);
  }
}

static adapted merged(adapted x) {
  add_product(&x.base, &x.b, false, &x.a, false);
  x.a.rows = x.b.cols = 0;
  return x;
}

static void *upload(const void *from, size_t bytes) {
  if (array_count == MOST_ARRAYS) abort();
  return arrays[array_count++] = device_copy_of(&on, from, bytes);
}

static void release_arrays(void) {
  while (array_count > 0) on.memory->release(arrays[--array_count]);
}

static covey_stack_input as_input(const stack *x) {
  return (covey_stack_input){upload(x->values, sizeof x->values), x->rows * x->cols, x->cols, 1};
}

static covey_stack_output output_like(const stack *x) {
  return (covey_stack_output){upload(x->values, sizeof x->values), x->rows * x->cols, x->cols, 1};
}

static covey_input matrix_of(const stack *x) { return (covey_input){as_input(x).data, x->cols, 1}; }

static covey_output matrix_like(const stack *x) {
  return (covey_output){output_like(x).data, x->cols, 1};
}

static covey_lora lora_of(const adapted *x) {
  return (covey_lora){x->a.rows, as_input(&x->a), as_input(&x->b)};
}

typedef struct layer {
  covey_experts_options options;
  covey_experts_problem problem;
  covey_experts_gradients gradients;
} layer;

/* All that the adapters leave alone comes from one seed. Expert 1 is idle. */
static layer layer_of(const adapted *up, const adapted *down) {
  const rng kept = generator;
  generator = (rng){7};
  int32_t index[TOKENS * TOP_K];
  for (int at = 0; at < TOKENS * TOP_K; ++at) {
    index[at] = (int32_t)rng_between(&generator, 0, EXPERTS - 1);
    if (index[at] == 1) index[at] = -1;
  }
  const stack hidden = new_stack(TOKENS, SIDE), weights = new_stack(TOKENS, TOP_K);
  const stack d_out = new_stack(TOKENS, SIDE), projected = new_stack((int64_t)TOKENS * TOP_K, P);
  generator = kept;
  return (layer){{.size = sizeof(covey_experts_options),
                  .dtype = COVEY_F32,
                  .activation = COVEY_RELU,
                  .gate_up_lora = lora_of(up),
                  .down_lora = lora_of(down)},
                 {.size = sizeof(covey_experts_problem),
                  .choices = {.tokens = TOKENS,
                              .top_k = TOP_K,
                              .experts = EXPERTS,
                              .index = {upload(index, sizeof index), TOP_K, 1},
                              .type = COVEY_INT32},
                  .hidden_size = SIDE,
                  .width = WIDTH,
                  .hidden = matrix_of(&hidden),
                  .weights = matrix_of(&weights),
                  .gate_up = as_input(&up->base),
                  .down = as_input(&down->base),
                  .projected = matrix_like(&projected),
                  .out = matrix_like(&hidden)},
                 {.size = sizeof(covey_experts_gradients),
                  .d_out = matrix_of(&d_out),
                  .d_weights = matrix_like(&weights),
                  .d_down = output_like(&down->base),
                  .d_projected = matrix_like(&projected),
                  .d_hidden = matrix_like(&hidden),
                  .d_gate_up = output_like(&up->base),
                  .d_gate_up_lora = {output_like(&up->a), output_like(&up->b)},
                  .d_down_lora = {output_like(&down->a), output_like(&down->b)}}};
}

static void train(const layer *l) {
  REQUIRE_OK(covey_experts_up(on.context, &l->options, &l->problem, on.stream));
  REQUIRE_OK(covey_experts_down(on.context, &l->options, &l->problem, on.stream));
  REQUIRE_OK(
      covey_experts_down_backward(on.context, &l->options, &l->problem, &l->gradients, on.stream));
  REQUIRE_OK(
      covey_experts_up_backward(on.context, &l->options, &l->problem, &l->gradients, on.stream));
}

static stack download(const void *from, int64_t rows, int64_t cols) {
  stack x = {.rows = rows, .cols = cols};
  on.memory->copy(&on, x.values, from, sizeof x.values);
  return x;
}

static bool holds(const void *found, const stack *expected, int64_t count) {
  const stack x = download(found, 0, 0);
  for (int64_t at = 0; at < count; ++at)
    if (x.values[at] != expected->values[at]) return false;
  return true;
}

static bool are_equal(const void *x, const void *y) {
  const stack expected = download(y, 0, 0);
  return holds(x, &expected, MOST_ELEMENTS);
}

/* By the chain rule, from the merged weights' gradient. */
static void check_gradients(const adapted *x, covey_lora_gradients found, const void *d_merged) {
  const stack d_w = download(d_merged, x->base.rows, x->base.cols);
  stack d_a = {.rows = x->a.rows, .cols = x->a.cols}, d_b = {.rows = x->b.rows, .cols = x->b.cols};
  add_product(&d_a, &x->b, true, &d_w, false);
  add_product(&d_b, &d_w, false, &x->a, true);
  CHECK(holds(found.d_a.data, &d_a, EXPERTS * d_a.rows * d_a.cols));
  CHECK(holds(found.d_b.data, &d_b, EXPERTS * d_b.rows * d_b.cols));
}

static void acts_as_the_merged_layer(int64_t up_rank, int64_t down_rank) {
  const adapted up = new_adapted(P, SIDE, up_rank), down = new_adapted(SIDE, WIDTH, down_rank);
  const adapted whole_up = merged(up), whole_down = merged(down);
  const layer found = layer_of(&up, &down), expected = layer_of(&whole_up, &whole_down);
  train(&expected);
  REQUIRE_OK(covey_experts(on.context, &found.options, &found.problem, on.stream));
  CHECK(are_equal(found.problem.out.data, expected.problem.out.data));
  train(&found);
  CHECK(are_equal(found.problem.out.data, expected.problem.out.data));
  CHECK(are_equal(found.problem.projected.data, expected.problem.projected.data));
  const covey_experts_gradients *g = &found.gradients, *h = &expected.gradients;
  CHECK(are_equal(g->d_hidden.data, h->d_hidden.data));
  CHECK(are_equal(g->d_weights.data, h->d_weights.data));
  const stack d_gate_up = download(h->d_gate_up.data, P, SIDE),
              d_down = download(h->d_down.data, SIDE, WIDTH);
  CHECK(holds(g->d_gate_up.data, &d_gate_up, (int64_t)EXPERTS * P * SIDE));
  CHECK(holds(g->d_down.data, &d_down, (int64_t)EXPERTS * SIDE * WIDTH));
  check_gradients(&up, g->d_gate_up_lora, h->d_gate_up.data);
  check_gradients(&down, g->d_down_lora, h->d_down.data);
  release_arrays();
}

static covey_status run_whole(const layer *l) {
  return covey_experts(on.context, &l->options, &l->problem, on.stream);
}

static void bad_adapters_are_refused(void) {
  const adapted up = new_adapted(P, SIDE, 2), down = new_adapted(SIDE, WIDTH, 3);
  const layer good = layer_of(&up, &down);
  const stack before = download(good.problem.out.data, TOKENS, SIDE);
  layer bad = good;
  bad.options.down_lora.rank = -1;
  FAILS(run_whole(&bad), COVEY_INVALID_ARGUMENT, "down_lora.rank");
  bad.options.down_lora.rank = COVEY_MAX_LAYER_SIDE + 1;
  FAILS(run_whole(&bad), COVEY_UNSUPPORTED, "down_lora.rank");
  /* The first half does not look at down's adapter. */
  REQUIRE_OK(covey_experts_up(on.context, &bad.options, &bad.problem, on.stream));
  bad = good;
  bad.options.gate_up_lora.b.data = NULL;
  FAILS(run_whole(&bad), COVEY_INVALID_ARGUMENT, "gate_up_lora.b");
  bad = good;
  bad.options.down_lora.a.data = good.problem.out.data;
  FAILS(run_whole(&bad), COVEY_INVALID_ARGUMENT, "down_lora.a");
  bad = good;
  bad.gradients.d_down_lora.d_b.data = good.gradients.d_down_lora.d_a.data;
  FAILS(covey_experts_down_backward(on.context, &bad.options, &bad.problem, &bad.gradients,
                                    on.stream),
        COVEY_INVALID_ARGUMENT, "d_down_lora.d_b");
  CHECK(holds(good.problem.out.data, &before, MOST_ELEMENTS));
  release_arrays();
}

int main(int argc, char **argv) {
  on = device_from_arguments(argc, argv);
  acts_as_the_merged_layer(1, 4);
  acts_as_the_merged_layer(3, 0);
  acts_as_the_merged_layer(0, 2);
  bad_adapters_are_refused();
  device_close(&on);
  return check_summary();
}
