#include "support/attention/alike.h"

#include "support/check.h"

/* `members` is 0 but in a batch. */
static void reserve_heads(heads_array *x, arena *memory, int64_t members, const char *role) {
  if (members) heads_stack(x, members);
  x->first.values = VALUES_REALS;
  heads_reserve(x, memory, 0, role, 0);
}

/* Returns the stride between members. */
static int64_t reserve_dense(matrix *x, arena *memory, covey_dtype dtype, int64_t rows,
                             int64_t cols, int64_t members, const char *role) {
  *x = (matrix){dtype, rows, cols, .row_stride = cols, .col_stride = 1};
  x->is_mask = dtype == COVEY_DTYPE_DEFAULT;
  matrix_reserve_stack(x, memory, 0, members, rows * cols, role);
  return members ? rows * cols : 0;
}

static heads_array shared_scores(const attention_call *call, const attention *a, const char *role) {
  const covey_attention_options *options = &call->options;
  covey_dtype dtype = options->bias_dtype ? options->bias_dtype : options->dtype;
  heads_array x = {.heads = a->heads};
  reserve_dense(&x.first, call->memory, options->bias_is_mask ? COVEY_DTYPE_DEFAULT : dtype,
                a->queries, a->keys, 0, role);
  return x;
}

static void reserve_all(const attention_call *call, const alike *spec, attention *a) {
  arena *memory = call->memory;
  int64_t runs = call->form == FORM_PACKED ? spec->members : 1;
  int64_t members = call->form == FORM_BATCHED ? spec->members : 0;
  *a = (attention){runs * spec->queries, runs * spec->keys, spec->heads,
                   spec->heads,          spec->dim,         .v_dim = spec->dim};
  attention_shape_arrays(a, call->options.dtype);
  covey_dtype sums = a->lse.dtype;
  reserve_heads(&a->q, memory, members, "q");
  reserve_heads(&a->k, memory, members, "k");
  reserve_heads(&a->v, memory, members, "v");
  reserve_heads(&a->out, memory, members, "out");
  a->strides.lse = reserve_dense(&a->lse, memory, sums, a->heads, a->queries, members, "lse");
  if (spec->has_bias) a->bias = shared_scores(call, a, "bias");
  if (spec->has_sinks) reserve_dense(&a->sinks, memory, sums, 1, a->heads, 0, "sinks");
  if (spec->has_slopes) reserve_dense(&a->slopes, memory, sums, 1, a->heads, 0, "alibi_slopes");
  if (spec->has_key_mask)
    reserve_dense(&a->key_mask, memory, COVEY_DTYPE_DEFAULT, members, a->keys, 0, "key_mask");
  if (spec->has_remainder)
    a->strides.remainder =
        reserve_dense(&a->remainder, memory, sums, a->heads, a->queries, members, "lse_remainder");
  if (call->pass == PASS_FORWARD) return;
  attention_shape_gradients(a, call->options.dtype);
  reserve_heads(&a->d_out, memory, members, "d_out");
  reserve_heads(&a->d_q, memory, members, "d_q");
  reserve_heads(&a->d_k, memory, members, "d_k");
  reserve_heads(&a->d_v, memory, members, "d_v");
  if (spec->has_bias && !spec->options.bias_is_mask) a->d_bias = shared_scores(call, a, "d_bias");
  if (spec->has_sinks)
    a->strides.d_sinks = reserve_dense(&a->d_sinks, memory, sums, 1, a->heads, members, "d_sinks");
}

attention_call alike_call(arena *memory, covey_dtype dtype, const char *kernel, attention_pass pass,
                          attention_form form, const alike *spec) {
  attention_call call = attention_create(memory, dtype, form, spec->members);
  call.pass = pass;
  call.options = spec->options;
  call.options.size = sizeof call.options;
  call.options.dtype = dtype;
  call.options.kernel = kernel;
  call.options.sinks_dtype = call.options.slopes_dtype = dtype == COVEY_F64 ? dtype : COVEY_F32;
  if (spec->has_seed_addend)
    call.seed_addend = (index_array){must_allocate(1, sizeof(int64_t)), COVEY_INT64, 0};
  for (int64_t i = 0; i < attention_record_count(&call); i++)
    reserve_all(&call, spec, form == FORM_LIST ? &call.members[i] : &call.whole);
  for (int64_t s = 0; form == FORM_PACKED && s <= spec->members; s++) {
    call.q_offsets.values[s] = s * spec->queries;
    call.k_offsets.values[s] = s * spec->keys;
  }
  attention_commit(&call);
  attention_explain(&call);
  attention_fill(&call);
  return call;
}
