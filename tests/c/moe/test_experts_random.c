/* The seeded random tester of routing and expert layers: each function alone, against f64. */
#include "support/moe/draw.h"
#include "support/moe/scratch.h"
#include "support/moe/verify.h"

static const char usage[] =
    "usage: test_experts_random --backend cpu|cuda [--seed N] [--rounds N]\n"
    "           [--dtype f16|bf16|f32|tf32|f64] [--pass forward|backward]\n"
    "           [--function route|whole|up|down|for_training|down_backward|up_backward]\n"
    "           [--weights plain|quantized|mixed]\n"
    "           [--shape NAME] [--case N] [--small] [--memcheck]";

/* SCALE_WIDE is for 16-bit layers on a GPU, which have the most paths. */
typedef enum scale { SCALE_CPU, SCALE_GPU, SCALE_WIDE, SCALE_SMALL, SCALE_COUNT } scale;

typedef struct suite {
  int64_t cases[SCALE_COUNT]; /* Of each function. */
  layer_shape shape;
} suite;

static const suite routings[] = {
    {{16, 12, 12, 2}, {"small", .choices = {0, 300}, .experts = {0, 40}}},
    {{4, 6, 6, 1}, {"block", .choices = {300, 4096}, .experts = {1, 700}}},
    {{4, 6, 6, 1}, {"edge", .choices = {4094, 4099}, .experts = {254, 258}}},
    {{4, 6, 6, 1}, {"several", .choices = {4097, 20000}, .experts = {0, 600}}},
    {{1, 2, 2, 0}, {"long", .choices = {20000, 300000}, .experts = {1, 300}}},
    {{2, 3, 3, 1}, {"sparse", .choices = {0, 9000}, .experts = {600, 65536}}},
    {{1, 1, 1, 0}, {"limit", .choices = {0, 150000}, .experts = {65535, 65536}}},
};

/* In "large" and "broad" an expert has over 2^22 multiplications. */
static const suite layers[] = {
    {{30, 8, 8, 2}, {"tiny", {0, 12}, {0, 4}, {0, 7}, {0, 7}, 0}},
    {{20, 8, 8, 2}, {"small", {0, 150}, {1, 8}, {0, 70}, {0, 70}, 40}},
    {{4, 8, 10, 2}, {"decode", {1, 64}, {1, 12}, {1, 200}, {1, 100}, 90}},
    {{1, 2, 3, 1}, {"deep", {1, 16}, {1, 4}, {500, 2600}, {1, 40}, 90}},
    {{1, 2, 3, 1}, {"fat", {1, 16}, {1, 4}, {1, 40}, {500, 2600}, 90}},
    {{2, 2, 2, 0}, {"edge", {63, 66}, {1, 8}, {8, 100}, {8, 70}, 90}},
    {{2, 2, 2, 1}, {"medium", {65, 500}, {1, 8}, {1, 200}, {1, 140}, 50}},
    {{1, 1, 1, 1}, {"swarm", {3500, 6000}, {100, 400}, {1, 24}, {1, 16}, 50}},
    {{0, 0, 3, 0}, {"large", {700, 1000}, {2, 4}, {192, 260}, {128, 200}, 90}},
    {{0, 0, 1, 1}, {"broad", {200, 260}, {2, 4}, {320, 400}, {264, 330}, 100}},
};

/* Only the whole layer can skip the routing, or fuse the activation. */
static const suite whole_layers[] = {
    {{20, 40, 40, 4}, {"few", {1, 64}, {1, 12}, {1, 140}, {1, 70}, 95}},
    {{0, 0, 30, 3}, {"fused", {200, 700}, {1, 5}, {64, 200}, {136, 264}, 100}},
};

/* These have plain weights and a clamp. */
static const suite clamped_layers[] = {
    {{6, 8, 8, 2}, {"clamped", {0, 60}, {1, 6}, {0, 40}, {0, 70}, 50}},
    {{0, 1, 1, 0}, {"clamped_long", {200, 500}, {1, 4}, {1, 40}, {200, 600}, 50}},
};

/* Whole layers whose gate Hopper fuses: with a clamp alone, and with either stack quantised or
 * both. */
static const suite fused_layers[] = {
    {{0, 0, 6, 1}, {"fused_extras", {200, 700}, {1, 5}, {64, 200}, {136, 264}, 100}},
    {{0, 0, 6, 1}, {"fused_extras", {65, 200}, {4, 24}, {1, 1100}, {1, 100}, 100}},
    {{0, 0, 1, 0}, {"fused_extras", {600, 900}, {150, 200}, {1, 100}, {100, 200}, 100}},
};

/* Hopper's products gather these layers' tokens, in every function but the second half. Experts
 * have hundreds of rows, or a few; and the last shape's tiles outnumber the multiprocessors. */
static const suite gathering_layers[] = {
    {{0, 0, 3, 1}, {"gathering", {300, 700}, {1, 3}, {136, 330}, {136, 270}, 100}},
    {{0, 0, 3, 0}, {"gathering", {65, 200}, {3, 12}, {256, 400}, {256, 300}, 100}},
    {{0, 0, 1, 0}, {"gathering", {200, 300}, {60, 80}, {256, 300}, {256, 270}, 100}},
};

/* Each case here comes with both stacks quantised, and with one. Half of them have a clamp. */
static const suite quantized_layers[] = {
    {{6, 0, 8, 2}, {"tiny", {0, 12}, {0, 4}, {0, 7}, {0, 7}, 0}},
    {{6, 0, 12, 2}, {"decode", {1, 32}, {1, 6}, {1, 140}, {1, 70}, 90}},
    {{1, 0, 4, 1}, {"medium", {65, 300}, {1, 4}, {1, 140}, {1, 70}, 50}},
    {{1, 0, 2, 0}, {"deep", {1, 8}, {1, 2}, {500, 2600}, {1, 16}, 90}},
    {{0, 0, 1, 0}, {"swarm", {3500, 6000}, {1025, 1100}, {1, 24}, {1, 16}, 50}},
};

/* All of these take the path few_tokens: with both stacks quantised, with either, and with a clamp
 * alone. They share a name, by which the model of a GPU picks them. */
static const suite few_token_layers[] = {
    {{0, 0, 12, 6}, {"few_extras", {1, 16}, {1, 6}, {1, 100}, {1, 50}, 95}},
    {{0, 0, 2, 1}, {"few_extras", {1, 3}, {1, 3}, {2049, 2880}, {1, 16}, 95}},
    {{0, 0, 2, 1}, {"few_extras", {1, 2}, {1, 3}, {1, 16}, {513, 768}, 95}},
    {{0, 0, 1, 0}, {"few_extras", {1, 3}, {1, 3}, {1, 16}, {2049, 2880}, 95}},
    {{0, 0, 2, 0}, {"few_extras", {40, 64}, {1, 12}, {1, 64}, {1, 32}, 95}},
};

/* With quantize_activations. They share a name, by which a run can pick them. */
static const suite fp8_layers[] = {
    {{6, 0, 6, 1}, {"fp8", {0, 12}, {0, 4}, {0, 7}, {0, 7}, 0}},
    {{6, 0, 8, 2}, {"fp8", {1, 40}, {1, 6}, {1, 300}, {1, 300}, 70}},
    {{1, 0, 2, 0}, {"fp8", {1, 6}, {1, 2}, {1000, 1200}, {1, 16}, 70}},
    {{1, 0, 2, 0}, {"fp8", {1, 6}, {1, 2}, {1, 16}, {1000, 1200}, 70}},
};

/* Such whole layers whose gate Hopper fuses, with from one row to hundreds for each expert. */
static const suite fused_fp8_layers[] = {
    {{4, 0, 12, 1}, {"fused_fp8", {1, 40}, {1, 8}, {1, 300}, {1, 300}, 100}},
    {{1, 0, 12, 0}, {"fused_fp8", {200, 700}, {1, 4}, {64, 300}, {100, 270}, 100}},
    {{0, 0, 4, 0}, {"fused_fp8", {65, 200}, {4, 24}, {600, 1400}, {1, 130}, 100}},
    {{0, 0, 2, 0}, {"fused_fp8", {600, 900}, {150, 200}, {1, 100}, {100, 200}, 100}},
};

static scale scale_of(const series *s) {
  if (s->asked->small) return SCALE_SMALL;
  if (s->memory->device->backend == COVEY_BACKEND_CPU) return SCALE_CPU;
  return facts_of(s->sums->dtype)->size == 2 ? SCALE_WIDE : SCALE_GPU;
}

static const char *kind_of(layer_function function) {
  if (function == CALL_ROUTE) return "routing";
  return function < CALL_DOWN_BACKWARD ? "expert layer forward" : "expert layer backward";
}

static bool is_wanted(series *s, const layer_shape *shape, layer_function function,
                      layer_extras extras, rng *r) {
  static const char *const weights[] = {"plain", "mixed", "quantized"};
  s->weights = weights[extras.quantizes_gate_up + extras.quantizes_down];
  s->pass = function < CALL_DOWN_BACKWARD ? "forward" : "backward";
  return series_next(s, function_names[function], shape->name, r);
}

static void try_and_free(series *s, const layer_shape *shape, experts_call call) {
  call.options.allow_tf32 = s->sums->allow_tf32;
  char description[DESCRIPTION_BYTES], verdict[VERDICT_BYTES];
  experts_describe(&call, description);
  if (series_begin(s, experts_path(&call), shape->name, 1, description))
    series_end(s, kind_of(call.function), 1, experts_try(&call, verdict) ? NULL : verdict);
  experts_free(&call);
}

static void run_case(series *s, const layer_shape *shape, layer_function function,
                     layer_extras extras) {
  rng r;
  if (is_wanted(s, shape, function, extras, &r))
    try_and_free(s, shape, experts_draw(s->memory, &r, shape, function, s->sums->dtype, extras));
}

static void run_suite(series *s, const suite *of, layer_function function) {
  for (int64_t i = 0; i < of->cases[scale_of(s)]; i++)
    run_case(s, &of->shape, function, (layer_extras){0});
}

static void run_extras(series *s, layer_function function) {
  for (const suite *of = clamped_layers; of < clamped_layers + COUNT_OF(clamped_layers); of++)
    for (int64_t i = 0; i < of->cases[scale_of(s)]; i++)
      run_case(s, &of->shape, function, (layer_extras){.clamps = true});
  if (facts_of(s->sums->dtype)->size > 2) return;
  for (const suite *of = quantized_layers; of < quantized_layers + COUNT_OF(quantized_layers);
       of++) {
    for (int64_t i = 0; i < of->cases[scale_of(s)]; i++) {
      int64_t turn = i + function + s->sums->dtype;
      bool clamps = turn % 2, picks_down = turn / 2 % 2;
      run_case(s, &of->shape, function, (layer_extras){true, true, clamps, .is_tidy = false});
      run_case(s, &of->shape, function,
               (layer_extras){!picks_down, picks_down, !clamps, .is_tidy = false});
    }
  }
}

static void run_few_tokens(series *s, const suite *of) {
  if (s->memory->device->backend == COVEY_BACKEND_CPU || facts_of(s->sums->dtype)->size > 2) return;
  for (int64_t i = 0; i < 4 * of->cases[scale_of(s)]; i++) {
    const layer_extras extras = {i % 2, i / 2 % 2, .clamps = i % 4 == 0 || i % 3 == 0};
    rng r;
    if (!is_wanted(s, &of->shape, CALL_WHOLE, extras, &r)) continue;
    try_and_free(
        s, &of->shape,
        experts_draw_on_path(s->memory, &r, &of->shape, s->sums->dtype, extras, "few_tokens"));
  }
}

static void run_fused(series *s, const suite *of) {
  for (int64_t i = 0; i < 4 * of->cases[scale_of(s)] && facts_of(s->sums->dtype)->size == 2; i++)
    run_case(s, &of->shape, CALL_WHOLE,
             (layer_extras){i % 2, i / 2 % 2, i % 4 == 0 || i % 3 == 0, .is_tidy = true});
}

static void run_gathering(series *s, const suite *of) {
  for (layer_function f = CALL_WHOLE; f < FUNCTION_COUNT; f++) {
    const int64_t cases =
        f == CALL_DOWN ? 0 : (f == CALL_DOWN_BACKWARD ? 2 : 1) * of->cases[scale_of(s)];
    for (int64_t i = 0; i < cases && facts_of(s->sums->dtype)->size == 2; i++)
      run_case(s, &of->shape, f, (layer_extras){.clamps = i % 3 == 1, .gathers = true});
  }
}

static void run_fp8(series *s, const suite *of, layer_function function, bool is_tidy) {
  for (int64_t i = 0; i < of->cases[scale_of(s)] && facts_of(s->sums->dtype)->size == 2; i++)
    run_case(s, &of->shape, function,
             (layer_extras){true, true, i % 3 == 1, is_tidy, .quantizes_activations = true});
}

static void run_round(series *s) {
  const device *usual = s->memory->device;
  device poisoned = scratch_open(usual, s->asked->memcheck);
  s->memory->device = &poisoned;
  for (int64_t i = 0; i < COUNT_OF(routings); i++) run_suite(s, &routings[i], CALL_ROUTE);
  for (int64_t i = 0; i < COUNT_OF(layers); i++)
    for (layer_function f = CALL_WHOLE; f < FUNCTION_COUNT; f++) run_suite(s, &layers[i], f);
  for (int64_t i = 0; i < COUNT_OF(whole_layers); i++) run_suite(s, &whole_layers[i], CALL_WHOLE);
  for (layer_function f = CALL_WHOLE; f < FUNCTION_COUNT; f++) run_extras(s, f);
  for (int64_t i = 0; i < COUNT_OF(few_token_layers); i++) run_few_tokens(s, &few_token_layers[i]);
  for (int64_t i = 0; i < COUNT_OF(fused_layers); i++) run_fused(s, &fused_layers[i]);
  for (int64_t i = 0; i < COUNT_OF(gathering_layers); i++) run_gathering(s, &gathering_layers[i]);
  for (int64_t i = 0; i < COUNT_OF(fp8_layers); i++)
    for (layer_function f = CALL_WHOLE; f < (i ? CALL_DOWN_BACKWARD : FUNCTION_COUNT); f++)
      run_fp8(s, &fp8_layers[i], f, false);
  for (int64_t i = 0; i < COUNT_OF(fused_fp8_layers); i++)
    run_fp8(s, &fused_fp8_layers[i], CALL_WHOLE, true);
  s->memory->device = usual;
  scratch_close(&poisoned);
}

/* A layer's kernels cannot be forced. */
static const char *no_kernel(const covey_context *context, covey_dtype dtype, int32_t index) {
  (void)context, (void)dtype, (void)index;
  return NULL;
}

int main(int argc, char **argv) {
  const series_tester tester = {usage, "function", ALL_PRECISIONS, no_kernel, run_round};
  return series_main(&tester, argc, argv);
}
