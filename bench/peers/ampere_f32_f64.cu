#include "ampere.cuh"

std::vector<Peer> ampere_f32_f64_peers() {
  return {
      Ampere<float, 1, GemmShape<128, 128, 8>, GemmShape<32, 64, 8>, 4>::peer("f32"),
      Ampere<float, 1, GemmShape<64, 64, 8>, GemmShape<32, 32, 8>, 4>::peer("f32"),
      Ampere<float, 1, GemmShape<32, 64, 8>, GemmShape<32, 32, 8>, 4>::peer("f32"),
      Ampere<double, 1, GemmShape<64, 64, 16>, GemmShape<32, 32, 16>, 3>::peer("f64"),
      Ampere<double, 1, GemmShape<32, 64, 16>, GemmShape<16, 32, 16>, 3>::peer("f64"),
      Ampere<double, 1, GemmShape<32, 32, 16>, GemmShape<16, 16, 16>, 3>::peer("f64"),
  };
}
