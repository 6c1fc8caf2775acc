#include "support/moe/draw.h"

#include "support/check.h"

static int64_t draw_size(rng *r, range size) {
  int64_t spread = size.most - size.least;
  return size.least + (spread < 8 ? rng_between(r, 0, spread) : rng_extent(r, spread));
}

static int64_t up_to_eights(int64_t size) { return (size + 7) / 8 * 8; }

static layer_sizes draw_sizes(rng *r, const layer_shape *shape, bool tidy) {
  static const int64_t top_ks[] = {1, 1, 2, 2, 3, 4, 6, 8, 8, 13, 40};
  int64_t choices = draw_size(r, shape->choices), top_k = RNG_PICK(r, top_ks);
  if (choices / top_k * top_k < shape->choices.least || top_k > choices) top_k = 1;
  layer_sizes sizes = {.tokens = choices / top_k, .top_k = top_k};
  if (choices == 0 && rng_percent(r, 50)) sizes = (layer_sizes){.tokens = rng_between(r, 0, 9)};
  sizes.experts = draw_size(r, shape->experts);
  sizes.hidden_size = draw_size(r, shape->hidden_size);
  sizes.width = draw_size(r, shape->width);
  if (tidy) sizes.width = up_to_eights(sizes.width);
  if (tidy && rng_percent(r, 80)) sizes.hidden_size = up_to_eights(sizes.hidden_size);
  return sizes;
}

static void draw_layout(layer_array *array, rng *r, bool aligned_rows, bool is_output) {
  layout_style style = aligned_rows ? LAYOUT_ALIGNED : rng_between(r, 0, LAYOUT_GENERAL);
  do array->skew = matrix_draw_strides(&array->first, r, style, is_output);
  while (aligned_rows && array->first.col_stride != 1);
  int64_t span = matrix_span(&array->first);
  array->stride = style == LAYOUT_PACKED ? span : up_to_eights(span) + 8 * rng_between(r, 0, 2);
  if (aligned_rows) return;
  if (rng_percent(r, 15)) array->stride += rng_between(r, 1, 7);
  if (rng_percent(r, 15)) array->stride = -array->stride;
  if ((!is_output || array->count == 1) && rng_percent(r, 8)) array->stride = 0;
}

static void draw_arrays(experts_call *call, rng *r, bool tidy, bool aligns_tokens) {
  /* Often a single array is all that keeps a call off a fast path. */
  static const int aligned_percents[] = {100, 100, 80, 80, 0};
  int aligned_percent = RNG_PICK(r, aligned_percents);
  int gradient_percent = rng_percent(r, 50) ? 100 : 50;
  int unused_percent = call->function != CALL_ROUTE && rng_percent(r, 15) ? 50 : 0;
  for (layer_role role = 0; role < ROLE_COUNT; role++) {
    layer_array *array = &call->arrays[role];
    bool is_read = experts_reads(call->function, role);
    bool is_written = experts_writes(call->function, role);
    if (role == OFFSETS || role == ORDER || role == ROWS) {
      array->skew = rng_between(r, 0, 3);
    } else {
      bool is_stack = role == GATE_UP || role == DOWN;
      bool aligned_rows = (tidy && is_stack) || (aligns_tokens && role == HIDDEN) ||
                          (role != INDEX && rng_percent(r, aligned_percent));
      draw_layout(array, r, aligned_rows, !is_read);
      if (!is_read && !is_written) array->is_null = !rng_percent(r, unused_percent);
    }
    if (role == GATE_UP_BIAS || role == DOWN_BIAS) array->is_null |= rng_percent(r, 40);
    if (role > D_OUT && is_written) array->is_null = !rng_percent(r, gradient_percent);
    if (array_elements(array) == 0) array->is_null |= rng_percent(r, 50);
  }
}

/* Only a stack may be column-major. A packed gradient lends its memory to the backward pass. */
static void draw_gathering_layouts(experts_call *call, rng *r) {
  for (layer_role role = HIDDEN; role < ROLE_COUNT; role++) {
    if (role == WEIGHTS || role == D_WEIGHTS) continue;
    layer_array *array = &call->arrays[role];
    const bool is_stack = role == GATE_UP || role == DOWN || role == D_GATE_UP || role == D_DOWN;
    const layout_style style = rng_percent(r, 50) ? LAYOUT_PACKED : LAYOUT_ALIGNED;
    do array->skew = matrix_draw_strides(&array->first, r, style, true);
    while (!is_stack && array->first.col_stride != 1);
    array->stride = up_to_eights(matrix_span(&array->first));
  }
}

static int64_t draw_skipped(const experts_call *call, rng *r, bool may_be_bad) {
  int64_t experts = call->sizes.experts;
  int64_t index = rng_wild_index(r, experts, call->route.choices.type == COVEY_INT64);
  if (may_be_bad && (index < -1 || index > experts)) return index;
  return index % 2 ? -1 : experts;
}

static void draw_choices(const experts_call *call, rng *r) {
  static const int skipped_percents[] = {0, 0, 0, 0, 0, 2, 2, 10, 10, 30, 30, 70, 100};
  static const int favourite_percents[] = {0, 0, 0, 0, 50, 90, 100};
  int skipped_percent = RNG_PICK(r, skipped_percents);
  int favourite_percent = RNG_PICK(r, favourite_percents);
  bool may_be_bad = rng_percent(r, 25) && call->memory->device->backend == COVEY_BACKEND_CUDA;
  int64_t experts = call->sizes.experts, last = experts ? experts - 1 : 0;
  int64_t favourite = rng_percent(r, 30) ? last : rng_between(r, 0, last);
  int64_t step = rng_percent(r, 30) ? rng_between(r, 2, 3) : 1; /* Those between are idle. */
  for (int64_t choice = 0; choice < choice_count(call); choice++) {
    int64_t expert = rng_between(r, 0, last) / step * step;
    if (rng_percent(r, favourite_percent)) expert = favourite;
    if (rng_percent(r, skipped_percent)) expert = draw_skipped(call, r, may_be_bad);
    experts_set_choice(call, choice, expert);
  }
}

/* Exact layers need a whole limit and no SiLU. No dtype but f64 holds 1.7. */
static void draw_clamp(covey_experts_options *options, rng *r, bool exact) {
  static const double limits[] = {0.25, 0.75, 1, 1.7, 2, 3};
  options->gating = rng_between(r, COVEY_GATE_CONCATENATED, COVEY_GATE_INTERLEAVED);
  options->clamp =
      rng_between(r, COVEY_CLAMP_BEFORE, exact ? COVEY_CLAMP_AFTER : COVEY_CLAMP_GPT_OSS);
  if (options->clamp == COVEY_CLAMP_GPT_OSS) options->activation = COVEY_SILU;
  options->limit = exact ? (double)rng_between(r, 1, 3) : RNG_PICK(r, limits);
}

static void draw_quantized(experts_call *call, rng *r, layer_role role, bool is_tidy) {
  const layer_array *array = &call->arrays[role];
  quantized_request asked = {array->count, array->first.rows, .cols = array->first.cols,
                             .is_tidy = is_tidy,
                             .is_fp8_factor = call->options.quantize_activations};
  experts_quantize(call, role, quantized_draw(call->memory, r, asked));
}

/* With the scales that the fused gate takes: by row, by tensor, or in blocks of 128 by 128. */
static void draw_tidy_fp8(experts_call *call, rng *r, layer_role role) {
  static const int64_t blocks[][2] = {{1, 0}, {0, 0}, {128, 128}, {128, 128}};
  const layer_array *array = &call->arrays[role];
  quantized x = {COVEY_E4M3, .groups = array->count, .rows = array->first.rows,
                 .cols = array->first.cols, .seed = rng_next(r)};
  quantized_pack_bytes(&x);
  x.bytes.first.row_stride += 16 * rng_between(r, 0, 1);
  x.bytes.stride = x.rows * x.bytes.first.row_stride;
  const bool splits_blocks =
      role == GATE_UP && call->sizes.width % 128 && call->options.gating == COVEY_GATE_CONCATENATED;
  const int64_t *block = blocks[rng_between(r, 0, splits_blocks ? 1 : 3)];
  const covey_scale_type type =
      rng_percent(r, 70) ? COVEY_SCALE_F32 : rng_between(r, 0, COVEY_SCALE_E8M0);
  x.scales = packed_scales(&x, type, block[0], block[1]);
  quantized_reserve(&x, call->memory, 0, 0);
  experts_quantize(call, role, x);
}

static void draw_stacks(experts_call *call, rng *r, layer_extras extras) {
  for (layer_role role = GATE_UP; role <= DOWN; role += DOWN - GATE_UP) {
    if (extras.quantizes_activations && extras.is_tidy)
      draw_tidy_fp8(call, r, role);
    else if (extras.quantizes_activations ||
             (role == DOWN ? extras.quantizes_down : extras.quantizes_gate_up))
      draw_quantized(call, r, role, extras.is_tidy);
  }
}

experts_call experts_draw(arena *memory, rng *r, const layer_shape *shape, layer_function function,
                          covey_dtype dtype, layer_extras extras) {
  bool tidy = rng_percent(r, shape->tidy_percent),
       exact = rng_percent(r, extras.quantizes_activations ? 60 : 35);
  covey_experts_options options = {.dtype = dtype,
                                   .quantize_activations = extras.quantizes_activations};
  options.weights_dtype = rng_between(r, COVEY_DTYPE_DEFAULT, COVEY_F64);
  options.activation = exact ? rng_between(r, COVEY_RELU, COVEY_IDENTITY)
                             : rng_between(r, COVEY_SILU, COVEY_IDENTITY);
  options.gating = rng_between(r, COVEY_GATE_CONCATENATED, COVEY_GATE_NONE);
  /* Large layers are costly, and only a gated one can be fused. */
  if (shape->tidy_percent == 100 && function == CALL_WHOLE) options.gating %= COVEY_GATE_NONE;
  if (extras.clamps) draw_clamp(&options, r, exact);
  layer_sizes sizes = draw_sizes(r, shape, tidy);
  if (extras.gathers) sizes.hidden_size = up_to_eights(sizes.hidden_size);
  if (extras.quantizes_activations) {
    const quantized_style style = {extras.is_tidy, true};
    sizes.hidden_size = quantized_draw_depth_in(r, sizes.hidden_size, style);
    sizes.width = quantized_draw_depth_in(r, sizes.width, style);
  } else if (extras.quantizes_gate_up || extras.quantizes_down) {
    sizes.hidden_size =
        quantized_draw_depth(r, sizes.hidden_size, extras.is_tidy && extras.quantizes_gate_up);
    sizes.width = quantized_draw_depth(r, sizes.width, extras.is_tidy && extras.quantizes_down);
  }
  experts_call call =
      experts_create(memory, function, sizes, options, rng_between(r, COVEY_INT32, COVEY_INT64));
  call.exact = exact;
  call.seed = rng_next(r);
  if (function != CALL_ROUTE && sizes.tokens > 1 && rng_percent(r, 20))
    call.nan_token = rng_between(r, 0, sizes.tokens - 1);
  draw_arrays(&call, r, tidy, extras.is_tidy);
  if (extras.gathers) draw_gathering_layouts(&call, r);
  draw_stacks(&call, r, extras);
  experts_commit(&call);
  draw_choices(&call, r);
  experts_fill(&call);
  return call;
}

experts_call experts_draw_on_path(arena *memory, rng *r, const layer_shape *shape,
                                  covey_dtype dtype, layer_extras extras, const char *path) {
  extras.is_tidy = true;
  for (int draws = 0; draws < 2000; draws++) {
    experts_call call = experts_draw(memory, r, shape, CALL_WHOLE, dtype, extras);
    if (strcmp(experts_path(&call), path) == 0) return call;
    experts_free(&call);
  }
  give_up("no layer of the shape %s takes the path %s", shape->name, path);
}
