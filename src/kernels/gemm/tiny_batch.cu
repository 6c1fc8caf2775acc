/* A uniform batch of dot products, of thin products or of little work. A tile would spend
 * its time on starting, ending and padding, so a few lanes share each element's K, and read global
 * memory.
 */
#include "gemm/ragged_schedule.h"
#include "kernels/common/image.cuh"
#include "kernels/common/launch_order.cuh"
#include "kernels/common/offsets.cuh"
#include "kernels/gemm/epilogue.cuh"

namespace {

/* Terms `first`, `first` + `apart` and so on, of one element. */
template <class Element>
DEVICE Accumulator<Element> sum_terms(const covey_product &p, int row, int col, int first,
                                      int apart) {
  using Accum = Accumulator<Element>;
  constexpr int AT_ONCE = 4;
  const auto *a =
      static_cast<const Element *>(covey_operand_from(p.a, sizeof(Element), 0, row, first).data);
  const auto *b =
      static_cast<const Element *>(covey_operand_from(p.b, sizeof(Element), 0, col, first).data);
  const int64_t a_step = apart * (p.a.k_major ? p.a.step : p.a.pitch);
  const int64_t b_step = apart * (p.b.k_major ? p.b.step : p.b.pitch);
  Accum sum = 0;
#pragma unroll 1
  for (int left = static_cast<int>(p.k) - first; left > 0; left -= AT_ONCE * apart) {
    Element x[AT_ONCE] = {}, y[AT_ONCE] = {};
#pragma unroll
    for (int at = 0; at < AT_ONCE; ++at, a += a_step, b += b_step) {
      if (at * apart < left) x[at] = *in_global_memory(a), y[at] = *in_global_memory(b);
    }
#pragma unroll
    for (int at = 0; at < AT_ONCE; ++at) sum += Accum(x[at]) * Accum(y[at]);
  }
  return sum;
}

template <class Element>
DEVICE void run_tiny_batch(const covey_ragged &r) {
  const uint32_t lanes = r.lanes_of_element,
                 thread = blockIdx.x * COVEY_TINY_BATCH_THREADS + threadIdx.x;
  const auto n = static_cast<uint32_t>(r.whole.n), each = static_cast<uint32_t>(r.whole.m) * n;
  const uint32_t element = thread / lanes, lane = thread & (lanes - 1);
  const uint32_t group = element / each, row = element % each / n, col = element % n;
  const bool exists = group < r.offsets.count;
  const auto product = [&] { return covey_group_product(&r, {group, 0, 0}, sizeof(Element)); };
  begin_launch(false);

  Accumulator<Element> sum =
      exists ? sum_terms<Element>(product(), static_cast<int>(row), static_cast<int>(col),
                                  static_cast<int>(lane), static_cast<int>(lanes))
             : 0;
  for (uint32_t distance = 1; distance < lanes; distance *= 2)
    sum += __shfl_xor_sync(ALL_LANES, sum, static_cast<int>(distance));
  if (exists && lane == 0)
    finish_elements<Accumulator<Element>, 1>(
        product(), {COVEY_DTYPE_DEFAULT, r.out_dtype, r.bias_dtype}, row, col, {sum});
}

} // namespace

#define DEFINE_KERNEL(family, variant, threads, ...)                                               \
  extern "C" __global__ void __launch_bounds__(threads)                                            \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ covey_ragged_launch launch) {          \
    run_tiny_batch<COVEY_ELEMENT>(launch.product);                                                 \
  }

COVEY_KERNELS(DEFINE_KERNEL)
