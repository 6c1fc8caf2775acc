/* LoRA's second product for many tokens: a block multiplies a shrunk tile by a part of its b.
 *
 * The time is that of moving the output. So the base comes into shared memory two steps ahead, is
 * added to there, and leaves in whole lines. b goes straight into registers. */

#include "kernels/lora/tile.cuh"

/* A stage holds a line of each of the tile's rows, and each warp computes four runs of it. */
constexpr int LINE_RUNS = COVEY_LORA_EXPAND_BYTES / 16, STAGES = 2;
constexpr int APART = THREADS / LINE_RUNS; /* Lines from one of a thread's copies to the next. */
static_assert(LINE_RUNS == 4 * THREADS / 32 && APART == 8);

struct Shared {
  uint4 stages[STAGES][ROWS * LINE_RUNS];
  uint4 shrunk[ROWS * COVEY_LORA_TILE_RANK_BYTES / 16]; /* As [four runs of the rank][row][run]. */
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

/* Swizzled, so that the same four runs of two neighbouring lines lie in different banks. */
DEVICE int place_in_stage(int line, int run) { return line * LINE_RUNS + (run ^ (line % 2 * 4)); }

template <class Element>
DEVICE uint4 rounded_run(const f32 *values) {
  if constexpr (is_half<Element>) {
    return {round_pair<Element>(values[0], values[1]), round_pair<Element>(values[2], values[3]),
            round_pair<Element>(values[4], values[5]), round_pair<Element>(values[6], values[7])};
  } else {
    return {__float_as_uint(values[0]), __float_as_uint(values[1]), __float_as_uint(values[2]),
            __float_as_uint(values[3])};
  }
}

/* Adds up the shrink's parts in their order. Zeros fill the missing rows and rank. */
template <class Element>
DEVICE void collect_shrunk(const covey_lora_launch &launch, Tile tile, uint4 *shrunk) {
  constexpr int RUN = ALIGNED_RUN<Element>;
  const int rank = static_cast<int>(launch.work.problem.lora.rank);
  const int runs = (rank + 4 * RUN - 1) / (4 * RUN) * 4 * ROWS;
  /* A thread has two rows at a time, so that their loads overlap. */
#pragma unroll 1
  for (int at = static_cast<int>(threadIdx.x); at < runs; at += 2 * THREADS) {
    const int row = at / 4 % ROWS, col = (at / (4 * ROWS) * 4 + at % 4) * RUN;
    f32 sums[2][RUN] = {};
#pragma unroll 4
    for (int part = 0; part < launch.cuts.shrink_parts.count; ++part) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int own = row + half * ROWS / 2;
        AlignedArray<f32, RUN> terms = {};
        if (own < tile.rows && col < rank)
          terms = *reinterpret_cast<const AlignedArray<f32, RUN> *>(
              sums_of(launch.work, part, tile.first + own) + col);
#pragma unroll
        for (int j = 0; j < RUN; ++j) sums[half][j] += terms.values[j];
      }
    }
    shrunk[at] = rounded_run<Element>(sums[0]);
    shrunk[at + THREADS] = rounded_run<Element>(sums[1]);
  }
}

/* A run of a row of b, with zeros past the rank. */
template <class Element>
DEVICE uint4 load_run(const Element *row, int col, int rank, bool is_aligned) {
  using Bits = cuda::std::conditional_t<is_half<Element>, uint16_t, uint32_t>;
  const Bits *from = in_global_memory(reinterpret_cast<const Bits *>(row)) + col;
  if (is_aligned) return col < rank ? *reinterpret_cast<const uint4 *>(from) : uint4{};
  constexpr int IN_WORD = 4 / sizeof(Element);
  uint32_t words[4] = {};
#pragma unroll
  for (int at = 0; at < 4 * IN_WORD; ++at)
    if (col + at < rank) words[at / IN_WORD] |= uint32_t{from[at]} << at % IN_WORD * 16;
  return {words[0], words[1], words[2], words[3]};
}

/* What a warp holds of b: its four runs of columns, by two slices of the rank.
 *
 * In f32 a slice is one run, which each lane has for its own columns. In 16 bits, four lanes take a
 * run each. That is not mma's own order along K, but both operands have it. The four products take
 * the columns in such an order that a lane's sums are neighbours. */
template <class Element>
struct Weights {
  static constexpr int RUN = ALIGNED_RUN<Element>, SLICE = is_half<Element> ? 4 * RUN : RUN;
  uint4 runs[2][4];

  template <bool IS_ALIGNED>
  DEVICE void load_as(const covey_lora_problem &p, int adapter, int first_col, int first_rank) {
    const int lane = lane_index(), line = lane / 4, rank = static_cast<int>(p.lora.rank);
    const auto *b = static_cast<const Element *>(factor_of<Element>(p.lora.b, adapter).data);
#pragma unroll
    for (int slice = 0; slice < 2; ++slice, first_rank += SLICE) {
      if (first_rank >= rank) continue;
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const int col = is_half<Element> ? line / 2 * RUN + 2 * at + line % 2 : lane % 4 * RUN + at;
        const int row = min(first_col + col, static_cast<int>(p.n) - 1);
        runs[slice][at] =
            load_run(b + row * p.lora.b.row_stride,
                     first_rank + (is_half<Element> ? lane % 4 * RUN : 0), rank, IS_ALIGNED);
      }
    }
  }

  DEVICE void load(const covey_lora_launch &launch, int adapter, int first_col, int first_rank) {
    if (launch.cuts.aligned_b) {
      load_as<true>(launch.work.problem, adapter, first_col, first_rank);
    } else {
      load_as<false>(launch.work.problem, adapter, first_col, first_rank);
    }
  }
};

/* Lane l has run l % 4 of row l / 4 in every eight. */
template <class Element>
struct Sums {
  static constexpr int RUN = ALIGNED_RUN<Element>;
  f32 values[ROWS / 16][RUN / 2][4] = {}; /* As mma leaves them. */

  DEVICE f32 &at(int eighth, int col) {
    return values[eighth / 2][col / 2][eighth % 2 * 2 + col % 2];
  }

  DEVICE void add(const uint4 (&weights)[4], const uint4 *shrunk, int slice) {
    const int lane = lane_index();
    if constexpr (is_half<Element>) {
#pragma unroll
      for (int band = 0; band < ROWS / 16; ++band) {
        const uint4 *own = shrunk + (slice * ROWS + 16 * band) * 4 + lane;
        const uint4 upper = own[0], lower = own[32];
        const uint32_t front[] = {upper.x, lower.x, upper.y, lower.y};
        const uint32_t back[] = {upper.z, lower.z, upper.w, lower.w};
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          mma_16x8x16<Element>(values[band][pair], front, weights[pair].x, weights[pair].y);
          mma_16x8x16<Element>(values[band][pair], back, weights[pair].z, weights[pair].w);
        }
      }
    } else {
#pragma unroll
      for (int eighth = 0; eighth < ROWS / 8; ++eighth) {
        const uint4 given = shrunk[(slice / 4 * ROWS + 8 * eighth + lane / 4) * 4 + slice % 4];
#pragma unroll
        for (int col = 0; col < RUN; ++col)
          at(eighth, col) = add_dot(at(eighth, col), given, weights[col]);
      }
    }
  }
};

template <class Element>
DEVICE void add_scaled(uint4 &run, f32 scale, Sums<Element> &sums, int eighth) {
  const uint4 base = run;
  const uint32_t words[] = {base.x, base.y, base.z, base.w};
  f32 values[ALIGNED_RUN<Element>];
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    if constexpr (is_half<Element>) {
      widen_pair<Element>(words[at], values + 2 * at);
    } else {
      values[at] = __uint_as_float(words[at]);
    }
  }
#pragma unroll
  for (int at = 0; at < ALIGNED_RUN<Element>; ++at) values[at] += scale * sums.at(eighth, at);
  run = rounded_run<Element>(values);
}

/* A thread's share in moving a stage. It stores the same runs that it has loaded. */
template <class Element>
struct Mover {
  static constexpr int RUN = ALIGNED_RUN<Element>, STEP = LINE_RUNS * RUN;
  int line, run, rows, end;
  uint32_t tokens[ROWS / APART];

  DEVICE Mover(const covey_lora_work &work, Tile tile, int end_col)
      : line(static_cast<int>(threadIdx.x) / LINE_RUNS), run(lane_index() % LINE_RUNS),
        rows(tile.rows), end(end_col) {
#pragma unroll
    for (int at = 0; at < ROWS / APART; ++at) tokens[at] = tile.token(work, line + APART * at);
  }

  /* Opaque, since no registers are left to keep the rows' addresses in. */
  DEVICE Element *address(const void *data, int64_t row_stride, int at, int col) const {
    return const_cast<Element *>(static_cast<const Element *>(data)) +
           opaque(tokens[at]) * row_stride + col;
  }

  DEVICE void load(const covey_lora_problem &p, uint4 *stage, int first) const {
    const int col = first + run * RUN;
    const covey_input from = p.base.data ? p.base : covey_input_of(p.out);
#pragma unroll
    for (int at = 0; at < ROWS / APART; ++at) {
      if (col < end && line + APART * at < rows)
        copy_async_if<16>(p.base.data,
                          shared_address(stage + place_in_stage(line + APART * at, run)),
                          address(from.data, from.row_stride, at, col));
    }
    commit_copies();
  }

  DEVICE void store(const covey_lora_problem &p, const uint4 *stage, int first) const {
    const int col = first + run * RUN;
#pragma unroll
    for (int at = 0; at < ROWS / APART; ++at) {
      if (col < end && line + APART * at < rows)
        *reinterpret_cast<uint4 *>(
            in_global_memory(address(p.out.data, p.out.row_stride, at, col))) =
            stage[place_in_stage(line + APART * at, run)];
    }
  }
};

template <class Element>
DEVICE void expand_tile(const covey_lora_launch &launch, Tile tile, int first, int end) {
  __shared__ Shared shared;
  constexpr int RUN = Mover<Element>::RUN, STEP = Mover<Element>::STEP,
                SLICE = Weights<Element>::SLICE;
  const covey_lora_problem &p = launch.work.problem;
  const Mover<Element> mover(launch.work, tile, end);
  const int warp = warp_index(), own_col = 4 * RUN * warp, rank = static_cast<int>(p.lora.rank);
#pragma unroll 1
  for (int step = 0; step < STAGES; ++step) mover.load(p, shared.stages[step], first + step * STEP);
  begin_launch(false);
  Weights<Element> weights = {};
  weights.load(launch, tile.adapter, first + own_col, 0);
  collect_shrunk<Element>(launch, tile, shared.shrunk);
  __syncthreads();

#pragma unroll 1
  for (int step = 0; first < end; ++step, first += STEP) {
    Sums<Element> sums;
#pragma unroll 1
    for (int slice = 0; slice * SLICE < rank; slice += 2) {
      sums.add(weights.runs[0], shared.shrunk, slice);
      if ((slice + 1) * SLICE < rank) sums.add(weights.runs[1], shared.shrunk, slice + 1);
      /* The next step's first weights are on their way while this step's output leaves. */
      const int next = (slice + 2) * SLICE < rank ? (slice + 2) * SLICE : 0;
      if (next > 0 || first + STEP < end)
        weights.load(launch, tile.adapter, first + own_col + (next > 0 ? 0 : STEP), next);
    }
    uint4 *stage = shared.stages[step % STAGES];
    wait_for_copies<STAGES - 1>();
    __syncthreads(); /* The stage holds the base. What lies outside the output is never stored. */
    uint4 *own = stage + place_in_stage(lane_index() / 4, 4 * warp + lane_index() % 4);
#pragma unroll
    for (int at = 0; at < ROWS / 8; ++at) {
      if (8 * at < tile.rows)
        add_scaled<Element>(own[8 * at * LINE_RUNS], static_cast<f32>(p.scale), sums, at);
    }
    __syncthreads(); /* It holds the output. */
    mover.store(p, stage, first);
    mover.load(p, stage, first + STAGES * STEP);
  }
}

template <class Element>
DEVICE void expand(const covey_lora_launch &launch) {
  const covey_lora_problem &p = launch.work.problem;
  const covey_lora_parts parts = launch.cuts.expand_parts;
  const int first = static_cast<int>(blockIdx.x % parts.count) * parts.length;
  const int end = min(first + parts.length, static_cast<int>(p.n));
  drop_cached_data(); /* The shrink lets this start only once the routing and base are complete. */
  const Tile tile = Tile::at(launch.work, blockIdx.x / parts.count);
  if (tile.rows > 0 && tile.adapter < p.adapters) {
    expand_tile<Element>(launch, tile, first, end);
    return;
  }
  begin_launch(false);
  for (int row = static_cast<int>(threadIdx.x) / LINE_RUNS; row < tile.rows; row += APART)
    pass_over<Element, ALIGNED_RUN<Element>>(launch, tile.token(launch.work, row),
                                             {first, end, lane_index() % LINE_RUNS, LINE_RUNS});
}

COVEY_KERNELS(DEFINE_LORA_KERNEL)
