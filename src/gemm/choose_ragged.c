#include "gemm/choose_ragged.h"

#include "gemm/schedule.h"

enum {
  /* Below this m n k of a typical group, the generic kernel's smaller tiles waste less. */
  SM90_VOLUME = 1 << 22,
  /* A part of K must be long enough to pay for adding up the parts. */
  LEAST_K_OF_PART = 512,
  /* From here on, tiles of different widths drift so far apart that what one has loaded leaves L2
   * before its neighbours want it. */
  DRIFTING_K = 6000,
  /* With few groups a generic block finds its tile quickly, so each can have just one and the
   * hardware can balance them. */
  FEW_GROUPS = 256,
  /* From here on, walking past all groups costs each worker more than a launch that indexes them.
   */
  MANY_GROUPS = 2048,
  /* Past this K a warp's tile has enough to load to hide its start. */
  MOST_TINY_K = 1024,
  /* A batch within both of these is over before any tile would be. */
  FEW_ELEMENTS = 1 << 17,
  FEW_TERMS = 1 << 21,
  MOST_BLOCKS = 1 << 20
};

static covey_ragged oriented(const covey_ragged_call *call) {
  covey_ragged r = {.whole = covey_product_of(&call->whole),
                    .strides = call->strides,
                    .offsets = call->offsets,
                    .cut = call->cut,
                    .out_dtype = call->options.dtypes.out,
                    .bias_dtype = call->options.dtypes.bias,
                    .split_k = 1,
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

/* If no K were split through scratch. */
static int64_t most_whole_jobs(const covey_ragged *r) {
  const tile_bound most = bound_tiles(r);
  if (!covey_is_sm90(r->shape) || r->split_k > 1) return most.tiles;
  return (most.tiles + most.half_pairs) / COVEY_SM90_CLUSTER;
}

static int64_t most_split_jobs(const covey_ragged *r) {
  return r->split_parts *
         (r->split_steps ? covey_jobs_of_part(r, typical_group(r)) : most_whole_jobs(r));
}

static int64_t most_jobs(const covey_ragged *r) {
  const bool is_all_split = r->split_parts && !r->split_steps;
  return most_split_jobs(r) + (is_all_split ? 0 : most_whole_jobs(r));
}

static uint32_t blocks_for_each_tile(const covey_ragged *r, int64_t places, int64_t least_k) {
  return covey_parts_for(bound_tiles(r).tiles, places,
                         covey_group_k(r, typical_group(r)) / least_k);
}

static int64_t part_bytes(const covey_ragged *r) {
  const int64_t matrices = r->cut == COVEY_CUT_NONE ? r->offsets.count : 1;
  return matrices * r->whole.m * r->whole.n * covey_accumulator_size(r->out_dtype);
}

/* All of K may be one group's, so places are cut as if it were. A group's parts are one to two
 * places long: a second round of shorter ones evens that out, where the scratch allows it. */
static void cut_places(covey_ragged *split, const covey_survey *survey, uint32_t parts) {
  const int64_t steps = covey_ceil_div(split->whole.k, COVEY_SM90_BOX);
  const int64_t rounds = 2 * (int64_t)parts * part_bytes(split) <= COVEY_MAX_PARTS_BYTES ? 2 : 1;
  const int64_t places =
      covey_min(rounds * parts, covey_most_parts(survey->dtype, split->whole.k) / 2);
  split->split_steps = (uint32_t)covey_ceil_div(steps, places);
  split->split_parts = covey_places_in(split, split->whole.k);
}

/* A cluster's parts need no scratch and no second launch, so it takes far more to replace them. */
static void split_through_scratch(covey_ragged *r, const covey_survey *survey) {
  const bool cuts_k = r->cut == COVEY_CUT_K;
  const int64_t least_k = covey_long_k(survey->dtype) * (cuts_k ? 4 : 2) * r->split_k;
  if (r->whole.k < least_k || part_bytes(r) > COVEY_MAX_PARTS_BYTES / 2) return;
  const covey_sides sides = covey_group_sides(r, typical_group(r));
  const covey_traits traits = {sides.m, sides.n, r->whole.k, COVEY_FAMILY_GENERIC, false};
  const int64_t groups = r->cut == COVEY_CUT_NONE ? r->offsets.count : busy_groups(r);
  const covey_choice choice =
      covey_choose_split(survey, &traits, r->shape, cuts_k ? 1 : 1 / (float)groups);
  if (choice.parts == 1) return;

  covey_ragged split = *r;
  split.shape = choice.shape;
  split.split_k = 1;
  if (cuts_k) {
    cut_places(&split, survey, choice.parts);
    /* Larger outputs would pay for the second launch on every call, for little gain on a few. */
    if (choice.parts >= 4 && split.split_parts > 1) *r = split;
    return;
  }
  /* The bound counts tiles for a rest past the last offset, which is seldom there. */
  const int64_t workers = covey_worker_count(survey->gpu, split.shape);
  const int64_t likely_jobs =
      most_whole_jobs(&split) -
      (covey_cuts_output(r->cut) ? covey_jobs_of_part(&split, (covey_group){0, 0, 1}) : 0);
  split.split_parts =
      (uint32_t)covey_min(covey_min(choice.parts, workers / (likely_jobs > 0 ? likely_jobs : 1)),
                          COVEY_MAX_PARTS_BYTES / part_bytes(r));
  if (split.split_parts >= 2 * r->split_k) *r = split;
}

static bool has_map(covey_operand operand, int64_t side, int64_t k, int64_t group_bytes,
                    covey_dtype dtype) {
  return covey_has_tensor_map(operand, side, k, dtype) && operand.pitch < INT64_C(1) << 32 &&
         group_bytes >= 0 && group_bytes % 16 == 0 && group_bytes < INT64_C(1) << 40;
}

static bool cuts_lines(const covey_ragged *r) {
  const bool a = r->whole.a.k_major, b = r->whole.b.k_major;
  const bool by_cut[] = {false, !a, !b, a || b};
  return by_cut[r->cut];
}

/* In TF32 the kernel cannot drop what TMA loads of a neighbouring group. */
static bool fits_sm90(const covey_ragged *r, covey_dtype dtype) {
  const covey_product *p = &r->whole;
  return covey_fits_sm90(p, dtype) && r->offsets.count < COVEY_CLIP &&
         has_map(p->a, p->m, p->k, r->strides.a, dtype) &&
         has_map(p->b, p->n, p->k, r->strides.b, dtype) &&
         (covey_dtype_is_half(dtype) || !cuts_lines(r));
}

/* TMA clips a store at the end of a line, or after any line; and it has nothing to add with. */
static bool can_store_by_map(const covey_ragged *r) {
  const covey_product *p = &r->whole;
  const covey_operand d = {p->d.data, p->d.row_stride, p->d.col_stride, true};
  const bool is_row_bias = r->cut == COVEY_CUT_M && p->addends.bias.row_stride == 0;
  const bool has_whole_lines = r->cut != COVEY_CUT_N && p->n % COVEY_TMA_STEP == 0;
  return has_whole_lines && !(r->cut == COVEY_CUT_M && r->cuts_lines) && r->split_k == 1 &&
         covey_dtype_is_half(r->out_dtype) && has_map(d, p->m, p->n, r->strides.d, r->out_dtype) &&
         !p->addends.c.data && (!p->addends.bias.data || is_row_bias);
}

/* Where all groups are equal, the rounds of jobs can be counted. */
static covey_shape fastest_for_batch(covey_ragged r, int64_t clusters) {
  covey_shape best = COVEY_SM90_128X256;
  int64_t least = INT64_MAX;
  for (r.shape = COVEY_SM90_128X256; r.shape <= COVEY_SM90_128X64; ++r.shape) {
    const int64_t cycles = covey_ceil_div(most_jobs(&r), clusters) *
                           covey_tile_cycles(covey_min(r.whole.n, covey_shape_cols(r.shape)),
                                             covey_min(r.whole.k, 1 << 16));
    if (cycles <= least) best = r.shape, least = cycles;
  }
  return best;
}

/* The widest tile loads least. A narrower one pays only while clusters would otherwise be idle. */
static void choose_sm90(covey_ragged *r, const covey_survey *survey) {
  const covey_gpu_facts gpu = survey->gpu;
  const covey_shape forced = survey->forced;
  const int64_t clusters = gpu.multiprocessors / COVEY_SM90_CLUSTER;
  r->cuts_lines = cuts_lines(r);
  r->shape = forced == COVEY_SHAPE_COUNT ? COVEY_SM90_128X64 : forced;
  while (r->shape != forced && r->shape != COVEY_SM90_128X256 && most_jobs(r) > clusters)
    --r->shape;
  if (r->cut == COVEY_CUT_NONE && forced == COVEY_SHAPE_COUNT)
    r->shape = fastest_for_batch(*r, clusters);
  const bool trims_k = r->cut == COVEY_CUT_K && r->cuts_lines;
  const bool is_half = covey_dtype_is_half(survey->dtype);
  if (is_half && !trims_k)
    r->split_k = blocks_for_each_tile(r, gpu.multiprocessors, LEAST_K_OF_PART);
  split_through_scratch(r, survey);
  r->most_jobs = most_jobs(r);
  r->blocks = (uint32_t)(r->split_k > 1 ? r->most_jobs * r->split_k
                                        : covey_min(r->most_jobs, clusters) * COVEY_SM90_CLUSTER);
  /* A part's epilogue would not wait for an earlier tile's boxes to leave the staging memory. */
  r->stores_by_map = !r->split_parts && can_store_by_map(r);
  /* With two boxes of A, four stages keep main memory busy, and more would only queue up there. */
  const covey_sides typical = covey_group_sides(r, typical_group(r));
  r->packs_steps = is_half && !trims_k && typical.m <= COVEY_SM90_BOX;
  r->keeps_pace = is_half && covey_cuts_output(r->cut) && !r->packs_steps &&
                  r->whole.k >= DRIFTING_K && typical.n > 4 * (int64_t)COVEY_SM90_BOX;
  /* A small group's tiles that share weights should be neighbours; a large one's should cover a
   * square. */
  const bool is_small = covey_cuts_output(r->cut) && typical.n <= 12 * (int64_t)COVEY_SM90_BOX;
  r->band = is_small ? 4 : (r->keeps_pace ? 2 * COVEY_BAND : COVEY_BAND);
}

/* COVEY_SHAPE_COUNT if the generic kernel is better. */
static covey_shape staged_shape(const covey_ragged *r, const covey_survey *survey,
                                const covey_traits *typical) {
  if (!survey->gpu.has_sm90 || typical->has_large_fields) return COVEY_SHAPE_COUNT;
  if (survey->forced != COVEY_SHAPE_COUNT)
    return covey_is_staged(survey->forced) ? survey->forced : COVEY_SHAPE_COUNT;
  if (covey_min(typical->m, typical->n) <= COVEY_TOO_THIN_TO_STAGE ||
      (covey_dtype_is_half(survey->dtype) && fits_sm90(r, survey->dtype)))
    return COVEY_SHAPE_COUNT;
  const covey_loads one =
      covey_loads_of(survey->dtype, survey->allow_tf32, typical->m, typical->n, typical->k);
  covey_loads all = {.longest_k = 0};
  covey_add_loads(&all, &one,
                  (float)(r->cut == COVEY_CUT_NONE ? r->offsets.count : busy_groups(r)));
  /* The generic kernel's clusters share out a short K, which the model does not know. */
  const int multiprocessors = survey->gpu.multiprocessors;
  if (typical->k < covey_long_k(survey->dtype) && 2 * all.generic.tiles < (float)multiprocessors)
    return COVEY_SHAPE_COUNT;
  return covey_fastest_staged(survey->dtype, survey->allow_tf32, &all, multiprocessors);
}

/* Along a cut K, tiles differ in length, so each gets a block and the hardware balances them. */
static void choose_staged(covey_ragged *r, const covey_survey *survey, covey_shape shape) {
  r->shape = shape;
  split_through_scratch(r, survey);
  r->most_jobs = most_jobs(r);
  const bool takes_one_turn = r->cut == COVEY_CUT_K && r->offsets.count <= FEW_GROUPS;
  r->blocks =
      (uint32_t)covey_min(r->most_jobs, takes_one_turn ? MOST_BLOCKS : survey->gpu.multiprocessors);
}

/* A step of f32 or f64 takes so long that the shortest parts pay. Short parts of 16-bit products
 * do only while each block has a multiprocessor to itself. */
static void split_generic_tiles(covey_ragged *r, const covey_survey *survey) {
  const int64_t resident = covey_worker_count(survey->gpu, r->shape), step = COVEY_SM90_BOX;
  const bool is_half = covey_dtype_is_half(survey->dtype);
  const uint32_t together = blocks_for_each_tile(r, resident, is_half ? LEAST_K_OF_PART : step);
  const uint32_t alone = blocks_for_each_tile(r, survey->gpu.multiprocessors, 2 * step);
  r->split_k = together > alone ? together : alone;
}

static void choose_generic(covey_ragged *r, covey_survey *survey, const covey_traits *typical) {
  const int64_t resident = (int64_t)survey->gpu.multiprocessors * COVEY_GENERIC_BLOCKS_PER_SM;
  r->shape = COVEY_GENERIC_64X64;
  survey->totals.light_tiles = (float)most_jobs(r);
  r->shape = covey_choose_shape(survey, typical);
  /* In a list, a warp's tile with a long K would finish last. Here all are alike. */
  if (r->cut == COVEY_CUT_NONE && r->shape == COVEY_GENERIC_64X64 && r->shape != survey->forced &&
      r->offsets.count > resident && typical->m <= 32 && typical->n <= 32)
    r->shape = COVEY_GENERIC_32X32;
  if (survey->gpu.has_sm90 && r->shape != COVEY_GENERIC_32X32) split_generic_tiles(r, survey);
  split_through_scratch(r, survey);
  const bool by_warps = r->shape == COVEY_GENERIC_32X32;
  r->most_jobs = most_jobs(r);
  const int64_t turns = by_warps ? covey_ceil_div(r->most_jobs, COVEY_GENERIC_WARPS) : r->most_jobs;
  /* Equal tiles need no balancing, and a warp's is over sooner than a block can be started. */
  const bool takes_one_turn = r->cut == COVEY_CUT_NONE ? !by_warps : r->offsets.count <= FEW_GROUPS;
  r->blocks = (uint32_t)covey_min(turns * r->split_k, takes_one_turn ? MOST_BLOCKS : resident);
}

/* That kernel starts soonest, and pads nothing; but it loads both factors of every term. Beside dot
 * products of a short K, it leaves to the kernel for small batches what that stores faster. */
static bool suits_tiny_batch(const covey_product *p, int64_t elements, covey_dtype dtype) {
  const int64_t shorter = covey_min(p->m, p->n), longer = p->m + p->n - shorter;
  if (elements <= FEW_ELEMENTS && elements * p->k <= FEW_TERMS) return true;
  if (longer <= COVEY_DOTS_SIDE && p->k > 32) return true;
  const int64_t most_k = covey_dtype_is_half(dtype) ? 64 : shorter == 1 ? MOST_TINY_K : 256;
  return shorter <= 2 && p->k <= most_k && (p->k >= 6 || longer > 256);
}

/* Lanes share an element while threads are few, or to read a long line together. */
static uint32_t lanes_of_element(const covey_product *p, int64_t elements) {
  const bool has_long_lines = p->k >= 64 && (p->m < p->n ? p->b : p->a).k_major;
  int64_t lanes = 1;
  while (lanes < 32 && 4 * lanes < p->k &&
         (elements * lanes <= FEW_ELEMENTS / 2 || (has_long_lines && 24 * lanes < p->k)))
    lanes *= 2;
  return (uint32_t)lanes;
}

static bool choose_tiny_batch(covey_ragged *r, covey_dtype dtype) {
  const covey_product *p = &r->whole;
  if (r->cut != COVEY_CUT_NONE || p->k == 0 || p->k > MOST_TINY_K) return false;
  const int64_t elements = r->offsets.count * p->m * p->n;
  if (!suits_tiny_batch(p, elements, dtype)) return false;
  const uint32_t lanes = lanes_of_element(p, elements);
  const int64_t threads = elements * lanes;
  if (threads > INT32_MAX) return false;
  r->shape = COVEY_GENERIC_32X32;
  r->lanes_of_element = lanes;
  r->blocks = (uint32_t)covey_ceil_div(threads, COVEY_TINY_BATCH_THREADS);
  return true;
}

/* A thin side costs a kernel as much as one of 64. */
static float padded(int64_t side) { return (float)(side < 64 ? 64 : side); }

static bool suits_sm90(const covey_ragged *r, covey_dtype dtype, const covey_traits *typical) {
  const int64_t m = typical->m, n = typical->n, k = typical->k;
  const float volume = padded(m) * padded(n) * padded(k);
  if (r->cut == COVEY_CUT_K && covey_is_slender(dtype, m, n, k)) return false;
  /* In TF32 the generic kernel has no wgmma. */
  if (dtype == COVEY_F32)
    return 4 * volume >= SM90_VOLUME && m + n - covey_min(m, n) > COVEY_SM90_BOX;
  /* Many such products fill both blocks of every pair. */
  const bool fills_pairs =
      r->cut == COVEY_CUT_NONE && covey_min(m, n) > COVEY_SM90_BOX && r->offsets.count >= 64;
  return (fills_pairs ? 2 * volume : volume) >= SM90_VOLUME;
}

covey_ragged covey_choose_ragged(const covey_ragged_call *call, covey_gpu_facts gpu) {
  covey_ragged r = oriented(call);
  const covey_dtype dtype = call->options.dtypes.in;
  const covey_shape forced = covey_shape_named(call->options.kernel);
  if (forced == COVEY_SHAPE_COUNT && choose_tiny_batch(&r, dtype)) return r;
  const covey_group group = typical_group(&r);
  const int64_t m = r.cut == COVEY_CUT_M ? group.end : r.whole.m;
  const int64_t n = r.cut == COVEY_CUT_N ? group.end : r.whole.n;
  const int64_t k = covey_group_k(&r, group);
  const covey_traits typical = {m, n, k, COVEY_FAMILY_GENERIC, covey_needs_large_fields(&r.whole)};
  const bool wants_sm90 =
      forced == COVEY_SHAPE_COUNT ? suits_sm90(&r, dtype, &typical) : covey_is_sm90(forced);
  covey_survey survey = {.gpu = gpu, .dtype = dtype, .forced = forced, .allow_tf32 = r.allow_tf32};
  if (wants_sm90 && covey_has_family(&survey, COVEY_FAMILY_SM90) && fits_sm90(&r, dtype)) {
    choose_sm90(&r, &survey);
  } else {
    const covey_shape staged = staged_shape(&r, &survey, &typical);
    if (staged == COVEY_SHAPE_COUNT) {
      choose_generic(&r, &survey, &typical);
    } else {
      choose_staged(&r, &survey, staged);
    }
  }
  /* Any group may have all of a cut K, or only a few rows of a cut output. */
  const int64_t few = covey_is_sm90(r.shape) ? 1 : 64;
  const covey_traits longest = {covey_min(m, few), covey_min(n, few), r.whole.k,
                                COVEY_FAMILY_GENERIC, false};
  r.is_indexed = r.cut != COVEY_CUT_NONE && r.offsets.count > MANY_GROUPS;
  r.is_long = r.is_indexed || r.split_parts ||
              covey_needs_long_kernel(call->options.dtypes, &longest, r.shape);
  return r;
}

covey_ragged_extras covey_extras_of(const covey_ragged *r) {
  const size_t index_bytes =
      r->is_indexed ? (size_t)(covey_window_count(r) + 1) * sizeof(int64_t) : 0;
  return (covey_ragged_extras){
      .index_bytes = (index_bytes + 127) / 128 * 128,
      .parts_bytes =
          ((size_t)(r->split_parts ? r->split_parts * part_bytes(r) : 0) + 127) / 128 * 128,
      .adding_blocks = r->split_parts
                           ? covey_adding_blocks(most_split_jobs(r) * covey_adders_of_job(r->shape))
                           : 0};
}
