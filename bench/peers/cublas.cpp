/* cublasGemmGroupedBatchedEx, with each problem as a group of one. */
#include <type_traits>

#include <cublas_v2.h>

#include "peer.h"

namespace {

Outcome outcome_of(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return {nullptr, false};
  return {cublasGetStatusName(status),
          status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE};
}

template <cudaDataType_t dtype>
Outcome launch(const Table &table, cudaStream_t stream) {
  using Scalar = std::conditional_t<dtype == CUDA_R_64F, double, float>;
  constexpr auto compute = dtype == CUDA_R_64F ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;

  static cublasHandle_t handle = nullptr;
  cublasStatus_t status = handle ? CUBLAS_STATUS_SUCCESS : cublasCreate(&handle);
  if (status == CUBLAS_STATUS_SUCCESS) status = cublasSetStream(handle, stream);
  if (status != CUBLAS_STATUS_SUCCESS) return outcome_of(status);

  const auto count = static_cast<size_t>(table.count);
  std::vector<int> m(count);
  std::vector<int> n(count);
  std::vector<int> k(count);
  for (size_t i = 0; i < count; i++) {
    m[i] = table.host_sizes[i].m;
    n[i] = table.host_sizes[i].n;
    k[i] = table.host_sizes[i].k;
  }
  const std::vector<cublasOperation_t> untransposed(count, CUBLAS_OP_N);
  const std::vector<Scalar> alpha(count, 1);
  const std::vector<Scalar> beta(count, 0);
  const std::vector<int> group_sizes(count, 1);

  /* cuBLAS is column-major, so it sees the transposes, and computes D' = B' A'. */
  return outcome_of(cublasGemmGroupedBatchedEx(
      handle, untransposed.data(), untransposed.data(), n.data(), m.data(), k.data(), alpha.data(),
      table.b, dtype, n.data(), table.a, dtype, k.data(), beta.data(), table.d, dtype, n.data(),
      table.count, group_sizes.data(), compute));
}

} /* namespace */

std::vector<Peer> cublas_peers() {
  const char *name = "cublasGemmGroupedBatchedEx";
  return {
      {"cublas", "f16", 1, name, launch<CUDA_R_16F>},
      {"cublas", "bf16", 1, name, launch<CUDA_R_16BF>},
      {"cublas", "f32", 1, name, launch<CUDA_R_32F>},
      {"cublas", "f64", 1, name, launch<CUDA_R_64F>},
  };
}
