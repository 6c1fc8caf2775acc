/* Instructions of Ampere and later that CUDA C++ has no fitting spelling for. */
#pragma once

#include "kernels/element.cuh"

DEVICE int lane_index() { return static_cast<int>(threadIdx.x % 32); }

/* The shuffle tells the compiler that the whole warp holds one value. */
DEVICE int warp_uniform(int value) { return __shfl_sync(~0U, value, 0); }

DEVICE int warp_index() { return warp_uniform(static_cast<int>(threadIdx.x / 32)); }

DEVICE uint32_t shared_address(const void *pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/* For pointers out of a record, which would otherwise get slower generic loads and stores. */
template <class T>
DEVICE T *in_global_memory(T *pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

/* Writes BYTES to shared memory: `valid` bytes from `from`, then zeros. It reads no more. */
template <int BYTES>
DEVICE void copy_async(uint32_t to, const void *from, int valid) {
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(BYTES),
                 "r"(valid)
                 : "memory");
  }
}

/* 16 bytes from `from`, or else zeros. It takes half the instructions of copy_async. */
DEVICE void copy_async_if(bool valid, uint32_t to, const void *from) {
  asm volatile("{ .reg .pred ignore; setp.eq.b32 ignore, %2, 0;"
               "cp.async.cg.shared.global [%0], [%1], 16, ignore; }" ::"r"(to),
               "l"(from), "r"(static_cast<int>(valid))
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Four 8 by 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
 */
template <bool TRANSPOSE>
DEVICE void load_matrices(uint32_t (&to)[4], uint32_t from) {
  if constexpr (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from)
                 : "memory");
  }
}

/* sums (16 by 8) += a (16 by 16) b (16 by 8) */
template <class Element>
DEVICE void mma_16x8x16(f32 *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define COVEY_MMA(type)                                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                               \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                      \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_f16<Element>) {
    COVEY_MMA("f16");
  } else {
    COVEY_MMA("bf16");
  }
#undef COVEY_MMA
}

/* Returns once the stream's previous kernel has finished and its writes are visible. */
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
