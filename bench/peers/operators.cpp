/* The peers as torch operators. Tensors are read and made in C++, as an extension would do it:
 * Python glue for each tensor would slow the peers and flatter covey.
 *
 * compiled.py picks a kernel that suits the operands' dtype and alignment. */
#include <memory>
#include <tuple>

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <cublas_v2.h>
#include <torch/library.h>

#ifdef COVEY_BENCH_CUTLASS
#include <cutlass/version.h>
#endif

#include "peer.h"

namespace {

constexpr size_t table_bytes_per_problem = 3 * sizeof(void *) + 2 * sizeof(int64_t) + sizeof(Size);

const std::vector<Peer> &peers() {
  static const std::vector<Peer> all = [] {
    std::vector<Peer> found = cublas_peers();
#ifdef COVEY_BENCH_CUTLASS
    for (auto *group :
         {ampere_16_bit_peers, ampere_f32_f64_peers, hopper_f16_peers, hopper_bf16_peers})
      for (const Peer &peer : group()) found.push_back(peer);
#endif
    return found;
  }();
  return all;
}

/* The arrays lie end to end, so that one copy moves them all. */
Table table_at(void *memory, size_t count) {
  auto **pointers = static_cast<void **>(memory);
  auto *pitches = reinterpret_cast<int64_t *>(pointers + 3 * count);
  auto *sizes = reinterpret_cast<Size *>(pitches + 2 * count);
  return {static_cast<int>(count),
          pointers,
          pointers + count,
          pointers + 2 * count,
          pitches,
          pitches + count,
          sizes,
          sizes};
}

void fill_table(void *memory, at::TensorList a, at::TensorList b, at::TensorList d) {
  const Table table = table_at(memory, a.size());
  for (size_t i = 0; i < a.size(); i++) {
    const int64_t m = a[i].size(0);
    const int64_t n = b[i].size(1);
    const int64_t k = a[i].size(1);
    TORCH_CHECK_VALUE(a[i].is_cuda() && b[i].is_cuda() && a[i].is_contiguous() &&
                          b[i].is_contiguous() && b[i].size(0) == k,
                      "problem ", i, " needs contiguous GPU matrices whose inner sizes agree");
    table.a[i] = a[i].data_ptr();
    table.b[i] = b[i].data_ptr();
    table.d[i] = d[i].data_ptr();
    table.a_pitch[i] = k;
    table.b_and_d_pitch[i] = n;
    table.sizes[i] = {static_cast<int>(m), static_cast<int>(n), static_cast<int>(k)};
  }
}

void launch(int64_t kernel, void *host_memory, void *device_memory, size_t count) {
  const Peer &peer = peers().at(static_cast<size_t>(kernel));
  Table table = table_at(device_memory, count);
  table.host_sizes = table_at(host_memory, count).sizes;
  const Outcome outcome = peer.launch(table, c10::cuda::getCurrentCUDAStream());
  TORCH_CHECK_NOT_IMPLEMENTED(!outcome.refused, outcome.message);
  TORCH_CHECK(!outcome.message, peer.family, " ", peer.dtype, " ", peer.name, ": ",
              outcome.message);
}

std::vector<at::Tensor> make_outputs(at::TensorList a, at::TensorList b) {
  TORCH_CHECK_VALUE(a.size() == b.size(), "A has ", a.size(), " members but B has ", b.size());
  std::vector<at::Tensor> d;
  d.reserve(a.size());
  for (size_t i = 0; i < a.size(); i++)
    d.push_back(at::empty({a[i].size(0), b[i].size(1)}, a[i].options()));
  return d;
}

/* A malloc, one synchronous copy and a free, as in the PyTorch module that CUTLASS emits. */
std::vector<at::Tensor> call_with_copy(int64_t kernel, at::TensorList a, at::TensorList b) {
  std::vector<at::Tensor> d = make_outputs(a, b);
  std::vector<char> host(a.size() * table_bytes_per_problem);
  fill_table(host.data(), a, b, d);
  void *device = nullptr;
  C10_CUDA_CHECK(cudaMalloc(&device, host.size()));
  const std::unique_ptr<void, cudaError_t (*)(void *)> owner(device, cudaFree);
  C10_CUDA_CHECK(cudaMemcpy(device, host.data(), host.size(), cudaMemcpyHostToDevice));
  launch(kernel, host.data(), device, a.size());
  return d;
}

/* Pinned and device memory from torch's pools, and one asynchronous copy. */
std::vector<at::Tensor> call_pooled(int64_t kernel, at::TensorList a, at::TensorList b) {
  std::vector<at::Tensor> d = make_outputs(a, b);
  const size_t bytes = a.size() * table_bytes_per_problem;
  at::HostAllocator *pinned_pool = at::getHostAllocator(at::kCUDA);
  const at::DataPtr host = pinned_pool->allocate(bytes);
  const at::DataPtr device = c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
  fill_table(host.get(), a, b, d);
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  C10_CUDA_CHECK(cudaMemcpyAsync(device.get(), host.get(), bytes, cudaMemcpyHostToDevice, stream));
  launch(kernel, host.get(), device.get(), a.size());
  pinned_pool->record_event(host.get(), host.get_context(), stream.unwrap());
  return d;
}

at::Tensor host_table(at::TensorList a, at::TensorList b, at::TensorList d) {
  TORCH_CHECK_VALUE(a.size() == b.size() && a.size() == d.size(), "the lists differ in length");
  at::Tensor table = at::empty(
      {static_cast<int64_t>(a.size()), static_cast<int64_t>(table_bytes_per_problem)}, at::kByte);
  fill_table(table.data_ptr(), a, b, d);
  return table;
}

void launch_resident(int64_t kernel, const at::Tensor &on_host, const at::Tensor &on_device) {
  launch(kernel, on_host.data_ptr(), on_device.data_ptr(), static_cast<size_t>(on_host.size(0)));
}

int64_t kernel_count() { return static_cast<int64_t>(peers().size()); }

std::tuple<std::string, std::string, int64_t, std::string> describe(int64_t kernel) {
  const Peer &peer = peers().at(static_cast<size_t>(kernel));
  return {peer.family, peer.dtype, peer.alignment, peer.name};
}

c10::Dict<std::string, std::string> versions() {
  c10::Dict<std::string, std::string> found;
  int major = 0;
  int minor = 0;
  int patch = 0;
  cublasGetProperty(MAJOR_VERSION, &major);
  cublasGetProperty(MINOR_VERSION, &minor);
  cublasGetProperty(PATCH_LEVEL, &patch);
  found.insert("cuBLAS", c10::str(major, ".", minor, ".", patch));
#ifdef COVEY_BENCH_CUTLASS
  found.insert("CUTLASS", c10::str(CUTLASS_MAJOR, ".", CUTLASS_MINOR, ".", CUTLASS_PATCH));
#endif
  return found;
}

} /* namespace */

TORCH_LIBRARY(covey_bench, library) {
  library.def("call_with_copy", call_with_copy);
  library.def("call_pooled", call_pooled);
  library.def("host_table", host_table);
  library.def("launch_resident", launch_resident);
  library.def("kernel_count", kernel_count);
  library.def("describe", describe);
  library.def("versions", versions);
}
