/* The small kernels before and after attention's passes. They go over all of a record's queries,
 * whether or not those belong to a sequence. */

#include "kernels/attention/helper_jobs.cuh"
#include "kernels/attention/query_terms.cuh"

/* ---- A bias's summary ---- */

template <class Value>
DEVICE int flags_of(Value value) {
  using Accum = cuda::std::conditional_t<sizeof(Value) == 8, f64, f32>;
  const Accum bias = biased(Accum(0), Accum(0), value);
  return (bias != MINUS_INFINITY<Accum> ? COVEY_BLOCK_SHOWS : 0) |
         (bias != 0 ? COVEY_BLOCK_CHANGES : 0);
}

/* A warp takes a block, and stops once it has seen both flags: for a dense bias, at once. */
template <class Value>
DEVICE int summarise_block(const covey_attention_record &record, const covey_score_array &bias,
                           BlockPlace place) {
  constexpr int SIDE = COVEY_SUMMARY_SIDE, AT_ONCE = 9;
  const int first = place.row * SIDE,
            rows = bias.row_stride ? min(SIDE, record.queries - first) : 1;
  const Value *start = in_global_memory(static_cast<const Value *>(bias.data)) +
                       place.member * bias.member_stride + place.head * bias.head_stride +
                       first * bias.row_stride;
  const auto column = [&](int at) {
    return min(place.column * SIDE + at + lane_index(), record.keys - 1) * bias.column_stride;
  };
  const auto flags_in = [&](int row) {
    const Value *line = start + min(row, rows - 1) * bias.row_stride;
    return flags_of(line[column(0)]) | flags_of(line[column(32)]);
  };
  auto flags = static_cast<int>(__reduce_or_sync(ALL_LANES, flags_in(0)));
#pragma unroll 1
  for (int row = 1; row < rows && flags != (COVEY_BLOCK_SHOWS | COVEY_BLOCK_CHANGES);
       row += AT_ONCE) {
#pragma unroll
    for (int at = 0; at < AT_ONCE; ++at) flags |= flags_in(row + at);
    flags = static_cast<int>(__reduce_or_sync(ALL_LANES, flags));
  }
  return flags;
}

DEVICE void summarise(const covey_attention_table &table) {
  const covey_attention_record &record = own_record(table);
  const covey_score_arrays &arrays = *covey_arrays_after(&table, &record);
  const covey_block_grid grid = covey_blocks_of_record(&record, &arrays.bias, COVEY_SUMMARY_SIDE);
  auto *summary = static_cast<uint8_t *>(const_cast<void *>(arrays.summary.data));
  for_each_job<32>(table, covey_blocks_in(grid), [&](int64_t job) {
    with_bias_value(arrays.bias_dtype, [&](auto value) {
      const int flags = summarise_block<decltype(value)>(record, arrays.bias, block_at(grid, job));
      if (lane_index() == 0) in_global_memory(summary)[job] = static_cast<uint8_t>(flags);
    });
  });
}

/* ---- The sinks' gradient ---- */

/* A block takes one head of one member, and adds in f64. */
template <class Element>
DEVICE void find_sinks_gradient(const covey_attention_table &table) {
  using Accum = Accumulator<Element>;
  constexpr int WARPS = COVEY_HELPER_THREADS / 32, AT_ONCE = 4;
  __shared__ f64 warp_sums[WARPS];
  const covey_attention_record &record = own_record(table);
  const int heads = record.head_sets * record.pack;
  for_each_job<COVEY_HELPER_THREADS>(
      table, int64_t{covey_backward_of(&record)->members} * heads, [&](int64_t job) {
        const int head = take_digit(job, heads);
        const Operands operands = {table, record, static_cast<int>(job)};
        const Accum sink = operands.of_head(
            &covey_score_arrays::sinks, operands.arrays().sinks_dtype, head, MINUS_INFINITY<Accum>);
        f64 sum = 0;
#pragma unroll 1
        for (auto first = static_cast<int>(threadIdx.x); first < record.queries;
             first += AT_ONCE * COVEY_HELPER_THREADS) {
          const auto query_at = [&](int at) {
            const int token = first + at * COVEY_HELPER_THREADS;
            return Row{token, head, token < record.queries};
          };
          QueryTerms<Accum> terms[AT_ONCE];
          read_terms<Element, AT_ONCE>(terms, operands, false, query_at);
#pragma unroll
          for (const QueryTerms<Accum> &own : terms)
            sum -= exp(at_most_zero((sink - origin_for(own.lse)) - own.remainder)) * own.delta;
        }
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2)
          sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        __syncthreads(); /* The last job's sums have been read. */
        if (lane_index() == 0) warp_sums[threadIdx.x / 32] = sum;
        __syncthreads();
        if (threadIdx.x != 0) return;
        for (int warp = 1; warp < WARPS; ++warp) sum += warp_sums[warp];
        in_global_memory(static_cast<Accum *>(record.out.data))[job * table.strides.out + head] =
            static_cast<Accum>(sum);
      });
}

/* ---- Deltas, and d_q's sums ---- */

constexpr int ROW_LANES = 8, ROWS_AT_ONCE = COVEY_HELPER_ROWS * ROW_LANES / COVEY_HELPER_THREADS;

/* Each ROW_LANES lanes call work(operands, first token, head) for ROWS_AT_ONCE tokens, of which
 * some may be past the last. Heads vary fastest, as they usually do in memory. */
template <class Work>
DEVICE void for_all_rows(const covey_attention_table &table, Work work) {
  const covey_attention_record &record = own_record(table);
  const int heads = record.head_sets * record.pack;
  const int runs = (record.queries + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
  const int64_t jobs = int64_t{covey_backward_of(&record)->members} * heads * runs;
  for_each_job<ROW_LANES>(table, jobs, [&](int64_t turn) {
    /* Last to first: L2 holds the end of what the pass before wrote, and the next starts at the
     * first. */
    int64_t job = jobs - 1 - turn;
    const int head = take_digit(job, heads), run = take_digit(job, runs);
    work(Operands{table, record, static_cast<int>(job)}, run * ROWS_AT_ONCE, head);
  });
}

/* A query's sums of the 16 elements from 16 * `sixteen` on. */
DEVICE float4 *q_sums_of(Operands operands, int token, int head, int sixteen) {
  return reinterpret_cast<float4 *>(in_global_memory(covey_q_sums_at(
      &operands.backward(), operands.record.queries, operands.scratch_head(head), sixteen, token)));
}

/* As the output of a query that sees no key is. */
template <class Element>
DEVICE bool is_all_zero(Operands operands, int token, int head) {
  const MemberInput out = operands.result();
  const Element *row = in_global_memory(out.row_start<const Element>(token, head));
  bool all = true;
#pragma unroll 1
  for (int at = 0; at < operands.record.v_dim; ++at)
    all &= Accumulator<Element>(row[at * out.heads.dim_stride]) == 0;
  return all;
}

template <class Element>
DEVICE void find_deltas(Operands operands, int first, int head) {
  using Accum = Accumulator<Element>;
  const covey_backward_record &record = operands.backward();
  const int lane = lane_index() % ROW_LANES, queries = record.first.queries;
  const uint32_t lanes = 0xFFU << (lane_index() - lane);
  Accum dots[ROWS_AT_ONCE];
  dot_parts<Element, ROW_LANES, ROWS_AT_ONCE>(dots, operands, operands.rows(1), {first, head, true},
                                              queries - first, lane);
#pragma unroll
  for (int at = 0; at < ROWS_AT_ONCE; ++at) {
    const int token = first + at;
    if (token >= queries) break;
#pragma unroll
    for (int distance = 1; distance < ROW_LANES; distance *= 2)
      dots[at] += __shfl_xor_sync(lanes, dots[at], distance);
    /* Padding's d_out may hold anything, and must not reach d_sinks. */
    if (isnan(dots[at]) && is_all_zero<Element>(operands, token, head)) dots[at] = 0;
    if (lane == 0)
      in_global_memory(
          static_cast<Accum *>(record.deltas))[operands.scratch_head(head) * queries + token] =
          delta_of(operands, dots[at], {token, head, true});
    if (!record.q_sums) continue;
    for (int four = lane; 4 * four < covey_q_sums_pitch(record.first.dim); four += ROW_LANES)
      q_sums_of(operands, token, head, four / 4)[four % 4] = {};
  }
}

/* Only for what the sm90 kernel takes: 16-bit elements, in aligned eights. */
template <class Element>
DEVICE void round_q_sums(Operands operands, int first, int head) {
  static_assert(is_half<Element>);
  const covey_backward_record &record = operands.backward();
  const auto scale = static_cast<f32>(
      record.scale * (operands.table.arrays_at ? operands.arrays().dropout.gain : 1));
  const int sixteen = lane_index() % ROW_LANES, left = record.first.dim - 16 * sixteen;
#pragma unroll 2
  for (int token = first; token < min(first + ROWS_AT_ONCE, record.first.queries) && left > 0;
       ++token) {
    uint32_t pairs[2][4];
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const float4 sums = q_sums_of(operands, token, head, sixteen)[at];
      pairs[0][at] = round_pair<Element>(scale * sums.x, scale * sums.y);
      pairs[1][at] = round_pair<Element>(scale * sums.z, scale * sums.w);
    }
    auto *to = reinterpret_cast<uint4 *>(
        in_global_memory(operands.output().row_start<Element>(token, head)) + 16 * sixteen);
    to[0] = {pairs[0][0], pairs[0][1], pairs[0][2], pairs[0][3]};
    if (left > 8) to[1] = {pairs[1][0], pairs[1][1], pairs[1][2], pairs[1][3]};
  }
}

template <class Element, covey_attention_pass PASS, covey_attention_kernel KERNEL, bool HAS_EXTRAS>
DEVICE void run_attention(const covey_attention_table &table) {
  if constexpr (PASS == COVEY_SUMMARY) {
    summarise(table);
  } else if constexpr (PASS == COVEY_SINKS_GRADIENT) {
    find_sinks_gradient<Element>(table);
  } else if constexpr (PASS == COVEY_DELTAS) {
    for_all_rows(table, [](auto... row) { find_deltas<Element>(row...); });
  } else {
    for_all_rows(table, [](auto... row) { round_q_sums<Element>(row...); });
  }
}

COVEY_KERNELS(DEFINE_ATTENTION_KERNEL)
