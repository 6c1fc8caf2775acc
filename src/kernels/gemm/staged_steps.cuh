/* How the staged kernel's two warpgroups go through a tile's K.
 *
 * Both load, and each multiplies 64 of the tile's rows. Between two barriers the first multiplies
 * and then stages the next step, while the second stages and then multiplies. So one of them keeps
 * the tensor cores busy while the other works on the operands. */
#pragma once

#include <cuda/ptx>

#include "gemm/staged.h"
#include "kernels/common/second_level.cuh"
#include "kernels/gemm/tile.cuh"

constexpr int STAGED_ROWS = 128, GROUP_ROWS = 64;

/* The operands start at the tile's first row and column. */
struct StagedTile {
  GenericInput input;
  int rows, cols;
  uint32_t shared;
};

/* The operand as it is, but the compiler knows more of it. */
DEVICE covey_operand with_unit_step(const covey_operand &operand) {
  return {operand.data, static_cast<int32_t>(operand.pitch), 1, operand.k_major};
}

/* wgmma reads through the async proxy, which does not otherwise see this thread's writes. */
DEVICE void publish_to_wgmma() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

/* A Loop has steps of DEPTH along K. It starts to `load` a step AHEAD steps before it must `stage`
 * it; and `multiply` adds a staged step to its ACCUMS accumulators. `span` of K is one first-level
 * sum. On return nobody reads the stages any more. */
template <class Loop, class Accum, class Upper>
DEVICE Loop multiply_steps(const StagedTile &tile, int span, Accum *accum, Upper &upper) {
  /* Not the aligned form: the warpgroups reach it by different instructions. */
  const auto meet = [] { __barrier_sync_count(1, COVEY_STAGED_THREADS); };
  const int group = warp_index() / 4, k = static_cast<int>(tile.input.k);
  const int steps = (k + Loop::DEPTH - 1) / Loop::DEPTH, span_steps = span / Loop::DEPTH;
  const bool has_rows = group * GROUP_ROWS < tile.rows;
  Loop loop(tile);
#pragma unroll
  for (int at = 0; at < Loop::ACCUMS; ++at) accum[at] = 0;
  int step = -group - Loop::AHEAD;
#pragma unroll 1
  for (int span_end = span_steps;; span_end += span_steps) {
    /* A round starts with its loads, since ptxas would wait at its top for any that it inherits. */
#pragma unroll 1
    for (const int end = min(span_end, steps); step < end; ++step) {
      const int next = step + 1 + group, ahead = next + Loop::AHEAD - 1;
      loop.load(ahead, k - ahead * Loop::DEPTH);
      if (group == 0 && step >= 0) meet();
      if (step >= 0 && has_rows) loop.multiply(accum, step, group);
      if (group == 1 && step >= -1) meet();
      if (next >= 0 && next < steps) loop.stage(next);
    }
    if (__builtin_expect(step == steps, true)) break;
    upper.template take<Loop::ACCUMS, 64>(accum, Loop::ACCUMS, step == span_steps);
  }
  if (group == 0) meet();
  if (steps > span_steps) upper.template give_back<Loop::ACCUMS, 64>(accum, Loop::ACCUMS);
  return loop;
}
