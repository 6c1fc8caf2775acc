/* Each CPU kernel on quantised weights: every code, unreadable pages, and any number of threads. */
#include "fence.h"
#include "support/cpu_work.h"
#include "support/quantized.h"

/* On either side of the most rows that take dot products. */
static const int64_t heights[] = {1, 9};
static const int64_t scale_sizes[] = {[COVEY_SCALE_F32] = 4,
                                      [COVEY_SCALE_BF16] = 2,
                                      [COVEY_SCALE_F16] = 2,
                                      [COVEY_SCALE_E4M3] = 1,
                                      [COVEY_SCALE_E8M0] = 1};

static char *bytes_end, *scales_end;

/* Weights as a checkpoint holds them. Both arrays end at a fence. */
typedef struct weights {
  covey_element element;
  covey_scale_type type;
  int64_t lines, length, block;
  int64_t line_bytes, line_scales;
  uint8_t *bytes, *scales;
} weights;

static weights weights_of(covey_element element, covey_scale_type type, int64_t lines,
                          int64_t length, int64_t block) {
  weights w = {element, type, lines, length, block, .line_scales = (length + block - 1) / block};
  w.line_bytes = element == COVEY_E4M3 ? length : length / 2;
  w.bytes = (uint8_t *)bytes_end - lines * w.line_bytes;
  w.scales = (uint8_t *)scales_end - lines * w.line_scales * scale_sizes[type];
  return w;
}

static void set_scale(const weights *w, int64_t at, uint32_t bits) {
  memcpy(w->scales + at * scale_sizes[w->type], &bits, (size_t)scale_sizes[w->type]);
}

static void fill(const weights *w, uint8_t byte) {
  static const uint32_t ones[] = {[COVEY_SCALE_F32] = 0x3F800000,
                                  [COVEY_SCALE_BF16] = 0x3F80,
                                  [COVEY_SCALE_F16] = 0x3C00,
                                  [COVEY_SCALE_E4M3] = 0x38,
                                  [COVEY_SCALE_E8M0] = 127};
  memset(w->bytes, byte, (size_t)(w->lines * w->line_bytes));
  for (int64_t at = 0; at < w->lines * w->line_scales; at++) set_scale(w, at, ones[w->type]);
}

static double scale_value(covey_scale_type type, uint32_t bits) {
  if (type == COVEY_SCALE_E4M3) return element_value(COVEY_E4M3, bits);
  if (type == COVEY_SCALE_E8M0) return bits == 255 ? (double)NAN : ldexp(1, (int)bits - 127);
  if (type == COVEY_SCALE_F32) return element_load(COVEY_F32, &bits);
  return element_load(type == COVEY_SCALE_F16 ? COVEY_F16 : COVEY_BF16, &bits);
}

typedef struct caller {
  covey_context *context;
  covey_dtype dtype;
  const char *kernel;
  const void *a; /* Its rows overlap. */
} caller;

/* The forward pass multiplies by the weights' transpose. */
static void multiply(const caller *by, const weights *w, int64_t m, bool is_forward, float *d) {
  covey_quantization stored = {
      w->element, COVEY_PAIRED_COLS,
      .scales = {w->scales, 0, w->line_scales, 1, 1, w->block, w->type, 0}};
  covey_gemm_problem p = {.m = m, .n = w->length, .k = w->lines, .alpha = 1};
  p.a = (covey_input){by->a, 1, 1};
  p.b = (covey_input){w->bytes, w->line_bytes, 1};
  if (is_forward) {
    stored.pairing = COVEY_PAIRED_ROWS;
    stored.scales = (covey_scales){w->scales, 0, 1, w->line_scales, w->block, 1, w->type, 0};
    p.n = w->lines, p.k = w->length;
    p.b = (covey_input){w->bytes, 1, w->line_bytes};
  }
  p.d = (covey_output){d, p.n, 1};
  const covey_gemm_options options = {.size = sizeof options,
                                      .dtype = by->dtype,
                                      .out_dtype = COVEY_F32,
                                      .kernel = by->kernel,
                                      .b_quantization = &stored};
  REQUIRE_OK(covey_gemm(by->context, &options, &p, 1, NULL));
}

enum { CODES = 256, LONGEST = 290, TALLEST = 9 };

static float results[TALLEST * LONGEST];

/* Each line has one element that is not 0, and its scale's top byte takes every value too. Dot
 * products keep the weight's f32, and slabs round it. */
static void test_every_code(const caller *by, covey_element element, covey_scale_type type) {
  const weights w = weights_of(element, type, CODES, LONGEST, type % 2 ? 16 : 32);
  const unsigned zero = element == COVEY_INT4 ? 0x88 : 0;
  fill(&w, (uint8_t)zero);
  double expected[CODES];
  for (unsigned line = 0; line < CODES; line++) {
    const unsigned code = element == COVEY_E4M3 ? line : line % 16, place = line * 37 % LONGEST;
    const uint32_t bits = ((line * 77 + 3) << 24 | (line % 3 ? 0xFFFFFF : line * 0x9E37)) >>
                          (32 - 8 * scale_sizes[type]);
    set_scale(&w, line * w.line_scales + place / w.block, bits);
    uint8_t *bytes = w.bytes + line * w.line_bytes;
    if (element == COVEY_E4M3) {
      bytes[place] = (uint8_t)code;
    } else {
      bytes[place / 2] ^= (uint8_t)((code ^ zero % 16) << 4 * (place % 2));
    }
    const double scale = scale_value(type, bits); /* The block's zeros meet it too. */
    expected[line] = element_round(COVEY_F32, element_value(element, code) * scale) + 0 * scale;
  }
  const bool flushes = by->dtype == COVEY_BF16 && strstr(by->kernel, "bf16");
  for (const int64_t *m = heights; m < heights + COUNT_OF(heights); m++) {
    multiply(by, &w, *m, true, results);
    for (int line = 0; line < CODES; line++) {
      double wanted = *m == 1 ? expected[line] : element_round(by->dtype, expected[line]);
      if (*m > 1 && flushes && fabs(wanted) < 0x1p-126) wanted = 0;
      const double got = results[line];
      if (!CHECK_THAT(got == wanted || (isnan(got) && isnan(wanted)),
                      "%s, element %d, scale type %d, m %d, line %d: %a, not %a", by->kernel,
                      element, type, (int)*m, line, got, wanted))
        break;
    }
  }
}

/* Every length of a last step, and every count of scales in a last vector. */
static void test_edges(const caller *by, covey_element element) {
  static const uint8_t ones[] = {[COVEY_E4M3] = 0x38, [COVEY_E2M1] = 0x22, [COVEY_INT4] = 0x99};
  rng r = {element};
  for (int64_t length = 2; length <= LONGEST; length += element == COVEY_E4M3 ? 1 : 2) {
    const weights w = weights_of(element, (covey_scale_type)rng_between(&r, 0, COVEY_SCALE_E8M0),
                                 rng_between(&r, 1, 18), length, 16 << rng_between(&r, 0, 3));
    fill(&w, ones[element]);
    const int64_t m = rng_between(&r, 1, TALLEST);
    const bool is_forward = rng_percent(&r, 70);
    multiply(by, &w, m, is_forward, results);
    int wrong = 0;
    for (int64_t at = 0; at < m * (is_forward ? w.lines : length); at++)
      wrong += results[at] != (float)(is_forward ? length : w.lines);
    if (!CHECK_THAT(wrong == 0, "%s, element %d, length %d", by->kernel, element, (int)length))
      return;
  }
}

/* A cut may end a group inside a byte, whose other element its scale makes infinite. */
static void test_half_a_byte(const caller *by) {
  static const int32_t end = 33;
  const weights w = weights_of(COVEY_INT4, COVEY_SCALE_E8M0, 1, end + 1, 32);
  fill(&w, 0x88);
  w.bytes[end / 2] = 0x09;
  set_scale(&w, 1, 254);
  const covey_quantization stored = {COVEY_INT4, COVEY_PAIRED_ROWS,
                                     .scales = {w.scales, 0, 1, 1, 32, 1, w.type, 0}};
  const covey_gemm_options options = {.size = sizeof options,
                                      .dtype = by->dtype,
                                      .out_dtype = COVEY_F32,
                                      .kernel = by->kernel,
                                      .b_quantization = &stored};
  for (const int64_t *m = heights; m < heights + COUNT_OF(heights); m++) {
    const covey_ragged_problem problem = {.size = sizeof problem,
                                          .whole = {.m = *m,
                                                    .n = 1,
                                                    .k = w.length,
                                                    .alpha = 1,
                                                    .a = {by->a, 1, 1},
                                                    .b = {w.bytes, 1, 1},
                                                    .d = {results, 1, 1}},
                                          .groups = 1,
                                          .offsets = &end,
                                          .cut = COVEY_CUT_K};
    REQUIRE_OK(covey_gemm_ragged(by->context, &options, &problem, NULL));
    CHECK_THAT(results[0] == 0x1p127F, "%s, m %d: %a", by->kernel, (int)*m, results[0]);
  }
}

static int32_t count_workers(void *user) { return *(const int32_t *)user; }

static void run_in_turn(void *user, int32_t workers, void (*work)(void *, int32_t), void *job) {
  ++((int32_t *)user)[1];
  while (workers-- > 0) work(job, workers);
}

/* The last shape's K is split among the workers. */
static void test_threads(caller by, covey_element element) {
  static const int64_t shapes[][4] = {
      {7, 410, 600, true}, {30, 300, 420, true}, {30, 300, 420, false}, {3, 27, 9002, true}};
  enum { MOST_RESULTS = 30 * 420 };
  static float alone[MOST_RESULTS], shared[MOST_RESULTS];
  int32_t offered_and_runs[2] = {0};
  by.context = context_with((covey_threads){count_workers, run_in_turn, offered_and_runs}, 0);
  by.a = work_inputs;
  rng r = {element};
  for (int64_t at = 0; at < COUNT_OF(shapes); at++) {
    const int64_t *shape = shapes[at];
    const weights w = weights_of(element, COVEY_SCALE_BF16, shape[1], shape[2], 32);
    for (int64_t i = 0; i < w.lines * w.line_bytes; i++) w.bytes[i] = rng_next(&r) & 0xF7;
    for (int64_t i = 0; i < w.lines * w.line_scales; i++)
      set_scale(&w, i, (uint32_t)rng_between(&r, 0x3C00, 0x3F80));
    offered_and_runs[0] = 1, offered_and_runs[1] = 0;
    multiply(&by, &w, shape[0], shape[3], alone);
    offered_and_runs[0] = 13;
    multiply(&by, &w, shape[0], shape[3], shared);
    const size_t bytes = (size_t)(shape[0] * (shape[3] ? w.lines : w.length)) * sizeof(float);
    CHECK_THAT(offered_and_runs[1] > 0 && memcmp((char *)alone, (char *)shared, bytes) == 0,
               "%s, element %d, shape %d", by.kernel, element, (int)at);
  }
  covey_context_destroy(by.context);
}

int main(void) {
  bytes_end = new_fence(), scales_end = new_fence();
  uint16_t ones[TALLEST + LONGEST];
  caller by = {.context = context_with((covey_threads){0}, 1), .a = ones};
  for (by.dtype = COVEY_F16; by.dtype <= COVEY_BF16; by.dtype++) {
    draw_work_inputs(by.dtype);
    for (int64_t at = 0; at < COUNT_OF(ones); at++) element_store(by.dtype, &ones[at], 1);
    for (int32_t at = 0; (by.kernel = covey_kernel_name(by.context, by.dtype, at)); at++) {
      if (by.dtype == COVEY_BF16) test_half_a_byte(&by);
      for (covey_element element = COVEY_E4M3; element <= COVEY_INT4; element++) {
        for (covey_scale_type type = COVEY_SCALE_F32; type <= COVEY_SCALE_E8M0; type++)
          test_every_code(&by, element, type);
        test_edges(&by, element);
        if (by.dtype == COVEY_BF16 && element != COVEY_E2M1) test_threads(by, element);
      }
    }
  }
  covey_context_destroy(by.context);
  return check_summary();
}
