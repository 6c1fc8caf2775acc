/* What a source of problems hands to a main loop, which knows nothing else. */
#pragma once

#include "gemm/product.h"
#include "gemm/split_k.h"
#include "kernels/common/ptx.cuh"

/* Where a tile's accumulators go: D = alpha * accum + beta * C + bias, over `extent` of those
 * matrices. */
struct TileOutput {
  covey_output d;
  covey_addends addends;
  double alpha;
  covey_extent extent;
  covey_dtype out_dtype, bias_dtype;
};

/* The output of one part of a split m by n product: its bare sums, in scratch. */
DEVICE TileOutput output_of_part(char *accum, covey_dtype out_dtype, int64_t m, int64_t n,
                                 uint32_t part, const covey_extent &extent) {
  const covey_dtype dtype = covey_accumulator_dtype(out_dtype);
  const uint32_t elements = static_cast<uint32_t>(m) * static_cast<uint32_t>(n) * part;
  const covey_input none = {nullptr, 0, 1};
  return {
      {accum + elements * covey_dtype_size(dtype), n, 1}, {none, none, 0}, 1, extent, dtype, dtype};
}

/* The generic kernel multiplies the extent's rows of `a` by its columns of `b`, over 0 to k. */
struct GenericInput {
  covey_operand a, b;
  int64_t k;
  bool allow_tf32;
};

DEVICE GenericInput input_of_range(const covey_product &p, int element_bytes, covey_k_range range,
                                   bool allow_tf32) {
  return {covey_operand_from(p.a, element_bytes, 0, 0, range.first),
          covey_operand_from(p.b, element_bytes, 0, 0, range.first), range.length, allow_tf32};
}

/* The sm90 kernel multiplies `length` lines or elements of each map, from `first` on. */
struct Sm90Operand {
  const void *map;
  int first, length;
  bool k_major;
  bool shared; /* The pair's other block needs the same ones. */
  int first_k;
  int outer[2]; /* For a ragged product's maps, which have four dimensions. */
};

constexpr int A_BOXES = 2, B_BOXES = 4, STAGE_BOXES = A_BOXES + B_BOXES;

DEVICE int box_count(int length) { return (length + COVEY_SM90_BOX - 1) / COVEY_SM90_BOX; }

/* How steps through K lie in a stage. A thin tile has several in each, to keep enough in flight. */
struct Packing {
  int steps, step_boxes, a_boxes;

  static DEVICE Packing single() { return {1, STAGE_BOXES, A_BOXES}; }

  static DEVICE Packing for_sides(int rows, int cols) {
    const int boxes = box_count(rows) + box_count(cols);
    return {boxes > 3 ? 1 : 5 - boxes, boxes, box_count(rows)};
  }

  DEVICE Packing uniform() const {
    return {warp_uniform(steps), warp_uniform(step_boxes), warp_uniform(a_boxes)};
  }
};

struct Sm90Input {
  Sm90Operand a, b;
  int k;      /* The maps give zeros beyond it, unless the source trims K. */
  int k_head; /* How much of it is another group's. */
  int width;  /* The columns to multiply, which may be more than B's. */
  int span;   /* How much of K goes into one first-level sum, in a long kernel. */
  Packing packing;
};

/* What a ragged product adds to an sm90 tile's output. */
struct Sm90Finish {
  const void *map; /* D's, or null; and the tile's first element in it. */
  int corner[4];
  int head;        /* Columns of accumulators that come before the output's extent. */
  bool transposed; /* The accumulators' columns are the output's rows. */
};

struct Sm90Tile {
  Sm90Input input;
  TileOutput output;
  Sm90Finish finish;
};
