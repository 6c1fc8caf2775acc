/* After a warm-up, making and dropping plans takes no more memory. It reads the whole GPU's free
 * memory, so no other program may be allocating there. */
#include <malloc.h>
#include <stdio.h>
#include <sys/resource.h>

#include "cuda/driver.h"
#include "support/check.h"
#include "support/cuda.h"
#include "support/gemm/tally.h"

/* The host runs at most BATCH rounds ahead, and a round holds two blocks until it has run. */
enum { ROUNDS = 100000, WARM_UP_ROUNDS = 5000, BATCH = 250 };

/* The driver has a heap too. A leak of malloc's least, 32 bytes, in each round would be 3 MB. */
enum { HEAP_SLACK = 1 << 20, RESIDENT_SLACK = 8 << 20 };

static covey_driver real;
static int allocations;

static CUresult count_device(CUdeviceptr *memory, size_t bytes) {
  allocations++;
  return real.cuMemAlloc(memory, bytes);
}

static CUresult count_pinned(void **memory, size_t bytes, unsigned flags) {
  allocations++;
  return real.cuMemHostAlloc(memory, bytes, flags);
}

static CUresult count_event(CUevent *event, unsigned flags) {
  allocations++;
  return real.cuEventCreate(event, flags);
}

static void count_allocations(void) {
  covey_driver *driver = NULL;
  REQUIRE_OK(covey_system_driver(&driver));
  real = *driver;
  driver->cuMemAlloc = count_device;
  driver->cuMemHostAlloc = count_pinned;
  driver->cuEventCreate = count_event;
}

typedef struct usage {
  long allocations, device, heap, resident;
} usage;

static usage usage_now(void) {
  size_t free_bytes = 0, total = 0;
  REQUIRE_CUDA(cudaMemGetInfo(&free_bytes, &total));
  struct mallinfo2 heap = mallinfo2();
  struct rusage process;
  getrusage(RUSAGE_SELF, &process);
  return (usage){allocations, (long)(total - free_bytes), (long)(heap.uordblks + heap.hblkhd),
                 process.ru_maxrss * 1024};
}

/* Two rounds add 4. */
static void run_rounds(const tally *t, int count) {
  const device *on = t->memory.device;
  for (int round = 0; round < count; round++) {
    covey_plan *plan = tally_plan(t, 1, on->stream);
    REQUIRE_OK(covey_plan_run(plan, on->stream));
    tally_rebind(t, plan, 2, on->stream);
    if (round % 2) REQUIRE_OK(covey_plan_run(plan, on->stream));
    covey_plan_destroy(plan);
    if ((round + 1) % BATCH == 0) device_finish(on);
  }
}

int main(int argc, char **argv) {
  device on = gpu_from_arguments(argc, argv);
  count_allocations();
  tally t;
  tally_open(&t, &on);
  covey_plan *plans[2 * BATCH];
  for (int i = 0; i < 2 * BATCH; i++) plans[i] = tally_plan(&t, 1, on.stream);
  for (int i = 0; i < 2 * BATCH; i++) covey_plan_destroy(plans[i]);
  device_finish(&on);
  run_rounds(&t, WARM_UP_ROUNDS);

  usage before = usage_now();
  run_rounds(&t, ROUNDS);
  usage after = usage_now();
  printf("%d rounds: %ld driver allocations; bytes gained: device %ld, heap %ld, resident %ld\n",
         ROUNDS, after.allocations - before.allocations, after.device - before.device,
         after.heap - before.heap, after.resident - before.resident);
  CHECK(before.allocations > 0 && after.allocations == before.allocations);
  CHECK(after.device <= before.device);
  CHECK(after.heap <= before.heap + HEAP_SLACK);
  CHECK(after.resident <= before.resident + RESIDENT_SLACK);
  CHECK(tally_is(&t, 2 * (WARM_UP_ROUNDS + ROUNDS)));
  tally_close(&t);
  device_close(&on);
  return check_summary();
}
