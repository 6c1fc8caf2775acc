/* What both kernels for a quantised B do with their launch: check its offsets, find a job's product
 * and write single elements. */
#pragma once

#include "gemm/quantized_schedule.h"
#include "kernels/common/faults.cuh"
#include "kernels/gemm/any_element.cuh"

/* A launch, its products, and for Hopper their tensor maps. */
template <int BYTES>
struct alignas(COVEY_MAP_ALIGNMENT) QuantizedParameter {
  unsigned char bytes[BYTES];

  DEVICE const covey_quantized_launch &launch() const {
    return *reinterpret_cast<const covey_quantized_launch *>(bytes);
  }
};

struct QuantizedCheck {
  const covey_quantized_launch &launch;

  DEVICE int64_t count() const { return launch.offsets.count; }

  DEVICE uint64_t *error_flag() const { return launch.error_flag; }

  DEVICE uint64_t report_at(int64_t index) const {
    return covey_is_bad_offset(&launch.offsets, index)
               ? covey_fault_report(index, COVEY_FAULT_OFFSET)
               : 0;
  }

  /* An output that accumulates keeps what earlier calls added to it. */
  DEVICE void spoil_outputs(NanFiller filler) const {
    const covey_quantized_product &p = *covey_products_of(&launch);
    if (p.c.data == p.d.data) return;
    const int size = covey_dtype_size(launch.dtypes.out);
    filler.fill(p.d.data, size, {covey_cuts_output(launch.cut) ? 1 : count(), launch.strides.d},
                {p.m, size * p.d.row_stride}, {p.n, size * p.d.col_stride});
  }
};

DEVICE const covey_quantized_product &product_of_job(const covey_quantized_launch &launch,
                                                     int64_t job) {
  const covey_quantized_product *products = covey_products_of(&launch);
  int low = 0;
  for (int high = launch.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (products[middle].first_job <= job) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return products[low];
}

DEVICE covey_input in_group(covey_input matrix, int64_t bytes) {
  matrix.data = static_cast<const char *>(matrix.data) + bytes;
  return matrix;
}

/* One element of D, from alpha times its sum. */
DEVICE void write_product(const covey_quantized_launch &launch, const covey_quantized_product &p,
                          int64_t group, int64_t row, int64_t col, f32 value, bool adds_bias) {
  const covey_group_strides &strides = launch.strides;
  if (p.c.data)
    value +=
        p.beta * read_element<f32>(in_group(p.c, group * strides.c), launch.dtypes.out, row, col);
  if (adds_bias)
    value +=
        read_element<f32>(in_group(p.bias, group * strides.bias), launch.dtypes.bias, row, col);
  covey_output d = p.d;
  d.data = static_cast<char *>(d.data) + group * strides.d;
  write_element(d, launch.dtypes.out, row, col, value);
}
