/* Attention for few rows and many keys, which is bound by memory: Ampere and later, any dims,
 * strides and alignment, paged or not.
 *
 * A block streams its keys through shared memory. Its warps share out the tile's rows and V's
 * pieces, and those that are left over share out each step's keys. */

#include "kernels/attention/decode_products.cuh"
#include "kernels/attention/decode_sums.cuh"

constexpr int STAGES = COVEY_DECODE_STAGES, STAGE_BYTES = 2 * COVEY_DECODE_STEP_BYTES;
static_assert(STAGES == 2, "the steps take turns by flipping a bit");
/* After the last step, the stages hold a line of sums for each row of each warp. Its length spreads
 * the rows over the banks. */
constexpr int WARP_LINE = COVEY_DECODE_PIECE + 2 * COVEY_SUMS_HEAD;
static_assert(DECODE_WARPS * 16 * WARP_LINE * sizeof(f32) <= STAGES * STAGE_BYTES);

/* Which warp does what. From the lowest bits up, its number holds its share of the keys, its piece
 * of V, and its 16 rows. */
struct WarpRoles {
  int key_shift, piece_shift;

  DEVICE WarpRoles(covey_decode_shape shape, int rows)
      : key_shift(covey_shift_for(DECODE_WARPS) - shape.piece_shift -
                  covey_shift_for((rows + 15) / 16)),
        piece_shift(shape.piece_shift) {}

  DEVICE int key_shares() const { return 1 << key_shift; }
  DEVICE int key_share_of(int warp) const { return warp & (key_shares() - 1); }
  DEVICE int first_element_of(int warp) const {
    return (warp >> key_shift & ((1 << piece_shift) - 1)) * COVEY_DECODE_PIECE;
  }
  DEVICE int top_of(int warp) const { return 16 * (warp >> (key_shift + piece_shift)); }

  DEVICE int first_warp_with(int row, int element) const {
    return ((row / 16 << piece_shift) + element / COVEY_DECODE_PIECE) << key_shift;
  }
};

/* A block's shared memory. */
template <class Element>
struct Stages {
  static_assert(STAGES * STAGE_BYTES + COVEY_BAND_ROWS * COVEY_DECODE_PIECE * sizeof(Element) <=
                covey_attention_shape_of(COVEY_FORWARD, COVEY_DECODE).shared_bytes);
  char *memory;
  covey_decode_shape shape;
  uint32_t address = warp_uniform(static_cast<int>(shared_address(memory)));

  DEVICE PitchedRows<Element> keys(int stage) const {
    return {address + stage * STAGE_BYTES, shape.pitch_shift};
  }
  DEVICE PitchedRows<Element> queries() const { return keys(STAGES); }
  DEVICE f32 *lines_of(int warp) const {
    return reinterpret_cast<f32 *>(memory) + 16 * warp * WARP_LINE;
  }
};

DEVICE void put_warp_sums(Softmax<f32> &softmax, const f32 *accum, int rows, f32 *lines) {
  const int lane = lane_index();
  softmax.add_up_quads();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (lane / 4 + 8 * half >= rows) break;
    f32 *line = lines + (lane / 4 + 8 * half) * WARP_LINE;
    if (lane % 4 == 0)
      *reinterpret_cast<float2 *>(line) = {softmax.largest[half], softmax.total[half]};
#pragma unroll
    for (int at = 2 * half; at < COVEY_DECODE_PIECE / 2; at += 4)
      *reinterpret_cast<float2 *>(line + COVEY_SUMS_HEAD + column_of(at) +
                                  lane % 4 * 2) = {accum[at], accum[at + 1]};
  }
}

/* Merges the warps' sums. A whole tile's become its results, and a part's go to scratch. */
template <class Element>
DEVICE void finish_part(Operands operands, const DecodeJob &job, WarpRoles roles,
                        Stages<Element> stages, f32 gain, bool is_spoiled) {
  const covey_decoded_part &part = job.part;
  const int width = max(part.to.v_dim, 1), row_shift = covey_shift_for((width + 3) / 4);
#pragma unroll 1
  for (int at = static_cast<int>(threadIdx.x); at < job.rows << row_shift; at += DECODE_THREADS) {
    const int row = at >> row_shift, element = 4 * (at - (row << row_shift));
    if (element >= width) continue;
    RowSums sums, warps[DECODE_WARPS];
    if (part.number == 0 && operands.table.arrays_at) { /* So a sink counts once. */
      sums.largest =
          operands.of_head(&covey_score_arrays::sinks, operands.arrays().sinks_dtype,
                           row_of(operands.record, job.tile, 0, row).head, MINUS_INFINITY<f32>);
      sums.total = sums.largest != MINUS_INFINITY<f32>;
    }
    if (is_spoiled) sums.total = cuda::std::numeric_limits<f32>::quiet_NaN();
    const f32 *line = stages.lines_of(roles.first_warp_with(row, element)) + row % 16 * WARP_LINE;
#pragma unroll
    for (int warp = 0; warp < DECODE_WARPS; ++warp) {
      if (warp < roles.key_shares())
        warps[warp] = RowSums::read(line + 16 * warp * WARP_LINE, element % COVEY_DECODE_PIECE);
      /* A row that has seen no key gets zeros, even if a hidden value was NaN. */
      if (warps[warp].total == 0) warps[warp].values = {};
    }
    sums.merge(warps);
    sums.scale_values(gain);
    if (part.parts == 1) {
      sums.finish<Element>(part.to, row, element);
    } else {
      covey_block_scratch &scratch =
          in_global_memory(covey_decode_plan_of(&operands.table)->scratch)[blockIdx.x];
      sums.write(scratch.sums[part.number == 0] + row * covey_sums_pitch(part.to.v_dim), element);
    }
  }
}

/* A warp's work on a part. */
template <class Element>
class DecodingWarp {
  using Products = SliceProducts<Element>;
  static constexpr int KEYS = Products::KEYS, ACCUMS = COVEY_DECODE_PIECE / 2;
  static_assert(Rows<Element>::PIECE == COVEY_DECODE_PIECE);

  const covey_attention_table &table;
  const DecodeJob &job;
  const Stages<Element> stages;
  const Operands operands = operands_of(table, job.tile.sequence);
  const int step_keys = stages.shape.step_keys, rows = warp_uniform(job.rows);
  const WarpRoles roles = {stages.shape, rows};
  const int warp = warp_index(), top = roles.top_of(warp), v_first = roles.first_element_of(warp);
  const int dim = warp_uniform(operands.record.dim),
            v_length = warp_uniform(min(operands.record.v_dim - v_first, COVEY_DECODE_PIECE));
  const bool has_work = top < rows && (v_first == 0 || v_length > 0);
  /* Its keys of each step. */
  const int own_first = warp_uniform(roles.key_share_of(warp) * step_keys >> roles.key_shift),
            own_end = warp_uniform(has_work ? own_first + (step_keys >> roles.key_shift) : 0);
  const GenericScores<f32> scoring = {table, operands.record, job.tile, top};
  /* So short a slice cannot afford to ask for each option in turn. */
  const bool only_scales = warp_uniform(scoring.only_scales());
  const f32 scale = from_lane(static_cast<f32>(scoring.scale), 0);
  const Products products = {stages.queries().from(top), stages.keys(0),
                             stages.keys(0).from(step_keys, v_first), min(rows - top, 16)};

  /* Two slices at once overlap their latencies. They must need only the scale, and no hiding. */
  template <int SLICES>
  DEVICE void take(int key, uint32_t offset, bool is_first, Softmax<f32> &softmax,
                   f32 *accum) const {
    constexpr int COUNT = SLICES * KEYS / 2;
    f32 scores[COUNT] = {};
    products.template add_scores<SLICES>(scores, offset, dim);
    if (SLICES > 1 || __builtin_expect(only_scales, true)) {
      scale_products<COUNT>(scores, scale);
    } else {
      scoring.from_products<COUNT>(scores, {key, table.arrays_at && operands.arrays().bias.data});
    }
    if (SLICES == 1) scoring.hide<COUNT>(scores, key);
    softmax.weigh<COUNT, false>(scores, GenericScores<f32>::SOFTMAX_FACTOR);
    if (SLICES == 1 && __builtin_expect(!only_scales, false)) scoring.drop<COUNT>(scores, key);
    if (!is_first && __any_sync(ALL_LANES, softmax.shrink[0] != 1 || softmax.shrink[1] != 1)) {
      softmax.shrink_accum<ACCUMS / 2>(accum);
      if (v_length > COVEY_DECODE_PIECE / 2) softmax.shrink_accum<ACCUMS / 2>(accum + ACCUMS / 2);
    }
    products.template add_weighted<SLICES>(accum, scores, offset, v_length);
  }

public:
  DEVICE DecodingWarp(const covey_attention_table &of, const DecodeJob &own_job,
                      Stages<Element> memory)
      : table(of), job(own_job), stages(memory) {}

  /* The loads of the queries and of the first steps are under way. */
  DEVICE void attend(KeyLoader<Element> &loader) const {
    const int end = warp_uniform(job.tile.keys.end);
    Softmax<f32> softmax;
    f32 accum[ACCUMS] = {};
    BandTotals<Element> output_totals;
    ForwardTotals<Element> totals = {output_totals};
    uint32_t taken = 0;
#pragma unroll 1
    for (int stage = 0, key = warp_uniform(job.tile.keys.first); key < end;
         stage ^= STAGE_BYTES, key += step_keys) {
      wait_for_copies<STAGES - 1>();
      __syncthreads();
      const int count = min(end - key, own_end);
#pragma unroll 1
      for (int at = own_first; at < count; at += KEYS, ++taken) {
        if (__builtin_expect(output_totals.is_due(taken), false))
          totals.take(softmax, accum, taken);
        const uint32_t offset = stage + (at << stages.shape.pitch_shift);
        if constexpr (is_half<Element>) {
          if (at + 2 * KEYS <= count && only_scales && scoring.masks.all_see(key + at, 2 * KEYS)) {
            take<2>(key + at, offset, taken == 0, softmax, accum);
            at += KEYS;
            continue;
          }
        }
        take<1>(key + at, offset, taken == 0, softmax, accum);
      }
      __syncthreads(); /* All warps have finished with the stage. */
      loader.load_step(stage);
      commit_copies();
    }
    wait_for_copies<0>(); /* Without keys, no step has waited for the queries. */

    if (has_work) {
      totals.give_back(softmax, accum, taken);
      put_warp_sums(softmax, accum, rows - top, stages.lines_of(warp));
    }
    const bool is_spoiled = __syncthreads_or(loader.has_met_bad_page);
    if (is_spoiled && thread_index() == 0) PagedKeys(table, job.tile).report_bad_page();
    finish_part(operands, job, roles, stages, only_scales ? 1 : scoring.gain(), is_spoiled);
  }
};

template <class Element>
DEVICE bool passes_packing_check(const covey_attention_table &table) {
  if (covey_is_paged(&table))
    return block_passes_check<DECODE_THREADS>(PackingCheck<Element, true, 1, true, true>{table});
  return block_passes_check<DECODE_THREADS>(PackingCheck<Element, true>{table});
}

/* A short call is all latency, so nothing comes before the first loads that can come after them. A
 * block that starts early finds its first part from the offsets as they are then. It checks them
 * while the first loads are under way, which stay within the arrays whatever the offsets are.
 *
 * It waits for the previous kernel even within a call, since all its launches share the scratch. */
template <class Element>
DEVICE void decode(const covey_attention_table &table) {
  extern __shared__ __align__(1024) char attention_shared[];
  __shared__ DecodeJob job;
  DecodeScheduler<Element> scheduler(table);
  /* An earlier launch of the call has waited for the offsets. */
  bool guesses = table.follows || scheduler.may_guess(), is_first = true;
  if (table.follows) drop_cached_data();
  if (!guesses) begin_launch(false);
#pragma unroll 1
  for (int64_t position = 0;;) {
    if (is_first) position = scheduler.measure();
    bool has_job = scheduler.find(position, job);
    if (has_job && table.has_key_mask) {
      if (warp_index() == 0) apply_key_mask(table, job.tile, 1, false);
      __syncthreads();
    }
    const covey_attention_record &record = record_of(table, job.tile.sequence);
    const Stages<Element> stages = {
        attention_shared, covey_decode_shape_of(warp_uniform(record.width_shift), sizeof(Element))};
    KeyLoader<Element> loader(table, job.tile, stages.keys(0), scheduler.has_long_shares());
    GivenSequence now = scheduler.as_read();
    if (guesses) {
      /* A short call would only get in the way of the last one's merging. */
      if (scheduler.has_long_shares()) loader.prefetch();
      begin_launch(false);
      if (table.packing.queries.ends && !table.follows) {
        drop_cached_data();
        now = scheduler.read_again();
      }
    }
    loader.start();
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) {
      loader.load_step(stage * STAGE_BYTES);
      if (stage == 0)
        stages.queries().load_queries(operands_of(table, job.tile.sequence), job.tile, job.rows);
      commit_copies();
    }
    if (thread_index() == DECODE_THREADS - 1) scheduler.describe(job);
    const DecodingWarp<Element> warp(table, job, stages);

    if (is_first && table.packing.queries.ends &&
        __any_sync(ALL_LANES, __syncthreads_or(scheduler.doubts(now)))) {
      if (guesses) {
        guesses = false;
        wait_for_copies<0>();
        continue;
      }
      has_job &= passes_packing_check<Element>(table);
    }
    if (is_first) {
      covey_block_scratch *scratch = covey_decode_plan_of(&table)->scratch;
      if (scratch && thread_index() == DECODE_THREADS - 1)
        in_global_memory(scratch)[blockIdx.x].first = has_job ? job.part : covey_decoded_part{};
    }
    if (!has_job) break;
    scheduler.pause();
    warp.attend(loader);
    if (scheduler.ends_with(job)) break;
    scheduler.resume();
    position = job.tile_end;
    guesses = is_first = false;
    __syncthreads(); /* All warps have finished with the job and its sums. */
  }
  wait_for_copies<0>();
}

/* A third of the registers stay free for the kernel that merges, unless f32 or Ampere needs them.
 */
#if __CUDA_ARCH__ == 900
constexpr int LEAST_BLOCKS = is_half<COVEY_ELEMENT> ? COVEY_CROWDED_BLOCKS : 2;
#else
constexpr int LEAST_BLOCKS = 2;
#endif

#define DEFINE_KERNEL(family, variant, threads, shared, bytes, ...)                                \
  extern "C" __global__ void __launch_bounds__(threads, LEAST_BLOCKS)                              \
      COVEY_SYMBOL(family, variant)(const __grid_constant__ AttentionParameter<bytes> parameter) { \
    decode<COVEY_ELEMENT>(parameter.table());                                                      \
  }

COVEY_KERNELS(DEFINE_KERNEL)
