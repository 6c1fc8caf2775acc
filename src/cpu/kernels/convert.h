/* Between vectors and memory of any dtype and stride. A constant dtype leaves no test behind.
 * The f64 kernels meet only f64, and the f32 kernels meet all other dtypes. */
#ifndef COVEY_CPU_KERNELS_CONVERT_H
#define COVEY_CPU_KERNELS_CONVERT_H

INLINE int lanes_within(int64_t left) { return left < LANES ? (int)left : LANES; }

/* A test at run time would cost more than a mask does. */
INLINE bool is_surely_whole(int count) { return __builtin_constant_p(count) && count == LANES; }

INLINE int64_t size_of(covey_dtype dtype) {
  return REAL_BITS == 64 ? (int64_t)sizeof(real) : covey_dtype_size(dtype);
}

/* Calls function(dtype, ...) with the dtype as a constant. */
#if REAL_BITS == 64
#define WITH_CONSTANT(dtype, function, ...) function(COVEY_F64, __VA_ARGS__)
#else
#define WITH_CONSTANT(dtype, function, ...)                                                        \
  do {                                                                                             \
    switch (dtype) {                                                                               \
    case COVEY_F32: function(COVEY_F32, __VA_ARGS__); break;                                       \
    case COVEY_F16: function(COVEY_F16, __VA_ARGS__); break;                                       \
    case COVEY_BF16: function(COVEY_BF16, __VA_ARGS__); break;                                     \
    case COVEY_F64:                                                                                \
    case COVEY_DTYPE_DEFAULT: __builtin_unreachable();                                             \
    }                                                                                              \
  } while (0)

/* All NaNs get the same bits. */
INLINE halves bf16_of_vector(vector x) {
#ifdef HAS_QUICK_BF16
  if (__builtin_expect(suits_quick_bf16(x), true)) return quick_bf16_of_vector(x);
#endif
  const words bits = (words)x, rounded = bits + 0x7FFF + ((bits >> 16) & 1);
  /* NOLINTNEXTLINE(misc-redundant-expression) */
  return __builtin_convertvector((rounded | (words)(x != x)) >> 16, halves);
}

/* For f16 and bf16. The switches have the form that element.h explains. */
INLINE halves halves_of_vector(covey_dtype dtype, vector x) {
  switch (dtype) {
  case COVEY_F16: return f16_of_vector(one_nan(x));
  case COVEY_BF16:
  case COVEY_F32:
  case COVEY_F64:
  case COVEY_DTYPE_DEFAULT: break;
  }
  return bf16_of_vector(x);
}

INLINE vector vector_of_halves(covey_dtype dtype, halves x) {
  switch (dtype) {
  case COVEY_F16: return vector_of_f16(x);
  case COVEY_BF16:
  case COVEY_F32:
  case COVEY_F64:
  case COVEY_DTYPE_DEFAULT: break;
  }
  return (vector)(words_of_halves(x) << 16);
}

/* Up to 2 LANES 16-bit elements, and zeros after them. No memory past them is touched. */
INLINE words load_pairs(const char *from, int count) {
  words pairs = {0};
  if (count > 1) pairs = (words)load_first((const real *)from, count / 2);
  if (count % 2 == 0) return pairs;
  return pairs | ((words)(lane_numbers() == (word)count / 2) & ((const uint16_t *)from)[count - 1]);
}

INLINE halves load_halves(const char *from, int count) {
  halves x;
  if (count == LANES) {
    memcpy(&x, from, sizeof x);
  } else {
    const words pairs = load_pairs(from, count);
    memcpy(&x, &pairs, sizeof x);
  }
  return x;
}

INLINE void store_halves(char *to, halves x, int count) {
  if (count == LANES) {
    memcpy(to, &x, sizeof x);
    return;
  }
  const vector pairs = vector_of_pairs(x);
  if (count > 1) store_first((real *)to, pairs, count / 2);
  if (count % 2) ((uint16_t *)to)[count - 1] = x[count - 1];
}
#endif

/* `count` neighbours, and zeros after them. */
INLINE vector read_dense(covey_dtype dtype, const char *from, int count) {
#if REAL_BITS == 32
  if (dtype != COVEY_F32) return vector_of_halves(dtype, load_halves(from, count));
#endif
  (void)dtype;
  return is_surely_whole(count) ? load((const real *)from) : load_first((const real *)from, count);
}

INLINE void write_dense(covey_dtype dtype, char *to, vector x, int count) {
#if REAL_BITS == 32
  if (dtype != COVEY_F32) {
    store_halves(to, halves_of_vector(dtype, x), count);
    return;
  }
#endif
  (void)dtype;
  if (is_surely_whole(count)) {
    store((real *)to, one_nan(x));
  } else {
    store_first((real *)to, one_nan(x), count);
  }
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
  if (x->col_stride == 1) {
    write_dense(x->dtype, to, values, count);
    return;
  }
#if REAL_BITS == 32
  if (x->dtype != COVEY_F32) {
    const halves rounded = halves_of_vector(x->dtype, values);
    for (int lane = 0; lane < count; ++lane) ((uint16_t *)to)[lane * x->col_stride] = rounded[lane];
    return;
  }
#endif
  values = one_nan(values);
  for (int lane = 0; lane < count; ++lane) ((real *)to)[lane * x->col_stride] = values[lane];
}

#endif
