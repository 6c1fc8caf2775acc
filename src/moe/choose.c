#include "moe/choose.h"

#include "moe/quantized_row.h"

enum {
  /* One block sorts this many choices in the time of a second launch. */
  MOST_IN_ONE_CHUNK = 4096,
  /* Every block reads the counts of all chunks. */
  MOST_CHUNKS = 64,
  LEAST_CHUNK = 2 * COVEY_SORT_THREADS,

  /* A token's longer sums go by single elements, which have the registers for a second level. */
  MOST_CHOICES_IN_ONE_LEVEL = 256,
  /* Shorter slabs fill the GPU sooner, and leave more sums for an expert's one block to add up. */
  LEAST_SLAB_ROWS = 1024,
  /* Fewer would seldom pay for their launch. */
  LEAST_SLABS = 16,

  /* Reading this many bytes of weights a second time costs as much as the launches saved. */
  MOST_REPEATED_BYTES = 32 << 20,
  /* Hopper's kernel decodes this many weights sooner than the few tokens' by the time that it takes
   * to start. */
  MOST_FEW_DECODED = 160 << 20
};

static_assert(COVEY_MAX_EXPERTS / COVEY_SORT_BUCKETS < COVEY_MOST_SORT_BLOCKS,
              "one chunk takes one launch, however many experts there are");

covey_sort_launch covey_choose_sort(const covey_route_problem *route) {
  const int64_t count = covey_choice_count(&route->choices);
  int64_t chunks = 1;
  if (count > MOST_IN_ONE_CHUNK)
    chunks = covey_min(covey_ceil_div(count, LEAST_CHUNK), MOST_CHUNKS);
  int64_t ranges = route->choices.experts / COVEY_SORT_BUCKETS + 1;
  const bool by_digits = chunks * ranges > COVEY_MOST_SORT_BLOCKS;
  if (by_digits) {
    chunks = covey_min(covey_ceil_div(count, MOST_IN_ONE_CHUNK), COVEY_MOST_SORT_BLOCKS);
    ranges = 1;
  }
  const int64_t length = covey_ceil_div(count, chunks * COVEY_SORT_THREADS) * COVEY_SORT_THREADS;
  return (covey_sort_launch){.route = *route,
                             .chunks = (int32_t)chunks,
                             .chunk_length = (int32_t)length,
                             .blocks = (int32_t)(chunks * ranges),
                             .pass = by_digits ? COVEY_SORT_BY_LOW_DIGIT : COVEY_SORT_BY_EXPERT};
}

static int64_t run_length(covey_dtype dtype) { return COVEY_RUN_BYTES / covey_dtype_size(dtype); }

/* A slab has an int32_t of room for each row, and needs a sum for each column. */
static int32_t slab_rows_of(const covey_step *step) {
  if (step->kind != COVEY_SUM_ROWS) return 0;
  const int64_t words = step->cols * covey_accumulator_size(step->dtype) / (int)sizeof(int32_t);
  const int64_t rows = covey_ceil_div(words, LEAST_SLAB_ROWS) * LEAST_SLAB_ROWS;
  return covey_choice_count(&step->route.choices) >= LEAST_SLABS * rows ? (int32_t)rows : 0;
}

/* The matrices in a step's gradients that go by runs are scratch, which is always aligned. */
covey_step_launch covey_choose_step(const covey_step *step) {
  const covey_choices *choices = &step->route.choices;
  const bool is_long = step->kind == COVEY_COMBINE && choices->top_k > MOST_CHOICES_IN_ONE_LEVEL;
  const bool is_aligned = !is_long && step->cols % run_length(step->dtype) == 0 &&
                          covey_has_aligned_rows(step->from, step->dtype) &&
                          covey_has_aligned_rows(covey_input_of(step->to), step->dtype);
  const bool has_runs = is_aligned || covey_step_quantizes(step->kind);
  const int64_t pieces = covey_ceil_div(step->cols, 32 * (has_runs ? run_length(step->dtype) : 1));
  const int64_t warps[] = {[COVEY_GATHER] = choices->top_k ? choices->tokens * pieces : 0,
                           [COVEY_ACTIVATE] = covey_choice_count(choices) * pieces,
                           [COVEY_COMBINE] = choices->tokens * pieces,
                           [COVEY_SUM_ROWS] = choices->experts * pieces * COVEY_STEP_WARPS,
                           [COVEY_ACTIVATE_BACKWARD] = covey_choice_count(choices),
                           [COVEY_GATHER_QUANTIZED] = choices->top_k ? choices->tokens * pieces : 0,
                           [COVEY_ACTIVATE_QUANTIZED] = covey_choice_count(choices) * pieces};
  return (covey_step_launch){.step = *step,
                             .is_aligned = is_aligned,
                             .pieces = (uint32_t)pieces,
                             .blocks =
                                 (uint32_t)covey_ceil_div(warps[step->kind], COVEY_STEP_WARPS),
                             .slab_rows = slab_rows_of(step)};
}

covey_step_launch covey_slabs_launch(covey_step_launch launch) {
  const int64_t slabs = covey_choice_count(&launch.step.route.choices) / launch.slab_rows;
  launch.blocks = (uint32_t)slabs * launch.pieces;
  launch.sums_slabs = true;
  return launch;
}

static bool has_whole_runs(covey_stack_input stack, const covey_quantized *stored, int64_t rows,
                           int64_t cols, covey_dtype dtype) {
  if (stored->element) return covey_has_tidy_lines(stored, cols, rows);
  const covey_input first = {stack.data, stack.row_stride, stack.col_stride};
  return cols % run_length(dtype) == 0 && stack.expert_stride % run_length(dtype) == 0 &&
         covey_has_aligned_rows(first, dtype);
}

static int64_t grid_bytes(const covey_scale_grid *grid, int64_t rows, int64_t cols) {
  if (!grid->data) return 0;
  return covey_ceil_div(rows, grid->rows.length) * covey_ceil_div(cols, grid->cols.length) *
         covey_scale_size(grid->type);
}

static int64_t matrix_bytes(const covey_quantized *stored, int64_t rows, int64_t cols,
                            covey_dtype dtype) {
  if (!stored->element) return rows * cols * covey_dtype_size(dtype);
  return rows * cols * covey_element_bits(stored->element) / 8 +
         grid_bytes(&stored->scales, rows, cols) + grid_bytes(&stored->global_scales, rows, cols);
}

/* The choices of different tokens are taken to fall on the experts evenly. */
static bool has_few_tokens(const covey_fused_moe *moe, covey_gpu_facts gpu) {
  const covey_experts_problem *p = &moe->problem;
  const int64_t choices = covey_choice_count(&p->choices);
  const int64_t projected_width = covey_projected_width(moe->gate.gating, p->width);
  if (choices > COVEY_MOST_FEW_CHOICES ||
      !has_whole_runs(p->gate_up, &moe->gate_up, projected_width, p->hidden_size, moe->dtype) ||
      !has_whole_runs(p->down, &moe->down, p->hidden_size, p->width, moe->dtype) ||
      !covey_has_aligned_rows(p->hidden, moe->dtype))
    return false;
  const int64_t pairs = choices * (choices - p->choices.top_k) / 2;
  const int64_t expert_bytes =
      matrix_bytes(&moe->gate_up, p->hidden_size, projected_width, moe->dtype) +
      matrix_bytes(&moe->down, p->width, p->hidden_size, moe->dtype);
  const int64_t decoded = p->hidden_size * ((moe->gate_up.element ? projected_width : 0) +
                                            (moe->down.element ? p->width : 0));
  if (gpu.has_sm90 && decoded > MOST_FEW_DECODED / choices) return false;
  return pairs * expert_bytes <= MOST_REPEATED_BYTES * p->choices.experts;
}

static int64_t bias_stride_bytes(const covey_fused_moe *moe) {
  const covey_experts_problem *p = &moe->problem;
  const bool is_followed = p->gate_up_bias.data && p->choices.experts > 1;
  return is_followed ? p->gate_up_bias.row_stride * covey_dtype_size(moe->dtype) : 0;
}

void covey_choose_gated_quantized(const covey_fused_moe *moe, covey_gpu_facts gpu,
                                  covey_quantized_work *work) {
  const covey_experts_problem *p = &moe->problem;
  const int64_t rows = covey_choice_count(&p->choices);
  const covey_quantized_launch launch = {
      .offsets = {moe->offsets, p->choices.experts, rows, COVEY_INT32},
      .strides = {.b = moe->gate_up.group_bytes, .bias = bias_stride_bytes(moe)},
      .cut = COVEY_CUT_M,
      /* The tokens are quantised between the routing and this. */
      .offsets_are = moe->quantizes_activations ? COVEY_OFFSETS_SETTLED : COVEY_OFFSETS_GOOD,
      .has_fp8_a = moe->quantizes_activations,
      .is_gated = true,
      .dtypes = {moe->dtype, moe->dtype, moe->dtype},
      .accumulates = true /* As above. C is then D, but the gate never reads it. */};
  covey_quantized_product product = {.m = rows,
                                     .n = (int32_t)(2 * p->width),
                                     .k = (int32_t)p->hidden_size,
                                     .a = p->hidden,
                                     .c = covey_input_of(moe->activated),
                                     .bias = {p->gate_up_bias.data, 0, p->gate_up_bias.col_stride},
                                     .d = moe->activated,
                                     .b = moe->gate_up,
                                     .alpha = 1};
  if (moe->quantizes_activations) {
    const covey_quantization stored = covey_rows_quantization(moe->tokens, p->hidden_size);
    product.a = covey_rows_as_input(moe->tokens);
    /* A path is chosen before there is any scratch. */
    if (!product.a.data) product.a.row_stride = 2 * (int64_t)COVEY_MAX_LAYER_SIDE;
    product.a_scales = covey_scale_grid_of(&stored.scales);
  }
  covey_choose_quantized(&launch, &product, gpu, work);
}

/* A lane writes 16 activations, and the ups' box must not straddle two blocks of scales. */
static bool has_whole_blocks(const covey_fused_moe *moe, const covey_quantized_product *product) {
  const bool has_boxes_apart = moe->gate.gating == COVEY_GATE_CONCATENATED &&
                               covey_has_scales_along_k(product) &&
                               product->b.scales.cols.length < (uint32_t)product->n;
  return moe->problem.width % (has_boxes_apart ? COVEY_ROW_BLOCK : 16) == 0;
}

static bool can_fuse_quantized_gate(const covey_fused_moe *moe, covey_gpu_facts gpu) {
  covey_quantized_work work;
  covey_choose_gated_quantized(moe, gpu, &work);
  return work.kind == COVEY_QUANTIZED_WIDE ||
         (work.kind == COVEY_FP8_WIDE && has_whole_blocks(moe, covey_products_in(&work)));
}

covey_fusion covey_choose_fusion(const covey_fused_moe *moe, covey_gpu_facts gpu) {
  const covey_experts_problem *p = &moe->problem;
  if (!p->choices.top_k || !p->choices.experts || !p->hidden_size || !p->width)
    return COVEY_COMPOSED;
  if (!moe->quantizes_activations && has_few_tokens(moe, gpu)) return COVEY_FEW_TOKENS;
  if (moe->gate.gating == COVEY_GATE_NONE || !moe->gate_up.element) return COVEY_COMPOSED;
  return can_fuse_quantized_gate(moe, gpu) ? COVEY_FUSED_GATE : COVEY_COMPOSED;
}
