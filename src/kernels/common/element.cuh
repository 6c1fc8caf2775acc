/* The element types, and what each accumulates in. */
#pragma once

#include <cuda/std/type_traits>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define DEVICE __device__ __forceinline__

using f16 = __half;
using bf16 = __nv_bfloat16;
using f32 = float;
using f64 = double;

template <class Element>
using Accumulator = cuda::std::conditional_t<sizeof(Element) == 8, f64, f32>;

template <class Element>
constexpr bool is_f16 = cuda::std::is_same_v<Element, f16>;

/* Two 16-bit elements in one register, `low` at the lower address. */
template <class Element>
DEVICE uint32_t round_pair(f32 low, f32 high) {
  uint32_t pair;
  if constexpr (is_f16<Element>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

/* Neighbours that one instruction moves, up to 16 bytes at a time. */
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) AlignedArray {
  T values[COUNT];
};
