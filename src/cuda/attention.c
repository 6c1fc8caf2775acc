/* Attention on a GPU: records and tensor maps travel in the kernels' parameters. */
#include "cuda/calls.h"
#include "cuda/scope.h"
#include "cuda/tensor_map.h"
#include "schedule/attention_choice.h"

/* A map holds no address, so one serves all members that are laid out alike. */
enum { MOST_MAPS = 32 };

typedef struct batch {
  const covey_cuda_context *context;
  const covey_attention_call *call;
  CUstream stream;
  covey_attention_kernel kernel;
  int32_t records, maps;
  bool follows;
  covey_heads_layout layouts[MOST_MAPS];
  union {
    covey_attention_table table;
    unsigned char bytes[COVEY_LARGE_TABLE];
  };
} batch;

static uint32_t maps_at(int32_t records) {
  return sizeof(covey_attention_table) + (uint32_t)records * sizeof(covey_attention_record);
}

static uint8_t place_of_map(batch *b, covey_heads_layout layout) {
  int32_t place = 0;
  while (place < b->maps && memcmp(&b->layouts[place], &layout, sizeof layout) != 0) ++place;
  if (place == b->maps) b->layouts[b->maps++] = layout;
  return (uint8_t)place;
}

static void place_maps(batch *b, covey_attention_record *r) {
  const int64_t keys = covey_attention_shape_of(b->kernel).keys;
  const int64_t pack = r->pack, tokens = r->band_tokens, one = COVEY_MAX_HEAD_DIM;
  const covey_heads_layout layouts[COVEY_ATTENTION_MAPS] = {
      [COVEY_MAP_Q] = {r->dim, r->q.token_stride, tokens, pack > 1 ? r->q.head_stride : one, pack},
      [COVEY_MAP_K] = {r->dim, r->k.token_stride, keys, 0, 0},
      [COVEY_MAP_V] = {r->v_dim, r->v.token_stride, keys, 0, 0},
      [COVEY_MAP_OUT] = {r->v_dim, r->out.token_stride, tokens, pack > 1 ? r->out.head_stride : one,
                         pack}};
  for (int map = 0; map < COVEY_ATTENTION_MAPS; ++map) r->maps[map] = place_of_map(b, layouts[map]);
}

/* The driver copies the parameters before a launch returns, so the batch is then free again. */
static covey_status launch(batch *b) {
  const covey_cuda_context *context = b->context;
  covey_attention_table *table = &b->table;
  const uint32_t blocks = covey_plan_attention(b->call, context->gpu, b->kernel, table, b->records);
  table->error_flag = (uint64_t *)context->base.error_flag;
  table->map_base = covey_attention_records(table)->out.data;
  table->maps_at = maps_at(b->records);
  table->follows = b->follows;
  uint32_t bytes = table->maps_at;
  for (int32_t map = 0; map < b->maps; ++map, bytes += COVEY_TENSOR_MAP_BYTES) {
    COVEY_TRY(covey_encode_heads_map(context->driver, table->map_base, b->layouts[map],
                                     b->bytes + bytes));
  }
  b->records = b->maps = 0;
  b->follows = true;
  const bool is_large = bytes > COVEY_SMALL_ATTENTION_TABLE;
  return covey_launch_clusters(context->driver,
                               &context->kernels.attention[b->kernel][b->call->dtype][is_large],
                               blocks, table->key_parts, table, b->stream);
}

static bool is_full(const batch *b) {
  const uint32_t maps = (uint32_t)b->maps + COVEY_ATTENTION_MAPS;
  return maps > MOST_MAPS ||
         maps_at(b->records + 1) + maps * COVEY_TENSOR_MAP_BYTES > sizeof b->bytes;
}

/* Launches the problems that get b->kernel, and adds all problems' kernels to the set *kernels. */
static covey_status launch_kernel(batch *b, uint32_t *kernels) {
  const covey_attention_call *call = b->call;
  for (int64_t index = 0; index < call->count; ++index) {
    if (!covey_attention_has_output(&call->problems[index])) continue;
    covey_attention_record *record = (covey_attention_record *)(b->bytes + maps_at(b->records));
    const covey_attention_kernel kernel =
        covey_choose_attention(call, &call->problems[index], b->context->gpu, record);
    if (*kernels == 0) b->kernel = kernel;
    *kernels |= 1U << kernel;
    if (kernel != b->kernel) continue;
    if (kernel != COVEY_GENERAL_ATTENTION) place_maps(b, record);
    ++b->records;
    if (is_full(b)) COVEY_TRY(launch(b));
  }
  return b->records > 0 ? launch(b) : COVEY_OK;
}

/* The first pass takes the first problem's kernel, which is usually the only one. */
static covey_status launch_all(batch *b) {
  uint32_t kernels = 0;
  COVEY_TRY(launch_kernel(b, &kernels));
  const uint32_t others = kernels & ~(1U << b->kernel);
  for (b->kernel = 0; b->kernel < COVEY_ATTENTION_KERNEL_COUNT; ++b->kernel) {
    if (others >> b->kernel & 1) COVEY_TRY(launch_kernel(b, &kernels));
  }
  return COVEY_OK;
}

covey_status covey_cuda_attention(covey_context *base, const covey_attention_call *call,
                                  covey_stream stream) {
  batch b; /* Clearing all of it would take a microsecond. */
  memset(&b, 0, offsetof(batch, layouts));
  b.context = (covey_cuda_context *)base;
  b.call = call;
  b.stream = stream;
  covey_scope scope;
  COVEY_TRY(covey_enter(b.context, &scope));
  return covey_leave(&scope, launch_all(&b));
}

covey_status covey_cuda_explain_attention(const covey_context *base,
                                          const covey_attention_call *call, const char **kernels,
                                          int32_t *key_parts) {
  const covey_gpu_facts gpu = ((const covey_cuda_context *)base)->gpu;
  struct {
    covey_attention_table table;
    covey_attention_record record;
  } one;
  for (int64_t index = 0; index < call->count; ++index) {
    kernels[index] = COVEY_NO_KERNEL;
    if (!covey_attention_has_output(&call->problems[index])) continue;
    const covey_attention_kernel kernel =
        covey_choose_attention(call, &call->problems[index], gpu, &one.record);
    kernels[index] = covey_attention_name(kernel);
    if (!call->packing) continue;
    (void)covey_plan_attention(call, gpu, kernel, &one.table, 1);
    *key_parts = (int32_t)one.table.key_parts;
  }
  return COVEY_OK;
}

const char *covey_cuda_attention_kernel_name(const covey_context *base, covey_dtype dtype,
                                             int32_t index) {
  const covey_gpu_facts gpu = ((const covey_cuda_context *)base)->gpu;
  for (covey_attention_kernel kernel = 0; kernel < COVEY_ATTENTION_KERNEL_COUNT; ++kernel) {
    if (covey_has_attention_kernel(gpu, dtype, kernel) && index-- == 0)
      return covey_attention_name(kernel);
  }
  return NULL;
}
