/* How the fused kernel of the backward pass adds up d_q beside d_k and d_v.
 *
 * A step's part of d_q, slopes^T k, needs both bands' slopes. So they meet in shared memory, and
 * each warpgroup then takes half of the part. It does so a step late, which lets the two run out of
 * step. A spare warp has TMA add the halves to the sums in scratch: the consumers would lose a
 * sixth of their time to that. */
#pragma once

#include "kernels/attention/sm90.cuh"

/* A warpgroup's half of a step's part: 64 queries by WIDTH. */
template <class Shared>
struct QueryHalf {
  static constexpr bool HALVES_QUERIES = Shared::KEYS == 2 * COVEY_BAND_ROWS;
  static constexpr int WIDTH = HALVES_QUERIES ? Shared::DIM : Shared::DIM / 2;
  static_assert(WIDTH <= PANEL_DIM && (HALVES_QUERIES || Shared::KEYS == COVEY_BAND_ROWS));
  static constexpr int THREADS = 128 + 32; /* At its named barriers: a warpgroup, and the adder. */
  static constexpr int FREE = FIRST_SPARE_BARRIER, FULL = FREE + Shared::BANDS;
};

/* By the spare warp. A tile's first half from each warpgroup belongs to no step. */
template <class Shared>
DEVICE void add_query_sums(const covey_attention_table &table, Shared &shared) {
  using Half = QueryHalf<Shared>;
  for (int band = 0; band < Shared::BANDS; ++band) arrive_at<Half::THREADS>(Half::FREE + band);
  for (uint32_t index = 0; const covey_attention_tile *tile = posted_tile(shared, index); ++index) {
    wait_for_map(shared, index);
    const typename Shared::Map map = shared.map_of(*tile);
    const TileKeys::Span columns = TileKeys{*tile}.span();
    const int steps = Shared::steps_of(*tile);
    const covey_backward_record &record = operands_of(table, tile->sequence).backward();
    const int sixteens = covey_q_sums_pitch(record.first.dim) / 16;
    const auto add_halves = [&](int64_t head, int query) {
#pragma unroll 1
      for (int band = 0; band < Shared::BANDS; ++band) {
        const int own = query + (Half::HALVES_QUERIES ? COVEY_BAND_ROWS * band : 0);
        const int queries = min(columns.count - own, int{COVEY_BAND_ROWS});
        const int first = Half::HALVES_QUERIES ? 0 : Half::WIDTH / 16 * band;
        sync_threads<Half::THREADS>(Half::FULL + band);
        if (queries > 0 && elect_one_lane()) {
          ptx::fence_proxy_async(ptx::space_shared); /* TMA reads through the async proxy. */
#pragma unroll 1
          for (int at = 0; at < min(Half::WIDTH / 16, sixteens - first); ++at) {
            ptx::cp_reduce_async_bulk(
                ptx::space_global, ptx::space_shared, ptx::op_add,
                covey_q_sums_at(&record, record.first.keys, head, first + at, columns.first + own),
                &shared.q_sums[band][at][0].x, queries * 16 * sizeof(f32));
          }
          ptx::cp_async_bulk_commit_group();
          wait_for_stored_boxes<0>();
        }
        __syncwarp();
        arrive_at<Half::THREADS>(Half::FREE + band);
      }
    };
    bool has_begun = false;
    for_column_heads<Shared>(table, *tile, [&](Operands operands, int head) {
      if (!has_begun) add_halves(0, columns.count);
      has_begun = true;
#pragma unroll 1
      for (int step = 0; (step = map.next(step)) < steps; ++step)
        add_halves(operands.scratch_head(head), step * Shared::KEYS);
    });
  }
}

/* A consumer warp's part in it. */
template <class Element, class Shared>
struct QuerySums {
  using Half = QueryHalf<Shared>;
  static constexpr int ACCUMS = Half::WIDTH / 2;
  Shared &shared;
  const int band;
  const BandPanel *const keys; /* The first band's. */
  uint32_t &steps;             /* Whose slopes it has shared, in all tiles. */

  /* On the last step's slopes. */
  DEVICE void start(f32 *accum) const {
    constexpr int HALF_BYTES =
        Half::HALVES_QUERIES ? 0 : (Shared::PANELS == 2 ? sizeof(BandPanel) : 2 * Half::WIDTH);
    const uint32_t last = (steps - 1) % 2;
    const uint64_t a =
        wgmma_descriptor(shared_address(shared.slopes[last][Half::HALVES_QUERIES ? band : 0]), 0);
    const uint64_t b = wgmma_descriptor(opaque(shared_address(keys) + band * HALF_BYTES), 0);
    wait(&shared.slopes_full, last);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < 8; ++slice) {
      const int in_bands =
          slice / 4 * static_cast<int>(sizeof shared.bands[0][0]) / 16 + slice % 4 * LINE_BYTES;
      wgmma<Element, Half::WIDTH, false, false>(accum, a + slice * LINE_BYTES, b + in_bands,
                                                slice > 0);
    }
    wgmma_commit();
  }

  /* After `start`: whoever has announced the last step's slopes has finished with this buffer. */
  DEVICE void share(const uint32_t (&slopes)[Shared::KEYS / 16][4]) const {
#pragma unroll
    for (int panel = 0; panel < panels_of(Shared::KEYS); ++panel)
      stage_pairs<false>(reinterpret_cast<const uint32_t (&)[4][4]>(slopes[4 * panel]),
                         shared_address(shared.slopes[steps % 2][panel][band]), warp_in_band());
  }

  /* While one later group of products runs on. */
  DEVICE void finish(f32 *accum) const {
    ptx::fence_proxy_async(ptx::space_shared); /* wgmma reads the slopes through the async proxy. */
    wgmma_wait<1>();
    __syncwarp();
    release(&shared.slopes_full);
    ++steps;
    hand_over(accum);
  }

  /* After a tile's steps. */
  DEVICE void add_last() const {
    f32 accum[ACCUMS];
    start(accum);
    wgmma_wait<0>();
    hand_over(accum);
  }

private:
  DEVICE void hand_over(f32 *accum) const {
    pin_registers<ACCUMS>(accum);
    sync_threads<Half::THREADS>(Half::FREE + band);
#pragma unroll
    for (int at = 0; at < ACCUMS; at += 4) {
      const f32 *from = accum + at / 8 * 8 + at % 8 / 2;
      shared.q_sums[band][at / 8][64 * warp_in_band() + 8 * (at % 8) + lane_index()] = {
          from[0], from[1], from[4], from[5]};
    }
    arrive_at<Half::THREADS>(Half::FULL + band);
  }
};

/* In place of QuerySums. */
struct NothingMore {
  static constexpr int ACCUMS = 1;
  DEVICE void start(f32 * /* accum */) const {}
  template <class Slopes>
  DEVICE void share(const Slopes & /* slopes */) const {}
  DEVICE void finish(f32 * /* accum */) const {}
};
