/* Expert layers whose results are exact: odd routings, extreme values, and a wide d_hidden. */
#include <inttypes.h>

#include "support/moe/examples.h"
#include "support/moe/scratch.h"

static void run(const experts_call *call) {
  arena_upload(call->memory);
  REQUIRE_OK(experts_launch(call));
  experts_collect(call);
  const char *complaint = scratch_complaint();
  CHECK_THAT(!complaint, "%s", complaint);
}

static void set(const experts_call *call, layer_role role, int64_t e, int64_t i, int64_t j,
                double value) {
  if (call->arrays[role].is_null) return;
  matrix x = array_matrix(&call->arrays[role], e);
  element_store(x.dtype, call->memory->before + matrix_offset(&x, call->memory, i, j), value);
}

static void set_all(const experts_call *call, layer_role role, double value) {
  const layer_array *array = &call->arrays[role];
  for (int64_t e = 0; e < array->count && !array->is_null; e++) {
    matrix x = array_matrix(array, e);
    x.values = VALUES_CONSTANT;
    x.constant = value;
    matrix_fill(&x, call->memory);
  }
}

static bool gives(const experts_call *call, layer_role role, int64_t e, int64_t i, int64_t j,
                  double expected) {
  matrix x = array_matrix(&call->arrays[role], e);
  double got = element_load(x.dtype, call->memory->after + matrix_offset(&x, call->memory, i, j));
  if (got == expected) return true;
  char description[DESCRIPTION_BYTES];
  experts_describe(call, description);
  return CHECK_THAT(false, "%s => %s[%" PRId64 "][%" PRId64 "][%" PRId64 "] is %.9g, not %.9g",
                    description, role_names[role], e, i, j, got, expected);
}

/* Token 0 chooses experts 1 and 0; token 1 a skipped one, and 1. */
static int64_t worked_choice(int64_t choice) { return (const int64_t[]){1, 0, 2, 1}[choice]; }

/* Its values do not come from the reference, which must then agree with them. Expert 0 has
 * p = (3, 4), a = 12 and y = 25; expert 1 has p = (2, -1), a = -2 and y = -3. */
static void worked_example(arena *memory, covey_dtype dtype) {
  static const struct {
    layer_role role;
    double values[8];
  } outputs[] = {{OUT, {44, -12}},
                 {PROJECTED, {3, 4, 2, -1, 2, -1, 0, 0}},
                 {D_WEIGHTS, {-3, 25, 0, -3}},
                 {D_DOWN, {24, -12}},
                 {D_DOWN_BIAS, {2, 6}},
                 {D_PROJECTED, {16, 12, -4, 8, -8, 16, 0, 0}},
                 {D_HIDDEN, {4, 2}},
                 {D_GATE_UP, {1, 1, 2, 2}},
                 {D_GATE_UP_BIAS, {1, 1, 2, 2}}};
  static const double biases[2][2] = {{2, 3}, {1, -2}};
  for (layer_function f = CALL_WHOLE; f < FUNCTION_COUNT; f++) {
    experts_call call = experts_example(memory, f, dtype, (layer_sizes){2, 2, 2, 1, 1});
    experts_choose(&call, worked_choice);
    const layer_role ones[] = {HIDDEN, GATE_UP, DOWN_BIAS, D_OUT, D_PROJECTED};
    for (int64_t i = 0; i < COUNT_OF(ones); i++)
      if (experts_reads(f, ones[i])) set_all(&call, ones[i], 1);
    set_all(&call, DOWN, 2);
    set_all(&call, WEIGHTS, 2);
    set(&call, WEIGHTS, 0, 1, 1, 4);
    for (int j = 0; j < 2; j++) {
      for (int e = 0; e < 2; e++) set(&call, GATE_UP_BIAS, 0, e, j, biases[e][j]);
      for (int row = 0; row < 3 && experts_reads(f, PROJECTED); row++)
        set(&call, PROJECTED, 0, row, j, biases[row > 0][j] + 1);
    }
    run(&call);
    for (int64_t o = 0; o < COUNT_OF(outputs); o++) {
      const layer_array *array = &call.arrays[outputs[o].role];
      int64_t rows = array->first.rows, cols = array->first.cols;
      for (int64_t i = 0; i < array_elements(array) && experts_writes(f, outputs[o].role); i++)
        gives(&call, outputs[o].role, i / cols / rows, i / cols % rows, i % cols,
              outputs[o].values[i]);
    }
    experts_expect_right(&call, "the worked example");
    experts_free(&call);
  }
}

enum { EXPERTS = 5, TOP_K = 2 };

static int64_t odd_experts(int64_t choice) { return choice % 3 ? 1 : 3; }
static int64_t last_expert(int64_t choice) { return (void)choice, EXPERTS - 1; }
static int64_t same_twice(int64_t choice) { return choice / TOP_K % EXPERTS; }
static int64_t no_expert(int64_t choice) { return choice % 3 ? EXPERTS : -1; }

static const struct {
  const char *name;
  int64_t (*rule)(int64_t choice);
} routings[] = {{"idle experts", odd_experts},
                {"all tokens on one expert", last_expert},
                {"one expert chosen twice", same_twice},
                {"every choice skipped", no_expert}};

static void odd_routings(arena *memory, covey_dtype dtype) {
  static const layer_sizes layers[] = {{0, TOP_K, EXPERTS, 16, 8},
                                       {1, TOP_K, EXPERTS, 16, 8},
                                       {7, TOP_K, EXPERTS, 5, 3},
                                       {70, TOP_K, EXPERTS, 16, 8}};
  for (int64_t i = 0; i < COUNT_OF(layers) * COUNT_OF(routings); i++) {
    for (layer_function f = 0; f < FUNCTION_COUNT; f++) {
      experts_call call = experts_example(memory, f, dtype, layers[i / COUNT_OF(routings)]);
      experts_choose(&call, routings[i % COUNT_OF(routings)].rule);
      run(&call);
      experts_expect_right(&call, routings[i % COUNT_OF(routings)].name);
      experts_free(&call);
    }
  }
}

enum { EXTREMES = 7 };

static int64_t each_extreme(int64_t choice) { return choice % EXTREMES; }

/* The second size's square overflows the dtype, and the third's double. */
static double extreme_of(covey_dtype dtype, int64_t expert) {
  int top = ilogb(facts_of(dtype)->largest);
  const double sizes[] = {1024, ldexp(1, top / 2 + 4), ldexp(1, top), INFINITY};
  return expert % 2 ? -sizes[expert / 2] : sizes[expert / 2];
}

static int64_t gate_of(const experts_call *call, int64_t j) {
  return call->options.gating == COVEY_GATE_INTERLEAVED ? 2 * j : j;
}

/* Each gate holds its expert's extreme and each other projection 1, and `down` takes the mean. So
 * `out` is the activation, and a gate's gradient its slope. */
static void set_extremes(const experts_call *call) {
  const layer_role ones[] = {WEIGHTS, GATE_UP_BIAS, PROJECTED, D_OUT};
  for (int64_t i = 0; i < COUNT_OF(ones); i++) set_all(call, ones[i], 1);
  set_all(call, HIDDEN, 0);
  set_all(call, DOWN_BIAS, 0);
  set_all(call, DOWN, 1 / (double)call->sizes.width);
  for (int64_t choice = 0; choice < choice_count(call); choice++) {
    double p = extreme_of(call->options.dtype, call->expert_of[choice]);
    for (int64_t j = 0; j < call->sizes.width; j++) {
      set(call, GATE_UP_BIAS, 0, call->expert_of[choice], gate_of(call, j), p);
      set(call, PROJECTED, 0, call->rows[choice], gate_of(call, j), p);
    }
  }
}

static void check_extremes(const experts_call *call) {
  for (int64_t choice = 0; choice < choice_count(call); choice++) {
    double p = extreme_of(call->options.dtype, call->expert_of[choice]);
    bool passes = p > 0 || call->options.activation == COVEY_IDENTITY;
    for (int64_t j = 0; j < call->sizes.width; j++) {
      if (call->function != CALL_DOWN_BACKWARD) {
        if (!gives(call, OUT, 0, choice, j, passes ? p : 0)) return;
      } else if (isfinite(p)) {
        if (!gives(call, D_PROJECTED, 0, call->rows[choice], gate_of(call, j), passes)) return;
      }
    }
  }
}

static void extreme_values(arena *memory, layer_function function, covey_dtype dtype,
                           int64_t tokens, int64_t side) {
  for (covey_activation f = COVEY_SILU; f <= COVEY_IDENTITY; f++) {
    for (covey_gating gating = 0; gating <= COVEY_GATE_NONE; gating++) {
      covey_experts_options options = {.dtype = dtype, .activation = f, .gating = gating};
      layer_sizes sizes = {tokens, 1, EXTREMES, side, side};
      experts_call call = experts_create(memory, function, sizes, options, COVEY_INT64);
      experts_commit(&call);
      experts_choose(&call, each_extreme);
      set_extremes(&call);
      run(&call);
      check_extremes(&call);
      experts_free(&call);
    }
  }
}

enum { SLAB_EXPERTS = 3, SLAB_WIDTH = 4, SLAB_PROJECTIONS = 2 * SLAB_WIDTH };

static int64_t scattered(int64_t choice) {
  return (int64_t)(rng_at(0, (uint64_t)choice) % (SLAB_EXPERTS + 1));
}

/* The choices' rows of d_hidden pass 128 MiB, so they are made a slab of columns at a time. The
 * reference would be larger still; but a token's d_projected can be summed for each expert first.
 */
static void slabs(arena *memory, covey_dtype dtype) {
  layer_sizes sizes = {520, 128 / facts_of(dtype)->size, SLAB_EXPERTS, 2088, SLAB_WIDTH};
  experts_call call = experts_example(memory, CALL_UP_BACKWARD, dtype, sizes);
  experts_choose(&call, scattered);
  run(&call);
  enum { SUMS = SLAB_EXPERTS * SLAB_PROJECTIONS };
  double (*sums)[SUMS] = must_allocate((size_t)sizes.tokens, sizeof *sums);
  for (int64_t choice = 0; choice < choice_count(&call); choice++)
    for (int i = 0; i < SLAB_PROJECTIONS && !is_skipped(&call, choice); i++)
      sums[choice / sizes.top_k][call.expert_of[choice] * SLAB_PROJECTIONS + i] +=
          matrix_at(&call.arrays[D_PROJECTED].first, memory, call.rows[choice], i);
  bool right = true;
  for (int64_t h = 0; h < sizes.hidden_size && right; h++) {
    double gate_up[SUMS], d_gate_up[SUMS] = {0};
    for (int i = 0; i < SUMS; i++) /* The packed stack reads as one tall matrix. */
      gate_up[i] = matrix_at(&call.arrays[GATE_UP].first, memory, i, h);
    for (int64_t t = 0; t < sizes.tokens && right; t++) {
      double d_hidden = 0, x = matrix_at(&call.arrays[HIDDEN].first, memory, t, h);
      for (int i = 0; i < SUMS; i++) {
        d_hidden += sums[t][i] * gate_up[i];
        d_gate_up[i] += sums[t][i] * x;
      }
      right = gives(&call, D_HIDDEN, 0, t, h, element_round(dtype, d_hidden));
    }
    for (int i = 0; i < SUMS && right; i++)
      right = gives(&call, D_GATE_UP, i / SLAB_PROJECTIONS, i % SLAB_PROJECTIONS, h,
                    element_round(dtype, d_gate_up[i]));
  }
  free(sums);
  experts_free(&call);
}

/* With a limit of 7, and 1 for every weight, `out` is the activation of a gate and its partner. The
 * values do not come from the reference, which must then agree with them. */
static void clamped_gates(arena *memory, covey_dtype dtype) {
  static const struct gate_case {
    covey_clamp clamp;
    covey_activation f;
    double gate, up, out, d_gate, d_up;
  } cases[] = {{COVEY_CLAMP_BEFORE, COVEY_IDENTITY, -9, 2, -18, 2, -9},
               {COVEY_CLAMP_BEFORE, COVEY_IDENTITY, 7, -7, -49, -7, 7},
               {COVEY_CLAMP_BEFORE, COVEY_IDENTITY, 9, 2, 14, 0, 7},
               {COVEY_CLAMP_BEFORE, COVEY_IDENTITY, 2, -9, -14, -7, 0},
               {COVEY_CLAMP_BEFORE, COVEY_SILU, INFINITY, 1, 6.993622642, 0, 6.993622642},
               {COVEY_CLAMP_AFTER, COVEY_SILU, 9, 1, 7, 0, 7},
               {COVEY_CLAMP_AFTER, COVEY_RELU, 7, INFINITY, 49, 7, 0},
               {COVEY_CLAMP_GPT_OSS, COVEY_SILU, 1, 0, 0.845795766, 1.067779607, 0.845795766},
               {COVEY_CLAMP_GPT_OSS, COVEY_SILU, 9, -9, -41.99971877, 0, 0},
               {COVEY_CLAMP_BEFORE, COVEY_RELU, NAN, 1, NAN, NAN, NAN},
               {COVEY_CLAMP_AFTER, COVEY_SILU, NAN, 1, NAN, NAN, NAN},
               {COVEY_CLAMP_GPT_OSS, COVEY_SILU, 1, NAN, NAN, NAN, NAN}};
  for (int64_t i = 0; i < 2 * COUNT_OF(cases); i++) {
    const struct gate_case *c = &cases[i / 2];
    const bool is_backward = i % 2;
    if (is_backward && isnan(c->out)) continue; /* A NaN has no slope. */
    experts_call call = experts_example(memory, is_backward ? CALL_DOWN_BACKWARD : CALL_DOWN, dtype,
                                        (layer_sizes){1, 1, 1, 1, 1});
    experts_set_choice(&call, 0, 0);
    experts_fill(&call);
    call.exact = false;
    call.options.activation = c->f;
    call.options.clamp = c->clamp;
    call.options.limit = 7;
    const layer_role ones[] = {WEIGHTS, DOWN, D_OUT};
    for (int64_t j = 0; j < COUNT_OF(ones); j++) set_all(&call, ones[j], 1);
    set_all(&call, DOWN_BIAS, 0);
    set(&call, PROJECTED, 0, 0, 0, c->gate);
    set(&call, PROJECTED, 0, 0, 1, c->up);
    run(&call);
    const matrix *x = &call.arrays[is_backward ? D_PROJECTED : OUT].first;
    for (int64_t j = 0; j < x->cols; j++) {
      double expected = !is_backward ? c->out : j ? c->d_up : c->d_gate;
      double got = element_load(dtype, memory->after + matrix_offset(x, memory, 0, j));
      double tolerance = (facts_of(dtype)->roundoff + 1e-6) * fabs(expected);
      CHECK_THAT(isnan(expected) ? isnan(got) : fabs(got - expected) <= tolerance,
                 "%s: clamp %d of %g and %g gives %.9g, not %.9g", facts_of(dtype)->name, c->clamp,
                 c->gate, c->up, got, expected);
    }
    experts_expect_right(&call, "a clamped gate");
    experts_free(&call);
  }
}

int main(int argc, char **argv) {
  device usual = device_from_arguments(argc, argv), on = scratch_open(&usual, false);
  bool is_gpu = on.backend == COVEY_BACKEND_CUDA;
  arena memory = {.device = &on};
  for (int64_t d = 0; d < COUNT_OF(all_dtypes); d++) {
    covey_dtype dtype = all_dtypes[d];
    worked_example(&memory, dtype);
    odd_routings(&memory, dtype);
    clamped_gates(&memory, dtype);
    const layer_function activating[] = {CALL_WHOLE, CALL_DOWN, CALL_DOWN_BACKWARD};
    for (int64_t i = 0; i < COUNT_OF(activating); i++) {
      extreme_values(&memory, activating[i], dtype, EXTREMES, 8);
      extreme_values(&memory, activating[i], dtype, 10 * EXTREMES, 2);
    }
    if (is_gpu && facts_of(dtype)->size == 2) /* Large enough to fuse the activation. */
      extreme_values(&memory, CALL_WHOLE, dtype, 80 * EXTREMES, 256);
  }
  slabs(&memory, is_gpu ? COVEY_BF16 : COVEY_F64);
  arena_free(&memory);
  scratch_close(&on);
  device_close(&usual);
  return check_summary();
}
