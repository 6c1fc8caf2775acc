/* The gradient of an expert layer's projection on Hopper. The product gathers d_out and multiplies
 * it by down, and its epilogue does COVEY_ACTIVATE_BACKWARD on the sums, which stay in f32.
 *
 * A warpgroup sees only 64 columns of a row, so it leaves a part of the routing weight's gradient.
 * A second kernel adds the parts in a fixed order, and fills the rows of skipped choices. */

#include "kernels/common/image.cuh"
#include "kernels/moe/token_tiles.cuh"

static_assert(COVEY_D_WEIGHT_COLS == BOX);

template <class Element>
struct BackwardSource : TokenSource<BackwardSource<Element>> {
  using TokenSource<BackwardSource>::TokenSource;
  using TokenSource<BackwardSource>::own;
  using TokenSource<BackwardSource>::step;

  /* A warpgroup goes through its tokens in bands, of which its staging memory holds two. A thread
   * has one run of LINES lines in each. */
  static constexpr int BAND = 32, LINE_BYTES = BOX * sizeof(f32), BAND_BYTES = BAND * LINE_BYTES;
  static constexpr int LINES_APART = 128 / RUNS_OF_BOX, LINES = BAND / LINES_APART;
  static constexpr int HALF_TILE = LINES_APART * RUNS_OF_BOX;
  static_assert(2 * BAND_BYTES == 4 * STAGING_BYTES<Element> && 2 * HALF_TILE == B_BOXES * BOX);

  /* The eight lanes of a line share out the choices of their 16 rows. */
  struct Choices {
    uint32_t of_half[2];
  };

  DEVICE void load_a(Box *boxes, const Sm90Operand &a, int k, uint64_t *landed) const {
    load_boxes<4, A_BOXES>(boxes, a, k, landed);
  }

  /* Nothing overlaps the epilogue, so its projection should be in L2. Asked for much sooner, it
   * would have left again. */
  DEVICE void after_step(TokenTile tile, int thread, int left) const {
    constexpr int STEPS_AHEAD = 12, ROWS_OF_STEP = 32;
    const int first = (STEPS_AHEAD - box_count(left)) * ROWS_OF_STEP + thread / 2;
    const int col = tile.col + thread % 2 * BOX;
    if (first < 0 || first >= tile.rows || col >= step().cols) return;
    const covey_gating gating = step().gate.gating;
    const int gate = covey_gate_col(gating, col);
    const int up = gating == COVEY_GATE_INTERLEAVED ? gate + BOX : step().cols + col;
    const Rows row(step().from, tile.first_row + first, 0);
    prefetch_to_l2(row.at(0, gate));
    if (gating != COVEY_GATE_NONE && up < 2 * step().cols) prefetch_to_l2(row.at(0, up));
  }

  DEVICE Choices prepare(const Sm90Tile &notice, Warpgroup /* group */) const {
    const TokenTile tile(notice);
    Choices choices = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int down = HALF_TILE * half + LINES_APART * own_run() + own_line();
      if (down < tile.rows)
        choices.of_half[half] = in_global_memory(step().route.order)[tile.first_row + down];
    }
    return choices;
  }

  DEVICE void finish(const Sm90Tile &tile, const f32 *accum, const Choices &choices,
                     Warpgroup group, int tokens, uint32_t &staged) const {
    const Place place = place_of(TokenTile(tile), group);
    RunPair ahead[LINES];
#pragma unroll
    for (int at = 0; at < LINES; ++at) ahead[at] = load(place, LINES_APART * at);
    const f32 weights[] = {weight_of(choices.of_half[0]), weight_of(choices.of_half[1])};
    with_gate(step().gate, [&](covey_activation activation, covey_gate_clamp clamp) {
    /* The barrier of one band also says that the band before it has been read. */
#pragma unroll 1
      for (int first = 0; first < tokens; first += BAND, ++staged) {
        const uint32_t band = shared_address(group.staging) + staged % 2 * BAND_BYTES;
        const uint32_t own_sum =
            band + byte_of(lane_index() % 4 * 2, 2 * group.warp, lane_index() / 4);
        with_accumulators_of<B_BOXES * BOX / BAND>(first / BAND, accum,
                                                   [&](const f32 *part) { stage(part, own_sum); });
        group.sync();
        f32 d_weights[LINES];
#pragma unroll
        for (int at = 0; at < LINES; ++at) {
          const int down = first + LINES_APART * at;
          Line line = {widened(ahead[at]), band + place.staged_at + LINES_APART * LINE_BYTES * at,
                       __shfl_sync(ALL_LANES, first < HALF_TILE ? weights[0] : weights[1],
                                   down / LINES_APART, RUNS_OF_BOX)};
          ahead[at] = load(place, down + BAND);
          d_weights[at] = finish_run(line, place, down, activation, clamp);
        }
        store_parts(d_weights, place, first);
      }
    });
  }

private:
  /* Where a thread's first run lies. A thread that is outside the tile reads the nearest run. */
  struct Place {
    Rows projected, d_projected, weighted;
    int first_row, box;  /* The tile's, and the number of its part of d_weight. */
    int last_down, rows; /* That it may read, and that it writes. */
    int staged_at;
  };

  struct Projected {
    f32 gates[RUN], ups[RUN];
  };

  struct Line {
    Projected projected;
    uint32_t sums; /* Their address. */
    f32 weight;
  };

  static DEVICE int own_line() { return static_cast<int>(thread_index() % 128) / RUNS_OF_BOX; }
  static DEVICE int own_run() { return lane_index() % RUNS_OF_BOX; }
  DEVICE int width() const { return static_cast<int>(step().cols); }

  DEVICE Place place_of(TokenTile tile, Warpgroup group) const {
    const int line = own_line(), row = tile.first_row + line;
    const int first_col = tile.col + BOX * group.index, own_col = first_col + RUN * own_run();
    const int col = min(own_col, width() - RUN);
    const auto gate_col = static_cast<int>(covey_gate_col(step().gate.gating, col));
    return {Rows(step().from, row, gate_col),
            Rows(step().to, row, gate_col),
            Rows(step().gradients.weighted, row, col),
            warp_uniform(tile.first_row),
            warp_uniform(first_col / BOX),
            tile.rows - line - 1,
            own_col < width() ? tile.rows - line : 0,
            static_cast<int>(byte_of(line, own_run(), 0))};
  }

  DEVICE f32 weight_of(uint32_t choice) const {
    const auto top_k = static_cast<uint32_t>(step().route.choices.top_k);
    return load_weight<f32>(step().weights, step().weights_dtype, choice / top_k, choice % top_k);
  }

  /* The columns from the first run of a pair to the second. Without gating there is only one. */
  DEVICE int runs_apart() const {
    const covey_gating gating = step().gate.gating;
    return gating == COVEY_GATE_CONCATENATED ? width() : gating == COVEY_GATE_NONE ? 0 : RUN;
  }

  DEVICE RunPair load(const Place &place, int down) const {
    down = min(down, place.last_down);
    return {__ldcs(place.projected.at(down)), __ldcs(place.projected.at(down, runs_apart()))};
  }

  /* Where a sum lies in a band. A warp writes one run of four lines, and reads half of each run of
   * a line, so the swizzle spreads both over the banks. */
  static DEVICE uint32_t byte_of(int line, int run, int col) {
    return LINE_BYTES * line + 32 * (run ^ line / 2 % 4) + 4 * (col ^ (run & 4));
  }

  /* `first` is the address of the lane's first sum. Its second row of them is the next run. */
  static DEVICE void stage(const f32 *accum, uint32_t first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t own = first ^ 32 * half;
#pragma unroll
      for (int at = 0; at < BAND / 4; ++at) {
        /* NOLINTNEXTLINE(*uninitialized*): unset past the width, never stored */
        store_shared(own + LINE_BYTES * (at / 2 * 8 + at % 2),
                     accum[at / 2 * 4 + 2 * half + at % 2]);
      }
    }
  }

  /* Without gating, up is 1. */
  DEVICE Projected widened(RunPair pair) const {
    const covey_gating gating = step().gate.gating;
    if (__builtin_expect(gating != COVEY_GATE_CONCATENATED, false)) {
      if (gating == COVEY_GATE_INTERLEAVED) pair.separate();
#pragma unroll
      for (uint32_t &ups : pair.second)
        ups = gating == COVEY_GATE_NONE ? round_pair<Element>(1, 1) : ups;
    }
    Projected both;
#pragma unroll
    for (int at = 0; at < RUN; at += 2) {
      widen_pair<Element>(pair.first[at / 2], both.gates + at);
      widen_pair<Element>(pair.second[at / 2], both.ups + at);
    }
    return both;
  }

  /* Returns the run's part of the routing weight's gradient. */
  DEVICE f32 finish_run(Line &line, const Place &place, int down, covey_activation activation,
                        covey_gate_clamp clamp) const {
    const AlignedArray<f32, 4> sums[] = {load_shared<AlignedArray<f32, 4>>(line.sums),
                                         load_shared<AlignedArray<f32, 4>>(line.sums ^ 16)};
    const covey_gating gating = step().gate.gating;
    RunPair pair;
    uint32_t weighted[4];
    f32 d_weight = 0;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      f32 *gates = line.projected.gates + 2 * at, *ups = line.projected.ups + 2 * at, activated[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const f32 given = sums[at / 2].values[at % 2 * 2 + j];
        activated[j] =
            differentiate_gated(activation, clamp, line.weight * given, gates[j], ups[j]);
        d_weight += given * activated[j];
      }
      pair.first[at] = round_pair<Element>(gates[0], gates[1]);
      pair.second[at] = round_pair<Element>(ups[0], ups[1]);
      weighted[at] = round_pair<Element>(line.weight * activated[0], line.weight * activated[1]);
    }
    if (__builtin_expect(gating == COVEY_GATE_INTERLEAVED, false)) pair.interleave();

    const bool is_inside = down < place.rows, has_gradient = is_inside && step().to.data;
    store_run_if(has_gradient, place.d_projected.at(down), pair.first);
    store_run_if(has_gradient && gating != COVEY_GATE_NONE,
                 place.d_projected.at(down, runs_apart()), pair.second);
    store_run_if(is_inside && step().gradients.weighted.data, place.weighted.at(down), weighted);
    return is_inside ? d_weight : 0;
  }

  /* Even lanes add up the first line's, and odd ones the second's. */
  DEVICE void store_parts(const f32 (&d_weights)[LINES], const Place &place, int first) const {
    static_assert(LINES == 2);
    const int run = own_run(), down = first + run * LINES_APART;
    f32 sum = run % 2 ? d_weights[1] : d_weights[0];
    sum += __shfl_xor_sync(ALL_LANES, run % 2 ? d_weights[0] : d_weights[1], 1);
    sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    sum += __shfl_xor_sync(ALL_LANES, sum, 4);
    if (run < LINES && down <= place.last_down)
      in_global_memory(own.gathering.d_weight_parts)[int64_t{place.first_row + own_line() + down} *
                                                         box_count(width()) +
                                                     place.box] = sum;
  }
};

template <class Element>
constexpr bool GATHERS_B<BackwardSource<Element>> = true;

/* This lane's share of a live row's d_weight: of its parts, and of d_out . bias. */
template <class Element>
DEVICE f32 share_of_d_weight(const covey_gathering &product, int64_t row, uint32_t token,
                             uint32_t nth, int lane) {
  const covey_step_gradients &g = product.step.gradients;
  const int64_t parts = covey_d_weight_parts(product.step.cols);
  f32 sum = 0;
  for (int part = lane; part < parts; part += COVEY_D_WEIGHT_LANES)
    sum += in_global_memory(product.d_weight_parts)[row * parts + part];
  if (g.hidden_size == 0) return sum;
  const int64_t expert = covey_chosen(&product.step.route.choices, token, nth);
  f32 total = 0;
#pragma unroll 4
  for (int col = RUN * lane; col < g.hidden_size; col += RUN * COVEY_D_WEIGHT_LANES) {
    const auto d_out = Run<Element, RUN>::load(g.d_out, token, col);
    const auto bias = Run<Element, RUN>::load(g.down_bias, expert, col);
#pragma unroll
    for (int at = 0; at < RUN; ++at) sum += d_out[at] * bias[at];
    hand_over(sum, total);
  }
  return total + sum;
}

template <class Element>
DEVICE void finish_rows(const covey_gathering &product) {
  const covey_step &step = product.step;
  const int64_t row = (32 * warp_number() + lane_index()) / COVEY_D_WEIGHT_LANES;
  const int lane = lane_index() % COVEY_D_WEIGHT_LANES;
  const bool is_row = row < covey_choice_count(&step.route.choices);
  const uint32_t choice = is_row ? step.route.order[row] : 0, top_k = step.route.choices.top_k;
  const uint32_t token = choice / top_k, nth = choice % top_k;
  f32 d_weight = 0;
  if (row < covey_live_rows(&step.route)) {
    d_weight = share_of_d_weight<Element>(product, row, token, nth, lane);
  } else if (is_row) {
    if (is_in_doubt(step.route, token, nth)) d_weight = NAN;
    const uint32_t pair = round_pair<Element>(d_weight, d_weight);
    const int64_t cols = step.to.data ? covey_projected_width(step.gate.gating, step.cols) : 0;
    for (int col = RUN * lane; col < cols; col += RUN * COVEY_D_WEIGHT_LANES)
      *Rows(step.to, static_cast<int>(row), col).at(0) = {pair, pair, pair, pair};
  }
  d_weight = warp_sum<COVEY_D_WEIGHT_LANES>(d_weight);
  if (is_row && lane == 0 && step.gradients.d_weights.data)
    store_weight(step.gradients.d_weights, step.weights_dtype, token, nth, d_weight);
}

#define DEFINE_D_PROJECTED(name) DEFINE_GATHERING_KERNEL(name, BackwardSource)
#define DEFINE_D_WEIGHTS(name)                                                                     \
  extern "C" __global__ void __launch_bounds__(COVEY_STEP_THREADS)                                 \
      name(const __grid_constant__ covey_gathering_launch launch) {                                \
    begin_launch(false);                                                                           \
    finish_rows<COVEY_ELEMENT>(launch.gathering);                                                  \
  }
#define DEFINE_KERNEL(family, variant, ...) DEFINE_##variant(COVEY_SYMBOL(family, variant))

COVEY_KERNELS(DEFINE_KERNEL)
