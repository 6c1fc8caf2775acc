/* What LoRA's kernels share: an adapter's matrices, and the rows of tokens that have none. */
#pragma once

#include "kernels/common/faults.cuh"
#include "kernels/common/image.cuh"
#include "kernels/common/launch_order.cuh"
#include "kernels/moe/common.cuh"
#include "lora/schedule.h"

template <class Element>
DEVICE covey_input factor_of(covey_stack_input stack, int64_t adapter) {
  return {static_cast<const Element *>(stack.data) + adapter * stack.expert_stride,
          stack.row_stride, stack.col_stride};
}

/* One of several threads that share some columns of a row, a run at a time. */
struct Columns {
  int first, end, thread, threads;
};

/* For a token whose index is -1 or bad. */
template <class Element, int RUN>
DEVICE void pass_over(const covey_lora_launch &launch, int64_t token, Columns cols) {
  const covey_lora_problem &p = launch.work.problem;
  const bool is_bad = covey_adapter_of(&p, token) != -1;
  if (is_bad && cols.first == 0 && cols.thread == 0)
    report_fault(launch.error_flag, covey_fault_report(token, COVEY_FAULT_ADAPTER));
  if (covey_adds_in_place(&p)) return;
  Run<Element, RUN> run;
#pragma unroll
  for (Element &element : run.elements) element = Element(is_bad ? NAN : 0.0F);
  for (int col = cols.first + cols.thread * RUN; col < cols.end; col += cols.threads * RUN) {
    if (p.base.data && !is_bad) run = Run<Element, RUN>::load(p.base, token, col);
    run.store(p.out, token, col);
  }
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `function` names a template */
#define DEFINE_LORA_KERNEL(family, variant, threads, shared, bytes, function, blocks)              \
  extern "C" __global__ void __launch_bounds__(threads, blocks)                                    \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ covey_lora_launch launch) {            \
    function<COVEY_ELEMENT>(launch);                                                               \
  }
/* NOLINTEND(bugprone-macro-parentheses) */
