#include "gemm/small_batch.h"

/* With more elements in A, B and D, a warp's tile costs less than moving them one by one. */
static int64_t most_elements(const covey_ragged *product, covey_dtype dtype) {
  const covey_product *p = &product->whole;
  if (dtype == COVEY_F32) return product->allow_tf32 ? 1700 : 2400;
  const bool needs_shifts = covey_dtype_is_half(dtype) && (p->a.pitch | p->b.pitch) % 8 != 0;
  return needs_shifts ? 1700 : 1100;
}

static bool is_small(const covey_ragged *product, covey_dtype dtype) {
  const covey_product *p = &product->whole;
  if (p->m * p->n > (int64_t)COVEY_SMALL_BATCH_THREADS * COVEY_PATCH * COVEY_PATCH) return false;
  const covey_grid tiles = covey_grid_of(COVEY_GENERIC_32X32, p->m, p->n);
  return p->m * p->n + (p->m + p->n) * p->k <=
         most_elements(product, dtype) * (1 + tiles.down * tiles.across) / 2;
}

static covey_short_divisor divisor_of(int64_t value) {
  return (covey_short_divisor){(uint32_t)value, (1U << 31) / (uint32_t)value + 1};
}

static covey_numbering numbering_of(int64_t lines, int64_t length) {
  return (covey_numbering){divisor_of(lines * length), divisor_of(length)};
}

static covey_numbering numbering_of_operand(covey_operand operand, int64_t side, int64_t k) {
  return operand.k_major ? numbering_of(side, k) : numbering_of(k, side);
}

/* An odd number of patches, which spreads a column over the banks. */
static uint32_t pitch_for(int64_t side) {
  return COVEY_PATCH * ((uint32_t)covey_ceil_div(side, COVEY_PATCH) | 1);
}

bool covey_choose_small_batch(const covey_ragged *product, covey_dtype dtype, int multiprocessors,
                              covey_small_batch *batch) {
  const covey_product *p = &product->whole;
  const int64_t count = product->offsets.count;
  if (product->cut != COVEY_CUT_NONE || p->k == 0 || count > INT32_MAX || !is_small(product, dtype))
    return false;
  *batch = (covey_small_batch){
      .product = *product,
      .a = numbering_of_operand(p->a, p->m, p->k),
      .b = numbering_of_operand(p->b, p->n, p->k),
      .d = numbering_of(p->m, p->n),
      .patches = numbering_of(covey_ceil_div(p->m, COVEY_PATCH), covey_ceil_div(p->n, COVEY_PATCH)),
      .a_pitch = pitch_for(p->m),
      .b_pitch = pitch_for(p->n)};
  const int64_t bytes = p->k * (batch->a_pitch + batch->b_pitch) * covey_accumulator_size(dtype);
  const int64_t fitting = covey_min(COVEY_SMALL_BATCH_SHARED_BYTES / bytes,
                                    COVEY_SMALL_BATCH_THREADS / batch->patches.in_matrix.value);
  if (fitting == 0) return false;
  const int64_t each = covey_min(fitting, covey_ceil_div(count, 4 * (int64_t)multiprocessors));
  batch->products_of_block = (uint32_t)each;
  batch->blocks = (uint32_t)covey_ceil_div(count, each);
  return true;
}
