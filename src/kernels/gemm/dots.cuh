/* The generic kernel's way for a warp's output of at most 4 by 4, such as a dot product. Lanes
 * share out K and read global memory directly, since panels would be nearly all padding. */
#pragma once

#include "kernels/common/offsets.cuh"
#include "kernels/common/second_level.cuh"
#include "kernels/gemm/tile.cuh"

template <class Element>
struct Dots {
  using Accum = Accumulator<Element>;

  /* Adds to the lane's first two accumulators, in the epilogue's layout without quads. */
  template <class Upper>
  static DEVICE void multiply(const GenericInput &input, int rows, int cols, Accum *accum,
                              Upper &upper) {
    const Vectors a = vectors_of(input.a, rows);
    const Vectors b = vectors_of(input.b, cols);
    constexpr int RUN = 16 / sizeof(Element);
    const int64_t in_runs = a.has_runs() && b.has_runs() ? input.k & -RUN : 0;
    if (a.count == 1 && b.count == 1) {
      if (in_runs > 0) add_up<1, RUN, 4>(a, b, 0, in_runs, accum, upper);
      if (in_runs < input.k) add_up<1, 1, 8>(a, b, in_runs, input.k, accum, upper);
      return;
    }
    if (in_runs > 0) add_up<COVEY_DOTS_SIDE, RUN, 1>(a, b, 0, in_runs, accum, upper);
    if (in_runs < input.k)
      add_up<COVEY_DOTS_SIDE, 1, SIZE == 2 ? 4 : 2>(a, b, in_runs, input.k, accum, upper);
  }

private:
  static constexpr int SIZE = sizeof(Element), ROUNDS_OF_LEVEL = 16;

  /* A's rows, or B's columns. */
  struct Vectors {
    const char *data;
    int32_t apart, step; /* In elements. */
    int count;

    DEVICE bool has_runs() const {
      const uint32_t strides = count > 1 ? static_cast<uint32_t>(apart) * SIZE : 0;
      return step == 1 && (reinterpret_cast<uintptr_t>(data) | strides) % 16 == 0;
    }

    /* Zeros unless `is_inside`. */
    template <int RUN>
    DEVICE auto load(int vector, int k, bool is_inside) const {
      using Bits = cuda::std::conditional_t<RUN == 1, Element, uint4>;
      const char *from = stepped(stepped(data, step, SIZE * k), apart, SIZE * vector);
      return is_inside && vector < count ? *in_global_memory(reinterpret_cast<const Bits *>(from))
                                         : Bits{};
    }

    DEVICE void skip(int64_t k) { data += k * step * SIZE; }
  };

  static DEVICE Vectors vectors_of(const covey_operand &operand, int count) {
    const auto pitch = static_cast<int32_t>(operand.pitch);
    return {static_cast<const char *>(operand.data), operand.k_major ? pitch : 1,
            operand.k_major ? 1 : pitch, count};
  }

  template <int RUN, class Bits>
  static DEVICE Accum dot(const Bits &a_bits, const Bits &b_bits, Accum sum) {
    Element a[RUN], b[RUN];
    memcpy(a, &a_bits, sizeof a);
    memcpy(b, &b_bits, sizeof b);
#pragma unroll
    for (int at = 0; at < RUN; ++at) sum += Accum(a[at]) * Accum(b[at]);
    return sum;
  }

  /* A lane loads LOADS runs of RUN elements from each of SIDE vectors of both operands. */
  template <int SIDE, int RUN, int LOADS>
  static DEVICE void add_round(const Vectors &a, const Vectors &b, int left, Accum *own) {
    const int lane = lane_index();
    decltype(a.template load<RUN>(0, 0, false)) rows[LOADS][SIDE], cols[LOADS][SIDE];
#pragma unroll
    for (int at = 0; at < LOADS * SIDE; ++at) {
      const int k = RUN * (lane + at / SIDE * 32);
      rows[at / SIDE][at % SIDE] = a.template load<RUN>(at % SIDE, k, k < left);
      cols[at / SIDE][at % SIDE] = b.template load<RUN>(at % SIDE, k, k < left);
    }
#pragma unroll
    for (int at = 0; at < SIDE * SIDE; ++at) {
      Accum sum = SIDE > 1 ? own[at] : 0; /* A lone dot product has long rounds. */
#pragma unroll
      for (int load = 0; load < LOADS; ++load)
        sum = dot<RUN>(rows[load][at / SIDE], cols[load][at % SIDE], sum);
      own[at] = SIDE > 1 ? sum : own[at] + sum;
    }
  }

  template <int SIDE, int RUN, int LOADS, class Upper>
  static DEVICE void add_up(Vectors a, Vectors b, int64_t first, int64_t end, Accum *accum,
                            Upper &upper) {
    constexpr int COUNT = SIDE * SIDE, ROUND = 32 * RUN * LOADS;
    constexpr int64_t SPAN = ROUNDS_OF_LEVEL * ROUND;
    Accum own[COUNT] = {}, lone_total = 0;
    a.skip(first);
    b.skip(first);
    const int64_t length = end - first;
#pragma unroll 1
    for (int64_t later = length;; later -= SPAN) {
#pragma unroll 1
      for (int left = static_cast<int>(min(later, SPAN)); left > 0; left -= ROUND) {
        add_round<SIDE, RUN, LOADS>(a, b, left, own);
        a.skip(ROUND);
        b.skip(ROUND);
      }
      if (later <= SPAN) break;
      if constexpr (SIDE == 1) {
        hand_over(own[0], lone_total);
      } else {
        upper.template take<COUNT, 16>(own, COUNT, later == length);
      }
    }
    if constexpr (SIDE == 1) {
      own[0] += lone_total;
    } else if (length > SPAN) {
      upper.template give_back<COUNT, 16>(own, COUNT);
    }

#pragma unroll
    for (int at = 0; at < SIDE * SIDE; ++at) {
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2)
        own[at] += __shfl_xor_sync(ALL_LANES, own[at], distance);
      const int row = at / SIDE, col = at % SIDE;
      if (lane_index() == 4 * row + col / 2) accum[col % 2] += own[at];
    }
  }
};
