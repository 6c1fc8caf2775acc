/* The Hopper attention kernel: f16 and bf16 that TMA can load.
 *
 * A block is persistent. Each of its two consumer warpgroups takes one band of a tile through the
 * tile's keys: scores = Q K^T, weights = their softmax so far, sums += weights V. */
#pragma once

#include "kernels/attention/hopper_loads.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/list.h"
#include "kernels/wgmma.cuh"

DEVICE int warp_in_band() { return static_cast<int>(thread_index() / 32 % 4); }

/* A warpgroup's work on one band. */
template <class Element, class Shared>
struct Band {
  static constexpr int SCORES = Shared::KEYS / 2, SUMS = Shared::DIM / 2;
  /* Where it fits in registers, Q need not be read from shared memory at each step. */
  static constexpr bool HOLDS_Q = Shared::DIM == 128;
  /* Whether the softmax takes its short cut, which needs registers for scores and weights at once.
   */
  static constexpr bool LOWERS = Shared::DIM == 128;
  using KeyRing = Ring<Shared::STAGES>;
  using Weights = uint32_t[SCORES / 8][4];

  Shared &shared;
  const int band;
  char *const rows; /* Q, and then the output. */
  const RowMasks masks;
  const f32 log2_factor, cap_scale; /* The second is 0 without a softcap. */
  Softmax<f32> softmax = {};
  f32 sums[SUMS] = {};

  uint32_t q[HOLDS_Q ? Shared::DIM / 16 : 1][4] = {};

  /* The short cut has scores scaled before the softmax sees them. */
  DEVICE f32 softmax_factor() const { return LOWERS ? 1 : log2_factor; }

  DEVICE KeyRing next_stage(KeyRing &ring) const {
    wait(&shared.full[ring.stage()], ring.phase());
    return ring.take();
  }

  /* Spare rows, which TMA leaves as they were, become zeros: the short cut is a warp's choice. */
  DEVICE void read_q() {
    const int lane = lane_index();
    const int rows_left = masks.record.pack * masks.record.band_tokens - masks.top - lane / 4;
    const uint32_t line = shared_address(rows) + (16 * warp_in_band() + lane % 16) * LINE_BYTES;
#pragma unroll
    for (int slice = 0; slice < Shared::DIM / 16; ++slice) {
      const int chunk = slice % 4 * 2 + lane / 16;
      load_matrices<false>(q[slice], line + slice / 4 * COVEY_BAND_ROWS * LINE_BYTES +
                                         (chunk ^ lane % 8) * 16);
#pragma unroll
      for (int at = 0; at < 4; ++at) q[slice][at] = at % 2 * 8 < rows_left ? q[slice][at] : 0;
    }
  }

  DEVICE void start_scores(f32 *scores, KeyRing stage) const {
    const uint64_t a = wgmma_descriptor(shared_address(rows), 0);
    const uint64_t k = wgmma_descriptor(shared_address(shared.stages[stage.stage()]), 0);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < Shared::DIM / 16; ++slice) {
      /* Descriptors count 16 bytes. */
      const int panel = slice / 4 * LINE_BYTES / 16, in_line = slice % 4 * 2;
      const uint64_t b = k + (panel * Shared::KEYS + in_line);
      if constexpr (HOLDS_Q) {
        wgmma_from_registers<Element, Shared::KEYS, true>(scores, q[slice], b, slice > 0);
      } else {
        wgmma<Element, Shared::KEYS, true, true>(scores, a + (panel * COVEY_BAND_ROWS + in_line), b,
                                                 slice > 0);
      }
    }
    wgmma_commit();
  }

  DEVICE void start_sums(const Weights &weights, KeyRing stage) {
    const uint64_t v =
        wgmma_descriptor(shared_address(shared.stages[stage.stage()]), Shared::KEYS * LINE_BYTES);
    pin_registers<SUMS>(sums);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < SCORES / 8; ++slice)
      wgmma_from_registers<Element, Shared::DIM, false>(sums, weights[slice],
                                                        v + slice * LINE_BYTES, true);
    wgmma_commit();
  }

  template <int PENDING>
  DEVICE void finish_scores(f32 *scores, KeyRing stage) {
    wgmma_wait<PENDING>();
    pin_registers<SCORES>(scores);
    release(&shared.empty[stage.stage()]);
    const bool caps = cap_scale != 0;
    const f32 lowering[2] = {softmax.lowering(0), softmax.lowering(1)};
    if constexpr (LOWERS) {
      const f32 factor = caps ? cap_scale : log2_factor;
      const f32 addends[2] = {caps ? 0 : -lowering[0], caps ? 0 : -lowering[1]};
#pragma unroll
      for (int at = 0; at < SCORES; ++at)
        scores[at] = fma(scores[at], factor, addends[half_of(at)]);
    }
    if (!caps) return;
#pragma unroll
    for (int at = 0; at < SCORES; ++at) {
      scores[at] = LOWERS ? fma(rough_tanh(scores[at]), log2_factor, -lowering[half_of(at)])
                          : rough_tanh(scores[at] * cap_scale);
    }
  }

  DEVICE void finish_sums(KeyRing stage) {
    wgmma_wait<0>();
    pin_registers<SUMS>(sums);
    release(&shared.empty[stage.stage()]);
  }

  DEVICE void weigh(f32 *scores, Weights &weights) {
    softmax.weigh<SCORES, !LOWERS>(scores, softmax_factor());
    round_weights<Element, SCORES>(scores, weights);
  }

  /* One step after the other, where other warpgroups fill the gaps. */
  DEVICE void step(KeyRing &ring, int key) {
    f32 scores[SCORES];
    Weights weights;
    const KeyRing k = next_stage(ring);
    start_scores(scores, k);
    finish_scores<0>(scores, k);
    masks.hide<SCORES>(scores, key);
    weigh(scores, weights);
    softmax.shrink_sums<SUMS>(sums);
    const KeyRing v = next_stage(ring);
    start_sums(weights, v);
    finish_sums(v);
  }

  /* A step's first product starts together with the last step's second. The other warpgroup's
   * products then run beside this one's softmax. */
  DEVICE void overlapped_steps(KeyRing &ring, int steps, int key) {
    f32 scores[SCORES];
    Weights weights;
    if constexpr (HOLDS_Q) read_q();
    KeyRing k = next_stage(ring);
    start_scores(scores, k);
    finish_scores<0>(scores, k);
    masks.hide<SCORES>(scores, key);
    weigh(scores, weights);
#pragma unroll 1
    while (--steps > 0) {
      k = next_stage(ring);
      start_scores(scores, k);
      const KeyRing v = next_stage(ring);
      start_sums(weights, v);
      finish_scores<1>(scores, k);
      finish_sums(v);
      /* Its branch also keeps ptxas from putting off V's release until after the exponentials. */
      masks.hide<SCORES>(scores, key -= Shared::KEYS);
      if (!LOWERS || !softmax.weigh_lowered<Element, SCORES>(scores, weights)) {
        weigh(scores, weights);
        softmax.shrink_sums<SUMS>(sums);
      }
    }
    const KeyRing v = next_stage(ring);
    start_sums(weights, v);
    finish_sums(v);
  }

  /* For keys that none of the band's rows sees. */
  DEVICE void skip(KeyRing &ring, int steps) const {
#pragma unroll 1
    for (int left = 2 * steps; left > 0; --left) {
      const KeyRing stage = next_stage(ring);
      __syncwarp(); /* No lane may still wait for this phase when the stage is filled again. */
      release(&shared.empty[stage.stage()]);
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
    softmax.raise_largest(0, peak.x, softmax_factor());
    softmax.raise_largest(1, peak.y, softmax_factor());
    softmax.shrink_sums<SUMS>(sums);
    f32 all[4 + SUMS] = {softmax.total[0], softmax.total[1]};
#pragma unroll
    for (int at = 0; at < SUMS; ++at) all[4 + at] = sums[at];
    static_assert(sizeof all * 32 * Shared::CONSUMER_WARPS <= sizeof shared.stages);
    const bool has_whole = add_k_parts<4 + SUMS, 32 * Shared::CONSUMER_WARPS>(
        all, has_rows ? 4 + SUMS : 0, parts, shared.stages, thread_index());
    softmax.total[0] = all[0];
    softmax.total[1] = all[1];
#pragma unroll
    for (int at = 0; at < SUMS; ++at) sums[at] = all[4 + at];
    return has_whole;
  }

  DEVICE void stage_output() {
    softmax.normalise<SUMS>(sums);
    if (!HOLDS_Q) sync_threads<128>(1 + band); /* All four warps have finished with Q. */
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
                         work.softmax_factor() * f32(1 / COVEY_LOG2_E));
}

template <class Element, class Shared>
DEVICE void consume(const covey_attention_table &table, Shared &shared, int band) {
  constexpr bool OVERLAPS = Shared::OVERLAPS;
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
    Band<Element, Shared> work = {
        shared,
        band,
        shared.bands[buffer][band][0],
        {table.mask, record, tile, band, warp_uniform(16 * warp_in_band())},
        record.log2_factor,
        record.cap_scale};
    if (band >= bands) {
      work.skip(ring, steps);
    } else if constexpr (OVERLAPS) {
      work.overlapped_steps(ring, steps,
                            warp_uniform(tile.keys.first) + (steps - 1) * Shared::KEYS);
    } else {
      const covey_key_range seen = keys_of_band(table, record, tile, band);
      const int first = warp_uniform((seen.first - tile.keys.first) / Shared::KEYS);
      const int end = warp_uniform((seen.end - tile.keys.first + Shared::KEYS - 1) / Shared::KEYS);
      int key = warp_uniform(tile.keys.first) + (end - 1) * Shared::KEYS;
      work.skip(ring, steps - end);
#pragma unroll 1
      for (int step = end; step > first; --step, key -= Shared::KEYS) work.step(ring, key);
      work.skip(ring, first);
    }
    finish_band(table, tile, work);
    __syncwarp();
    release(&shared.out_full[buffer]);
  }
}

template <class Element, covey_attention_kernel KERNEL>
DEVICE void run_hopper_attention(const covey_attention_table &table) {
  using Shared = HopperShared<KERNEL>;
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
    if constexpr (Shared::OVERLAPS) shrink_registers<56>();
    if (warp == Shared::CONSUMER_WARPS) schedule(table, shared);
    if (warp == Shared::CONSUMER_WARPS + 1 && elect_one_lane()) produce(table, shared);
  } else {
    if constexpr (Shared::OVERLAPS) grow_registers<224>();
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
