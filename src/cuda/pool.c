#include "cuda/pool.h"

#include <stdlib.h>
#include <string.h>

#include "core/error.h"

/* Small blocks are cut from slabs, since pinning memory takes about a millisecond a call. */
enum { SMALLEST_CLASS = 11, SLAB_BYTES = 2 << 20, FLAG_PAGE_BYTES = 4096 };

/* A size class may grow to this many busy blocks, and bytes, before it reuses one of them. */
enum { BACKLOG_BLOCKS = 2, BACKLOG_BYTES = SLAB_BYTES };

static covey_status find_or_add_pool(covey_driver *driver, CUcontext primary, covey_pool **pool,
                                     bool *is_new) {
  unsigned long long id = 0;
  COVEY_TRY(COVEY_CU(driver, cuCtxGetId, primary, &id));
  for (*pool = driver->pools; *pool; *pool = (*pool)->next) {
    if ((*pool)->context_id == id) return COVEY_OK;
  }
  *pool = malloc(sizeof **pool);
  if (!*pool) return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for a GPU's pool");
  **pool = (covey_pool){
      .next = driver->pools, .driver = driver, .context_id = id, .lock = PTHREAD_MUTEX_INITIALIZER};
  driver->pools = *pool;
  *is_new = true;
  return COVEY_OK;
}

covey_status covey_pool_of(covey_driver *driver, CUcontext primary, covey_pool **pool,
                           bool *is_new) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  (void)pthread_mutex_lock(&lock);
  const covey_status status = find_or_add_pool(driver, primary, pool, is_new);
  (void)pthread_mutex_unlock(&lock);
  return status;
}

/* Under unified addressing the device uses the same address. */
static covey_status allocate_pinned(const covey_pool *pool, size_t bytes, void **memory) {
  return COVEY_CU_ALLOCATE(pool->driver, cuMemHostAlloc, memory, bytes, CU_MEMHOSTALLOC_DEVICEMAP);
}

static covey_status take_flag(covey_pool *pool, _Atomic uint64_t **flag) {
  if (pool->flags_left == 0) {
    void *page = NULL;
    COVEY_TRY(allocate_pinned(pool, FLAG_PAGE_BYTES, &page));
    pool->flags = memset(page, 0, FLAG_PAGE_BYTES);
    pool->flags_left = FLAG_PAGE_BYTES / sizeof *pool->flags;
  }
  *flag = &pool->flags[--pool->flags_left];
  return COVEY_OK;
}

covey_status covey_pool_take_flag(covey_pool *pool, _Atomic uint64_t **flag) {
  (void)pthread_mutex_lock(&pool->lock);
  const covey_status status = take_flag(pool, flag);
  (void)pthread_mutex_unlock(&pool->lock);
  return status;
}

static covey_status allocate_both(const covey_pool *pool, size_t bytes, char **host,
                                  CUdeviceptr *device) {
  CUdeviceptr on_device = 0;
  void *on_host = NULL;
  COVEY_TRY(COVEY_CU_ALLOCATE(pool->driver, cuMemAlloc, &on_device, bytes));
  const covey_status status = allocate_pinned(pool, bytes, &on_host);
  if (status != COVEY_OK) {
    (void)pool->driver->cuMemFree(on_device);
    return status;
  }
  *host = on_host;
  *device = on_device;
  return COVEY_OK;
}

static covey_status cut_memory(covey_pool *pool, covey_block *block) {
  const size_t bytes = (size_t)1 << block->size_class;
  char *host = NULL;
  if (bytes > SLAB_BYTES / 4) {
    COVEY_TRY(allocate_both(pool, bytes, &host, &block->device));
  } else {
    if (pool->slab.left < bytes) {
      COVEY_TRY(allocate_both(pool, SLAB_BYTES, &pool->slab.host, &pool->slab.device));
      pool->slab.left = SLAB_BYTES;
    }
    pool->slab.left -= bytes;
    host = pool->slab.host + pool->slab.left;
    block->device = pool->slab.device + pool->slab.left;
  }
  block->host = memset(host, 0, sizeof *block->host);
  return COVEY_OK;
}

static covey_status make_block(covey_pool *pool, int size_class, covey_block **made) {
  covey_block *block = malloc(sizeof *block);
  if (!block) return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for a plan's block");
  *block = (covey_block){.pool = pool, .size_class = size_class};
  covey_status status =
      COVEY_CU(pool->driver, cuEventCreate, &block->upload, CU_EVENT_DISABLE_TIMING);
  if (status == COVEY_OK) {
    status = cut_memory(pool, block);
    if (status != COVEY_OK) (void)pool->driver->cuEventDestroy(block->upload);
  }
  if (status == COVEY_OK) {
    *made = block;
  } else {
    free(block);
  }
  return status;
}

static void collect_dropped(covey_pool *pool) {
  covey_block *oldest_first = NULL;
  for (covey_block *block = atomic_exchange(&pool->dropped, NULL), *next; block; block = next) {
    next = block->next;
    block->next = oldest_first;
    oldest_first = block;
  }
  for (covey_block *block = oldest_first, *next; block; block = next) {
    next = block->next;
    block->next = NULL;
    covey_block **last = &pool->spare[block->size_class].last;
    *(*last ? &(*last)->next : &pool->spare[block->size_class].first) = block;
    *last = block;
  }
}

/* Only the driver knows whether a block that never ran has been uploaded. Asking about the 1st,
 * 2nd, 4th and so on of those keeps a backlog cheap, and a stalled stream from hiding all others.
 */
static bool is_idle(const covey_block *block, uint32_t *unknown) {
  const uint64_t launched = block->launched;
  if (block->host->finished[launched % COVEY_FINISHED_SLOTS] != launched) return false;
  if (block->state != COVEY_UPLOADING || launched != block->launched_earlier) return true;
  ++*unknown;
  return (*unknown & (*unknown - 1)) == 0 &&
         block->pool->driver->cuEventQuery(block->upload) == CUDA_SUCCESS;
}

static covey_block *take_after(covey_pool *pool, int size_class, covey_block *previous) {
  covey_block **link = previous ? &previous->next : &pool->spare[size_class].first;
  covey_block *block = *link;
  *link = block->next;
  if (!block->next) pool->spare[size_class].last = previous;
  return block;
}

static covey_block *take_idle(covey_pool *pool, int size_class) {
  uint32_t unknown = 0;
  covey_block *previous = NULL, *block = pool->spare[size_class].first;
  for (; block && !is_idle(block, &unknown); block = block->next) previous = block;
  return block ? take_after(pool, size_class, previous) : NULL;
}

static covey_block *take_busy(covey_pool *pool, int size_class, unsigned long long stream) {
  if (stream == COVEY_SEVERAL_STREAMS) return NULL;
  size_t backlog = 0;
  covey_block *previous = NULL;
  for (covey_block *block = pool->spare[size_class].first; block; block = block->next) {
    const bool is_queued_here = block->stream == stream && block->state != COVEY_NOT_UPLOADED;
    backlog += is_queued_here;
    if (is_queued_here && backlog >= BACKLOG_BLOCKS && backlog << size_class >= BACKLOG_BYTES)
      return take_after(pool, size_class, previous);
    previous = block;
  }
  return NULL;
}

covey_status covey_pool_take_block(covey_pool *pool, size_t bytes, unsigned long long stream,
                                   covey_block **block, bool *is_busy) {
  int size_class = SMALLEST_CLASS;
  while (((size_t)1 << size_class) < sizeof(covey_block_head) + bytes) ++size_class;
  (void)pthread_mutex_lock(&pool->lock);
  collect_dropped(pool);
  covey_block *idle = take_idle(pool, size_class);
  *block = idle ? idle : take_busy(pool, size_class, stream);
  *is_busy = *block && !idle;
  const covey_status status = *block ? COVEY_OK : make_block(pool, size_class, block);
  (void)pthread_mutex_unlock(&pool->lock);
  if (status != COVEY_OK) return status;
  (*block)->holders = 1;
  if (*is_busy) return COVEY_OK;
  (*block)->host->launches = (*block)->launched_earlier = (*block)->launched;
  (*block)->stream = stream;
  (*block)->state = COVEY_NOT_UPLOADED;
  return COVEY_OK;
}

void covey_block_drop(void *dropped) {
  covey_block *block = dropped;
  if (atomic_fetch_sub(&block->holders, 1) != 1) return;
  covey_block *top = block->pool->dropped;
  do {
    block->next = top;
  } while (!atomic_compare_exchange_weak(&block->pool->dropped, &top, block));
}

static covey_status make_scratch(covey_pool *pool, CUdevice device) {
  const CUmemPoolProps where = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}};
  CUmemoryPool made = NULL;
  COVEY_TRY(COVEY_CU(pool->driver, cuMemPoolCreate, &made, &where));
  /* By default a pool gives its memory back at every synchronisation. */
  cuuint64_t keep_all = UINT64_MAX;
  const covey_status status = COVEY_CU(pool->driver, cuMemPoolSetAttribute, made,
                                       CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_all);
  if (status == COVEY_OK) {
    pool->scratch = made;
  } else {
    (void)pool->driver->cuMemPoolDestroy(made);
  }
  return status;
}

covey_status covey_pool_scratch(covey_pool *pool, CUdevice device, CUmemoryPool *scratch) {
  (void)pthread_mutex_lock(&pool->lock);
  const covey_status status = pool->scratch ? COVEY_OK : make_scratch(pool, device);
  *scratch = pool->scratch;
  (void)pthread_mutex_unlock(&pool->lock);
  return status;
}
