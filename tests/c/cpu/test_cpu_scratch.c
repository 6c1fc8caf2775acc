/* The CPU's scratch memory, seen by wrapping aligned_alloc, malloc and free in the link. */
#include "support/cpu_work.h"

enum { MOST_BLOCKS = 16, WORKERS = 4 };

static struct {
  void *blocks[MOST_BLOCKS];
  int allowed, made, freed;
  size_t largest;
  bool refuses_malloc;
} heap;

void *__real_aligned_alloc(size_t alignment, size_t bytes);
void *__wrap_aligned_alloc(size_t alignment, size_t bytes);
void *__real_malloc(size_t bytes);
void *__wrap_malloc(size_t bytes);
void __real_free(void *memory);
void __wrap_free(void *memory);

void *__wrap_aligned_alloc(size_t alignment, size_t bytes) {
  if (heap.made >= heap.allowed) return NULL;
  if (bytes > heap.largest) heap.largest = bytes;
  return heap.blocks[heap.made++] = __real_aligned_alloc(alignment, bytes);
}

void *__wrap_malloc(size_t bytes) { return heap.refuses_malloc ? NULL : __real_malloc(bytes); }

void __wrap_free(void *memory) {
  for (int at = 0; memory && at < heap.made; at++) {
    if (heap.blocks[at] == memory) heap.blocks[at] = NULL, heap.freed++;
  }
  __real_free(memory);
}

static int32_t count_workers(void *user) {
  (void)user;
  return WORKERS;
}

/* The last first, so that a worker other than 0 finds work and asks for memory. */
static void run_in_turn(void *user, int32_t workers, void (*work)(void *, int32_t), void *job) {
  (void)user;
  while (workers-- > 0) work(job, workers);
}

int main(void) {
  draw_work_inputs(COVEY_F32);
  covey_context *context = context_with((covey_threads){count_workers, run_in_turn, NULL}, 0);

  float *untouched = must_allocate(WORK_OUTPUTS, sizeof *untouched), *out = untouched;
  CHECK(work_on_list(context, NULL, &out) == COVEY_OUT_OF_MEMORY);
  CHECK(strstr(covey_last_error(), "scratch"));

  heap.allowed = 1; /* Enough for one worker, which then does everything. */
  heap.refuses_malloc = true;
  CHECK(work_on_long_sums(context, NULL, &out) == COVEY_OUT_OF_MEMORY);
  CHECK(strstr(covey_last_error(), "partial sums"));
  heap.refuses_malloc = false;
  for (int at = 0; at < WORK_OUTPUTS && CHECK(untouched[at] == 0);) at++;
  free(untouched);

  float *expected = work_results(context, NULL);

  heap.allowed = MOST_BLOCKS;
  CHECK(work_gives(context, NULL, expected));
  const int made = heap.made;
  CHECK(made > 1 && made <= WORKERS && heap.largest < 8000000);
  CHECK(work_gives(context, NULL, expected));
  CHECK(heap.made == made && heap.freed == 0);

  covey_context_destroy(context);
  CHECK(heap.freed == made);
  free(expected);
  return check_summary();
}
