#include "support/without_gpu/watch.h"

#include "gemm/preparation.h"
#include "gemm/staged.h"
#include "support/check.h"
#include "support/without_gpu/lender.h"

static coverage sum;
static trace seen;
static CUstream watched;
static uint32_t adding_blocks_due;

/* A map that ends exactly where its operand does keeps padding and neighbours out of the sums. */
static void check_map(const void *bytes, covey_operand operand, int64_t side, int64_t k) {
  fake_tensor_map map;
  memcpy(&map, bytes, sizeof map);
  uint64_t length = (uint64_t)(operand.k_major ? k : side);
  uint64_t lines = (uint64_t)(operand.k_major ? side : k);
  CHECK(map.data == operand.data && map.extents[0] == length && map.extents[1] == lines);
  const int64_t size = facts_of(sum.list->options.dtype)->size;
  const uint32_t box = size == 2 ? COVEY_SM90_BOX : COVEY_TF32_BOX;
  CHECK(size == 2 || sum.list->options.allow_tf32);
  CHECK(operand.step == 1 &&
        (lines == 1 || map.pitch_bytes[0] == (uint64_t)(size * operand.pitch)));
  CHECK(map.rank == 2 && map.box[0] == box && map.box[1] == box);
}

static void check_maps(const covey_table *table, uint32_t bytes) {
  const covey_record *record = covey_first_record(table);
  for (uint32_t place = 0; place < table->record_count; place++) {
    uint32_t at = covey_maps_at(table, record);
    if (!CHECK(at % 64 == 0 && at + 2 * sizeof(CUtensorMap) <= bytes)) return;
    covey_product p = covey_unpack_record(record);
    check_map(covey_table_at(table, at), p.a, p.m, p.k);
    check_map(covey_table_at(table, at + sizeof(CUtensorMap)), p.b, p.n, p.k);
    record = covey_next_record(record);
  }
}

/* A plan's launch has one table, and a worker for each of its turns or chains. */
static const covey_table *resident_table(const fake_launch *launch, uint32_t *bytes) {
  const covey_resident *resident = launch->parameters;
  const covey_table *table = (const covey_table *)resident->tables;
  *bytes = (uint32_t)fake_room_at(table, FAKE_DEVICE);
  if (*bytes == 0 || table->jobs > INT32_MAX)
    give_up("a kernel reads a table that was never copied");
  CHECK((uintptr_t)table % COVEY_TABLE_ALIGNMENT == 0);
  CHECK(resident->segments == 1 && !resident->prepared);
  CHECK(launch->kernel->family == COVEY_FAMILY_SM90 || *resident->turns == launch->blocks);
  CHECK((resident->follows != 0) == (sum.launches > 0));
  /* The host cannot count replays, so they must not report. */
  CHECK((resident->readers == NULL) == launch->captured);
  return table;
}

/* It must follow the launch that left the parts, and have its table. */
static void check_adding(const fake_launch *launch) {
  const covey_resident *resident = launch->parameters;
  const covey_table *table =
      launch->kernel->resident ? (const covey_table *)resident->tables : launch->parameters;
  const char *parts = launch->kernel->resident ? resident->parts : table->parts;
  CHECK(launch->stream == watched && launch->blocks == adding_blocks_due);
  CHECK(launch->blocks == covey_adding_blocks(covey_adder_count(table)));
  CHECK(fake_room_at(parts, FAKE_DEVICE) >= sum.parts_bytes);
  adding_blocks_due = 0;
  seen.adding++;
}

static void on_launch(const fake_launch *launch) {
  const fake_kernel *kernel = launch->kernel;
  if (kernel->adds_parts) {
    check_adding(launch);
    return;
  }
  CHECK(adding_blocks_due == 0);
  uint32_t bytes = (uint32_t)kernel->parameter_bytes;
  seen.parameter_bytes += kernel->parameter_bytes;
  const covey_table *table = kernel->resident ? resident_table(launch, &bytes) : launch->parameters;
  CHECK(launch->stream == watched && kernel->dtype == sum.list->options.dtype);
  adding_blocks_due = covey_adding_blocks(covey_adder_count(table));
  coverage_add(
      &sum, table,
      (covey_launch){kernel->family, kernel->is_long, launch->blocks, bytes, adding_blocks_due});
  if (kernel->family == COVEY_FAMILY_SM90) check_maps(table, bytes);
  int *const counts[] = {&seen.sm90, &seen.staged, &seen.generic};
  ++*counts[kernel->family];
}

void watch_begin(const paper_list *list, CUstream stream) {
  sum = coverage_begin(list);
  seen = (trace){0};
  watched = stream;
  fake.on_launch = on_launch;
}

trace watch_end(const char *const *names) {
  coverage_check(&sum);
  CHECK(adding_blocks_due == 0);
  for (int64_t i = 0; names && i < sum.list->count; i++) {
    const char *launched = sum.outputs[i].records ? covey_shape_name(sum.outputs[i].shape) : "none";
    CHECK_THAT(strcmp(names[i], launched) == 0, "%s ran, not %s", launched, names[i]);
  }
  coverage_free(&sum);
  sum = (coverage){0};
  fake.on_launch = NULL;
  return seen;
}

covey_context *open_fake_gpu(void) {
  covey_context *context = NULL;
  if (covey_cuda_context_create(&fake.table, 0, &context) != COVEY_OK)
    give_up("sm_%d: %s", fake.capability, covey_last_error());
  return context;
}

device open_fake_device(int capability, void (*watcher)(const fake_launch *launch), CUstream stream,
                        bool lends) {
  fake_reset(capability, 132);
  fake.on_launch = watcher;
  lender = (lender_state){0};
  covey_context *context = open_fake_gpu();
  if (lends) context->allocator = lender_for(stream);
  return (device){COVEY_BACKEND_CUDA, context, stream, &host_memory, false};
}
