#include "ampere.cuh"

std::vector<Peer> ampere_16_bit_peers() {
  using F16 = cutlass::half_t;
  using BF16 = cutlass::bfloat16_t;
  return {
      Ampere<F16, 8, GemmShape<128, 128, 32>, GemmShape<64, 64, 32>, 4>::peer("f16"),
      Ampere<F16, 8, GemmShape<64, 64, 32>, GemmShape<32, 32, 32>, 4>::peer("f16"),
      Ampere<F16, 8, GemmShape<32, 64, 32>, GemmShape<32, 32, 32>, 3>::peer("f16"),
      /* cp.async cannot move two bytes; two stages select the main loop that does without it. */
      Ampere<F16, 1, GemmShape<128, 128, 32>, GemmShape<64, 64, 32>, 2>::peer("f16"),
      Ampere<F16, 1, GemmShape<64, 128, 32>, GemmShape<32, 64, 32>, 2>::peer("f16"),
      Ampere<F16, 1, GemmShape<64, 64, 32>, GemmShape<32, 32, 32>, 2>::peer("f16"),
      Ampere<BF16, 8, GemmShape<128, 128, 32>, GemmShape<64, 64, 32>, 4>::peer("bf16"),
      Ampere<BF16, 8, GemmShape<128, 256, 64>, GemmShape<64, 64, 64>, 3>::peer("bf16"),
  };
}
