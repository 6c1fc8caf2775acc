/* All that the kernels know of dtypes: each one's element type, and what that accumulates in. */
#pragma once

#include <cuda/std/type_traits>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/dtype.h"

#define DEVICE __device__ __forceinline__

using f16 = __half;
using bf16 = __nv_bfloat16;
using f32 = float;
using f64 = double;

template <covey_dtype OWN_DTYPE, class OwnAccumulator>
struct ElementRow {
  static constexpr covey_dtype DTYPE = OWN_DTYPE;
  using Accumulator = OwnAccumulator;
};

/* A type without a row does not compile. */
template <class Element>
struct ElementTraits;
/* clang-format off */
template <> struct ElementTraits<f16>  : ElementRow<COVEY_F16,  f32> {};
template <> struct ElementTraits<bf16> : ElementRow<COVEY_BF16, f32> {};
template <> struct ElementTraits<f32>  : ElementRow<COVEY_F32,  f32> {};
template <> struct ElementTraits<f64>  : ElementRow<COVEY_F64,  f64> {};
/* clang-format on */

static_assert(COVEY_DTYPE_COUNT == 1 + 4,
              "a new dtype needs a row, and a place in the lists below");

template <class Element>
using Accumulator = typename ElementTraits<Element>::Accumulator;

template <class Element>
constexpr bool is_f16 = cuda::std::is_same_v<Element, f16>;

/* A 16-bit float, which tensor cores multiply as it is. round_pair, ptx.cuh and wgmma.cuh take one
 * that is not f16 for bf16. */
template <class Element>
constexpr bool is_half = is_f16<Element> || cuda::std::is_same_v<Element, bf16>;

DEVICE bool is_half_dtype(covey_dtype dtype) { return dtype == COVEY_F16 || dtype == COVEY_BF16; }

/* Whether its range is less than its accumulator's. */
template <class Element>
constexpr bool has_short_range = is_f16<Element>;

/* Returns work(Element()) for the type that `dtype` names. That must be one of the candidates, so
 * the last needs no test. */
template <class First, class... Others, class Work>
DEVICE auto with_element_among(covey_dtype dtype, Work work) {
  if constexpr (sizeof...(Others) == 0) {
    return work(First());
  } else {
    if (dtype == ElementTraits<First>::DTYPE) return work(First());
    return with_element_among<Others...>(dtype, work);
  }
}

template <class Work>
DEVICE void with_element(covey_dtype dtype, Work work) {
  switch (dtype) {
  case COVEY_F16: work(f16()); break;
  case COVEY_BF16: work(bf16()); break;
  case COVEY_F32: work(f32()); break;
  default: with_element_among<f64>(dtype, work); break;
  }
}

/* For an inner loop, whose dtype is usually f32. */
template <class Work>
DEVICE auto with_element_mostly_f32(covey_dtype dtype, Work work) {
  return with_element_among<f32, f64, f16, bf16>(dtype, work);
}

/* For a dtype that accumulates in Accum. */
template <class Accum, class Work>
DEVICE auto with_element_of(covey_dtype dtype, Work work) {
  if constexpr (cuda::std::is_same_v<Accum, f32>) {
    return with_element_among<f16, bf16, f32>(dtype, work);
  } else {
    return with_element_among<Accum>(dtype, work);
  }
}

/* Two 16-bit elements in one register, `low` at the lower address. */
template <class Element>
DEVICE uint32_t round_pair(f32 low, f32 high) {
  static_assert(is_half<Element>);
  uint32_t pair;
  if constexpr (is_f16<Element>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

/* Its reverse, in one instruction for each element. */
template <class Element>
DEVICE void widen_pair(uint32_t pair, f32 *to) {
  if constexpr (is_f16<Element>) {
    to[0] = __ushort_as_half(pair & 0xFFFFU), to[1] = __ushort_as_half(pair >> 16);
  } else {
    to[0] = __uint_as_float(pair << 16), to[1] = __uint_as_float(pair & 0xFFFF0000U);
  }
}

/* Neighbours that one instruction moves, up to 16 bytes at a time. */
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) AlignedArray {
  T values[COUNT];
};
