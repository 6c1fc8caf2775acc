#include "support/attention/call.h"

#include <stdlib.h>

#include "support/attention/pages.h"
#include "support/check.h"

void attention_shape_arrays(attention *a, covey_dtype dtype) {
  a->q = heads_shaped(dtype, a->queries, a->heads, a->dim);
  a->k = heads_shaped(dtype, a->keys, a->kv_heads, a->dim);
  a->v = heads_shaped(dtype, a->keys, a->kv_heads, a->v_dim);
  a->out = heads_shaped(dtype, a->queries, a->heads, a->v_dim);
  a->lse = (matrix){.dtype = dtype == COVEY_F64 ? COVEY_F64 : COVEY_F32,
                    .rows = a->heads,
                    .cols = a->queries,
                    .row_stride = a->queries ? a->queries : 1,
                    .col_stride = 1};
}

void attention_reserve_arrays(attention *a, arena *memory, value_kind inputs, int64_t owner) {
  a->q.first.values = a->k.first.values = a->v.first.values = inputs;
  heads_reserve(&a->q, memory, 0, "q", owner);
  heads_reserve(&a->k, memory, 0, "k", owner);
  heads_reserve(&a->v, memory, 0, "v", owner);
  heads_reserve(&a->out, memory, 0, "out", owner);
  matrix_reserve(&a->lse, memory, 0, "lse", owner);
}

void attention_shape_gradients(attention *a, covey_dtype dtype) {
  a->d_out = heads_shaped(dtype, a->queries, a->heads, a->v_dim);
  a->d_q = heads_shaped(dtype, a->queries, a->heads, a->dim);
  a->d_k = heads_shaped(dtype, a->keys, a->kv_heads, a->dim);
  a->d_v = heads_shaped(dtype, a->keys, a->kv_heads, a->v_dim);
}

void attention_reserve_gradients(attention *a, arena *memory, value_kind inputs, int64_t owner) {
  a->d_out.first.values = a->d_lse.values = inputs;
  heads_reserve(&a->d_out, memory, 0, "d_out", owner);
  heads_reserve(&a->d_q, memory, 0, "d_q", owner);
  heads_reserve(&a->d_k, memory, 0, "d_k", owner);
  heads_reserve(&a->d_v, memory, 0, "d_v", owner);
  if (matrix_exists(&a->d_lse)) matrix_reserve(&a->d_lse, memory, 0, "d_lse", owner);
}

covey_attention_gradients attention_gradient_record(const attention *a, const arena *memory) {
  covey_output d_bias = matrix_output(&a->d_bias.first, memory);
  return (covey_attention_gradients){
      .d_out = heads_input(&a->d_out, memory),
      .d_lse = matrix_input(&a->d_lse, memory),
      .d_q = heads_output(&a->d_q, memory),
      .d_k = heads_output(&a->d_k, memory),
      .d_v = heads_output(&a->d_v, memory),
      .d_bias = {d_bias.data, a->d_bias.head_stride, d_bias.row_stride, d_bias.col_stride},
      .d_sinks = matrix_output(&a->d_sinks, memory).data};
}

attention_call attention_create(arena *memory, covey_dtype dtype, attention_form form,
                                int64_t count) {
  arena_clear(memory);
  attention_call call = {.memory = memory,
                         .form = form,
                         .count = count,
                         .options = {.size = sizeof call.options, .dtype = dtype},
                         .nan_member = -1,
                         .member_count = form == FORM_PACKED ? count + 2 : count,
                         .key_parts = 1};
  call.members = must_allocate((size_t)call.member_count, sizeof *call.members);
  call.kernels = (const char **)must_allocate((size_t)call.member_count, sizeof *call.kernels);
  call.gradients = must_allocate(form == FORM_LIST ? (size_t)count : 1, sizeof *call.gradients);
  if (form == FORM_LIST) {
    call.problems = must_allocate((size_t)count, sizeof *call.problems);
  } else if (form == FORM_PACKED) {
    call.unused = must_allocate((size_t)count + 2, sizeof *call.unused);
    call.q_offsets.values = must_allocate((size_t)count + 1, sizeof(int64_t));
    call.k_offsets.values = must_allocate((size_t)count + 1, sizeof(int64_t));
  }
  return call;
}

void attention_free(attention_call *call) {
  free(call->members);
  free((void *)call->kernels);
  free(call->unused);
  free(call->problems);
  free(call->gradients);
  free(call->q_offsets.values);
  free(call->k_offsets.values);
  free(call->used_keys.values);
  free(call->seed_addend.values);
  free(call->pages.entries);
  free(call->pages.shared);
  free(call->pages.first_slots.values);
}

covey_attention_problem attention_record(const attention *a, const arena *memory) {
  covey_input bias = matrix_input(&a->bias.first, memory);
  return (covey_attention_problem){
      .queries = a->queries,
      .keys = a->keys,
      .heads = a->heads,
      .kv_heads = a->kv_heads,
      .dim = a->dim,
      .v_dim = a->v_dim,
      .q = heads_input(&a->q, memory),
      .k = heads_input(&a->k, memory),
      .v = heads_input(&a->v, memory),
      .out = heads_output(&a->out, memory),
      .lse = matrix_output(&a->lse, memory),
      .bias = {bias.data, a->bias.head_stride, bias.row_stride, bias.col_stride},
      .sinks = matrix_input(&a->sinks, memory).data,
      .alibi_slopes = matrix_input(&a->slopes, memory).data,
      .lse_remainder = matrix_output(&a->remainder, memory).data};
}

static int64_t width_of(const index_array *x) { return x->type == COVEY_INT64 ? 8 : 4; }

/* Indices start one element in, so that they are aligned no better than they must be. */
static void reserve_indices(index_array *x, arena *memory, int64_t count, const char *role) {
  if (x->values) x->buffer = arena_reserve(memory, (count + 1) * width_of(x), role, 0);
}

static covey_indices write_indices(const index_array *x, const arena *memory, int64_t count) {
  if (!x->values) return (covey_indices){0};
  const arena_buffer *buffer = &memory->buffers[x->buffer];
  int64_t width = width_of(x);
  for (int64_t i = 0; i < count; i++) /* The low half of a number comes first. */
    memcpy(memory->before + buffer->start + (i + 1) * width, &x->values[i], (size_t)width);
  return (covey_indices){buffer->on_device + width, x->type};
}

static matrix columns_of(matrix x, int64_t first, int64_t count) {
  x.cols = count;
  return matrix_moved(x, first * x.col_stride);
}

static attention part_of(attention a, int64_t first_query, int64_t queries, int64_t first_key,
                         int64_t keys) {
  a.queries = queries;
  a.keys = keys;
  a.first_key = first_key;
  heads_array *by_query[] = {&a.q, &a.out, &a.d_q, &a.d_out};
  heads_array *by_key[] = {&a.k, &a.v, &a.d_k, &a.d_v};
  for (int64_t i = 0; i < COUNT_OF(by_query); i++) {
    *by_query[i] = heads_slice(*by_query[i], first_query, first_query + queries);
    *by_key[i] = heads_slice(*by_key[i], first_key, first_key + keys);
  }
  a.lse = columns_of(a.lse, first_query, queries);
  a.d_lse = columns_of(a.d_lse, first_query, queries);
  a.remainder = columns_of(a.remainder, first_query, queries);
  return a;
}

static int64_t clamped(attention_call *call, int64_t stated, int64_t least, int64_t most) {
  call->has_bad_indices |= stated < least || stated > most;
  return stated < least ? least : stated > most ? most : stated;
}

void attention_cut(attention_call *call) {
  const attention *whole = &call->whole;
  call->packed = (covey_varlen_problem){
      .size = sizeof call->packed,
      .whole = attention_record(whole, call->memory),
      .sequences = call->count,
      .q_offsets = write_indices(&call->q_offsets, call->memory, call->count + 1),
      .k_offsets = write_indices(&call->k_offsets, call->memory, call->count + 1),
      .used_keys = write_indices(&call->used_keys, call->memory, call->count),
      .slopes_stride = whole->strides.slopes};
  call->gradients[0] = attention_gradient_record(whole, call->memory);
  call->has_bad_indices = false;
  int64_t query = clamped(call, call->q_offsets.values[0], 0, whole->queries);
  int64_t key = clamped(call, call->k_offsets.values[0], 0, whole->keys);
  attention *outside = &call->members[call->count];
  outside[0] = part_of(*whole, 0, query, 0, 0);
  call->unused[call->count] = part_of(*whole, 0, 0, 0, key);
  for (int64_t s = 0; s < call->count; s++) {
    int64_t queries = clamped(call, call->q_offsets.values[s + 1], query, whole->queries) - query;
    int64_t keys = clamped(call, call->k_offsets.values[s + 1], key, whole->keys) - key;
    const int64_t *stated = call->used_keys.values;
    int64_t used = stated ? clamped(call, stated[s], 0, keys) : keys;
    call->members[s] = part_of(*whole, query, queries, key, used);
    call->members[s].number = s;
    call->members[s].slopes = matrix_moved(whole->slopes, s * whole->strides.slopes);
    call->unused[s] = part_of(*whole, 0, 0, key + used, keys - used);
    query += queries;
    key += keys;
  }
  outside[1] = part_of(*whole, query, whole->queries - query, 0, 0);
  call->unused[call->count + 1] = part_of(*whole, 0, 0, key, whole->keys - key);
  if (call->pages.size)
    pages_describe(call, write_indices(&call->pages.first_slots, call->memory, call->count));
}

static attention member_of(attention a, int64_t member) {
  heads_array *arrays[] = {&a.q,     &a.k,   &a.v,   &a.out, &a.bias,
                           &a.d_out, &a.d_q, &a.d_k, &a.d_v, &a.d_bias};
  for (int64_t i = 0; i < COUNT_OF(arrays); i++) *arrays[i] = heads_of_member(*arrays[i], member);
  a.lse = matrix_moved(a.lse, member * a.strides.lse);
  a.d_lse = matrix_moved(a.d_lse, member * a.strides.d_lse);
  a.sinks = matrix_moved(a.sinks, member * a.strides.sinks);
  a.slopes = matrix_moved(a.slopes, member * a.strides.slopes);
  a.d_sinks = matrix_moved(a.d_sinks, member * a.strides.d_sinks);
  a.remainder = matrix_moved(a.remainder, member * a.strides.remainder);
  a.key_mask = matrix_moved(a.key_mask, member * a.key_mask.row_stride);
  a.number = member;
  return a;
}

static void write_batch(attention_call *call) {
  const attention *a = &call->whole;
  call->batched = (covey_batched_problem){.size = sizeof call->batched,
                                          .first = attention_record(a, call->memory),
                                          .members = call->count,
                                          .strides = {.q = a->q.members.stride,
                                                      .k = a->k.members.stride,
                                                      .v = a->v.members.stride,
                                                      .out = a->out.members.stride,
                                                      .lse = a->strides.lse,
                                                      .bias = a->bias.members.stride,
                                                      .sinks = a->strides.sinks,
                                                      .alibi_slopes = a->strides.slopes,
                                                      .lse_remainder = a->strides.remainder,
                                                      .d_out = a->d_out.members.stride,
                                                      .d_lse = a->strides.d_lse,
                                                      .d_q = a->d_q.members.stride,
                                                      .d_k = a->d_k.members.stride,
                                                      .d_v = a->d_v.members.stride,
                                                      .d_bias = a->d_bias.members.stride,
                                                      .d_sinks = a->strides.d_sinks},
                                          .key_mask = matrix_input(&a->key_mask, call->memory)};
  call->gradients[0] = attention_gradient_record(a, call->memory);
  for (int64_t i = 0; i < call->count; i++) call->members[i] = member_of(*a, i);
}

void attention_commit(attention_call *call) {
  reserve_indices(&call->q_offsets, call->memory, call->count + 1, "q_offsets");
  reserve_indices(&call->k_offsets, call->memory, call->count + 1, "k_offsets");
  reserve_indices(&call->used_keys, call->memory, call->count, "used_keys");
  reserve_indices(&call->pages.first_slots, call->memory, call->count, "first_slots");
  reserve_indices(&call->seed_addend, call->memory, 1, "seed_addend");
  arena_commit(call->memory);
  call->options.seed_addend = write_indices(&call->seed_addend, call->memory, 1).data;
  if (call->form == FORM_BATCHED) write_batch(call);
  if (call->form == FORM_PACKED) attention_cut(call);
  for (int64_t i = 0; call->form == FORM_LIST && i < call->count; i++) {
    call->members[i].number = i;
    call->problems[i] = attention_record(&call->members[i], call->memory);
    call->gradients[i] = attention_gradient_record(&call->members[i], call->memory);
  }
}

static covey_status explain(attention_call *call) {
  const covey_context *context = call->memory->device->context;
  const covey_attention_options *options = &call->options;
  bool is_list = call->form == FORM_LIST;
  if (call->form == FORM_BATCHED)
    return covey_batched_attention_explain(context, options, &call->batched,
                                           call->pass == PASS_BACKWARD ? call->gradients : NULL,
                                           call->kernels, &call->key_parts);
  if (call->pass == PASS_BACKWARD)
    return covey_attention_backward_explain(
        context, options, is_list ? call->problems : &call->packed.whole, call->gradients,
        is_list ? call->count : 1, call->kernels);
  if (is_list)
    return covey_attention_explain(context, options, call->problems, call->count, call->kernels);
  return covey_varlen_attention_explain(context, options, &call->packed, call->kernels,
                                        &call->key_parts);
}

const char *attention_explain(attention_call *call) {
  if (explain(call) != COVEY_OK) return "refused";
  const char *chief = "none", *forced = call->options.kernel;
  for (int64_t i = 0; i < call->member_count; i++) {
    if (call->form != FORM_LIST) call->kernels[i] = call->kernels[0];
    if (strcmp(chief, "none") == 0 || (forced && strcmp(call->kernels[i], forced) == 0))
      chief = call->kernels[i];
  }
  return chief;
}

covey_status attention_launch(const attention_call *call) {
  const device *on = call->memory->device;
  if (call->pass == PASS_BACKWARD && call->form == FORM_BATCHED)
    return covey_batched_attention_backward(on->context, &call->options, &call->batched,
                                            call->gradients, on->stream);
  if (call->form == FORM_BATCHED)
    return covey_batched_attention(on->context, &call->options, &call->batched, on->stream);
  if (call->pass == PASS_BACKWARD && call->form == FORM_PACKED)
    return covey_varlen_attention_backward(on->context, &call->options, &call->packed,
                                           call->gradients, on->stream);
  if (call->pass == PASS_BACKWARD)
    return covey_attention_backward(on->context, &call->options, call->problems, call->gradients,
                                    call->count, on->stream);
  if (call->form == FORM_PACKED)
    return covey_varlen_attention(on->context, &call->options, &call->packed, on->stream);
  return covey_attention(on->context, &call->options, call->problems, call->count, on->stream);
}
