/* The generic kernel's inner loops. A loop multiplies one stage, which holds A's panels and then
 * B's, into a warp's accumulators. */
#pragma once

#include "gemm/shape.h"
#include "kernels/common/ptx.cuh"
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/panel.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include <cuda/ptx>

#include "kernels/common/wgmma.cuh"
#endif

/* The threads that work on one tile: a block, or one warp. */
template <covey_shape SHAPE, bool LONG>
struct Team {
  static constexpr bool IS_LONG = LONG; /* Its kernel is of a long kind. */
  static constexpr bool IS_WARP = SHAPE == COVEY_GENERIC_32X32;
  static constexpr bool IS_STRIDED = SHAPE == COVEY_GENERIC_STRIDED;
  static constexpr int THREADS = IS_WARP ? 32 : COVEY_GENERIC_THREADS;
  static constexpr int ROWS = covey_shape_rows(SHAPE), COLS = covey_shape_cols(SHAPE);
  static constexpr int SHARED_BYTES =
      COVEY_GENERIC_SHARED_BYTES / (COVEY_GENERIC_THREADS / THREADS);
  /* Long lines load best; short ones leave a warp room for more than one stage. */
  static constexpr int LINE_BYTES = IS_WARP ? 64 : 128;

  static DEVICE uint32_t thread() { return thread_index() % THREADS; }

  static DEVICE void sync() {
    if constexpr (IS_WARP) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }
};

/* What a loop is told about the stage at `address`. */
struct Stage {
  uint32_t address;
  int warp, depth;
  bool allow_tf32;
  int rows, cols; /* Of the tile. */
};

template <class Element, class Threads>
struct StageLayout {
  using LoaderA = PanelLoader<Element, Threads::ROWS, Threads>;
  using LoaderB = PanelLoader<Element, Threads::COLS, Threads>;
  using Layout = typename LoaderA::Layout;
  static constexpr int DEPTH = Layout::SIDE;
  static constexpr int B_AT = LoaderA::BYTES, STAGE_BYTES = B_AT + LoaderB::BYTES;

  /* See Staging. */
  static DEVICE bool has_quads(const GenericInput & /* input */) { return false; }
};

/* For loops in which each warp has 32 rows of its own, and a block is 2 by 2 warps. */
template <class Element, class Threads>
struct WarpLoop : StageLayout<Element, Threads> {
  static constexpr int ROWS = 32, COLS = Threads::IS_WARP ? 32 : Threads::COLS / 2;
  static constexpr int ACCUMS = ROWS * COLS / 32;
  static constexpr bool NEEDS_ALL_WARPS = false;
  using Finish = Epilogue<Element, ROWS / BLOCK_ROWS, COLS, true>;

  static DEVICE int top(int warp) { return Threads::IS_WARP ? 0 : warp % 2 * ROWS; }
  static DEVICE int left(int warp) { return Threads::IS_WARP ? 0 : warp / 2 * COLS; }

  /* The four accumulators of the 16 by 8 fragment at (16 i, 8 j). */
  static DEVICE Accumulator<Element> *fragment(Accumulator<Element> *accum, int i, int j) {
    return accum + (i * COLS / 8 + j) * 4;
  }

  static DEVICE void publish_stage() {}
};

/* ---- f16 and bf16 through mma.sync ---- */

template <class Element, class Threads>
struct MmaLoop : WarpLoop<Element, Threads> {
  using Base = WarpLoop<Element, Threads>;
  using Layout = typename Base::Layout;

  /* A row of the 8 by 8 matrix that starts at (side, k). */
  template <bool K_MAJOR>
  static DEVICE uint32_t matrix_row(int row, int side, int k) {
    return Layout::offset(K_MAJOR, side + (K_MAJOR ? row : 0), k + (K_MAJOR ? 0 : row));
  }

  template <bool A_K_MAJOR, bool B_K_MAJOR>
  static DEVICE void multiply(f32 *accum, const Stage &given) {
    const uint32_t stage = given.address;
    const int warp = given.warp, depth = given.depth;
    constexpr int DOWN = Base::ROWS / 16, ACROSS = Base::COLS / 16;
    /* mma.sync wants A's four matrices down M first, and B's along K first. */
    const int lane = lane_index(), first = lane / 8 % 2 * 8, second = lane / 16 * 8;
    const uint32_t a = stage + matrix_row<A_K_MAJOR>(lane % 8, Base::top(warp) + first, second);
    const uint32_t b =
        stage + Base::B_AT + matrix_row<B_K_MAJOR>(lane % 8, Base::left(warp) + second, first);
#pragma unroll
    for (int k = 0; k < Base::DEPTH; k += 16) {
      if (k > 0 && k >= depth) break;
      uint32_t a_squares[DOWN][4], b_squares[ACROSS][4];
#pragma unroll
      for (int i = 0; i < DOWN; ++i)
        load_matrices<!A_K_MAJOR>(a_squares[i], Layout::template moved<A_K_MAJOR>(a, 16 * i, k));
#pragma unroll
      for (int j = 0; j < ACROSS; ++j)
        load_matrices<!B_K_MAJOR>(b_squares[j], Layout::template moved<B_K_MAJOR>(b, 16 * j, k));
#pragma unroll
      for (int j = 0; j < 2 * ACROSS; ++j) {
        const uint32_t *b_half = b_squares[j / 2] + j % 2 * 2;
#pragma unroll
        for (int i = 0; i < DOWN; ++i)
          mma_16x8x16<Element>(Base::fragment(accum, i, j), a_squares[i], b_half[0], b_half[1]);
      }
    }
  }
};

/* ---- f16 and bf16 through wgmma ---- */

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
/* For a block's tiles on sm90. The block is one warpgroup,
 * and wgmma reads the panels in place, which saves most of mma.sync's instructions. */

template <class Element, class Threads>
struct WgmmaLoop : StageLayout<Element, Threads> {
  using Base = StageLayout<Element, Threads>;
  static constexpr int ACCUMS = Threads::COLS / 2;
  static constexpr bool NEEDS_ALL_WARPS = true;
  using Finish = Epilogue<Element, Threads::COLS / 64, 64, false>;
  static_assert(Base::B_AT % 1024 == 0 && Base::STAGE_BYTES % 1024 == 0, "the swizzle's period");

  static DEVICE int top(int warp) { return warp * BLOCK_ROWS; }
  static DEVICE int left(int /* warp */) { return 0; }

  /* wgmma reads through the async proxy, which does not otherwise see this thread's writes. */
  static DEVICE void publish_stage() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

  template <bool A_K_MAJOR, bool B_K_MAJOR>
  static DEVICE void multiply(f32 *accum, const Stage &stage) {
    wgmma_panels<Element, Threads::COLS, A_K_MAJOR, B_K_MAJOR>(accum, stage.address,
                                                               stage.address + Base::B_AT, true);
    wgmma_wait<0>();
    pin_registers<ACCUMS>(accum);
  }
};
#endif

/* ---- f32 and f64 ---- */

/* Tensor cores for f64 and TF32, and fused multiply-adds
 * for true f32. */

template <class Element, class Threads>
struct FloatLoop : WarpLoop<Element, Threads> {
  using Base = WarpLoop<Element, Threads>;
  using Layout = typename Base::Layout;

  /* A thin tile would spend most of its time on padding, and not keep up with memory. */
  template <bool A_K_MAJOR, bool B_K_MAJOR>
  static DEVICE void multiply(Element *accum, const Stage &stage) {
    constexpr bool MAY_BE_THIN = Threads::IS_LONG && Base::COLS == 32 && !Threads::IS_STRIDED;
    constexpr int THIN = MAY_BE_THIN ? COVEY_THIN_SIDE : 32;
    if (sizeof(Element) == 4 && stage.allow_tf32) {
      multiply_by_mma<A_K_MAJOR, B_K_MAJOR, Base::ROWS, Base::COLS>(accum, stage.address,
                                                                    stage.warp, stage.depth);
    } else if (sizeof(Element) == 4 && MAY_BE_THIN && min(stage.rows, stage.cols) == 1) {
      if constexpr (sizeof(Element) == 4) multiply_vector<A_K_MAJOR, B_K_MAJOR>(accum, stage);
    } else if (MAY_BE_THIN && stage.rows <= THIN) {
      multiply_exactly<A_K_MAJOR, B_K_MAJOR, THIN, Base::COLS>(accum, stage);
    } else if (MAY_BE_THIN && stage.cols <= THIN) {
      multiply_exactly<A_K_MAJOR, B_K_MAJOR, Base::ROWS, THIN>(accum, stage);
    } else {
      multiply_exactly<A_K_MAJOR, B_K_MAJOR, Base::ROWS, Base::COLS>(accum, stage);
    }
  }

  /* Where B's columns are neighbours, fused multiply-adds load them four at a time. */
  static DEVICE bool has_quads(const GenericInput &input) {
    return sizeof(Element) == 4 && !input.allow_tf32 && !input.b.k_major;
  }

private:
  /* Here and below, the warp's first ROWS by COLS accumulators count. */
  template <bool A_K_MAJOR, bool B_K_MAJOR, int ROWS, int COLS>
  static DEVICE void multiply_exactly(Element *accum, const Stage &stage) {
    if constexpr (sizeof(Element) == 8) {
      multiply_by_mma<A_K_MAJOR, B_K_MAJOR, ROWS, COLS>(accum, stage.address, stage.warp,
                                                        stage.depth);
    } else if constexpr (ROWS == Base::ROWS && COLS == Base::COLS) {
      multiply_by_fma<A_K_MAJOR, B_K_MAJOR, ROWS, COLS>(accum, stage.address, stage.warp,
                                                        stage.depth);
    } else {
      /* With few accumulators there are registers for one more level, as torch's own sums of rows
       * have. Negative zeros are what the compiler knows to add nothing. */
      f32 own[Base::ACCUMS];
#pragma unroll
      for (f32 &sum : own) sum = -0.0F;
      multiply_by_fma<A_K_MAJOR, B_K_MAJOR, ROWS, COLS>(own, stage.address, stage.warp,
                                                        stage.depth);
#pragma unroll
      for (int at = 0; at < Base::ACCUMS; ++at) accum[at] += own[at];
    }
  }

  /* As Layout::moved, for a k that is no constant, so that the loop over K can stay a loop. */
  template <bool K_MAJOR>
  static DEVICE uint32_t at_depth(uint32_t address, int k) {
    return Layout::template moved<K_MAJOR>(address, 0, k);
  }

  template <bool A_K_MAJOR, bool B_K_MAJOR, int ROWS, int COLS>
  static DEVICE void multiply_by_mma(Element *accum, uint32_t stage, int warp, int depth) {
    constexpr int DOWN = (ROWS + 15) / 16, ACROSS = COLS / 8; /* Fragments. */
    constexpr int QUADS = sizeof(Element) == 4 ? 2 : 1;       /* Of K, in one instruction. */
    const int lane = lane_index(), side = lane / 4, own_k = lane % 4;
    const uint32_t a_first = stage + Layout::offset(A_K_MAJOR, Base::top(warp) + side, own_k);
    const uint32_t b_first =
        stage + Base::B_AT + Layout::offset(B_K_MAJOR, Base::left(warp) + side, own_k);
#pragma unroll 1
    for (int k = 0; k < depth; k += 4 * QUADS) {
      const uint32_t a = at_depth<A_K_MAJOR>(a_first, k), b = at_depth<B_K_MAJOR>(b_first, k);
      Element a_parts[DOWN][2 * QUADS];
#pragma unroll
      for (int at = 0; at < DOWN * 2 * QUADS; ++at) {
        const int i = at / (2 * QUADS), part = at % (2 * QUADS);
        a_parts[i][part] = for_tensor_cores(load_shared<Element>(
            Layout::template moved<A_K_MAJOR>(a, 16 * i + part % 2 * 8, part / 2 * 4)));
      }
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
        Element b_parts[QUADS];
#pragma unroll
        for (int part = 0; part < QUADS; ++part) {
          b_parts[part] = for_tensor_cores(
              load_shared<Element>(Layout::template moved<B_K_MAJOR>(b, 8 * j, 4 * part)));
        }
#pragma unroll
        for (int i = 0; i < DOWN; ++i) mma_16x8(Base::fragment(accum, i, j), a_parts[i], b_parts);
      }
    }
  }

  /* values[s][k] for SIDES neighbours along M or N and four along K, in the widest loads. */
  template <bool K_MAJOR, int SIDES>
  static DEVICE void load_patch(f32 (&values)[SIDES][4], uint32_t first, int side) {
    constexpr int LOADS = K_MAJOR ? SIDES : 4, WIDTH = K_MAJOR ? 4 : SIDES;
#pragma unroll
    for (int load = 0; load < LOADS; ++load) {
      const auto run = load_shared<AlignedArray<f32, WIDTH>>(
          Layout::template moved<K_MAJOR>(first, side + (K_MAJOR ? load : 0), K_MAJOR ? 0 : load));
#pragma unroll
      for (int at = 0; at < WIDTH; ++at)
        values[K_MAJOR ? load : at][K_MAJOR ? at : load] = run.values[at];
    }
  }

  /* For one row or column. Each lane sums one of its elements, which reads the stage only once, and
   * then hands it to the lanes whose accumulators those are. */
  template <bool A_K_MAJOR, bool B_K_MAJOR>
  static DEVICE void multiply_vector(f32 *accum, const Stage &stage) {
    const int lane = lane_index();
    const bool is_row = stage.rows == 1;
    const uint32_t a_first =
        stage.address + Layout::offset(A_K_MAJOR, Base::top(stage.warp) + (is_row ? 0 : lane), 0);
    const uint32_t b_first =
        stage.address + Base::B_AT +
        Layout::offset(B_K_MAJOR, Base::left(stage.warp) + (is_row ? lane : 0), 0);
    f32 own = 0;
#pragma unroll 2
    for (int k = 0; k < stage.depth; k += 4) {
      f32 a[1][4], b[1][4];
      load_patch<A_K_MAJOR>(a, at_depth<A_K_MAJOR>(a_first, k), 0);
      load_patch<B_K_MAJOR>(b, at_depth<B_K_MAJOR>(b_first, k), 0);
      own += (a[0][0] * b[0][0] + a[0][1] * b[0][1]) + (a[0][2] * b[0][2] + a[0][3] * b[0][3]);
    }
    if (is_row) {
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        const int col =
            B_K_MAJOR ? at / 2 * 8 + lane % 4 * 2 + at % 2 : at / 4 * 16 + lane % 4 * 4 + at % 4;
        Base::fragment(accum, 0, at / 2)[at % 2] += __shfl_sync(ALL_LANES, own, col);
      }
    } else {
#pragma unroll
      for (int at = 0; at < 4; ++at)
        Base::fragment(accum, at / 2, 0)[at % 2 * 2] +=
            __shfl_sync(ALL_LANES, own, 8 * at + lane / 4);
    }
  }

  /* A lane has the rows that mma.sync would give it, and but for quads the columns too. */
  template <bool A_K_MAJOR, bool B_K_MAJOR, int ROWS, int COLS>
  static DEVICE void multiply_by_fma(f32 *accum, uint32_t stage, int warp, int depth) {
    constexpr int OWN_ROWS = ROWS / 8, ACROSS = COLS / 8;
    constexpr int SIDES = B_K_MAJOR ? 2 : 4; /* Neighbouring columns of a lane. */
    const int lane = lane_index();
    const uint32_t a_first = stage + Layout::offset(A_K_MAJOR, Base::top(warp) + lane / 4, 0);
    const uint32_t b_first =
        stage + Base::B_AT + Layout::offset(B_K_MAJOR, Base::left(warp) + lane % 4 * SIDES, 0);
    /* Narrow warps have registers to load ahead, unless long strides and spans take them. */
    constexpr int UNROLLED = Base::COLS == 32 && !(Threads::IS_LONG && Threads::IS_STRIDED) ? 2 : 1;
#pragma unroll UNROLLED
    for (int k = 0; k < depth; k += 4) {
      const uint32_t a = at_depth<A_K_MAJOR>(a_first, k), b = at_depth<B_K_MAJOR>(b_first, k);
      f32 rows[OWN_ROWS][1][4];
#pragma unroll
      for (int i = 0; i < OWN_ROWS; ++i) load_patch<A_K_MAJOR>(rows[i], a, 8 * i);
#pragma unroll
      for (int j = 0; j < ACROSS; j += SIDES / 2) {
        f32 cols[SIDES][4];
        load_patch<B_K_MAJOR>(cols, b, 8 * j);
#pragma unroll
        for (int step = 0; step < 4; ++step) {
#pragma unroll
          for (int at = 0; at < OWN_ROWS * SIDES; ++at) {
            const int row = at / SIDES, col = at % SIDES;
            Base::fragment(accum, row / 2, j + col / 2)[row % 2 * 2 + col % 2] +=
                rows[row][0][step] * cols[col][step];
          }
        }
      }
    }
  }
};

/* ---- Which loop a tile gets ---- */

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <class Element, class Threads>
using HalfLoop = cuda::std::conditional_t<Threads::IS_WARP, MmaLoop<Element, Threads>,
                                          WgmmaLoop<Element, Threads>>;
constexpr int GENERIC_BLOCKS = COVEY_GENERIC_BLOCKS_PER_SM;
#else
template <class Element, class Threads>
using HalfLoop = MmaLoop<Element, Threads>;
constexpr int GENERIC_BLOCKS = 2; /* What an A100's shared memory allows. */
#endif

template <class Element, class Threads>
using LoopFor = cuda::std::conditional_t<is_half<Element>, HalfLoop<Element, Threads>,
                                         FloatLoop<Element, Threads>>;
