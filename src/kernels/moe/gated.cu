/* An expert layer's first product on Hopper. It gathers the tokens as it loads them, and its
 * epilogue writes the projection, its gated activation, or both.
 *
 * A tile's two boxes of weights are neighbours, unless gates and ups are concatenated: then one has
 * gates and the other their ups. Either way the two warpgroups together hold all that 64 columns of
 * the activation need. */

#include "kernels/common/image.cuh"
#include "kernels/moe/token_tiles.cuh"

template <class Element>
struct GatedSource : TokenSource<GatedSource<Element>> {
  using TokenSource<GatedSource>::TokenSource;
  using TokenSource<GatedSource>::own;
  using TokenSource<GatedSource>::step;

  /* In the projection, for the tile whose product starts at `col`. */
  struct Columns {
    int first, apart, ends[A_BOXES];
  };

  DEVICE Columns columns_of(int col) const {
    const auto n = static_cast<int>(own.gathering.n);
    if (step().gate.gating != COVEY_GATE_CONCATENATED) return {col, BOX, {n, n}};
    return {col / 2, n / 2, {n / 2, n}};
  }

  DEVICE void load_a(Box *boxes, Sm90Operand a, int k, uint64_t *landed) const {
    const Columns columns = columns_of(a.first);
    a.first = columns.first;
    load_boxes<4, A_BOXES>(boxes, a, k, landed, columns.apart);
  }

  DEVICE RowBias prepare(const Sm90Tile &tile, Warpgroup group) const {
    RowBias bias;
    const covey_input &row = tile.output.addends.bias;
    if (!row.data || tile.input.a.length == 0) return bias;
    const Columns columns = columns_of(TokenTile(tile).col);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int col = columns.first + group.index * columns.apart + BLOCK_ROWS * group.warp +
                      lane_index() / 4 + 8 * half;
      if (col < own.gathering.n) bias.values[half] = load_one<Element>(row, 0, col);
    }
    return bias;
  }

  DEVICE void finish(const Sm90Tile &notice, const f32 *accum, const RowBias &bias, Warpgroup group,
                     int tokens, uint32_t &staged) const {
    const TokenTile tile(notice);
    const Columns columns = columns_of(tile.col);
    const int thread = static_cast<int>(thread_index()) - 128;
    const int line = thread / RUNS_OF_BOX, run = thread % RUNS_OF_BOX;
    const int row = tile.first_row + line, col = columns.first + RUN * run;
    const bool is_interleaved = step().gate.gating == COVEY_GATE_INTERLEAVED;
    const Place place = {Rows(own.gathering.projected, row, col),
                         Rows(step().to, row, is_interleaved ? col / 2 : col),
                         columns.apart,
                         {col < columns.ends[0] ? tokens - line : 0,
                          col + columns.apart < columns.ends[1] ? tokens - line : 0}};
    const uint32_t first_run = shared_address(group.staging) - group.index * GROUP_BYTES +
                               128 * line + 16 * (run ^ line % 8);
    with_gate(step().gate, [&](covey_activation activation, covey_gate_clamp clamp) {
    /* A box of 64 tokens at a time. Each warpgroup's staging memory holds two, which take turns,
     * so the barrier of one box also says that the box before it has been read. */
#pragma unroll 1
      for (int first = 0; first < tokens; first += BOX, ++staged) {
        const uint32_t turn = staged % 2 * BOX_BYTES;
        with_accumulators_of<B_BOXES>(first / BOX, accum, [&](const f32 *part) {
          stage_box<Element, true>(part, 1, bias, shared_address(group.staging) + turn, group.warp);
        });
        sync_threads<32 * CONSUMER_WARPS>(BOTH_GROUPS);
#pragma unroll
        for (int at = 0; at < LINES; ++at) {
          const uint32_t from = first_run + turn + 128 * LINES_APART * at;
          const RunPair runs = {load_shared<uint4>(from), load_shared<uint4>(from + GROUP_BYTES)};
          const int down = first + LINES_APART * at;
          if (own.gathering.projected.data) store_projected(runs, place, down);
          if (step().to.data) store_activated(runs, place, down, activation, clamp);
        }
      }
    });
  }

private:
  static constexpr int BOTH_GROUPS = 3 /* A barrier's number. */, GROUP_BYTES = 2 * BOX_BYTES;
  static constexpr int LINES_APART = 32 * CONSUMER_WARPS / RUNS_OF_BOX, LINES = BOX / LINES_APART;

  /* A thread has the same run of both warpgroups' boxes, in LINES lines of each. */
  struct Place {
    Rows projected, activated;
    int apart, rows[A_BOXES];
  };

  static DEVICE void store_projected(const RunPair &runs, const Place &place, int down) {
    store_run_if(down < place.rows[0], place.projected.at(down), runs.first);
    store_run_if(down < place.rows[1], place.projected.at(down, place.apart), runs.second);
  }

  DEVICE void store_activated(RunPair runs, const Place &place, int down,
                              covey_activation activation, covey_gate_clamp clamp) const {
    const bool is_interleaved = step().gate.gating == COVEY_GATE_INTERLEAVED;
    if (is_interleaved) runs.separate();
    uint32_t pairs[4];
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      f32 gates[2], ups[2];
      widen_pair<Element>(runs.first[at], gates);
      widen_pair<Element>(runs.second[at], ups);
      pairs[at] = round_pair<Element>(activate_gated(activation, clamp, gates[0], ups[0]),
                                      activate_gated(activation, clamp, gates[1], ups[1]));
    }
    store_run_if(!is_interleaved && down < place.rows[0], place.activated.at(down), pairs);
#pragma unroll
    for (int box = 0; box < A_BOXES; ++box) {
      if (!is_interleaved || down >= place.rows[box]) continue;
      const uint2 half = {pairs[2 * box], pairs[2 * box + 1]};
      place.activated.template at<uint2>(down)[box * BOX / RUN] = half;
    }
  }
};

template <class Element>
constexpr bool GATHERS_B<GatedSource<Element>> = true;

#define DEFINE_KERNEL(family, variant, ...)                                                        \
  DEFINE_GATHERING_KERNEL(COVEY_SYMBOL(family, variant), GatedSource)

COVEY_KERNELS(DEFINE_KERNEL)
