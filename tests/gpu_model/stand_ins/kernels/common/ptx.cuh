/* The part of the kernels' ptx.cuh that the modelled ones use. */
#pragma once

#include "kernels/common/element.cuh"

DEVICE uint32_t thread_index() { return threadIdx.x; }

DEVICE int lane_index() { return static_cast<int>(threadIdx.x % MODEL_LANES); }

DEVICE int warp_index(model_place place = here()) {
  return __shfl_sync(~0U, static_cast<int>(threadIdx.x / MODEL_LANES), 0, place);
}

DEVICE uint32_t opaque(uint32_t value) { return value; }

template <class T>
DEVICE T *in_global_memory(T *pointer) {
  model_use_global_memory(pointer);
  return pointer;
}

template <class Element>
DEVICE void mma_16x8x16(f32 *accum, const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                        model_place place = here()) {
  const model_fragments own = {accum, {a[0], a[1], a[2], a[3]}, {b0, b1}};
  model_meet_warp(place, reinterpret_cast<uintptr_t>(&own),
                  is_f16<Element> ? model_mma_f16 : model_mma_bf16);
}

DEVICE void wait_for_previous_kernel() { model_wait_for_previous_kernel(); }

/* The model has no caches, and runs one kernel at a time. */
DEVICE void drop_cached_data() {}
DEVICE void prefetch_to_l2(const void * /* address */) {}
DEVICE void let_next_kernel_start() {}
