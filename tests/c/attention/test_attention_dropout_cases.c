/* Which weights dropout keeps, in each pass and form, on every kernel and dtype. q is zero, and v
 * and d_out are identities, so out shows the forward pass's mask and d_v the backward pass's. */
#include "support/attention/alike.h"
#include "support/attention/examples.h"
#include "support/attention/reference.h"
#include "support/each_kernel.h"
#ifdef COVEY_HAS_CUDA
#include "support/cuda.h"
#endif

enum { SIDE = 64, MEMBERS = 3, HEADS = 2, SEED = 1000 };

typedef struct masks {
  bool keeps[MEMBERS][HEADS][SIDE][SIDE];
} masks;

static void write_identity(const attention_call *call, const heads_array *x) {
  example_fill_tokens(call, *x, 0);
  for (int64_t i = 0; i < (int64_t)HEADS * SIDE; i++) {
    matrix one = heads_at(x, i / SIDE);
    element_store(one.dtype,
                  call->memory->before + matrix_offset(&one, call->memory, i % SIDE, i % SIDE), 1);
  }
}

static attention_call call_of(arena *memory, covey_dtype dtype, const char *kernel,
                              attention_form form, uint64_t seed, bool has_addend) {
  const alike spec = {MEMBERS,
                      SIDE,
                      SIDE,
                      HEADS,
                      SIDE,
                      .options = {.dropout = .5, .seed = seed},
                      .has_seed_addend = has_addend};
  attention_call call = alike_call(memory, dtype, kernel, PASS_BACKWARD, form, &spec);
  for (const attention *a = call.members; a < call.members + call.count; a++) {
    example_fill_tokens(&call, a->q, 0);
    write_identity(&call, &a->v);
    write_identity(&call, &a->d_out);
  }
  return call;
}

static void launch_both_passes(const attention_call *call) {
  attention_call forward = *call;
  forward.pass = PASS_FORWARD;
  REQUIRE_OK(attention_launch(&forward));
  REQUIRE_OK(attention_launch(call));
}

/* Waits, and checks that both passes kept what the reference keeps, and doubled it. */
static masks collect_masks(const attention_call *call) {
  example_collect(call->memory);
  masks all = {0};
  for (int64_t i = 0; i < (int64_t)MEMBERS * HEADS; i++) {
    const attention *a = &call->members[i / HEADS];
    int64_t head = i % HEADS;
    kv_reference kv = reference_open(call, a, head);
    bool is_right = true;
    for (int64_t query = 0; query < SIDE && is_right; query++) {
      row_changes row = reference_changes(&kv, query, head);
      for (int64_t key = 0; key < SIDE && is_right; key++) {
        double weight = reference_dropout(&kv, &row, key) / SIDE;
        double tolerance = 16 * facts_of(a->lse.dtype)->roundoff * weight;
        const char *name = form_names[call->form];
        is_right = example_gives(call, name, &a->out, (const int64_t[]){query, head, key}, weight,
                                 tolerance) &&
                   example_gives(call, name, &a->d_v, (const int64_t[]){key, head, query}, weight,
                                 tolerance);
        all.keeps[i / HEADS][head][query][key] = weight != 0;
      }
    }
    reference_close(&kv);
  }
  return all;
}

static masks masks_of(arena *memory, covey_dtype dtype, const char *kernel, attention_form form,
                      uint64_t seed) {
  attention_call call = call_of(memory, dtype, kernel, form, seed, false);
  arena_upload(memory);
  launch_both_passes(&call);
  masks all = collect_masks(&call);
  attention_free(&call);
  return all;
}

static bool are_equal(const masks *x, const masks *y) { return memcmp(x, y, sizeof *x) == 0; }

/* On a GPU, the two runs are replays of one graph. */
static void run_with_addends(const attention_call *call, const masks expected[2]) {
  const arena *memory = call->memory;
  const arena_buffer *buffer = &memory->buffers[call->seed_addend.buffer];
  int64_t offset = buffer->start + ((const char *)call->options.seed_addend - buffer->on_device);
#ifdef COVEY_HAS_CUDA
  cudaGraphExec_t graph = NULL;
  if (memory->device->backend == COVEY_BACKEND_CUDA) {
    capture_begin(memory->device);
    launch_both_passes(call);
    graph = capture_end(memory->device);
  }
#endif
  for (int64_t run = 0; run < 2; run++) {
    call->seed_addend.values[0] = run - 7; /* The sum wraps round. */
    memcpy(memory->before + offset, call->seed_addend.values, sizeof(int64_t));
    arena_upload(memory);
    if (memory->device->backend == COVEY_BACKEND_CPU) launch_both_passes(call);
#ifdef COVEY_HAS_CUDA
    if (graph) REQUIRE_CUDA(cudaGraphLaunch(graph, memory->device->stream));
#endif
    masks got = collect_masks(call);
    CHECK(are_equal(&got, &expected[run]));
  }
#ifdef COVEY_HAS_CUDA
  if (graph) REQUIRE_CUDA(cudaGraphExecDestroy(graph));
#endif
}

static void all_cases(arena *memory, covey_dtype dtype, const char *kernel) {
  const masks by_seed[] = {masks_of(memory, dtype, kernel, FORM_LIST, SEED),
                           masks_of(memory, dtype, kernel, FORM_LIST, SEED + 1)};
  CHECK(!are_equal(&by_seed[0], &by_seed[1]));
  for (attention_form form = FORM_LIST; form < FORM_COUNT; form++) {
    masks got = masks_of(memory, dtype, kernel, form, SEED);
    CHECK(are_equal(&got, &by_seed[0]));
    attention_call call = call_of(memory, dtype, kernel, form, SEED + 7, true);
    run_with_addends(&call, by_seed);
    attention_free(&call);
  }
}

int main(int argc, char **argv) {
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  for_each_kernel(&memory, covey_attention_kernel_name, all_cases);
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
