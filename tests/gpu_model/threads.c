/* The model's threads, their turns and their meetings. */
#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "model.h"
#include "support/check.h"
#include "support/rng.h"

enum { MOST_THREADS = 1024 };
/* A stack holds a copy of the parameter. The odd size spreads the stacks over the cache's sets. */
enum { STACK_BYTES = (128 << 10) + 11 * 64 };

typedef enum reason { AT_END, AT_WARP_MEETING, AT_BARRIER } reason;

/* Why and where a thread gave up its turn. */
typedef struct stop {
  reason why;
  const void *instruction;
  model_place place;
  uint64_t brought;
  model_action *action;
} stop;

typedef struct thread {
  jmp_buf registers;
  stop stop;
  bool has_waited; /* For the previous kernel. */
} thread;

/* shared_memory.ld defines these. */
extern char model_shared_start[], model_shared_end[];

model_index threadIdx, blockIdx, gridDim;

static thread threads[MOST_THREADS];
static char *stacks;
static jmp_buf scheduler;
static const model_launch *running;
static rng chance = {1};
static uint64_t warp_brought[MODEL_LANES];
static bool any_brought_true;

_Noreturn static void fail(const char *complaint) {
  give_up("%s, block %u, thread %u: %s", running->name, blockIdx.x, threadIdx.x, complaint);
}

/* ---- Fibers ---- */

/* swapcontext would make a system call each time. */
static void switch_over(jmp_buf from, jmp_buf to) {
  if (_setjmp(from) == 0) _longjmp(to, 1);
}

static void stop_at(stop where) {
  thread *own = &threads[threadIdx.x];
  own->stop = where;
  switch_over(own->registers, scheduler);
}

_Noreturn static void live(void) {
  for (;;) {
    stop_at((stop){.why = AT_END});
    threads[threadIdx.x].has_waited = false;
    running->kernel(running->parameter);
  }
}

static void start_thread(char *stack) {
  ucontext_t context;
  if (getcontext(&context) != 0) give_up("getcontext failed");
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, live, 0);
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

static void start_threads(void) {
  stacks = mmap(NULL, (size_t)MOST_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (stacks == MAP_FAILED) give_up("mmap failed");
  for (threadIdx.x = 0; threadIdx.x < MOST_THREADS; threadIdx.x++)
    start_thread(stacks + (size_t)threadIdx.x * STACK_BYTES);
}

/* ---- What kernels call ---- */

const uint64_t *model_meet_warp(model_place place, uint64_t own, model_action *action) {
  stop_at((stop){AT_WARP_MEETING, __builtin_return_address(0), place, own, action});
  return warp_brought;
}

bool model_meet_block(model_place place, bool own) {
  stop_at((stop){AT_BARRIER, __builtin_return_address(0), place, own, NULL});
  return any_brought_true;
}

void model_wait_for_previous_kernel(void) { threads[threadIdx.x].has_waited = true; }

static bool lies_in(const void *address, const char *start, const char *end) {
  return (uintptr_t)address >= (uintptr_t)start && (uintptr_t)address < (uintptr_t)end;
}

void model_use_global_memory(const void *address) {
  if (!threads[threadIdx.x].has_waited)
    fail("it uses global memory before it has waited for the previous kernel");
  if (lies_in(address, model_shared_start, model_shared_end) ||
      lies_in(address, stacks, stacks + (size_t)MOST_THREADS * STACK_BYTES))
    fail("an address that it takes for global is not");
}

/* ---- Turns ---- */

/* Forwards or backwards, from any start. */
typedef struct order {
  uint32_t next, step, count;
} order;

static order draw_order(uint32_t count) {
  const uint64_t bits = rng_next(&chance);
  return (order){(uint32_t)((bits >> 32) * count >> 32), bits & 1 ? 1 : count - 1, count};
}

static uint32_t next_in(order *turns) {
  turns->next += turns->step;
  if (turns->next >= turns->count) turns->next -= turns->count;
  return turns->next;
}

static void print_stop(uint32_t index) {
  const stop *at = &threads[index].stop;
  if (at->why == AT_END)
    printf("  thread %u has ended\n", index);
  else
    printf("  thread %u waits at %s:%d, instruction %p\n", index, at->place.file, at->place.line,
           at->instruction);
}

static void require_same_stop(uint32_t first, uint32_t other) {
  if (threads[first].stop.instruction == threads[other].stop.instruction) return;
  print_stop(first);
  print_stop(other);
  threadIdx.x = first;
  fail("not all threads come to a meeting");
}

/* Up to the next barrier, so that a warp gets as far ahead of the others as it may. */
static void run_warp(uint32_t first) {
  for (const stop *at = &threads[first].stop;;) {
    order lanes = draw_order(MODEL_LANES);
    for (int turn = 0; turn < MODEL_LANES; turn++) {
      threadIdx.x = first + next_in(&lanes);
      switch_over(scheduler, threads[threadIdx.x].registers);
    }
    for (uint32_t lane = 0; lane < MODEL_LANES; lane++) {
      require_same_stop(first, first + lane);
      warp_brought[lane] = threads[first + lane].stop.brought;
    }
    if (at->why != AT_WARP_MEETING) return;
    if (at->action) at->action(warp_brought);
  }
}

static void run_block(void) {
  /* A NaN in every dtype, and -1 as an index. */
  memset(model_shared_start, 0xff, (uintptr_t)model_shared_end - (uintptr_t)model_shared_start);
  do {
    order warps = draw_order(running->threads / MODEL_LANES);
    for (uint32_t turn = 0; turn < warps.count; turn++) run_warp(MODEL_LANES * next_in(&warps));
    any_brought_true = false;
    for (uint32_t index = 0; index < running->threads; index++) {
      require_same_stop(0, index);
      any_brought_true |= threads[index].stop.brought != 0;
    }
  } while (threads[0].stop.why == AT_BARRIER);
}

void model_run(const model_launch *launch) {
  if (!stacks) start_threads();
  running = launch;
  gridDim.x = launch->blocks;
  order blocks = draw_order(launch->blocks);
  for (uint32_t turn = 0; turn < blocks.count; turn++) {
    blockIdx.x = next_in(&blocks);
    run_block();
  }
}
