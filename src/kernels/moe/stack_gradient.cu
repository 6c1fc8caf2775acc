/* The gradient of a stack of weights on Hopper: a cut along K, whose tokens are gathered as they
 * are loaded. They are wgmma's A, the narrower operand, so that the pair of blocks can share B. The
 * epilogue transposes where the stack's rows lie along A's side. */

#include "kernels/common/image.cuh"
#include "kernels/moe/gathering.cuh"

/* The two warps that gather. A thread looks up one of a step's 64 tokens, a step ahead; and 16
 * lanes copy a token's part of both boxes. */
template <class Source>
struct StepLoader {
  static constexpr int RUNS = A_BOXES * BOX / 8;
  const Source &source;
  Shared &shared;
  const int warp, lane;

  struct Tile {
    int k, first_row, rows, col, cols;
  };

  /* An idle expert's tile has one step, and no row. */
  DEVICE Tile take(uint32_t number) const {
    wait(&shared.posted, number % 2);
    const Sm90Input &input = shared.notices[number % NOTICES].input;
    const int end = input.b.outer[1];
    const Tile tile = {input.k, end - input.k, end < 0 ? 0 : input.k, input.a.first,
                       input.a.length};
    ptx::mbarrier_arrive(&shared.taken);
    return tile;
  }

  DEVICE uint32_t choice_at(const Tile &tile, int k) const {
    const int row = k + 32 * warp + lane;
    return row < tile.rows ? in_global_memory(source.step().route.order)[tile.first_row + row] : 0;
  }

  DEVICE void load_step(const Tile &tile, int k, uint32_t offset, StageRing stage) const {
    const int run = lane % RUNS, first_line = 32 * warp + lane / RUNS;
    const char *from =
        static_cast<const char *>(source.own.gathering.tokens.data) + 2 * tile.col + 16 * run;
    const uint32_t to = shared_address(shared.stages[stage.stage()][run / 8]) + 128 * first_line +
                        16 * (run % 8 ^ lane / RUNS);
    const int lines = 8 * run < tile.cols ? tile.rows - k - first_line : 0; /* Zeros follow. */
    uint32_t offsets[16];
#pragma unroll
    for (int at = 0; at < 16; ++at) offsets[at] = from_lane(offset, 2 * at + lane / RUNS);
    wait_until_empty(shared, stage);
#pragma unroll
    for (int at = 0; at < 16; ++at)
      gather_run(2 * at < lines, (to ^ at % 4 * 32) + 256 * at, from, offsets[at]);
    ptx::cp_async_mbarrier_arrive_noinc(&shared.full[stage.stage()]);
  }

  DEVICE void run() const {
    StageRing ring;
    Tile next = take(0);
    uint32_t choice = choice_at(next, 0);
    for (uint32_t tiles = 1; next.k > 0; ++tiles) {
      const Tile tile = next;
#pragma unroll 1
      for (int k = 0; k < tile.k; k += BOX) {
        const uint32_t offset = source.offset_of(choice);
        const bool is_last = k + BOX >= tile.k;
        if (is_last) next = take(tiles);
        choice = choice_at(next, is_last ? 0 : k + BOX);
        load_step(tile, k, offset, ring.take());
      }
    }
    end_gathering(shared, ring);
  }
};

template <class Element>
struct StackGradientSource : GatheringSource<true> {
  using GatheringSource::GatheringSource;

  /* A job whose notice says how its boxes lie in the stack. */
  struct Job : RaggedJob<2, true> {
    DEVICE void describe(Sm90Tile &tile, uint32_t member) const {
      RaggedJob::describe(tile, member);
      if (lane_index() > 0 || launch.product.whole.d.col_stride == 1) return;
      tile.finish.transposed = true;
      cuda::std::swap(tile.finish.corner[0], tile.finish.corner[1]);
    }
  };

  DEVICE Job job() const {
    return {{launch, found.group, static_cast<uint32_t>(current - found.first), 0}};
  }

  DEVICE void gather(Shared &shared, int warp) const {
    StepLoader<StackGradientSource>{*this, shared, warp, lane_index()}.run();
  }

  DEVICE RowBias prepare(const Sm90Tile & /* tile */, Warpgroup /* group */) const { return {}; }

  DEVICE void finish(const Sm90Tile &tile, const f32 *accum, const RowBias &none, Warpgroup group,
                     int cols, uint32_t &stored) const {
    if (warp_uniform(tile.finish.transposed)) {
      store_by_map<Element, true>(tile, accum, none, group, box_count(cols), stored);
    } else {
      store_by_map<Element, false>(tile, accum, none, group, box_count(cols), stored);
    }
  }
};

template <class Element>
constexpr bool GATHERS_A<StackGradientSource<Element>> = true;

#define DEFINE_KERNEL(family, variant, ...)                                                        \
  DEFINE_GATHERING_KERNEL(COVEY_SYMBOL(family, variant), StackGradientSource)

COVEY_KERNELS(DEFINE_KERNEL)
