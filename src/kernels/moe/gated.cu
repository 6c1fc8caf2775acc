/* The sm90 kernel as moe's first product: it gathers the tokens as it loads them, and
 * has the gated activation in its epilogue.
 *
 * As in any ragged product, the weights are wgmma's A and the tokens its N. A tensor map lays the
 * weights' rows out as 8 gates, their 8 ups, and so on. Each thread then holds the gate and the up
 * of the same outputs, and a warpgroup's 64 rows give 32 columns of D. */

#include "kernels/common/image.cuh"
#include "kernels/common/offsets.cuh"
#include "kernels/gemm/sm90.cuh"
#include "kernels/moe/common.cuh"
#include "moe/schedule.h"

/* The two warps that gather the tokens into the stages, which TMA cannot do. Eight
 * lanes copy a token's line, and each thread has a part in every eighth line of a tile. */
struct TokenLoader {
  static constexpr int LINES = B_BOXES * BOX / 8; /* Of each thread. */
  const covey_gated_launch &launch;
  Shared &shared;
  const int first_line, piece;

  /* The eight lanes share out looking up their lines' choices. */
  struct Tile {
    int k, lines;
    uint32_t choices[LINES / 8];
  };

  DEVICE Tile take(uint32_t number) const {
    wait(&shared.posted, number % 2);
    const Sm90Input &input = shared.notices[number % NOTICES].input;
    Tile tile = {input.k, input.k > 0 ? input.b.length : 0, {}};
    const int end = input.b.outer[1]; /* As for a clipping map. */
    ptx::mbarrier_arrive(&shared.taken);
#pragma unroll
    for (int at = 0; at < LINES / 8; ++at) {
      const int line = 8 * (8 * at + piece) + first_line;
      if (line < tile.lines) tile.choices[at] = launch.order[end - tile.lines + line];
    }
    return tile;
  }

  /* In 16s of bytes. */
  DEVICE void find_offsets(const Tile &tile, uint32_t (&offsets)[LINES]) const {
#pragma unroll
    for (int at = 0; at < LINES / 8; ++at) {
      const uint32_t own = tile.choices[at] / launch.top_k * launch.token_pitch;
#pragma unroll
      for (int lane = 0; lane < 8; ++lane)
        offsets[8 * at + lane] = __shfl_sync(ALL_LANES, own, lane, 8);
    }
  }

  DEVICE void load_step(const Tile &tile, const uint32_t (&offsets)[LINES], int k,
                        StageRing stage) const {
    const char *from = static_cast<const char *>(launch.hidden) + 2 * k + 16 * piece;
    const uint32_t to = shared_address(shared.stages[stage.stage()][A_BOXES]) + 128 * first_line +
                        16 * (piece ^ first_line);
    const int lines = k + 8 * piece < tile.k ? tile.lines - first_line : 0; /* Zeros follow. */
    wait_until_empty(shared, stage);
#pragma unroll
    for (int at = 0; at < LINES; ++at) {
      if (at % 4 == 0 && 8 * at >= tile.lines) break;
      uint64_t address; /* In C++, the offsets would be kept in 64 bits. */
      asm volatile("mad.wide.u32 %0, %1, 16, %2;" : "=l"(address) : "r"(offsets[at]), "l"(from));
      /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
      copy_async_if<16>(8 * at < lines, to + 1024 * at, reinterpret_cast<void *>(address));
    }
    ptx::cp_async_mbarrier_arrive_noinc(&shared.full[stage.stage()]);
  }

  /* The next tile's choices are asked for once the stages are full, and arrive during this one. */
  DEVICE void run() const {
    StageRing ring;
    Tile next = take(0);
    for (uint32_t tiles = 1; next.k > 0; ++tiles) {
      const Tile tile = next;
      uint32_t offsets[LINES];
      find_offsets(tile, offsets);
      int k = 0;
#pragma unroll 1
      for (; k < min(tile.k, STAGES * BOX); k += BOX) load_step(tile, offsets, k, ring.take());
      next = take(tiles);
#pragma unroll 1
      for (; k < tile.k; k += BOX) load_step(tile, offsets, k, ring.take());
    }
    commit_copies();
    wait_for_copies<0>(); /* This thread must outlive its copies. */
    wait_until_empty(shared, ring);
    ptx::mbarrier_arrive(&shared.full[ring.stage()]);
  }
};

template <class Element>
struct GatedSource : RaggedSource<true, false, sizeof(Element)> {
  static constexpr bool IS_GATED = true;
  const covey_gated_launch &gated;

  DEVICE explicit GatedSource(const covey_gated_launch &parameter)
      : RaggedSource<true, false, sizeof(Element)>(parameter.ragged), gated(parameter) {}

  DEVICE uint32_t split_k() const { return 1; }
  DEVICE bool trims_k() const { return false; }

  /* The forward pass's own routing has no bad offsets. */
  DEVICE bool consumers_check_offsets(uint32_t /* thread */) const { return true; }
  DEVICE bool offsets_passed() const { return true; }

  DEVICE void prefetch() const {
    prefetch_offsets(gated.ragged.product.offsets, 16 * lane_index());
    if (lane_index() < 2)
      prefetch_tensor_map(lane_index() ? gated.ragged.d_map : gated.ragged.b_map);
  }

  DEVICE void load_tokens(Shared &shared, int warp) const {
    TokenLoader{gated, shared, 4 * warp + lane_index() / 8, lane_index() % 8}.run();
  }

  /* The bias of this lane's gate, and of its up. */
  DEVICE RowBias bias_of(const TileOutput &out, int warp) const {
    RowBias bias;
    if (!out.addends.bias.data) return bias;
    const int64_t width = this->launch.product.whole.n / 2;
    const int64_t col = out.extent.col / 2 + 8 * warp + lane_index() / 4;
    if (col >= width) return bias;
    const auto *row = static_cast<const Element *>(out.addends.bias.data);
    bias.values[0] = f32(row[covey_gate_col(gated.gate.gating, col) * out.addends.bias.col_stride]);
    bias.values[1] =
        f32(row[covey_up_col(gated.gate.gating, col, width) * out.addends.bias.col_stride]);
    return bias;
  }

  /* All of the warpgroup's staging memory is one box, which leaves while the next tile runs. */
  DEVICE void finish(const Sm90Tile &tile, const f32 *accum, const RowBias &bias, Warpgroup group,
                     int tokens) const {
    constexpr int LINE_BYTES = COVEY_GATED_BOX_COLS * sizeof(Element);
    static_assert(B_BOXES * BOX * LINE_BYTES == 4 * STAGING_BYTES<Element>);
    const uint32_t box = shared_address(group.staging), lane = lane_index();
    const uint32_t own = box + lane * LINE_BYTES + (group.warp ^ lane / 2 % 4) * 16;
    if (group.warp == 0) wait_for_stored_boxes<0>();
    group.sync(); /* The last tile has left this memory. */
    with_gate(gated.gate, [&](covey_activation activation, covey_gate_clamp clamp) {
      const auto activated = [&](const f32 *gate) {
        f32 both[2]; /* The projection is rounded first, as it is where it goes through memory. */
        widen_pair<Element>(round_pair<Element>(gate[0] + bias.values[0], gate[2] + bias.values[1]),
                            both);
        return activate_gated(activation, clamp, both[0], both[1]);
      };
#pragma unroll
      for (int first = 0; first < B_BOXES * BOX; first += 32) {
        if (first >= tokens) break;
        uint32_t pairs[4];
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          const f32 *square = accum + first / 2 + 4 * at;
          pairs[at] = round_pair<Element>(activated(square), activated(square + 1));
        }
        store_matrices<true>(own + first * LINE_BYTES, pairs);
      }
    });
    ptx::fence_proxy_async(ptx::space_shared); /* TMA reads through the async proxy. */
    group.sync();
    if (group.warp == 0 && elect_one_lane()) {
      const int *first = tile.finish.corner;
      const int corner[4] = {first[0] / 2 + COVEY_GATED_BOX_COLS * group.index, first[1], first[2],
                             first[3]};
      store_box(tile.finish.map, corner, box);
    }
  }
};

#define DEFINE_KERNEL(family, variant, threads, ...)                                               \
  extern "C" __global__ void __launch_bounds__(threads, 1) __cluster_dims__(COVEY_SM90_CLUSTER)    \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ covey_gated_launch launch) {           \
    run_sm90<COVEY_ELEMENT>(GatedSource<COVEY_ELEMENT>(launch));                                   \
  }

COVEY_KERNELS(DEFINE_KERNEL)
