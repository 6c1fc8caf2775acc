/* Attention on a GPU: records and tensor maps travel in the kernels' parameters. */
#include "attention/choose.h"
#include "attention/choose_decode.h"
#include "attention/repack.h"
#include "attention/score_arrays.h"
#include "cuda/calls.h"
#include "cuda/context.h"
#include "cuda/tensor_map.h"

/* A map holds no address, so one serves all members that are laid out alike. */
enum { MOST_MAPS = 32, MAPS_OF_RECORD = COVEY_ATTENTION_MAPS + 3 };

enum { PAGING_BYTES = 2 * COVEY_TABLE_ALIGNMENT };
static_assert(sizeof(covey_paging) <= PAGING_BYTES, "maps follow it");

typedef struct batch {
  const covey_cuda_context *context;
  const covey_attention_call *call;
  CUstream stream;
  char *scratch, *summaries;
  covey_attention_pass pass;
  covey_attention_kernel kernel;
  int32_t records, maps;
  const covey_attention_problem *first_decoded; /* Of those that the decode kernel takes whole. */
  uint8_t decoded_queries;                      /* As in the record. */
  bool has_arrays, follows, redoes_long, takes_decoded;
  covey_heads_layout layouts[MOST_MAPS];
  union {
    covey_attention_table table;
    unsigned char bytes[COVEY_LARGE_TABLE];
  };
} batch;

static uint32_t maps_at(const batch *b, int32_t records) {
  return sizeof(covey_attention_table) +
         (uint32_t)records * covey_record_bytes(b->pass, b->has_arrays);
}

static uint8_t place_of_map(batch *b, covey_heads_layout layout) {
  int32_t place = 0;
  while (place < b->maps && memcmp(&b->layouts[place], &layout, sizeof layout) != 0) ++place;
  if (place == b->maps) b->layouts[b->maps++] = layout;
  return (uint8_t)place;
}

static uint8_t place_of_rows(batch *b, const covey_attention_record *r, int64_t dim,
                             int64_t token_stride, int64_t head_stride) {
  return place_of_map(b, (covey_heads_layout){dim, token_stride, r->band_tokens,
                                              r->pack > 1 ? head_stride : COVEY_MAX_HEAD_DIM,
                                              r->pack});
}

static covey_score_arrays *arrays_after(const batch *b, void *record) {
  return (covey_score_arrays *)((char *)record + covey_record_bytes(b->pass, false));
}

/* A box has a band's queries, or a step's. */
static void place_bias_map(batch *b, covey_attention_record *r, int64_t step) {
  covey_score_arrays *arrays = arrays_after(b, r);
  if (!arrays->mapped_bias.data) return;
  const bool transposed = covey_rows_are_keys(b->pass);
  arrays->bias_map = place_of_map(
      b, (covey_heads_layout){covey_mapped_bias_length(b->call, transposed ? r->queries : r->keys),
                              arrays->mapped_bias.token_stride, transposed ? step : COVEY_BAND_ROWS,
                              0, 0});
}

static void place_maps(batch *b, covey_attention_record *r) {
  const covey_paging *paging = b->call->paging;
  const int64_t keys = paging ? covey_box_keys_of(paging, b->call->scores.mask)
                              : covey_attention_shape_of(b->pass, b->kernel).keys;
  const int64_t out_dim = b->pass == COVEY_FORWARD ? r->v_dim : r->dim;
  r->maps[COVEY_MAP_Q] = place_of_rows(b, r, r->dim, r->q.token_stride, r->q.head_stride);
  r->maps[COVEY_MAP_OUT] = place_of_rows(b, r, out_dim, r->out.token_stride, r->out.head_stride);
  if (keys == 0) return;
  r->maps[COVEY_MAP_K] =
      place_of_map(b, (covey_heads_layout){r->dim, r->k.token_stride, keys, 0, 0});
  r->maps[COVEY_MAP_V] =
      place_of_map(b, (covey_heads_layout){r->v_dim, r->v.token_stride, keys, 0, 0});
  if (b->has_arrays) place_bias_map(b, r, keys);
  if (b->pass == COVEY_FORWARD) return;
  covey_backward_record *more = (covey_backward_record *)r;
  more->second_map =
      place_of_rows(b, r, r->v_dim, more->second.token_stride, more->second.head_stride);
  if (!covey_rows_are_keys(b->pass)) return;
  more->second_gradient_map = place_of_rows(b, r, r->v_dim, more->second_gradient.token_stride,
                                            more->second_gradient.head_stride);
}

#define KERNEL_ID(family, variant, threads, shared, bytes, pass, tile, extras)                     \
  [pass][tile][(bytes) == COVEY_LARGE_TABLE][extras] = COVEY_KERNEL_##family##_##variant,

static const covey_kernel *loaded_kernel(const batch *b, uint32_t table_bytes) {
  static const covey_kernel_id ids[COVEY_PASS_COUNT][COVEY_ATTENTION_KERNEL_COUNT][2]
                                  [COVEY_KINDS_OF_EXTRAS] = {
                                      [COVEY_QUERY_GRADIENT][COVEY_GENERIC_ATTENTION][0][true] =
                                          COVEY_KERNEL_attention_general_GRADIENTS,
                                      COVEY_ATTENTION_KERNELS(KERNEL_ID)};
  const bool is_forward = b->pass == COVEY_FORWARD;
  const bool is_large = is_forward && table_bytes > COVEY_SMALL_ATTENTION_TABLE;
  const bool has_extras =
      b->kernel >= COVEY_SCORE_MOD_256 ||
      (!covey_is_narrow(b->kernel) && (is_forward ? b->has_arrays : b->table.has_key_mask));
  const int extras = b->call->paging && b->kernel != COVEY_DECODE ? COVEY_WITH_PAGES : has_extras;
  return &b->context->kernels.all[b->call->dtype][ids[b->pass][b->kernel][is_large][extras]];
}

/* For a table that is complete but for its plan, which takes the place of maps. */
static covey_status launch_decode(batch *b, int32_t records) {
  const covey_cuda_context *context = b->context;
  covey_decode_plan plan = covey_plan_decode(b->call, context->gpu, &b->table, records);
  if (!plan.share) plan.scratch = (covey_block_scratch *)b->scratch;
  memcpy(b->bytes + b->table.maps_at, &plan, sizeof plan);
  const uint32_t blocks = plan.team * plan.teams;
  covey_kernel kernel = *loaded_kernel(b, b->table.maps_at + sizeof plan);
  if (plan.is_crowded) kernel.shared_bytes = COVEY_CROWDED_SHARED_BYTES;
  COVEY_TRY(covey_launch_kernel(context->driver, &kernel, blocks, &b->table, b->stream));
  if (!plan.scratch) return COVEY_OK;
  return covey_launch_kernel(
      context->driver, &context->kernels.all[b->call->dtype][COVEY_KERNEL_attention_decode_MERGE],
      blocks, &plan, b->stream);
}

/* The driver copies the parameters before a launch returns, so the batch is then free again. */
static covey_status launch(batch *b) {
  const covey_cuda_context *context = b->context;
  covey_attention_table *table = &b->table;
  uint32_t blocks = covey_plan_attention(b->call, context->gpu, b->pass, b->kernel, table,
                                         b->records, b->has_arrays);
  table->error_flag = (uint64_t *)context->base.error_flag;
  if (b->redoes_long) { /* Usually there is nothing to do, and faults have been reported. */
    table->redoes_long = true;
    table->error_flag = NULL;
    blocks = (uint32_t)covey_min(
        blocks,
        context->gpu.multiprocessors *
            (int64_t)covey_attention_shape_of(b->pass, b->kernel).blocks_per_multiprocessor);
  }
  table->map_base = covey_attention_record_at(table, 0)->out.data;
  table->maps_at = maps_at(b, b->records);
  if (b->call->paging) {
    memcpy(b->bytes + table->maps_at, b->call->paging, sizeof(covey_paging));
    table->maps_at += PAGING_BYTES;
  }
  table->follows = b->follows;
  uint32_t bytes = table->maps_at;
  for (int32_t map = 0; map < b->maps; ++map, bytes += COVEY_TENSOR_MAP_BYTES) {
    COVEY_TRY(covey_encode_heads_map(context->driver, table->map_base, b->layouts[map],
                                     b->bytes + bytes));
  }
  const int32_t records = b->records;
  b->records = b->maps = 0;
  b->follows = true;
  if (b->kernel == COVEY_DECODE) return launch_decode(b, records);
  return covey_launch_clusters(context->driver, loaded_kernel(b, bytes), blocks, table->split_kv,
                               table, b->stream);
}

static bool is_full(const batch *b) {
  const uint32_t maps = (uint32_t)b->maps + MAPS_OF_RECORD;
  const uint32_t room = b->pass == COVEY_FORWARD ? COVEY_LARGE_TABLE : COVEY_MEDIUM_TABLE;
  return maps > MOST_MAPS || maps_at(b, b->records + 1) + maps * COVEY_TENSOR_MAP_BYTES > room;
}

static covey_attention_kernel choose_forward(const batch *b, const covey_attention_problem *problem,
                                             covey_attention_record *record) {
  const covey_attention_call *call = b->call;
  const covey_gpu_facts gpu = b->context->gpu;
  const bool is_decoded = b->takes_decoded || problem == b->first_decoded ||
                          (b->first_decoded && problem > b->first_decoded &&
                           covey_decoded_queries(call, problem, gpu) > 0);
  const covey_attention_kernel kernel =
      covey_choose_attention(call, problem, gpu, is_decoded, record);
  record->decoded_queries = b->decoded_queries;
  return kernel;
}

static covey_attention_kernel choose(const batch *b, int64_t index, uintptr_t *scratch,
                                     void *record) {
  const covey_attention_call *call = b->call;
  if (b->pass == COVEY_FORWARD) return choose_forward(b, &call->problems[index], record);
  if (b->pass == COVEY_SUMMARY) return covey_choose_summary(call, &call->problems[index], record);
  return covey_choose_backward(call, index, b->pass, b->context->gpu, scratch, record);
}

/* Launches the problems that get b->kernel, and adds all problems' kernels to the set *kernels. */
static covey_status launch_kernel(batch *b, uint32_t *kernels) {
  const covey_attention_call *call = b->call;
  uintptr_t scratch = (uintptr_t)b->scratch;
  size_t summarised = 0;
  for (int64_t index = 0; index < call->count; ++index) {
    void *record = b->bytes + maps_at(b, b->records);
    const covey_attention_kernel kernel = choose(b, index, &scratch, record);
    if (b->has_arrays) {
      *arrays_after(b, record) = covey_score_arrays_of(
          call, index, b->pass, b->summaries ? b->summaries + summarised : NULL);
      summarised += covey_summary_bytes(call, &call->problems[index]);
    }
    if (kernel == COVEY_NO_ATTENTION_KERNEL) continue;
    if (*kernels == 0) b->kernel = kernel;
    *kernels |= 1U << kernel;
    if (kernel != b->kernel) continue;
    if (kernel < COVEY_GENERIC_ATTENTION) place_maps(b, record);
    ++b->records;
    if (is_full(b)) COVEY_TRY(launch(b));
  }
  return b->records > 0 ? launch(b) : COVEY_OK;
}

/* It starts with the first problem's kernel, which is usually the only one. */
static covey_status launch_pass(batch *b) {
  uint32_t kernels = 0;
  COVEY_TRY(launch_kernel(b, &kernels));
  const uint32_t others = kernels & ~(1U << b->kernel);
  for (b->kernel = 0; b->kernel < COVEY_ATTENTION_KERNEL_COUNT; ++b->kernel) {
    if (others >> b->kernel & 1) COVEY_TRY(launch_kernel(b, &kernels));
  }
  return COVEY_OK;
}

/* A packed batch may hide a sequence that is too long for the sm90 kernel that it got. The
 * generic kernel then looks for such sequences, and overwrites their results. */
static covey_status redo_long_sequences(batch *b, covey_attention_pass pass) {
  const covey_attention_call *call = b->call;
  if (!call->packing) return COVEY_OK;
  const int64_t summed = covey_rows_are_keys(pass) ? call->problems->queries : call->problems->keys;
  if (!covey_is_too_long_for_sm90(call, summed) ||
      covey_kernel_of(call, 0, b->context->gpu) >= COVEY_GENERIC_ATTENTION)
    return COVEY_OK;
  covey_attention_call generic = *call;
  generic.kernel = covey_attention_name(COVEY_GENERIC_ATTENTION);
  b->call = &generic;
  b->pass = pass;
  b->follows = false;
  b->redoes_long = true;
  const covey_status status = launch_pass(b);
  b->call = call;
  return status;
}

static covey_status launch_forward(batch *b) {
  b->pass = COVEY_FORWARD;
  b->follows = false;
  COVEY_TRY(launch_pass(b));
  b->takes_decoded = b->decoded_queries > 0;
  if (b->takes_decoded) COVEY_TRY(launch_pass(b));
  b->takes_decoded = false;
  return redo_long_sequences(b, COVEY_FORWARD);
}

/* The passes between the deltas and the rounding are independent of each other, and so may overlap.
 */
static covey_status launch_backward(batch *b) {
  for (b->pass = COVEY_DELTAS; b->pass < COVEY_PASS_COUNT; ++b->pass) {
    if (b->pass == COVEY_DELTAS + 1 || b->pass == COVEY_ROUNDING) b->follows = false;
    const bool is_for_arrays = b->pass == COVEY_BIAS_GRADIENT || b->pass == COVEY_SINKS_GRADIENT;
    if (b->has_arrays || !is_for_arrays) COVEY_TRY(launch_pass(b));
  }
  COVEY_TRY(redo_long_sequences(b, COVEY_KEY_GRADIENTS));
  return redo_long_sequences(b, COVEY_QUERY_GRADIENT);
}

static covey_status launch_all(batch *b) {
  b->pass = COVEY_SUMMARY;
  if (b->summaries) COVEY_TRY(launch_pass(b));
  return b->call->gradients ? launch_backward(b) : launch_forward(b);
}

static covey_status launch_repacking(const batch *b, covey_repacking *launch) {
  enum { MOST_BLOCKS = 1 << 14 };
  if (launch->count == 0) return COVEY_OK;
  uint32_t chunks = 0;
  for (int32_t at = 0; at < launch->count; ++at)
    if (launch->arrays[at].chunks > chunks) chunks = launch->arrays[at].chunks;
  const int64_t each = covey_min(covey_ceil_div(chunks, COVEY_REPACK_THREADS), MOST_BLOCKS);
  return covey_launch_kernel(b->context->driver,
                             covey_shared_kernel(&b->context->kernels, COVEY_KERNEL_repack_heads),
                             (uint32_t)(each * launch->count), launch, b->stream);
}

static covey_status launch_repacked(batch *b, covey_repacked_call *repacked) {
  COVEY_TRY(launch_repacking(b, &repacked->inputs));
  COVEY_TRY(launch_all(b));
  return launch_repacking(b, &repacked->outputs);
}

/* A table with room for the record of a batch, packed or not. */
typedef struct table_of_one {
  covey_attention_table table;
  covey_attention_record record;
} table_of_one;

/* The most blocks of the decode kernel that share a tile's keys, in such a batch. */
static uint32_t decoded_parts(const covey_attention_call *call, covey_gpu_facts gpu) {
  table_of_one one;
  (void)covey_choose_attention(call, call->problems, gpu, true, &one.record);
  (void)covey_plan_attention(call, gpu, COVEY_FORWARD, COVEY_DECODE, &one.table, 1, false);
  const covey_decode_plan plan = covey_plan_decode(call, gpu, &one.table, 1);
  return plan.share ? 0 : plan.teams;
}

/* Returns the scratch that the decode kernel takes. */
static size_t prepare_decoding(batch *b) {
  const covey_attention_call *call = b->call;
  int32_t queries = 0;
  for (int64_t index = 0; index < call->count && queries == 0; ++index) {
    queries = covey_decoded_queries(call, &call->problems[index], b->context->gpu);
    if (queries == COVEY_DECODES_ALL) b->first_decoded = &call->problems[index];
  }
  if (queries != COVEY_DECODES_ALL) b->decoded_queries = (uint8_t)queries;
  if (queries == 0 || (call->batch && decoded_parts(call, b->context->gpu) == 0)) return 0;
  return covey_decode_scratch_bytes(b->context->gpu);
}

covey_status covey_cuda_attention(covey_context *base, const covey_attention_call *call,
                                  covey_stream stream) {
  batch b; /* Clearing all of it would take a microsecond. */
  memset(&b, 0, offsetof(batch, layouts));
  b.context = (covey_cuda_context *)base;
  covey_repacked_call repacked;
  const size_t copy_bytes = covey_repack(call, b.context->gpu, COVEY_ANY_SCRATCH, &repacked);
  const covey_attention_call *given = call;
  b.call = call = copy_bytes ? &repacked.call : given;
  b.stream = stream;
  b.has_arrays = covey_has_score_arrays(call);
  uintptr_t backward_bytes = 0, summary_bytes = 0;
  covey_backward_record record;
  for (int64_t index = 0; call->gradients && index < call->count; ++index)
    (void)covey_choose_backward(call, index, COVEY_DELTAS, b.context->gpu, &backward_bytes,
                                &record);
  for (int64_t index = 0; b.has_arrays && index < call->count; ++index)
    summary_bytes += covey_summary_bytes(call, &call->problems[index]);
  /* A call has one pass, and so needs one of the two. */
  const size_t pass_bytes = call->gradients ? backward_bytes : prepare_decoding(&b);

  covey_scope scope;
  const size_t bytes = copy_bytes + pass_bytes + summary_bytes;
  if (bytes == 0) {
    COVEY_TRY(covey_enter(b.context, &scope));
    return covey_leave(&scope, launch_all(&b));
  }
  COVEY_TRY(covey_enter_relaxed(b.context, &scope));
  char *scratch = NULL;
  covey_status status = covey_allocate_scratch(b.context, bytes, stream, &scratch);
  if (status == COVEY_OK) {
    b.scratch = scratch + copy_bytes;
    if (summary_bytes) b.summaries = b.scratch + pass_bytes;
    if (copy_bytes) (void)covey_repack(given, b.context->gpu, (uintptr_t)scratch, &repacked);
    status = covey_release_scratch(b.context, scratch, stream,
                                   copy_bytes ? launch_repacked(&b, &repacked) : launch_all(&b));
  }
  return covey_leave(&scope, status);
}

covey_status covey_cuda_explain_attention(const covey_context *base,
                                          const covey_attention_call *call, const char **kernels,
                                          int32_t *split_kv) {
  const covey_gpu_facts gpu = ((const covey_cuda_context *)base)->gpu;
  covey_repacked_call repacked;
  if (covey_repack(call, gpu, COVEY_ANY_SCRATCH, &repacked)) call = &repacked.call;
  table_of_one one;
  for (int64_t index = 0; index < call->count; ++index) {
    const covey_attention_kernel kernel = covey_kernel_of(call, index, gpu);
    kernels[index] =
        kernel == COVEY_NO_ATTENTION_KERNEL ? COVEY_NO_KERNEL : covey_attention_name(kernel);
    if (!(call->packing || call->batch) || call->gradients || kernel == COVEY_NO_ATTENTION_KERNEL)
      continue;
    (void)covey_choose_attention(call, call->problems, gpu, kernel == COVEY_DECODE, &one.record);
    (void)covey_plan_attention(call, gpu, COVEY_FORWARD, kernel, &one.table, 1, false);
    const uint32_t parts =
        covey_decoded_queries(call, call->problems, gpu) ? decoded_parts(call, gpu) : 0;
    *split_kv = (int32_t)(parts ? parts : one.table.split_kv);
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
