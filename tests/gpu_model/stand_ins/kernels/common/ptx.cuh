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

/* Shared addresses count from a byte that lies near all static memory. */
inline char shared_origin;

DEVICE uint32_t shared_address(const void *pointer) {
  return reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(&shared_origin);
}

template <class T>
DEVICE T *at_shared_address(uint32_t address) {
  return reinterpret_cast<T *>(reinterpret_cast<intptr_t>(&shared_origin) +
                               static_cast<int32_t>(address));
}

template <class T>
DEVICE T load_shared(uint32_t address) {
  return *at_shared_address<T>(address);
}

/* A copy arrives at once, so the model misses a wait that is left out. */
template <int BYTES>
DEVICE void copy_async_if(bool valid, uint32_t to, const void *from) {
  using Run = AlignedArray<char, BYTES>;
  *at_shared_address<Run>(to) = valid ? *static_cast<const Run *>(from) : Run{};
}

DEVICE void commit_copies() {}

template <int PENDING>
DEVICE void wait_for_copies() {}

template <bool TRANSPOSE>
DEVICE void load_matrices(uint32_t (&to)[4], uint32_t from, model_place place = here()) {
  static_assert(!TRANSPOSE, "no modelled kernel needs that");
  const uint64_t *rows = model_meet_warp(place, from, nullptr);
  for (int at = 0; at < 4; ++at)
    to[at] = at_shared_address<uint32_t>(rows[8 * at + lane_index() / 4])[lane_index() % 4];
}

DEVICE void wait_for_previous_kernel() { model_wait_for_previous_kernel(); }

/* The model has no caches, and runs one kernel at a time. */
DEVICE void drop_cached_data() {}
DEVICE void prefetch_to_l2(const void * /* address */) {}
DEVICE void let_next_kernel_start() {}
