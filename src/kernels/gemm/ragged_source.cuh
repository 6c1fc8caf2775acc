/* The source of a ragged product's tiles, which it works out from the offsets. table_source.cuh
 * describes what a source does; here whole warps call it. */
#pragma once

#include "gemm/ragged_schedule.h"
#include "kernels/common/faults.cuh"
#include "kernels/common/launch_order.cuh"
#include "kernels/common/sm90_ptx.cuh"
#include "kernels/gemm/ragged_tile_scheduler.cuh"
#include "kernels/gemm/tile.cuh"

/* The check of the offsets, as faults.cuh takes it. */
template <bool IS_LONG>
struct RaggedCheck {
  const covey_ragged_launch &launch;

  /* Good offsets need no second look. */
  DEVICE int64_t count() const {
    const bool have_passed =
        IS_LONG && launch.window_jobs &&
        !in_global_memory(launch.window_jobs)[covey_window_count(&launch.product)];
    return have_passed ? 0 : launch.product.offsets.count;
  }

  DEVICE uint64_t *error_flag() const { return launch.error_flag; }

  DEVICE uint64_t report_at(int64_t index) const {
    return covey_is_bad_offset(&launch.product.offsets, index)
               ? covey_fault_report(index, COVEY_FAULT_OFFSET)
               : 0;
  }

  /* An output that accumulates keeps what earlier calls added to it. */
  DEVICE void spoil_outputs(NanFiller filler) const {
    const covey_ragged &r = launch.product;
    const covey_output &d = r.whole.d;
    if (r.whole.addends.c.data == d.data) return;
    const int size = covey_dtype_size(r.out_dtype);
    filler.fill(d.data, size, {covey_cuts_output(r.cut) ? 1 : r.offsets.count, r.strides.d},
                {r.whole.m, size * d.row_stride}, {r.whole.n, size * d.col_stride});
  }
};

template <int ELEMENT_BYTES, bool IS_LONG>
struct RaggedJob {
  const covey_ragged_launch &launch;
  covey_group group;
  uint32_t job; /* Among those of the group's part. */
  int least_width;
  uint32_t part = 0, parts = 1; /* Of a K that is split through scratch. */

  DEVICE covey_shape shape() const { return launch.product.shape; }

  DEVICE covey_extent extent(covey_shape as) const {
    const covey_sides sides = covey_group_sides(&launch.product, group);
    return covey_tile_extent(as, sides.m, sides.n, covey_grid_of(as, sides.m, sides.n), job);
  }

  DEVICE GenericInput generic_input(covey_shape /* as */, int /* element_bytes */) const {
    const covey_ragged &r = launch.product;
    const covey_product p = covey_group_product(&r, group, ELEMENT_BYTES);
    if (r.split_k == 1 && parts == 1) return {p.a, p.b, p.k, r.allow_tf32};
    return input_of_range(p, ELEMENT_BYTES, k_range(p.k), r.allow_tf32);
  }

  DEVICE TileOutput output(covey_shape /* as */, const covey_extent &extent) const {
    return output_of(group, extent);
  }

  /* A whole warp calls this, and its first lane writes. */
  DEVICE void describe(Sm90Tile &tile, uint32_t member) const {
    const covey_extent own =
        covey_sm90_group_extent(&launch.product, group, job, member ^ lane_index() % 2);
    const covey_extent other = {from_lane(static_cast<int>(own.row), 1),
                                from_lane(static_cast<int>(own.col), 1), from_lane(own.rows, 1),
                                from_lane(own.cols, 1)};
    if (lane_index() > 0) return;
    describe_input(tile.input, own, other);
    describe_output(tile, own);
  }

private:
  DEVICE uint32_t k_part() const { return blockIdx.x & (launch.product.split_k - 1); }

  DEVICE covey_k_range k_range(int64_t k) const {
    if (parts > 1) return covey_range_of_part(k, parts, part);
    const int64_t each = covey_k_of_part(&launch.product, k), first = min(each * k_part(), k);
    return {first, min(each, k - first)};
  }

  /* The extent counts from the start of `piece`, which lies in the group. */
  DEVICE TileOutput output_of(covey_group piece, const covey_extent &extent) const {
    const covey_ragged &r = launch.product;
    if (__builtin_expect(parts > 1, false)) {
      const covey_product p = covey_group_product(&r, group, ELEMENT_BYTES);
      const int64_t before = (piece.start - group.start) * (r.cut == COVEY_CUT_M ? p.n : 1);
      char *sums = launch.parts + covey_group_split(&r, group).at +
                   before * covey_accumulator_size(r.out_dtype);
      return output_of_part(sums, r.out_dtype, p.m, p.n, part, extent);
    }
    const covey_product p = covey_group_product(&r, piece, ELEMENT_BYTES);
    return {p.d, p.addends, p.alpha, extent, r.out_dtype, r.bias_dtype};
  }

  /* Moves `line` and `outer` to a clipping map's coordinates that have no lines from `end` on. */
  static DEVICE void clip(int &line, int *outer, int64_t end) {
    line += COVEY_CLIP - static_cast<int>(end);
    outer[0] = COVEY_CLIP;
    outer[1] = static_cast<int>(end);
  }

  /* A tile that has no product takes one step outside the maps, which gives zeros. */
  DEVICE Sm90Operand operand(bool is_a, bool is_cut, int64_t first, int length, bool shared,
                             int first_k) const {
    const covey_ragged &r = launch.product;
    const bool is_stacked = (is_a ? r.strides.a : r.strides.b) != 0;
    Sm90Operand operand = {is_a ? launch.a_map : launch.b_map,
                           static_cast<int>(first),
                           length,
                           is_a ? r.whole.a.k_major : r.whole.b.k_major,
                           shared && r.split_k == 1,
                           first_k,
                           {0, is_stacked ? static_cast<int>(group.index) : 0}};
    if (operand.k_major && is_cut) clip(operand.first, operand.outer, first + length);
    if (!operand.k_major && r.cut == COVEY_CUT_K) clip(operand.first_k, operand.outer, group.end);
    if (covey_group_k(&r, group) == 0) operand.outer[1] = -1;
    return operand;
  }

  DEVICE void describe_input(Sm90Input &input, const covey_extent &own,
                             const covey_extent &other) const {
    const covey_ragged &r = launch.product;
    const bool cuts_k = r.cut == COVEY_CUT_K, transposed = covey_is_transposed(&r);
    input.width = max(own.cols, least_width);
    input.k_head = cuts_k ? covey_group_head(&r, group) : 0;
    input.k = max(static_cast<int>(covey_group_k(&r, group)) + input.k_head, 1);
    int first_k = cuts_k ? static_cast<int>(group.start) - input.k_head : 0;
    if (r.split_k > 1) {
      input.k = static_cast<int>(covey_k_of_part(&r, input.k));
      first_k += input.k * static_cast<int>(k_part());
    } else if (parts > 1) {
      const covey_k_range range = covey_range_of_part(input.k, parts, part);
      input.k = static_cast<int>(range.length);
      first_k += static_cast<int>(range.first);
      if (part > 0) input.k_head = 0;
    }
    if constexpr (IS_LONG) {
      const covey_sides sides = covey_group_sides(&r, group);
      input.span = covey_sm90_span(r.out_dtype, sides.m * sides.n);
    }
    input.a = operand(!transposed, false, own.row, own.rows, other.row == own.row, first_k);
    input.b = operand(transposed, covey_cuts_output(r.cut), own.col, own.cols, other.col == own.col,
                      first_k);
    input.packing = r.packs_steps
                        ? Packing::for_sides(max(own.rows, other.rows), max(own.cols, other.cols))
                        : Packing::single();
  }

  DEVICE void describe_output(Sm90Tile &tile, const covey_extent &own) const {
    const covey_ragged &r = launch.product;
    Sm90Finish finish = {r.stores_by_map ? launch.d_map : nullptr,
                         {static_cast<int>(own.col), static_cast<int>(own.row), 0,
                          r.strides.d ? static_cast<int>(group.index) : 0},
                         0,
                         covey_is_transposed(&r)};
    covey_group piece = group;
    covey_extent extent = own;
    if (covey_cuts_output(r.cut)) {
      piece = {group.index, max(group.start, own.col), own.col + own.cols};
      finish.head = static_cast<int>(piece.start - own.col);
      extent = {own.row, 0, own.rows, own.cols - finish.head};
    }
    if (finish.transposed) {
      extent = {0, own.row, extent.cols, own.rows};
      finish.corner[0] = static_cast<int>(own.row);
      finish.corner[1] = static_cast<int>(own.col);
      clip(finish.corner[1], &finish.corner[2], piece.end);
    }
    tile.finish = finish;
    if (r.stores_by_map && !r.whole.addends.bias.data) {
      tile.output.addends.c.data = tile.output.addends.bias.data = nullptr;
      tile.output.alpha = covey_group_k(&r, group) > 0 ? r.whole.alpha : 0;
    } else {
      tile.output = output_of(piece, extent);
    }
  }
};

template <bool SM90, bool LONG, int ELEMENT_BYTES>
struct RaggedSource {
  static constexpr bool IS_RAGGED = true, IS_LONG = LONG, IN_DEVICE_MEMORY = !SM90;
  struct Cursor {
    GroupCursor window;
    int64_t next_job;
  };

  const covey_ragged_launch &launch;
  Cursor cursor = {{0, 0, 0}, 0};
  RaggedTileScheduler<LONG> scheduler; /* The sm90 kernel's. */
  GroupJobs found;
  int64_t current = 0;
  int pace = 0;
  bool is_found = false;

  DEVICE explicit RaggedSource(const covey_ragged_launch &parameter)
      : launch(parameter), scheduler{parameter, {0, 0, 0}, {}, 0} {}

  DEVICE uint32_t split_k() const { return launch.product.split_k; }

  /* Whether the sm90 kernel must zero what it loaded of other groups' K. */
  DEVICE bool trims_k() const {
    return launch.product.cut == COVEY_CUT_K && launch.product.cuts_lines;
  }

  /* A warp calls this first of all. */
  DEVICE void prefetch() const {
    prefetch_offsets(launch.product.offsets, 16 * lane_index());
#if __CUDA_ARCH__ >= 900
    if (SM90 && lane_index() < 2 + launch.product.stores_by_map)
      prefetch_tensor_map(launch.a_map + lane_index() * COVEY_TENSOR_MAP_BYTES);
#endif
  }

  DEVICE void open() {
    if constexpr (!SM90) prefetch();
    cursor.next_job = jobs_of_turn() * worker() + (jobs_of_turn() > 1 ? warp_index() : 0);
    begin_launch(false);
    if constexpr (SM90) scheduler.read_window();
  }

  /* A block of the generic kernel calls this once it is open, and does no tile if it is false. */
  DEVICE bool block_checks_offsets() const {
    return !has_offsets() || block_passes_check<COVEY_GENERIC_THREADS>(RaggedCheck<LONG>{launch});
  }

  /* The sm90 kernel's consumers call the first, and its scheduler the second. */
  DEVICE bool consumers_check_offsets(uint32_t thread) const {
    if (!has_offsets()) return true;
    begin_launch(false);
    return CheckMeeting::as_consumer(RaggedCheck<LONG>{launch}, thread);
  }

  DEVICE bool offsets_passed() const { return !has_offsets() || CheckMeeting::as_scheduler(); }

  /* Whoever gets a tile from `open`'s caller comes after the previous kernel too. */
  DEVICE void begin() const {}

  /* The generic kernel keeps only the cursor between turns. */
  DEVICE bool next_turn() {
    found = {}; /* Or the last turn's would stay in registers. */
    current = cursor.next_job;
    cursor.next_job += int64_t{jobs_of_turn()} * workers();
    if constexpr (SM90) {
      if (!scheduler.find(current, found)) return false;
      if (launch.product.keeps_pace)
        pace = scheduler.widest_tile(current - worker(), cursor.next_job - worker());
      return true;
    } else {
      is_found = false;
      if (current < launch.product.most_jobs) {
        /* The index is 0. Not knowing that, the compiler keeps nothing of the scheduler in
         * registers through the main loop. */
        RaggedTileScheduler<LONG> fresh = {(&launch)[current < 0], cursor.window, {}, 0};
        fresh.read_window();
        is_found = fresh.find(current, found);
        cursor.window = fresh.cursor;
      }
      return jobs_of_turn() > 1 ? __syncthreads_or(is_found) : is_found;
    }
  }

  DEVICE bool has_job(int /* warp */) const { return is_found; }

  DEVICE RaggedJob<ELEMENT_BYTES, LONG> job(int /* warp */ = 0) const {
    const auto number = static_cast<uint32_t>(current - found.first);
    if (!LONG) return {launch, found.group, number, pace};
    const covey_ragged &r = launch.product;
    /* Unless it is told that these are the whole warp's, the compiler spills in the main loops. */
    const uint32_t parts = from_lane(covey_group_parts(&r, found.group), 0);
    const uint32_t each = parts == 1 ? 0 : covey_jobs_of_part(&r, found.group);
    const uint32_t part = from_lane(parts == 1 ? 0 : number / each, 0);
    return {launch, found.group, from_lane(number - part * each, 0), pace, part, parts};
  }

  DEVICE void end(bool /* leader */) const {}

private:
  DEVICE bool has_offsets() const { return launch.product.cut != COVEY_CUT_NONE; }

  DEVICE uint32_t worker_shift() const {
    return SM90 && split_k() == 1 ? 1 : __ffs(static_cast<int>(split_k())) - 1;
  }
  DEVICE uint32_t worker() const { return blockIdx.x >> worker_shift(); }
  DEVICE uint32_t workers() const { return gridDim.x >> worker_shift(); }

  DEVICE uint32_t jobs_of_turn() const {
    return !SM90 && launch.product.shape == COVEY_GENERIC_32X32 ? COVEY_GENERIC_WARPS : 1;
  }
};

using Parameter_RAGGED = covey_ragged_launch;
using Parameter_LONG_RAGGED = Parameter_RAGGED;

template <bool SM90, bool LONG, class Element>
DEVICE RaggedSource<SM90, LONG, sizeof(Element)> source_of(const covey_ragged_launch &parameter) {
  return RaggedSource<SM90, LONG, sizeof(Element)>(parameter);
}
