/* A GPU's memory for plans' tables, error flags and default scratch. Graphs and queued work outlive
 * contexts, so a pool lasts as long as the process, and keeps what it has taken from the driver. */
#ifndef COVEY_CUDA_POOL_H
#define COVEY_CUDA_POOL_H

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "cuda/driver.h"
#include "gemm/resident.h"

/* How a block's host and device memory both begin: see covey_resident. */
typedef struct covey_block_head {
  _Alignas(64) _Atomic uint64_t finished[COVEY_FINISHED_SLOTS]; /* Used on the host's side. */
  /* The device counts these on from what was uploaded. */
  _Alignas(64) uint64_t launches;
  uint32_t readers[4]; /* For each family: its products, and the adding of their parts. */
} covey_block_head;

#define COVEY_SEVERAL_STREAMS ULLONG_MAX

/* A piece of device memory, and pinned memory of the same size to fill it from. */
typedef struct covey_block {
  struct covey_pool *pool;
  struct covey_block *next;
  int size_class;
  covey_block_head *host;
  CUdeviceptr device;
  atomic_long holders;       /* A binding, and the graphs that captured its runs. */
  _Atomic uint64_t launched; /* No kernel reads the block once host->finished has caught up. */
  uint64_t launched_earlier; /* By earlier bindings. */
  /* The driver's number for the one stream that has had work on the block since it was last idle,
   * or COVEY_SEVERAL_STREAMS. */
  _Atomic unsigned long long stream;
  CUevent upload;
  _Atomic enum { COVEY_NOT_UPLOADED, COVEY_UPLOADING, COVEY_UPLOADED } state;
} covey_block;

enum { COVEY_SIZE_CLASSES = 33 }; /* Class c has 2^c bytes. */

typedef struct covey_pool {
  struct covey_pool *next;
  const covey_driver *driver;
  unsigned long long context_id; /* A reset of the device makes a new one, and so a new pool. */
  CUmemoryPool scratch;          /* Null until needed. */
  covey_block *_Atomic dropped;  /* Pushed without the lock: graphs let go on a driver's thread. */

  pthread_mutex_t lock;
  struct {
    covey_block *first, *last;
  } spare[COVEY_SIZE_CLASSES]; /* Oldest first. Some may still be in use by queued work. */
  struct {
    char *host;
    CUdeviceptr device;
    size_t left;
  } slab;
  _Atomic uint64_t *flags;
  size_t flags_left;
} covey_pool;

/* For all but covey_block_drop, the GPU's context must be current and the capture mode relaxed. */
covey_status covey_pool_of(covey_driver *driver, CUcontext primary, covey_pool **pool,
                           bool *is_new);

/* A zeroed word that both host and device can write. It is never given back. */
covey_status covey_pool_take_flag(covey_pool *pool, _Atomic uint64_t **flag);

/* A block with one holder, and `bytes` after its head. Rather than grow with a backlog, the pool
 * gives one that *is_busy with work on `stream` alone, unless that is COVEY_SEVERAL_STREAMS. Such a
 * block's state and pinned memory belong to that work, and only a copy on the stream may fill it.
 */
covey_status covey_pool_take_block(covey_pool *pool, size_t bytes, unsigned long long stream,
                                   covey_block **block, bool *is_busy);

/* Removes a holder. It never blocks and calls no driver function. */
void covey_block_drop(void *dropped);

covey_status covey_pool_scratch(covey_pool *pool, CUdevice device, CUmemoryPool *scratch);

#endif
