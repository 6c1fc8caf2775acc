/* A uniform batch of small products. Tiles would spend their time on starting and on padding, so a
 * block brings many whole products into shared memory, and each thread multiplies a patch of one.
 * Neighbouring threads read and write neighbouring elements, whichever products those belong to. */
#include "gemm/small_batch.h"
#include "kernels/common/image.cuh"
#include "kernels/common/launch_order.cuh"
#include "kernels/gemm/any_element.cuh"

namespace {

constexpr uint32_t THREADS = COVEY_SMALL_BATCH_THREADS, PATCH = COVEY_PATCH;

struct Place {
  uint32_t matrix, line, element;
};

DEVICE Place place_of(const covey_numbering &numbering, uint32_t number) {
  const uint32_t matrix = covey_short_quotient(number, numbering.in_matrix);
  const uint32_t inside = number - matrix * numbering.in_matrix.value;
  const uint32_t line = covey_short_quotient(inside, numbering.in_line);
  return {matrix, line, inside - line * numbering.in_line.value};
}

/* Of `count` matrices, into lines that are `pitch` apart. */
template <class Element>
DEVICE void load(const covey_operand &operand, int64_t group_bytes,
                 const covey_numbering &numbering, uint32_t count, uint32_t k,
                 Accumulator<Element> *lines, uint32_t pitch) {
  constexpr uint32_t AT_ONCE = 8;
  const auto *first = in_global_memory(static_cast<const Element *>(operand.data));
  const int64_t apart = group_bytes / static_cast<int64_t>(sizeof(Element));
  const uint32_t line_pitch = operand.k_major ? 1 : pitch,
                 element_pitch = operand.k_major ? pitch : 1;
  const uint32_t last = count * numbering.in_matrix.value - 1;
  const bool is_dense =
      operand.step == 1 && apart == numbering.in_matrix.value &&
      (operand.pitch == numbering.in_line.value || apart == numbering.in_line.value);
#pragma unroll 1
  for (uint32_t number = threadIdx.x; number <= last; number += AT_ONCE * THREADS) {
    Element values[AT_ONCE];
    if (is_dense) {
#pragma unroll
      for (uint32_t at = 0; at < AT_ONCE; ++at)
        values[at] = first[min(number + at * THREADS, last)];
    } else {
#pragma unroll
      for (uint32_t at = 0; at < AT_ONCE; ++at) {
        const Place place = place_of(numbering, min(number + at * THREADS, last));
        values[at] =
            first[place.matrix * apart + place.line * operand.pitch + place.element * operand.step];
      }
    }
#pragma unroll
    for (uint32_t at = 0; at < AT_ONCE; ++at) {
      const Place place = place_of(numbering, number + at * THREADS);
      if (number + at * THREADS <= last)
        lines[place.matrix * k * pitch + place.line * line_pitch + place.element * element_pitch] =
            Accumulator<Element>(values[at]);
    }
  }
}

/* `sums` has the lines of `count` outputs, padded to whole patches. */
template <class Element, class Accum>
DEVICE void finish(const covey_small_batch &batch, const covey_product &p, uint32_t count,
                   const Accum *sums) {
  const covey_ragged &r = batch.product;
  const uint32_t pitch = PATCH * batch.patches.in_line.value;
  const uint32_t apart = PATCH * PATCH * batch.patches.in_matrix.value;
  const uint32_t end = count * batch.d.in_matrix.value;
  const auto value_at = [&](Place place) {
    return static_cast<Accum>(p.alpha) *
           sums[place.matrix * apart + place.line * pitch + place.element];
  };
  const bool is_plain =
      !p.addends.c.data && !p.addends.bias.data && r.out_dtype == ElementTraits<Element>::DTYPE;
  if (is_plain && p.d.col_stride == 1 && (p.d.row_stride == p.n || p.m == 1) &&
      r.strides.d == static_cast<int64_t>(batch.d.in_matrix.value * sizeof(Element))) {
#pragma unroll 4
    for (uint32_t number = threadIdx.x; number < end; number += THREADS)
      in_global_memory(static_cast<Element *>(p.d.data))[number] =
          Element(value_at(place_of(batch.d, number)));
    return;
  }
#pragma unroll 1
  for (uint32_t number = threadIdx.x; number < end; number += THREADS) {
    const Place place = place_of(batch.d, number);
    const auto addend = [&](covey_input matrix, int64_t group_bytes, covey_dtype dtype) {
      matrix.data = static_cast<const char *>(matrix.data) + place.matrix * group_bytes;
      return read_element<Accum>(matrix, dtype, place.line, place.element);
    };
    Accum value = value_at(place);
    if (p.addends.c.data)
      value += Accum(p.addends.beta) * addend(p.addends.c, r.strides.c, r.out_dtype);
    if (p.addends.bias.data) value += addend(p.addends.bias, r.strides.bias, r.bias_dtype);
    covey_output d = p.d;
    d.data = static_cast<char *>(d.data) + place.matrix * r.strides.d;
    write_element(d, r.out_dtype, place.line, place.element, value);
  }
}

template <class Element>
DEVICE void run_small_batch(const covey_small_batch &batch) {
  using Accum = Accumulator<Element>;
  using Run = AlignedArray<Accum, PATCH>;
  static_assert(THREADS * PATCH * sizeof(Run) <= COVEY_SMALL_BATCH_SHARED_BYTES);
  extern __shared__ __align__(16) char batch_shared[];
  const covey_ragged &r = batch.product;
  const uint32_t first = blockIdx.x * batch.products_of_block, k = static_cast<uint32_t>(r.whole.k);
  const uint32_t count =
      min(batch.products_of_block, static_cast<uint32_t>(r.offsets.count) - first);
  const covey_product p = covey_group_product(&r, {first, 0, 0}, sizeof(Element));
  auto *a = reinterpret_cast<Accum *>(batch_shared), *b = a + count * k * batch.a_pitch;
  begin_launch(false);
  load<Element>(p.a, r.strides.a, batch.a, count, k, a, batch.a_pitch);
  load<Element>(p.b, r.strides.b, batch.b, count, k, b, batch.b_pitch);
  __syncthreads();

  /* What the padding holds reaches only sums that are dropped. */
  const Place patch = place_of(batch.patches, threadIdx.x);
  const Accum *rows = a + patch.matrix * k * batch.a_pitch + PATCH * patch.line;
  const Accum *cols = b + patch.matrix * k * batch.b_pitch + PATCH * patch.element;
  Run sums[PATCH] = {};
#pragma unroll 2
  for (uint32_t left = patch.matrix < count ? k : 0; left > 0;
       --left, rows += batch.a_pitch, cols += batch.b_pitch) {
    const Run x = *reinterpret_cast<const Run *>(rows), y = *reinterpret_cast<const Run *>(cols);
#pragma unroll
    for (uint32_t at = 0; at < PATCH * PATCH; ++at)
      sums[at / PATCH].values[at % PATCH] += x.values[at / PATCH] * y.values[at % PATCH];
  }
  __syncthreads(); /* The sums overwrite the operands. */

  const uint32_t across = batch.patches.in_line.value;
  Run *own = reinterpret_cast<Run *>(a) + PATCH * (threadIdx.x - patch.element) + patch.element;
#pragma unroll
  for (uint32_t line = 0; line < PATCH; ++line) {
    if (patch.matrix < count) own[line * across] = sums[line];
  }
  __syncthreads();
  finish<Element>(batch, p, count, a);
}

} // namespace

#define DEFINE_KERNEL(family, variant, threads, ...)                                               \
  extern "C" __global__ void __launch_bounds__(threads, 8)                                         \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ covey_small_batch batch) {             \
    run_small_batch<COVEY_ELEMENT>(batch);                                                         \
  }

COVEY_KERNELS(DEFINE_KERNEL)
