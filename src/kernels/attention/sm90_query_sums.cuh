/* How the fused backward kernel adds up d_q beside d_k and d_v. */
#pragma once

#include "kernels/attention/sm90_band.cuh"

/* A step's part of d_q, slopes^T k, needs both bands' slopes. So they meet in shared memory, and
 * each warpgroup then takes one panel of k. It does so a step late, which lets the two run out of
 * step. */
template <class Element, class Shared>
struct QuerySums {
  static_assert(Shared::PANELS == Shared::BANDS && Shared::KEYS == COVEY_BAND_ROWS &&
                Shared::BUFFERS == 1);
  static constexpr int SUMS = PANEL_DIM / 2;
  Shared &shared;
  const covey_attention_tile &tile;
  const covey_backward_record &record;
  const int band;
  Ring<Shared::SLOPE_BUFFERS> &buffer; /* For the next step's slopes. */
  uint32_t &shared_steps;              /* So far, in all tiles. */
  int head = 0;
  /* The step that is owed. At first it is one without queries. */
  int owed_head = 0, owed_key = COVEY_ALL_KEYS;
  uint32_t owed_buffer = 0, latest_buffer = 0;

  DEVICE void wait_for_last_slopes() const { wait(&shared.slopes_full, (shared_steps - 1) % 2); }

  /* Whoever has shared the last step's slopes has finished with those of two steps before it. */
  DEVICE void share(const uint32_t (&slopes)[4][4]) {
    wait_for_last_slopes();
    latest_buffer = buffer.take().stage();
    stage_pairs<false>(slopes, shared_address(shared.slopes[latest_buffer][band]), warp_in_band());
    ptx::fence_proxy_async(ptx::space_shared); /* wgmma reads through the async proxy. */
    __syncwarp();
    release(&shared.slopes_full);
    ++shared_steps;
  }

  DEVICE void start(f32 *sums) const {
    const uint64_t a = wgmma_descriptor(shared_address(shared.slopes[owed_buffer]), 0);
    const uint64_t b = wgmma_descriptor(fresh(shared_address(shared.bands[0][0][0][band])), 0);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < 8; ++slice) {
      const int in_bands =
          slice / 4 * static_cast<int>(sizeof shared.bands[0][0]) / 16 + slice % 4 * LINE_BYTES;
      wgmma<Element, PANEL_DIM, false, false>(sums, a + slice * LINE_BYTES, b + in_bands,
                                              slice > 0);
    }
    wgmma_commit();
  }

  /* Adds the owed step's part to the sums in scratch, while PENDING later groups run on. */
  template <int PENDING>
  DEVICE void finish(f32 *sums) const {
    const int lane = lane_index(), pitch = covey_q_sums_pitch(record.first.dim);
    const int query = owed_key + 16 * warp_in_band() + lane / 4;
    const int64_t row = int64_t{owed_head} * record.first.keys + tile.sequence.first_key + query;
    f32 *to = record.q_sums + row * pitch + PANEL_DIM * band + lane % 4 * 4;
    const int queries_left = tile.keys.end - query;
    wgmma_wait<PENDING>();
    pin_registers<SUMS>(sums);
#pragma unroll
    for (int half = 0; half < 2; ++half, to += 8 * pitch) {
#pragma unroll
      for (int sixteen = 0; sixteen < 4; ++sixteen) {
        const f32 *from = sums + 8 * sixteen + 2 * half;
        add_to_global_if(8 * half < queries_left && PANEL_DIM * band + 16 * sixteen < pitch,
                         to + 16 * sixteen, {from[0], from[1], from[4], from[5]});
      }
    }
  }

  DEVICE void owe(int key) { owed_head = head, owed_key = key, owed_buffer = latest_buffer; }
};

/* In place of QuerySums. */
struct NothingMore {
  static constexpr int SUMS = 1;
  template <class Slopes>
  DEVICE void share(const Slopes & /* slopes */) const {}
  DEVICE void start(f32 * /* sums */) const {}
  template <int PENDING>
  DEVICE void finish(f32 * /* sums */) const {}
  DEVICE void owe(int /* key */) const {}
};

/* What a consumer warp keeps from tile to tile, where it adds up d_q too. */
template <class Shared>
struct SlopeCounts {
  Ring<Shared::SLOPE_BUFFERS> buffer;
  uint32_t steps = 0;
};
