/* A block of any Hopper attention kernel: which warp does what. */
#pragma once

#include "kernels/attention/packing_check.cuh"
#include "kernels/attention/sm90_scheduler.cuh"

/* The spare warps call produce(shared, their number). For each tile, each consumer warp calls
 * consume(shared, ring, tile, record, band, that band's memory). */
template <class Element, class Shared, class Produce, class Consume>
DEVICE void run_block(const covey_attention_table &table, Produce produce, Consume consume) {
  static_assert(sizeof(Shared) <= Shared::SHAPE.shared_bytes && Shared::BANDS == 2);
  extern __shared__ __align__(1024) char attention_shared[];
  Shared &shared = *reinterpret_cast<Shared *>(attention_shared);
  const int warp = warp_index();
  if (warp == 0) shared.init();
  if (warp == 1) prefetch_packing(table.packing);
  if (warp == 2 && lane_index() < COVEY_ATTENTION_MAPS) {
    prefetch_tensor_map(map_of(table, covey_attention_record_at(&table, 0)->maps[lane_index()]));
  }
  __syncthreads();

  if (warp >= Shared::CONSUMER_WARPS) {
    if constexpr (Shared::OVERLAPS) shrink_registers<Shared::LOADER_REGISTERS>();
    if (warp == Shared::CONSUMER_WARPS) schedule(table, shared);
    if (Shared::HAS_PORTER && warp == Shared::CONSUMER_WARPS + 3 && elect_one_lane())
      port(table, shared);
    if (warp > Shared::CONSUMER_WARPS) produce(shared, warp - Shared::CONSUMER_WARPS - 1);
  } else {
    if constexpr (Shared::OVERLAPS) grow_registers<(504 - Shared::LOADER_REGISTERS) / 2>();
    if (table.packing.queries.ends) {
      static_assert(32 * Shared::CONSUMER_WARPS == CheckMeeting::CONSUMERS);
      begin_launch(table.follows);
      drop_cached_data(); /* The scheduler's guess may have cached earlier offsets. */
      const PackingCheck<Element, Shared::IS_FORWARD, Shared::PIECES> check = {table};
      if (!CheckMeeting::as_consumer(check, thread_index())) return;
    }
    typename Shared::KeyRing ring;
    for (uint32_t index = 0;; ++index) {
      const uint32_t buffer = index % Shared::BUFFERS;
      wait(&shared.rows_full[buffer], index / Shared::BUFFERS % 2);
      const covey_attention_tile &tile = shared.notices[index % Shared::NOTICES];
      if (warp_uniform(tile.sequence.queries) == 0) return;
      consume(shared, ring, tile,
              *covey_attention_record_at(&table, warp_uniform(tile.sequence.record)), warp / 4,
              shared.bands[buffer][warp / 4][0]);
      __syncwarp();
      release(&shared.out_full[buffer]);
    }
  }
}
