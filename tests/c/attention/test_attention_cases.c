/* The forward pass of the examples, in both forms and on every kernel and dtype. */
#include "support/attention/examples.h"
#include "support/attention/verify.h"
#include "support/each_kernel.h"
#ifdef COVEY_HAS_CUDA
#include "support/cuda.h"
#endif

/* Exact in 16 bits. A wider result may show that the sum was multiplied by a rounded reciprocal. */
static bool gives(const attention_call *call, const char *name, int64_t query, int64_t head,
                  int64_t d, double expected) {
  const dtype_facts *facts = facts_of(call->options.dtype);
  return example_gives(call, name, &call->whole.out, (const int64_t[]){query, head, d}, expected,
                       facts->size == 2 ? 0 : 4 * facts->roundoff * fabs(expected));
}

static bool query_gives(const attention_call *call, const char *name, int64_t query, double mean) {
  int64_t dim = call->whole.v_dim;
  for (int64_t i = 0; i < call->whole.heads * dim; i++)
    if (!gives(call, name, query, i / dim, i % dim, mean)) return false;
  return true;
}

static void check_example(attention_call *call, const example *e, attention_form form) {
  example_run(call, form);
  example_expect_right(call, e->name, form);
  example_ask_for_means(call);
  example_run(call, form);
  for (int64_t query = 0; query < e->queries; query++)
    if (!query_gives(call, e->name, query, e->out[query])) break;
  example_expect_right(call, e->name, form);
}

static void check_lone_key(const attention_call *call, const example *e, attention_form form) {
  example_run(call, form);
  for (int64_t i = 0; i < call->whole.heads * e->dim; i++) {
    int64_t head = i / e->dim, d = i % e->dim;
    matrix v = heads_at(&call->whole.v, head / e->group);
    if (!gives(call, e->name, 0, head, d, matrix_at(&v, call->memory, 0, d))) break;
  }
  example_expect_right(call, e->name, form);
}

static void expect_one_and_the_rest(const attention_call *call, const char *name) {
  example_collect(call->memory);
  for (int64_t query = 0; query < halves.queries; query++)
    if (!query_gives(call, name, query, query == 0 ? 1 : 257)) break;
}

/* A launch may overlap the kernel before it, which here is slow, since it first sums many zeros.
 * It moves the offsets as subnormal f64. */
static void offsets_from_the_kernel_before(const attention_call *call) {
  const device *on = call->memory->device;
  int64_t *ends = device_copy_of(on, one_and_the_rest, sizeof one_and_the_rest);
  const covey_input zeros = {ends, 0, 0};
  covey_gemm_problem moves[2] = {{1, 3, 8192, zeros, zeros, .bias = {ends, 0, 1}, .alpha = 1}};
  moves[1] = moves[0];
  moves[0].d = (covey_output){(void *)call->packed.q_offsets.data, 3, 1};
  moves[1].d = (covey_output){(void *)call->packed.k_offsets.data, 3, 1};
  covey_gemm_options in_f64 = {.size = sizeof in_f64, .dtype = COVEY_F64};
  arena_upload(call->memory);
  REQUIRE_OK(covey_gemm(on->context, &in_f64, moves, 2, on->stream));
  example_launch(call, FORM_PACKED);
  expect_one_and_the_rest(call, "offsets from the kernel before");
  on->memory->release(ends);
}

#ifdef COVEY_HAS_CUDA
/* The batch is captured with its old offsets, and the list with the new lengths. */
static void replays(attention_call *call) {
  const device *on = call->memory->device;
  for (int form = FORM_PACKED; form >= FORM_LIST; form--) {
    arena_upload(call->memory);
    capture_begin(on);
    example_launch(call, (attention_form)form);
    cudaGraphExec_t graph = capture_end(on);
    example_set_offsets(call, one_and_the_rest, one_and_the_rest);
    attention_cut(call);
    arena_upload(call->memory);
    REQUIRE_CUDA(cudaGraphLaunch(graph, on->stream));
    expect_one_and_the_rest(call, form == FORM_LIST ? "a list's replay" : "a batch's replay");
    REQUIRE_CUDA(cudaGraphExecDestroy(graph));
  }
}
#endif

static void all_cases(arena *memory, covey_dtype dtype, const char *kernel) {
  for (int form = 0; form <= FORM_PACKED; form++) {
    for (const example *e = examples; e < examples + example_count; e++) {
      attention_call call = example_call(memory, dtype, kernel, PASS_FORWARD, e);
      check_example(&call, e, (attention_form)form);
      attention_free(&call);
    }
    attention_call call = example_call(memory, dtype, kernel, PASS_FORWARD, &mostly_empty);
    check_lone_key(&call, &mostly_empty, (attention_form)form);
    attention_free(&call);
  }
  if (dtype == COVEY_BF16) return; /* It lacks the odd numbers from 257. */
  attention_call call = example_call(memory, dtype, kernel, PASS_FORWARD, &halves);
  example_ask_for_means(&call);
  offsets_from_the_kernel_before(&call);
#ifdef COVEY_HAS_CUDA
  if (memory->device->backend == COVEY_BACKEND_CUDA) replays(&call);
#endif
  attention_free(&call);
}

enum {
  LITTER_TOKENS = 384,
  LITTER_HEADS = 160,
  LITTER_ELEMENTS = LITTER_TOKENS * COVEY_MAX_HEAD_DIM
};

/* Queues an attention of whole tiles on every multiprocessor, whose q, k and v are all `values`. */
static void litter_shared_memory(const attention_call *call, const matrix *values, void *out) {
  const device *on = call->memory->device;
  int64_t dim = call->whole.dim;
  covey_heads_input x = {matrix_input(values, call->memory).data, dim, 0, 1};
  covey_attention_problem p = {LITTER_TOKENS,
                               LITTER_TOKENS,
                               LITTER_HEADS,
                               LITTER_HEADS,
                               dim,
                               dim,
                               x,
                               x,
                               x,
                               .out = {out, LITTER_HEADS * dim, dim, 1}};
  REQUIRE_OK(covey_attention(on->context, &call->options, &p, 1, on->stream));
}

static void check_litter(attention_call *call, void *litter_out) {
  arena *memory = call->memory;
  covey_dtype dtype = call->options.dtype;
  int64_t dim = call->whole.dim;
  enum { ZEROS, HUGE_VALUES, NANS, KINDS };
  matrix litter[KINDS];
  for (int kind = 0; kind < KINDS; kind++)
    litter[kind] =
        matrix_of(memory, dtype, LITTER_TOKENS, dim, dim, 1, kind == ZEROS ? 0 : (double)NAN);
  attention_commit(call);
  attention_explain(call);
  attention_fill(call);
  matrix_fill(&litter[ZEROS], memory);
  for (int64_t i = 0; i < LITTER_TOKENS * dim; i++)
    element_store(dtype,
                  memory->before + matrix_offset(&litter[HUGE_VALUES], memory, i / dim, i % dim),
                  rng_at(0, (uint64_t)i) % 2 ? 30000 : -30000);
  for (int kind = 0; kind < KINDS; kind++) {
    arena_upload(memory);
    litter_shared_memory(call, &litter[kind], litter_out);
    example_launch(call, FORM_PACKED);
    example_collect(memory);
    if (kind == ZEROS) memcpy(memory->repeat, memory->after, (size_t)memory->bytes);
    CHECK_THAT(arena_equal(memory, memory->after, memory->repeat),
               "%d heads at dim %d gave other bits after %s than after zeros",
               (int)call->whole.heads, (int)dim, kind == NANS ? "NaN" : "huge values");
  }
  example_expect_right(call, "after litter", FORM_PACKED);
}

/* Groups of 5 or 7 heads do not fill a tile's rows. What an earlier call left in the others must
 * not steer the rest, as it would if all rows had a say in when sums are rescaled. */
static void leftovers_in_shared_memory(arena *memory, covey_dtype dtype, const char *kernel) {
  if (facts_of(dtype)->size != 2) return;
  const device_memory *calls = memory->device->memory;
  void *litter_out = calls->allocate((size_t)LITTER_HEADS * LITTER_ELEMENTS * 2);
  for (int64_t i = 0; i < 6; i++) {
    attention_call call = attention_create(memory, dtype, FORM_PACKED, 1);
    call.options.kernel = kernel;
    attention *a = &call.whole;
    *a = (attention){100, 700, .heads = i % 2 ? 7 : 5, .kv_heads = 1};
    a->dim = a->v_dim = 64 << i / 2;
    call.q_offsets.values[1] = a->queries;
    call.k_offsets.values[1] = a->keys;
    attention_shape_arrays(a, dtype);
    attention_reserve_arrays(a, memory, VALUES_REALS, 0);
    check_litter(&call, litter_out);
    attention_free(&call);
  }
  calls->release(litter_out);
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  for_each_kernel(&memory, covey_attention_kernel_name, all_cases);
  if (on.backend == COVEY_BACKEND_CUDA)
    for_each_kernel(&memory, covey_attention_kernel_name, leftovers_in_shared_memory);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
