/* What the generic attention kernels share: operands in shared memory, two products, and the way to
 * their tiles. */
#pragma once

#include "kernels/attention/scores.cuh"
#include "kernels/attention/tile_scheduler.cuh"
#include "kernels/common/launch_order.cuh"
#include "kernels/common/second_level.cuh"

constexpr int GENERIC_THREADS =
    covey_attention_shape_of(COVEY_FORWARD, COVEY_GENERIC_ATTENTION).threads;

/* Rows of up to PIECE elements. Their 16-byte chunks swap places by row, to spread over the banks.
 */
template <class Element>
struct Rows {
  static constexpr int SIZE = sizeof(Element), CHUNK = 16 / SIZE;
  static constexpr int PIECE = SIZE == 8 ? 64 : 128, PITCH = PIECE * SIZE;
  static constexpr int KEYS = 128 / SIZE;
  uint32_t address;

  DEVICE uint32_t at(int row, int element) const {
    return address + row * PITCH + (element * SIZE ^ row % 8 * 16);
  }

  /* Both start loading `length` elements of each row from `first` on, and zeros up to a multiple of
   * 16. This one takes a tile's band of rows. */
  DEVICE void load_band(const covey_attention_record &record, const covey_attention_tile &tile,
                        MemberInput from, int first, int length) const {
    const int64_t token_stride = from.heads.token_stride, head_stride = from.heads.head_stride;
    const int tokens = min(tile.sequence.queries - tile.token, int{record.band_tokens}),
              pack = record.pack;
    load<COVEY_BAND_ROWS>(
        from, from.row_start<const Element>(tile.sequence.first_query + tile.token, tile.head),
        first, length, [&](int at) {
          const int token = covey_token_of_row(&record, at);
          return RowPlace{token * token_stride + (at - token * pack) * head_stride, token < tokens};
        });
  }

  /* This one takes a step of its columns. */
  DEVICE void load_step(const covey_attention_tile &tile, MemberInput from, int head, int key,
                        int first, int length) const {
    const TileKeys::Run<Element> keys = TileKeys{tile}.run<Element>(from, head, key);
    load<KEYS>(from, keys.first, first, length,
               [&](int at) { return RowPlace{at * keys.stride, at < keys.count}; });
  }

  /* And this one a step of paged K, or with `which` 1 of V. False if the thread met a bad page. */
  DEVICE bool load_pages(const covey_attention_tile &tile, Operands operands, int which, int key,
                         int first, int length) const {
    const PagedKeys pages(operands.table, tile);
    const MemberInput from = operands.columns(which);
    bool has_met_bad_page = false;
    const auto place_of = [&](int at) {
      const PageSlot slot = pages.look_up(key + at);
      has_met_bad_page |= pages.is_bad(slot);
      return RowPlace{static_cast<int64_t>(pages.offset_of(slot, which)), pages.has_row(slot)};
    };
    /* Empty rows have their pages checked all the same. */
    if (length == 0) place_of(static_cast<int>(thread_index()) % KEYS);
    load<KEYS>(from, from.row_start<const Element>(0, tile.kv_head), first, length, place_of,
               pages.page_stride(which));
    return !has_met_bad_page;
  }

  /* cp.async moves 4, 8 or 16 aligned bytes. */
  static DEVICE void load_chunk(uint32_t to, const Element *from, int64_t stride, int valid) {
    constexpr int WORD = SIZE < 4 ? 4 : SIZE;
    const auto bits = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(from));
    if (stride == 1 && bits % 16 == 0 && valid >= CHUNK) {
      copy_async_if<16>(true, to, from);
    } else if (SIZE == WORD || (stride == 1 && (bits | min(valid, CHUNK) * SIZE) % WORD == 0)) {
#pragma unroll
      for (int i = 0; i < CHUNK; i += WORD / SIZE)
        /* NOLINTNEXTLINE(*NullPointerArithm): a row of zeros is not read */
        copy_async_if<WORD>(i < valid, to + i * SIZE, from + i * stride);
    } else {
      struct alignas(16) {
        Element values[CHUNK];
      } chunk;
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) chunk.values[i] = i < valid ? from[i * stride] : Element(0);
      store_shared(to, chunk);
    }
  }

private:
  struct RowPlace {
    int64_t offset;
    bool exists; /* Otherwise it becomes zeros. */
  };

  template <int ROWS, class PlaceOf>
  DEVICE void load(MemberInput from, const Element *start, int first, int length, PlaceOf place_of,
                   int64_t page_stride = 0) const {
    constexpr int LANES = 8, AT_ONCE = GENERIC_THREADS / LANES;
    const int64_t stride = from.heads.dim_stride;
    const int thread = static_cast<int>(thread_index()), end = (length + 15) / 16 * 16;
    /* NOLINTNEXTLINE(*NullPointerArithm): a row of zeros is not read */
    start = in_global_memory(start + first * stride);
    if (stride == 1 && reinterpret_cast<uintptr_t>(start) % 16 == 0 &&
        (from.heads.token_stride | from.heads.head_stride | page_stride | length) % CHUNK == 0) {
#pragma unroll 1
      for (int element = thread % LANES * CHUNK; element < end; element += LANES * CHUNK) {
#pragma unroll
        for (int row = 0; row < ROWS; row += AT_ONCE) {
          const RowPlace place = place_of(row + thread / LANES);
          copy_async_if<16>(place.exists && element < length,
                            at(thread / LANES, element) + row * PITCH,
                            start + place.offset + element);
        }
      }
      return;
    }
#pragma unroll 1
    for (int row = thread / LANES; row < ROWS; row += AT_ONCE) {
      const RowPlace place = place_of(row);
#pragma unroll 1
      for (int element = thread % LANES * CHUNK; element < end; element += LANES * CHUNK)
        load_chunk(at(row, element), start + place.offset + element * stride, stride,
                   (place.exists ? length : 0) - element);
    }
  }
};

/* The second level of a lane's accumulators. A shorter run is more exact, and hands over more
 * often. A 16-bit result hides what a far longer one loses. */
template <class Element>
struct BandTotals {
  using Accum = Accumulator<Element>;
  static constexpr int COUNT = Rows<Element>::PIECE / 2, BATCH_BYTES = 64;
  static constexpr uint32_t RUN_STEPS = (is_half<Element> ? 8192 : 512) / Rows<Element>::KEYS;
  SecondLevel<COUNT * sizeof(Accum)> level;

  static DEVICE bool is_due(uint32_t steps) { return steps % RUN_STEPS == 0 && steps > 0; }

  /* Before a step, where `steps` came earlier and is_due. */
  DEVICE void take(Accum *accum, uint32_t steps) {
    level.template take<COUNT, BATCH_BYTES>(accum, COUNT, steps == RUN_STEPS);
  }

  static DEVICE bool has_taken(uint32_t steps) { return steps > RUN_STEPS; }
  DEVICE void give_back(Accum *accum) {
    level.template give_back<COUNT, BATCH_BYTES>(accum, COUNT);
  }
};

/* The second level of the output's accumulators and of the softmax's sums. It stays relative to the
 * largest scores of the last handover, so the steps between two need not touch it. */
template <class Element>
struct ForwardTotals {
  using Accum = Accumulator<Element>;
  using Outputs = BandTotals<Element>;
  Outputs &outputs;
  Softmax<Accum> earlier = {};

  DEVICE void take(Softmax<Accum> &softmax, Accum *accum, uint32_t steps) {
    catch_up(softmax, steps);
    outputs.take(accum, steps);
#pragma unroll
    for (int half = 0; half < 2; ++half) hand_over(softmax.total[half], earlier.total[half]);
  }

  DEVICE void give_back(Softmax<Accum> &softmax, Accum *accum, uint32_t steps) {
    if (!Outputs::has_taken(steps)) return;
    catch_up(softmax, steps);
    outputs.give_back(accum);
#pragma unroll
    for (int half = 0; half < 2; ++half) softmax.total[half] += earlier.total[half];
  }

private:
  DEVICE void catch_up(const Softmax<Accum> &softmax, uint32_t steps) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      earlier.raise_largest(half, softmax.largest[half], GenericScores<Accum>::SOFTMAX_FACTOR);
    if (!Outputs::has_taken(steps)) return;
    auto *totals = reinterpret_cast<Accum *>(outputs.level.memory);
#pragma unroll 1
    for (int at = 0; at < Outputs::COUNT; at += 16) earlier.template shrink_accum<16>(totals + at);
  }
};

/* scores += the warp's 16 rows of q, from `top`, times k^T; over `length` elements. */
template <class Element>
DEVICE void add_scores(Accumulator<Element> *scores, Rows<Element> q, int top, Rows<Element> k,
                       int length) {
  constexpr int KEYS = Rows<Element>::KEYS, CHUNK = Rows<Element>::CHUNK;
  const int lane = lane_index();
  if constexpr (is_half<Element>) {
#pragma unroll 2
    for (int element = 0; element < length; element += 16) {
      uint32_t a[4], b[4];
      load_matrices<false>(a, q.at(top + lane % 16, element + lane / 16 * 8));
#pragma unroll
      for (int key = 0; key < KEYS; key += 16) {
        load_matrices<false>(b, k.at(key + lane / 16 * 8 + lane % 8, element + lane / 8 % 2 * 8));
        mma_16x8x16<Element>(scores + key / 2, a, b[0], b[1]);
        mma_16x8x16<Element>(scores + key / 2 + 4, a, b[2], b[3]);
      }
    }
  } else {
    struct alignas(16) Chunk {
      Element values[CHUNK];
    };
#pragma unroll 2
    for (int element = 0; element < length; element += CHUNK) {
      const Chunk a[2] = {load_shared<Chunk>(q.at(top + lane / 4, element)),
                          load_shared<Chunk>(q.at(top + lane / 4 + 8, element))};
#pragma unroll
      for (int at = 0; at < KEYS / 2; ++at) {
        const auto b = load_shared<Chunk>(k.at(lane % 4 * 2 + column_of(at), element));
#pragma unroll
        for (int i = 0; i < CHUNK; ++i)
          scores[at] = fma(a[half_of(at)].values[i], b.values[i], scores[at]);
      }
    }
  }
}

/* accum += weights times v, whose rows have `length` elements. With HALVES 1, multiply-adds leave
 * out each lane's second row. */
template <class Element, int KEYS = Rows<Element>::KEYS, int HALVES = 2, class Operand>
DEVICE void add_weighted(Accumulator<Element> *accum, const Accumulator<Element> *weights,
                         Operand v, int length) {
  constexpr int PIECE = Rows<Element>::PIECE;
  const int lane = lane_index();
  if constexpr (is_half<Element>) {
    uint32_t a[KEYS / 16][4], b[4];
    round_weights<Element, KEYS / 2>(weights, a);
#pragma unroll
    for (int element = 0; element < PIECE; element += 16) {
      if (element >= length) break;
#pragma unroll
      for (int key = 0; key < KEYS; key += 16) {
        load_matrices<true>(b, v.at(key + lane % 16, element + lane / 16 * 8));
        mma_16x8x16<Element>(accum + element / 2, a[key / 16], b[0], b[1]);
        mma_16x8x16<Element>(accum + element / 2 + 4, a[key / 16], b[2], b[3]);
      }
    }
  } else {
    struct alignas(2 * sizeof(Element)) Pair {
      Element values[2];
    };
    /* Each lane of a quad in turn shares its weights. */
#pragma unroll 1
    for (int owner = 0; owner < 4; ++owner) {
      Element shared[KEYS / 2];
#pragma unroll
      for (int at = 0; at < KEYS / 2; ++at)
        shared[at] = __shfl_sync(ALL_LANES, weights[at], owner, 4);
#pragma unroll
      for (int element = 0; element < PIECE; element += 16) {
        if (element >= length) break;
#pragma unroll
        for (int at = 0; at < KEYS / 2; ++at) {
          if (half_of(at) >= HALVES) continue;
#pragma unroll
          for (int eight = element; eight < element + 16; eight += 8) {
            const auto b = load_shared<Pair>(v.at(2 * owner + column_of(at), eight + lane % 4 * 2));
            Element *to = accum + eight / 2 + 2 * half_of(at);
            to[0] = fma(shared[at], b.values[0], to[0]);
            to[1] = fma(shared[at], b.values[1], to[1]);
          }
        }
      }
    }
  }
}

/* Writes a warp's rows of accumulators: `length` elements from `first` on. */
template <class Element>
DEVICE void store_band(const Accumulator<Element> *accum, const RowMasks &rows, MemberOutput to,
                       int first, int length) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row = rows.own_row(half);
    if (!row.exists) continue;
    Element *start = in_global_memory(
        to.row_start<Element>(rows.tile.sequence.first_query + row.token, row.head));
#pragma unroll
    for (int at = 0; at < Rows<Element>::PIECE / 2; ++at) {
      const int element = lane_index() % 4 * 2 + column_of(at);
      if (half_of(at) == half && element < length)
        start[(first + element) * to.heads.dim_stride] = Element(accum[at]);
    }
  }
}

template <covey_attention_pass PASS, bool IS_PAGED>
struct GenericTiles : RowTiles<PASS, COVEY_GENERIC_ATTENTION, IS_PAGED> {
  static DEVICE SequenceJobs jobs_of(const covey_attention_table &table, const covey_sequence &s) {
    SequenceJobs jobs = RowTiles<PASS, COVEY_GENERIC_ATTENTION, IS_PAGED>::jobs_of(table, s);
    if (table.redoes_long && s.keys <= COVEY_MOST_TOKENS_IN_ONE_LEVEL) jobs.each = 0;
    return jobs;
  }
};

/* The whole block looks, which is much quicker than the tile scheduler. */
DEVICE bool has_long_sequence(const covey_attention_table &table) {
  const covey_offsets &offsets = table.rows_are_keys ? table.packing.queries : table.packing.keys;
  const auto at = [&](int64_t index) {
    return static_cast<uint64_t>(
        covey_index_at(in_global_memory(offsets.ends), offsets.type, index));
  };
  bool found = false;
#pragma unroll 4
  for (int64_t index = threadIdx.x + 1; index < offsets.count; index += GENERIC_THREADS)
    found |= at(index) - at(index - 1) > COVEY_MOST_TOKENS_IN_ONE_LEVEL;
  return __syncthreads_or(found);
}

/* Calls work(tile, its steps' map, shared memory's address) for each of the block's tiles. */
template <class Element, covey_attention_pass PASS, bool IS_PAGED = false, class Work>
DEVICE void for_each_tile(const covey_attention_table &table, Work work) {
  extern __shared__ __align__(1024) char attention_shared[];
  using Tiles = GenericTiles<PASS, IS_PAGED>;
  TileScheduler<Tiles> scheduler = {table};
  begin_launch(table.follows);
  if (!IS_PAGED && table.redoes_long && !has_long_sequence(table)) return;
  const PackingCheck<Element, PASS == COVEY_FORWARD, 1, true, IS_PAGED> check = {table};
  if (table.packing.queries.ends && !block_passes_check<GENERIC_THREADS>(check)) {
    end_launch(table.follows);
    return;
  }
  typename TileScheduler<Tiles>::Found found;
  for (int64_t job = blockIdx.x; job < table.most_jobs && scheduler.find(job, found);
       job += gridDim.x) {
    const uint32_t tiles =
        covey_query_tiles(&record_of(table, found.sequence), 1, found.sequence.queries);
    /* They wait in shared memory, since the steps have no registers to spare. */
    __shared__ covey_attention_tile tile;
    __shared__ StepMap map;
    __syncthreads(); /* All warps have finished with the last ones. */
    if (warp_index() == 0) {
      change_in_first_lane(
          [&] { tile = Tiles::tile_at(table, found.sequence, found.set, found.at, tiles); });
      if (table.has_key_mask) apply_key_mask(table, tile, 1, table.rows_are_keys);
      const StepMap own = map_steps<Rows<Element>::KEYS>(table, tile, 1, table.rows_are_keys);
      if (lane_index() == 0) map = own;
    }
    __syncthreads();
    work(tile, map, shared_address(attention_shared));
  }
  end_launch(table.follows);
}
