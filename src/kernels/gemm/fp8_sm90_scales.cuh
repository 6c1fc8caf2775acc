/* The warp of Hopper's kernel for two FP8 operands that brings their scales into shared memory,
 * from any layout and type. It must fill a slot in the time of four stages, so it waits for few
 * loads. */
#pragma once

#include "kernels/gemm/fp8_sm90_shared.cuh"
#include "kernels/gemm/line_decoder.cuh"

/* The scales at `address_of` each of COUNT. All loads are under way while `meanwhile` runs. */
template <int COUNT, class AddressOf, class Meanwhile>
DEVICE void load_values(covey_scale_type type, f32 *values, AddressOf address_of,
                        Meanwhile meanwhile) {
  uint32_t bits[COUNT];
  const auto load_as = [&](auto stored) {
#pragma unroll
    for (int at = 0; at < COUNT; ++at)
      bits[at] = opaque(
          uint32_t{*reinterpret_cast<const decltype(stored) *>(in_global_memory(address_of(at)))});
  };
  if (type == COVEY_SCALE_F32) {
    load_as(uint32_t());
  } else if (covey_scale_size(type) == 2) {
    load_as(uint16_t());
  } else {
    load_as(uint8_t());
  }
  meanwhile();
  with_conversion(type, [&](auto value_of) {
#pragma unroll
    for (int at = 0; at < COUNT; ++at) values[at] = value_of(bits[at]);
  });
}

/* It stands in for scales that are null, or that come later. */
__device__ const f32 scale_of_one = 1;

template <class Ends>
class ScaleBringer {
public:
  DEVICE ScaleBringer(const covey_quantized_launch &of, const Ends &own_ends)
      : launch(of), ends(own_ends) {}

  DEVICE void run() {
    for_each_notice([&](const Notice &notice) {
      if (warp_uniform(notice.k) == 0) return;
      const covey_quantized_product &p = covey_products_of(&launch)[Ends::product_of(notice)];
      bring_stages(p, notice);
      if (p.has_col_terms) bring_col_terms(p, notice);
    });
    commit_copies();
    wait_for_copies<0>(); /* This thread must outlive its copies. */
  }

private:
  const covey_quantized_launch &launch;
  const Ends &ends;
  Ring<SCALE_SLOTS> ring = {};

  DEVICE ScaleSlot &free_slot() const {
    wait(&block_memory().scales_empty[ring.stage()], ring.phase() ^ 1);
    return block_memory().slots[ring.stage()];
  }

  DEVICE void publish() {
    uint64_t *full = &block_memory().scales_full[ring.take().stage()];
    ptx::cp_async_mbarrier_arrive_noinc(full);
    ptx::mbarrier_arrive(full);
  }

  DEVICE int32_t col_of(const covey_quantized_product &p, const Notice &notice,
                        uint32_t in_tile) const {
    const int32_t first = ends.first_col_of_box(notice.col, in_tile / BOX_COLS, BOX_COLS);
    return min(first + static_cast<int32_t>(in_tile % BOX_COLS), p.n - 1);
  }

  static DEVICE const char *one() { return reinterpret_cast<const char *>(&scale_of_one); }

  /* A lane has one of a slot's stages, every eighth row, and one of the boxes. */
  DEVICE void bring_stages(const covey_quantized_product &p, const Notice &notice) {
    constexpr int EIGHTS = MOST_ROWS / 8;
    const covey_scale_grid &a = p.a_scales, &b = p.b.scales;
    const uint32_t own_stage = lane_index() % SLOT_STAGES, first_row = lane_index() / SLOT_STAGES;
    const int rows = warp_uniform(notice.rows), end = warp_uniform(notice.k);
    const int32_t *own_rows =
        &block_memory().rows_of_a[&notice - block_memory().notices][first_row % 4][first_row / 4];
    const auto block_at = [&](int eight) {
      return static_cast<int32_t>(block_of(a.rows, own_rows[2 * eight]));
    };
    const bool has_b = covey_has_scales_along_k(&p);
#pragma unroll 1
    for (int first = 0; first < end; first += STEP * SLOT_STAGES) {
      const int k = min(first + STEP * static_cast<int>(own_stage), end - 1);
      StageScales &to = free_slot().stages[own_stage];
      const char *of_box =
          has_b ? covey_scale_address(&b, notice.group, k,
                                      col_of(p, notice, first_row % CONSUMERS * BOX_COLS))
                : one();
      const char *of_rows = opaque(a.data ? covey_scale_address(&a, notice.group, 0, k) : one());
      const auto pitch = static_cast<int32_t>(a.data ? a.row_bytes : 0);
      f32 value;
      load_values<1>(
          has_b ? b.type : COVEY_SCALE_F32, &value, [&](int) { return of_box; },
          [&] {
            if (__builtin_expect(a.data && a.type != COVEY_SCALE_F32, false)) {
#pragma unroll 1
              for (int eight = 0; 8 * eight < rows; eight += 4) {
                f32 values[4];
                load_values<4>(
                    a.type, values,
                    [&](int at) { return stepped(of_rows, pitch, block_at(eight + at)); }, [] {});
#pragma unroll
                for (int at = 0; at < 4; ++at)
                  to.of_rows[first_row + 8 * (eight + at)] = values[at];
              }
              return;
            }
#pragma unroll
            for (int eight = 0; eight < EIGHTS; eight += EIGHTS / 2) {
              if (8 * eight >= rows) break;
              int32_t blocks[EIGHTS / 2];
#pragma unroll
              for (int at = 0; at < EIGHTS / 2; ++at) blocks[at] = block_at(eight + at);
#pragma unroll
              for (int at = 0; at < EIGHTS / 2; ++at)
                copy_async_if<4>(8 * (eight + at) < rows,
                                 shared_address(to.of_rows + first_row) + 32 * (eight + at),
                                 stepped(of_rows, pitch, blocks[at]));
            }
          });
      if (first_row < CONSUMERS) to.of_boxes[first_row] = value * p.alpha;
      publish();
    }
  }

  DEVICE void bring_col_terms(const covey_quantized_product &p, const Notice &notice) {
    constexpr int EACH = BOX_COLS / 32;
    const covey_scale_grid &b = p.b.scales;
    const bool has_scales = b.data && !covey_has_scales_along_k(&p),
               has_bias = p.bias.data && p.bias.row_stride == 0;
    const covey_dtype dtype = launch.dtypes.bias;
    const covey_scale_type bias_type = dtype == COVEY_F32   ? COVEY_SCALE_F32
                                       : dtype == COVEY_F16 ? COVEY_SCALE_F16
                                                            : COVEY_SCALE_BF16;
    ColTerms &to = free_slot().cols;
#pragma unroll 1
    for (uint32_t first = lane_index(); first < CONSUMERS * BOX_COLS; first += BOX_COLS) {
      const auto col_at = [&](int at) { return col_of(p, notice, first + 32 * at); };
      f32 factors[EACH] = {1, 1, 1, 1}, addends[EACH] = {};
      if (has_scales)
        load_values<EACH>(
            b.type, factors,
            [&](int at) { return covey_scale_address(&b, notice.group, 0, col_at(at)); }, [] {});
      if (has_bias) {
        load_values<EACH>(
            bias_type, addends,
            [&](int at) {
              return static_cast<const char *>(covey_element_of(
                  p.bias, dtype, notice.group * launch.strides.bias, 0, col_at(at)));
            },
            [] {});
      }
#pragma unroll
      for (int at = 0; at < EACH; ++at)
        to.factors[first + 32 * at] = factors[at], to.addends[first + 32 * at] = addends[at];
    }
    publish();
  }
};
