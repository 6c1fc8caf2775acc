/* Other libraries' grouped products behind one signature. Every matrix is contiguous and row-major,
 * and D = A B. */
#ifndef COVEY_BENCH_PEER_H
#define COVEY_BENCH_PEER_H

#include <cstdint>
#include <string>
#include <vector>

#include <cuda_runtime_api.h>

struct Size {
  int m, n, k;
};

/* One array a field, as all the peers want it. Only host_sizes is in host memory. */
struct Table {
  int count;
  void **a, **b, **d;
  int64_t *a_pitch;
  int64_t *b_and_d_pitch;
  Size *sizes;
  Size *host_sizes;
};

/* Why a launch failed, or a null message. A refusal leaves the GPU usable. */
struct Outcome {
  const char *message;
  bool refused;
};

struct Peer {
  std::string family;
  std::string dtype;
  int alignment; /* n and k must be multiples of this */
  std::string name;
  Outcome (*launch)(const Table &table, cudaStream_t stream);
};

std::vector<Peer> cublas_peers();
std::vector<Peer> ampere_16_bit_peers();
std::vector<Peer> ampere_f32_f64_peers();
std::vector<Peer> hopper_f16_peers();
std::vector<Peer> hopper_bf16_peers();

#endif
