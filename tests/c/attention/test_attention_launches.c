/* The host's part in attention: launches and nothing else, which hold each problem once, with sound
 * tensor maps. */
#include <stdlib.h>

#include "attention/decode_schedule.h"
#include "core/fault.h"
#include "support/without_gpu/lender.h"
#include "support/without_gpu/watch.h"

/* After the library's headers, whose local names would shadow these types. */
#include "support/attention/draw.h"
#include "support/check.h"
#include "support/each_kernel.h"
#include "support/without_gpu/repacked.h"

#define STREAM fake_stream(1)

static const attention_shape few = {"few", {0, 6}, {0, 300}, {0, 300}, 10, 30000, 0};
static const attention_shape split = {"split", {1, 2}, {1, 4}, {1000, 5000}, 0, 30000, 0};
static const attention_shape broad = {"broad", {1, 3}, {260, 300}, {1020, 1040}, 0, 100000, 1};
static const attention_shape swarm = {"swarm", {400, 900}, {1, 8}, {1, 8}, 50, 30000, 1};

static const attention_shape step = {"step", {3, 6}, {0, 100}, {8200, 9000}, 30, 300000, 1};

static struct {
  const attention_call *call;
  int launches, summaries, merges; /* The first leaves the others out. */
  int *records;                    /* For each problem. */
  covey_decode_plan plan;          /* Its scratch is null once the parts are merged. */
  int decoded_queries;             /* Of the latest record. */
  uint64_t *error_flag;
} seen;

static bool read_map(const fake_launch *launch, size_t place, fake_tensor_map *map) {
  const covey_attention_table *table = launch->parameters;
  size_t at = table->maps_at + place * sizeof(CUtensorMap);
  if (!CHECK(at % 64 == 0 && at + sizeof(CUtensorMap) <= (size_t)launch->kernel->parameter_bytes))
    return false;
  memcpy(map, (const char *)table + at, sizeof *map);
  return CHECK(map->data == table->map_base);
}

/* A map ends with its head's dims, so that padding stays out of the sums and is never written. */
static void check_map(const fake_launch *launch, const covey_attention_record *r, int which,
                      int64_t dim, int64_t token_stride, int64_t head_stride) {
  fake_tensor_map map;
  if (!read_map(launch, r->maps[which], &map)) return;
  bool has_heads = which == COVEY_MAP_Q || which == COVEY_MAP_OUT;
  CHECK(map.extents[0] == (uint64_t)dim);
  CHECK(map.rank == 4U + has_heads && map.pitch_bytes[has_heads] == 2 * (uint64_t)token_stride);
  if (!has_heads) return;
  CHECK(map.extents[1] == r->pack && map.box[1] == r->pack && map.box[2] == r->band_tokens);
  CHECK(r->pack == 1 || map.pitch_bytes[0] == 2 * (uint64_t)head_stride);
}

static const covey_attention_problem *problem_at(int64_t index) {
  if (seen.call->form == FORM_BATCHED) return &seen.call->batched.first;
  return seen.call->form == FORM_LIST ? &seen.call->problems[index] : &seen.call->packed.whole;
}

static int64_t problem_count(void) { return attention_record_count(seen.call); }

/* A row ends with the keys, of which a mask has two in each element. */
static void check_bias_map(const fake_launch *launch, const covey_attention_record *r,
                           const covey_score_arrays *arrays, const covey_attention_problem *p) {
  fake_tensor_map map;
  if (!read_map(launch, arrays->bias_map, &map)) return;
  const uint64_t bytes = seen.call->options.bias_is_mask ? 1 : 2;
  CHECK(arrays->mapped_bias.data == p->bias.data && r->pack == 1);
  CHECK(map.rank == 4 && 2 * map.extents[0] == bytes * (uint64_t)p->keys);
  CHECK(map.pitch_bytes[0] == bytes * (uint64_t)p->bias.query_stride);
  CHECK(map.box[1] == COVEY_BAND_ROWS);
}

static void check_arrays(const fake_launch *launch, const covey_attention_record *r,
                         int64_t index) {
  const covey_attention_table *table = launch->parameters;
  const covey_attention_problem *p = problem_at(index);
  const void *key_mask = seen.call->batched.key_mask.data;
  CHECK(table->has_key_mask == (key_mask != NULL));
  const bool modifies = strstr(launch->kernel->tile, "_mod") != NULL;
  const bool needs_mod =
      p->bias.data || p->alibi_slopes || p->lse_remainder || seen.call->options.dropout > 0;
  CHECK(!needs_mod || modifies || !launch->kernel->is_sm90);
  CHECK(launch->kernel->is_bare ? !p->sinks && !key_mask
                                : table->arrays_at || !launch->kernel->is_sm90);
  if (!table->arrays_at) {
    CHECK(!needs_mod && !modifies && !p->sinks && !key_mask);
    return;
  }
  const covey_score_arrays *arrays = covey_arrays_after(table, r);
  CHECK((const char *)(arrays + 1) <= (const char *)table + table->maps_at);
  CHECK(arrays->index == index && arrays->key_mask.data == key_mask);
  CHECK(arrays->sinks.data == p->sinks && arrays->remainder.data == p->lse_remainder);
  CHECK(arrays->bias.data == (p->keys > 0 ? p->bias.data : NULL));
  if (launch->kernel->is_sm90 && arrays->mapped_bias.data) check_bias_map(launch, r, arrays, p);
  if (strstr(launch->kernel->tile, "lean"))
    CHECK(!arrays->bias.data || (arrays->mapped_bias.data && !key_mask));
}

/* A problem's only output may be lse_remainder. */
static bool writes(const covey_attention_table *table, const covey_attention_record *r,
                   const covey_attention_problem *p) {
  const void *remainder = table->arrays_at ? covey_arrays_after(table, r)->remainder.data : NULL;
  return p->out.data == r->out.data && p->lse.data == r->lse.data && p->lse_remainder == remainder;
}

static void check_decode_record(const covey_attention_record *r) {
  const covey_decode_shape shape =
      covey_decode_shape_of(r->width_shift, (int)facts_of(seen.call->options.dtype)->size);
  CHECK(r->dim <= 1 << r->width_shift && r->v_dim <= 1 << r->width_shift);
  CHECK(r->pack * r->band_tokens <= shape.rows && (uint32_t)r->head_sets % seen.plan.team == 0);
  CHECK(shape.rows * covey_sums_pitch(r->v_dim) <= COUNT_OF(seen.plan.scratch->sums[0]));
  CHECK(r->decoded_queries == seen.decoded_queries);
}

static void check_pages(const covey_attention_table *table) {
  const covey_pages *given = &seen.call->packed.pages;
  CHECK(covey_is_paged(table) == (given->size > 0));
  if (!covey_is_paged(table)) return;
  const covey_paging *paging = covey_paging_of(table);
  CHECK((const char *)(paging + 1) <= (const char *)table + table->maps_at);
  CHECK(paging->table == given->table.data && paging->page_size == given->size);
}

static void check_record(const fake_launch *launch, const covey_attention_record *r) {
  int64_t index = 0;
  while (index < problem_count() && !writes(launch->parameters, r, problem_at(index))) index++;
  if (!CHECK(index < problem_count())) return;
  const covey_attention_problem *p = problem_at(index);
  if (launch->kernel->decodes) check_decode_record(r);
  seen.decoded_queries = r->decoded_queries;
  if (launch->kernel->decodes && r->decoded_queries) return; /* It is the batch's second kernel. */
  seen.records[index]++;
  CHECK_THAT(strcmp(launch->kernel->tile, seen.call->kernels[index]) == 0, "%s ran, not %s",
             launch->kernel->name, seen.call->kernels[index]);
  const covey_pages *pages = &seen.call->packed.pages;
  CHECK(r->keys == (pages->size ? pages->size * pages->width : p->keys));
  CHECK(r->queries == p->queries && r->dim == p->dim && r->v_dim == p->v_dim);
  CHECK((int64_t)r->head_sets * r->pack == p->heads &&
        r->head_sets == r->sets_per_kv * p->kv_heads);
  CHECK(r->band_tokens > 0 && r->pack * r->band_tokens <= COVEY_BAND_ROWS);
  for (int row = 0; row < COVEY_BAND_ROWS; row++)
    CHECK(covey_token_of_row(r, row) == row / r->pack);
  check_arrays(launch, r, index);
  if (!launch->kernel->is_sm90) return;
  check_map(launch, r, COVEY_MAP_Q, r->dim, r->q.token_stride, r->q.head_stride);
  check_map(launch, r, COVEY_MAP_OUT, r->v_dim, r->out.token_stride, r->out.head_stride);
  const covey_attention_table *table = launch->parameters;
  if (pages->size && !covey_box_keys_of(covey_paging_of(table), table->mask)) return;
  check_map(launch, r, COVEY_MAP_K, r->dim, r->k.token_stride, 0);
  check_map(launch, r, COVEY_MAP_V, r->v_dim, r->v.token_stride, 0);
}

static void on_launch(const fake_launch *launch) {
  const covey_attention_table *table = launch->parameters;
  const attention_call *call = seen.call;
  CHECK(launch->stream == STREAM && launch->kernel->attention);
  CHECK(launch->kernel->dtype == call->options.dtype);
  CHECK(launch->kernel->merges == (seen.plan.scratch != NULL));
  if (launch->kernel->merges) {
    const covey_decode_plan *plan = launch->parameters;
    CHECK(plan->scratch == seen.plan.scratch && plan->team == seen.plan.team);
    CHECK(launch->blocks == seen.plan.team * seen.plan.teams);
    CHECK(call->form == FORM_LIST || (int32_t)seen.plan.teams == call->key_parts);
    seen.plan.scratch = NULL;
    seen.merges++;
    return;
  }
  if (launch->kernel->decodes) {
    seen.plan = *covey_decode_plan_of(table);
    CHECK(table->maps_at + sizeof seen.plan <= (size_t)launch->kernel->parameter_bytes);
    CHECK(launch->blocks == seen.plan.team * seen.plan.teams);
    CHECK(!seen.plan.scratch == (seen.plan.share > 0));
  }
  if (launch->kernel->summarises) {
    CHECK(seen.launches == 0 && table->follows == (seen.summaries++ > 0));
    return;
  }
  CHECK(table->follows == (seen.launches > 0));
  CHECK(call->form != FORM_BATCHED || table->sequences == call->count);
  CHECK((table->record_bytes == 0) == (call->form != FORM_LIST));
  CHECK(launch->cluster_blocks == table->split_kv);
  CHECK(table->split_kv == 1 || launch->blocks == table->most_jobs * table->split_kv);
  CHECK(fake_room_at(table->error_flag, FAKE_PINNED) >= sizeof(uint64_t));
  CHECK(table->packing.queries.ends == call->packed.q_offsets.data);
  CHECK(call->form == FORM_LIST || seen.plan.scratch ||
        covey_attention_record_at(table, 0)->decoded_queries ||
        (int32_t)table->split_kv == call->key_parts);
  check_pages(table);
  seen.launches++;
  seen.error_flag = table->error_flag;
  int32_t records = call->form == FORM_LIST ? table->sequences : 1;
  const char *end = (const char *)(covey_attention_record_at(table, records - 1) + 1);
  if (!CHECK(end <= (const char *)table + table->maps_at &&
             table->maps_at <= (uint32_t)launch->kernel->parameter_bytes))
    return;
  for (int32_t at = 0; at < records; at++)
    check_record(launch, covey_attention_record_at(table, at));
}

static covey_status launch_watched(const attention_call *call) {
  seen.call = call;
  seen.launches = seen.summaries = seen.merges = seen.decoded_queries = 0;
  lender.bytes = 0;
  free(seen.records);
  seen.records = must_allocate((size_t)problem_count() + 1, sizeof *seen.records);
  return attention_launch(call);
}

static void check_call(attention_call *call) {
  int calls = fake.calls;
  CHECK(strcmp(attention_explain(call), "refused") != 0 && fake.calls == calls);
  if (runs_on_copies(call)) return;
  REQUIRE_OK(launch_watched(call));
  int64_t busy = 0;
  for (int64_t i = 0; i < problem_count(); i++) {
    bool has_output = covey_attention_has_output(problem_at(i)) &&
                      (call->form != FORM_BATCHED || call->count > 0);
    CHECK(seen.records[i] == has_output);
    busy += has_output;
  }
  /* A short list takes a launch for each kernel; a batch has one kernel, or the decode kernel too.
   */
  int64_t most = call->form == FORM_LIST ? COVEY_ATTENTION_KERNEL_COUNT : 1;
  CHECK(seen.launches - (seen.decoded_queries > 0) <=
        (busy < most || call->count > 6 ? busy : most));
  CHECK(!seen.decoded_queries || seen.merges == 1);
  CHECK(!lender.lent && (lender.bytes > 0) == (seen.summaries + seen.merges > 0) &&
        !seen.plan.scratch);
}

static int shared_batches; /* Between two kernels. */

static void check_draws(arena *memory, covey_dtype dtype, const char *kernel) {
  const attention_shape *shapes[] = {&few, &few, &split, &swarm, &broad};
  kernel_reach reach = attention_reach(memory, dtype, kernel);
  rng r = {dtype};
  for (int i = 0; i < 60; i++) {
    attention_call call = attention_draw(memory, &r, shapes[i / FORM_COUNT % COUNT_OF(shapes)],
                                         PASS_FORWARD, (attention_form)(i % FORM_COUNT), &reach);
    check_call(&call);
    attention_free(&call);
  }
  for (int i = 0; i < 12; i++) {
    reach.is_paged = i % 4 > 0;
    attention_call call =
        attention_draw(memory, &r, i % 2 ? &few : &step, PASS_FORWARD, FORM_PACKED, &reach);
    check_call(&call);
    shared_batches += seen.decoded_queries > 0;
    attention_free(&call);
  }
}

static void calls_only_launch(int capability) {
  device on = open_fake_device(capability, on_launch, STREAM, true);
  arena memory = {.device = &on};
  int allocations = fake.allocations;
  for_each_kernel(&memory, covey_attention_kernel_name, check_draws);
  CHECK(fake.allocations == allocations && fake.scratch_in_use == 0 && !fake.scratch_stream);
  CHECK(fake.copies == 0 && fake.synchronisations == 0 && fake.waits == 0 && fake.depth == 0);
  for (const fake_kernel *kernel = fake.kernels; kernel->name[0]; kernel++)
    CHECK_THAT((kernel->launches > 0) ==
                   ((kernel->attention || kernel->repacks) && !kernel->backward &&
                    (!kernel->is_sm90 || capability == 90)),
               "%s was launched %d times on sm_%d", kernel->name, kernel->launches, capability);
  arena_free(&memory);
  device_close(&on);
}

/* A list's two members need different kernels. */
static attention_call plain_call(arena *memory, attention_form form) {
  attention_call call = attention_create(memory, COVEY_BF16, form, 2);
  for (int64_t i = 0; i < (form == FORM_LIST ? 2 : 1); i++) {
    attention *a = form == FORM_LIST ? &call.members[i] : &call.whole;
    *a = (attention){50, 50, .heads = 4, .kv_heads = 2, .dim = 64 << i, .v_dim = 64};
    attention_shape_arrays(a, COVEY_BF16);
    attention_reserve_arrays(a, memory, VALUES_PADDING, i);
  }
  attention_commit(&call);
  attention_explain(&call);
  return call;
}

static void each_driver_failure_is_reported(const attention_call *call) {
  int failing = 0;
  do {
    fake.failed = NULL;
    fake.failing_call = fake.calls + ++failing;
    covey_status status = launch_watched(call);
    CHECK(status == (fake.failed ? COVEY_DRIVER_ERROR : COVEY_OK) && fake.depth == 0);
    CHECK_THAT(!fake.failed || strstr(covey_last_error(), fake.failed), "%s", covey_last_error());
  } while (fake.failed);
  CHECK(failing > 2 * problem_count()); /* Each launch, and its maps. */
  fake.failing_call = 0;
}

static void a_graph_has_only_kernels_and_can_report(const attention_call *call) {
  covey_context *context = call->memory->device->context;
  fake_queue *graph = fake_begin_capture(STREAM);
  REQUIRE_OK(launch_watched(call));
  fake_end_capture(STREAM);
  CHECK(graph->count == problem_count() && graph->object_count == 0 && !graph->invalidated);
  fake_replay(graph, STREAM);
  CHECK(covey_check_errors(context, STREAM) == COVEY_OK);
  if (CHECK(seen.launches == problem_count()))
    *seen.error_flag = covey_fault_report(6, COVEY_FAULT_USED_KEYS);
  CHECK(covey_check_errors(context, STREAM) == COVEY_INVALID_ARGUMENT);
  CHECK(strstr(covey_last_error(), "used_keys[6]"));
  fake_destroy_graph(graph);
}

/* Nothing runs, so the keys need no memory. */
static covey_attention_problem one_head(int64_t keys) {
  static _Alignas(16) char memory[2][128];
  const covey_heads_input in = {memory[0], 64, 64, 1};
  return (covey_attention_problem){.queries = 1000,
                                   .keys = keys,
                                   .heads = 1,
                                   .kv_heads = 1,
                                   .dim = 64,
                                   .v_dim = 64,
                                   .q = in,
                                   .k = in,
                                   .v = in,
                                   .out = {memory[1], 64, 64, 1}};
}

static bool gets_generic(covey_context *context, covey_attention_options options, int64_t keys) {
  const covey_attention_problem p = one_head(keys);
  options.size = sizeof options;
  options.dtype = COVEY_BF16;
  options.fresh_outputs = 1;
  const char *kernel = NULL;
  REQUIRE_OK(covey_attention_explain(context, &options, &p, 1, &kernel));
  return strcmp(kernel, "general") == 0;
}

static void only_extreme_sums_leave_hoppers_kernels(covey_context *context) {
  const int64_t most = 1 << 20;
  CHECK(!gets_generic(context, (covey_attention_options){0}, most));
  CHECK(gets_generic(context, (covey_attention_options){0}, most + 1));
  CHECK(!gets_generic(context, (covey_attention_options){.causal = 1, .window_left = most},
                      8 * most));
  CHECK(!gets_generic(context, (covey_attention_options){.kernel = "hopper_64"}, 8 * most));
}

static void check_redoing(const fake_launch *launch) {
  const covey_attention_table *table = launch->parameters;
  const bool is_second = seen.launches++ > 0;
  CHECK(table->redoes_long == is_second && !table->error_flag == is_second && !table->follows);
  CHECK(!is_second || !launch->kernel->is_sm90);
}

/* With one KV head. */
static void run_batch(covey_context *context, int64_t sequences, int64_t queries, int64_t keys,
                      int64_t heads) {
  static const int32_t unread[64];
  const covey_attention_options options = {
      .size = sizeof options, .dtype = COVEY_BF16, .fresh_outputs = 1};
  covey_varlen_problem batch = {.size = sizeof batch,
                                .whole = one_head(keys),
                                .sequences = sequences,
                                .q_offsets = {.data = unread},
                                .k_offsets = {.data = unread}};
  batch.whole.queries = queries, batch.whole.heads = heads;
  batch.whole.out.token_stride *= heads;
  REQUIRE_OK(covey_varlen_attention(context, &options, &batch, STREAM));
}

static int launches_of_batch(covey_context *context, int64_t sequences, int64_t keys) {
  seen.launches = 0;
  fake.on_launch = check_redoing;
  run_batch(context, sequences, keys, keys, 1); /* With so many queries, none is decoded. */
  return seen.launches;
}

static void a_batch_that_may_hide_a_long_sequence_is_searched(covey_context *context) {
  const int64_t most = 1 << 20;
  CHECK(launches_of_batch(context, 50, most) == 1);
  CHECK(launches_of_batch(context, 50, most + 1) == 2);
  CHECK(launches_of_batch(context, 2, 2 * most + 1) == 1); /* It gets the general kernel at once. */
}

static void note_decoding(const fake_launch *launch) {
  if (!launch->kernel->decodes) return;
  const int queries = covey_attention_record_at(launch->parameters, 0)->decoded_queries;
  seen.decoded_queries = queries ? queries : INT32_MAX;
}

/* The most queries of a sequence that the decode kernel may take, in a batch with one KV head. */
static int decoded_queries_of(covey_context *context, int64_t sequences, int64_t queries,
                              int64_t keys, int64_t heads) {
  seen.decoded_queries = 0;
  fake.on_launch = note_decoding;
  run_batch(context, sequences, queries, keys, heads);
  return seen.decoded_queries;
}

static void the_gpu_sorts_out_what_the_host_cannot_see(covey_context *context) {
  CHECK(decoded_queries_of(context, 64, 64, 64 << 10, 4) == INT32_MAX);
  CHECK(decoded_queries_of(context, 8, 32, 8 << 13, 4) == INT32_MAX);
  CHECK(decoded_queries_of(context, 1024, 1024, 1 << 20, 4) == 16); /* Perhaps one prompt. */
  CHECK(decoded_queries_of(context, 32, 5 * 32, 1 << 17, 4) == 16); /* Perhaps one long sequence. */
  CHECK(decoded_queries_of(context, 32, 32, 1 << 17, 48) == 1);
  CHECK(decoded_queries_of(context, 100000, 100000, 800000, 1) == 64);
  CHECK(decoded_queries_of(context, 100, 100, 10000, 4) == 0);
  CHECK(decoded_queries_of(context, 32, 1 << 15, 1 << 15, 4) == 0);
}

int main(void) {
  calls_only_launch(90);
  calls_only_launch(80);
  CHECK(shared_batches > 0);
  device on = open_fake_device(90, on_launch, STREAM, false);
  arena memory = {.device = &on};
  for (attention_form form = FORM_LIST; form <= FORM_PACKED; form++) {
    attention_call call = plain_call(&memory, form);
    each_driver_failure_is_reported(&call);
    a_graph_has_only_kernels_and_can_report(&call);
    attention_free(&call);
  }
  only_extreme_sums_leave_hoppers_kernels(on.context);
  a_batch_that_may_hide_a_long_sequence_is_searched(on.context);
  the_gpu_sorts_out_what_the_host_cannot_see(on.context);
  free(seen.records);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
