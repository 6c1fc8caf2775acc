/* The kernels' element.cuh, with its one instruction spelled in C++. */
#pragma once

#define round_pair round_pair_in_ptx
#include_next "kernels/common/element.cuh"
#undef round_pair

template <class Element>
DEVICE uint32_t round_pair(f32 low, f32 high) {
  return same_bits<uint32_t>(AlignedArray<Element, 2>{{Element(low), Element(high)}});
}
