/* Puts new keys and values into their pages, and rotates keys and queries. A warp takes one head of
 * one token, so that even a single sequence's step waits for few loads in a row. */
#include "attention/append.h"
#include "kernels/common/faults.cuh"

namespace {

constexpr int WARPS = COVEY_APPEND_THREADS / 32;
/* A lane loads so many elements before it stores any, so that the loads overlap. */
constexpr int BATCH = 4;

template <class Angle>
DEVICE Angle angle_at(covey_input table, int64_t position, int angle) {
  return in_global_memory(static_cast<const Angle *>(
      table.data))[position * table.row_stride + angle * table.col_stride];
}

template <class Element, class Angle>
DEVICE Element element_of(const covey_rotary &rotary, const covey_append_row &row, int d) {
  using Accum = Accumulator<Element>;
  const Element *from = in_global_memory(static_cast<const Element *>(row.from)) + row.from_at;
  if (row.is_nan) return Element(NAN);
  const Element own = from[d * row.from_stride];
  if (d >= row.rotary_dim) return own;
  const covey_rotation turn = covey_rotation_of(&rotary, d);
  const auto partner = Accum(from[turn.partner * row.from_stride]);
  const auto cosine = Accum(angle_at<Angle>(rotary.cos, row.position, turn.angle));
  const auto sine = Accum(angle_at<Angle>(rotary.sin, row.position, turn.angle));
  return Element(Accum(own) * cosine + Accum(turn.sign) * partner * sine);
}

template <class Element, class Angle>
DEVICE void write_row(const covey_rotary &rotary, const covey_append_row &row) {
#pragma unroll 1
  for (int first = lane_index(); first < row.dim; first += 32 * BATCH) {
    Element values[BATCH];
#pragma unroll
    for (int at = 0; at < BATCH; ++at)
      values[at] = element_of<Element, Angle>(rotary, row, min(first + 32 * at, row.dim - 1));
    Element *to = in_global_memory(static_cast<Element *>(row.to)) + row.to_at;
#pragma unroll
    for (int at = 0; at < BATCH; ++at) {
      if (first + 32 * at < row.dim) to[(first + 32 * at) * row.to_stride] = values[at];
    }
  }
}

template <class Element>
DEVICE void write_row_of(const covey_append &a, const covey_append_row &row) {
  const covey_rotary &rotary = a.problem.rotary;
  if (sizeof(Element) == 2 && rotary.dtype != a.dtype) {
    write_row<Element, Accumulator<Element>>(rotary, row);
  } else {
    write_row<Element, Element>(rotary, row);
  }
}

} // namespace

extern "C" __global__ void __launch_bounds__(COVEY_APPEND_THREADS)
    covey_append_to_pages(const __grid_constant__ covey_append a) {
  const covey_append_problem &p = a.problem;
  const int64_t rows = covey_append_rows(&p);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (blockIdx.x == 0 && threadIdx.x == 0 && p.q_offsets) p.q_offsets[0] = 0;
#pragma unroll 1
  for (int64_t at = blockIdx.x * WARPS + threadIdx.x / 32; at < p.sequences * rows;
       at += gridDim.x * WARPS) {
    const int64_t sequence = at / rows, index = at - sequence * rows;
    const covey_append_slots slots = covey_append_slots_of(&a, sequence);
    const covey_append_row row = covey_append_row_at(&a, sequence, slots, index);
    if (lane_index() == 0) {
      if (index == 0) covey_write_append_numbers(&p, sequence, slots);
      const uint64_t report = index == 0 && slots.report ? slots.report : row.report;
      if (report) report_fault(a.error_flag, report);
    }
    switch (a.dtype) {
    case COVEY_F16: write_row_of<f16>(a, row); break;
    case COVEY_BF16: write_row_of<bf16>(a, row); break;
    case COVEY_F32: write_row_of<f32>(a, row); break;
    case COVEY_F64: write_row_of<f64>(a, row); break;
    case COVEY_DTYPE_DEFAULT: break;
    }
  }
}
