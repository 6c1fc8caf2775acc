/* Each bad LoRA call gets its status and a message that names the cause, and nothing is written. */
#include "support/lora/call.h"
#include "support/refusal.h"

/* A valid call, which each case copies and breaks. */
typedef lora_call call;

static void expect_refusal(int line, const call *c, covey_status status, const char *const *words) {
  expect_message(line, lora_launch(c), status, words);
  const char *path = NULL;
  if (!c->is_backward) {
    expect_message(
        line, covey_apply_lora_explain(c->memory->device->context, &c->options, &c->problem, &path),
        status, words);
  }
  expect_nothing_written(line, c->memory);
}

static void bad_inputs(const call *valid) {
  INVALID(c.options.size = 8, "options", "covey_lora_options");
  INVALID(c.options.dtype = COVEY_DTYPE_DEFAULT, "options.dtype");
  INVALID(c.options.allow_tf32 = 2, "options.allow_tf32");
  INVALID(c.options.fresh_outputs = -1, "options.fresh_outputs");
  INVALID(c.problem.size = 8, "problem", "covey_lora_problem");
  INVALID(c.problem.reserved = 1, "reserved");
  /* NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): that is the mistake */
  INVALID(c.problem.index_type = 2, "index_type");
  INVALID(c.problem.tokens = -3, "tokens", "-3");
  INVALID(c.problem.lora.rank = -5, "lora.rank", "-5");
  UNSUPPORTED(c.problem.adapters = COVEY_MAX_EXPERTS + 1, "adapters", "65537");
  UNSUPPORTED(c.problem.k = COVEY_MAX_LAYER_SIDE + 1, "k is 16777217");
  UNSUPPORTED((c.problem.tokens = 1 << 20, c.problem.n = 1 << 20), "tokens * n");
  UNSUPPORTED((c.problem.lora.rank = 1 << 20, c.problem.k = 1 << 20), "an adapter's matrix");
  INVALID(c.problem.index = NULL, "index", "null");
  INVALID(c.problem.lora.b.data = NULL, "lora.b", "null");
  INVALID(c.problem.x.data = (const char *)c.problem.x.data + 1, "x", "aligned");
}

static void bad_outputs(const call *valid) {
  const covey_output out = valid->problem.out;
  INVALID(c.problem.out.row_stride = 0, "out", "stride");
  INVALID((c.problem.x.data = out.data), "out overlaps x");
  INVALID((c.problem.base = (covey_input){(char *)out.data + 4, out.row_stride, 1}),
          "out overlaps base");
  INVALID((c.problem.base = (covey_input){out.data, 0, 1}), "out overlaps base");
}

static void bad_gradients(const call *valid) {
  void *x = (void *)valid->problem.x.data;
  INVALID(c.gradients.size = 8, "gradients", "covey_apply_lora_gradients");
  INVALID(c.gradients.d_out.data = NULL, "d_out", "null");
  INVALID((c.gradients.d_x = (covey_output){x, 8, 1}), "d_x overlaps x");
}

/* The random tester gives a GPU bad indices. */
static void bad_index(const call *valid) {
  const int64_t bad[] = {-2, valid->problem.adapters, INT64_C(1) << 32};
  for (int64_t at = 0; at < COUNT_OF(bad); at++) {
    call c = *valid;
    c.problem.index = &bad[at];
    c.problem.index_stride = 0;
    c.problem.index_type = COVEY_INT64;
    FAILS(lora_launch(&c), COVEY_INVALID_ARGUMENT, "index[0] is", "from -1");
    expect_nothing_written(__LINE__, c.memory);
  }
}

int main(int argc, char **argv) {
  static const lora_shape shape = {"small", {3, 5}, {2, 3}, {8, 8}, {8, 8}, {2, 4}, 100};
  device on = device_from_arguments(argc, argv);
  arena memory = {.device = &on};
  rng r = {1};
  for (int is_backward = 0; is_backward < 2; is_backward++) {
    const call valid = lora_draw(&memory, &r, &shape, &precisions[2], is_backward);
    arena_upload(&memory);
    bad_inputs(&valid);
    (is_backward ? bad_gradients : bad_outputs)(&valid);
    if (on.backend == COVEY_BACKEND_CPU) bad_index(&valid);
  }
  arena_free(&memory);
  device_close(&on);
  return check_summary();
}
