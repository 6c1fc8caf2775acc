/* The arithmetic that the ragged kernels share with the host: whatever the offsets, tiles cover
 * each output element once, groups lie where the header says, and jobs stay within the host's
 * bound. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "gemm/choose_ragged.h"
#include "gemm/schedule.h"
#include "gemm/split_k.h"
#include "support/check.h"
#include "support/rng.h"

enum { CASES = 20000, MOST_GROUPS = 600, MOST_TILES = 1 << 14, SIZE = 2 };

static int64_t ends[MOST_GROUPS];

/* What the draws have reached. */
static struct {
  int shapes[COVEY_SHAPE_COUNT], split_k[2][COVEY_MOST_PARTS + 1], heads, tight_bounds;
  int splits[2][COVEY_CUT_K + 1]; /* Groups that are split through scratch, by family and cut. */
  int paced, several_bands[2 * COVEY_BAND + 1]; /* By the band's height. */
} seen;

/* An address that is never followed. */
static covey_input draw_matrix(rng *r, int64_t rows, int64_t cols, bool is_aligned) {
  bool row_major = rng_percent(r, 50);
  int64_t pitch = ((row_major ? cols : rows) + 8) / 8 * 8 + !is_aligned;
  return (covey_input){(const void *)((uint64_t)rng_between(r, 1, 1000) << 44),
                       row_major ? pitch : 1, row_major ? 1 : pitch};
}

/* Groups of one more than a multiple of a tile's side need the most tiles. */
static int64_t draw_ends(rng *r, int64_t groups, int64_t longest) {
  int64_t end = 0, side = rng_percent(r, 30) ? INT64_C(32) * rng_between(r, 1, 8) : 0;
  for (int64_t g = 0; g < groups; g++)
    ends[g] = end += side ? side * rng_between(r, 0, 2) + 1 : rng_extent(r, longest);
  return end + (groups == 0 || rng_percent(r, 50) ? rng_between(r, 1, 300) : 0);
}

static covey_ragged_call draw_call(rng *r, covey_shape forced) {
  covey_cut cut = (covey_cut)rng_between(r, COVEY_CUT_NONE, COVEY_CUT_K);
  bool m = cut == COVEY_CUT_M, n = cut == COVEY_CUT_N, k = cut == COVEY_CUT_K;
  int64_t groups = rng_between(r, !m && !n, rng_percent(r, 3) ? MOST_GROUPS : 6);
  int64_t most_side = groups < 10 && rng_percent(r, 10) ? 2600 : 300;
  int64_t most_k = rng_percent(r, 40) ? 9000 : 300;
  if (groups < 10 && rng_percent(r, 15)) most_k = 1000000;
  covey_gemm_problem p = {1 + rng_extent(r, most_side), 1 + rng_extent(r, most_side),
                          rng_extent(r, most_k), .alpha = rng_percent(r, 95)};
  /* More than one band of tiles. */
  if (most_side > 300 && rng_percent(r, 30)) *(n ? &p.m : &p.n) = rng_between(r, 4100, 4700);
  int64_t limit = cut == COVEY_CUT_NONE ? 0 : draw_ends(r, groups, k ? most_k : most_side);
  if (cut != COVEY_CUT_NONE) *(m ? &p.m : n ? &p.n : &p.k) = limit;
  if (groups == 0) p.k = 0;
  p.a = draw_matrix(r, p.m, p.k, rng_percent(r, 95));
  p.b = draw_matrix(r, p.k, p.n, rng_percent(r, 95));
  covey_input d = draw_matrix(r, p.m, p.n, rng_percent(r, 70));
  p.d = (covey_output){(void *)d.data, d.row_stride, d.col_stride};
  p.beta = rng_percent(r, 30);
  if (p.beta != 0) p.c = d;
  if (groups > 0 && rng_percent(r, 30)) p.bias = draw_matrix(r, p.m, p.n, true);
  int64_t d_stride = m || n ? 0 : INT64_C(3) << 30;
  return (covey_ragged_call){
      .options = {.dtypes = {COVEY_BF16, COVEY_BF16, COVEY_BF16},
                  .kernel = forced == COVEY_SHAPE_COUNT ? NULL : covey_shape_name(forced)},
      .whole = p,
      .strides = {m || k ? 0 : 1 << 30, n || k ? 0 : 1 << 29, p.beta != 0 ? d_stride : 0,
                  p.bias.data ? 4096 : 0, d_stride},
      .offsets = {cut == COVEY_CUT_NONE ? NULL : ends, groups, limit, COVEY_INT64},
      .cut = cut,
      .accumulates = p.beta != 0};
}

static const void *moved(const void *data, int64_t bytes, int64_t elements) {
  return (const void *)((uintptr_t)data + (uint64_t)(bytes + SIZE * elements));
}

/* Returns whether the header wants the group's D written. */
static bool check_product(const covey_ragged_call *call, const covey_product *got, covey_group g) {
  const covey_gemm_problem *p = &call->whole;
  covey_cut cut = call->cut;
  int64_t length = g.end - g.start, row = cut == COVEY_CUT_M ? g.start : 0;
  int64_t col = cut == COVEY_CUT_N ? g.start : 0, first_k = cut == COVEY_CUT_K ? g.start : 0;
  int64_t m = cut == COVEY_CUT_M ? length : p->m, n = cut == COVEY_CUT_N ? length : p->n;
  bool is_rest = g.index == call->offsets.count, has_bias = p->bias.data && !is_rest;
  int64_t k = is_rest || p->alpha == 0 ? 0 : cut == COVEY_CUT_K ? length : p->k;
  if (m == 0 || n == 0) return false;
  bool flipped = covey_is_computed_transposed(p);
  CHECK(got->m == (flipped ? n : m) && got->n == (flipped ? m : n) && got->k == k);
  CHECK(got->d.data ==
        moved(p->d.data, g.index * call->strides.d, row * p->d.row_stride + col * p->d.col_stride));
  CHECK(p->beta == 0 || got->addends.c.data == got->d.data);
  int64_t in_bias = row * p->bias.row_stride + col * p->bias.col_stride;
  CHECK(got->addends.bias.data ==
        (has_bias ? moved(p->bias.data, g.index * call->strides.bias, in_bias) : NULL));
  if (k == 0) return has_bias || !call->accumulates;
  CHECK((flipped ? got->b : got->a).data ==
        moved(p->a.data, g.index * call->strides.a,
              row * p->a.row_stride + first_k * p->a.col_stride));
  CHECK((flipped ? got->a : got->b).data ==
        moved(p->b.data, g.index * call->strides.b,
              first_k * p->b.row_stride + col * p->b.col_stride));
  return true;
}

/* The part of the group's own D that an sm90 tile writes. */
static covey_extent wide_output(const covey_ragged *r, covey_group group, uint32_t job,
                                uint32_t member) {
  covey_extent own = covey_sm90_group_extent(r, group, job, member);
  if (own.rows == 0) return own;
  CHECK(own.rows <= covey_shape_rows(r->shape) && own.cols <= covey_shape_cols(r->shape));
  if (r->split_k == 1) { /* A pair that shares an operand's loads must want the same ones. */
    covey_extent other = covey_sm90_group_extent(r, group, job, member ^ 1);
    CHECK((other.row != own.row || other.rows == own.rows) &&
          (other.col != own.col || other.cols == own.cols));
  }
  if (!covey_cuts_output(r->cut)) return own;
  bool is_along_lines = !(r->cut == COVEY_CUT_M ? r->whole.a : r->whole.b).k_major;
  CHECK(!is_along_lines || own.col % COVEY_TMA_STEP == 0);
  int head = (int)(own.col < group.start ? group.start - own.col : 0);
  CHECK(head < COVEY_TMA_STEP);
  seen.heads += head > 0;
  own = (covey_extent){own.row, own.col + head - group.start, own.rows, own.cols - head};
  return covey_is_transposed(r) ? (covey_extent){own.col, own.row, own.cols, own.rows} : own;
}

/* Tiles that lie inside, do not overlap and have the whole's area cover each element once. */
static void check_tiles(const covey_ragged *r, covey_group group, const covey_product *p) {
  static covey_extent tiles[MOST_TILES];
  bool is_sm90 = covey_is_sm90(r->shape);
  uint32_t members = is_sm90 && r->split_k == 1 ? COVEY_SM90_CLUSTER : 1;
  uint32_t count = covey_group_jobs(r, group) / covey_group_parts(r, group) * members;
  if (count > MOST_TILES) give_up("a group has %u tiles", count);
  covey_sides sides = covey_group_sides(r, group);
  covey_grid grid = covey_grid_of(r->shape, sides.m, sides.n);
  int64_t area = 0;
  if (is_sm90 && grid.down > r->band && grid.across > 1) seen.several_bands[r->band]++;
  for (uint32_t i = 0; i < count; i++) {
    covey_extent t = tiles[i] = is_sm90 ? wide_output(r, group, i / members, i % members)
                                        : covey_tile_extent(r->shape, sides.m, sides.n, grid, i);
    if (t.rows == 0 && i % members == 1 && i + 1 == count) break; /* Half a pair. */
    bool is_apart = true;
    for (const covey_extent *u = tiles; u < tiles + i; u++)
      is_apart &= t.row >= u->row + u->rows || u->row >= t.row + t.rows ||
                  t.col >= u->col + u->cols || u->col >= t.col + t.cols;
    if (!CHECK_THAT(is_apart && t.rows > 0 && t.cols > 0 && t.row >= 0 && t.col >= 0 &&
                        t.row + t.rows <= p->m && t.col + t.cols <= p->n,
                    "tile %u is %d by %d at (%" PRId64 ", %" PRId64 ")", i, t.rows, t.cols, t.row,
                    t.col))
      return;
    area += (int64_t)t.rows * t.cols;
  }
  CHECK(area == p->m * p->n);
  int64_t part = covey_k_of_part(r, p->k);
  CHECK(part % COVEY_SM90_BOX == 0 && part * r->split_k >= p->k);
}

/* The parts cover the group's K, and their sums follow those of earlier groups, which end at *end.
 */
static void check_parts(const covey_ragged *r, covey_group group, const covey_product *p,
                        int64_t *end) {
  const covey_split split = covey_group_split(r, group);
  if (split.parts == 1) return;
  seen.splits[covey_is_sm90(r->shape)][r->cut]++;
  int64_t k = 0;
  for (uint32_t part = 0; part < split.parts; part++) {
    const covey_k_range own = covey_range_of_part(p->k, split.parts, part);
    CHECK(own.first == k && k % COVEY_SM90_BOX == 0 && own.length > 0);
    k += own.length;
  }
  const covey_ragged_extras extras = covey_extras_of(r);
  CHECK(k == p->k && r->split_k == 1 && split.at >= *end);
  *end = split.at + split.parts * p->m * p->n * (int64_t)sizeof(float);
  CHECK(*end <= (int64_t)extras.parts_bytes && extras.parts_bytes <= COVEY_MAX_PARTS_BYTES);
  /* A cut K's adders go by places, and the others' by jobs. */
  const int64_t jobs =
      r->split_steps ? (covey_first_place(r, group) + split.parts) * covey_jobs_of_part(r, group)
                     : r->most_jobs;
  CHECK(extras.adding_blocks >= covey_adding_blocks(jobs * covey_adders_of_job(r->shape)));
}

/* Pairs of tiles need an even band. Only long tiles of a cut output differ in width for long enough
 * to drift apart. */
static void check_order(const covey_ragged *r) {
  if (!covey_is_sm90(r->shape)) {
    CHECK(!r->keeps_pace);
    return;
  }
  if (r->band == 0 || r->band % 2 || r->band >= COUNT_OF(seen.several_bands))
    give_up("the band is %u", r->band);
  CHECK(!r->keeps_pace || (covey_cuts_output(r->cut) && !r->packs_steps && r->whole.k > 4096));
  seen.paced += r->keeps_pace && r->split_k == 1;
}

static void check_grid(const covey_ragged *r, covey_gpu_facts gpu, int64_t jobs) {
  bool is_sm90 = covey_is_sm90(r->shape);
  CHECK_THAT(jobs <= r->most_jobs, "%" PRId64 " jobs, not at most %" PRId64, jobs, r->most_jobs);
  CHECK(r->blocks > 0 && (gpu.has_sm90 || (!is_sm90 && r->split_k == 1)));
  if (r->split_k > 1)
    CHECK(r->blocks == r->most_jobs * r->split_k && !r->stores_by_map);
  else if (is_sm90)
    CHECK(r->blocks % COVEY_SM90_CLUSTER == 0 && r->blocks <= (uint32_t)gpu.multiprocessors);
  seen.shapes[r->shape]++;
  seen.split_k[is_sm90][r->split_k]++;
  seen.tight_bounds += covey_cuts_output(r->cut) && jobs == r->most_jobs;
}

static void check_case(uint64_t number) {
  static const covey_gpu_facts gpus[] = {{132, true}, {132, true}, {114, true},
                                         {15, true},  {220, true}, {108, false}};
  rng random = {number};
  covey_gpu_facts gpu = RNG_PICK(&random, gpus);
  covey_shape forced = (covey_shape)rng_between(&random, 0, COVEY_SHAPE_COUNT);
  if (rng_percent(&random, 30) || !covey_has_shape(gpu, COVEY_BF16, forced))
    forced = COVEY_SHAPE_COUNT;
  covey_ragged_call call = draw_call(&random, forced);
  if (!covey_has_output(&call.whole)) return;
  covey_ragged r = covey_choose_ragged(&call, gpu);
  if (r.lanes_of_element) {
    CHECK(r.blocks == covey_ceil_div(r.offsets.count * r.whole.m * r.whole.n * r.lanes_of_element,
                                     COVEY_TINY_BATCH_THREADS));
    return;
  }
  check_order(&r);
  int64_t jobs = 0, parts_end = 0;
  for (covey_group g = {0}; g.index < covey_group_count(&r); g.index++, g.start = g.end) {
    g.end = call.offsets.ends && g.index < call.offsets.count ? ends[g.index] : call.offsets.limit;
    covey_product p = covey_group_product(&r, g, SIZE);
    if (check_product(&call, &p, g)) {
      check_tiles(&r, g, &p);
      check_parts(&r, g, &p, &parts_end);
    } else {
      CHECK(covey_group_jobs(&r, g) == 0);
    }
    jobs += covey_group_jobs(&r, g);
  }
  check_grid(&r, gpu, jobs);
  if (check_failure_count() > 0)
    give_up("case %" PRIu64 ": %s, split_k %u, cut %d of %" PRId64 " by %" PRId64 " by %" PRId64
            " into %" PRId64 " groups",
            number, covey_shape_name(r.shape), r.split_k, call.cut, call.whole.m, call.whole.n,
            call.whole.k, call.offsets.count);
}

int main(void) {
  for (uint64_t number = 0; number < CASES; number++) check_case(number);
  for (covey_shape shape = 0; shape < COVEY_SHAPE_COUNT; shape++)
    CHECK_THAT((seen.shapes[shape] > 0) ==
                   covey_has_shape((covey_gpu_facts){1, true}, COVEY_BF16, shape),
               "no case got %s", covey_shape_name(shape));
  for (int parts = 1; parts <= COVEY_MOST_PARTS; parts *= 2)
    CHECK(seen.split_k[0][parts] > 0 && seen.split_k[1][parts] > 0);
  for (covey_cut cut = COVEY_CUT_NONE; cut <= COVEY_CUT_K; cut++)
    CHECK(seen.splits[0][cut] > 0 && seen.splits[1][cut] > 0);
  CHECK(seen.heads > 0 && seen.tight_bounds > 0 && seen.paced > 0);
  CHECK(seen.several_bands[4] > 0 && seen.several_bands[COVEY_BAND] > 0 &&
        seen.several_bands[(ptrdiff_t)2 * COVEY_BAND] > 0);
  return check_summary();
}
