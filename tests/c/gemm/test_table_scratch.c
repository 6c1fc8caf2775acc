/* The host's part in a call on a device table: scratch, launches and the error flag. */
#include "core/fault.h"
#include "cuda/context.h"
#include "gemm/preparation.h"
#include "support/check.h"
#include "support/without_gpu/lender.h"
#include "support/without_gpu/watch.h"

#define STREAM fake_stream(1)

/* Addresses that the host cannot read. */
#define RECORDS ((const covey_gemm_problem *)covey_pointer_of(4096))
#define COUNT covey_pointer_of(8)

static covey_preparation prepared;
static uint32_t segments;
static int products;

static covey_context *open_gpu(int capability, bool lends) {
  fake_reset(capability, 131);
  lender = (lender_state){0};
  covey_context *context = open_fake_gpu();
  if (lends) context->allocator = lender_for(STREAM);
  return context;
}

static void check_preparation(const fake_launch *launch) {
  prepared = *(const covey_preparation *)launch->parameters;
  segments = launch->blocks;
  products = 0;
  CHECK(prepared.call.problems == RECORDS && prepared.count == COUNT);
  CHECK((int64_t)segments * COVEY_SEGMENT >= prepared.call.count);
  CHECK(fake_room_at(prepared.error_flag, FAKE_PINNED) >= sizeof(uint64_t));
  CHECK(fake_room_at(prepared.turns, FAKE_DEVICE) > 0 &&
        (char *)(prepared.turns + 3 * segments) <= prepared.segments);
  CHECK(fake_room_at(prepared.parts, FAKE_DEVICE) > 0 &&
        prepared.parts + COVEY_MAX_PARTS_BYTES <= (char *)prepared.turns);
  CHECK(fake_room_at(prepared.segments, FAKE_DEVICE) >= (size_t)segments * prepared.layout.bytes);
  CHECK(((uintptr_t)prepared.segments | prepared.layout.bytes | prepared.layout.maps_at) %
            COVEY_TABLE_ALIGNMENT ==
        0);
}

static void on_launch(const fake_launch *launch) {
  const fake_kernel *kernel = launch->kernel;
  CHECK(launch->stream == STREAM);
  if (!kernel->dtype) {
    check_preparation(launch);
    return;
  }
  if (!CHECK(kernel->resident && kernel->dtype == prepared.call.dtypes.in)) return;
  const covey_resident *resident = launch->parameters;
  uint32_t family = !kernel->is_sm90;
  CHECK(resident->tables == prepared.segments + family * sizeof(covey_table));
  CHECK(kernel->is_long && resident->parts == prepared.parts);
  CHECK(resident->turns == prepared.turns + family * segments);
  CHECK(resident->segments == segments && resident->stride == prepared.layout.bytes);
  CHECK(resident->prepared && !resident->readers && (resident->follows != 0) == (products > 0));
  products++;
  if (!kernel->is_sm90) return;
  CHECK(launch->blocks % COVEY_SM90_CLUSTER == 0 &&
        launch->blocks <= (uint32_t)fake.multiprocessors);
  CHECK(kernel->family == COVEY_FAMILY_STAGED ||
        prepared.layout.bytes - prepared.layout.maps_at >=
            covey_min(prepared.call.count, COVEY_SEGMENT) * COVEY_MAPS_BYTES);
}

static covey_status run(covey_context *context, covey_dtype dtype, int64_t capacity) {
  covey_gemm_options options = {.size = sizeof options, .dtype = dtype};
  fake.on_launch = on_launch;
  return covey_gemm_table(context, &options, RECORDS, capacity, COUNT, COVEY_INT64, STREAM);
}

static void launches_fit_their_scratch(int capability, bool lends) {
  static const int64_t capacities[] = {0, 1, 3, 255, 256, 257, 512, 2049, 20000};
  covey_context *context = open_gpu(capability, lends);
  CHECK(run(context, COVEY_F16, 1) == COVEY_OK);
  int allocations = fake.allocations;
  for (int64_t d = 0; d < COUNT_OF(all_dtypes); d++) {
    for (int64_t i = 0; i < COUNT_OF(capacities); i++) {
      int launches = fake.launches, loans = lender.loans;
      CHECK_THAT(run(context, all_dtypes[d], capacities[i]) == COVEY_OK, "%s", covey_last_error());
      CHECK(products == 1 + (capability == 90));
      CHECK(fake.launches == launches + 1 + products && prepared.call.count == capacities[i]);
      CHECK(fake.scratch_in_use == 0 && !lender.lent && lender.loans == loans + lends);
      if (lends) CHECK(lender.launches_at_release == fake.launches && !fake.scratch_stream);
      /* The header's "about 0.5 KB for each record", with the last segment counted as full. */
      CHECK(lender.bytes <= COVEY_MAX_PARTS_BYTES + 512 * (size_t)(capacities[i] + COVEY_SEGMENT));
    }
  }
  CHECK(fake.allocations == allocations && fake.copies == 0 && fake.synchronisations == 0);
  covey_context_destroy(context);
}

static void loans_end_whatever_fails(void) {
  covey_context *context = open_gpu(90, true);
  lender.refuses = true;
  CHECK(run(context, COVEY_F16, 300) == COVEY_OUT_OF_MEMORY && fake.launches == 0);
  CHECK(strstr(covey_last_error(), "allocator"));
  lender.refuses = false;
  int call = 0;
  do {
    fake.failed = NULL;
    fake.failing_call = fake.calls + ++call;
    covey_status status = run(context, COVEY_F16, 300);
    CHECK(status == (fake.failed ? COVEY_DRIVER_ERROR : COVEY_OK) && !lender.lent);
  } while (fake.failed);
  CHECK(lender.loans > 3);
  covey_context_destroy(context);
}

static void each_context_has_its_own_errors(void) {
  covey_context *context = open_gpu(90, false), *other = open_fake_gpu();
  CHECK(covey_check_errors(context, STREAM) == COVEY_OK && fake.synchronisations == 1);
  CHECK(run(context, COVEY_F32, 9) == COVEY_OK);
  *prepared.error_flag = covey_fault_report(0, COVEY_IN_B | COVEY_FAULT_NULL);
  CHECK(covey_check_errors(other, STREAM) == COVEY_OK);

  fake_queue *graph = fake_begin_capture(STREAM);
  CHECK(covey_check_errors(context, STREAM) == COVEY_UNSUPPORTED && graph->count == 0);
  fake_end_capture(STREAM);
  CHECK(covey_check_errors(context, STREAM) == COVEY_INVALID_ARGUMENT);
  CHECK(strstr(covey_last_error(), "problem 0") && strstr(covey_last_error(), "B is null"));
  CHECK(covey_check_errors(context, STREAM) == COVEY_OK);

  /* A graph may go on reporting after its context is gone, and must blame no later one. */
  covey_context_destroy(context);
  context = open_fake_gpu();
  *prepared.error_flag = covey_fault_report(3, COVEY_FAULT_RESERVED);
  CHECK(covey_check_errors(context, STREAM) == COVEY_OK);
  covey_context_destroy(context);
  covey_context_destroy(other);
}

int main(void) {
  for (int lends = 0; lends < 2; lends++) {
    launches_fit_their_scratch(90, lends);
    launches_fit_their_scratch(80, lends);
  }
  loans_end_whatever_fails();
  each_context_has_its_own_errors();
  return check_summary();
}
