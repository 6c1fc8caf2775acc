/* Each bad routing or expert layer gets its status and a message that names the cause, and nothing
 * is written. */
#include "support/moe/examples.h"
#include "support/refusal.h"

/* A valid call, which each case copies and breaks. */
typedef experts_call call;

static const layer_sizes sizes = {
    .tokens = 3, .top_k = 2, .experts = 4, .hidden_size = 16, .width = 8};

static int64_t in_turn(int64_t choice) { return choice % sizes.experts; }

static void expect_refusal(int line, const call *c, covey_status status, const char *const *words) {
  int failures = check_failure_count();
  expect_message(line, experts_launch(c), status, words);
  if (c->function == CALL_WHOLE && !c->has_bad_choice) {
    const char *path = NULL;
    expect_message(
        line, covey_experts_explain(c->memory->device->context, &c->options, &c->problem, &path),
        status, words);
  }
  expect_nothing_written(line, c->memory);
  if (check_failure_count() > failures) printf("FAIL the above: %s\n", function_names[c->function]);
}

static covey_choices *choices_of(call *c) {
  return c->function == CALL_ROUTE ? &c->route.choices : &c->problem.choices;
}

/* Where the library's structs hold an array's pointer, and after it the array's strides. */
static char *field_of(call *c, layer_role role) {
  covey_experts_problem *p = &c->problem;
  covey_experts_gradients *g = &c->gradients;
  void *const fields[ROLE_COUNT] = {&choices_of(c)->index,
                                    &c->route.offsets,
                                    &c->route.order,
                                    &c->route.rows,
                                    &p->hidden,
                                    &p->weights,
                                    &p->gate_up,
                                    &p->gate_up_bias,
                                    &p->down,
                                    &p->down_bias,
                                    &p->projected,
                                    &p->out,
                                    &g->d_out,
                                    &g->d_weights,
                                    &g->d_down,
                                    &g->d_down_bias,
                                    &g->d_projected,
                                    &g->d_hidden,
                                    &g->d_gate_up,
                                    &g->d_gate_up_bias};
  return fields[role];
}

static const char *data_of(call *c, layer_role role) {
  const char *data = NULL;
  memcpy(&data, field_of(c, role), sizeof data);
  return data;
}

static void set_data(call *c, layer_role role, const char *data) {
  memcpy(field_of(c, role), &data, sizeof data);
}

static void set_stride(call *c, layer_role role, size_t which, int64_t stride) {
  memcpy(field_of(c, role) + sizeof(void *) + which * sizeof stride, &stride, sizeof stride);
}

static void bad_choices(const call *valid) {
  INVALID(choices_of(&c)->tokens = -3, "tokens", "-3");
  INVALID(choices_of(&c)->top_k = -5, "top_k", "-5");
  INVALID(choices_of(&c)->experts = -7, "experts", "-7");
  UNSUPPORTED(choices_of(&c)->experts = COVEY_MAX_EXPERTS + 1, "experts", "65537");
  UNSUPPORTED(choices_of(&c)->tokens = COVEY_MAX_CHOICES / 2 + 1, "top_k", "536870914");
  UNSUPPORTED((choices_of(&c)->tokens = COVEY_MAX_CHOICES + 1, choices_of(&c)->top_k = 0), "tokens",
              "536870913");
  UNSUPPORTED((choices_of(&c)->top_k = COVEY_MAX_CHOICES + 1, choices_of(&c)->tokens = 0), "top_k",
              "536870913");
  UNSUPPORTED(choices_of(&c)->tokens = choices_of(&c)->top_k = INT64_C(1) << 32, "4294967296");
  INVALID(memset(&choices_of(&c)->type, 0xff, sizeof(covey_index_type)), "type", "-1");
  INVALID(choices_of(&c)->reserved = 1, "reserved");
  INVALID((choices_of(&c)->type = COVEY_INT64, set_data(&c, INDEX, data_of(&c, INDEX) + 4)),
          "index", "8-byte");
}

static void bad_options(const call *valid) {
  INVALID(c.options.size = 0, "options.size", "covey_experts_options");
  INVALID(c.options.size = 31, "options.size", "31");
  INVALID(c.options.dtype = COVEY_DTYPE_DEFAULT, "options.dtype");
  INVALID(memset(&c.options.dtype, 0xff, sizeof(covey_dtype)), "options.dtype", "-1");
  INVALID(memset(&c.options.weights_dtype, 0xff, sizeof(covey_dtype)), "weights_dtype", "-1");
  INVALID(memset(&c.options.activation, 0xff, sizeof(covey_activation)), "activation", "-1");
  INVALID(c.options.activation += COVEY_IDENTITY, "activation", "7");
  INVALID(memset(&c.options.gating, 0xff, sizeof(covey_gating)), "gating", "-1");
  INVALID(c.options.gating += COVEY_GATE_NONE + 1, "gating", "3");
  INVALID(c.options.allow_tf32 = 2, "allow_tf32", "2");
  INVALID(c.options.allow_tf32 = INT64_C(1) << 32, "allow_tf32");
}

static void bad_clamps(const call *plain) {
  call clamped = *plain;
  const call *valid = plain;
  INVALID(c.options.limit = 7, "limit is 7", "no clamp");
  INVALID(c.options.limit = NAN, "limit is nan", "no clamp");
  INVALID(c.options.reserved = 1, "reserved");
  clamped.options.clamp = COVEY_CLAMP_AFTER;
  clamped.options.limit = 7;
  valid = &clamped;
  INVALID(memset(&c.options.clamp, 0xff, sizeof(covey_clamp)), "clamp is -1");
  INVALID(c.options.clamp += 2, "clamp is 4");
  INVALID(c.options.limit = 0, "limit is 0", "above 0");
  INVALID(c.options.limit = -2, "limit is -2", "above 0");
  INVALID(c.options.limit = NAN, "limit is nan", "above 0");
  INVALID(c.options.limit = 1e-60, "limit is 1e-60", "f32");
  INVALID(c.options.gating = COVEY_GATE_NONE, "clamp", "no gating");
  INVALID(c.options.clamp = COVEY_CLAMP_GPT_OSS, "gpt-oss", "SiLU");
}

static void bad_layers(const call *valid) {
  INVALID(c.problem.size = 0, "problem.size", "covey_experts_problem");
  INVALID(c.problem.size = 287, "problem.size", "287");
  INVALID(c.problem.hidden_size = -11, "hidden_size", "-11");
  INVALID(c.problem.width = -13, "width", "-13");
  UNSUPPORTED(c.problem.hidden_size = COVEY_MAX_LAYER_SIDE + 1, "hidden_size", "16777217");
  UNSUPPORTED(c.problem.width = COVEY_MAX_LAYER_SIDE + 1, "width", "16777217");
  UNSUPPORTED((c.problem.choices.tokens = 1 << 20, c.problem.hidden_size = (1 << 17) + 1),
              "choices * hidden_size");
  UNSUPPORTED((c.problem.choices.tokens = 1 << 20, c.problem.width = (1 << 16) + 1), "choices * P");
  UNSUPPORTED((c.problem.hidden_size = 1 << 20, c.problem.width = (1 << 15) + 1),
              "experts * P * hidden_size");
  UNSUPPORTED((c.problem.hidden_size = c.problem.width = COVEY_MAX_LAYER_SIDE,
               c.problem.choices.experts = COVEY_MAX_EXPERTS),
              "P * hidden_size");
  if (valid->function < CALL_DOWN_BACKWARD) return;
  INVALID(c.gradients.size = 0, "gradients.size", "covey_experts_gradients");
  INVALID(c.gradients.size = 215, "gradients.size", "215");
}

static int64_t bytes_of(const layer_array *array) {
  return array->count * array->first.rows * array->first.cols * facts_of(array->first.dtype)->size;
}

static void bad_array(const call *valid, layer_role role) {
  const char *name = role_names[role];
  bool is_output = experts_writes(valid->function, role);
  bool is_optional = role == GATE_UP_BIAS || role == DOWN_BIAS || (is_output && role > D_OUT);
  if (!is_optional) INVALID(set_data(&c, role, NULL), name, "null");
  INVALID(set_data(&c, role, data_of(&c, role) + 1), name, "aligned");
  size_t strides = valid->arrays[role].count > 1 ? 3 : 2;
  if (role == OFFSETS || role == ORDER || role == ROWS) strides = 0;
  for (size_t i = 0; i < strides; i++) {
    INVALID(set_stride(&c, role, i, INT64_MAX), name, "overflow");
    INVALID(set_stride(&c, role, i, INT64_MIN), name, "overflow");
    if (is_output) INVALID(set_stride(&c, role, i, 0), name, "stride");
  }
  /* A moved output that is the larger of the two may reach a third array, and be blamed for that.
   */
  for (layer_role other = 0; other < ROLE_COUNT && is_output; other++) {
    if (other == role || valid->arrays[other].is_null) continue;
    const bool fits = bytes_of(&valid->arrays[role]) <= bytes_of(&valid->arrays[other]);
    INVALID(set_data(&c, role, data_of(&c, other)), name, "overlaps",
            fits ? role_names[other] : name);
  }
}

static covey_quantization edited;

/* Points the call at a copy of a stack's quantisation, for a case to break. */
static covey_quantization *edit(call *c, layer_role role) {
  const covey_quantization **field =
      role == GATE_UP ? &c->options.gate_up_quantization : &c->options.down_quantization;
  edited = **field;
  *field = &edited;
  return &edited;
}

static void bad_for_activations(call half, layer_role role) {
  const char *name = role_names[role], *option = "options.quantize_activations";
  const call *valid = &half;
  half.options.quantize_activations = 1;
  INVALID(c.options.quantize_activations = 2, option);
  UNSUPPORTED((void)c, option, name, "e4m3");
  UNSUPPORTED(c.options.gate_up_quantization = c.options.down_quantization = NULL, option, name,
              "e4m3");
  /* Its bytes then have as many elements as these sides. */
  *(role == GATE_UP ? &half.problem.hidden_size : &half.problem.width) /= 2;
  covey_quantization *q = edit(&half, role);
  q->element = COVEY_E4M3;
  UNSUPPORTED((void)c, option, name, "global scale");
  q->global_scales.data = NULL;
  q->scales = (covey_scales){q->scales.data, .block_cols = 1, .type = q->scales.type};
  UNSUPPORTED((void)c, option, name, "multiple of 32, not 1");
}

static void bad_quantized_stack(const call *valid, layer_role role) {
  const char *name = role_names[role];
  const char *field = role == GATE_UP ? "gate_up_quantization" : "down_quantization";
  INVALID(edit(&c, role)->element += 2, field, "element is 5");
  INVALID(edit(&c, role)->pairing += 2, field, "pairing is 2");
  INVALID(edit(&c, role)->reserved[0] = 1, field, "reserved");
  INVALID(edit(&c, role)->scales.type += 4, field, "scales.type is 5");
  INVALID(edit(&c, role)->global_scales.block_cols = -1, field, "global_scales", "by -1");
  INVALID(edit(&c, role)->scales.data = data_of(&c, INDEX) + 1, name, "scales", "aligned");
  INVALID(edit(&c, role)->scales.group_stride = INT64_MAX, name, "scales", "overflow");
  INVALID(--*(role == GATE_UP ? &c.problem.hidden_size : &c.problem.width), name, "columns",
          "even");
  UNSUPPORTED(c.options.dtype = COVEY_F32, "is quantised", "f16 or bf16");
  INVALID(set_data(&c, role, NULL), name, "null");
  for (size_t i = 0; i < 3; i++) INVALID(set_stride(&c, role, i, INT64_MAX), name, "overflow");
  if (valid->function == CALL_UP || valid->function == CALL_DOWN) bad_for_activations(*valid, role);
  for (layer_role out = 0; out < ROLE_COUNT; out++) {
    if (!experts_writes(valid->function, out) || valid->arrays[out].is_null) continue;
    INVALID(set_data(&c, role, data_of(&c, out)), "overlaps", name);
    INVALID(edit(&c, role)->scales.data = data_of(&c, out), "overlaps", name, "of scales");
    INVALID(edit(&c, role)->global_scales.data = data_of(&c, out), "overlaps", name,
            "global scales");
  }
  const layer_role gradient = role == GATE_UP ? D_GATE_UP : D_DOWN;
  if (experts_writes(valid->function, gradient))
    INVALID(set_data(&c, gradient, data_of(&c, INDEX)), role_names[gradient], "quantised",
            "no gradient");
}

static void quantize(call *c, layer_role role) {
  const matrix *plain = &c->arrays[role].first;
  quantized x = {COVEY_INT4, COVEY_PAIRED_COLS, sizes.experts, plain->rows, .cols = plain->cols};
  quantized_pack_bytes(&x);
  x.scales = packed_scales(&x, COVEY_SCALE_BF16, 1, 8);
  x.global_scales = packed_scales(&x, COVEY_SCALE_F32, 0, 0);
  quantized_reserve(&x, c->memory, 0, 0);
  experts_quantize(c, role, x);
}

/* Its other arrays are checked as a plain layer's are. A stack that is not read is not checked. */
static void bad_quantized_layers(arena *memory, layer_function function) {
  const covey_experts_options options = {.dtype = COVEY_F16, .activation = COVEY_RELU};
  call valid = experts_create(memory, function, sizes, options, COVEY_INT32);
  valid.exact = true;
  quantize(&valid, GATE_UP);
  quantize(&valid, DOWN);
  experts_commit(&valid);
  experts_choose(&valid, in_turn);
  arena_upload(memory);
  for (layer_role role = 0; role < ROLE_COUNT; role++) {
    const layer_array *array = &valid.arrays[role];
    if (!array->is_null) (array->weights.element ? bad_quantized_stack : bad_array)(&valid, role);
  }
  if (!experts_reads(function, GATE_UP) || !experts_reads(function, DOWN))
    edit(&valid, experts_reads(function, DOWN) ? GATE_UP : DOWN)->reserved[0] = 1;
  REQUIRE_OK(experts_launch(&valid));
  experts_collect(&valid);
  experts_expect_right(&valid, "the quantised call that the others broke");
  experts_free(&valid);
}

static void null_arguments(const device *on, const call *valid) {
  const covey_experts_options *o = &valid->options;
  const covey_experts_problem *p = &valid->problem;
  const covey_experts_gradients *g = &valid->gradients;
  const covey_status invalid = COVEY_INVALID_ARGUMENT;
  FAILS(covey_experts_explain(on->context, o, p, NULL), invalid, "path");
  FAILS(covey_route(NULL, &valid->route, NULL), invalid, "context");
  FAILS(covey_route(on->context, NULL, NULL), invalid, "problem");
  for (int i = 0; i < 3; i++) {
    covey_status (*forward)(covey_context *, const covey_experts_options *,
                            const covey_experts_problem *, covey_stream) = i == 0 ? covey_experts
                                                                           : i == 1
                                                                               ? covey_experts_up
                                                                               : covey_experts_down;
    FAILS(forward(NULL, o, p, NULL), invalid, "context");
    FAILS(forward(on->context, NULL, p, NULL), invalid, "options");
    FAILS(forward(on->context, o, NULL, NULL), invalid, "problem");
  }
  for (int i = 0; i < 2; i++) {
    covey_status (*backward)(covey_context *, const covey_experts_options *,
                             const covey_experts_problem *, const covey_experts_gradients *,
                             covey_stream) =
        i ? covey_experts_up_backward : covey_experts_down_backward;
    FAILS(backward(NULL, o, p, g, NULL), invalid, "context");
    FAILS(backward(on->context, NULL, p, g, NULL), invalid, "options");
    FAILS(backward(on->context, o, NULL, g, NULL), invalid, "problem");
    FAILS(backward(on->context, o, p, NULL, NULL), invalid, "gradients");
  }
}

/* The last choice is the bad one, so a call that checked as it went would have written. */
static void bad_choice(arena *memory, layer_function function, int64_t tokens, int64_t index) {
  const device *on = memory->device;
  layer_sizes layer = sizes;
  layer.tokens = tokens;
  call c = experts_example(memory, function, COVEY_F16, layer);
  experts_choose(&c, in_turn);
  experts_set_choice(&c, choice_count(&c) - 1, index);
  experts_fill(&c);
  arena_upload(memory);
  char choice[32], value[32];
  snprintf(choice, sizeof choice, "choice %lld ", (long long)choice_count(&c) - 1);
  snprintf(value, sizeof value, "index %lld;", (long long)index);
  if (on->backend == COVEY_BACKEND_CPU) {
    expect_refusal(__LINE__, &c, COVEY_INVALID_ARGUMENT, WORDS(choice, value));
  } else {
    REQUIRE_OK(experts_launch(&c));
    FAILS(covey_check_errors(on->context, on->stream), COVEY_INVALID_ARGUMENT, choice, "earlier");
    experts_collect(&c);
    experts_expect_right(&c, "a bad choice");
  }
  experts_free(&c);
}

static void bad_routings(const call *valid) {
  INVALID(c.route.size = 0, "problem.size", "covey_route_problem");
  INVALID(c.route.size = 87, "problem.size", "87");
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  for (layer_function f = 0; f < FUNCTION_COUNT; f++) {
    call valid = experts_example(&memory, f, COVEY_F16, sizes);
    experts_choose(&valid, in_turn);
    arena_upload(&memory);
    bad_choices(&valid);
    if (f == CALL_ROUTE) {
      bad_routings(&valid);
    } else {
      bad_options(&valid);
      bad_clamps(&valid);
      bad_layers(&valid);
    }
    if (f == CALL_WHOLE) null_arguments(&on, &valid);
    for (layer_role role = 0; role < ROLE_COUNT; role++)
      if (!valid.arrays[role].is_null) bad_array(&valid, role);
    REQUIRE_OK(experts_launch(&valid));
    experts_collect(&valid);
    experts_expect_right(&valid, "the call that the others broke");
    experts_free(&valid);
    if (f != CALL_ROUTE) bad_quantized_layers(&memory, f);
    const int64_t tokens[] = {1, 100, 3000};
    for (int64_t i = 0; i < COUNT_OF(tokens); i++) {
      bad_choice(&memory, f, tokens[i], -2);
      bad_choice(&memory, f, tokens[i], sizes.experts + 1);
    }
  }
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
