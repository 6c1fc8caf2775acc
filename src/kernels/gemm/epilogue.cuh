/* From a warp's accumulators to D, through shared memory.
 *
 * Accumulators come in blocks of 16 rows, in the layout that mma.sync and wgmma share: accumulators
 * 4j to 4j + 3 of lane l are columns 8j + 2 (l % 4) and the next, of row l / 4 and of row l / 4
 * + 8. A block passes through the warp's own piece of shared memory, so that D, C and bias are
 * accessed along rows. */
#pragma once

#include "gemm/call.h"
#include "kernels/common/ptx.cuh"
#include "kernels/gemm/any_element.cuh"
#include "kernels/gemm/tile.cuh"

constexpr int BLOCK_ROWS = 16;
constexpr int STAGING_PITCH = 64;

template <class Element>
constexpr int STAGING_BYTES =
    static_cast<int>(sizeof(Accumulator<Element>)) * BLOCK_ROWS * STAGING_PITCH;

/* A warp's STAGING_BYTES of shared memory, and the thread's lane in that warp. */
struct Staging {
  void *memory;
  int lane;
  bool quads; /* Of every 16 columns the lane has four neighbours, not two pairs. */
};

/* Runs of 8 elements swap places by row, which spreads a column over all banks. */
template <class T>
DEVICE T *staged(Staging staging, int row, int col) {
  return static_cast<T *>(staging.memory) + (row * STAGING_PITCH + (col ^ (row % 8 * 8)));
}

template <class T, class Matrix>
DEVICE T *element_at(const Matrix &matrix, const covey_extent &extent, int row, int col) {
  return static_cast<T *>(matrix.data) + (extent.row + row) * matrix.row_stride +
         (extent.col + col) * matrix.col_stride;
}

template <class Matrix>
DEVICE bool has_aligned_rows(const Matrix &matrix, bool of_halves) {
  const auto low_bits = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(matrix.data)) |
                        static_cast<uint32_t>(matrix.row_stride) * (of_halves ? 2 : 4);
  return !matrix.data || (matrix.col_stride == 1 && low_bits % 16 == 0);
}

/* Whether all matrices can be accessed `run` elements at a time. */
DEVICE bool has_whole_runs(const TileOutput &out, int run = 8) {
  return out.extent.cols % run == 0 && has_aligned_rows(out.d, is_half_dtype(out.out_dtype)) &&
         has_aligned_rows(out.addends.c, is_half_dtype(out.out_dtype)) &&
         has_aligned_rows(out.addends.bias, is_half_dtype(out.bias_dtype));
}

/* A lane's share of a block: RUN columns of each of ROWS rows that lie STEP apart. All of a
 * matrix's loads are issued before any is used, so that their latencies overlap. */
template <class Accum, int RUN, int ROWS, int STEP>
struct Share {
  AlignedArray<Accum, RUN> totals[ROWS];
  int row, col;

  DEVICE bool has(const covey_extent &extent, int at) const {
    return static_cast<uint32_t>(row + at * STEP) < static_cast<uint32_t>(extent.rows);
  }

  template <class T>
  DEVICE void add(const covey_input &matrix, const covey_extent &extent, Accum factor) {
    const T *first = element_at<const T>(matrix, extent, row, col);
    /* As whole words: the compiler would give each 16-bit element a register of its own. */
    using Word = cuda::std::conditional_t<RUN == 1, T, uint32_t>;
    using Words = AlignedArray<Word, sizeof(T) * RUN / sizeof(Word)>;
    Words loaded[ROWS] = {};
#pragma unroll
    for (int at = 0; at < ROWS; ++at) {
      const auto *from = reinterpret_cast<const Words *>(first + matrix.row_stride * STEP * at);
      if (has(extent, at)) loaded[at] = *in_global_memory(from);
    }
#pragma unroll
    for (int at = 0; at < ROWS; ++at) {
      AlignedArray<T, RUN> run;
      memcpy(&run, &loaded[at], sizeof run);
#pragma unroll
      for (int i = 0; i < RUN; ++i) totals[at].values[i] += factor * Accum(run.values[i]);
    }
  }

  template <class T>
  DEVICE void store(const covey_output &matrix, const covey_extent &extent) const {
    T *first = element_at<T>(matrix, extent, row, col);
#pragma unroll
    for (int at = 0; at < ROWS; ++at) {
      AlignedArray<T, RUN> run;
#pragma unroll
      for (int i = 0; i < RUN; ++i) run.values[i] = T(totals[at].values[i]);
      auto *to = reinterpret_cast<AlignedArray<T, RUN> *>(first + matrix.row_stride * STEP * at);
      if (has(extent, at)) *in_global_memory(to) = run;
    }
  }
};

/* Scales the staged block at (top, left) of the tile, adds the addends, rounds and stores it. Only
 * `top` may be negative if RUN is above 1. */
template <class Element, int COLS, int RUN, int AT_ONCE>
DEVICE void finish_block(const TileOutput &out, Staging staging, int top, int left) {
  using Accum = Accumulator<Element>;
  constexpr bool MAY_BE_HALF = is_half<Element>;
  constexpr int LANES = COLS / RUN < 32 ? COLS / RUN : 32; /* Along a row. */
  constexpr int STEP = 32 / LANES;
  constexpr int ROWS = RUN == 1 ? 8 : AT_ONCE / RUN;
  static_assert(BLOCK_ROWS % (ROWS * STEP) == 0);
  const covey_extent &extent = out.extent;
  const auto alpha = static_cast<Accum>(out.alpha);

#pragma unroll 1
  for (int col = staging.lane % LANES * RUN; col < COLS && left + col < extent.cols;
       col += 32 * RUN) {
    if (RUN == 1 && left + col < 0) continue;
#pragma unroll 1
    for (int row = staging.lane / LANES; row < BLOCK_ROWS; row += ROWS * STEP) {
      Share<Accum, RUN, ROWS, STEP> share;
      share.row = top + row;
      share.col = left + col;
#pragma unroll
      for (int at = 0; at < ROWS; ++at) {
        share.totals[at] = *reinterpret_cast<AlignedArray<Accum, RUN> *>(
            staged<Accum>(staging, row + at * STEP, col));
#pragma unroll
        for (Accum &total : share.totals[at].values) total *= alpha;
      }
#pragma unroll 1
      for (int pass = 0; pass < 2; ++pass) {
        const covey_input addend = pass == 0 ? out.addends.c : out.addends.bias;
        if (!addend.data) continue;
        const Accum factor = pass == 0 ? Accum(out.addends.beta) : Accum(1);
        if (MAY_BE_HALF && is_half_dtype(pass == 0 ? out.out_dtype : out.bias_dtype)) {
          share.template add<Element>(addend, extent, factor);
        } else {
          share.template add<Accum>(addend, extent, factor);
        }
      }
      if (MAY_BE_HALF && is_half_dtype(out.out_dtype)) {
        share.template store<Element>(out.d, extent);
      } else {
        share.template store<Accum>(out.d, extent);
      }
    }
  }
}

/* A warp's BLOCKS blocks of COLS columns, one below the other if STACKED and else side by side. */
template <class Element, int BLOCKS, int COLS, bool STACKED>
struct Epilogue {
  using Accum = Accumulator<Element>;
  static constexpr int BLOCK_ACCUMS = BLOCK_ROWS * COLS / 32;
  static constexpr int DOWN = STACKED ? BLOCK_ROWS : 0, ACROSS = STACKED ? 0 : COLS;
  static constexpr bool IS_SM90 = BLOCKS > 2;
  /* Elements that a lane finishes at a time: more hide more latency, in registers that only the
   * sm90 kernel has. */
  static constexpr int AT_ONCE = IS_SM90 ? 32 : 64 / sizeof(Accum);
  static_assert(COLS <= STAGING_PITCH);

  /* The warp's first accumulator is element (top, left) of the tile. */
  static DEVICE void run(const TileOutput &out, const Accum *accum, Staging staging, int top,
                         int left) {
    if constexpr (is_half<Element>) {
      if (!out.addends.c.data && !out.addends.bias.data && is_half_dtype(out.out_dtype) &&
          out.d.col_stride == 1 && (!IS_SM90 || left >= 0)) {
        if (out.extent.cols % 8 == 0 && has_aligned_rows(out.d, true)) {
          store_plain<8>(out, accum, staging, top, left);
        } else {
          store_plain<1>(out, accum, staging, top, left);
        }
        return;
      }
    }
    /* With more than 16 bytes for each lane, every store would fill only parts of its sectors. */
    constexpr int RUN = 16 / sizeof(Element);
    const bool whole_runs = has_whole_runs(out, RUN) && (!IS_SM90 || left >= 0);
    /* A real loop, so that there is one copy of finish_block. Registers take only fixed indices. */
#pragma unroll 1
    for (int block = 0; block < BLOCKS; ++block, top += DOWN, left += ACROSS) {
      if (top >= out.extent.rows || left >= out.extent.cols) break;
#pragma unroll
      for (int fixed = 0; fixed < BLOCKS; ++fixed) {
        if (fixed == block) stage_accum(accum + fixed * BLOCK_ACCUMS, staging);
      }
      __syncwarp(); /* Other lanes read what this one staged. */
      if (whole_runs) {
        finish_block<Element, COLS, RUN, AT_ONCE>(out, staging, top, left);
      } else {
        finish_block<Element, COLS, 1, AT_ONCE>(out, staging, top, left);
      }
      __syncwarp(); /* The next block overwrites this one. */
    }
  }

private:
  /* Where accumulators `at` and `at` + 1 of this lane go. */
  template <class T>
  static DEVICE T *staged_pair(Staging staging, int at) {
    const int pair = at / 4, in_row = staging.lane % 4;
    const int col =
        pair / 2 * 16 + (staging.quads ? 4 * in_row + pair % 2 * 2 : 2 * in_row + pair % 2 * 8);
    return staged<T>(staging, staging.lane / 4, col) + at % 4 * 4 * STAGING_PITCH;
  }

  static DEVICE void stage_accum(const Accum *accum, Staging staging) {
#pragma unroll
    for (int at = 0; at < BLOCK_ACCUMS; at += 2) {
      *reinterpret_cast<AlignedArray<Accum, 2> *>(staged_pair<Accum>(staging, at)) = {
          accum[at], accum[at + 1]};
    }
  }

  static DEVICE void stage_rounded(const Accum *accum, Accum alpha, Staging staging) {
#pragma unroll
    for (int square = 0; square < BLOCK_ACCUMS; square += 8) {
      uint32_t pairs[4];
#pragma unroll
      for (int pair = 0, at = square; pair < 4; ++pair, at += 2) {
        /* NOLINTNEXTLINE(*UndefinedBinary*): unset past the width, never stored */
        pairs[pair] = round_pair<Element>(alpha * accum[at], alpha * accum[at + 1]);
#if __CUDA_ARCH__ < 900
        *reinterpret_cast<uint32_t *>(staged_pair<Element>(staging, at)) = pairs[pair];
#endif
      }
#if __CUDA_ARCH__ >= 900
      store_matrices<false>(shared_address(staged<Element>(staging, staging.lane % 16,
                                                           2 * square + staging.lane / 16 * 8)),
                            pairs);
#endif
    }
  }

  /* The sm90 kernel's lists often outgrow L2, and there D should give way to A and B, which other
   * tiles will read again. */
  template <class Bits>
  static DEVICE void store_bits(Bits *to, Bits bits) {
    if constexpr (IS_SM90) {
      store_streaming(to, bits);
    } else {
      *in_global_memory(to) = bits;
    }
  }

  /* With nothing to add, accumulators are rounded before staging, which halves its traffic. A lane
   * stores RUN elements at a time. */
  template <int RUN>
  static DEVICE void store_plain(const TileOutput &out, const Accum *accum, Staging staging,
                                 int top, int left) {
    using Bits = cuda::std::conditional_t<RUN == 8, uint4, uint16_t>;
    constexpr int LANES = RUN == 8 ? COLS / 8 : 32, STEP = 32 / LANES;
    constexpr int PER_ROW = COLS / (LANES * RUN), BATCH = RUN == 8 ? BLOCK_ROWS : BLOCK_ROWS / 2;
    const int row = staging.lane / LANES, col = staging.lane % LANES * RUN;
    const int rows = out.extent.rows - top, cols = out.extent.cols - left;
    const int64_t pitch = out.d.row_stride;
    const auto alpha = static_cast<Accum>(out.alpha);
    Element *first = element_at<Element>(out.d, out.extent, top + row, left + col);
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block, first += DOWN * pitch + ACROSS) {
      if (block * DOWN >= rows || block * ACROSS >= cols) break;
      stage_rounded(accum + block * BLOCK_ACCUMS, alpha, staging);
      __syncwarp(); /* Other lanes read what this one staged. */
      Element *to = first;
#pragma unroll 1
      for (int batch = 0; batch < BLOCK_ROWS; batch += BATCH) {
        Bits runs[BATCH / STEP][PER_ROW];
#pragma unroll
        for (int at = 0; at < BATCH / STEP * PER_ROW; ++at) {
          const Element *from =
              staged<Element>(staging, row + at / PER_ROW * STEP, col + at % PER_ROW * 32);
          runs[at / PER_ROW][at % PER_ROW] =
              *reinterpret_cast<const Bits *>(from + batch * STAGING_PITCH);
        }
#pragma unroll
        for (int down = 0; down < BATCH; down += STEP, to += STEP * pitch) {
#pragma unroll
          for (int part = 0; part < PER_ROW; ++part) {
            const bool inside =
                block * DOWN + batch + down + row < rows && block * ACROSS + 32 * part + col < cols;
            if (inside)
              store_bits(reinterpret_cast<Bits *>(to + 32 * part), runs[down / STEP][part]);
          }
        }
      }
      __syncwarp(); /* The next block overwrites this one. */
    }
  }
};

/* ---- Totals that lie in no tile's layout ---- */

/* RUN neighbours of a row of D, from their totals. */
template <class Accum, int RUN>
DEVICE void finish_elements(const covey_product &p, covey_dtypes dtypes, uint32_t row, uint32_t col,
                            const f64 (&totals)[RUN]) {
  Accum values[RUN];
#pragma unroll
  for (int at = 0; at < RUN; ++at) {
    values[at] = static_cast<Accum>(totals[at]) * static_cast<Accum>(p.alpha);
    if (p.addends.c.data)
      values[at] +=
          Accum(p.addends.beta) * read_element<Accum>(p.addends.c, dtypes.out, row, col + at);
    if (p.addends.bias.data)
      values[at] += read_element<Accum>(p.addends.bias, dtypes.bias, row, col + at);
  }
#pragma unroll
  for (int at = 0; at < RUN; ++at) write_element(p.d, dtypes.out, row, col + at, values[at]);
}
