/* Sinks, ALiBi, biases and masks whose results are known, in each pass and form, on every kernel
 * and dtype. q is zero, d_out is ones and v's row j is full of j + 1, so an output is a weighted
 * mean of those numbers. */
#include "support/attention/alike.h"
#include "support/attention/examples.h"
#include "support/each_kernel.h"

enum { DIM = 64, MEMBERS = 2, HEADS = 2 };

typedef enum hider {
  NOTHING,
  BY_LOWEST, /* The bias's most negative finite number. */
  BY_INFINITY,
  BY_MASK,
  BY_KEY_MASK
} hider;

typedef struct score_case {
  const char *name;
  int64_t queries, keys;
  double out, last_d_v; /* The second is for each query. */
  double sink, slope;
  int64_t hidden[2]; /* The keys from the first of these up to the second. */
  hider hider;
  covey_dtype bias_dtype;
  bool has_sinks, has_ones_in_v;
  bool has_nan_in_hidden_k; /* Only in the forward pass. */
} score_case;

static void store_everywhere(const matrix *x, const arena *memory, double value) {
  matrix constant = *x;
  constant.values = VALUES_CONSTANT;
  constant.constant = value;
  matrix_fill(&constant, memory);
}

static void write_hiding(const attention_call *call, const attention *a, const score_case *c) {
  const arena *memory = call->memory;
  const matrix *x = c->hider == BY_KEY_MASK ? &a->key_mask : &a->bias.first;
  double hidden = c->hider == BY_LOWEST ? -facts_of(x->dtype)->largest : -(double)INFINITY;
  for (int64_t i = 0; i < (c->hider == BY_KEY_MASK ? 1 : a->queries); i++) {
    for (int64_t key = 0; key < a->keys; key++) {
      bool hides = c->hidden[0] <= key && key < c->hidden[1];
      char *to = memory->before + matrix_offset(x, memory, i, key);
      if (x->is_mask)
        *to = (char)!hides;
      else
        element_store(x->dtype, to, hides ? hidden : 0);
    }
  }
  if (c->has_nan_in_hidden_k && call->pass == PASS_FORWARD)
    example_fill_tokens(call, heads_slice(a->k, c->hidden[0], c->hidden[1]), (double)NAN);
}

static void write_inputs(const attention_call *call, const score_case *c) {
  for (const attention *a = call->members; a < call->members + call->count; a++) {
    example_fill_tokens(call, a->q, 0);
    example_fill_tokens(call, a->k, 1);
    example_fill_tokens(call, a->d_out, 1);
    example_fill_tokens(call, a->v, 1);
    for (int64_t j = 1; j < a->keys && !c->has_ones_in_v; j++)
      example_fill_tokens(call, heads_slice(a->v, j, j + 1), (double)(j + 1));
    store_everywhere(&a->sinks, call->memory, c->sink);
    store_everywhere(&a->slopes, call->memory, c->slope);
    if (c->hider != NOTHING) write_hiding(call, a, c);
  }
}

/* A 16-bit result shows the rounding of the weights and its own. A wider one shows that of the sink
 * or the slope, and of the exponentials. */
static void expect_last(const attention_call *call, const char *name, const heads_array *x,
                        double expected) {
  const dtype_facts *facts = facts_of(call->options.dtype);
  double tolerance = (facts->size == 2 ? 2 : 64) * facts->roundoff * expected;
  for (int64_t head = 0; head < x->heads && x->first.rows > 0; head++)
    example_gives(call, name, x, (const int64_t[]){x->first.rows - 1, head, DIM - 1}, expected,
                  tolerance);
}

static void check_case(arena *memory, covey_dtype dtype, const char *kernel, const score_case *c) {
  const alike spec = {MEMBERS,
                      c->queries,
                      c->keys,
                      HEADS,
                      DIM,
                      .options = {.bias_dtype = c->bias_dtype, .bias_is_mask = c->hider == BY_MASK},
                      .has_bias = c->hider != NOTHING && c->hider != BY_KEY_MASK,
                      .has_sinks = c->has_sinks,
                      .has_slopes = c->slope != 0,
                      .has_key_mask = c->hider == BY_KEY_MASK,
                      .has_remainder = c->hider == BY_LOWEST};
  for (int i = 0; i < PASS_COUNT * FORM_COUNT; i++) {
    attention_pass pass = (attention_pass)(i / FORM_COUNT);
    attention_form form = (attention_form)(i % FORM_COUNT);
    if (form == FORM_PACKED && spec.has_bias) continue;
    if (form != FORM_BATCHED && spec.has_key_mask) continue;
    attention_call call = alike_call(memory, dtype, kernel, pass, form, &spec);
    write_inputs(&call, c);
    example_run(&call, form);
    for (const attention *a = call.members; a < call.members + call.count; a++) {
      if (pass == PASS_FORWARD) expect_last(&call, c->name, &a->out, c->out);
      if (pass == PASS_BACKWARD)
        expect_last(&call, c->name, &a->d_v, (double)c->queries * c->last_d_v);
    }
    example_expect_right(&call, c->name, form);
    attention_free(&call);
  }
}

static void all_cases(arena *memory, covey_dtype dtype, const char *kernel) {
  const score_case cases[] = {
      {"a sink and no keys", 3, 0, 0, 0, .has_sinks = true, .sink = 2},
      {"a sink of -infinity", 3, 4, 2.5, .25, .has_sinks = true, .sink = -(double)INFINITY},
      {"a sink and only hidden keys", 3, 130, 0, 0, .has_sinks = true, .sink = 2, .hider = BY_MASK,
       .hidden = {0, 130}},
      {"ALiBi in decoding", 1, 2, 1.75, .75, .slope = log(3)},
      {"a first tile hidden by the lowest number", 2, 130, 129.5, .5, .hider = BY_LOWEST,
       .hidden = {0, 128}},
      {"a first tile hidden by -infinity", 2, 130, 129.5, .5, .hider = BY_INFINITY,
       .hidden = {0, 128}},
      {"a first tile hidden by a mask", 2, 130, 129.5, .5, .hider = BY_MASK, .hidden = {0, 128}},
      {"a first tile of padding", 2, 130, 129.5, .5, .hider = BY_KEY_MASK, .hidden = {0, 128}},
      {"all hidden by -infinity", 2, 130, 0, 0, .hider = BY_INFINITY, .hidden = {0, 130}},
      {"all padding", 2, 130, 0, 0, .hider = BY_KEY_MASK, .hidden = {0, 130}},
      {"NaN in K behind a mask", 2, 130, 65.5, .25, .hider = BY_MASK, .hidden = {2, 128},
       .has_nan_in_hidden_k = true},
      {"NaN in K in a gap", 2, 130, 65.5, .25, .hider = BY_KEY_MASK, .hidden = {2, 128},
       .has_nan_in_hidden_k = true}};
  for (const score_case *c = cases; c < cases + COUNT_OF(cases); c++)
    check_case(memory, dtype, kernel, c);

  /* With the most keys, several blocks of a GPU share a query, and only one may count its sink. */
  static const int64_t lengths[] = {1, 130, 2048};
  for (const int64_t *n = lengths; n < lengths + COUNT_OF(lengths); n++) {
    check_case(memory, dtype, kernel,
               &(score_case){"a sink as heavy as all keys", 1, *n, .5, .5 / (double)*n,
                             .has_sinks = true, .has_ones_in_v = true, .sink = log((double)*n)});
  }

  for (const covey_dtype *of_bias = all_dtypes; of_bias < all_dtypes + COUNT_OF(all_dtypes);
       of_bias++) {
    check_case(memory, dtype, kernel,
               &(score_case){"all hidden by the lowest number", 2, 130, 65.5, 1. / 130,
                             .hider = BY_LOWEST, .hidden = {0, 130}, .bias_dtype = *of_bias});
  }
}

/* Equal terms all round the same way, so a plain sum of so many would be far off. */
static void a_long_sum_in_d_bias(arena *memory) {
  const alike spec = {4000, 1, 3, 8, 1, .has_bias = true};
  attention_call call = alike_call(memory, COVEY_F32, NULL, PASS_BACKWARD, FORM_BATCHED, &spec);
  write_inputs(&call, &(score_case){0});
  example_run(&call, FORM_BATCHED);
  example_expect_right(&call, "a long sum in d_bias", FORM_BATCHED);
  attention_free(&call);
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  for_each_kernel(&memory, covey_attention_kernel_name, all_cases);
  a_long_sum_in_d_bias(&memory);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
