/* Which tile a batch of attentions gets on Hopper, and which passes it takes in what order. Nothing
 * runs, so addresses point at nothing and any size is free. */
#include <stdio.h>

#include "attention/schedule.h"
#include "support/without_gpu/lender.h"
#include "support/without_gpu/watch.h"

/* After the library's headers, whose local names would shadow its types. */
#include "support/check.h"

/* A size that is 0 takes its default. The members and heads share one bias. */
typedef struct spec {
  int64_t members, queries, keys, heads, kv_heads, dim;
  bool is_backward, has_key_mask, has_sinks, has_slopes, has_remainder, has_bias, has_d_bias;
  int64_t bias_skew, bias_padding; /* In bytes before its start, and in elements after each row. */
  int64_t v_dim;
  covey_attention_options options;
} spec;

typedef struct request {
  covey_attention_options options;
  covey_batched_problem batch;
  covey_attention_gradients gradients;
} request;

static covey_context *context;
static char passes[256];
static size_t scratch_bytes;

/* "A + B > C" says that B may overlap A, and that C waits for both. */
static void note_pass(const fake_launch *launch) {
  const covey_attention_table *table = launch->parameters;
  const size_t used = strlen(passes);
  const bool follows = !launch->kernel->merges && !launch->kernel->repacks && table->follows;
  CHECK(used > 0 || !follows);
  snprintf(passes + used, sizeof passes - used, "%s%s",
           used == 0 ? ""
           : follows ? " + "
                     : " > ",
           launch->kernel->variant);
}

static int64_t given_or(int64_t given, int64_t otherwise) { return given ? given : otherwise; }

static request request_of(spec s) {
  static _Alignas(16) char nothing[32];
  const int64_t queries = given_or(s.queries, 100), keys = given_or(s.keys, 128);
  const int64_t heads = given_or(s.heads, 2), dim = given_or(s.dim, 64);
  const int64_t member = (queries + keys) * heads * dim, rows = heads * queries;
  const covey_heads_input in = {nothing, heads * dim, dim, 1};
  const covey_heads_output out = {nothing, heads * dim, dim, 1};
  request r = {s.options,
               {.size = sizeof r.batch,
                .first = {queries, keys, heads, given_or(s.kv_heads, heads), dim,
                          given_or(s.v_dim, dim), in, in, in, out, .lse = {nothing, queries, 1}},
                .members = given_or(s.members, 2),
                .strides = {.out = member,
                            .lse = rows,
                            .lse_remainder = rows,
                            .d_q = member,
                            .d_k = member,
                            .d_v = member,
                            .d_sinks = heads}},
               {.d_out = in, .d_q = out, .d_k = out, .d_v = out}};
  r.options.size = sizeof r.options;
  r.options.dtype = COVEY_BF16;
  r.options.fresh_outputs = 1;
  covey_attention_problem *p = &r.batch.first;
  if (s.has_key_mask) r.batch.key_mask = (covey_input){nothing, keys, 1};
  if (s.has_sinks) p->sinks = r.gradients.d_sinks = nothing;
  if (s.has_slopes) p->alibi_slopes = nothing;
  if (s.has_remainder) p->lse_remainder = nothing;
  if (s.has_bias)
    p->bias = (covey_scores_input){nothing + s.bias_skew, 0, keys + s.bias_padding, 1};
  if (s.has_d_bias) r.gradients.d_bias = (covey_scores_output){nothing, 0, keys, 1};
  return r;
}

static void expect_tile(int line, const char *expected, spec s) {
  const request r = request_of(s);
  const char *tile = NULL;
  int32_t key_parts = 0;
  REQUIRE_OK(covey_batched_attention_explain(
      context, &r.options, &r.batch, s.is_backward ? &r.gradients : NULL, &tile, &key_parts));
  CHECK_THAT(strcmp(tile, expected) == 0, "line %d: %s, not %s", line, tile, expected);
}

static void expect_passes(int line, const char *expected, spec s) {
  const request r = request_of(s);
  context->allocator = paper_lender();
  passes[0] = '\0';
  REQUIRE_OK(s.is_backward ? covey_batched_attention_backward(context, &r.options, &r.batch,
                                                              &r.gradients, NULL)
                           : covey_batched_attention(context, &r.options, &r.batch, NULL));
  CHECK_THAT(strcmp(passes, expected) == 0, "line %d: %s, not %s", line, passes, expected);
  CHECK(lender.loans == 0);
  scratch_bytes = lender.bytes;
}

#define EXPECT_TILE(tile, ...) expect_tile(__LINE__, tile, (spec){__VA_ARGS__})
#define EXPECT_PASSES(passes, ...) expect_passes(__LINE__, passes, (spec){__VA_ARGS__})

static void only_changed_scores_leave_the_plain_tiles(bool is_backward) {
  static const char *const plain[] = {"hopper_64", "hopper_128", "hopper_256"};
  const char *const mod[] = {is_backward ? "hopper_64_score_mod" : "hopper_64_lean_mod",
                             "hopper_128_score_mod", "hopper_256_score_mod"};
  for (int i = 0; i < COUNT_OF(plain); i++) {
    const int64_t dim = 64L << i;
    EXPECT_TILE(plain[i], .dim = dim, is_backward, .has_key_mask = true, .has_sinks = true,
                .options = {.causal = 1, .window_left = 9, .softcap = 30});
    EXPECT_TILE(mod[i], .dim = dim, is_backward, .has_bias = true);
    EXPECT_TILE(mod[i], .dim = dim, is_backward, .has_slopes = true);
    EXPECT_TILE(mod[i], .dim = dim, is_backward, .has_remainder = true);
    EXPECT_TILE(mod[i], .dim = dim, is_backward, .has_key_mask = true, .options.dropout = 0.1);
    EXPECT_TILE("general", .dim = dim, is_backward, .has_bias = true,
                .options.bias_dtype = COVEY_F64);
  }
  EXPECT_TILE("general", .dim = 264, is_backward);
  EXPECT_TILE("general", .dim = 264, is_backward, .has_bias = true);
}

static void a_narrow_tile_takes_what_it_can(bool is_backward) {
  const int64_t keys = 200;
  EXPECT_TILE("hopper_96", .keys = keys, .dim = 72, .is_backward = is_backward);
  EXPECT_TILE("hopper_128", .keys = keys, .dim = 96, .v_dim = 104, .is_backward = is_backward);
  EXPECT_TILE("hopper_192_128", .keys = keys, .dim = 192, .v_dim = 128, .is_backward = is_backward);
  EXPECT_TILE("hopper_192", .keys = keys, .dim = 160, .is_backward = is_backward);
  EXPECT_TILE("hopper_256", .keys = keys, .dim = 200, .is_backward = is_backward);
  EXPECT_TILE("hopper_128", .keys = keys, .dim = 96, .is_backward = is_backward,
              .has_key_mask = true);
  EXPECT_TILE(is_backward ? "hopper_96" : "hopper_128", .keys = keys, .dim = 96,
              .is_backward = is_backward, .has_sinks = true);
  EXPECT_TILE(is_backward ? "hopper_256" : "hopper_192", .dim = 192, .is_backward = is_backward);
}

static void the_long_tile_needs_many_keys_and_full_waves(void) {
  EXPECT_TILE("hopper_64_long", 4, 4096, 4096, .heads = 16);
  EXPECT_TILE("hopper_64", 4, 4096, 1024, .heads = 16);
  EXPECT_TILE("hopper_64", 4, 4096, 4096, 16, .options = {.causal = 1, .window_left = 512});
  EXPECT_TILE("hopper_64", 1, 4096, 4096, .heads = 4);
  EXPECT_TILE("hopper_64", 64, 128, 4096, .heads = 16);
  EXPECT_TILE("hopper_64_long", .keys = 448, .is_backward = true);
  EXPECT_TILE("hopper_64", .keys = 447, .is_backward = true);
}

static void only_a_long_attention_runs_on_copies(void) {
  const size_t copy_bytes = 2L * 2 * 256 * 40 * 2;
  EXPECT_TILE("hopper_64", 2, 256, 256, .dim = 36);
  EXPECT_PASSES("heads > SMALL > heads", 2, 256, 256, .dim = 36);
  CHECK(scratch_bytes == 4 * copy_bytes);
  EXPECT_PASSES("heads > DELTAS > KEY_GRADIENTS + QUERY_GRADIENT > heads", 2, 256, 256, .dim = 36,
                .is_backward = true);
  CHECK(scratch_bytes == 8 * copy_bytes + 2L * 2 * 256 * sizeof(float));
  EXPECT_TILE("general", 2, 63, 256, .dim = 36);
  EXPECT_TILE("general", 2, 256, 128, .dim = 36);
  EXPECT_TILE("general", 2, 256, 256, .dim = 260);
  EXPECT_TILE("general", 2, 256, 256, .dim = 36, .options.kernel = "general");
}

static void the_lean_tile_takes_only_a_mapped_bias_without_a_key_mask(void) {
  const char *lean = "hopper_64_lean_mod", *full = "hopper_64_score_mod";
  EXPECT_TILE(lean, .has_bias = true, .bias_skew = 16, .bias_padding = 8);
  EXPECT_TILE(full, .has_bias = true, .bias_skew = 8);
  EXPECT_TILE(full, .has_bias = true, .bias_padding = 4);
  EXPECT_TILE(full, .has_bias = true, .has_key_mask = true);
  EXPECT_TILE(full, .has_bias = true, .options.bias_dtype = COVEY_F16);
  EXPECT_TILE(full, .has_bias = true, .options.bias_dtype = COVEY_F32);
  EXPECT_TILE(lean, .has_bias = true, .options.bias_is_mask = 1);
  EXPECT_TILE(full, .has_bias = true, .bias_padding = 8, .options.bias_is_mask = 1);
  EXPECT_TILE(full, .keys = 127, .has_bias = true, .bias_padding = 1, .options.bias_is_mask = 1);
  EXPECT_TILE(lean, .queries = 128, .kv_heads = 1, .has_bias = true);
  EXPECT_TILE(full, .queries = 127, .kv_heads = 1, .has_bias = true);

  EXPECT_TILE(lean, .options.kernel = lean);
  EXPECT_TILE(full, .options.kernel = full);
  EXPECT_TILE(full, .is_backward = true, .options.kernel = lean);
  EXPECT_TILE(full, .has_bias = true, .has_key_mask = true, .options.kernel = lean);
}

static void a_batch_is_one_launch_in_each_pass(int64_t members) {
  EXPECT_PASSES("SMALL", members, .has_key_mask = true, .has_sinks = true, .options.dropout = 0.1);
  CHECK(scratch_bytes == 0);
  const bool is_small = members * 2 * 100 <= 1 << 15;
  EXPECT_PASSES(is_small ? "KEY_GRADIENTS + QUERY_GRADIENT"
                         : "DELTAS > KEY_GRADIENTS + QUERY_GRADIENT",
                members, .is_backward = true, .has_key_mask = true);
  CHECK((scratch_bytes == 0) == is_small);
  EXPECT_PASSES("DELTAS > KEY_GRADIENTS + QUERY_GRADIENT", members, .keys = 129,
                .is_backward = true);
  EXPECT_PASSES("DELTAS > KEY_GRADIENTS + QUERY_GRADIENT", members, 513, .is_backward = true);
  EXPECT_PASSES("DELTAS > KEY_GRADIENTS + QUERY_GRADIENT + SINKS_GRADIENT", members,
                .is_backward = true, .has_sinks = true);
  EXPECT_PASSES("DELTAS > KEY_GRADIENTS + QUERY_GRADIENT + BIAS_GRADIENT", members,
                .is_backward = true, .has_bias = true, .has_d_bias = true);
  EXPECT_PASSES("DELTAS > ALL_GRADIENTS + SINKS_GRADIENT > ROUNDING", members, .keys = 3072,
                .dim = 128, .is_backward = true, .has_sinks = true);
  EXPECT_PASSES("DELTAS > KEY_GRADIENTS + QUERY_GRADIENT", members, .keys = 3072, .dim = 128,
                .is_backward = true, .has_key_mask = true);
  EXPECT_PASSES("SUMMARY > SMALL", members, 500, 520, .has_bias = true);
  CHECK(scratch_bytes == 8L * 9);
  EXPECT_PASSES("SUMMARY + DELTAS > ALL_GRADIENTS > ROUNDING", members, 500, 520,
                .is_backward = true, .has_bias = true);
  EXPECT_PASSES("SUMMARY + DELTAS > GRADIENTS + GRADIENTS + BIAS_GRADIENT + SINKS_GRADIENT",
                members, 500, 520, .dim = 512, .is_backward = true, .has_sinks = true,
                .has_bias = true, .has_d_bias = true);
}

static void d_q_is_added_up_in_scratch_only_for_enough_keys(void) {
  const char *fused = "DELTAS > ALL_GRADIENTS > ROUNDING",
             *apart = "DELTAS > KEY_GRADIENTS + QUERY_GRADIENT";
  static const spec least[] = {{.keys = 1024, .dim = 128},
                               {.keys = 2048, .dim = 96, .options.causal = 1},
                               {.keys = 448},
                               {.keys = 896, .options.causal = 1},
                               {.keys = 256, .has_slopes = true}};
  for (int i = 0; i < COUNT_OF(least); i++) {
    spec s = least[i];
    s.is_backward = true;
    expect_passes(__LINE__, fused, s);
    s.keys--;
    expect_passes(__LINE__, apart, s);
    s.keys++;
    s.options.deterministic = 1;
    expect_passes(__LINE__, apart, s);
  }
}

static void only_a_large_bias_gets_a_summary(void) {
  EXPECT_PASSES("SUMMARY > SMALL", 2, 256, 256, 2, .has_bias = true);
  EXPECT_PASSES("SMALL", 2, 256, 255, 2, .has_bias = true);
  CHECK(scratch_bytes == 0);
  EXPECT_PASSES("SUMMARY > SMALL", 100, 256, 129, .has_bias = true);
  EXPECT_PASSES("SMALL", 100, 256, 128, .has_bias = true);
  CHECK(scratch_bytes == 0);
}

static void few_rows_and_many_keys_are_decoded(void) {
  EXPECT_TILE("decode", 1, 1, .keys = 512);
  EXPECT_TILE("hopper_64", 1, 1, .keys = 511);
  EXPECT_TILE("hopper_64", 1, 1, 4096, .options = {.causal = 1, .window_left = 128});
  EXPECT_TILE("hopper_64_long", 1, 1, 4096, .is_backward = true);
  EXPECT_TILE("decode", 1, 1, 4096, .dim = 500, .has_key_mask = true, .has_bias = true,
              .has_sinks = true);
  EXPECT_TILE("decode", 1, 16, 4096, .heads = 32, .kv_heads = 8);
  EXPECT_TILE("hopper_64", 1, 17, 4096, .heads = 32, .kv_heads = 8);
  EXPECT_TILE("decode", 1, 1, 4096, .heads = 128, .kv_heads = 1);
  EXPECT_TILE("decode", 16, 4, 4096, .heads = 32, .kv_heads = 8);
  EXPECT_TILE("hopper_64", 16, 16, 4096, .heads = 32, .kv_heads = 8);
  EXPECT_TILE("hopper_64", 32, 1, 4096, .heads = 32, .kv_heads = 8);
  EXPECT_TILE("decode", 34, 1, 4096, .heads = 32, .kv_heads = 8);
}

static void only_split_tiles_are_merged(void) {
  EXPECT_PASSES("SMALL > MERGE", 1, 1, .keys = 1 << 20);
  CHECK(scratch_bytes > 0 && scratch_bytes <= 20 << 20);
  EXPECT_PASSES("SMALL", 190, 1, .keys = 4096, .options.kernel = "decode");
  CHECK(scratch_bytes == 0);
}

int main(void) {
  device on = open_fake_device(90, note_pass, NULL, false);
  context = on.context;
  only_changed_scores_leave_the_plain_tiles(false);
  only_changed_scores_leave_the_plain_tiles(true);
  a_narrow_tile_takes_what_it_can(false);
  a_narrow_tile_takes_what_it_can(true);
  the_long_tile_needs_many_keys_and_full_waves();
  only_a_long_attention_runs_on_copies();
  the_lean_tile_takes_only_a_mapped_bias_without_a_key_mask();
  for (int64_t members = 1; members <= 1 << 24; members *= 64)
    a_batch_is_one_launch_in_each_pass(members);
  d_q_is_added_up_in_scratch_only_for_enough_keys();
  only_a_large_bias_gets_a_summary();
  few_rows_and_many_keys_are_decoded();
  only_split_tiles_are_merged();
  device_close(&on);
  return check_summary();
}
