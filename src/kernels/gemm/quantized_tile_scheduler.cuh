/* Finds the tile of a job of the generic kernel for a quantised B. */
#pragma once

#include "kernels/gemm/quantized_launch.cuh"

struct Stretch {
  int64_t start, end;

  DEVICE bool is_empty() const { return start >= end; }
};

/* Places count from the start of the whole product. */
struct QuantizedTile {
  int64_t group;
  Stretch rows, cols, k;
};

/* Clamped, so that no offset leads outside an array, whenever it changes. */
DEVICE int64_t start_of_group(const covey_offsets &offsets, int64_t group) {
  if (group == 0) return 0;
  if (group > offsets.count) return offsets.limit;
  const int64_t given = covey_index_at(in_global_memory(offsets.ends), offsets.type, group - 1);
  return min(max(given, int64_t{0}), offsets.limit);
}

DEVICE Stretch stretch_of_group(const covey_offsets &offsets, int64_t group) {
  return {start_of_group(offsets, group), start_of_group(offsets, group + 1)};
}

/* The tile in a slot of a side of this length, or of the cut side. That also settles the group. */
DEVICE Stretch tile_in_slot(const covey_quantized_launch &launch, covey_cut side, int64_t length,
                            int size, int64_t slot, int64_t &group) {
  if (launch.cut != side) return {slot * size, min((slot + 1) * size, length)};
  const int shift = __ffs(size) - 1;
  const auto first_slot = [&](int64_t of) {
    return covey_first_slot(launch.slots_are_fine, of, start_of_group(launch.offsets, of), shift);
  };
  group = last_not_above(slot, 0, launch.offsets.count + 1, first_slot);
  const Stretch whole = stretch_of_group(launch.offsets, group);
  const int64_t later = slot - covey_first_slot(launch.slots_are_fine, group, whole.start, shift);
  if (later < 0) return {0, 0}; /* The offsets have changed since the search. */
  return {whole.start + later * size, min(whole.start + (later + 1) * size, whole.end)};
}

/* A whole warp calls this. A job that has nothing to do gets no rows or no columns. */
template <int ROWS>
DEVICE QuantizedTile tile_of_job(const covey_quantized_launch &launch,
                                 const covey_quantized_product &p, int64_t job) {
  const int64_t own = job - p.first_job, band = own / p.col_slots;
  QuantizedTile tile;
  tile.group = band / p.row_slots;
  const int64_t row_slot = band - tile.group * p.row_slots;
  tile.rows = tile_in_slot(launch, COVEY_CUT_M, p.m, ROWS, row_slot, tile.group);
  tile.cols = tile_in_slot(launch, COVEY_CUT_N, p.n, covey_quantized_tile_cols(&launch),
                           own - band * p.col_slots, tile.group);
  tile.k = {0, tile.group < launch.offsets.count ? p.k : 0};
  if (launch.cut == COVEY_CUT_K && p.k > 0) tile.k = stretch_of_group(launch.offsets, tile.group);
  return tile;
}
