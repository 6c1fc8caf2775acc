/* A call leaves AMX's tiles configured as it found them. This runs only on the model. */
#include <string.h>

#include "support/amx_model/instructions.h"
#include "support/check.h"
#include "support/element.h"

enum { SIDE = 32, CONFIG_BYTES = 64 };

static void test_config_survives(covey_dtype dtype, const char *kernel, const uint8_t *config) {
  uint16_t ones[SIDE * SIDE];
  float d[SIDE * SIDE];
  for (int at = 0; at < SIDE * SIDE; at++) element_store(dtype, &ones[at], 1);
  const covey_gemm_problem problem = {.m = SIDE,
                                      .n = SIDE,
                                      .k = SIDE,
                                      .alpha = 1,
                                      .a = {ones, SIDE, 1},
                                      .b = {ones, SIDE, 1},
                                      .d = {d, SIDE, 1}};
  const covey_gemm_options options = {
      .size = sizeof options, .dtype = dtype, .out_dtype = COVEY_F32, .kernel = kernel};
  covey_context *context = NULL;
  REQUIRE_OK(covey_context_create(NULL, &context));
  model_release();
  if (config[0]) model_configure(config);
  REQUIRE_OK(covey_gemm(context, &options, &problem, 1, NULL));
  uint8_t after[CONFIG_BYTES];
  model_save_config(after);
  covey_context_destroy(context);
  CHECK_THAT(memcmp(after, config, sizeof after) == 0, "%s, palette %d", kernel, config[0]);
  CHECK(d[0] == SIDE && d[SIDE * SIDE - 1] == SIDE);
}

int main(void) {
  /* Released tiles, and palette 1 with one tile of 3 rows of 8 bytes. */
  static const uint8_t configs[][CONFIG_BYTES] = {{0}, {[0] = 1, [16] = 8, [48] = 3}};
  for (int at = 0; at < 2; at++) {
    test_config_survives(COVEY_BF16, "cpu_amx_bf16", configs[at]);
    test_config_survives(COVEY_F16, "cpu_amx_f16", configs[at]);
  }
  return check_summary();
}
