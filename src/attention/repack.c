#include "attention/repack.h"

#include "attention/record.h"

enum {
  /* In an average sequence. With fewer, the copies take about as long as the attention. */
  LEAST_QUERIES = 64,
  LEAST_KEYS = COVEY_KEYS_WITHOUT_SCRATCH + 1,
  CHUNK_BYTES = 2 * COVEY_REPACK_CHUNK,
  LINE_BYTES = 128 /* Of the caches. Each copy starts one, and so does the scratch after them. */
};

typedef struct repacker {
  covey_repacked_call *repacked;
  uintptr_t scratch;
  bool is_too_large; /* For the kernel's count of chunks. */
} repacker;

static int64_t padded(int64_t dim) {
  return covey_ceil_div(dim, COVEY_REPACK_CHUNK) * COVEY_REPACK_CHUNK;
}

/* Returns the array to use: a copy, unless TMA can load the given one. */
static covey_heads_input repack(repacker *r, covey_repacking *launch, covey_heads_input given,
                                int64_t *member_stride, int64_t tokens, int64_t heads,
                                int64_t dim) {
  const int64_t members = r->repacked->batch.members, pitch = padded(dim);
  if (covey_can_map(given, tokens, heads, dim, *member_stride)) return given;
  const double chunks =
      (double)members * (double)(heads * tokens) * (double)pitch / COVEY_REPACK_CHUNK;
  r->is_too_large |= chunks > INT32_MAX;
  if (r->is_too_large) return given;
  void *copy = (void *)r->scratch; /* NOLINT(performance-no-int-to-ptr): it may be only a count */
  launch->arrays[launch->count++] = (covey_repacked_array){covey_heads_as_output(given),
                                                           *member_stride,
                                                           copy,
                                                           (int32_t)tokens,
                                                           (int32_t)heads,
                                                           (int32_t)dim,
                                                           (uint32_t)chunks};
  r->scratch += (uintptr_t)covey_ceil_div((int64_t)chunks * CHUNK_BYTES, LINE_BYTES) * LINE_BYTES;
  *member_stride = heads * tokens * pitch;
  return (covey_heads_input){copy, pitch, tokens * pitch, 1};
}

static covey_heads_output repack_output(repacker *r, covey_repacking *launch,
                                        covey_heads_output given, int64_t *member_stride,
                                        int64_t tokens, int64_t heads, int64_t dim) {
  return covey_heads_as_output(
      repack(r, launch, covey_heads_as_input(given), member_stride, tokens, heads, dim));
}

static void repack_arrays(repacker *r, bool is_backward) {
  covey_repacking *in = &r->repacked->inputs, *out = &r->repacked->outputs;
  covey_attention_problem *p = &r->repacked->batch.first;
  covey_member_strides *s = &r->repacked->batch.strides;
  covey_attention_gradients *g = &r->repacked->gradients;
  p->q = repack(r, in, p->q, &s->q, p->queries, p->heads, p->dim);
  p->k = repack(r, in, p->k, &s->k, p->keys, p->kv_heads, p->dim);
  p->v = repack(r, in, p->v, &s->v, p->keys, p->kv_heads, p->v_dim);
  p->out =
      repack_output(r, is_backward ? in : out, p->out, &s->out, p->queries, p->heads, p->v_dim);
  if (!is_backward) return;
  g->d_out = repack(r, in, g->d_out, &s->d_out, p->queries, p->heads, p->v_dim);
  g->d_q = repack_output(r, out, g->d_q, &s->d_q, p->queries, p->heads, p->dim);
  g->d_k = repack_output(r, out, g->d_k, &s->d_k, p->keys, p->kv_heads, p->dim);
  g->d_v = repack_output(r, out, g->d_v, &s->d_v, p->keys, p->kv_heads, p->v_dim);
}

/* A cache of keys is never copied, since most of it may be unused. */
static bool may_pay(const covey_attention_call *call, covey_gpu_facts gpu) {
  const covey_attention_problem *p = call->problems;
  const int64_t sequences = covey_sequences_of(call->packing);
  return call->count == 1 && !call->kernel && !(call->packing && call->packing->used_keys.data) &&
         p->queries >= LEAST_QUERIES * sequences && p->keys >= LEAST_KEYS * sequences &&
         p->heads > 0 && p->dim > 0 && p->v_dim > 0 &&
         covey_has_attention_kernel(gpu, call->dtype, COVEY_SM90_256);
}

size_t covey_repack(const covey_attention_call *call, covey_gpu_facts gpu, uintptr_t scratch,
                    covey_repacked_call *repacked) {
  if (!may_pay(call, gpu) || covey_kernel_of(call, 0, gpu) != COVEY_GENERIC_ATTENTION) return 0;
  *repacked = (covey_repacked_call){.call = *call, .outputs.writes_own = true};
  covey_attention_problem *p = &repacked->batch.first;
  if (call->batch) repacked->batch = *call->batch;
  if (call->gradients) repacked->gradients = *call->gradients;
  *p = *call->problems;
  repacked->batch.members = covey_members_of(call);
  repacked->batch.strides = *covey_member_strides_of(call);
  repacker r = {repacked, scratch, false};
  repack_arrays(&r, call->gradients);
  if (r.is_too_large) return 0;

  repacked->call.problems = p;
  if (call->batch) repacked->call.batch = &repacked->batch;
  if (call->gradients) repacked->call.gradients = &repacked->gradients;
  repacked->call.scores.scale = covey_scale_of(&call->scores, p->dim);
  repacked->call.scores.has_scale = true;
  p->dim = padded(p->dim);
  p->v_dim = padded(p->v_dim);
  return covey_kernel_of(&repacked->call, 0, gpu) < COVEY_GENERIC_ATTENTION ? r.scratch - scratch
                                                                            : 0;
}
