/* Gives each C snippet of the manual the variables that it uses, and checks what it computes.
 * test_c_snippets.py writes the .inc files. */
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "covey.h"

#define CHECK(condition) check(condition, #condition, __LINE__)

static void check(int holds, const char *condition, int line) {
  if (holds) return;
  printf("line %d: not %s. covey's last error: %s\n", line, condition, covey_last_error());
  exit(1);
}

static covey_context *context;
static covey_stream stream, another_stream;
static const covey_gemm_options options = {.size = sizeof options, .dtype = COVEY_BF16};

typedef uint16_t bf16;
enum { ONE = 0x3F80, MINUS_ONE = 0xBF80, NOT_A_NUMBER = 0x7FC0, ELEMENTS = 1 << 16 };

static float real(bf16 x) {
  const uint32_t bits = (uint32_t)x << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* Arrays are large enough for any snippet, and last until the end. */
static bf16 *filled(bf16 value) {
  bf16 *array = malloc(ELEMENTS * sizeof *array);
  CHECK(array != NULL);
  for (int i = 0; i < ELEMENTS; i++) array[i] = value;
  return array;
}

static bf16 *output(void) { return filled(NOT_A_NUMBER); }

/* Only -1, 0 and 1, so that sums are exact. */
static bf16 *input(void) {
  bf16 *array = filled(0);
  for (int i = 0; i < ELEMENTS; i++) array[i] = (bf16[]){MINUS_ONE, 0, ONE}[rand() % 3];
  return array;
}

static float dot(const bf16 *a, int a_step, const bf16 *b, int b_step, int length) {
  float sum = 0;
  for (int i = 0; i < length; i++) sum += real(a[i * a_step]) * real(b[i * b_step]);
  return sum;
}

static void check_row_major(const bf16 *a, const bf16 *b, const bf16 *d, int m, int n, int k) {
  for (int i = 0; i < m * n; i++) CHECK(real(d[i]) == dot(a + i / n * k, 1, b + i % n, n, k));
}

static void header(void) {
  enum { F16_ONE = 0x3C00, F16_FOUR = 0x4400 };
  const int m = 2, n = 3, k = 4;
  uint16_t *a = filled(F16_ONE), *b = filled(F16_ONE), *d = filled(0);
#include "header.inc"
  for (int i = 0; i < m * n; i++) CHECK(d[i] == F16_FOUR);
  covey_context_destroy(context);
}

static void a_call(void) {
  bf16 *a0 = input(), *b0 = input(), *d0 = output();
  bf16 *a1 = input(), *w1 = input(), *bias1 = input(), *d1 = filled(ONE);
#include "c-api.a-call.inc"
  check_row_major(a0, b0, d0, 100, 64, 32);
  for (int i = 0; i < 7 * 512; i++) {
    const int row = i / 512, col = i % 512;
    CHECK(real(d1[i]) == 1 + dot(a1 + row * 96, 1, w1 + col * 96, 1, 96) + real(bias1[col]));
  }
}

static covey_gemm_problem row_major(const bf16 *a, const bf16 *b, bf16 *d) {
  return (covey_gemm_problem){
      .m = 100, .n = 64, .k = 32, .alpha = 1, .a = {a, 32, 1}, .b = {b, 64, 1}, .d = {d, 64, 1}};
}

static void plans(void) {
  bf16 *a = input(), *other = input(), *b = input(), *d0 = output(), *d1 = output();
  covey_gemm_problem problems[] = {row_major(a, b, d0), row_major(a, b, d1)};
#include "c-api.plans.inc"
  for (int i = 0; i < 100 * 64; i++)
    CHECK(real(d0[i]) == dot(other + i / 64, 100, b + i % 64, 64, 32) / 2);
  check_row_major(a, b, d1, 100, 64, 32);
}

static void write_records(covey_gemm_problem *table, int32_t *count) {
  table[0] = row_major(input(), input(), output());
  *count = 1;
}

static void device_tables(void) {
  enum { capacity = 4 };
  covey_gemm_problem table[capacity];
  int32_t count[1];
#include "c-api.device-tables.inc"
  check_row_major(table->a.data, table->b.data, table->d.data, 100, 64, 32);
}

static void ragged_products(void) {
  const int tokens = 13, experts = 3, n = 6, k = 10;
  const int32_t bounds[] = {0, 5, 5, 13}, *ends = bounds + 1;
  bf16 *x = input(), *w = input(), *bias = input(), *y = output(), *dy = input(), *dw = filled(ONE);
#include "c-api.ragged-products.inc"
  for (int row = 0; row < experts * n; row++) {
    const int first = bounds[row / n], end = ends[row / n], col = row % n;
    for (int t = first; t < end; t++)
      CHECK(real(y[t * n + col]) == dot(x + t * k, 1, w + row * k, 1, k) + real(bias[row]));
    for (int i = 0; i < k; i++) {
      const float sum = dot(dy + first * n + col, n, x + first * k + i, k, end - first);
      CHECK(real(dw[row * k + i]) == 1 + sum);
    }
  }
}

/* All elements are 1. Row i's two blocks have the scales 1 and i, and the weights' 1 and 2. */
static void quantized_a(void) {
  enum { tokens = 2, n = 3, k = 144 };
  uint8_t x[tokens * k], bytes[n * k];
  memset(x, 0x38, sizeof x);
  memset(bytes, 0x38, sizeof bytes);
  const float x_scales[] = {1, 0, 1, 1}, scales[] = {1, 2};
  bf16 *y = output();
#include "c-api.a-quantised-a.inc"
  for (int i = 0; i < tokens * n; i++) CHECK(real(y[i]) == (i < n ? 128 : 160));
}

/* Element i is i + 1, so each block's last is its largest. */
static void quantizing(void) {
  enum { tokens = 2, k = 224 };
  float x[tokens * k], scales[tokens * 2];
  uint8_t bytes[tokens * k];
  for (int i = 0; i < tokens * k; i++) x[i] = (float)(i + 1);
#include "c-api.quantising.inc"
  CHECK(scales[1] == 0.5F && scales[3] == 1 && bytes[127] == 0x7E && bytes[k - 1] == 0x7E);
}

/* Each byte holds 0.5 and then 1, and the scales of a row's two blocks are 1 and 2^row. */
static void quantized_weights(void) {
  enum { tokens = 3, n = 3, k = 64 };
  uint8_t bytes[n * k / 2], scales[] = {127, 127, 127, 128, 127, 129};
  memset(bytes, 0x21, sizeof bytes);
  bf16 *x = input(), *y = output(), *ones = filled(ONE);
#include "c-api.quantised-weights.inc"
  for (int i = 0; i < tokens * n; i++) {
    const bf16 *first = x + i / n * k, *second = first + 32;
    const float halves[] = {dot(first, 2, ones, 1, 16) / 2 + dot(first + 1, 2, ones, 1, 16),
                            dot(second, 2, ones, 1, 16) / 2 + dot(second + 1, 2, ones, 1, 16)};
    CHECK(real(y[i]) == halves[0] + halves[1] * (float)(1 << i % n));
  }
}

/* With q = 0, each sequence's second query takes the mean of its two values. */
/* The first sequence has one earlier key, whose value is 1, and the second has none. */
static void paged_keys(void) {
  enum { Q_ROW = 32 * 128, KV_ROW = 8 * 128, sequences = 2, page_count = 2, width = 1 };
  static bf16 k_cache[page_count * 16 * KV_ROW], v_cache[page_count * 16 * KV_ROW];
  const int32_t table[] = {1, 0}, ends[] = {1, 0};
  int32_t offsets[sequences + 1], lengths[sequences];
  bf16 *q = filled(0), *k = input(), *v = input(), *out = output();
  for (int i = 0; i < KV_ROW; i++) v_cache[16 * KV_ROW + i] = ONE;
#include "c-api.paged-keys.inc"
  for (int i = 0; i < Q_ROW; i++) {
    const bf16 *value = v + i / 128 / 4 * 128 + i % 128;
    CHECK(real(out[i]) == (1 + real(value[0])) / 2 && real(out[Q_ROW + i]) == real(value[KV_ROW]));
  }
}

static void attention(void) {
  enum { Q_ROW = 32 * 128, KV_ROW = 8 * 128, queries = 4, keys = 4, sequences = 2 };
  const int32_t cu_q[] = {0, 2, 4}, *cu_k = cu_q;
  bf16 *q = filled(0), *k = input(), *v = input(), *out = output(), *d_out = input();
  bf16 *d_q = output(), *d_k = output(), *d_v = output();
  float lse[32 * queries];
#include "c-api.attention.inc"
  for (int i = 0; i < Q_ROW; i++) {
    const bf16 *value = v + 2 * KV_ROW + i / 128 / 4 * 128 + i % 128;
    CHECK(real(out[3 * Q_ROW + i]) == (real(value[0]) + real(value[KV_ROW])) / 2);
  }
  CHECK(fabsf(lse[32 * queries - 1] - logf(2)) < 1e-6F);
#include "c-api.attentions-gradients.inc"
  const bf16 *ones = filled(ONE);
  for (int i = 0; i < KV_ROW; i++) {
    const float sum = dot(d_out + 3 * Q_ROW + i / 128 * 4 * 128 + i % 128, 128, ones, 1, 4);
    CHECK(fabsf(real(d_v[3 * KV_ROW + i]) - sum / 2) < 1e-6F && real(d_k[3 * KV_ROW + i]) == 0);
  }
  for (int i = 0; i < queries * Q_ROW; i++) CHECK(!isnan(real(d_q[i])));

  /* The first query sees one key. With its bias it weighs as much as the sink, and then is doubled
   * or dropped. */
  const uint64_t step = 3;
  bf16 *bias = filled(ONE), *d_bias = output();
  float sinks[32], d_sinks[32], sum_of_d_sinks = 0, sum_of_d_bias = 0;
  for (int head = 0; head < 32; head++) sinks[head] = 1;
  v = filled(ONE);
  problem.v.data = v;
#include "c-api.biases-masks-sinks-and-dropout.inc"
  int kept = 0;
  for (int head = 0; head < 32; head++) {
    CHECK(real(out[head * 128]) == 0 || real(out[head * 128]) == 1);
    kept += real(out[head * 128]) == 1;
    sum_of_d_sinks += d_sinks[head];
  }
  CHECK(kept > 4 && kept < 28 && real(d_bias[1]) == 0);
  /* Adding one number to every score and sink changes nothing, so their gradients cancel. */
  for (int i = 0; i < queries * keys; i++) sum_of_d_bias += real(d_bias[i]);
  CHECK(fabsf(sum_of_d_sinks) > 4 && fabsf(sum_of_d_bias + sum_of_d_sinks) < 1);
}

/* With q = 0, the second member's queries take the mean of the two values that it shows. */
static void batches(void) {
  enum { members = 2, heads = 3, tokens = 4 };
  const uint8_t key_mask[members * tokens] = {1, 1, 1, 1, 0, 1, 1, 0};
  bf16 *q = filled(0), *k = input(), *v = input(), *out = output(), *d_out = filled(ONE);
  bf16 *d_q = output(), *d_k = output(), *d_v = output();
  float lse[members * heads * tokens];
#include "c-api.batches-of-attentions.inc"
  for (int64_t i = member; i < 2 * member; i++) {
    const bf16 *value = v + i / head * head + i % 64;
    CHECK(real(out[i]) == (real(value[64]) + real(value[128])) / 2);
    CHECK(real(d_v[i]) == 2 * key_mask[tokens + i % head / 64]);
  }
}

/* Whether `got` is an element of one expert's result, but for three roundings of each term. */
static int is_expert_of(bf16 got, const bf16 *token, const bf16 *gate_up, const bf16 *down_row,
                        int h, int w) {
  float sum = 0, magnitude = 0;
  for (int i = 0; i < w; i++) {
    const float gate = dot(gate_up + i * h, 1, token, 1, h);
    const float up = dot(gate_up + (w + i) * h, 1, token, 1, h);
    const float term = real(down_row[i]) * gate / (1 + expf(-gate)) * up;
    sum += term;
    magnitude += fabsf(term);
  }
  return fabsf(real(got) - sum) <= 3 * magnitude / 256;
}

/* The choices are those of the manual's table. The second token has only expert 0. */
static void expert_layers(void) {
  enum { tokens = 2, top_k = 2, experts = 3, h = 10, w = 6 };
  const int64_t index[] = {2, 0, -1, 0};
  int32_t ends[experts], order[tokens * top_k], rows[tokens * top_k];
#include "c-api.routing.inc"
  CHECK(memcmp(ends, (int32_t[]){2, 2, 3}, sizeof ends) == 0);
  CHECK(memcmp(order, (int32_t[]){1, 3, 0, 2}, sizeof order) == 0);
  CHECK(memcmp(rows, (int32_t[]){2, 0, 3, 1}, sizeof rows) == 0);

  const float weights[] = {1, 1, 1, 1};
  bf16 *hidden = input(), *gate_up = input(), *down = input(), *out = output();
#include "c-api.expert-layers.inc"
  for (int i = 0; i < h; i++)
    CHECK(is_expert_of(out[h + i], hidden + h, gate_up, down + i * w, h, w));

  bf16 *projected = output(), *d_out = input(), *d_projected = output();
  bf16 *d_down = output(), *d_hidden = output(), *d_gate_up = output(), *halves_out = output();
  float d_weights[] = {NAN, NAN, NAN, NAN};
  layer.out.data = halves_out;
#include "c-api.training-an-expert-layer.inc"
  CHECK(memcmp(halves_out, out, tokens * h * sizeof *out) == 0);
  CHECK(d_weights[2] == 0 && !isnan(d_weights[3]));
  for (int i = 0; i < experts * h * w; i++) CHECK(!isnan(real(d_down[i])));
  for (int i = 0; i < experts * 2 * w * h; i++) CHECK(!isnan(real(d_gate_up[i])));
  for (int i = 0; i < tokens * h; i++) CHECK(!isnan(real(d_hidden[i])));

  /* Every element is 1, so each projection is 2 h, past the limit. Row i of `down` is all i. */
  uint8_t gate_up_bytes[experts * 2 * w * h], *down_bytes = gate_up_bytes;
  float gate_up_scales[experts * 2 * w], down_scales[experts * h];
  memset(gate_up_bytes, 0x38, sizeof gate_up_bytes);
  for (int i = 0; i < experts * 2 * w; i++) gate_up_scales[i] = 2;
  for (int i = 0; i < experts * h; i++) down_scales[i] = (float)(i % h);
  layer.hidden.data = filled(ONE);
  layer.out.data = out;
#include "c-api.quantised-and-clamped-layers.inc"
  for (int i = 0; i < h; i++) {
    const float expected = (float)(i * w) * 7 / (1 + expf(-7)) * 7;
    CHECK(fabsf(real(out[h + i]) - expected) <= expected / 128);
  }
}

static void adapters_of_tokens(void) {
  enum { tokens = 2, adapters = 3, k = 8, n = 4, rank = 2 };
  const int32_t adapter_of_token[tokens] = {-1, 2};
  const bf16 *x = filled(ONE), *a = x, *b = x;
  bf16 *y = filled(ONE);
#include "c-api.an-adapter-for-each-token.inc"
  CHECK(real(y[0]) == 1 && real(y[n]) == 1 + 2 * rank * k);
}

/* Each matrix is column-major, with a NaN or a 9 to pad its columns. */
static void from_blas(void) {
  enum { count = 1 };
  const int m[] = {2}, n[] = {1}, k[] = {3}, lda[] = {3}, ldb[] = {2}, ldc[] = {3};
  const float alpha[] = {2}, beta[] = {-1};
  const float *a[] = {(float[]){1, 2, NAN, 3, 4, NAN, 5, 6}},
              *b[] = {(float[]){1, NAN, 10, NAN, 100}};
  float *c[] = {(float[]){1, 2, 9}};
  covey_gemm_problem problems[count];
#include "migrating.mkl-and-magma.inc"
  CHECK(c[0][0] == 2 * 531 - 1 && c[0][1] == 2 * 642 - 2 && c[0][2] == 9);
}

#include "cpu.threads.inc"

/* Large enough to be shared out. */
static void lent_threads(void) {
  covey_gemm_problem problems[64];
  const bf16 *a = input(), *b = input();
  for (int i = 0; i < 64; i++) problems[i] = row_major(a, b, output());
  covey_context *with_lent = NULL;
  omp_set_num_threads(2);
  CHECK(covey_context_create(&where, &with_lent) == COVEY_OK);
  CHECK(covey_gemm(with_lent, &options, problems, 64, NULL) == COVEY_OK);
  for (int i = 0; i < 64; i++) check_row_major(a, b, problems[i].d.data, 100, 64, 32);
  covey_context_destroy(with_lent);
}

int main(void) {
  CHECK(covey_context_create(NULL, &context) == COVEY_OK);
  header();
  a_call();
  plans();
  device_tables();
  ragged_products();
  quantized_weights();
  quantized_a();
  quantizing();
  attention();
  paged_keys();
  batches();
  expert_layers();
  adapters_of_tokens();
  from_blas();
  lent_threads();
  CHECK(*covey_last_error() == '\0'); /* Most snippets leave their statuses unread. */
  covey_context_destroy(context);
  return 0;
}
