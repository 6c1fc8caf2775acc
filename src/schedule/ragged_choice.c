#include "schedule/ragged_choice.h"

#include "schedule/cluster.h"
#include "schedule/schedule.h"

enum {
  /* Below this m n k of a typical group, the general kernel's smaller tiles waste less. */
  WIDE_VOLUME = 1 << 22,
  /* A part of K must be long enough to pay for adding up the parts. */
  LEAST_K_OF_PART = 512,
  /* From here on, tiles of different widths drift so far apart that what one has loaded leaves L2
   * before its neighbours want it. */
  DRIFTING_K = 6000,
  /* With few groups a general block finds its tile quickly, so each can have just one and the
   * hardware can balance them. */
  FEW_GROUPS = 256,
  MOST_BLOCKS = 1 << 20
};

static covey_ragged oriented(const covey_ragged_call *call) {
  covey_ragged r = {.whole = covey_product_of(&call->whole),
                    .strides = call->strides,
                    .offsets = call->offsets,
                    .cut = call->cut,
                    .out_dtype = call->options.dtypes.out,
                    .bias_dtype = call->options.dtypes.bias,
                    .k_parts = 1,
                    .allow_tf32 = call->options.allow_tf32,
                    .accumulates = call->accumulates};
  if (covey_is_computed_transposed(&call->whole)) {
    r.strides.a = call->strides.b;
    r.strides.b = call->strides.a;
    if (covey_cuts_output(r.cut)) r.cut = r.cut == COVEY_CUT_M ? COVEY_CUT_N : COVEY_CUT_M;
  }
  return r;
}

/* Those that can have any part of the cut side. */
static int64_t busy_groups(const covey_ragged *r) {
  const int64_t busy = covey_min(r->offsets.count, r->offsets.limit);
  return busy > 1 ? busy : 1;
}

static covey_group typical_group(const covey_ragged *r) {
  return (covey_group){0, 0, covey_ceil_div(r->offsets.limit, busy_groups(r))};
}

typedef struct tile_bound {
  int64_t tiles, half_pairs;
} tile_bound;

/* Each group that is not empty can begin one more tile along the cut, and leave a pair half full.
 */
static tile_bound bound_tiles(const covey_ragged *r) {
  const covey_sides sides = covey_group_sides(r, (covey_group){0, 0, r->offsets.limit});
  const covey_grid grid = covey_grid_of(r->shape, sides.m, sides.n);
  int64_t groups = covey_group_count(r), tiles = groups * grid.down * grid.across;
  bool may_be_odd = grid.down % 2 && grid.across % 2;
  if (covey_cuts_output(r->cut)) {
    const bool cuts_rows = r->cut == COVEY_CUT_M && !covey_is_transposed(r);
    const int side = cuts_rows ? covey_shape_rows(r->shape) : covey_shape_cols(r->shape);
    const int64_t other_side = cuts_rows ? grid.across : grid.down;
    groups = covey_min(groups, r->offsets.limit);
    const int64_t heads = r->cuts_lines ? groups * (COVEY_TMA_STEP - 1) : 0;
    tiles = other_side * (groups + (r->offsets.limit + heads - groups) / side);
    may_be_odd = other_side % 2;
  }
  return (tile_bound){tiles, may_be_odd ? groups : 0};
}

static int64_t most_jobs(const covey_ragged *r) {
  const tile_bound most = bound_tiles(r);
  if (!covey_is_wide(r->shape) || r->k_parts > 1) return most.tiles;
  return (most.tiles + most.half_pairs) / COVEY_WIDE_CLUSTER;
}

static void split_k(covey_ragged *r, int64_t places) {
  r->k_parts = covey_parts_for(bound_tiles(r).tiles, places,
                               covey_group_k(r, typical_group(r)) / LEAST_K_OF_PART);
}

static bool has_map(covey_operand operand, int64_t side, int64_t k, int64_t group_bytes) {
  return covey_has_tensor_map(operand, side, k) && operand.pitch < INT64_C(1) << 32 &&
         group_bytes >= 0 && group_bytes % 16 == 0 && group_bytes < INT64_C(1) << 40;
}

static bool fits_wide(const covey_ragged *r) {
  const covey_product *p = &r->whole;
  return covey_fits_wide(p) && r->offsets.count < COVEY_CLIP &&
         has_map(p->a, p->m, p->k, r->strides.a) && has_map(p->b, p->n, p->k, r->strides.b);
}

static bool cuts_lines(const covey_ragged *r) {
  const bool a = r->whole.a.k_major, b = r->whole.b.k_major;
  const bool by_cut[] = {false, !a, !b, a || b};
  return by_cut[r->cut];
}

/* TMA clips a store at the end of a line, or after any line; and it has nothing to add with. */
static bool can_store_by_map(const covey_ragged *r) {
  const covey_product *p = &r->whole;
  const covey_operand d = {p->d.data, p->d.row_stride, p->d.col_stride, true};
  const bool is_row_bias = r->cut == COVEY_CUT_M && p->addends.bias.row_stride == 0;
  const bool has_whole_lines = r->cut != COVEY_CUT_N && p->n % COVEY_TMA_STEP == 0;
  return has_whole_lines && !(r->cut == COVEY_CUT_M && r->cuts_lines) && r->k_parts == 1 &&
         covey_dtype_size(r->out_dtype) == 2 && has_map(d, p->m, p->n, r->strides.d) &&
         !p->addends.c.data && (!p->addends.bias.data || is_row_bias);
}

/* The widest tile loads least. A narrower one pays only while clusters would otherwise be idle. */
static void choose_wide(covey_ragged *r, covey_gpu_facts gpu, covey_shape forced) {
  const int64_t clusters = gpu.multiprocessors / COVEY_WIDE_CLUSTER;
  r->cuts_lines = cuts_lines(r);
  r->shape = forced == COVEY_SHAPE_COUNT ? COVEY_WIDE_128X64 : forced;
  while (r->shape != forced && r->shape != COVEY_WIDE_128X256 && most_jobs(r) > clusters)
    --r->shape;
  const bool trims_k = r->cut == COVEY_CUT_K && r->cuts_lines;
  if (!trims_k) split_k(r, gpu.multiprocessors);
  r->most_jobs = most_jobs(r);
  r->blocks = (uint32_t)(r->k_parts > 1 ? r->most_jobs * r->k_parts
                                        : covey_min(r->most_jobs, clusters) * COVEY_WIDE_CLUSTER);
  r->stores_by_map = can_store_by_map(r);
  /* With two boxes of A, four stages keep main memory busy, and more would only queue up there. */
  const covey_sides typical = covey_group_sides(r, typical_group(r));
  r->packs_steps = !trims_k && typical.m <= COVEY_WIDE_BOX;
  r->keeps_pace = covey_cuts_output(r->cut) && !r->packs_steps && r->whole.k >= DRIFTING_K &&
                  typical.n > 4 * (int64_t)COVEY_WIDE_BOX;
  /* A small group's tiles that share weights should be neighbours; a large one's should cover a
   * square. */
  const bool is_small = covey_cuts_output(r->cut) && typical.n <= 12 * (int64_t)COVEY_WIDE_BOX;
  r->band = is_small ? 4 : (r->keeps_pace ? 2 * COVEY_BAND : COVEY_BAND);
}

static void choose_general(covey_ragged *r, covey_survey *survey, const covey_traits *typical) {
  const int64_t resident = (int64_t)survey->gpu.multiprocessors * COVEY_GENERAL_BLOCKS_PER_SM;
  r->shape = COVEY_GENERAL_64X64;
  survey->totals.light_tiles = (float)most_jobs(r);
  r->shape = covey_choose_shape(survey, typical);
  const bool by_warps = r->shape == COVEY_GENERAL_32X32;
  if (survey->gpu.has_wide && !by_warps) split_k(r, resident);
  r->most_jobs = most_jobs(r);
  const int64_t turns = by_warps ? covey_ceil_div(r->most_jobs, COVEY_GENERAL_WARPS) : r->most_jobs;
  const bool finds_quickly = r->cut == COVEY_CUT_NONE || r->offsets.count <= FEW_GROUPS;
  r->blocks = (uint32_t)covey_min(turns * r->k_parts, finds_quickly ? MOST_BLOCKS : resident);
}

/* A thin side costs a kernel as much as one of 64. */
static float padded(int64_t side) { return (float)(side < 64 ? 64 : side); }

covey_ragged covey_choose_ragged(const covey_ragged_call *call, covey_gpu_facts gpu) {
  covey_ragged r = oriented(call);
  const covey_dtype dtype = call->options.dtypes.in;
  const covey_shape forced = covey_shape_named(call->options.kernel);
  const covey_group group = typical_group(&r);
  const int64_t m = r.cut == COVEY_CUT_M ? group.end : r.whole.m;
  const int64_t n = r.cut == COVEY_CUT_N ? group.end : r.whole.n;
  const int64_t k = covey_group_k(&r, group);
  const bool wants_wide = forced == COVEY_SHAPE_COUNT
                              ? padded(m) * padded(n) * padded(k) >= WIDE_VOLUME
                              : covey_is_wide(forced);
  if (wants_wide && covey_has_shape(gpu, dtype, COVEY_WIDE_128X256) && fits_wide(&r)) {
    choose_wide(&r, gpu, forced);
  } else {
    covey_survey survey = {.gpu = gpu, .dtype = dtype, .forced = forced};
    const covey_traits typical = {m, n, k, false, covey_needs_large_fields(&r.whole)};
    choose_general(&r, &survey, &typical);
  }
  return r;
}
