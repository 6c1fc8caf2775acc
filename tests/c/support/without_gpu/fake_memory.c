/* The fake driver's memory. The device's is host memory too, so tests can read it. */
#include <stdlib.h>
#include <string.h>

#include "cuda/pool.h"
#include "support/check.h"
#include "support/without_gpu/fake_calls.h"

typedef struct allocation {
  struct allocation *next;
  char *start;
  size_t bytes;
  fake_memory_kind kind;
} allocation;

enum { MOST_FILLED_BYTES = 2 << 20 };

static allocation *newest;

void *fake_allocate(size_t bytes, fake_memory_kind kind) {
  char *start = aligned_alloc(256, (bytes + 255) / 256 * 256);
  if (!start) give_up("no host memory for %zu bytes", bytes);
  allocation *made = must_allocate(1, sizeof *made);
  *made = (allocation){newest, start, bytes, kind};
  newest = made;
  /* Large scratch is never read here, and pages that stay untouched cost nothing. */
  return memset(start, kind == FAKE_HANDLE ? 0 : 0xa5, bytes <= MOST_FILLED_BYTES ? bytes : 4096);
}

static void release(const void *start, fake_memory_kind kind) {
  allocation **link = &newest;
  while (*link && (*link)->start != start) link = &(*link)->next;
  allocation *found = *link;
  if (!found || found->kind != kind) give_up("%p is freed but was not allocated so", start);
  *link = found->next;
  free(found->start);
  free(found);
}

static void free_blocks(covey_block *block, void (*release_block)(void *)) {
  for (covey_block *next; block; block = next) {
    next = block->next;
    release_block(block);
  }
}

void fake_free_pools(void (*release_memory)(void *memory)) {
  while (fake.table.pools) {
    covey_pool *pool = fake.table.pools;
    fake.table.pools = pool->next;
    free_blocks(pool->dropped, release_memory);
    for (size_t size = 0; size < sizeof pool->spare / sizeof *pool->spare; size++)
      free_blocks(pool->spare[size].first, release_memory);
    release_memory(pool);
  }
}

void fake_free_all(void) {
  fake_free_pools(free);
  while (newest) release(newest->start, newest->kind);
}

size_t fake_room_at(const void *address, fake_memory_kind kind) {
  for (const allocation *a = newest; a; a = a->next) {
    size_t offset = (uintptr_t)address - (uintptr_t)a->start;
    if (a->kind == kind && offset < a->bytes) return a->bytes - offset;
  }
  return 0;
}

static void *allocate_slowly(size_t bytes, fake_memory_kind kind) {
  fake_require_relaxed_mode();
  fake.allocations++;
  fake.allocated_bytes += (int64_t)bytes;
  return fake_allocate(bytes, kind);
}

CUresult fake_cuMemAlloc(CUdeviceptr *memory, size_t bytes) {
  MAY_FAIL();
  *memory = (uintptr_t)allocate_slowly(bytes, FAKE_DEVICE);
  fake.device_allocations++;
  return CUDA_SUCCESS;
}

CUresult fake_cuMemFree(CUdeviceptr memory) {
  release(covey_pointer_of(memory), FAKE_DEVICE);
  fake.device_allocations--;
  return CUDA_SUCCESS;
}

CUresult fake_cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) {
  MAY_FAIL();
  CHECK(flags & CU_MEMHOSTALLOC_DEVICEMAP);
  *memory = allocate_slowly(bytes, FAKE_PINNED);
  return CUDA_SUCCESS;
}

CUresult fake_cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *where) {
  MAY_FAIL();
  CHECK(where->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
        where->location.type == CU_MEM_LOCATION_TYPE_DEVICE && where->location.id == 0);
  *pool = allocate_slowly(sizeof(cuuint64_t), FAKE_HANDLE);
  return CUDA_SUCCESS;
}

CUresult fake_cuMemPoolDestroy(CUmemoryPool pool) {
  release(pool, FAKE_HANDLE);
  return CUDA_SUCCESS;
}

CUresult fake_cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
  MAY_FAIL();
  if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) memcpy(pool, value, sizeof(cuuint64_t));
  return CUDA_SUCCESS;
}

CUresult fake_cuMemAllocFromPoolAsync(CUdeviceptr *memory, size_t bytes, CUmemoryPool pool,
                                      CUstream stream) {
  MAY_FAIL();
  fake_require_context();
  /* A pool with a low threshold goes back to the system after each synchronisation. */
  fake.allocations += *(cuuint64_t *)pool < bytes;
  *memory = (uintptr_t)fake_allocate(bytes, FAKE_DEVICE);
  fake.scratch_in_use++;
  fake.scratch_stream = stream;
  return CUDA_SUCCESS;
}

/* The bytes stay, for work that is still queued. */
CUresult fake_cuMemFreeAsync(CUdeviceptr memory, CUstream stream) {
  CHECK(fake_room_at(covey_pointer_of(memory), FAKE_DEVICE) > 0 && stream == fake.scratch_stream);
  fake.scratch_in_use--;
  MAY_FAIL();
  return CUDA_SUCCESS;
}
