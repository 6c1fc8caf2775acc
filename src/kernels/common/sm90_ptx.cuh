/* The sm90 instructions that cuda::ptx lacks. */
#pragma once

#include "kernels/common/ptx.cuh"

/* True in one lane. Unlike a test of the lane, it lets ptxas issue TMA without a loop over lanes.
 */
DEVICE bool elect_one_lane() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

DEVICE void prefetch_tensor_map(const void *map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

/* Where the cluster's block `rank` has what this one has at `pointer`. Volatile, or the compiler
 * would work it out again at each use. */
DEVICE uint32_t address_in_block(const void *pointer, uint32_t rank) {
  uint32_t address;
  asm volatile("mapa.shared::cluster.u32 %0, %1, %2;"
               : "=r"(address)
               : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

DEVICE void arrive_in_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];" ::"r"(barrier)
               : "memory");
}

/* Barrier `id`, for the THREADS threads that name it. __syncthreads has barrier 0. */
template <int THREADS>
DEVICE void sync_threads(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

/* Right to about 11 bits. */
DEVICE f32 rough_tanh(f32 value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

/* Puts a warp's rounded accumulators, 16 by 64, into its warpgroup's swizzled box of 64 by 64. */
template <bool TRANSPOSED>
DEVICE void stage_pairs(const uint32_t (&pairs)[4][4], uint32_t box, int warp) {
  const int lane = lane_index();
#pragma unroll
  for (int square = 0; square < 4; ++square) {
    const int line = TRANSPOSED ? 16 * square + lane / 16 * 8 + lane % 8 : 16 * warp + lane % 16;
    const int chunk = TRANSPOSED ? 2 * warp + lane / 8 % 2 : 2 * square + lane / 16;
    store_matrices<TRANSPOSED>(box + line * 128 + (chunk ^ lane % 8) * 16, pairs[square]);
  }
}

DEVICE void load_box(uint32_t to, const void *map, const int (&corner)[3], uint64_t *landed,
                     uint64_t policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
               ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
               "l"(map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]),
               "r"(shared_address(landed)), "l"(policy)
               : "memory");
}

DEVICE void prefetch_box(const void *map, const int (&corner)[3]) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.tile [%0, {%1, %2, %3}];" ::"l"(map),
               "r"(corner[0]), "r"(corner[1]), "r"(corner[2]));
}

DEVICE void prefetch_to_l1(const void *address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

/* Starts writing a box to a map of four dimensions, as a group of its own. Caches evict it first.
 */
DEVICE void store_box(const void *map, const int (&corner)[4], uint32_t box) {
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
               "cp.async.bulk.tensor.4d.global.shared::cta.tile.bulk_group.L2::cache_hint"
               " [%0, {%1, %2, %3, %4}], [%5], policy; cp.async.bulk.commit_group; }" ::"l"(map),
               "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(box)
               : "memory");
}

/* Until all but this thread's latest PENDING boxes have left shared memory. */
template <int PENDING>
DEVICE void wait_for_stored_boxes() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
