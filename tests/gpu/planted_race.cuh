/* Goes in front of a kernel's source, and adds a race in shared memory to each __syncthreads.
 * sanitizers.py shows with it that a race in Hopper's attention would fail the run. */
#pragma once

/* The first lanes of all warps add to one word, with no barrier between them. The word then gets
 * its value back, so the kernel goes on as it would have. */
__device__ __forceinline__ void sync_and_race() {
  extern __shared__ __align__(1024) unsigned planted_race_memory[];
  volatile unsigned &word = planted_race_memory[0];
  __syncthreads();
  const unsigned before = word;
  __syncthreads();
  if (threadIdx.x % 32 == 0) word = word + threadIdx.x + 1;
  __syncthreads();
  if (threadIdx.x == 0) word = before;
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); /* TMA may write the word next. */
  __syncthreads();
}

#define __syncthreads sync_and_race
