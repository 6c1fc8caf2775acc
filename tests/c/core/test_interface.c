/* What compiled programs rely on: the header's layouts and values, and the small functions. */
#include "covey.h"

#include <stdio.h>
#include <string.h>

#include "support/refusal.h"

_Static_assert(sizeof(covey_gemm_problem) == 192, "the record never changes size");
_Static_assert(offsetof(covey_gemm_problem, k) == 16 && offsetof(covey_gemm_problem, a) == 24 &&
                   offsetof(covey_gemm_problem, b) == 48 && offsetof(covey_gemm_problem, c) == 72 &&
                   offsetof(covey_gemm_problem, bias) == 96 &&
                   offsetof(covey_gemm_problem, d) == 120 &&
                   offsetof(covey_gemm_problem, alpha) == 144 &&
                   offsetof(covey_gemm_problem, beta) == 152,
               "the record's fields never move");
_Static_assert(offsetof(covey_gemm_options, dtype) == 8 &&
                   offsetof(covey_gemm_options, out_dtype) == 12 &&
                   offsetof(covey_gemm_options, bias_dtype) == 16 &&
                   offsetof(covey_gemm_options, allow_tf32) == 20 &&
                   offsetof(covey_gemm_options, kernel) == 24 &&
                   offsetof(covey_gemm_options, fresh_outputs) == 32 &&
                   offsetof(covey_gemm_options, b_quantization) == 40 &&
                   offsetof(covey_gemm_options, a_quantization) == 48 &&
                   offsetof(covey_context_options, backend) == 8 &&
                   offsetof(covey_context_options, device) == 12 &&
                   offsetof(covey_context_options, allocator) == 16 &&
                   offsetof(covey_context_options, threads) == 40 &&
                   offsetof(covey_context_options, max_threads) == 64,
               "options grow only at their end");
_Static_assert(sizeof(covey_scales) == 56 && offsetof(covey_scales, group_stride) == 8 &&
                   offsetof(covey_scales, row_stride) == 16 &&
                   offsetof(covey_scales, col_stride) == 24 &&
                   offsetof(covey_scales, block_rows) == 32 &&
                   offsetof(covey_scales, block_cols) == 40 && offsetof(covey_scales, type) == 48 &&
                   sizeof(covey_quantization) == 160 &&
                   offsetof(covey_quantization, pairing) == 4 &&
                   offsetof(covey_quantization, scales) == 8 &&
                   offsetof(covey_quantization, global_scales) == 64,
               "a quantisation keeps its size and layout");
_Static_assert(sizeof(covey_group_strides) == 40 && offsetof(covey_group_strides, b) == 8 &&
                   offsetof(covey_group_strides, c) == 16 &&
                   offsetof(covey_group_strides, bias) == 24 &&
                   offsetof(covey_group_strides, d) == 32,
               "group strides lie inside another struct, and so never grow");
_Static_assert(offsetof(covey_ragged_problem, whole) == 8 &&
                   offsetof(covey_ragged_problem, group_strides) == 200 &&
                   offsetof(covey_ragged_problem, groups) == 240 &&
                   offsetof(covey_ragged_problem, offsets) == 248 &&
                   offsetof(covey_ragged_problem, offset_type) == 256 &&
                   offsetof(covey_ragged_problem, cut) == 260,
               "a ragged problem grows only at its end");
_Static_assert(sizeof(covey_heads_input) == 32 && sizeof(covey_heads_output) == 32 &&
                   offsetof(covey_heads_input, token_stride) == 8 &&
                   offsetof(covey_heads_input, head_stride) == 16 &&
                   offsetof(covey_heads_output, token_stride) == 8 &&
                   offsetof(covey_heads_output, head_stride) == 16 && sizeof(covey_indices) == 16 &&
                   offsetof(covey_indices, type) == 8,
               "arrays lie inside other structs, and so never grow");
_Static_assert(sizeof(covey_attention_problem) == 256 &&
                   offsetof(covey_attention_problem, keys) == 8 &&
                   offsetof(covey_attention_problem, heads) == 16 &&
                   offsetof(covey_attention_problem, kv_heads) == 24 &&
                   offsetof(covey_attention_problem, dim) == 32 &&
                   offsetof(covey_attention_problem, v_dim) == 40 &&
                   offsetof(covey_attention_problem, q) == 48 &&
                   offsetof(covey_attention_problem, k) == 80 &&
                   offsetof(covey_attention_problem, v) == 112 &&
                   offsetof(covey_attention_problem, out) == 144 &&
                   offsetof(covey_attention_problem, lse) == 176 &&
                   offsetof(covey_attention_problem, bias) == 200 &&
                   offsetof(covey_attention_problem, sinks) == 232 &&
                   offsetof(covey_attention_problem, alibi_slopes) == 240 &&
                   offsetof(covey_attention_problem, lse_remainder) == 248,
               "attention's record keeps its size and layout");
_Static_assert(offsetof(covey_attention_options, dtype) == 8 &&
                   offsetof(covey_attention_options, causal) == 12 &&
                   offsetof(covey_attention_options, anchor) == 16 &&
                   offsetof(covey_attention_options, has_scale) == 20 &&
                   offsetof(covey_attention_options, scale) == 24 &&
                   offsetof(covey_attention_options, softcap) == 32 &&
                   offsetof(covey_attention_options, window_left) == 40 &&
                   offsetof(covey_attention_options, window_right) == 48 &&
                   offsetof(covey_attention_options, kernel) == 56 &&
                   offsetof(covey_attention_options, deterministic) == 64 &&
                   offsetof(covey_attention_options, fresh_outputs) == 72 &&
                   offsetof(covey_attention_options, bias_dtype) == 80 &&
                   offsetof(covey_attention_options, sinks_dtype) == 84 &&
                   offsetof(covey_attention_options, slopes_dtype) == 88 &&
                   offsetof(covey_attention_options, bias_is_mask) == 92 &&
                   offsetof(covey_attention_options, dropout) == 96 &&
                   offsetof(covey_attention_options, seed) == 104 &&
                   offsetof(covey_attention_options, seed_addend) == 112,
               "attention's options grow only at their end");
_Static_assert(sizeof(covey_attention_gradients) == 192 &&
                   offsetof(covey_attention_gradients, d_lse) == 32 &&
                   offsetof(covey_attention_gradients, d_q) == 56 &&
                   offsetof(covey_attention_gradients, d_k) == 88 &&
                   offsetof(covey_attention_gradients, d_v) == 120 &&
                   offsetof(covey_attention_gradients, d_bias) == 152 &&
                   offsetof(covey_attention_gradients, d_sinks) == 184,
               "the gradients' record keeps its size and layout");
_Static_assert(offsetof(covey_varlen_problem, whole) == 8 &&
                   offsetof(covey_varlen_problem, sequences) == 264 &&
                   offsetof(covey_varlen_problem, q_offsets) == 272 &&
                   offsetof(covey_varlen_problem, k_offsets) == 288 &&
                   offsetof(covey_varlen_problem, used_keys) == 304 &&
                   offsetof(covey_varlen_problem, slopes_stride) == 320 &&
                   offsetof(covey_varlen_problem, pages) == 328 && sizeof(covey_pages) == 80,
               "a packed batch grows only at its end");
_Static_assert(sizeof(covey_rotary) == 80 && offsetof(covey_append_problem, pages) == 248 &&
                   offsetof(covey_append_problem, rotary) == 352 &&
                   offsetof(covey_append_problem, own_pages) == 456,
               "an append grows only at its end");
_Static_assert(sizeof(covey_member_strides) == 128 && offsetof(covey_batched_problem, first) == 8 &&
                   offsetof(covey_batched_problem, members) == 264 &&
                   offsetof(covey_batched_problem, strides) == 272 &&
                   offsetof(covey_batched_problem, key_mask) == 400,
               "a batch grows only at its end");
_Static_assert(sizeof(covey_choices) == 56 && offsetof(covey_choices, top_k) == 8 &&
                   offsetof(covey_choices, experts) == 16 && offsetof(covey_choices, index) == 24 &&
                   offsetof(covey_choices, type) == 48 && sizeof(covey_stack_input) == 32 &&
                   sizeof(covey_stack_output) == 32 &&
                   offsetof(covey_stack_input, expert_stride) == 8 &&
                   offsetof(covey_stack_input, row_stride) == 16 &&
                   offsetof(covey_stack_output, expert_stride) == 8 &&
                   offsetof(covey_stack_output, row_stride) == 16,
               "choices and stacks lie inside other structs, and so never grow");
_Static_assert(offsetof(covey_route_problem, choices) == 8 &&
                   offsetof(covey_route_problem, offsets) == 64 &&
                   offsetof(covey_route_problem, order) == 72 &&
                   offsetof(covey_route_problem, rows) == 80,
               "a routing grows only at its end");
_Static_assert(offsetof(covey_experts_options, dtype) == 8 &&
                   offsetof(covey_experts_options, weights_dtype) == 12 &&
                   offsetof(covey_experts_options, activation) == 16 &&
                   offsetof(covey_experts_options, gating) == 20 &&
                   offsetof(covey_experts_options, allow_tf32) == 24 &&
                   offsetof(covey_experts_options, fresh_outputs) == 32 &&
                   offsetof(covey_experts_options, gate_up_quantization) == 40 &&
                   offsetof(covey_experts_options, down_quantization) == 48 &&
                   offsetof(covey_experts_options, limit) == 56 &&
                   offsetof(covey_experts_options, clamp) == 64 &&
                   offsetof(covey_experts_options, quantize_activations) == 72 &&
                   offsetof(covey_experts_options, gate_up_lora) == 80 &&
                   offsetof(covey_experts_options, down_lora) == 152 &&
                   offsetof(covey_lora, a) == 8 && offsetof(covey_lora, b) == 40,
               "a layer's options grow only at their end");
_Static_assert(offsetof(covey_quantize_problem, dtype) == 8 &&
                   offsetof(covey_quantize_problem, groups) == 16 &&
                   offsetof(covey_quantize_problem, x) == 40 &&
                   offsetof(covey_quantize_problem, data) == 72 &&
                   offsetof(covey_quantize_problem, quantization) == 104,
               "a problem of quantising grows only at its end");
_Static_assert(offsetof(covey_experts_problem, choices) == 8 &&
                   offsetof(covey_experts_problem, hidden_size) == 64 &&
                   offsetof(covey_experts_problem, width) == 72 &&
                   offsetof(covey_experts_problem, hidden) == 80 &&
                   offsetof(covey_experts_problem, weights) == 104 &&
                   offsetof(covey_experts_problem, gate_up) == 128 &&
                   offsetof(covey_experts_problem, gate_up_bias) == 160 &&
                   offsetof(covey_experts_problem, down) == 184 &&
                   offsetof(covey_experts_problem, down_bias) == 216 &&
                   offsetof(covey_experts_problem, projected) == 240 &&
                   offsetof(covey_experts_problem, out) == 264,
               "a layer grows only at its end");
_Static_assert(offsetof(covey_experts_gradients, d_out) == 8 &&
                   offsetof(covey_experts_gradients, d_weights) == 32 &&
                   offsetof(covey_experts_gradients, d_down) == 56 &&
                   offsetof(covey_experts_gradients, d_down_bias) == 88 &&
                   offsetof(covey_experts_gradients, d_projected) == 112 &&
                   offsetof(covey_experts_gradients, d_hidden) == 136 &&
                   offsetof(covey_experts_gradients, d_gate_up) == 160 &&
                   offsetof(covey_experts_gradients, d_gate_up_bias) == 192 &&
                   offsetof(covey_experts_gradients, d_gate_up_lora) == 216 &&
                   offsetof(covey_experts_gradients, d_down_lora) == 280 &&
                   offsetof(covey_lora_gradients, d_b) == 32,
               "a layer's gradients grow only at their end");
_Static_assert(offsetof(covey_lora_options, fresh_outputs) == 16 &&
                   offsetof(covey_lora_problem, index) == 40 &&
                   offsetof(covey_lora_problem, lora) == 64 &&
                   offsetof(covey_lora_problem, x) == 136 &&
                   offsetof(covey_lora_problem, scale) == 208 &&
                   offsetof(covey_apply_lora_gradients, d_lora) == 56,
               "LoRA's structs grow only at their end");
_Static_assert(COVEY_F16 == 1 && COVEY_BF16 == 2 && COVEY_F32 == 3 && COVEY_F64 == 4 &&
                   COVEY_INT32 == 0 && COVEY_INT64 == 1 && COVEY_CUT_NONE == 0 &&
                   COVEY_CUT_M == 1 && COVEY_CUT_N == 2 && COVEY_CUT_K == 3 &&
                   COVEY_BOTTOM_RIGHT == 0 && COVEY_TOP_LEFT == 1 && COVEY_SILU == 0 &&
                   COVEY_GELU == 1 && COVEY_GELU_TANH == 2 && COVEY_RELU == 3 &&
                   COVEY_IDENTITY == 4 && COVEY_GATE_CONCATENATED == 0 &&
                   COVEY_GATE_INTERLEAVED == 1 && COVEY_GATE_NONE == 2,
               "enumerators keep their values");

static void statuses_have_their_names(void) {
  static const char *const names[] = {"COVEY_OK",          "COVEY_INVALID_ARGUMENT",
                                      "COVEY_UNSUPPORTED", "COVEY_OUT_OF_MEMORY",
                                      "COVEY_NO_DEVICE",   "COVEY_DRIVER_ERROR"};
  for (int i = 0; i < 6; i++) CHECK(strcmp(covey_status_name((covey_status)i), names[i]) == 0);
  covey_status unknown;
  memset(&unknown, 0xff, sizeof unknown);
  CHECK(covey_status_name(unknown) != NULL);
}

static void versions_agree(void) {
  char version[32];
  snprintf(version, sizeof version, "%d.%d.%d", COVEY_VERSION_MAJOR, COVEY_VERSION_MINOR,
           COVEY_VERSION_PATCH);
  CHECK(strcmp(covey_version(), version) == 0);
#ifdef COVEY_HAS_CUDA
  CHECK(strstr(covey_gpu_targets(), "sm_90a"));
#else
  CHECK(covey_gpu_targets()[0] == '\0');
#endif
}

static void null_means_what_the_header_says(void) {
  covey_context *context = NULL;
  if (!CHECK(covey_context_create(NULL, &context) == COVEY_OK)) return;
  CHECK(strstr(covey_context_description(context), "CPU"));
  CHECK(covey_kernel_name(context, COVEY_F32, 0) != NULL);
  CHECK(covey_kernel_name(context, COVEY_F32, -1) == NULL);
  CHECK(covey_kernel_name(context, COVEY_F32, INT32_MAX) == NULL);
  CHECK(covey_kernel_name(context, COVEY_DTYPE_DEFAULT, 0) == NULL);
  CHECK(covey_attention_kernel_name(context, COVEY_F32, 0) != NULL);
  CHECK(covey_attention_kernel_name(context, COVEY_F32, -1) == NULL);
  CHECK(covey_attention_kernel_name(context, COVEY_DTYPE_DEFAULT, 0) == NULL);
  const covey_gemm_options gemm = {.size = sizeof gemm, .dtype = COVEY_F32};
  const covey_attention_options attention = {.size = sizeof attention, .dtype = COVEY_F32};
  FAILS(covey_gemm(context, &gemm, &(covey_gemm_problem){0}, INT64_MAX / 100, NULL),
        COVEY_INVALID_ARGUMENT, "count", "overflows");
  FAILS(covey_attention(context, &attention, &(covey_attention_problem){0}, INT64_MAX, NULL),
        COVEY_INVALID_ARGUMENT, "count", "overflows");
  covey_context_destroy(context);
  CHECK(covey_attention_kernel_name(NULL, COVEY_F32, 0) == NULL);
  CHECK(covey_kernel_name(NULL, COVEY_F32, 0) == NULL);
  CHECK(covey_context_description(NULL)[0] == '\0');
  covey_context_destroy(NULL);
}

/* The first size works for ever, and a later one until it sets a field that this library lacks. */
static void ragged_problems_may_grow(void) {
  covey_context *context = NULL;
  REQUIRE_OK(covey_context_create(&(covey_context_options){.size = 72}, &context));
  covey_gemm_options options = {.size = 32, .dtype = COVEY_F32};
  float a = 2, b = 3, d = 0;
  struct {
    covey_ragged_problem known;
    int64_t later;
  } p = {{.size = 264, .groups = 1}, 1};
  p.known.whole =
      (covey_gemm_problem){1, 1, 1, {&a, 1, 1}, {&b, 1, 1}, .d = {&d, 1, 1}, .alpha = 1};
  CHECK(covey_gemm_ragged(context, &options, &p.known, NULL) == COVEY_OK && d == 6);
  a = 5;
  p.known.size = sizeof p;
  CHECK(covey_gemm_ragged(context, &options, &p.known, NULL) == COVEY_UNSUPPORTED && d == 6);
  CHECK(strstr(covey_last_error(), "covey_ragged_problem"));
  p.later = 0;
  CHECK(covey_gemm_ragged(context, &options, &p.known, NULL) == COVEY_OK && d == 15);
  covey_context_destroy(context);
}

static void attention_structs_may_grow(void) {
  covey_context *context = NULL;
  REQUIRE_OK(covey_context_create(NULL, &context));
  float zero = 0, v = 2, out = 0;
  const int32_t offsets[] = {0, 1};
  struct {
    covey_attention_options known;
    int64_t later;
  } options = {{.size = 72, .dtype = COVEY_F32}, 1};
  struct {
    covey_varlen_problem known;
    int64_t later;
  } p = {{.size = 320, .sequences = 1, .q_offsets.data = offsets, .k_offsets.data = offsets}, 1};
  p.known.whole = (covey_attention_problem){
      1, 1, 1, 1, 1, 1, .q.data = &zero, .k.data = &zero, .v.data = &v, .out.data = &out};
  CHECK(covey_varlen_attention(context, &options.known, &p.known, NULL) == COVEY_OK && out == 2);
  v = 5;
  options.known.size = sizeof options;
  p.known.size = sizeof p;
  CHECK(covey_attention(context, &options.known, &p.known.whole, 1, NULL) == COVEY_UNSUPPORTED);
  CHECK(strstr(covey_last_error(), "covey_attention_options"));
  options.later = 0;
  CHECK(covey_varlen_attention(context, &options.known, &p.known, NULL) == COVEY_UNSUPPORTED);
  CHECK(strstr(covey_last_error(), "covey_varlen_problem") && out == 2);
  p.later = 0;
  CHECK(covey_varlen_attention(context, &options.known, &p.known, NULL) == COVEY_OK && out == 5);
  v = 7;
  struct {
    covey_batched_problem known;
    int64_t later;
  } batch = {{.size = 424, .first = p.known.whole, .members = 1}, 1};
  CHECK(covey_batched_attention(context, &options.known, &batch.known, NULL) == COVEY_OK &&
        out == 7);
  batch.known.size = sizeof batch;
  FAILS(covey_batched_attention(context, &options.known, &batch.known, NULL), COVEY_UNSUPPORTED,
        "covey_batched_problem");
  covey_context_destroy(context);
}

/* One token, one expert, and matrices of one element. */
static void layer_structs_may_grow(void) {
  covey_context *context = NULL;
  REQUIRE_OK(covey_context_create(NULL, &context));
  const int32_t index = 0;
  const float hidden = 2, weight = 3, gate_up = 5, down = 7;
  float out = 0, d_projected = 11, d_hidden = 0;
  int32_t offset = 0, order = 1, row = 1;
  const covey_choices choices = {1, 1, 1, .index.data = &index};
  struct {
    covey_route_problem known;
    int64_t later;
  } r = {{88, choices, &offset, &order, &row}, 1};
  struct {
    covey_experts_options known;
    int64_t later;
  } o = {{32, COVEY_F32, .activation = COVEY_RELU, .gating = COVEY_GATE_NONE}, 1};
  struct {
    covey_experts_problem known;
    int64_t later;
  } p = {{288, choices, 1, 1, .hidden.data = &hidden, .weights.data = &weight,
          .gate_up.data = &gate_up, .down.data = &down, .out.data = &out},
         1};
  struct {
    covey_experts_gradients known;
    int64_t later;
  } g = {{216, .d_projected.data = &d_projected, .d_hidden.data = &d_hidden}, 1};
  const covey_quantization unread = {.element = COVEY_E4M3};
  const covey_experts_options shorter = {40,
                                         COVEY_F32,
                                         .activation = COVEY_RELU,
                                         .gating = COVEY_GATE_NONE,
                                         .gate_up_quantization = &unread,
                                         .down_quantization = &unread,
                                         .limit = 1,
                                         .clamp = COVEY_CLAMP_BEFORE};
  CHECK(covey_experts(context, &shorter, &p.known, NULL) == COVEY_OK && out == 210);
  for (int pass = 0; pass < 2; pass++) { /* The first sizes, then later ones with nothing set. */
    out = d_hidden = 0;
    offset = 0;
    CHECK(covey_route(context, &r.known, NULL) == COVEY_OK && offset == 1);
    CHECK(covey_experts(context, &o.known, &p.known, NULL) == COVEY_OK && out == 210);
    CHECK(covey_experts_up_backward(context, &o.known, &p.known, &g.known, NULL) == COVEY_OK &&
          d_hidden == 55);
    r.known.size = sizeof r;
    o.known.size = sizeof o;
    p.known.size = sizeof p;
    g.known.size = sizeof g;
    r.later = o.later = p.later = g.later = 0;
  }
  r.later = g.later = 1;
  FAILS(covey_route(context, &r.known, NULL), COVEY_UNSUPPORTED, "covey_route_problem");
  FAILS(covey_experts_up_backward(context, &o.known, &p.known, &g.known, NULL), COVEY_UNSUPPORTED,
        "covey_experts_gradients");
  p.later = 1;
  FAILS(covey_experts(context, &o.known, &p.known, NULL), COVEY_UNSUPPORTED,
        "covey_experts_problem");
  p.later = 0;
  o.later = 1;
  FAILS(covey_experts(context, &o.known, &p.known, NULL), COVEY_UNSUPPORTED,
        "covey_experts_options");
  covey_context_destroy(context);
}

int main(void) {
  CHECK(covey_last_error()[0] == '\0');
  statuses_have_their_names();
  versions_agree();
  null_means_what_the_header_says();
  ragged_problems_may_grow();
  attention_structs_may_grow();
  layer_structs_may_grow();
  return check_summary();
}
