/* The Hopper attention kernel: f16 and bf16 that TMA can load.
 *
 * A block is persistent. Each of its two consumer warpgroups takes one band of a tile through the
 * tile's keys: scores = Q K^T, weights = their softmax so far, sums += weights V. */
#pragma once

#include "kernels/attention/hopper_loads.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/list.h"
#include "kernels/wgmma.cuh"

/* Named barriers, one of each for each warpgroup. */
constexpr int GROUP_BARRIER = 1, TURN_BARRIER = 3;

DEVICE int warp_in_band() { return static_cast<int>(thread_index() / 32 % 4); }

/* A warpgroup's work on one band. */
template <class Element, class Shared>
struct Band {
  static constexpr int SCORES = Shared::KEYS / 2, SUMS = Shared::DIM / 2;
  using KeyRing = Ring<Shared::STAGES>;

  Shared &shared;
  const int band;
  char *const rows; /* Q, and then the output. */
  const RowMasks masks;
  const f32 log2_factor, cap_scale; /* The second is 0 without a softcap. */
  Softmax<f32> softmax = {};
  f32 sums[SUMS] = {};

  DEVICE void start_scores(f32 *scores, KeyRing ring) const {
    const uint64_t q = wgmma_descriptor(shared_address(rows), 0);
    const uint64_t k = wgmma_descriptor(shared_address(shared.k[ring.stage()]), 0);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < Shared::DIM / 16; ++slice) {
      /* Descriptors count 16 bytes. */
      const int panel = slice / 4 * LINE_BYTES / 16, in_line = slice % 4 * 2;
      wgmma<Element, Shared::KEYS, true, true>(scores, q + (panel * COVEY_BAND_ROWS + in_line),
                                               k + (panel * Shared::KEYS + in_line), slice > 0);
    }
    wgmma_commit();
  }

  DEVICE void start_sums(uint32_t (&weights)[SCORES / 8][4], KeyRing ring) {
    const uint64_t v =
        wgmma_descriptor(shared_address(shared.v[ring.stage()]), Shared::KEYS * LINE_BYTES);
    wait(&shared.v_ring.full[ring.stage()], ring.phase());
    pin_registers<SUMS>(sums);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < SCORES / 8; ++slice)
      wgmma_from_registers<Element, Shared::DIM>(sums, weights[slice], v + slice * LINE_BYTES);
    wgmma_commit();
  }

  template <int PENDING>
  DEVICE void finish_scores(f32 *scores, KeyRing ring, int key) {
    wgmma_wait<PENDING>();
    pin_registers<SCORES>(scores);
    release(&shared.k_ring.empty[ring.stage()]);
    if (cap_scale != 0) {
#pragma unroll
      for (int at = 0; at < SCORES; ++at) scores[at] = rough_tanh(scores[at] * cap_scale);
    }
    masks.hide<SCORES>(scores, key);
    softmax.weigh<SCORES, true>(scores, log2_factor);
  }

  DEVICE void finish_sums(KeyRing ring) {
    wgmma_wait<0>();
    pin_registers<SUMS>(sums);
    release(&shared.v_ring.empty[ring.stage()]);
  }

  DEVICE void wait_for_k(KeyRing ring) const {
    wait(&shared.k_ring.full[ring.stage()], ring.phase());
  }

  /* One step after the other, where other warpgroups fill the gaps. */
  DEVICE void step(KeyRing ring, int key) {
    f32 scores[SCORES];
    uint32_t weights[SCORES / 8][4];
    wait_for_k(ring);
    start_scores(scores, ring);
    finish_scores<0>(scores, ring, key);
    softmax.shrink_sums<SUMS>(sums);
    round_weights<Element, SCORES>(scores, weights);
    start_sums(weights, ring);
    finish_sums(ring);
  }

  /* A step's softmax runs beside the last step's second product. If both warpgroups have a band,
   * they also take turns to start their products, so that one's softmax meets the other's products.
   */
  DEVICE void overlapped_steps(KeyRing ring, int steps, int key, bool takes_turns) {
    f32 scores[SCORES];
    uint32_t weights[SCORES / 8][4];
    wait_for_k(ring);
    start_scores(scores, ring);
    finish_scores<0>(scores, ring, key);
    round_weights<Element, SCORES>(scores, weights);
#pragma unroll 1
    for (; --steps > 0; ++ring.count) {
      const KeyRing next = {ring.count + 1};
      wait_for_k(next);
      if (takes_turns) sync_threads<256>(TURN_BARRIER + band);
      start_scores(scores, next);
      start_sums(weights, ring);
      if (takes_turns) arrive_threads<256>(TURN_BARRIER + 1 - band);
      finish_scores<1>(scores, next, key -= Shared::KEYS);
      pin_registers<SCORES>(scores); /* Or the exponentials may sink below the wait. */
      finish_sums(ring);
      round_weights<Element, SCORES>(scores, weights);
      softmax.shrink_sums<SUMS>(sums);
    }
    start_sums(weights, ring);
    finish_sums(ring);
  }

  /* For keys that none of the band's rows sees. */
  DEVICE void skip(KeyRing &ring, uint32_t until) const {
#pragma unroll 1
    for (; ring.count != until; ++ring.count) {
      wait_for_k(ring);
      wait(&shared.v_ring.full[ring.stage()], ring.phase());
      __syncwarp(); /* No lane may still wait for this phase when the stage is filled again. */
      release(&shared.k_ring.empty[ring.stage()]);
      release(&shared.v_ring.empty[ring.stage()]);
    }
  }

  /* Brings all parts to the same largest scores, and adds them up. True in the block that ends up
   * with the whole. */
  DEVICE bool merge_parts(uint32_t parts, bool has_rows) {
    shared.largest[thread_index()] = {softmax.largest[0], softmax.largest[1]};
    sync_cluster();
    float2 peak = shared.largest[thread_index()];
#pragma unroll 1
    for (uint32_t part = 0; part < parts; ++part) {
      const float2 other =
          *static_cast<float2 *>(__cluster_map_shared_rank(&shared.largest[thread_index()], part));
      peak = {fmax(peak.x, other.x), fmax(peak.y, other.y)};
    }
    softmax.raise_largest(0, peak.x, log2_factor);
    softmax.raise_largest(1, peak.y, log2_factor);
    softmax.shrink_sums<SUMS>(sums);
    f32 all[4 + SUMS] = {softmax.total[0], softmax.total[1]};
#pragma unroll
    for (int at = 0; at < SUMS; ++at) all[4 + at] = sums[at];
    static_assert(sizeof all * 32 * Shared::CONSUMER_WARPS <=
                  sizeof shared.k + sizeof shared.v +
                      (Shared::DIM == 256 ? sizeof shared.bands : 0));
    const bool has_whole = add_k_parts<4 + SUMS, 32 * Shared::CONSUMER_WARPS>(
        all, has_rows ? 4 + SUMS : 0, parts, &shared, thread_index());
    softmax.total[0] = all[0];
    softmax.total[1] = all[1];
#pragma unroll
    for (int at = 0; at < SUMS; ++at) sums[at] = all[4 + at];
    if (Shared::DIM == 256)
      sync_threads<256>(0); /* The output overwrites some of what was added. */
    return has_whole;
  }

  DEVICE void stage_output() {
    softmax.normalise<SUMS>(sums);
    sync_threads<128>(GROUP_BARRIER + band); /* All four warps have finished with Q. */
#pragma unroll
    for (int panel = 0; panel < Shared::PANELS; ++panel) {
      uint32_t pairs[4][4];
      round_weights<Element, 32>(sums + 32 * panel, pairs);
      stage_pairs<false>(pairs, shared_address(rows) + panel * COVEY_BAND_ROWS * LINE_BYTES,
                         warp_in_band());
    }
    ptx::fence_proxy_async(ptx::space_shared); /* TMA reads through the async proxy. */
  }
};

/* A part of the tile's keys. */
DEVICE covey_key_range keys_of_band(const covey_attention_table &table,
                                    const covey_attention_record &record,
                                    const covey_attention_tile &tile, int band) {
  const covey_key_range keys = covey_keys_of_tokens(
      table.mask, tile.sequence, tile.token + band * record.band_tokens, record.band_tokens);
  const int first = min(max(keys.first, tile.keys.first), tile.keys.end);
  return {first, max(min(keys.end, tile.keys.end), first)};
}

/* It reads the tile again, so that nothing of it takes registers through the steps. */
template <class Band>
DEVICE void finish_band(const covey_attention_table &table, const covey_attention_tile &tile,
                        Band &work) {
  const covey_attention_record &record = record_of(table, tile.sequence);
  const bool has_rows = work.band < warp_uniform(bands_of(record, tile));
  const bool has_whole = table.key_parts == 1 || work.merge_parts(table.key_parts, has_rows);
  if (!has_whole || !has_rows) return;
  work.stage_output();
  work.softmax.store_lse(record, tile, work.band, 16 * warp_in_band(),
                         work.log2_factor * f32(1 / COVEY_LOG2_E));
}

template <class Element, class Shared>
DEVICE void consume(const covey_attention_table &table, Shared &shared, int band) {
  constexpr bool OVERLAPS = Shared::SHAPE.blocks_per_multiprocessor == 1;
  if (OVERLAPS && band == 1) arrive_threads<256>(TURN_BARRIER); /* The first turn is band 0's. */
  Ring<Shared::STAGES> ring;
  for (uint32_t index = 0;; ++index) {
    const uint32_t buffer = index % Shared::BUFFERS;
    wait(&shared.q_full[buffer], index / Shared::BUFFERS % 2);
    const covey_attention_tile &tile = shared.notices[index % Shared::NOTICES];
    if (warp_uniform(tile.sequence.queries) == 0) return;
    const covey_attention_record &record =
        covey_attention_records(&table)[warp_uniform(tile.sequence.record)];
    const int steps = warp_uniform(Shared::steps_of(tile)),
              bands = warp_uniform(bands_of(record, tile));
    Band<Element, Shared> work = {shared,
                                  band,
                                  shared.bands[buffer][band][0],
                                  RowMasks(table.mask, record, tile, band, 16 * warp_in_band()),
                                  record.log2_factor,
                                  record.cap_scale};
    const uint32_t tile_end = ring.count + steps;
    if (band < bands) {
      /* Warpgroups that take turns must take the same steps. Others skip what their band lacks. */
      const covey_key_range seen = OVERLAPS ? tile.keys : keys_of_band(table, record, tile, band);
      const int first = warp_uniform((seen.first - tile.keys.first) / Shared::KEYS);
      const int end =
          OVERLAPS ? steps
                   : warp_uniform((seen.end - tile.keys.first + Shared::KEYS - 1) / Shared::KEYS);
      int key = warp_uniform(tile.keys.first) + (end - 1) * Shared::KEYS;
      if constexpr (OVERLAPS) {
        work.overlapped_steps(ring, steps, key, bands > 1);
        ring.count = tile_end;
      } else {
        work.skip(ring, tile_end - end);
#pragma unroll 1
        for (; ring.count != tile_end - first; ++ring.count, key -= Shared::KEYS)
          work.step(ring, key);
      }
    }
    work.skip(ring, tile_end);
    finish_band(table, tile, work);
    __syncwarp();
    release(&shared.out_full[buffer]);
  }
}

template <class Element, covey_attention_kernel KERNEL>
DEVICE void run_hopper_attention(const covey_attention_table &table) {
  using Shared = HopperShared<KERNEL>;
  constexpr bool MOVES_REGISTERS = Shared::SHAPE.blocks_per_multiprocessor == 1;
  static_assert(sizeof(Shared) <= Shared::SHAPE.shared_bytes && Shared::BANDS == 2);
  extern __shared__ __align__(1024) char attention_shared[];
  Shared &shared = *reinterpret_cast<Shared *>(attention_shared);
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.init();
  if (warp == 1) prefetch_packing(table.packing);
  if (warp == 2 && lane_index() < COVEY_ATTENTION_MAPS) {
    prefetch_tensor_map(map_of(table, covey_attention_records(&table)->maps[lane_index()]));
  }
  __syncthreads();

  if (warp >= Shared::CONSUMER_WARPS) {
    if constexpr (MOVES_REGISTERS) shrink_registers<56>();
    if (warp == Shared::CONSUMER_WARPS) schedule(table, shared);
    if (warp == Shared::CONSUMER_WARPS + 1 && elect_one_lane()) produce(table, shared);
  } else {
    if constexpr (MOVES_REGISTERS) grow_registers<224>();
    consume<Element>(table, shared, warp / 4);
  }
}

#define COVEY_DEFINE_HOPPER_ATTENTION(element, dim, size)                                          \
  extern "C" __global__ void __launch_bounds__(                                                    \
      HopperShared<COVEY_HOPPER_##dim>::SHAPE.threads,                                             \
      HopperShared<COVEY_HOPPER_##dim>::SHAPE.blocks_per_multiprocessor)                           \
      covey_attention_hopper_##dim##_##element##_##size(                                           \
          const __grid_constant__ AttentionParameter_##size parameter) {                           \
    run_hopper_attention<element, COVEY_HOPPER_##dim>(parameter.table);                            \
  }
