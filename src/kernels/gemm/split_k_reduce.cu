/* The launch after one that has split some K: adds up the parts' sums in a fixed order, and
 * finishes D as an epilogue would. It takes the same parameter, and has warps for each job of a
 * split product, which share out that product's elements. */
#include "kernels/common/image.cuh"
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/ragged_source.cuh"
#include "kernels/gemm/table_source.cuh"

namespace {

/* One warp's share of a split product. */
struct Slice {
  covey_product product;
  covey_dtypes dtypes;
  const char *sums;
  uint32_t parts, adder, adders;
};

/* Lanes take neighbouring runs of elements. Where a warp has few, they share out the parts too. */
template <class Accum, int RUN>
DEVICE void add_runs(const Slice &slice) {
  constexpr uint32_t AT_ONCE = 8;
  const uint32_t runs = static_cast<uint32_t>(slice.product.m * slice.product.n) / RUN;
  const uint32_t least = (runs + slice.adders - 1) / slice.adders;
  uint32_t width = runs > 1 ? 2 : 1;
  while (width < min(least, 32U)) width *= 2;
  const uint32_t each = (least + width - 1) / width * width, ways = 32 / width;
  const uint32_t lane = lane_index(), end = min((slice.adder + 1) * each, runs);
  const auto *sums = reinterpret_cast<const AlignedArray<Accum, RUN> *>(slice.sums);

  for (uint32_t first = slice.adder * each; first < end; first += width) {
    const uint32_t run = first + lane % width;
    f64 totals[RUN] = {};
    for (uint32_t part = lane / width; part < slice.parts && run < end; part += AT_ONCE * ways) {
      AlignedArray<Accum, RUN> loaded[AT_ONCE] = {};
#pragma unroll
      for (uint32_t at = 0; at < AT_ONCE; ++at) {
        const uint32_t own = part + at * ways;
        if (own < slice.parts) loaded[at] = *in_global_memory(sums + own * runs + run);
      }
#pragma unroll
      for (int at = 0; at < RUN; ++at) {
        const auto pair = [&](int i) { return loaded[i].values[at] + loaded[i + 1].values[at]; };
        totals[at] += (pair(0) + pair(2)) + (pair(4) + pair(6));
      }
    }
    for (uint32_t distance = width; distance < 32; distance *= 2) {
#pragma unroll
      for (f64 &total : totals)
        total += __shfl_xor_sync(ALL_LANES, total, static_cast<int>(distance));
    }
    const auto n = static_cast<uint32_t>(slice.product.n);
    if (lane < width && run < end)
      finish_elements<Accum>(slice.product, slice.dtypes, run * RUN / n, run * RUN % n, totals);
  }
}

template <class Accum>
DEVICE void add_as(const Slice &slice) {
  constexpr int RUN = 16 / sizeof(Accum);
  if (slice.product.n % RUN == 0 && reinterpret_cast<uintptr_t>(slice.sums) % 16 == 0) {
    add_runs<Accum, RUN>(slice);
  } else {
    add_runs<Accum, 1>(slice);
  }
}

DEVICE void add(const Slice &slice) {
  if (covey_accumulator_dtype(slice.dtypes.out) == COVEY_F64) {
    add_as<f64>(slice);
  } else {
    add_as<f32>(slice);
  }
}

constexpr uint32_t WARPS = COVEY_ADD_THREADS / 32;

DEVICE uint32_t first_adder() { return blockIdx.x * WARPS + warp_index(); }
DEVICE uint32_t adders_of_grid() { return gridDim.x * WARPS; }

/* The call's next launch is independent of this one, and need not wait for it. */
DEVICE void wait_for_parts() {
  let_next_kernel_start();
  wait_for_previous_kernel();
}

/* ---- Tables ---- */

/* Split products come first among the blocks' jobs, and among the warps'. */
DEVICE void add_table(const covey_table *table, const char *scratch) {
  const uint32_t of_blocks = covey_adders_of_blocks(table);
  for (uint32_t adder = first_adder(); adder < covey_adder_count(table);
       adder += adders_of_grid()) {
    const bool is_warps = adder >= of_blocks;
    const uint32_t each = is_warps ? 1 : table->adders_of_job;
    const uint32_t job = is_warps ? table->block_jobs + (adder - of_blocks) : adder / each;
    const covey_record *record = covey_find_record(table, job);
    const covey_shape shape = covey_record_shape(record);
    const covey_product product = covey_unpack_as(record, shape);
    const covey_split split = covey_split_of(record);
    const uint32_t jobs =
        split.parts * covey_job_count(shape, covey_grid_of(shape, product.m, product.n));
    add({product,
         {COVEY_DTYPE_DEFAULT, table->out_dtype, table->bias_dtype},
         scratch + split.at,
         split.parts,
         (job - (record->job_end - jobs)) * each + adder % each,
         jobs * each});
  }
}

template <int BYTES>
DEVICE void add_parts(const TableParameter<BYTES> &parameter) {
  wait_for_parts();
  add_table(&parameter.header, parameter.header.parts);
}

DEVICE void add_parts(const covey_resident &resident) {
  wait_for_parts();
  add_table(reinterpret_cast<const covey_table *>(resident.tables), resident.parts);
  __syncthreads();
  if (threadIdx.x == 0) report_table_read(resident);
}

/* ---- Ragged products ---- */

/* The group and job that have left sums in that place of a cut K's scratch, if any. */
DEVICE bool find_by_place(const covey_ragged &r, uint32_t job, GroupJobs &found) {
  const covey_offsets &offsets = r.offsets;
  const auto end_of = [&](int64_t index) {
    const int64_t end = index < 0 ? 0 : covey_index_at(offsets.ends, offsets.type, index);
    return min(max(end, int64_t{0}), offsets.limit);
  };
  const uint32_t each = covey_jobs_of_part(&r, {0, 0, 1}), place = job / each;
  const int64_t inside = int64_t{place + 1} * r.split_steps * COVEY_SM90_BOX - 1;
  const int64_t index = last_not_above(inside, -1, offsets.count, end_of) + 1;
  if (index == offsets.count) return false;
  const covey_group group = {index, end_of(index - 1), end_of(index)};
  if (group.end <= group.start) return false;
  const uint32_t first = covey_first_place(&r, group);
  found = {group, int64_t{first} * each};
  return place - first < covey_group_parts(&r, group);
}

DEVICE bool find_by_job(const covey_ragged_launch &launch, uint32_t job, GroupJobs &found) {
  RaggedTileScheduler<true> scheduler = {launch, {0, 0, 0}, {}, 0};
  scheduler.read_window();
  return scheduler.find(job, found);
}

DEVICE void add_parts(const covey_ragged_launch &launch) {
  const covey_ragged &r = launch.product;
  wait_for_parts();
  if (r.cut != COVEY_CUT_NONE && !block_passes_check<COVEY_ADD_THREADS>(RaggedCheck<true>{launch}))
    return;
  const uint32_t each = covey_adders_of_job(r.shape), adder = first_adder(), job = adder / each;
  GroupJobs found;
  if (!(r.split_steps ? find_by_place(r, job, found) : find_by_job(launch, job, found))) return;
  const covey_split split = covey_group_split(&r, found.group);
  if (split.parts == 1) return;
  add({covey_group_product(&r, found.group, 0),
       {COVEY_DTYPE_DEFAULT, r.out_dtype, r.bias_dtype},
       launch.parts + split.at,
       split.parts,
       adder - static_cast<uint32_t>(found.first) * each,
       covey_group_jobs(&r, found.group) * each});
}

} // namespace

#define DEFINE_KERNEL(family, variant, threads, shared, bytes, is_long)                            \
  static_assert(sizeof(Parameter_##variant) == (bytes), "the registry has its size");              \
  extern "C" __global__ void __launch_bounds__(threads, 2)                                         \
      covey_##family##_##variant(const __grid_constant__ Parameter_##variant parameter) {          \
    add_parts(parameter);                                                                          \
  }

COVEY_KERNELS(DEFINE_KERNEL)
