/* Adds up the parts of a device table's split products. The host cannot know whether there are any,
 * and a launch for them would slow every other table down.
 *
 * A tile's parts are the leaves of a tree. Whoever brings a node's last child adds up its children,
 * in their order, and puts the total in the first one's place. So nobody waits, and the bits do not
 * depend on who is last. */
#pragma once

#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/generic_tile.cuh"
#include "kernels/gemm/table_source.cuh"

/* A block, or one warp. */
struct Adders {
  bool are_a_warp;

  DEVICE uint32_t count() const { return are_a_warp ? 32 : COVEY_GENERIC_THREADS; }
  DEVICE uint32_t thread() const { return thread_index() & (count() - 1); }

  DEVICE bool any(bool is_true) const {
    return are_a_warp ? __any_sync(ALL_LANES, is_true) : __syncthreads_or(is_true);
  }

  DEVICE bool arrive_last(uint32_t *arrivals, uint32_t expected) const {
    __threadfence(); /* Each thread's sums are visible before their arrival is. */
    if (are_a_warp) {
      __syncwarp();
    } else {
      __syncthreads();
    }
    bool is_last = false;
    if (thread() == 0) {
      is_last = atomicAdd(arrivals, 1) == expected - 1;
      __threadfence(); /* The others' sums are read after their arrivals. */
    }
    is_last = any(is_last);
    __syncwarp(); /* A warp's vote orders no memory. */
    return is_last;
  }
};

/* `children` matrices of sums, `apart` elements from one to the next. */
template <class Accum>
struct Node {
  Accum *first;
  uint32_t children, apart;

  /* Past L1, which other multiprocessors' stores do not reach. */
  DEVICE void load(uint32_t element, Accum (&values)[COVEY_TREE_WIDTH]) const {
#pragma unroll
    for (uint32_t child = 0; child < COVEY_TREE_WIDTH; ++child)
      values[child] = child < children ? __ldcg(first + (child * apart + element)) : 0;
  }
};

/* Calls `use` with the row, column and total of each of the tile's elements. */
template <class Accum, class Use>
DEVICE void add_children(const Node<Accum> &node, const covey_extent &tile, uint32_t n,
                         Adders adders, Use use) {
  constexpr int AT_ONCE = 8 / sizeof(Accum);
  const uint32_t cols = tile.cols, elements = tile.rows * cols;
#pragma unroll 1
  for (uint32_t round = 0; round < elements; round += AT_ONCE * adders.count()) {
    const uint32_t first = round + adders.thread(); /* Lanes stay together: see faults.cuh. */
    Accum values[AT_ONCE][COVEY_TREE_WIDTH];
    uint32_t rows[AT_ONCE], columns[AT_ONCE];
#pragma unroll
    for (int at = 0; at < AT_ONCE; ++at) {
      const uint32_t own = min(first + at * adders.count(), elements - 1);
      rows[at] = static_cast<uint32_t>(tile.row) + own / cols;
      columns[at] = static_cast<uint32_t>(tile.col) + own % cols;
      node.load(rows[at] * n + columns[at], values[at]);
    }
#pragma unroll
    for (int at = 0; at < AT_ONCE; ++at) {
#pragma unroll
      for (int child = COVEY_TREE_WIDTH - 1; child > 0; --child) /* In pairs, as in a heap. */
        values[at][(child - 1) / 2] += values[at][child];
      if (first + at * adders.count() < elements) use(rows[at], columns[at], values[at][0]);
    }
  }
}

/* All threads that worked on a job call this when they have stored its sums. */
template <class Accum>
DEVICE void add_on_arrival(const TableJob<true> &job) {
  const covey_split split = covey_split_of(job.record);
  if (split.parts == 1) return;
  const covey_product sizes = covey_unpack_record(job.record);
  const auto n = static_cast<uint32_t>(sizes.n), elements = static_cast<uint32_t>(sizes.m) * n;
  const covey_job_place place = covey_place_of_job(job.record, job.shape(), split.parts, job.job);
  const covey_extent tile = generic_extent(job);
  const Adders adders = {job.shape() == COVEY_GENERIC_32X32};
  Accum *sums = reinterpret_cast<Accum *>(job.scratch + split.at);
  uint32_t *arrivals = reinterpret_cast<uint32_t *>(sums + elements * split.parts) +
                       place.job * covey_tree_nodes(split.parts);

#pragma unroll 1
  for (uint32_t own = place.part, count = split.parts, apart = elements;;
       apart *= COVEY_TREE_WIDTH) {
    const uint32_t first = own / COVEY_TREE_WIDTH * COVEY_TREE_WIDTH;
    const Node<Accum> node = {sums + first * apart, min(count - first, uint32_t{COVEY_TREE_WIDTH}),
                              apart};
    own /= COVEY_TREE_WIDTH;
    count = covey_parents_of(count);
    if (!adders.arrive_last(arrivals + own, node.children)) return;
    add_children(node, tile, n, adders, [&](uint32_t row, uint32_t col, Accum total) {
      if (count > 1) {
        node.first[row * n + col] = total;
      } else {
        finish_elements<Accum, 1>(
            covey_unpack_record(job.record),
            {COVEY_DTYPE_DEFAULT, job.table->out_dtype, job.table->bias_dtype}, row, col, {total});
      }
    });
    if (count == 1) return;
    arrivals += count;
  }
}
