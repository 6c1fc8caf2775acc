/* Turns the caller's records in device memory into the tables that the host makes of a list: the
 * same checks, choices and packing, with a thread for each record and a block for each segment. */
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cuda/ptx>

#include "gemm/fault.h"
#include "gemm/preparation.h"
#include "kernels/common/faults.cuh"

constexpr int RECORD_WORDS = sizeof(covey_gemm_problem) / sizeof(uint64_t);
constexpr int MAP_PIECES = COVEY_TENSOR_MAP_BYTES / sizeof(uint4);
static_assert(COVEY_RANKS < COVEY_SEGMENT, "each rank, and the end of the last, has a thread");

/* A record's jobs above its bytes, so that one scan sums both. */
constexpr int BYTE_BITS = 16;
static_assert(COVEY_SEGMENT * COVEY_LONGEST_RECORD < 1 << BYTE_BITS);

/* The bias of a spoiled record. */
__device__ const uint64_t nan_word = UINT64_MAX;

using Reduce = cub::BlockReduce<covey_totals, COVEY_SEGMENT>;
template <class T>
using Scan = cub::BlockScan<T, COVEY_SEGMENT, cub::BLOCK_SCAN_WARP_SCANS>;

/* A thread's slot holds the caller's record, then the packed one. At last maps are edited here. */
union Staging {
  uint64_t records[COVEY_SEGMENT][RECORD_WORDS + 1]; /* The odd pitch staggers the banks. */
  uint4 maps[COVEY_SEGMENT][MAP_PIECES];
};
static_assert(COVEY_LONGEST_RECORD <= sizeof(Staging::records[0]));
static_assert(sizeof(Staging) <= COVEY_PREPARE_SHARED_BYTES);

static_assert(COVEY_SEGMENT <= 256 && COVEY_INDEX_ENTRIES_PER_RECORD == 4, "owners and index");

struct Order {
  covey_totals totals;
  uint32_t rank_starts[COVEY_SEGMENT];
  uint64_t starts[COVEY_SEGMENT + 1]; /* By place: the jobs and bytes of the records before it. */
  uint8_t owners[COVEY_SEGMENT];      /* By place: the thread whose record it is. */
  uint4 index[COVEY_SEGMENT];         /* Both families' entries. */
  uint4 blank_map[MAP_PIECES];
  Reduce::TempStorage reduce;
  Scan<uint32_t>::TempStorage rank_scan;
  Scan<uint64_t>::TempStorage size_scan;

  DEVICE uint64_t jobs_before(uint32_t place) const { return starts[place] >> BYTE_BITS; }
  DEVICE uint32_t bytes_before(uint32_t place) const { return starts[place] % (1U << BYTE_BITS); }
};

/* Through shared memory, since a thread that read its own record would touch 32 lines a load. */
DEVICE void start_loading(const covey_gemm_call &call, int64_t first, Staging &staging) {
  constexpr int AT_ONCE = COVEY_SEGMENT / RECORD_WORDS;
  const int records = threadIdx.x < AT_ONCE * RECORD_WORDS
                          ? static_cast<int>(covey_min(call.count - first, COVEY_SEGMENT))
                          : 0;
  const auto *from = reinterpret_cast<const uint64_t *>(call.problems + first) + threadIdx.x;
  for (int record = static_cast<int>(threadIdx.x / RECORD_WORDS); record < records;
       record += AT_ONCE, from += AT_ONCE * RECORD_WORDS) {
    copy_async_if<8>(true, shared_address(&staging.records[record][threadIdx.x % RECORD_WORDS]),
                     from);
  }
  commit_copies();
}

/* A segment sees only its own records, and takes the others to be like them. Returns whether any
 * thread `has_long_k`. */
DEVICE bool survey_segment(Order &order, const covey_totals &own, float scale, bool has_long_k) {
  const covey_totals sum = Reduce(order.reduce).Reduce(own, [](covey_totals x, covey_totals y) {
    covey_add_loads(&x.staged, &y.staged, 1);
    return covey_totals{x.heavy_cycles + y.heavy_cycles, x.light_tiles + y.light_tiles, x.staged,
                        x.work + y.work};
  });
  if (threadIdx.x == 0) {
    order.totals = {sum.heavy_cycles * scale, sum.light_tiles * scale, {}, sum.work};
    covey_add_loads(&order.totals.staged, &sum.staged, scale);
  }
  return __syncthreads_or(has_long_k);
}

/* Splits those of the segment's products that should be, and gives them their places in its share
 * of the scratch. Each segment is owed an equal share of the GPU, however few records the last one
 * has. The whole block calls this. Inlined, it would slow the tables that split nothing. */
__device__ __noinline__ covey_choice split_record(const covey_preparation &p, Order &order,
                                                  covey_survey survey, covey_traits traits,
                                                  covey_choice whole, covey_record *record) {
  const uint32_t segments = (static_cast<uint32_t>(survey.count) - 1) / COVEY_SEGMENT + 1;
  const uint32_t room = COVEY_MAX_PARTS_BYTES / 32 / segments * 32;
  const float share = covey_work_of(&traits) / (survey.totals.work * static_cast<float>(segments));
  const bool has_long_k = traits.k >= covey_long_k(survey.dtype);
  covey_choice choice =
      has_long_k ? covey_choose_for_table(&survey, &traits, whole.shape, share) : whole;

  uint32_t sum_bytes = 0, nodes = 0, at = 0;
  if (choice.parts > 1) {
    sum_bytes = static_cast<uint32_t>(traits.m * traits.n) * choice.parts *
                covey_accumulator_size(survey.dtype);
    nodes = covey_job_count(choice.shape, covey_grid_of(choice.shape, traits.m, traits.n)) *
            covey_tree_nodes(choice.parts);
  }
  const uint32_t bytes = (sum_bytes + 4 * nodes + 31) / 32 * 32;
  Scan<uint32_t>(order.rank_scan).ExclusiveSum(bytes, at);
  if (at + bytes > room) choice = whole;
  if (choice.parts > 1) {
    at += blockIdx.x * room;
    covey_split_record(record, {choice.parts, at});
    auto *arrivals = reinterpret_cast<uint32_t *>(p.parts + at + sum_bytes);
    for (uint32_t node = 0; node < nodes; ++node) arrivals[node] = 0;
  }
  if (has_long_k && covey_is_generic(choice.shape) &&
      (choice.parts > 1 || covey_needs_long_kernel(p.call.dtypes, &traits, choice.shape)))
    p.turns[2 * gridDim.x + blockIdx.x] = 1;
  __syncthreads(); /* The next scan reuses the memory. */
  return choice;
}

/* Sorts by counting and returns this thread's place. Within a rank the order is a matter of chance,
 * which changes no result. `size` is 0 for a thread without work. */
DEVICE uint32_t take_place(Order &order, int rank, uint64_t size) {
  uint32_t place = size ? atomicAdd(&order.rank_starts[rank], 1) : 0;
  __syncthreads();
  uint32_t &rank_start = order.rank_starts[threadIdx.x];
  Scan<uint32_t>(order.rank_scan).ExclusiveSum(rank_start, rank_start);
  __syncthreads();
  place += order.rank_starts[rank];
  if (size) {
    order.starts[place + 1] = size;
    order.owners[place] = static_cast<uint8_t>(threadIdx.x);
  }
  __syncthreads();
  uint64_t &end = order.starts[threadIdx.x + 1];
  Scan<uint64_t>(order.size_scan).InclusiveSum(end, end);
  __syncthreads();
  return place;
}

/* The heavy family is the sm90 one or the staged one, as the dtype has it. */
DEVICE uint32_t header_at(bool is_heavy) { return is_heavy ? 0 : sizeof(covey_table); }

/* The header of a family's table, which has the places from `begin` to `end`. */
DEVICE covey_table header_of(const covey_preparation &p, const Order &order, bool is_heavy) {
  const uint32_t first_generic = order.rank_starts[COVEY_LEVELS],
                 warps = order.rank_starts[2 * COVEY_LEVELS];
  const uint32_t begin = is_heavy ? 0 : first_generic,
                 end = is_heavy ? first_generic : order.rank_starts[COVEY_RANKS];
  covey_table table = covey_table_for(&p.call);
  table.record_count = end - begin;
  table.jobs = static_cast<uint32_t>(order.jobs_before(end) - order.jobs_before(begin));
  table.block_jobs =
      static_cast<uint32_t>(order.jobs_before(min(end, warps)) - order.jobs_before(begin));
  table.turns = covey_turn_count(&table);
  table.index_at = p.layout.index_at - header_at(is_heavy) +
                   begin * COVEY_INDEX_ENTRIES_PER_RECORD * sizeof(uint32_t);
  table.index_shift =
      table.jobs
          ? covey_index_shift(table.jobs, table.record_count * COVEY_INDEX_ENTRIES_PER_RECORD)
          : 0;
  table.maps_at = p.layout.maps_at - header_at(is_heavy);
  return table;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
namespace ptx = cuda::ptx;

/* Lanes start at different pieces, or all would meet in the same banks. */
DEVICE void copy_map(uint4 *to, const uint4 *from) {
  uint4 pieces[MAP_PIECES];
#pragma unroll
  for (int at = 0; at < MAP_PIECES; ++at) pieces[at] = from[(at + threadIdx.x) % MAP_PIECES];
#pragma unroll
  for (int at = 0; at < MAP_PIECES; ++at) to[(at + threadIdx.x) % MAP_PIECES] = pieces[at];
}

DEVICE void edit_map(uint4 *map, covey_operand operand, int64_t side, int64_t k) {
  const covey_map_layout layout = covey_map_layout_of(operand, side, k, COVEY_F16);
  ptx::tensormap_replace_global_address(ptx::space_shared, map, operand.data);
  ptx::tensormap_replace_global_dim(ptx::space_shared, map, ptx::n32_t<0>{},
                                    static_cast<uint32_t>(layout.length));
  ptx::tensormap_replace_global_dim(ptx::space_shared, map, ptx::n32_t<1>{},
                                    static_cast<uint32_t>(layout.lines));
  ptx::tensormap_replace_global_stride(ptx::space_shared, map, ptx::n32_t<0>{}, 2 * layout.pitch);
}

/* Editing in shared memory spares a trip to global memory for each field. */
DEVICE void write_maps(const covey_product &product, const uint4 *blank, uint4 *edited, uint4 *to) {
  copy_map(edited, blank);
  edit_map(edited, product.a, product.m, product.k);
  copy_map(to, edited);
  edit_map(edited, product.b, product.n, product.k);
  copy_map(to + MAP_PIECES, edited);
  /* TMA reads maps through a proxy of its own. The sm90 kernel has the matching acquire. */
  ptx::fence_proxy_tensormap_generic(ptx::sem_release, ptx::scope_gpu);
}
#endif

/* Packs the record in its own slot. The product is a copy, so the slot may be overwritten. */
DEVICE covey_traits pack(const covey_survey &survey, const covey_product product, uint32_t flags,
                         covey_record *slot) {
  asm volatile("" ::: "memory"); /* The two records' types differ, so their order needs saying. */
  covey_pack_record(slot, &product, flags);
  return covey_traits_of(&survey, &product, flags);
}

DEVICE covey_traits pack_problem(const covey_survey &survey, void *slot) {
  const auto *problem = static_cast<const covey_gemm_problem *>(slot);
  if (__builtin_expect(covey_is_usual(problem), true)) {
    const covey_product product = covey_usual_product(problem);
    return pack(survey, product, covey_major_flags(&product), static_cast<covey_record *>(slot));
  }
  const covey_product product = covey_product_of(problem);
  return pack(survey, product, covey_flags_of(&product), static_cast<covey_record *>(slot));
}

DEVICE uint32_t &turns_of(const covey_preparation &p, bool is_heavy) {
  return p.turns[(is_heavy ? 0 : gridDim.x) + blockIdx.x];
}

/* Gives the record its jobs in its family's table, and enters it in that table's index. The
 * family's first record brings the header. */
DEVICE void place_record(const covey_preparation &p, Order &order, covey_record *record,
                         covey_shape shape, uint32_t place, char *segment) {
  const bool is_heavy = !covey_is_generic(shape);
  const covey_table table = header_of(p, order, is_heavy);
  const uint32_t begin = is_heavy ? 0 : order.rank_starts[COVEY_LEVELS];
  if (place == begin) {
    *reinterpret_cast<covey_table *>(
        __builtin_assume_aligned(segment + header_at(is_heavy), COVEY_TABLE_ALIGNMENT)) = table;
    turns_of(p, is_heavy) = table.turns;
  }
  const auto first_job = static_cast<uint32_t>(order.jobs_before(place) - order.jobs_before(begin));
  const auto job_end =
      static_cast<uint32_t>(order.jobs_before(place + 1) - order.jobs_before(begin));
  covey_place_record(record, shape, place, job_end);
  covey_index_record(reinterpret_cast<uint32_t *>(order.index + begin), table.index_shift,
                     first_job, job_end,
                     p.layout.records_at + order.bytes_before(place) - header_at(is_heavy));
}

/* Eight threads to a record and in the order of places, so that a warp's stores are contiguous. */
DEVICE void store_records(const covey_preparation &p, const Order &order, const Staging &staging,
                          char *segment) {
  constexpr uint32_t LANES = sizeof(covey_record) / sizeof(uint64_t);
  const uint32_t count = order.rank_starts[COVEY_RANKS];
  if (threadIdx.x < count)
    reinterpret_cast<uint4 *>(segment + p.layout.index_at)[threadIdx.x] = order.index[threadIdx.x];
  auto *words = reinterpret_cast<uint64_t *>(segment + p.layout.records_at);
  const auto store = [&](uint32_t place, uint32_t word) {
    words[order.bytes_before(place) / 8 + word] = staging.records[order.owners[place]][word];
  };
  /* Apart from the optional parts, so that this has no inner loop and its loads overlap. */
#pragma unroll
  for (uint32_t pass = 0; pass < LANES; ++pass) {
    const uint32_t place = threadIdx.x / LANES + pass * (COVEY_SEGMENT / LANES);
    if (place < count) store(place, threadIdx.x % LANES);
  }
  if (order.bytes_before(count) == count * sizeof(covey_record)) return;
#pragma unroll 1
  for (uint32_t place = threadIdx.x / LANES; place < count; place += COVEY_SEGMENT / LANES) {
    const uint32_t end = (order.bytes_before(place + 1) - order.bytes_before(place)) / 8;
    for (uint32_t word = LANES + threadIdx.x % LANES; word < end; word += LANES) store(place, word);
  }
}

extern "C" __global__ void __launch_bounds__(COVEY_SEGMENT, 1)
    covey_prepare_table(const __grid_constant__ covey_preparation p) {
  extern __shared__ __align__(COVEY_TENSOR_MAP_BYTES) char prepare_shared[];
  Staging &staging = *reinterpret_cast<Staging *>(prepare_shared);
  __shared__ Order order;
  order.rank_starts[threadIdx.x] = 0;
  order.starts[threadIdx.x + 1] = 0;
  order.index[threadIdx.x] = {};
  if (threadIdx.x == 0) order.starts[0] = 0;
  if (threadIdx.x < 2 * MAP_PIECES)
    reinterpret_cast<uint64_t *>(order.blank_map)[threadIdx.x] = p.blank_map[threadIdx.x];
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int64_t first = int64_t{blockIdx.x} * COVEY_SEGMENT, index = first + threadIdx.x;
  start_loading(p.call, first, staging);
  if (threadIdx.x < 3)
    p.turns[threadIdx.x * gridDim.x + blockIdx.x] = 0; /* Until a record says otherwise. */
  uint64_t report = 0;
  covey_survey survey = p.survey;
  survey.count = covey_table_length(&p.call, p.count, p.count_type, &report);
  const auto in_segment =
      static_cast<float>(covey_min(max(survey.count - first, int64_t{1}), COVEY_SEGMENT));
  const float scale = __fdividef(static_cast<float>(survey.count), in_segment);
  wait_for_copies<0>();
  __syncthreads(); /* Other threads loaded this one's record. */

  void *slot = staging.records[threadIdx.x];
  auto *problem = static_cast<covey_gemm_problem *>(slot);
  auto *record = static_cast<covey_record *>(slot);
  const int fault = index < survey.count ? covey_problem_fault(problem, p.call.dtypes) : 0;
  if (fault) report = covey_fault_report(index, fault);
  bool has_work = fault ? covey_spoil_record(problem, p.call.dtypes, &nan_word)
                        : index < survey.count && covey_has_output(problem);
  covey_traits traits = {};
  covey_totals own = {};
  if (has_work) {
    traits = pack_problem(survey, slot);
    covey_add_to_totals(&survey, &own, &traits);
  }
  const bool may_split = survey_segment(order, own, scale, traits.k >= covey_long_k(survey.dtype));
  survey.totals = order.totals;
  covey_conclude(&survey);

  covey_choice choice = {has_work ? covey_choose_shape(&survey, &traits) : COVEY_SHAPE_COUNT, 1};
  if (__builtin_expect(may_split, false))
    choice = split_record(p, order, survey, traits, choice, record);
  const covey_shape shape = choice.shape;
  int rank = 0;
  uint64_t size = 0;
  if (has_work) {
    rank = choice.parts > 1 ? covey_split_rank(shape) : covey_rank_of(&traits, shape);
    const uint32_t jobs =
        choice.parts * covey_job_count(shape, covey_grid_of(shape, traits.m, traits.n));
    size = uint64_t{jobs} << BYTE_BITS | covey_record_size(record->tag);
  }
  const uint32_t place = take_place(order, rank, size);
  const bool too_many = order.jobs_before(COVEY_SEGMENT) > INT32_MAX;
  if (too_many && has_work && !fault) report = covey_fault_report(index, COVEY_FAULT_TOO_MANY);
  report_first_lane(p.error_flag, fault || too_many || index == 0 ? report : 0);
  has_work &= !too_many;

  char *segment = p.segments + size_t{p.layout.bytes} * blockIdx.x;
  if (has_work) place_record(p, order, record, shape, place, segment);
  __syncthreads(); /* Other threads store this one's record. */
  store_records(p, order, staging, segment);

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (order.rank_starts[COVEY_LEVELS] == 0) return;
  const bool is_sm90 = has_work && covey_is_sm90(shape);
  const covey_product product =
      is_sm90 ? covey_unpack_as(record, COVEY_SM90_128X256) : covey_product{};
  __syncthreads(); /* Maps overwrite the records. */
  auto *maps =
      reinterpret_cast<uint4 *>(segment + p.layout.maps_at) + size_t{place} * 2 * MAP_PIECES;
  if (is_sm90) write_maps(product, order.blank_map, staging.maps[threadIdx.x], maps);
#endif
}
