/* A plan's binding on a GPU: a table for each family in one pooled block, which never changes. */
#include <inttypes.h>
#include <stddef.h>

#include "cuda/calls.h"
#include "cuda/context.h"
#include "cuda/quantized.h"
#include "cuda/tensor_map.h"
#include "gemm/resident.h"

/* The driver takes a copy of up to this size from pageable memory into the stream's own queue, and
 * waits for the stream only when that is full. */
enum { QUEUED_COPY_BYTES = 64 << 10 };

typedef struct binding {
  covey_binding base;
  covey_block *block;   /* Null if no plain problem has an output. */
  uint32_t bytes;       /* Of the block that are in use, its head included. */
  uint32_t parts_bytes; /* The scratch of each run. */
  int launch_count;
  struct {
    const covey_kernel *kernel;
    uint32_t blocks, adding_blocks;
    uint32_t table_at;
  } launches[COVEY_FAMILY_COUNT];
  covey_gemm_list list;  /* Empty unless a B is quantised. Those travel in the parameters. */
  const char *kernels[]; /* The list's arrays follow. */
} binding;

/* `image` is laid out as the block is, with `room` bytes after the head. */
static covey_status pack_tables(const covey_cuda_context *context, covey_schedule *schedule,
                                binding *b, char *image, size_t room) {
  b->bytes = sizeof(covey_block_head);
  bool has_launch[COVEY_FAMILY_COUNT] = {false};
  while (schedule->packed < schedule->count) {
    const covey_family family = covey_family_of(schedule->entries[schedule->packed].shape);
    if (has_launch[family]) {
      return COVEY_FAIL(COVEY_UNSUPPORTED, "the plan passes the limit of 2^31 tiles");
    }
    has_launch[family] = true;
    covey_launch launch;
    COVEY_TRY(covey_pack_with_maps(context->driver, schedule, (covey_table *)(image + b->bytes),
                                   (uint32_t)(sizeof(covey_block_head) + room - b->bytes),
                                   &launch));
    b->launches[b->launch_count].kernel = covey_product_kernel(
        &context->kernels, family, schedule->call->dtypes.in, COVEY_KIND_RESIDENT, launch.is_long);
    b->launches[b->launch_count].blocks = launch.blocks;
    b->launches[b->launch_count].adding_blocks = launch.adding_blocks;
    b->launches[b->launch_count++].table_at = b->bytes;
    b->bytes += covey_table_aligned(launch.bytes);
  }
  return COVEY_OK;
}

static covey_status copy_from(const covey_driver *driver, const binding *b, size_t offset,
                              CUstream stream) {
  return COVEY_CU(driver, cuMemcpyHtoDAsync, b->block->device + offset,
                  (char *)b->block->host + offset, b->bytes - offset, stream);
}

/* Follows the copies into a block, of which `copied` is the status. */
static covey_status end_upload(const covey_driver *driver, covey_block *block, covey_status copied,
                               CUstream stream) {
  const covey_status status =
      copied == COVEY_OK ? COVEY_CU(driver, cuEventRecord, block->upload, stream) : copied;
  if (status == COVEY_OK) {
    block->launched_earlier = block->launched;
    block->state = COVEY_UPLOADING;
  } else {
    /* Nothing will tell when the copy is over. A launch that never ends keeps it from reuse. */
    ++block->launched;
  }
  return status;
}

/* The one copy outside graphs. It also sets the counts of the head, which nothing has used yet. */
static covey_status upload(const covey_driver *driver, const binding *b, CUstream stream) {
  COVEY_TRY(copy_from(driver, b, offsetof(covey_block_head, launches), stream));
  return end_upload(driver, b->block, COVEY_OK, stream);
}

static covey_status copy_in_pieces(const covey_driver *driver, const binding *b, const char *image,
                                   CUstream stream) {
  for (size_t at = sizeof(covey_block_head); at < b->bytes; at += QUEUED_COPY_BYTES) {
    const size_t bytes = (size_t)covey_min((int64_t)(b->bytes - at), QUEUED_COPY_BYTES);
    COVEY_TRY(
        COVEY_CU(driver, cuMemcpyHtoDAsync, b->block->device + at, image + at, bytes, stream));
  }
  return COVEY_OK;
}

/* The copy follows the block's earlier work on the stream, and leaves the head's counts to it. */
static covey_status refill_busy_block(const covey_cuda_context *context, covey_schedule *schedule,
                                      binding *b, size_t room, CUstream stream) {
  char *image = aligned_alloc(_Alignof(covey_block_head), (size_t)1 << b->block->size_class);
  if (!image) return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory for a plan's tables");
  covey_status status = pack_tables(context, schedule, b, image, room);
  if (status == COVEY_OK)
    status = end_upload(context->driver, b->block,
                        copy_in_pieces(context->driver, b, image, stream), stream);
  free(image);
  return status;
}

/* Makes sure that work on `stream` finds the tables in place. */
static covey_status await_upload(const covey_driver *driver, const binding *b, bool capturing,
                                 CUstream stream) {
  covey_block *block = b->block;
  if (block->state == COVEY_UPLOADED) return COVEY_OK;
  if (block->state == COVEY_NOT_UPLOADED) {
    /* A captured copy may never run, so it cannot stand for the upload. */
    if (capturing) return copy_from(driver, b, sizeof(covey_block_head), stream);
    (void)pthread_mutex_lock(&block->pool->lock);
    const covey_status status =
        block->state == COVEY_NOT_UPLOADED ? upload(driver, b, stream) : COVEY_OK;
    (void)pthread_mutex_unlock(&block->pool->lock);
    COVEY_TRY(status);
  }
  if (driver->cuEventQuery(block->upload) == CUDA_SUCCESS) {
    block->state = COVEY_UPLOADED;
    return COVEY_OK;
  }
  return COVEY_CU(driver, cuStreamWaitEvent, stream, block->upload,
                  capturing ? CU_EVENT_WAIT_EXTERNAL : CU_EVENT_WAIT_DEFAULT);
}

static covey_status fill_binding(const covey_cuda_context *context, covey_schedule *schedule,
                                 binding *b, CUstream stream) {
  covey_name_kernels(schedule, b->kernels);
  if (schedule->count == 0) return COVEY_OK;
  b->parts_bytes = schedule->parts_bytes;
  CUgraph graph = NULL;
  COVEY_TRY(covey_capturing_graph(context->driver, stream, &graph));
  unsigned long long id = COVEY_SEVERAL_STREAMS;
  if (!graph) COVEY_TRY(COVEY_CU(context->driver, cuStreamGetId, stream, &id));
  const size_t room = covey_resident_bytes(schedule);
  bool is_busy = false;
  COVEY_TRY(covey_pool_take_block(context->pool, room, id, &b->block, &is_busy));
  if (is_busy) return refill_busy_block(context, schedule, b, room, stream);
  COVEY_TRY(pack_tables(context, schedule, b, (char *)b->block->host, room));
  return graph ? COVEY_OK : upload(context->driver, b, stream);
}

static covey_status bind_plain(const covey_cuda_context *context, const covey_gemm_call *call,
                               binding *b, CUstream stream) {
  covey_schedule schedule;
  COVEY_TRY(covey_schedule_list(&schedule, call, context->gpu));
  covey_scope scope;
  covey_status status = covey_enter_relaxed(context, &scope);
  if (status == COVEY_OK) status = covey_leave(&scope, fill_binding(context, &schedule, b, stream));
  covey_schedule_release(&schedule);
  return status;
}

covey_status covey_cuda_bind(covey_context *base, const covey_gemm_list *list, covey_stream stream,
                             covey_binding **bound) {
  const int64_t count = list->call.count;
  const size_t kept = list->b_quantization ? covey_list_bytes(list) : 0;
  binding *b = malloc(sizeof *b + (size_t)count * sizeof *b->kernels + kept);
  if (!b) return COVEY_FAIL(COVEY_OUT_OF_MEMORY, "no memory to bind %" PRId64 " problems", count);
  *b = (binding){.base.kernels = b->kernels};
  if (kept) b->list = covey_copy_list(list, (void *)(b->kernels + count));

  covey_workspace room;
  covey_gemm_call plain;
  covey_status status = covey_plain_part_of(list, &room, &plain);
  if (status == COVEY_OK) {
    status = bind_plain((covey_cuda_context *)base, &plain, b, stream);
    covey_workspace_release(&room);
  }
  covey_name_quantized_kernels(list, ((covey_cuda_context *)base)->gpu, b->kernels);
  if (status == COVEY_OK) {
    *bound = &b->base;
  } else {
    covey_cuda_unbind(&b->base);
  }
  return status;
}

/* The driver lets go when the graph, its executables and their launches are all gone. */
static covey_status lend_to_graph(const covey_driver *driver, covey_block *block, CUgraph graph) {
  CUuserObject holder = NULL;
  COVEY_TRY(COVEY_CU(driver, cuUserObjectCreate, &holder, block, covey_block_drop, 1,
                     CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
  ++block->holders;
  const covey_status status =
      COVEY_CU(driver, cuGraphRetainUserObject, graph, holder, 1, CU_GRAPH_USER_OBJECT_MOVE);
  if (status != COVEY_OK) (void)driver->cuUserObjectRelease(holder, 1);
  return status;
}

static covey_status note_stream(const covey_driver *driver, covey_block *block, CUstream stream) {
  unsigned long long id = 0;
  COVEY_TRY(COVEY_CU(driver, cuStreamGetId, stream, &id));
  if (block->stream != id) block->stream = COVEY_SEVERAL_STREAMS;
  return COVEY_OK;
}

/* The kernel tells `block` when it has read its table, through the count numbered `reader`. Replays
 * come unannounced, so in a capture `block` is null, and the graph holds it instead. */
static covey_status launch_reader(const covey_driver *driver, covey_block *block, int reader,
                                  const covey_kernel *kernel, uint32_t blocks,
                                  covey_resident parameter, CUstream stream) {
  if (block) {
    covey_block_head *head = (covey_block_head *)covey_pointer_of(block->device);
    parameter.readers = &head->readers[reader];
    parameter.launches = &head->launches;
    parameter.finished = (uint64_t *)block->host->finished;
  }
  COVEY_TRY(covey_launch_kernel(driver, kernel, blocks, &parameter, stream));
  if (block) ++block->launched;
  return COVEY_OK;
}

static covey_status run(const covey_cuda_context *context, const binding *b, char *parts,
                        CUstream stream) {
  const covey_driver *driver = context->driver;
  covey_block *block = b->block;
  CUgraph graph = NULL;
  COVEY_TRY(covey_capturing_graph(driver, stream, &graph));
  COVEY_TRY(graph ? lend_to_graph(driver, block, graph) : note_stream(driver, block, stream));
  COVEY_TRY(await_upload(driver, b, graph != NULL, stream));

  char *device = covey_pointer_of(block->device);
  for (int at = 0; at < b->launch_count; ++at) {
    const covey_table *table = (const covey_table *)(device + b->launches[at].table_at);
    const covey_resident parameter = {.tables = (const char *)table,
                                      .turns = &table->turns,
                                      .parts = parts,
                                      .segments = 1,
                                      .follows = at > 0};
    COVEY_TRY(launch_reader(driver, graph ? NULL : block, 2 * at, b->launches[at].kernel,
                            b->launches[at].blocks, parameter, stream));
    if (b->launches[at].adding_blocks)
      COVEY_TRY(launch_reader(driver, graph ? NULL : block, 2 * at + 1,
                              covey_split_k_reducer(&context->kernels, COVEY_KIND_RESIDENT),
                              b->launches[at].adding_blocks, parameter, stream));
  }
  return COVEY_OK;
}

static covey_status enter_and_run(const covey_cuda_context *context, const binding *b, char *parts,
                                  CUstream stream) {
  covey_scope scope;
  COVEY_TRY(b->block->state == COVEY_UPLOADED ? covey_enter(context, &scope)
                                              : covey_enter_relaxed(context, &scope));
  return covey_leave(&scope, run(context, b, parts, stream));
}

static covey_status run_plain(covey_context *base, const binding *b, CUstream stream) {
  const covey_cuda_context *context = (covey_cuda_context *)base;
  if (!b->block) return COVEY_OK;
  if (b->parts_bytes == 0) return enter_and_run(context, b, NULL, stream);
  char *parts = NULL;
  COVEY_TRY(covey_cuda_allocate(base, b->parts_bytes, stream, &parts));
  return covey_cuda_release(base, parts, stream, enter_and_run(context, b, parts, stream));
}

covey_status covey_cuda_run(covey_context *base, covey_binding *bound, covey_stream stream) {
  const binding *b = (binding *)bound;
  COVEY_TRY(run_plain(base, b, stream));
  return bound->is_quantized ? covey_launch_quantized(base, &b->list, stream) : COVEY_OK;
}

void covey_cuda_unbind(covey_binding *bound) {
  binding *b = (binding *)bound;
  if (b->block) covey_block_drop(b->block);
  free(b);
}
