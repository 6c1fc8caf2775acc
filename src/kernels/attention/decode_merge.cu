/* Merges the parts of the tiles that the decode kernel split, in a fixed order.
 *
 * A tile of n parts has n - 1 blocks here. Their warps share out its rows, and where parts are many
 * a warp's lanes share out those too, so that nearly all loads are under way at once. */

#include "kernels/attention/decode_sums.cuh"

constexpr int MERGE_WARPS = COVEY_MERGE_THREADS / 32;

/* Over the lanes that are a multiple of `apart` away. */
DEVICE void merge_lanes(RowSums &sums, int apart) {
  const auto across = [](f32 value, int distance) {
    return __shfl_xor_sync(ALL_LANES, value, distance);
  };
  f32 peak = sums.largest;
#pragma unroll
  for (int by = 16; by > 0 && by >= apart; by /= 2) peak = fmax(peak, across(peak, by));
  sums.raise_largest(peak);
#pragma unroll
  for (int by = 16; by > 0 && by >= apart; by /= 2) {
    const float4 own = sums.values;
    sums.add(across(sums.total, by),
             {across(own.x, by), across(own.y, by), across(own.z, by), across(own.w, by)});
  }
}

/* A lane loads PARTS_AT_ONCE parts at a time. More leave fewer lanes to share out the parts, which
 * makes their loads longer; but they take instructions even where parts are few. */
template <class Element, int PARTS_AT_ONCE>
DEVICE void merge_rows(const covey_decode_plan &plan, const covey_decoded_part &part,
                       const covey_block_scratch *own) {
  const auto *first = reinterpret_cast<const char *>((own - part.number * plan.team)->sums);
  const auto apart = static_cast<uint32_t>(plan.team * sizeof *own);
  const auto parts = static_cast<int>(part.parts), lane = static_cast<int>(threadIdx.x % 32);
  /* A warp is 2^part_shift groups of lanes, which take the same elements of different parts. */
  const int part_shift = min(covey_shift_for((parts + PARTS_AT_ONCE - 1) / PARTS_AT_ONCE), 5);
  const int lanes = 32 >> part_shift, width = max(part.to.v_dim, 1);
  const int run_shift = covey_shift_for((width + 4 * lanes - 1) >> (7 - part_shift));
#pragma unroll 1
  for (int job = warp_index() * (parts - 1) + static_cast<int>(part.number) - 1;
       job < part.to.rows << run_shift; job += MERGE_WARPS * (parts - 1)) {
    const int row = job >> run_shift;
    const int element = 4 * ((job - (row << run_shift)) * lanes + (lane & (lanes - 1)));
    const char *line = first + sizeof(f32) * row * covey_sums_pitch(part.to.v_dim);
    RowSums sums;
#pragma unroll 1
    for (int from = lane >> (5 - part_shift); from < parts && element < width;
         from += PARTS_AT_ONCE << part_shift) {
      /* No branch comes between the loads: past the last part, they read that one again. */
      RowSums others[PARTS_AT_ONCE];
#pragma unroll
      for (int at = 0; at < PARTS_AT_ONCE; ++at) {
        const int number = min(from + (at << part_shift), parts - 1);
        const uint32_t offset = number == 0 ? sizeof own->sums[0] : number * apart;
        others[at] = RowSums::read(reinterpret_cast<const f32 *>(line + offset), element);
      }
#pragma unroll
      for (int at = 1; at < PARTS_AT_ONCE; ++at) {
        if (from + (at << part_shift) >= parts) others[at] = {};
      }
      sums.merge(others);
    }
    if (lanes < 32) merge_lanes(sums, lanes);
    if (lane < lanes && element < width) sums.finish<Element>(part.to, row, element);
  }
}

template <class Element>
DEVICE void merge_parts(const covey_decode_plan &plan) {
  /* The decode kernel has waited for the stream, so the call's next kernel may start at once. */
  if (plan.is_brief) let_next_kernel_start();
  wait_for_previous_kernel();
  if (!plan.is_brief) let_next_kernel_start();
  const covey_block_scratch *own = in_global_memory(plan.scratch) + blockIdx.x;
  /* One load for all of it, where the compiler would put some off until they are needed. */
  __shared__ covey_decoded_part part;
  if (threadIdx.x < sizeof part / sizeof(uint4))
    reinterpret_cast<uint4 *>(&part)[threadIdx.x] =
        reinterpret_cast<const uint4 *>(&own->first)[threadIdx.x];
  __syncthreads();
  if (part.number == 0) return;

  if (part.parts <= 3) {
    merge_rows<Element, 3>(plan, part, own);
  } else {
    merge_rows<Element, 5>(plan, part, own);
  }
}

/* Its blocks must fit beside the decode kernel's, to be there when that ends. */
#define DEFINE_KERNEL(family, variant, threads, ...)                                               \
  extern "C" __global__ void __launch_bounds__(threads, 6)                                         \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ covey_decode_plan plan) {              \
    merge_parts<COVEY_ELEMENT>(plan);                                                              \
  }

COVEY_KERNELS(DEFINE_KERNEL)
