#include "hopper.cuh"

std::vector<Peer> hopper_bf16_peers() {
  return {
      Hopper<cutlass::bfloat16_t, PingPong, 128, 128, 2>::peer("bf16"),
      Hopper<cutlass::bfloat16_t, Cooperative, 128, 256, 2>::peer("bf16"),
  };
}
