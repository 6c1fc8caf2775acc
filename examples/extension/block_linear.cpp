/* A PyTorch operator that calls covey: a linear layer whose weight is block-diagonal, with blocks
 * of any sizes. Each product reads its columns of x and writes its columns of y in place.
 * It uses torch's stable interface, so it needs neither CUDA's headers nor Python's. */
#include <map>
#include <mutex>
#include <vector>

#include <covey.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

void check(covey_status status) { STD_TORCH_CHECK(status == COVEY_OK, covey_last_error()); }

covey_dtype dtype_of(const Tensor &x) {
  const ScalarType type = x.scalar_type();
  if (type == ScalarType::Half) return COVEY_F16;
  if (type == ScalarType::BFloat16) return COVEY_BF16;
  if (type == ScalarType::Float) return COVEY_F32;
  STD_TORCH_CHECK(type == ScalarType::Double, "x must be f16, bf16, f32 or f64");
  return COVEY_F64;
}

/* A context takes milliseconds to make and serves all threads, so each device keeps one. */
covey_context *context_of(const Tensor &x) {
  static std::mutex mutex;
  static std::map<int, covey_context *> contexts;
  const std::scoped_lock lock(mutex);
  covey_context *&context = contexts[x.is_cuda() ? x.get_device_index() : -1];
  if (!context) {
    covey_context_options where = {};
    where.size = sizeof where;
    if (x.is_cuda()) {
      where.backend = COVEY_BACKEND_CUDA;
      where.device = x.get_device_index();
    }
    check(covey_context_create(&where, &context));
  }
  return context;
}

covey_stream current_stream([[maybe_unused]] const Tensor &x) {
  covey_stream stream = nullptr;
#ifdef USE_CUDA
  if (x.is_cuda()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(x.get_device_index(), &stream));
  }
#endif
  return stream;
}

void *column(const Tensor &matrix, int64_t index) {
  const auto element_bytes = static_cast<int64_t>(matrix.element_size());
  return static_cast<char *>(matrix.data_ptr()) + index * matrix.stride(1) * element_bytes;
}

/* y = x @ block_diag(*weights).T, where weights[i] is [outputs, inputs] as in torch.nn.Linear. */
Tensor block_linear(const Tensor &x, const std::vector<Tensor> &weights) {
  /* covey sees only addresses: devices, dtypes and the tensors' bounds are the caller's to check.
   */
  int64_t inputs = 0, outputs = 0;
  for (const Tensor &weight : weights) {
    STD_TORCH_CHECK(weight.dim() == 2 && weight.device() == x.device() &&
                        weight.scalar_type() == x.scalar_type(),
                    "each weight must be a matrix with x's device and dtype");
    outputs += weight.size(0);
    inputs += weight.size(1);
  }
  STD_TORCH_CHECK(x.dim() == 2 && x.size(1) == inputs, "x must be a matrix of ", inputs,
                  " columns");
  Tensor y = torch::stable::new_empty(x, {x.size(0), outputs});

  std::vector<covey_gemm_problem> problems;
  int64_t x_column = 0, y_column = 0;
  for (const Tensor &weight : weights) {
    covey_gemm_problem problem = {};
    problem.m = x.size(0);
    problem.n = weight.size(0);
    problem.k = weight.size(1);
    problem.alpha = 1;
    problem.a = {column(x, x_column), x.stride(0), x.stride(1)};
    problem.b = {weight.data_ptr(), weight.stride(1), weight.stride(0)}; /* Transposed. */
    problem.d = {column(y, y_column), y.stride(0), y.stride(1)};
    problems.push_back(problem);
    x_column += problem.k;
    y_column += problem.n;
  }

  covey_gemm_options options = {};
  options.size = sizeof options;
  options.dtype = dtype_of(x);
  check(covey_gemm(context_of(x), &options, problems.data(), static_cast<int64_t>(problems.size()),
                   current_stream(x)));
  return y;
}

} /* namespace */

STABLE_TORCH_LIBRARY(example, library) {
  library.def("block_linear(Tensor x, Tensor[] weights) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(example, CPU, library) {
  library.impl("block_linear", TORCH_BOX(&block_linear));
}
STABLE_TORCH_LIBRARY_IMPL(example, CUDA, library) {
  library.impl("block_linear", TORCH_BOX(&block_linear));
}
