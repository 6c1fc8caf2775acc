/* How a helper's blocks share out its work: they take turns among the records. */
#pragma once

#include "kernels/attention/tile.cuh"
#include "kernels/common/launch_order.cuh"

DEVICE int own_record_number(const covey_attention_table &table) {
  return static_cast<int>(blockIdx.x % static_cast<uint32_t>(table.sequences));
}

DEVICE const covey_attention_record &own_record(const covey_attention_table &table) {
  return *covey_attention_record_at(&table, own_record_number(table));
}

/* Each team of THREADS threads calls work(job) for its share of the `jobs` of the block's record.
 */
template <int THREADS, class Work>
DEVICE void for_each_job(const covey_attention_table &table, int64_t jobs, Work work) {
  constexpr int64_t TEAMS = COVEY_HELPER_THREADS / THREADS;
  const auto records = static_cast<uint32_t>(table.sequences);
  begin_launch(table.follows);
#pragma unroll 1
  for (int64_t job = blockIdx.x / records * TEAMS + threadIdx.x / THREADS; job < jobs;
       job += gridDim.x / records * TEAMS)
    work(job);
  end_launch(table.follows);
}

/* Returns the last digit of `number` to that base, and leaves the others. */
DEVICE int take_digit(int64_t &number, int base) {
  const int64_t whole = number;
  number = whole >> 32 ? whole / base
                       : covey_quotient(static_cast<uint32_t>(whole), static_cast<uint32_t>(base));
  return static_cast<int>(whole - number * base);
}

struct BlockPlace {
  int member, head, row, column;
};

DEVICE BlockPlace block_at(covey_block_grid grid, int64_t job) {
  const int column = take_digit(job, grid.columns), row = take_digit(job, grid.rows);
  const int head = take_digit(job, grid.heads);
  return {static_cast<int>(job), head, row, column};
}
