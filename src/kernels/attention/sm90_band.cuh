/* What a consumer warpgroup of any Hopper attention kernel does with its band. */
#pragma once

#include "kernels/attention/sm90_block.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/common/wgmma.cuh"

/* Rounds a warp's sums into its band's panels, for the scheduler to store. */
template <class Element, int COUNT>
DEVICE void stage_rows(const f32 *sums, BandPanel *panels) {
#pragma unroll
  for (int panel = 0; panel < COUNT / 32; ++panel) {
    uint32_t pairs[4][4];
    round_weights<Element, 32>(sums + 32 * panel, pairs);
    stage_pairs<false>(pairs, shared_address(panels[panel]), warp_in_band());
  }
  ptx::fence_proxy_async(ptx::space_shared); /* TMA reads through the async proxy. */
}

/* Keeps the compiler from working out all that follows from an address ahead of the loops. */
DEVICE uint32_t fresh(uint32_t address) {
  asm volatile("" : "+r"(address));
  return address;
}

/* Where 16 elements of each row start among panels of `lines` rows. Descriptors count 16 bytes. */
DEVICE constexpr int slice_at(int slice, int lines) {
  return slice / 4 * lines * LINE_BYTES / 16 + slice % 4 * 2;
}

/* Starts scores = a band's rows times a stage's columns, as part of a group. Holding the rows in
 * registers would gain 2%, but ptxas 13.0 may then overwrite them while later steps need them. */
template <class Element, class Shared>
DEVICE void multiply_rows(f32 *scores, const BandPanel *rows,
                          const typename Shared::Step &columns) {
  const uint64_t a = wgmma_descriptor(fresh(shared_address(rows)), 0),
                 b = wgmma_descriptor(shared_address(columns), 0);
#pragma unroll
  for (int slice = 0; slice < Shared::DIM / 16; ++slice) {
    wgmma<Element, Shared::KEYS, true, true>(scores, a + slice_at(slice, COVEY_BAND_ROWS),
                                             b + slice_at(slice, Shared::KEYS), slice > 0);
  }
}

/* Starts sums += weights times DIM elements of a stage's columns, from `panel` on. */
template <class Element, int DIM, int KEYS>
DEVICE void multiply_weights(f32 *sums, const uint32_t (&weights)[KEYS / 16][4],
                             const void *panel) {
  const uint64_t b = wgmma_descriptor(shared_address(panel), KEYS * LINE_BYTES);
#pragma unroll
  for (int slice = 0; slice < KEYS / 16; ++slice)
    wgmma_from_registers<Element, DIM, false>(sums, weights[slice], b + slice * LINE_BYTES, true);
}
