/* The seeded random tester of quantised products: lists, plans and each cut, against f64. */
#include <inttypes.h>

#include "support/gemm/draw.h"
#include "support/gemm/run.h"
#include "support/ragged/draw.h"

static const char usage[] =
    "usage: test_quantized_random --backend cpu|cuda [--seed N] [--rounds N] [--kernel NAME|auto]\n"
    "           [--dtype f16|bf16] [--form list|plan|none|m|n|k] [--weights quantized|fp8|mixed]\n"
    "           [--shape NAME] [--case N] [--small] [--memcheck]";

/* SCALE_FORCED is for each kernel of the CPU, and SCALE_CPU for the one that covey chooses. */
typedef enum scale { SCALE_FORCED, SCALE_CPU, SCALE_GPU, SCALE_SMALL, SCALE_COUNT } scale;

/* On a GPU "decode" has thin tiles and "prefill" tall ones. Four warps share the K of "deep", and
 * in "deeper" each of their sums has a second level. The ragged products of "crowd" and
 * "deep_crowd" have so many tiles that no K is shared. "hundred" fills more than one launch's
 * parameter. */
static const struct suite {
  int64_t cases[SCALE_COUNT]; /* Of each form. */
  ragged_shape shape;
} suites[] = {
    {{6, 20, 40, 6}, {"small", {0, 4}, {0, 20}, {0, 70}, {0, 140}, false}},
    {{3, 8, 30, 3}, {"decode", {1, 4}, {1, 16}, {1, 200}, {1, 600}, false}},
    {{1, 3, 12, 1}, {"prefill", {1, 3}, {17, 300}, {1, 160}, {1, 300}, false}},
    {{0, 1, 4, 1}, {"deep", {1, 2}, {1, 20}, {1, 40}, {4097, 6000}, false}},
    {{0, 1, 2, 0}, {"deeper", {1, 2}, {1, 20}, {1, 12}, {16385, 20000}, true}},
    {{0, 1, 2, 0}, {"hundred", {101, 240}, {0, 24}, {0, 40}, {0, 40}, false}},
    {{0, 1, 2, 0}, {"swarm", {1025, 1400}, {0, 8}, {1, 8}, {0, 12}, false}},
    {{0, 0, 1, 0}, {"crowd", {600, 700}, {1, 40}, {1, 40}, {256, 320}, true}},
    {{0, 0, 1, 0}, {"deep_crowd", {600, 620}, {1, 2}, {1, 2}, {4200, 4400}, true}},
};

/* These suit Hopper's kernel. Its warpgroups share the K of "wide_deep", and in "wide_long" and
 * "wide_longer" each of their sums has a second level. The tiles of "wide_tall" come in several
 * strips, and a block of "wide_crowd" has many. */
static const struct suite tidy_suites[] = {
    {{0, 2, 40, 3}, {"wide_small", {1, 4}, {1, 20}, {1, 140}, {1, 300}, false}},
    {{0, 0, 30, 3}, {"wide_medium", {1, 5}, {1, 140}, {1, 600}, {1, 700}, false}},
    {{0, 0, 6, 1}, {"wide_deep", {1, 2}, {1, 40}, {1, 140}, {900, 2100}, true}},
    {{0, 0, 2, 0}, {"wide_long", {1, 2}, {65, 128}, {1, 40}, {4100, 9000}, true}},
    {{0, 0, 2, 0}, {"wide_longer", {1, 2}, {1, 16}, {1, 40}, {16385, 35000}, true}},
    {{0, 0, 2, 0}, {"wide_tall", {1, 2}, {2100, 4500}, {500, 1100}, {1, 64}, true}},
    {{0, 0, 3, 0}, {"wide_crowd", {150, 400}, {1, 130}, {1, 300}, {1, 160}, false}},
};

/* A is quantised too, in any layout and with any blocks. On the CPU "both_deeper" has parts of K.
 */
static const struct suite both_suites[] = {
    {{4, 12, 40, 4}, {"both_small", {0, 4}, {0, 20}, {0, 70}, {0, 200}, false}},
    {{1, 3, 12, 1}, {"both_medium", {1, 3}, {1, 300}, {1, 300}, {1, 500}, false}},
    {{0, 1, 2, 0}, {"both_broad", {1, 2}, {1, 30}, {500, 700}, {100, 300}, true}},
    {{0, 1, 3, 1}, {"both_deep", {1, 2}, {1, 12}, {1, 24}, {4097, 6000}, true}},
    {{0, 1, 2, 0}, {"both_deeper", {1, 2}, {1, 12}, {1, 12}, {16385, 20000}, true}},
    {{0, 1, 2, 0}, {"both_hundred", {101, 240}, {0, 24}, {0, 40}, {0, 40}, false}},
    {{0, 0, 2, 0}, {"both_swarm", {1025, 2300}, {0, 8}, {1, 8}, {0, 40}, false}},
};

/* These suit "fp8_wide", whose tiles are up to 192 by 128. A block of "fp8_tall" or "fp8_crowd" has
 * many, and in "fp8_deep" and "fp8_long" it goes round its stages many times. */
static const struct suite fp8_suites[] = {
    {{0, 3, 40, 3}, {"fp8_small", {1, 4}, {1, 20}, {1, 140}, {1, 300}, false}},
    {{0, 1, 30, 3}, {"fp8_medium", {1, 5}, {1, 300}, {1, 600}, {1, 700}, false}},
    {{0, 0, 6, 1}, {"fp8_deep", {1, 3}, {1, 140}, {1, 300}, {900, 4200}, true}},
    {{0, 0, 2, 0}, {"fp8_long", {1, 2}, {1, 140}, {1, 140}, {8000, 20000}, true}},
    {{0, 0, 2, 0}, {"fp8_tall", {1, 2}, {2100, 4500}, {500, 1100}, {1, 400}, true}},
    {{0, 0, 3, 0}, {"fp8_crowd", {150, 400}, {1, 140}, {1, 300}, {1, 300}, false}},
    {{0, 0, 2, 0}, {"fp8_swarm", {1025, 2300}, {0, 8}, {1, 24}, {1, 160}, false}},
};

static const char *weights_of(quantized_style style) {
  return style.quantizes_a ? "fp8" : "quantized";
}

static scale scale_of(const series *s) {
  if (s->asked->small) return SCALE_SMALL;
  if (s->memory->device->backend == COVEY_BACKEND_CUDA) return SCALE_GPU;
  return s->kernel ? SCALE_FORCED : SCALE_CPU;
}

/* That of the first quantised problem with an output. */
static const char *kernel_of(const gemm_list *list) {
  for (int64_t i = 0; i < list->count; i++) {
    const product *p = &list->products[i];
    if (p->weights.element && p->m > 0 && p->n > 0) return list->kernels[i];
  }
  return "none";
}

static void run_list(series *s, const ragged_shape *shape, source from, bool is_mixed,
                     quantized_style style) {
  rng r;
  s->weights = is_mixed ? "mixed" : weights_of(style);
  if (!series_next(s, source_names[from], shape->name, &r)) return;
  quantized_list_shape sizes = {shape->groups, shape->length,       shape->side,
                                shape->depth,  is_mixed ? 50 : 100, style};
  if (is_mixed) sizes.count.least++, sizes.count.most++;
  gemm_list list = gemm_list_draw_quantized(s->memory, &r, &sizes, s->sums->dtype, s->kernel);
  char description[DESCRIPTION_BYTES];
  snprintf(description, sizeof description, "a %s of %" PRId64 " %s problems", source_names[from],
           list.count, s->weights);
  const char *kernel = gemm_list_explain(&list) ? kernel_of(&list) : "refused";
  if (series_begin(s, kernel, source_names[from], 1, description)) {
    bool is_right = gemm_list_try_source(&list, source_names[from]);
    series_end(s, "quantised list or plan", list.count - gemm_list_share(&list, "none"),
               is_right ? NULL : "see above");
  }
  gemm_list_free(&list);
}

static void run_ragged(series *s, const ragged_shape *shape, covey_cut cut, quantized_style style) {
  rng r;
  s->weights = weights_of(style);
  if (!series_next(s, cut_names[cut], shape->name, &r)) return;
  ragged_try_in_series(
      s, ragged_draw_quantized(s->memory, &r, shape, cut, s->sums->dtype, s->kernel, style),
      "quantised ragged product");
}

static void run_suite(series *s, const struct suite *suite, quantized_style style) {
  for (int64_t i = 0; i < suite->cases[scale_of(s)]; i++) {
    run_list(s, &suite->shape, SOURCE_LIST, false, style);
    run_list(s, &suite->shape, SOURCE_PLAN, false, style);
    run_list(s, &suite->shape, (i + s->sums->dtype) % 2 ? SOURCE_PLAN : SOURCE_LIST, true, style);
    for (int at = 0; at < CUT_COUNT; at++) {
      const covey_cut cut = !style.is_tidy ? (covey_cut)at : at ? COVEY_CUT_M : COVEY_CUT_NONE;
      run_ragged(s, &suite->shape, cut, style);
    }
  }
}

static void run_round(series *s) {
  for (int64_t i = 0; i < COUNT_OF(suites); i++) run_suite(s, &suites[i], (quantized_style){0});
  for (int64_t i = 0; i < COUNT_OF(tidy_suites); i++)
    run_suite(s, &tidy_suites[i], (quantized_style){.is_tidy = true});
  for (int64_t i = 0; i < COUNT_OF(both_suites); i++)
    run_suite(s, &both_suites[i], (quantized_style){.quantizes_a = true});
  for (int64_t i = 0; i < COUNT_OF(fp8_suites); i++)
    run_suite(s, &fp8_suites[i], (quantized_style){.is_tidy = true, .quantizes_a = true});
}

/* A GPU's kernels for a quantised B cannot be forced. */
static const char *cpu_kernel_name(const covey_context *context, covey_dtype dtype, int32_t index) {
  const char *name = covey_kernel_name(context, dtype, index);
  return name && strncmp(name, "cpu_", 4) == 0 ? name : NULL;
}

int main(int argc, char **argv) {
  const series_tester tester = {usage, "form", ONLY_16_BITS, cpu_kernel_name, run_round};
  return series_main(&tester, argc, argv);
}
