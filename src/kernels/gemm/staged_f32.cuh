/* The staged kernel's tiles of f32. Operands pass through registers, where they are made
 * K-major, and rounded or split for the tensor cores. */
#pragma once

#include "kernels/common/wgmma_tf32.cuh"
#include "kernels/gemm/direct_epilogue.cuh"
#include "kernels/gemm/staged_steps.cuh"

/* ---- From global memory to registers ---- */

constexpr int F32_STEP = 32, STEP_BYTES = F32_STEP * sizeof(f32); /* Of K. */
constexpr int RUN_LENGTH = 4;

using Run = AlignedArray<f32, RUN_LENGTH>; /* Neighbours along K. */

/* A thread's share of one operand's step: the same run of every 32nd row or column. Lanes are
 * neighbours along the operand's lines. Past the tile's side, runs stay zero. */
template <int LENGTH>
struct RunLoader {
  static constexpr int SIZE = sizeof(f32), RUNS = LENGTH / 32;

  Run runs[RUNS] = {};
  const char *next;
  int32_t pitch;
  int side, place; /* Of the first run; its place is counted in runs along K. */
  int sides_left;
  bool k_major, is_aligned;

  DEVICE RunLoader(const covey_operand &operand, int length)
      : pitch(static_cast<int32_t>(operand.pitch)), k_major(operand.k_major) {
    const auto thread = static_cast<int>(thread_index());
    side = k_major ? thread / 8 : thread % 32;
    place = k_major ? thread % 8 : thread / 32;
    sides_left = length - side;
    next = static_cast<const char *>(
        covey_operand_from(with_unit_step(operand), SIZE, 0, side, int64_t{RUN_LENGTH} * place)
            .data);
    is_aligned =
        (reinterpret_cast<uintptr_t>(operand.data) | static_cast<uint32_t>(pitch) * SIZE) % 16 == 0;
  }

  /* `left` of K has not been loaded yet. Zeros follow it. */
  DEVICE void load(int left) {
    const char *from = next;
    if (left < F32_STEP) {
      load_last(left - RUN_LENGTH * place);
    } else if (!k_major) {
#pragma unroll
      for (int k = 0; k < RUN_LENGTH; ++k, from = stepped(from, pitch, SIZE)) {
#pragma unroll
        for (int at = 0; at < RUNS; ++at)
          read_if(has(at), runs[at].values[k], from + 32 * at * SIZE);
      }
    } else if (is_aligned) {
#pragma unroll
      for (int at = 0; at < RUNS; ++at, from = stepped(from, pitch, 32 * SIZE))
        read_if(has(at), runs[at], from);
    } else {
#pragma unroll
      for (int at = 0; at < RUNS; ++at, from = stepped(from, pitch, 32 * SIZE)) {
#pragma unroll
        for (int k = 0; k < RUN_LENGTH; ++k) read_if(has(at), runs[at].values[k], from + k * SIZE);
      }
    }
    next = stepped(next, k_major ? 1 : pitch, STEP_BYTES);
  }

private:
  DEVICE bool has(int at) const { return 32 * at < sides_left; }

  template <class T>
  static DEVICE void read_if(bool is_wanted, T &to, const char *from) {
    if (is_wanted) to = *in_global_memory(reinterpret_cast<const T *>(from));
  }

  DEVICE void load_last(int own_left) {
    const char *first = next;
#pragma unroll
    for (int at = 0; at < RUNS; ++at, first = stepped(first, k_major ? pitch : 1, 32 * SIZE)) {
      const char *from = first;
      runs[at] = {};
#pragma unroll
      for (int k = 0; k < RUN_LENGTH; ++k, from = stepped(from, k_major ? 1 : pitch, SIZE))
        read_if(has(at) && k < own_left, runs[at].values[k], from);
    }
  }
};

/* Registers hold only one step, which does not hide main memory's latency. So each thread asks L2
 * for 128 bytes of a later step: the first warpgroup for A's, and the second for B's. */
struct Prefetcher {
  static constexpr int AHEAD = 3;
  const char *next;
  int32_t apart; /* Elements from one k to the next. */
  int k_left;    /* From the k of `next` on. */

  DEVICE explicit Prefetcher(const StagedTile &tile) {
    const auto thread = static_cast<int>(thread_index()), own = thread % STAGED_ROWS;
    const bool is_b = thread >= STAGED_ROWS;
    const covey_operand operand =
        with_unit_step(is_b ? covey_operand(tile.input.b) : covey_operand(tile.input.a));
    const int side = operand.k_major ? own : own % 4 * 32,
              k = F32_STEP + (operand.k_major ? 0 : own / 4);
    next = static_cast<const char *>(covey_operand_from(operand, sizeof(f32), 0, side, k).data);
    apart = operand.k_major ? 1 : static_cast<int32_t>(operand.pitch);
    k_left = side < (is_b ? +tile.cols : +tile.rows) ? static_cast<int>(tile.input.k) - k : 0;
#pragma unroll
    for (int step = 1; step < AHEAD; ++step) ask();
  }

  DEVICE void ask() {
    if (k_left > 0) prefetch_to_l2(next);
    next = stepped(next, apart, STEP_BYTES);
    k_left -= F32_STEP;
  }
};

/* What the loops share. One of STAGE_BYTES is filled while the other is multiplied. */
template <int COLS, int STAGE_BYTES>
struct RegisterLoop {
  static constexpr int DEPTH = F32_STEP, ACCUMS = COLS / 2, AHEAD = 1;
  static_assert(2 * STAGE_BYTES <= COVEY_STAGED_FLOAT_SHARED_BYTES && STAGE_BYTES % 1024 == 0);

  RunLoader<STAGED_ROWS> a;
  RunLoader<COLS> b;
  Prefetcher prefetcher;
  uint32_t shared;

  DEVICE explicit RegisterLoop(const StagedTile &tile)
      : a(tile.input.a, tile.rows), b(tile.input.b, tile.cols), prefetcher(tile),
        shared(tile.shared) {}

  DEVICE uint32_t stage_of(uint32_t step) const { return shared + step % 2 * STAGE_BYTES; }

  DEVICE void load(int /* step */, int left) {
    if (left <= 0) return;
    a.load(left);
    b.load(left);
    prefetcher.ask();
  }
};

/* ---- Loops whose stages hold whole elements: a swizzled line for each row, then each column ----
 */

DEVICE uint32_t run_offset(int side, int place) {
  return side * STEP_BYTES + (place ^ side % 8) * 16;
}

template <int COLS>
struct LineLoop : RegisterLoop<COLS, (STAGED_ROWS + COLS) * STEP_BYTES> {
  using RegisterLoop<COLS, (STAGED_ROWS + COLS) * STEP_BYTES>::RegisterLoop;
  static constexpr int B_AT = STAGED_ROWS * STEP_BYTES;

  template <class Convert>
  DEVICE void stage_as(int step, Convert convert) const {
    const auto store = [&](const auto &loader, uint32_t lines) {
      const uint32_t first = lines + run_offset(loader.side, loader.place);
#pragma unroll
      for (int at = 0; at < loader.RUNS; ++at) {
        Run run = loader.runs[at];
#pragma unroll
        for (f32 &value : run.values) value = convert(value);
        store_shared(first + 32 * STEP_BYTES * at, run);
      }
    };
    store(this->a, this->stage_of(step));
    store(this->b, this->stage_of(step) + B_AT);
  }

  DEVICE void stage(int step) const {
    stage_as(step, [](f32 value) { return value; });
  }
};

template <int COLS>
struct Tf32Loop : LineLoop<COLS> {
  using LineLoop<COLS>::LineLoop;

  DEVICE void stage(int step) const {
    this->stage_as(step, [](f32 value) {
      uint32_t rounded;
      asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
      return __uint_as_float(rounded);
    });
    publish_to_wgmma();
  }

  DEVICE void multiply(f32 *accum, int step, int group) const {
    const uint32_t stage = this->stage_of(step);
    wgmma_tf32_lines<COLS>(accum, stage + group * GROUP_ROWS * STEP_BYTES, stage + this->B_AT,
                           true);
    wgmma_wait<0>();
    pin_registers<COLS / 2>(accum);
  }
};

/* Fused multiply-adds, into accumulators that lie as wgmma's. */
template <int COLS>
struct FmaLoop : LineLoop<COLS> {
  using LineLoop<COLS>::LineLoop;

  DEVICE void multiply(f32 *accum, int step, int /* group */) const {
    const LanePlace own = LanePlace::in_block(warp_index() * BLOCK_ROWS, 0);
    const uint32_t stage = this->stage_of(step);
#pragma unroll 1
    for (int place = 0; place < STEP_BYTES / 16; ++place) {
      const uint32_t row = stage + run_offset(own.line, place);
      const Run rows[2] = {load_shared<Run>(row), load_shared<Run>(row + 8 * STEP_BYTES)};
#pragma unroll
      for (int at = 0; at < COLS / 4; ++at) {
        const auto col = load_shared<Run>(stage + this->B_AT + run_offset(own.col + at % 2, place) +
                                          at / 2 * 8 * STEP_BYTES);
#pragma unroll
        for (int term = 0; term < 8; ++term)
          accum[at / 2 * 4 + term % 2 * 2 + at % 2] +=
              rows[term % 2].values[term / 2] * col.values[term / 2];
      }
    }
  }
};

/* ---- f32 as three bf16 parts ---- */

/* An f32 is the exact sum of three bf16, each 2^-8 or less of the one before. Of the nine products
 * of two numbers' parts, three are below f32's rounding, and tensor cores compute the other six.
 * They truncate their sums, so each step starts from zero with its smallest products, and is then
 * added to the accumulators with rounding.
 *
 * That fails for infinities, NaN, and numbers so small that a product of parts may be subnormal. A
 * tile that meets one is multiplied again by FmaLoop. */
template <int COLS>
struct SplitLoop : RegisterLoop<COLS, 3 * (STAGED_ROWS + COLS) * STEP_BYTES / 2> {
  using RegisterLoop<COLS, 3 * (STAGED_ROWS + COLS) * STEP_BYTES / 2>::RegisterLoop;
  /* Each part has a plane of lines, under the 64-byte swizzle. */
  static constexpr int LINE_BYTES = STEP_BYTES / 2, B_AT = STAGED_ROWS * LINE_BYTES;
  static constexpr int PLANE_BYTES = B_AT + COLS * LINE_BYTES;
  enum Part { HIGH, MIDDLE, LOW };

  uint32_t rests = 0;   /* Its lower half has whatever three parts did not hold. */
  uint32_t least = ~0U; /* In each half: the least high part that is not zero, less one. */

  DEVICE void stage(int step) {
    store(this->a, this->stage_of(step));
    store(this->b, this->stage_of(step) + B_AT);
    publish_to_wgmma();
  }

  DEVICE void multiply(f32 *accum, int step, int group) const {
    constexpr Part PRODUCTS[6][2] = {{LOW, HIGH},    {HIGH, LOW},    {MIDDLE, MIDDLE},
                                     {MIDDLE, HIGH}, {HIGH, MIDDLE}, {HIGH, HIGH}};
    const uint64_t a = descriptor(this->stage_of(step) + group * GROUP_ROWS * LINE_BYTES),
                   b = descriptor(this->stage_of(step) + B_AT);
    f32 sums[COLS / 2];
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < 12; ++at) {
      const auto moved = [&](int operand) {
        return (PRODUCTS[at / 2][operand] * PLANE_BYTES + at % 2 * 32) / 16;
      };
      wgmma<bf16, COLS, true, true>(sums, a + moved(0), b + moved(1), at > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers<COLS / 2>(sums);
#pragma unroll
    for (int at = 0; at < COLS / 2; ++at) accum[at] += sums[at];
  }

  DEVICE bool has_failed() const {
    constexpr uint32_t LEAST_SAFE = (127 - 58) << 7; /* 2^-58 as a bf16. */
    return rests % 0x10000 != 0 || min(least % 0x10000, least >> 16) < LEAST_SAFE - 1;
  }

private:
  static DEVICE uint64_t descriptor(uint32_t address) {
    constexpr uint64_t from_128_to_64 = uint64_t{1} << 62; /* The next kind of swizzle. */
    return wgmma_descriptor(address, 0, 8 * LINE_BYTES) + from_128_to_64;
  }

  /* Returns the pair rounded, and leaves what remains of it. */
  static DEVICE uint32_t take_part(f32 *pair) {
    const uint32_t part = round_pair<bf16>(pair[0], pair[1]);
    f32 taken[2];
    widen_pair<bf16>(part, taken);
    pair[0] -= taken[0], pair[1] -= taken[1];
    return part;
  }

  template <class Loader>
  DEVICE void store(const Loader &loader, uint32_t lines) {
    const uint32_t first =
        lines + loader.side * LINE_BYTES + (loader.place ^ loader.side / 2 % 4 * 2) * 8;
#pragma unroll
    for (int at = 0; at < Loader::RUNS; ++at) {
      Run run = loader.runs[at];
      AlignedArray<uint32_t, 2> parts[3];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        f32 *pair = run.values + 2 * half;
        parts[HIGH].values[half] = take_part(pair);
        parts[MIDDLE].values[half] = take_part(pair);
        const uint32_t low[2] = {__float_as_uint(pair[0]), __float_as_uint(pair[1])};
        parts[LOW].values[half] = __byte_perm(low[0], low[1], 0x7632);
        rests |= low[0] | low[1];
        least = __viaddmin_u16x2(parts[HIGH].values[half] & 0x7FFF7FFF, ~0U, least);
      }
#pragma unroll
      for (int part = 0; part < 3; ++part)
        store_shared(first + part * PLANE_BYTES + 32 * LINE_BYTES * at, parts[part]);
    }
  }
};

/* ---- Tiles ---- */

/* Products that overflow may do so in both directions, which would make NaN of an infinity. */
template <int COUNT>
DEVICE bool are_far_from_overflow(const f32 *accum) {
  bool all = true;
#pragma unroll
  for (int at = 0; at < COUNT; ++at) all &= fabsf(accum[at]) < 0x1p126F;
  return all;
}

template <int COLS, class Upper>
DEVICE void run_f32_tile(const StagedTile &tile, const TileOutput &out, Upper &upper) {
  /* SplitLoop adds to its accumulators only once in each step. */
  constexpr int SPLIT_SPAN = 8192, FMA_SPAN = covey_generic_span(sizeof(f32));
  f32 accum[COLS / 2];
  if (tile.input.allow_tf32) {
    multiply_steps<Tf32Loop<COLS>>(tile, TF32_SPAN, accum, upper);
  } else {
    const bool has_failed =
        multiply_steps<SplitLoop<COLS>>(tile, SPLIT_SPAN, accum, upper).has_failed();
    if (__syncthreads_or(has_failed || !are_far_from_overflow<COLS / 2>(accum)))
      multiply_steps<FmaLoop<COLS>>(tile, FMA_SPAN, accum, upper);
  }
  using Finish = DirectEpilogue<f32>;
  const LanePlace first = LanePlace::in_block(warp_index() * BLOCK_ROWS, 0);
  Finish::run<COLS / Finish::COLS>(out, accum, COLS / Finish::COLS,
                                   [&](int piece) { return first.moved(0, piece * Finish::COLS); });
}
