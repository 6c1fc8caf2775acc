/* Random calls of covey_apply_lora and its backward pass, against f64. */
#include "support/lora/call.h"
#include "support/moe/scratch.h"

static const char usage[] =
    "usage: test_lora_random --backend cpu|cuda [--seed N] [--rounds N] [--case N] [--memcheck]\n"
    "           [--dtype f16|bf16|f32|tf32|f64] [--pass forward|backward] [--shape NAME]\n"
    "           [--path composed|by_token|tiles|backward]";

typedef struct suite {
  int small_cases, cpu_cases, gpu_cases;
  lora_shape shape;
} suite;

/* The last six have enough tokens for each adapter to reach a GPU's tiles. */
static const suite suites[] = {
    {12, 40, 40, {"tiny", {0, 9}, {0, 4}, {0, 12}, {0, 12}, {0, 5}, 20}},
    {4, 16, 24, {"decode", {1, 40}, {1, 30}, {1, 300}, {1, 300}, {1, 40}, 60}},
    {2, 2, 10, {"long", {1, 3}, {1, 3}, {1000, 9000}, {1000, 5000}, {1, 70}, 70}},
    {2, 2, 6, {"high_rank", {1, 6}, {1, 3}, {8, 600}, {8, 200}, {200, 1100}, 70}},
    {0, 1, 2, {"swarm", {300, 900}, {200, 1200}, {1, 24}, {1, 24}, {1, 12}, 50}},
    {2, 2, 12, {"low_rank", {4000, 7000}, {1, 40}, {600, 900}, {200, 500}, {1, 16}, 90}},
    {2, 2, 12, {"prefill", {500, 900}, {1, 6}, {400, 1100}, {8, 700}, {17, 140}, 90}},
    {1, 1, 6, {"broad", {300, 500}, {1, 3}, {200, 400}, {300, 1100}, {100, 150}, 90}},
    {1, 1, 6, {"deep", {100, 200}, {1, 3}, {6000, 9000}, {8, 140}, {24, 40}, 100}},
    {1, 0, 4, {"heavy", {1500, 2500}, {1, 20}, {600, 900}, {200, 500}, {33, 64}, 90}},
    {0, 0, 2, {"crowd", {14000, 20000}, {30, 400}, {64, 140}, {64, 140}, {8, 24}, 100}},
};

static void run_case(series *s, const lora_shape *shape, bool is_backward) {
  rng r;
  s->pass = is_backward ? "backward" : "forward";
  /* The path is known only once the case is drawn. */
  if (!series_next(s, s->asked->variant, shape->name, &r)) return;
  const lora_call call = lora_draw(s->memory, &r, shape, s->sums, is_backward);
  char description[DESCRIPTION_BYTES], verdict[VERDICT_BYTES];
  lora_describe(&call, description);
  if (selects(s->asked->variant, lora_path(&call)) &&
      series_begin(s, lora_path(&call), shape->name, 1, description))
    series_end(s, is_backward ? "LoRA backward" : "LoRA forward", 1,
               lora_try(&call, verdict) ? NULL : verdict);
}

static void run_round(series *s) {
  const device *usual = s->memory->device;
  device poisoned = scratch_open(usual, s->asked->memcheck);
  s->memory->device = &poisoned;
  for (const suite *of = suites; of < suites + COUNT_OF(suites); of++) {
    const int full = usual->backend == COVEY_BACKEND_CPU ? of->cpu_cases : of->gpu_cases;
    const int cases = s->asked->small ? of->small_cases : full;
    for (int i = 0; i < cases + cases / 2; i++) run_case(s, &of->shape, i >= cases);
  }
  s->memory->device = usual;
  scratch_close(&poisoned);
}

/* LoRA's kernels cannot be forced. */
static const char *no_kernel(const covey_context *context, covey_dtype dtype, int32_t index) {
  (void)context, (void)dtype, (void)index;
  return NULL;
}

int main(int argc, char **argv) {
  const series_tester tester = {usage, "path", ALL_PRECISIONS, no_kernel, run_round};
  return series_main(&tester, argc, argv);
}
