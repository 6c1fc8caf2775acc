/* Products of a stack and gathered tokens. As in any cut along M, the weights are wgmma's A and the
 * tokens its N. The sums are transposed on their way out, and the activation then works along rows.
 */
#pragma once

#include "kernels/moe/gathering.cuh"

constexpr int RUN = COVEY_RUN_BYTES / 2, RUNS_OF_BOX = BOX / RUN;

/* The rows of a tile's tokens, and the first of the weights' rows that it has. */
struct TokenTile {
  int first_row, rows, col;

  DEVICE explicit TokenTile(const Sm90Tile &tile)
      : first_row(tile.finish.corner[3] - tile.input.b.length), rows(tile.input.b.length),
        col(tile.input.a.first) {}
};

/* The two warps that gather the tokens into the stages. Eight lanes copy a token's line, and each
 * thread has a part in every eighth line of a tile. */
template <class Source>
struct TokenLoader {
  static constexpr int LINES = B_BOXES * BOX / 8; /* Of each thread. */
  const Source &source;
  Shared &shared;
  const int first_line, piece;

  /* The eight lanes share out looking up their lines' choices. */
  struct Tile {
    TokenTile place;
    int k;
    bool is_live; /* Skipped choices get zeros. */
    uint32_t choices[LINES / 8];
  };

  DEVICE Tile take(uint32_t number) const {
    wait(&shared.posted, number % 2);
    const Sm90Tile &notice = shared.notices[number % NOTICES];
    Tile tile = {TokenTile(notice), notice.input.k, notice.input.b.outer[1] >= 0, {}};
    ptx::mbarrier_arrive(&shared.taken);
    const int32_t *order = in_global_memory(source.step().route.order);
#pragma unroll
    for (int at = 0; at < LINES / 8; ++at) {
      const int line = 8 * (8 * at + piece) + first_line;
      if (tile.k > 0 && line < tile.place.rows)
        tile.choices[at] = order[tile.place.first_row + line];
    }
    return tile;
  }

  DEVICE void find_offsets(const Tile &tile, uint32_t (&offsets)[LINES]) const {
#pragma unroll
    for (int at = 0; at < LINES / 8; ++at) {
      const uint32_t own = source.offset_of(tile.choices[at]);
#pragma unroll
      for (int lane = 0; lane < 8; ++lane)
        offsets[8 * at + lane] = __shfl_sync(ALL_LANES, own, lane, 8);
    }
  }

  DEVICE void load_step(const Tile &tile, const uint32_t (&offsets)[LINES], int k,
                        StageRing stage) const {
    const char *from =
        static_cast<const char *>(source.own.gathering.tokens.data) + 2 * k + 16 * piece;
    const uint32_t to = shared_address(shared.stages[stage.stage()][A_BOXES]) + 128 * first_line +
                        16 * (piece ^ first_line);
    const int lines = tile.is_live && k + RUN * piece < tile.k ? tile.place.rows - first_line : 0;
    wait_until_empty(shared, stage);
#pragma unroll
    for (int at = 0; at < LINES; ++at) {
      if (at % 4 == 0 && 8 * at >= tile.place.rows) break;
      gather_run(8 * at < lines, to + 1024 * at, from, offsets[at]);
    }
    ptx::cp_async_mbarrier_arrive_noinc(&shared.full[stage.stage()]);
    source.after_step(tile.place, 8 * first_line + piece, tile.k - k);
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
    end_gathering(shared, ring);
  }
};

template <class Source>
/* NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility): each source inherits the constructor */
struct TokenSource : GatheringSource<false> {
  using GatheringSource::GatheringSource;

  /* A layer's own offsets are good, or all spoiled. Then all rows count as skipped, and a later
   * launch writes the NaN. */
  DEVICE bool consumers_check_offsets(uint32_t /* thread */) const { return true; }
  DEVICE bool offsets_passed() const { return true; }

  DEVICE void gather(Shared &shared, int warp) const {
    const int first_line = 4 * warp + lane_index() / 8;
    TokenLoader<Source>{static_cast<const Source &>(*this), shared, first_line, lane_index() % 8}
        .run();
  }

  /* Each of the 64 gathering threads calls this, with the K that is left from that step on. */
  DEVICE void after_step(TokenTile /* tile */, int /* thread */, int /* left */) const {}
};

/* Calls `work` with the accumulators of part `number` of a tile's PARTS. Registers take only fixed
 * indices, so this lets a loop over the parts stay rolled. */
template <int PARTS, int FIRST = 0, int END = PARTS, class Work>
DEVICE void with_accumulators_of(int number, const f32 *accum, Work work) {
  constexpr int MIDDLE = (FIRST + END) / 2;
  if constexpr (FIRST + 1 == END) {
    work(accum + FIRST * TILE_ACCUMS / PARTS);
  } else if (number < MIDDLE) {
    with_accumulators_of<PARTS, FIRST, MIDDLE>(number, accum, work);
  } else {
    with_accumulators_of<PARTS, MIDDLE, END>(number, accum, work);
  }
}

/* Two runs of a row of the projection. */
struct RunPair {
  uint32_t first[4], second[4];

  DEVICE RunPair(uint4 a, uint4 b) : first{a.x, a.y, a.z, a.w}, second{b.x, b.y, b.z, b.w} {}
  RunPair() = default;

  /* From gates and ups that alternate, to a run of each. */
  DEVICE void separate() {
    const RunPair mixed = *this;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const uint32_t *from = (at < 2 ? mixed.first : mixed.second) + 2 * at % 4;
      first[at] = __byte_perm(from[0], from[1], LOW_HALVES);
      second[at] = __byte_perm(from[0], from[1], HIGH_HALVES);
    }
  }

  /* Its reverse. */
  DEVICE void interleave() {
    const RunPair apart = *this;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      uint32_t *to = (at < 2 ? first : second) + 2 * at % 4;
      to[0] = __byte_perm(apart.first[at], apart.second[at], LOW_HALVES);
      to[1] = __byte_perm(apart.first[at], apart.second[at], HIGH_HALVES);
    }
  }

private:
  static constexpr uint32_t LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;
};

/* With no branch, which would keep the compiler from overlapping two runs. Caches evict it first.
 */
DEVICE void store_run_if(bool is_wanted, uint4 *to, const uint32_t (&pairs)[4]) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.cs.v4.b32 [%0], {%1, %2, %3, %4}; }" ::
          "l"(to),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(static_cast<int>(is_wanted)));
}

/* Rows of a matrix of 16-bit elements, from one of its elements on. */
struct Rows {
  const char *first;
  int32_t pitch; /* In bytes. */

  template <class Matrix>
  DEVICE Rows(const Matrix &matrix, int row, int col)
      /* NOLINTNEXTLINE(*NullPointerArithm): an absent matrix is never followed */
      : first(static_cast<const char *>(matrix.data) + 2 * (row * matrix.row_stride + col)),
        pitch(2 * static_cast<int32_t>(matrix.row_stride)) {}

  template <class Bits = uint4>
  DEVICE Bits *at(int down, int cols = 0) const {
    const char *address = stepped(stepped(first, pitch, down), 2, cols);
    return in_global_memory(reinterpret_cast<Bits *>(const_cast<char *>(address)));
  }
};
