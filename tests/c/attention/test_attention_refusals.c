/* Each bad attention gets its status and a message that names the cause, and nothing is written. */
#include "support/attention/call.h"
#include "support/refusal.h"

enum { TOKENS = 8, COUNT = 3, SPARE_BYTES = 1024 };

/* A valid call, which each case copies and breaks. A list ends with the packed batch's `whole`, so
 * a call that checked as it went would have written. A batch has that as its one member. */
typedef struct call {
  const arena *memory;
  attention_form form;
  covey_context *context;
  covey_attention_options options;
  covey_attention_problem first;
  covey_varlen_problem p;
  attention_pass pass;
  covey_attention_gradients first_g, g;
  covey_batched_problem b; /* But for its `first`. */
  char *spare;             /* Room for the optional arrays, which the valid call lacks. */
} call;

static covey_status launch_batched(const call *c, bool explains) {
  covey_batched_problem b = c->b;
  b.first = c->p.whole;
  const covey_attention_gradients *g = c->pass == PASS_BACKWARD ? &c->g : NULL;
  covey_stream stream = c->memory->device->stream;
  const char *kernel = NULL;
  int32_t parts = 0;
  if (explains)
    return covey_batched_attention_explain(c->context, &c->options, &b, g, &kernel, &parts);
  return g ? covey_batched_attention_backward(c->context, &c->options, &b, g, stream)
           : covey_batched_attention(c->context, &c->options, &b, stream);
}

static covey_status launch_packed(const call *c) {
  covey_stream stream = c->memory->device->stream;
  if (c->pass == PASS_FORWARD)
    return covey_varlen_attention(c->context, &c->options, &c->p, stream);
  return covey_varlen_attention_backward(c->context, &c->options, &c->p, &c->g, stream);
}

static void expect_refusal(int line, const call *c, covey_status status, const char *const *words) {
  covey_stream stream = c->memory->device->stream;
  const char *kernels[2];
  int32_t parts = 0;
  const covey_attention_problem list[] = {c->first, c->p.whole};
  const covey_attention_gradients gradients[] = {c->first_g, c->g};
  if (c->form == FORM_BATCHED) {
    expect_message(line, launch_batched(c, true), status, words);
    expect_message(line, launch_batched(c, false), status, words);
  } else if (c->pass == PASS_BACKWARD && c->form == FORM_PACKED) {
    expect_message(line, launch_packed(c), status, words);
  } else if (c->pass == PASS_BACKWARD) {
    expect_message(
        line,
        covey_attention_backward_explain(c->context, &c->options, list, gradients, 2, kernels),
        status, words);
    expect_message(line,
                   covey_attention_backward(c->context, &c->options, list, gradients, 2, stream),
                   status, words);
  } else if (c->form == FORM_PACKED) {
    expect_message(line,
                   covey_varlen_attention_explain(c->context, &c->options, &c->p, kernels, &parts),
                   status, words);
    expect_message(line, launch_packed(c), status, words);
  } else {
    expect_message(line, covey_attention_explain(c->context, &c->options, list, 2, kernels), status,
                   words);
    expect_message(line, covey_attention(c->context, &c->options, list, 2, stream), status, words);
  }
  expect_nothing_written(line, c->memory);
}

typedef enum which_indices { Q_OFFSETS, K_OFFSETS, USED_KEYS } which_indices;

/* `last` replaces the last of those indices, whose right value is 8, or up to 3 for used_keys. */
static call call_of(arena *memory, attention_pass pass, attention_form form, which_indices which,
                    int64_t last) {
  static const int64_t offsets[COUNT + 1] = {0, 2, 5, TOKENS};
  attention_call batch = attention_create(memory, COVEY_F16, FORM_PACKED, COUNT);
  attention *a = &batch.whole;
  *a = (attention){TOKENS, TOKENS, .heads = 4, .kv_heads = 2, .dim = 16, .v_dim = 8};
  attention_shape_arrays(a, COVEY_F16);
  attention_shape_gradients(a, COVEY_F16);
  a->d_lse = a->lse;
  attention first = *a;
  attention_reserve_arrays(&first, memory, VALUES_PADDING, 0);
  attention_reserve_arrays(a, memory, VALUES_REALS, 1);
  attention_reserve_gradients(&first, memory, VALUES_PADDING, 0);
  attention_reserve_gradients(a, memory, VALUES_REALS, 1);
  batch.pass = pass;
  memcpy(batch.q_offsets.values, offsets, sizeof offsets);
  memcpy(batch.k_offsets.values, offsets, sizeof offsets);
  batch.used_keys.values = must_allocate(COUNT, sizeof(int64_t));
  index_array *indices[] = {&batch.q_offsets, &batch.k_offsets, &batch.used_keys};
  for (int i = 0; i < 3; i++) indices[i]->type = COVEY_INT64;
  indices[which]->values[which == USED_KEYS ? COUNT - 1 : COUNT] = last;
  int64_t spare = arena_reserve(memory, INT64_C(8) * SPARE_BYTES, "spare", 1);
  attention_commit(&batch);
  attention_fill(&batch);
  arena_upload(memory);
  CHECK_THAT(strcmp(attention_explain(&batch), "refused") != 0, "%s", covey_last_error());
  call made = {memory,
               form,
               memory->device->context,
               batch.options,
               attention_record(&first, memory),
               batch.packed,
               pass,
               attention_gradient_record(&first, memory),
               batch.gradients[0],
               {.size = sizeof made.b, .members = 1},
               memory->buffers[spare].on_device};
  attention_free(&batch);
  return made;
}

static void bad_options(const call *valid) {
  INVALID(c.context = NULL, "context");
  INVALID(c.options.size = 71, "options.size", "71", "covey_attention_options");
  INVALID(c.options.dtype = COVEY_DTYPE_DEFAULT, "options.dtype");
  INVALID(c.options.kernel = "no_such_kernel", "no_such_kernel");
  INVALID(c.options.deterministic = INT64_C(1) << 32, "options.deterministic", "4294967296");
  INVALID(c.options.causal = 2, "options.causal", "2");
  INVALID(memset(&c.options.anchor, 0xff, sizeof c.options.anchor), "options.anchor", "-1");
  INVALID(c.options.window_left = -1, "options.window_left", "-1");
  INVALID(c.options.window_right = INT64_MIN, "options.window_right", "negative");
  INVALID(c.options.has_scale = -1, "options.has_scale", "-1");
  INVALID(c.options.scale = 0.5, "options.scale", "0.5", "has_scale");
  INVALID((c.options.has_scale = 1, c.options.scale = (double)NAN), "options.scale", "nan");
  INVALID((c.options.has_scale = 1, c.options.scale = -1e39), "options.scale", "-1e+39", "f32");
  INVALID(c.options.softcap = -2, "options.softcap", "-2");
  INVALID(c.options.softcap = (double)INFINITY, "options.softcap", "inf");
  INVALID(c.options.softcap = (double)NAN, "options.softcap", "nan");
  INVALID(c.options.softcap = 1e-60, "options.softcap", "1e-60");
  INVALID(c.options.dropout = 1, "options.dropout is 1", "below 1");
  INVALID(c.options.dropout = -0.25, "options.dropout is -0.25");
  INVALID(c.options.dropout = (double)NAN, "options.dropout", "nan");
  INVALID(c.options.seed_addend = (const uint64_t *)(c.spare + 4), "options.seed_addend",
          "aligned");
  INVALID(memset(&c.options.bias_dtype, 0xff, sizeof(covey_dtype)), "options.bias_dtype", "-1");
  INVALID(memset(&c.options.sinks_dtype, 0xff, sizeof(covey_dtype)), "options.sinks_dtype", "-1");
  INVALID(memset(&c.options.slopes_dtype, 0xff, sizeof(covey_dtype)), "options.slopes_dtype", "-1");
  INVALID(c.options.bias_is_mask = 2, "options.bias_is_mask", "2");
  INVALID((c.options.bias_is_mask = 1, c.options.bias_dtype = COVEY_F16), "options.bias_dtype",
          "bias_is_mask");
}

static void bad_sizes(const call *valid) {
  const char *problem = valid->form == FORM_LIST ? "problem 1" : "problem 0";
  INVALID(c.p.whole.queries = -3, problem, "queries", "-3");
  INVALID(c.p.whole.keys = -5, problem, "keys", "-5");
  INVALID(c.p.whole.heads = -4, problem, "heads", "-4");
  INVALID(c.p.whole.kv_heads = -2, problem, "kv_heads", "-2");
  INVALID(c.p.whole.dim = -1, problem, "dim", "-1");
  INVALID(c.p.whole.v_dim = -1, problem, "v_dim", "-1");
  INVALID(c.p.whole.kv_heads = 3, problem, "kv_heads is 3", "divide", "4");
  INVALID(c.p.whole.kv_heads = 8, problem, "kv_heads is 8", "divide", "4");
  INVALID(c.p.whole.kv_heads = 0, problem, "kv_heads is 0", "divide");
  UNSUPPORTED(c.p.whole.dim = 513, problem, "dim is 513", "512");
  UNSUPPORTED(c.p.whole.v_dim = 520, problem, "v_dim is 520", "512");
  UNSUPPORTED(c.p.whole.queries = COVEY_MAX_TOKENS + 1, problem, "queries is 536870913");
  UNSUPPORTED(c.p.whole.keys = INT64_MAX, problem, "keys", "536870912");
  UNSUPPORTED(c.p.whole.heads = COVEY_MAX_HEADS + 2, problem, "heads is 65538");
  UNSUPPORTED((c.p.whole.queries = COVEY_MAX_TOKENS, c.p.whole.heads = 66), problem,
              "queries * heads");
}

static void bad_arrays(const call *valid) {
  INVALID(c.p.whole.q.data = NULL, "q is null");
  INVALID(c.p.whole.k.data = NULL, "k is null");
  INVALID(c.p.whole.v.data = NULL, "v is null");
  INVALID(c.p.whole.out.data = NULL, "out is null");
  INVALID(c.p.whole.k.data = (const char *)c.p.whole.k.data + 1, "k", "aligned");
  INVALID(c.p.whole.lse.data = (char *)c.p.whole.lse.data + 2, "lse", "aligned");
  INVALID(c.p.whole.q.token_stride = INT64_MAX, "q", "overflow");
  INVALID(c.p.whole.v.head_stride = INT64_MIN, "v", "overflow");
}

static void bad_outputs(const call *valid) {
  INVALID(c.p.whole.out.token_stride = 0, "out", "stride");
  INVALID(c.p.whole.out.head_stride = 0, "out", "stride");
  INVALID(c.p.whole.out.dim_stride = 0, "out", "stride");
  INVALID(c.p.whole.lse.row_stride = 0, "lse", "stride");
  INVALID(c.p.whole.lse.col_stride = 0, "lse", "stride");
  INVALID(c.p.whole.q.data = c.p.whole.out.data, "out overlaps", "q");
  INVALID(c.p.whole.k.data = c.p.whole.out.data, "out overlaps", "k");
  INVALID(c.p.whole.v.data = c.p.whole.lse.data, "lse overlaps", "v");
  INVALID(c.p.whole.lse.data = c.p.whole.out.data, "overlaps", "lse", "out");
}

static void bad_gradients(const call *valid) {
  const char *problem = valid->form == FORM_LIST ? "problem 1" : "problem 0";
  INVALID(c.p.whole.lse.data = NULL, problem, "lse is null");
  INVALID(c.g.d_out.data = NULL, problem, "d_out is null");
  INVALID(c.g.d_q.data = NULL, problem, "d_q is null");
  INVALID(c.g.d_k.data = NULL, problem, "d_k is null");
  INVALID(c.g.d_v.data = NULL, problem, "d_v is null");
  INVALID((c.p.whole.queries = 0, c.g.d_v.data = NULL), "d_v is null");
  INVALID((c.p.whole.heads = 0, c.g.d_k.data = NULL), "d_k is null");
  INVALID((c.p.whole.keys = 0, c.g.d_q.data = NULL), "d_q is null");
  INVALID(c.g.d_out.data = (const char *)c.g.d_out.data + 1, "d_out", "aligned");
  INVALID(c.g.d_lse.data = (const char *)c.g.d_lse.data + 2, "d_lse", "aligned");
  INVALID(c.g.d_v.data = (char *)c.g.d_v.data + 1, "d_v", "aligned");
  INVALID(c.g.d_out.token_stride = INT64_MAX, "d_out", "overflow");
  INVALID(c.g.d_lse.row_stride = INT64_MIN, "d_lse", "overflow");
  INVALID(c.g.d_k.head_stride = INT64_MAX, "d_k", "overflow");
  INVALID(c.g.d_q.token_stride = 0, "d_q", "stride");
  INVALID(c.g.d_k.head_stride = 0, "d_k", "stride");
  INVALID(c.g.d_v.dim_stride = 0, "d_v", "stride");
  INVALID(c.g.d_k.data = c.g.d_q.data, "overlaps", "d_q", "d_k");
  INVALID(c.g.d_v.data = c.g.d_k.data, "overlaps", "d_k", "d_v");
  INVALID(c.p.whole.q.data = c.g.d_q.data, "d_q overlaps", " q");
  INVALID(c.p.whole.k.data = c.g.d_k.data, "d_k overlaps", " k");
  INVALID(c.p.whole.v.data = c.g.d_v.data, "d_v overlaps", " v");
  INVALID(c.p.whole.out.data = c.g.d_q.data, "d_q overlaps", " out");
  INVALID(c.p.whole.lse.data = c.g.d_k.data, "d_k overlaps", " lse");
  INVALID(c.g.d_out.data = c.g.d_q.data, "d_q overlaps", "d_out");
  INVALID(c.g.d_lse.data = c.g.d_v.data, "d_v overlaps", "d_lse");
}

/* Still valid, with each optional array that its form may have. */
static call with_all_arrays(call c) {
  char *room = c.spare;
  covey_attention_problem *p = &c.p.whole;
  p->sinks = room;
  p->alibi_slopes = room += SPARE_BYTES;
  p->lse_remainder = room += SPARE_BYTES;
  c.g.d_sinks = room += SPARE_BYTES;
  if (c.form == FORM_PACKED) return c;
  p->bias = (covey_scores_input){room += SPARE_BYTES, (int64_t)TOKENS * TOKENS, TOKENS, 1};
  c.g.d_bias = (covey_scores_output){room += SPARE_BYTES, (int64_t)TOKENS * TOKENS, TOKENS, 1};
  c.b.key_mask = (covey_input){room + SPARE_BYTES, TOKENS, 1};
  return c;
}

/* The call's own output, in whose place an optional array overlaps it. */
static void *an_output(const call *c) {
  return c->pass == PASS_FORWARD ? c->p.whole.out.data : c->g.d_q.data;
}

static void bad_optional_arrays(const call *valid) {
  INVALID(c.p.whole.sinks = c.spare + 1, "sinks", "aligned", "f16");
  INVALID((c.options.sinks_dtype = COVEY_F64, c.p.whole.sinks = c.spare + 4), "sinks", "f64");
  INVALID((c.options.slopes_dtype = COVEY_F32, c.p.whole.alibi_slopes = c.spare + 2),
          "alibi_slopes", "aligned", "f32");
  INVALID(c.p.whole.lse_remainder = (char *)c.p.whole.lse_remainder + 2, "lse_remainder",
          "aligned");
  INVALID(c.p.whole.sinks = an_output(&c), "overlaps", "sinks");
  INVALID(c.p.whole.alibi_slopes = an_output(&c), "overlaps", "alibi_slopes");
  INVALID(c.p.whole.lse_remainder = an_output(&c), "overlaps", "lse_remainder");
  if (valid->pass == PASS_FORWARD) return;
  INVALID(c.p.whole.sinks = NULL, "d_sinks is given", "sinks is null");
  INVALID(c.g.d_sinks = (char *)c.g.d_sinks + 2, "d_sinks", "aligned", "f32");
  INVALID(c.g.d_sinks = c.spare, "d_sinks overlaps", " sinks");
  INVALID((c.p.whole.bias.data = NULL, c.g.d_bias.data = c.spare), "d_bias is given",
          "bias is null");
}

static void bad_biases(const call *valid) {
  INVALID(c.p.whole.bias.data = (const char *)c.p.whole.bias.data + 1, "bias", "aligned", "f16");
  INVALID((c.options.bias_dtype = COVEY_F32, c.p.whole.bias.data = c.spare + 2), "bias", "f32");
  INVALID(c.p.whole.bias.key_stride = INT64_MAX, "bias", "overflow");
  INVALID(c.p.whole.bias.data = an_output(&c), "overlaps", "bias");
  if (valid->pass == PASS_FORWARD) return;
  INVALID(c.options.bias_is_mask = 1, "d_bias is given", "bias is a mask");
  INVALID(c.g.d_bias.data = (char *)c.g.d_bias.data + 1, "d_bias", "aligned");
  INVALID(c.g.d_bias.query_stride = 0, "d_bias", "zero stride");
  INVALID(c.g.d_bias.key_stride = 0, "d_bias", "zero stride");
  INVALID(c.g.d_bias.head_stride = INT64_MIN, "d_bias", "overflow");
  INVALID(c.p.whole.bias.data = c.g.d_bias.data, "d_bias overlaps", " bias");
}

/* Valid as far as the host can tell. The second member's outputs lie far from any array. */
static call with_two_members(call c) {
  const int64_t far = INT64_C(1) << 48;
  c.b.members = 2;
  c.b.strides = (covey_member_strides){.out = far,
                                       .lse = far / 2,
                                       .lse_remainder = far / 2,
                                       .d_q = far,
                                       .d_k = far,
                                       .d_v = far,
                                       .d_sinks = far / 2};
  CHECK_THAT(launch_batched(&c, true) == COVEY_OK, "%s", covey_last_error());
  return c;
}

static void bad_members(const call *valid) {
  INVALID(c.b.size = 423, "problem.size", "423", "covey_batched_problem");
  INVALID(c.b.members = -2, "members", "-2");
  UNSUPPORTED(c.b.members = COVEY_MAX_TOKENS + 1, "members is 536870913");
  UNSUPPORTED((c.b.members = COVEY_MAX_TOKENS, c.p.whole.queries = 17), "members * queries * heads",
              "536870912 * 17 * 4");
  INVALID(c.b.strides.q = INT64_MAX, "q is 2 by 8 by 4 by 16", "overflow");
  INVALID(c.b.strides.bias = INT64_MIN, "bias", "overflow");
  INVALID(c.b.strides.sinks = INT64_MAX, "sinks", "overflow");
  INVALID(c.b.key_mask.row_stride = INT64_MAX, "key_mask", "overflow");
  INVALID(c.b.key_mask.data = an_output(&c), "overlaps", "key_mask");
  if (valid->pass == PASS_FORWARD) {
    INVALID(c.b.strides.out = 0, "out", "zero stride");
    INVALID(c.b.strides.lse = 0, "lse", "zero stride");
    INVALID(c.b.strides.lse_remainder = 0, "lse_remainder", "zero stride");
  } else {
    INVALID(c.b.strides.d_q = 0, "d_q", "zero stride");
    INVALID(c.b.strides.d_v = 0, "d_v", "zero stride");
    INVALID(c.b.strides.d_sinks = 0, "d_sinks", "zero stride");
  }
  /* Only the second member's k lies in the output. */
  INVALID(c.b.strides.k = ((intptr_t)an_output(&c) - (intptr_t)c.p.whole.k.data) / 2, "overlaps",
          " k");

  covey_context *context = valid->context;
  const covey_attention_options *options = &valid->options;
  covey_batched_problem b = valid->b;
  b.first = valid->p.whole;
  const char *kernel = NULL;
  int32_t parts = 0;
  FAILS(covey_batched_attention(context, options, NULL, NULL), COVEY_INVALID_ARGUMENT, "problem");
  FAILS(covey_batched_attention_backward(context, options, &b, NULL, NULL), COVEY_INVALID_ARGUMENT,
        "gradients");
  b.members = 0;
  FAILS(covey_batched_attention_explain(context, options, &b, NULL, NULL, &parts),
        COVEY_INVALID_ARGUMENT, "kernel");
  FAILS(covey_batched_attention_explain(context, options, &b, NULL, &kernel, NULL),
        COVEY_INVALID_ARGUMENT, "key_parts");
  CHECK(covey_batched_attention(context, options, &b, NULL) == COVEY_OK);
  CHECK(covey_batched_attention_backward(context, options, &b, &valid->g, NULL) == COVEY_OK);
  expect_nothing_written(__LINE__, valid->memory);
}

static void bad_backward_lists(const call *valid) {
  INVALID(c.g.d_k = c.first_g.d_k, "problem 1", "problem 0", "overlaps");
  INVALID(c.first_g.d_out.data = c.g.d_q.data, "problem 1", "problem 0", "overlaps");
  covey_context *context = valid->context;
  const covey_attention_options *options = &valid->options;
  const covey_attention_problem *p = &valid->first;
  const covey_attention_gradients *g = &valid->first_g;
  FAILS(covey_attention_backward(context, NULL, p, g, 1, NULL), COVEY_INVALID_ARGUMENT, "options");
  FAILS(covey_attention_backward(context, options, NULL, g, 1, NULL), COVEY_INVALID_ARGUMENT,
        "problems");
  FAILS(covey_attention_backward(context, options, p, NULL, 1, NULL), COVEY_INVALID_ARGUMENT,
        "gradients");
  FAILS(covey_attention_backward(context, options, p, g, -1, NULL), COVEY_INVALID_ARGUMENT, "count",
        "-1");
  FAILS(covey_attention_backward_explain(context, options, p, g, 1, NULL), COVEY_INVALID_ARGUMENT,
        "kernels");
  CHECK(covey_attention_backward(context, options, NULL, NULL, 0, NULL) == COVEY_OK);
}

static void bad_lists(const call *valid) {
  INVALID(c.p.whole.out = c.first.out, "problem 1", "problem 0", "overlaps");
  INVALID(c.p.whole.lse = c.first.lse, "problem 1", "problem 0", "overlaps");
  INVALID(c.first.v.data = c.p.whole.out.data, "problem 1", "problem 0", "overlaps");
  covey_context *context = valid->context;
  const covey_attention_options *options = &valid->options;
  FAILS(covey_attention(context, NULL, &valid->first, 1, NULL), COVEY_INVALID_ARGUMENT, "options");
  FAILS(covey_attention(context, options, NULL, 1, NULL), COVEY_INVALID_ARGUMENT, "problems");
  FAILS(covey_attention(context, options, &valid->first, -1, NULL), COVEY_INVALID_ARGUMENT, "count",
        "-1");
  FAILS(covey_attention_explain(context, options, &valid->first, 1, NULL), COVEY_INVALID_ARGUMENT,
        "kernels");
  CHECK(covey_attention(context, options, NULL, 0, NULL) == COVEY_OK);
}

static void bad_packings(const call *valid) {
  INVALID(c.p.size = 319, "problem.size", "319", "covey_varlen_problem");
  INVALID(c.p.sequences = -7, "sequences", "-7");
  UNSUPPORTED(c.p.sequences = COVEY_MAX_TOKENS + 1, "sequences is 536870913");
  INVALID(c.p.q_offsets.data = NULL, "q_offsets is null");
  INVALID((c.p.sequences = 0, c.p.k_offsets.data = NULL), "k_offsets is null");
  INVALID(c.p.k_offsets.data = (const char *)c.p.k_offsets.data + 4, "k_offsets", "aligned to 8");
  INVALID(c.p.used_keys.data = (const char *)c.p.used_keys.data + 4, "used_keys", "aligned to 8");
  INVALID(memset(&c.p.q_offsets.type, 0xff, sizeof(covey_index_type)), "q_offsets.type", "-1");
  UNSUPPORTED(c.p.whole.bias.data = c.spare, "whole.bias", "a list or a batch");
  INVALID((c.p.whole.alibi_slopes = c.spare, c.p.slopes_stride = INT64_MAX), "alibi_slopes",
          "overflow");
  bool is_forward = valid->pass == PASS_FORWARD;
  INVALID(c.p.q_offsets.data = is_forward ? c.p.whole.out.data : c.g.d_q.data,
          "overlaps q_offsets");
  INVALID(c.p.used_keys.data = is_forward ? c.p.whole.lse.data : c.g.d_v.data,
          "overlaps used_keys");
  covey_context *context = valid->context;
  const covey_attention_options *options = &valid->options;
  const char *kernel = NULL;
  int32_t parts = 0;
  FAILS(covey_varlen_attention(context, options, NULL, NULL), COVEY_INVALID_ARGUMENT, "problem");
  FAILS(covey_varlen_attention_backward(context, options, NULL, &valid->g, NULL),
        COVEY_INVALID_ARGUMENT, "problem");
  FAILS(covey_varlen_attention_backward(context, options, &valid->p, NULL, NULL),
        COVEY_INVALID_ARGUMENT, "gradients");
  FAILS(covey_varlen_attention_explain(context, options, &valid->p, NULL, &parts),
        COVEY_INVALID_ARGUMENT, "kernel");
  FAILS(covey_varlen_attention_explain(context, options, &valid->p, &kernel, NULL),
        COVEY_INVALID_ARGUMENT, "key_parts");
}

static void bad_index(arena *memory, attention_pass pass, which_indices which, int64_t last,
                      const char *value) {
  static const char *const names[] = {"q_offsets[3]", "k_offsets[3]", "used_keys[2]"};
  call c = call_of(memory, pass, FORM_PACKED, which, last);
  const device *on = memory->device;
  covey_status status = launch_packed(&c);
  if (on->backend == COVEY_BACKEND_CPU) {
    FAILS(status, COVEY_INVALID_ARGUMENT, names[which], value);
    expect_nothing_written(__LINE__, memory);
  } else {
    CHECK(status == COVEY_OK);
    FAILS(covey_check_errors(c.context, on->stream), COVEY_INVALID_ARGUMENT, names[which],
          "earlier packed attention");
  }
  c.p.whole.heads = c.p.whole.kv_heads = 0; /* With no output they are not read. */
  CHECK(launch_packed(&c) == COVEY_OK);
  CHECK(covey_check_errors(c.context, on->stream) == COVEY_OK);
}

static void refusals_of(arena *memory, attention_pass pass) {
  for (attention_form form = FORM_LIST; form < FORM_COUNT; form++) {
    call valid = call_of(memory, pass, form, Q_OFFSETS, TOKENS);
    bad_options(&valid);
    bad_sizes(&valid);
    bad_arrays(&valid);
    (pass == PASS_FORWARD ? bad_outputs : bad_gradients)(&valid);
    call full = with_all_arrays(valid);
    bad_optional_arrays(&full);
    if (form != FORM_PACKED) bad_biases(&full);
    if (form == FORM_LIST) (pass == PASS_FORWARD ? bad_lists : bad_backward_lists)(&valid);
    if (form == FORM_PACKED) bad_packings(&valid);
    if (form != FORM_BATCHED) continue;
    call two = with_two_members(full);
    bad_members(&two);
  }
  for (which_indices which = Q_OFFSETS; which <= USED_KEYS; which++) {
    bad_index(memory, pass, which, -1, "is -1");
    bad_index(memory, pass, which, 4, "is 4"); /* An offset falls, and the sequence has 3 keys. */
    bad_index(memory, pass, which, 9, "is 9");
    bad_index(memory, pass, which, (INT64_C(1) << 32) + (which == USED_KEYS ? 2 : 8), "is 42949");
  }
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  refusals_of(&memory, PASS_FORWARD);
  refusals_of(&memory, PASS_BACKWARD);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
