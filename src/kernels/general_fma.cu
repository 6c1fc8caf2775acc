/* The general kernel for f32 and f64, in their full precision through fused multiply-adds. */
#include "kernels/general.cuh"

/* Brings SIDE by DEPTH elements into shared memory as [k][side]. cp.async moves one element of this
 * size at a time, so every layout takes the same path. */
template <class Element, int SIDE, int DEPTH, class Threads>
struct ElementLoader {
  static constexpr int SIZE = sizeof(Element);
  static constexpr int PITCH = SIDE + 16 / SIZE; /* The padding staggers the banks along K. */
  static constexpr int BYTES = DEPTH * PITCH * SIZE;
  static constexpr int PASSES = SIDE * DEPTH / Threads::THREADS;

  const Element *next; /* This thread's first element of the next step. */
  int64_t pass_stride, step_stride;
  int side, k;           /* Of that element in the tile. */
  int side_step, k_step; /* From one pass to the next. */
  int length;

  /* Neighbouring threads take neighbours in memory. */
  DEVICE ElementLoader(const covey_operand &operand, int64_t first, int side_length)
      : length(side_length) {
    const bool k_major = operand.k_major;
    const int64_t side_stride = k_major ? operand.pitch : operand.step;
    const int64_t k_stride = k_major ? operand.step : operand.pitch;
    side = k_major ? Threads::thread() / DEPTH : Threads::thread() % SIDE;
    k = k_major ? Threads::thread() % DEPTH : Threads::thread() / SIDE;
    side_step = k_major ? Threads::THREADS / DEPTH : 0;
    k_step = k_major ? 0 : Threads::THREADS / SIDE;
    next = static_cast<const Element *>(operand.data) + (first + side) * side_stride + k * k_stride;
    pass_stride = side_step * side_stride + k_step * k_stride;
    step_stride = DEPTH * k_stride;
  }

  DEVICE void load(char *panel, int depth) {
    const Element *from = next;
    int at_side = side, at_k = k;
#pragma unroll 4
    for (int pass = 0; pass < PASSES; ++pass) {
      const bool valid = at_side < length && at_k < depth;
      copy_async<SIZE>(shared_address(panel) + (at_k * PITCH + at_side) * SIZE, from,
                       valid ? SIZE : 0);
      from += pass_stride;
      at_side += side_step;
      at_k += k_step;
    }
    next += step_stride;
  }
};

/* Each lane computes the sums that mma.sync would give it, so the epilogue is the same. */
template <class Element, class Threads>
struct FmaLoop {
  static constexpr int DEPTH = (Threads::IS_WARP ? 64 : 128) / sizeof(Element);
  using Loader = ElementLoader<Element, Threads::ROWS, DEPTH, Threads>;
  static constexpr int STAGE_BYTES = 2 * Loader::BYTES;
  static_assert(Threads::ROWS == Threads::COLS && Threads::WARP_COLS == 32 && DEPTH % 4 == 0);

  Loader a, b;
  int row, col; /* Of this lane's first sum. */

  DEVICE FmaLoop(const GeneralInput &input, const covey_extent &extent, int top, int left)
      : a(input.a, extent.row, extent.rows), b(input.b, extent.col, extent.cols),
        row(top + lane_index() / 4), col(left + lane_index() % 4 * 2) {}

  DEVICE void load(char *stage, int depth) {
    a.load(stage, depth);
    b.load(stage + Loader::BYTES, depth);
  }

  DEVICE void settle(char * /* stage */) const {}

  DEVICE void multiply(Element *sums, const char *stage, int depth) const {
    const Element *a_line = reinterpret_cast<const Element *>(stage) + row;
    const Element *b_line = reinterpret_cast<const Element *>(stage + Loader::BYTES) + col;
#pragma unroll 1
    for (int k = 0; k < depth; k += 4) {
#pragma unroll
      for (int step = 0; step < 4; ++step, a_line += Loader::PITCH, b_line += Loader::PITCH) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const auto pair = *reinterpret_cast<const Run<Element, 2> *>(b_line + 8 * j);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            Element *two = sums + (i / 2 * 16 + j * 4 + i % 2 * 2);
            two[0] += a_line[8 * i] * pair.values[0];
            two[1] += a_line[8 * i] * pair.values[1];
          }
        }
      }
    }
  }
};

#define DEFINE_KERNEL(family, element, dtype, size)                                                \
  COVEY_DEFINE_GENERAL_KERNEL(FmaLoop, family, element, size)
COVEY_GENERAL_FMA_KERNELS(DEFINE_KERNEL)
