/* Instructions of Ampere and later that CUDA C++ has no fitting spelling for. */
#pragma once

#include "kernels/common/element.cuh"

/* Volatile, or the compiler would work out the addresses of every path ahead of the loops, and keep
 * them all in registers. */
DEVICE uint32_t thread_index() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

DEVICE int lane_index() { return static_cast<int>(thread_index() % 32); }

/* The shuffle tells the compiler that the whole warp holds one value. */
DEVICE int warp_uniform(int value) { return __shfl_sync(~0U, value, 0); }

DEVICE const char *warp_uniform(const char *pointer) {
  /* NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle takes numbers */
  return reinterpret_cast<const char *>(__shfl_sync(~0U, reinterpret_cast<uintptr_t>(pointer), 0));
}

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

/* The compiler learns nothing of the result. So it neither works out all that follows from it ahead
 * of a loop, nor works it out again at each use. */
DEVICE uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE const char *opaque(const char *pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

/* For loads whose data is read once. It then leaves L2 first, and spares the rest: code too. */
DEVICE uint64_t cache_policy(bool is_read_once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return warp_uniform(is_read_once) ? first : normal;
}

/* pointer + stride * times. Opaque, so that the compiler steps a pointer along where it would
 * otherwise keep every multiple of the stride in registers for a whole loop. */
DEVICE const char *stepped(const char *pointer, int32_t stride, int times) {
  asm volatile("mad.wide.s32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(stride), "r"(times));
  return pointer;
}

DEVICE const char *stepped(const char *pointer, int64_t stride, int times) {
  return pointer + stride * times;
}

template <class T>
DEVICE T load_shared(uint32_t address) {
  return *static_cast<const T *>(__cvta_shared_to_generic(address));
}

template <class T>
DEVICE void store_shared(uint32_t address, const T &value) {
  *static_cast<T *>(__cvta_shared_to_generic(address)) = value;
}

/* Writes 16 bytes to shared memory: `valid` bytes from `from`, then zeros. */
DEVICE void copy_async(uint32_t to, const void *from, int valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid)
               : "memory");
}

/* BYTES from `from`, or else zeros. It takes half the instructions of copy_async. */
template <int BYTES>
DEVICE void copy_async_if(bool valid, uint32_t to, const void *from) {
#define COVEY_COPY(cache)                                                                          \
  asm volatile("{ .reg .pred ignore; setp.eq.b32 ignore, %2, 0;"                                   \
               "cp.async." cache ".shared.global [%0], [%1], %3, ignore; }" ::"r"(to),             \
               "l"(from), "r"(static_cast<int>(valid)), "n"(BYTES)                                 \
               : "memory")
  if constexpr (BYTES == 16) {
    COVEY_COPY("cg");
  } else {
    COVEY_COPY("ca"); /* Only whole chunks may bypass L1. */
  }
#undef COVEY_COPY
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

/* The reverse of load_matrices, from the lane's pair of each matrix. It needs sm90. */
template <bool TRANSPOSE>
DEVICE void store_matrices(uint32_t to, const uint32_t (&from)[4]) {
  if constexpr (TRANSPOSE) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to),
                 "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to),
                 "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
  }
}

/* Of the cluster's threads that have not exited. It needs sm90. */
DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* accum (16 by 8) += a (16 by 16) b (16 by 8) */
template <class Element>
DEVICE void mma_16x8x16(f32 *accum, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  static_assert(is_half<Element>);
#define COVEY_MMA(type)                                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                               \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                      \
      : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])                             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_f16<Element>) {
    COVEY_MMA("f16");
  } else {
    COVEY_MMA("bf16");
  }
#undef COVEY_MMA
}

/* Tensor cores would cut an f32 down to TF32; rounding halves the error and removes its bias. */
DEVICE f32 for_tensor_cores(f32 value) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return __uint_as_float(rounded);
}

DEVICE f64 for_tensor_cores(f64 value) { return value; }

/* accum (16 by 8) += a (16 by 8) b (8 by 8), in TF32 */
DEVICE void mma_16x8(f32 *accum, const f32 (&a)[4], const f32 (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}

/* accum (16 by 8) += a (16 by 4) b (4 by 8) */
DEVICE void mma_16x8(f64 *accum, const f64 (&a)[2], const f64 (&b)[1]) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
      "{%0,%1,%2,%3};"
      : "+d"(accum[0]), "+d"(accum[1]), "+d"(accum[2]), "+d"(accum[3])
      : "d"(a[0]), "d"(a[1]), "d"(b[0]));
#else
#pragma unroll
  for (int half = 0; half < 2; ++half, accum += 2) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(accum[0]), "+d"(accum[1])
        : "d"(a[half]), "d"(b[0]));
  }
#endif
}

/* For a kernel that starts early but knows that its inputs are complete: drops what its
 * multiprocessor may have cached of them before. */
DEVICE void drop_cached_data() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

/* Stores that caches evict first. */
DEVICE void store_streaming(uint4 *to, uint4 bits) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(bits.x), "r"(bits.y),
               "r"(bits.z), "r"(bits.w)
               : "memory");
}

DEVICE void store_streaming(uint16_t *to, uint16_t bits) {
  asm volatile("st.global.cs.u16 [%0], %1;" ::"l"(to), "h"(bits) : "memory");
}

DEVICE void prefetch_to_l2(const void *address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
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
