#include "hopper.cuh"

std::vector<Peer> hopper_f16_peers() {
  return {
      Hopper<cutlass::half_t, PingPong, 64, 128, 1>::peer("f16"),
      Hopper<cutlass::half_t, PingPong, 128, 128, 1>::peer("f16"),
      Hopper<cutlass::half_t, Cooperative, 128, 256, 1>::peer("f16"),
  };
}
