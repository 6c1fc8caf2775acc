/* A token whose products with the bare elements would overflow f32, but not with the weights. */
#include "support/moe/examples.h"

enum { SIDE = 32 };

static quantized reserve_weights(arena *memory, covey_element element) {
  quantized x = {element, COVEY_PAIRED_COLS, .groups = 1, .rows = SIDE, .cols = SIDE};
  x.values = WEIGHTS_UNITS;
  quantized_pack_bytes(&x);
  x.scales = packed_scales(&x, COVEY_SCALE_F32, 0, 0);
  quantized_reserve(&x, memory, 0, 0);
  return x;
}

static int64_t first_expert(int64_t choice) { return choice; }

static void small_scales_keep_a_large_token_finite(arena *memory, covey_element element) {
  const covey_experts_options options = {
      .dtype = COVEY_BF16, .activation = COVEY_IDENTITY, .gating = COVEY_GATE_NONE};
  experts_call call =
      experts_create(memory, CALL_WHOLE, (layer_sizes){1, 1, 1, SIDE, SIDE}, options, COVEY_INT32);
  call.exact = true;
  experts_quantize(&call, GATE_UP, reserve_weights(memory, element));
  experts_commit(&call);
  experts_choose(&call, first_expert);
  scale_store(&call.arrays[GATE_UP].weights.scales, memory, 0, 0, 0, 0x1p-120);
  matrix token = call.arrays[HIDDEN].first;
  token.values = VALUES_CONSTANT;
  token.constant = 0x1p127;
  matrix_fill(&token, memory);
  if (memory->device->backend != COVEY_BACKEND_CPU)
    CHECK(strcmp(experts_path(&call), "few_tokens") == 0);

  arena_upload(memory);
  REQUIRE_OK(experts_launch(&call));
  experts_collect(&call);
  experts_expect_right(&call, "a large token");
  experts_free(&call);
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  for (covey_element element = COVEY_E4M3; element <= COVEY_INT4; element++)
    small_scales_keep_a_large_token_finite(&memory, element);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
