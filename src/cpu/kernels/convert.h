/* Between vectors and memory of any dtype and stride. A constant dtype leaves no test behind. */
#ifndef COVEY_CPU_KERNELS_CONVERT_H
#define COVEY_CPU_KERNELS_CONVERT_H

INLINE int lanes_within(int64_t left) { return left < LANES ? (int)left : LANES; }

INLINE int64_t size_of(covey_dtype dtype) {
  return REAL_BITS == 64 || dtype == REAL_DTYPE ? (int64_t)sizeof(real) : 2;
}

/* Calls function(dtype, ...) with the dtype as a constant. */
#if REAL_BITS == 64
#define WITH_CONSTANT(dtype, function, ...) function(COVEY_F64, __VA_ARGS__)
#else
#define WITH_CONSTANT(dtype, function, ...)                                                        \
  ((dtype) == COVEY_F32   ? function(COVEY_F32, __VA_ARGS__)                                       \
   : (dtype) == COVEY_F16 ? function(COVEY_F16, __VA_ARGS__)                                       \
                          : function(COVEY_BF16, __VA_ARGS__))

INLINE halves bf16_of_vector(vector x) {
  const words bits = (words)x, rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  const words is_nan = (words)((bits & 0x7FFFFFFF) > 0x7F800000);
  return __builtin_convertvector((rounded & ~is_nan) | (is_nan & 0x7FFF), halves);
}
#endif

/* `count` neighbours, and zeros after them. */
INLINE vector read_dense(covey_dtype dtype, const char *from, int count) {
#if REAL_BITS == 32
  if (dtype != COVEY_F32) {
    halves x = {0};
    if (count == LANES) {
      memcpy(&x, from, sizeof x);
    } else {
      uint16_t few[LANES] = {0};
      for (int lane = 0; lane < count; ++lane) few[lane] = ((const uint16_t *)from)[lane];
      memcpy(&x, few, sizeof x);
    }
    return dtype == COVEY_F16 ? vector_of_f16(x) : (vector)(words_of_halves(x) << 16);
  }
#endif
  (void)dtype;
  return count == LANES ? load((const real *)from) : load_first((const real *)from, count);
}

static vector read_spread(covey_dtype dtype, const char *from, int64_t stride, int count) {
  real lanes[LANES] = {0};
  for (int lane = 0; lane < count; ++lane)
    lanes[lane] = (real)covey_load_element(from, lane * stride, dtype);
  return load(lanes);
}

INLINE char *address_of(const covey_cpu_matrix *x, int64_t row, int64_t col) {
  return x->data + (row * x->row_stride + col * x->col_stride) * size_of(x->dtype);
}

INLINE vector read_row(const covey_cpu_matrix *x, int row, int col, int count) {
  const char *from = address_of(x, row, col);
  if (x->col_stride == 1) return read_dense(x->dtype, from, count);
  if (x->col_stride == 0 && count == LANES)
    return splat((real)covey_load_element(from, 0, x->dtype));
  return read_spread(x->dtype, from, x->col_stride, count);
}

INLINE void write_row(const covey_cpu_matrix *x, int row, int col, vector values, int count) {
  char *to = address_of(x, row, col);
  values = one_nan(values);
  if (x->col_stride == 1 && x->dtype == REAL_DTYPE) {
    store_first((real *)to, values, count);
    return;
  }
#if REAL_BITS == 32
  if (x->dtype != COVEY_F32) {
    const halves rounded = x->dtype == COVEY_F16 ? f16_of_vector(values) : bf16_of_vector(values);
    if (x->col_stride == 1 && count == LANES) {
      memcpy(to, &rounded, sizeof rounded);
    } else {
      for (int lane = 0; lane < count; ++lane)
        ((uint16_t *)to)[lane * x->col_stride] = rounded[lane];
    }
    return;
  }
#endif
  for (int lane = 0; lane < count; ++lane) ((real *)to)[lane * x->col_stride] = values[lane];
}

#endif
