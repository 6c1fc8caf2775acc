#include "support/without_gpu/coverage.h"

#include <inttypes.h>

#include "support/check.h"

/* Element (i, j) weighs (f(i + 1) - f(i)) (g(j + 1) - g(j)) for random f and g. A rectangle's
 * weight then takes four look-ups, however large it is, and a gap or an overlap changes the total
 * except by a chance near 2^-60. */
static uint64_t weight_of(int64_t row, int64_t rows, int64_t col, int64_t cols) {
  return (rng_at(1, (uint64_t)(row + rows)) - rng_at(1, (uint64_t)row)) *
         (rng_at(2, (uint64_t)(col + cols)) - rng_at(2, (uint64_t)col));
}

/* The same along one side, which may be empty. */
static uint64_t range_weight(int64_t first, int64_t length) {
  return rng_at(3, (uint64_t)(first + length)) - rng_at(3, (uint64_t)first);
}

static bool same_elements(covey_input x, covey_input y, int64_t rows, int64_t cols) {
  return x.data == y.data && (rows == 1 || x.row_stride == y.row_stride) &&
         (cols == 1 || x.col_stride == y.col_stride);
}

static covey_input transposed(covey_input x) {
  return (covey_input){x.data, x.col_stride, x.row_stride};
}

/* With K along its rows. */
static covey_input as_matrix(covey_operand x) {
  covey_input lines = {x.data, x.pitch, x.step};
  return x.k_major ? lines : transposed(lines);
}

static covey_input as_input(covey_output x) {
  return (covey_input){x.data, x.row_stride, x.col_stride};
}

static covey_gemm_problem transposed_problem(covey_gemm_problem p) {
  covey_gemm_problem t = p;
  t.m = p.n;
  t.n = p.m;
  t.a = transposed(p.b);
  t.b = transposed(p.a);
  t.c = transposed(p.c);
  t.bias = transposed(p.bias);
  t.d = (covey_output){p.d.data, p.d.col_stride, p.d.row_stride};
  return t;
}

static bool same_addend(covey_input x, covey_input wanted, bool is_read, int64_t m, int64_t n) {
  return is_read ? same_elements(x, wanted, m, n) : x.data == NULL;
}

static bool computes(const covey_product *x, covey_gemm_problem p) {
  bool multiplies = p.k > 0 && p.alpha != 0;
  bool same_product = multiplies ? x->k == p.k && x->alpha == p.alpha &&
                                       same_elements(as_matrix(x->a), p.a, p.m, p.k) &&
                                       same_elements(as_matrix(x->b), transposed(p.b), p.n, p.k)
                                 : x->k == 0;
  return x->m == p.m && x->n == p.n && same_product &&
         same_elements(as_input(x->d), as_input(p.d), p.m, p.n) &&
         same_addend(x->addends.c, p.c, p.beta != 0, p.m, p.n) &&
         same_addend(x->addends.bias, p.bias, p.bias.data != NULL, p.m, p.n) &&
         (p.beta == 0 || x->addends.beta == p.beta);
}

/* The parts of launches that may overlap must fill their scratch, with no byte used twice. */
static void add_parts(coverage *sum, const covered_output *output) {
  if (output->split.parts == 1) return;
  const int64_t size = sum->list->options.dtype == COVEY_F64 ? 8 : 4;
  const int64_t bytes = (output->m * output->n * output->split.parts * size + 31) / 32 * 32;
  if (!CHECK(output->split.at % 32 == 0 && output->split.at + bytes <= COVEY_MAX_PARTS_BYTES))
    return;
  sum->parts_weight += range_weight(output->split.at, bytes);
  if (output->split.at + bytes > sum->parts_bytes)
    sum->parts_bytes = (uint32_t)(output->split.at + bytes);
}

static void check_parts(const coverage *sum) {
  CHECK(sum->parts_weight == range_weight(0, sum->parts_bytes));
}

static void add_records(coverage *sum, const covey_table *table, covey_launch launch) {
  const covey_record *record = covey_first_record(table);
  for (uint32_t place = 0; place < table->record_count; place++) {
    covey_product x = covey_unpack_record(record);
    int64_t index = paper_list_owner(x.d.data);
    if (index >= sum->list->count) give_up("record %" PRIu32 " names no output", place);
    covey_gemm_problem p = sum->list->problems[index];
    CHECK_THAT(computes(&x, p) || computes(&x, transposed_problem(p)),
               "problem %" PRId64 " and its record differ", index);
    covered_output *output = &sum->outputs[index];
    output->records++;
    output->shape = covey_record_shape(record);
    output->m = x.m;
    output->n = x.n;
    output->k = x.k;
    output->split = covey_split_of(record);
    add_parts(sum, output);
    const covey_gemm_options *options = &sum->list->options;
    const int span = launch.family == COVEY_FAMILY_SM90
                         ? covey_sm90_span(options->out_dtype, x.m * x.n)
                         : covey_most_short_k(covey_dtype_size(options->dtype), x.m * x.n);
    CHECK(launch.is_long || (output->split.parts == 1 && x.k <= span));
    CHECK(covey_family_of(output->shape) == launch.family);
    record = covey_next_record(record);
  }
}

static covey_extent add_tile(coverage *sum, const covey_table *table, uint32_t job,
                             uint32_t member) {
  const covey_record *record = covey_find_record(table, job);
  covey_shape shape = covey_record_shape(record);
  covey_extent tile = covey_job_extent(record, shape, covey_split_of(record).parts, job, member);
  if (member > 0 && tile.rows == 0) return tile;
  covered_output *output = &sum->outputs[paper_list_owner(record->d)];
  CHECK_THAT(tile.row >= 0 && tile.rows > 0 && tile.rows <= covey_shape_rows(shape) &&
                 tile.col >= 0 && tile.cols > 0 && tile.cols <= covey_shape_cols(shape) &&
                 tile.row + tile.rows <= output->m && tile.col + tile.cols <= output->n,
             "a %s tile of %d by %d at (%" PRId64 ", %" PRId64 ") in %" PRId64 " by %" PRId64,
             covey_shape_name(shape), tile.rows, tile.cols, tile.row, tile.col, output->m,
             output->n);
  output->area += (int64_t)tile.rows * tile.cols;
  uint64_t of_k = 1;
  if (output->split.parts > 1) {
    const uint32_t part = covey_place_of_job(record, shape, output->split.parts, job).part;
    const covey_k_range own = covey_range_of_part(output->k, output->split.parts, part);
    CHECK(own.first % COVEY_SM90_BOX == 0 && own.length > 0);
    of_k = range_weight(own.first, own.length);
  }
  output->weight += of_k * weight_of(tile.row, tile.rows, tile.col, tile.cols);
  const bool is_warps = job >= table->block_jobs;
  const bool is_added =
      is_warps ? job - table->block_jobs < table->split_warp_jobs : job < table->split_block_jobs;
  CHECK(is_added == (output->split.parts > 1));
  CHECK(is_warps || table->adders_of_job == covey_adders_of_job(shape));
  return tile;
}

static void walk_sm90(coverage *sum, const covey_table *table, uint32_t blocks) {
  uint32_t clusters = blocks / COVEY_SM90_CLUSTER;
  CHECK(blocks % COVEY_SM90_CLUSTER == 0 && clusters <= table->jobs);
  CHECK(table->jobs <= table->chain_from ||
        table->chain_at + (table->jobs - table->chain_from) * sizeof(uint16_t) <= table->maps_at);
  for (uint32_t cluster = 0; cluster < clusters; cluster++) {
    for (uint32_t job = cluster, next; job < table->jobs; job = next) {
      covey_extent first = add_tile(sum, table, job, 0), second = add_tile(sum, table, job, 1);
      /* The pair shares the loads of one operand. */
      CHECK(second.rows == 0 || first.row == second.row || first.col == second.col);
      next = covey_next_job(table, job, clusters);
      if (!CHECK(next > job)) break;
    }
  }
}

static void walk_generic(coverage *sum, const covey_table *table, uint32_t blocks) {
  for (uint32_t block = 0; block < blocks; block++) {
    uint32_t turn = covey_generic_worker(block, blocks);
    uint32_t first = covey_generic_job(table, turn, 0);
    if (!CHECK(first < table->jobs)) return;
    for (uint32_t warp = 0; warp < COVEY_GENERIC_WARPS; warp++) {
      uint32_t job = covey_generic_job(table, turn, warp);
      bool warp_owns = turn >= table->block_jobs;
      /* Warps that meet at a block's barriers must all have that block's job. */
      if (!warp_owns) CHECK(job == first);
      if (job >= table->jobs || (!warp_owns && warp > 0)) continue;
      CHECK(warp_owns ==
            (covey_record_shape(covey_find_record(table, job)) == COVEY_GENERIC_32X32));
      add_tile(sum, table, job, 0);
    }
  }
}

coverage coverage_begin(const paper_list *list) {
  return (coverage){list, must_allocate((size_t)list->count, sizeof(covered_output)), 0, 0, 0};
}

void coverage_add(coverage *sum, const covey_table *table, covey_launch launch) {
  if (!CHECK(launch.blocks > 0 && launch.blocks <= INT32_MAX)) return;
  const bool is_sm90 = launch.family == COVEY_FAMILY_SM90;
  uint32_t index_end = table->index_at + (((table->jobs - 1) >> table->index_shift) + 1) * 4;
  uint32_t maps_end = table->maps_at + table->record_count * COVEY_MAPS_BYTES;
  if (!CHECK(index_end <= launch.bytes && (!is_sm90 || maps_end <= launch.bytes))) return;
  if (is_sm90) CHECK(index_end <= table->chain_at && table->chain_at <= table->maps_at);
  const covey_gemm_options *options = &sum->list->options;
  CHECK(table->out_dtype == options->out_dtype && table->bias_dtype == options->bias_dtype);
  CHECK(table->allow_tf32 == (uint32_t)options->allow_tf32);
  /* Only a launch that uses earlier ones' scratch again waits for them. */
  CHECK(table->follows ? sum->launches > 0 : sum->launches == 0 || sum->parts_bytes > 0);
  if (!table->follows) {
    check_parts(sum);
    sum->parts_bytes = 0;
    sum->parts_weight = 0;
  }
  CHECK(launch.adding_blocks == covey_adding_blocks(covey_adder_count(table)));
  sum->launches++;
  add_records(sum, table, launch);
  (is_sm90 ? walk_sm90 : walk_generic)(sum, table, launch.blocks);
}

void coverage_check(const coverage *sum) {
  check_parts(sum);
  for (int64_t i = 0; i < sum->list->count; i++) {
    const covey_gemm_problem *p = &sum->list->problems[i];
    const covered_output *output = &sum->outputs[i];
    const uint64_t of_k = output->split.parts > 1 ? range_weight(0, output->k) : 1;
    CHECK_THAT(output->records == (p->m > 0 && p->n > 0) &&
                   output->area == p->m * p->n * output->split.parts &&
                   output->weight == of_k * weight_of(0, output->m, 0, output->n),
               "problem %" PRId64 ", %" PRId64 " by %" PRId64
               ", is not covered once: %d records, %s tiles of area %" PRId64,
               i, p->m, p->n, output->records, covey_shape_name(output->shape), output->area);
  }
}

void coverage_free(coverage *sum) { free(sum->outputs); }
