/* Every operation refuses an output that shares one element with another array, writes nothing
 * then, and takes the same call once they only touch. All arrays are views of one block. */
#include <stdlib.h>

#include "support/device.h"
#include "support/refusal.h"

enum { FLOATS = 1 << 14, PITCH = 16, INDICES = FLOATS - 16, FAR = 8192 };

typedef struct block {
  device on;
  float *data; /* The device's. */
  float before[FLOATS], after[FLOATS];
} block;

static const covey_gemm_options f32 = {.size = sizeof f32, .dtype = COVEY_F32};

/* Small integers, so that products are exact; and at INDICES, the offsets 0, 2, 4 and then zeros.
 */
static void refill(block *b) {
  static const int32_t indices[FLOATS - INDICES] = {0, 2, 4};
  for (int at = 0; at < INDICES; at++) b->before[at] = (float)(at % 7 - 3);
  memcpy(&b->before[INDICES], indices, sizeof indices);
  b->on.memory->copy(&b->on, b->data, b->before, sizeof b->before);
}

static bool has_changed(block *b) {
  b->on.memory->copy(&b->on, b->after, b->data, sizeof b->after);
  return memcmp((const char *)b->after, (const char *)b->before, sizeof b->after) != 0;
}

#define OVERLAPS(call, ...)                                                                        \
  (refill(b), FAILS(call, COVEY_INVALID_ARGUMENT, __VA_ARGS__), (void)CHECK(!has_changed(b)))
#define RUNS(call)                                                                                 \
  (refill(b), (void)CHECK_THAT((call) == COVEY_OK && has_changed(b), "%s", covey_last_error()))

static covey_input in(const block *b, int64_t at) { return (covey_input){b->data + at, PITCH, 1}; }
static covey_output out(const block *b, int64_t at) {
  return (covey_output){b->data + at, PITCH, 1};
}

/* 8 by 8 by 8, with its factors far from the start of the block. */
static covey_gemm_problem product_at(const block *b, int64_t at) {
  return (covey_gemm_problem){8, 8, 8, in(b, FAR), in(b, FAR + 8), .d = out(b, at), .alpha = 1};
}

static covey_status gemm(const block *b, const covey_gemm_problem *problems, int64_t count) {
  return covey_gemm(b->on.context, &f32, problems, count, b->on.stream);
}

static void shifted_rows(block *b) {
  covey_gemm_problem p = product_at(b, PITCH);
  p.a = in(b, 0);
  OVERLAPS(gemm(b, &p, 1), "problem 0: the output D overlaps A of problem 0", "8 by 8", "(16, 1)");
  p.alpha = 0; /* What is not read is no input. */
  RUNS(gemm(b, &p, 1));

  p = product_at(b, PITCH);
  p.beta = 1;
  p.c = in(b, 0);
  OVERLAPS(gemm(b, &p, 1), "D overlaps C");
  p.c = p.bias = in(b, PITCH);
  RUNS(gemm(b, &p, 1));
  p.bias = (covey_input){b->data + 8 * PITCH, 0, 1};
  OVERLAPS(gemm(b, &p, 1), "D overlaps bias");

  p = product_at(b, 0);
  p.d.row_stride = 7;
  OVERLAPS(gemm(b, &p, 1), "problem 0: the output D overlaps itself", "(7, 1)");
}

static void blocks_of_one_matrix(block *b) {
  covey_gemm_problem list[] = {product_at(b, 0), product_at(b, 4 * PITCH)};
  OVERLAPS(gemm(b, list, 2), "problem 1: the output D overlaps D of problem 0");
  list[1] = product_at(b, 7 * PITCH + 7);
  OVERLAPS(gemm(b, list, 2), "problem 1: the output D overlaps D of problem 0");
  list[1] = product_at(b, 8);
  RUNS(gemm(b, list, 2));
  for (int row = 0; row < 8; row++) {
    for (int col = 0; col < PITCH; col++) {
      float sum = 0;
      for (int k = 0; k < 8; k++)
        sum += b->before[FAR + row * PITCH + k] * b->before[FAR + 8 + k * PITCH + col % 8];
      CHECK(b->after[row * PITCH + col] == sum);
    }
  }
  list[0].beta = 1; /* Only a problem's own D may be its C. */
  list[0].c = in(b, 8);
  OVERLAPS(gemm(b, list, 2), "problem 1: the output D overlaps C of problem 0");
}

static void vouching(block *b) {
  covey_gemm_options options = f32;
  covey_gemm_problem list[] = {product_at(b, 0), product_at(b, 7)};
  const char *kernels[2];
  covey_plan *plan = NULL;
  OVERLAPS(covey_plan_create(b->on.context, &options, list, 2, b->on.stream, &plan), "overlaps");
  options.fresh_outputs = 2;
  FAILS(covey_gemm_explain(b->on.context, &options, list, 2, kernels), COVEY_INVALID_ARGUMENT,
        "fresh_outputs", "2");
  options.fresh_outputs = 1;
  REQUIRE_OK(covey_plan_create(b->on.context, &options, list, 2, b->on.stream, &plan));
  OVERLAPS(covey_plan_rebind(plan, list, 2, b->on.stream), "overlaps");
  covey_plan_destroy(plan);
  options.size =
      offsetof(covey_gemm_options, fresh_outputs); /* The field is then not the caller's. */
  OVERLAPS(covey_gemm(b->on.context, &options, list, 2, b->on.stream), "overlaps");
}

static void ragged_products(block *b) {
  const covey_ragged_problem valid = {sizeof valid,          product_at(b, 0),  {.d = 8}, 2,
                                      b->data + INDICES + 1, .cut = COVEY_CUT_K};
  covey_ragged_problem p = valid;
#define RAGGED covey_gemm_ragged(b->on.context, &f32, &p, b->on.stream)
  RUNS(RAGGED);
  p.group_strides.d = 7;
  OVERLAPS(RAGGED, "D overlaps itself", "2 by 8 by 8", "(7, 16, 1)");
  p.group_strides.d = FAR - 7 * PITCH - 7; /* Only the second group reaches it. */
  OVERLAPS(RAGGED, "D overlaps A");
  p.group_strides.d = INDICES + 1 - 7 * PITCH - 7;
  OVERLAPS(RAGGED, "D overlaps offsets");

  p = valid;
  p.cut = COVEY_CUT_M;
  p.group_strides = (covey_group_strides){.b = -FAR};
  RUNS(RAGGED);
  p.group_strides.b -= 1;
  OVERLAPS(RAGGED, "D overlaps B");
}

/* Four tokens with two heads of two elements, in a row of PITCH. */
#define HEADS(at) {b->data + (at), PITCH, 2, 1}

static void attentions(block *b) {
  covey_attention_options o = {.size = sizeof o, .dtype = COVEY_F32};
  const covey_indices offsets = {b->data + INDICES, COVEY_INT32};
  const covey_attention_problem whole = {
      4, 4, 2, 2, 2, 2, HEADS(0), HEADS(4), HEADS(8), HEADS(12), .lse = out(b, FAR)};
  covey_varlen_problem p = {sizeof p, whole, 2, offsets, .k_offsets = offsets};
  covey_attention_gradients g = {HEADS(256), .d_q = HEADS(260), HEADS(264), HEADS(268)};
  covey_context *context = b->on.context;
  covey_stream stream = b->on.stream;
  RUNS(covey_attention(context, &o, &p.whole, 1, stream));
  RUNS(covey_varlen_attention(context, &o, &p, stream));
  RUNS(covey_attention_backward(context, &o, &p.whole, &g, 1, stream));
  RUNS(covey_varlen_attention_backward(context, &o, &p, &g, stream));

  g.d_k.data = b->data + 263;
  OVERLAPS(covey_attention_backward(context, &o, &p.whole, &g, 1, stream), "d_k overlaps d_q");
  g.d_k.data = b->data + FAR + PITCH + 3;
  OVERLAPS(covey_varlen_attention_backward(context, &o, &p, &g, stream), "d_k overlaps lse");

  p.whole.lse = (covey_output){b->data + INDICES + 2, 4, 1};
  OVERLAPS(covey_varlen_attention(context, &o, &p, stream), "lse overlaps q_offsets");
  p.whole.lse.data = b->data + INDICES + 4;
  p.used_keys.data = b->data + INDICES + 3;
  OVERLAPS(covey_varlen_attention(context, &o, &p, stream), "lse overlaps used_keys");
  p.whole = whole;
  p.whole.out.head_stride = 1;
  OVERLAPS(covey_varlen_attention(context, &o, &p, stream), "out overlaps itself");

  covey_attention_problem list[] = {whole, whole};
  list[1].lse.data = NULL;
  list[1].out.data = b->data + 3 * PITCH + 15;
  OVERLAPS(covey_attention(context, &o, list, 2, stream), "problem 1: the output out overlaps out",
           "of problem 0");
  const char *kernels[2];
  o.fresh_outputs = 1;
  CHECK(covey_attention_explain(context, &o, list, 2, kernels) == COVEY_OK);
}

/* Four tokens that choose the first of two experts, whose matrices are 4 by 4. */
#define STACK(at) {b->data + (at), 4, PITCH, 1}

static void expert_layers(block *b) {
  covey_experts_options o = {.size = sizeof o, .dtype = COVEY_F32, .gating = COVEY_GATE_NONE};
  const covey_choices choices = {4, 1, 2, .index = {b->data + INDICES + 4, 1, 1}};
  covey_experts_problem p = {sizeof p,
                             choices,
                             4,
                             4,
                             in(b, 0),
                             in(b, 4),
                             STACK(FAR),
                             .down = STACK(FAR + 8),
                             .projected = out(b, 8),
                             .out = out(b, 12)};
  covey_experts_gradients g = {sizeof g, in(b, 256), .d_down = STACK(260),
                               .d_projected = out(b, 268), .d_gate_up = STACK(512)};
  covey_context *context = b->on.context;
  covey_stream stream = b->on.stream;
  RUNS(covey_experts(context, &o, &p, stream));
  RUNS(covey_experts_down_backward(context, &o, &p, &g, stream));
  RUNS(covey_experts_up_backward(context, &o, &p, &g, stream));

  g.d_projected = out(b, 267);
  OVERLAPS(covey_experts_down_backward(context, &o, &p, &g, stream), "d_projected overlaps d_down");
  g.d_gate_up.expert_stride = 3;
  OVERLAPS(covey_experts_up_backward(context, &o, &p, &g, stream), "d_gate_up overlaps itself");
  p.out = out(b, 11);
  OVERLAPS(covey_experts_down(context, &o, &p, stream), "out overlaps projected");
  p.projected = out(b, FAR + 3 * PITCH + 7);
  OVERLAPS(covey_experts_up(context, &o, &p, stream), "projected overlaps gate_up");
  p.out = out(b, 13);
  OVERLAPS(covey_experts(context, &o, &p, stream), "out overlaps hidden");
  const char *path = NULL;
  o.fresh_outputs = 1;
  CHECK(covey_experts_explain(context, &o, &p, &path) == COVEY_OK);

  int32_t *words = (int32_t *)b->data;
  covey_route_problem route = {sizeof route, choices, words, words + 2, words + 6};
  RUNS(covey_route(context, &route, stream));
  route.rows = words + 5;
  OVERLAPS(covey_route(context, &route, stream), "rows overlaps order");
  route.rows = words + INDICES + 7;
  OVERLAPS(covey_route(context, &route, stream), "rows overlaps choices.index");
}

int main(int argc, char **argv) {
  block *b = must_allocate(1, sizeof *b);
  b->on = device_from_arguments(argc, argv);
  b->data = b->on.memory->allocate(sizeof b->before);
  shifted_rows(b);
  blocks_of_one_matrix(b);
  vouching(b);
  ragged_products(b);
  attentions(b);
  expert_layers(b);
  b->on.memory->release(b->data);
  device_close(&b->on);
  free(b);
  return check_summary();
}
