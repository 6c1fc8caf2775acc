#include "support/any/call.h"

#include <stdlib.h>
#include <string.h>

#include "support/check.h"
#include "support/rng.h"

const char *operation_name(operation which) {
  static const char *const names[OPERATION_COUNT] = {"list",         "plan",
                                                     "table",        "ragged",
                                                     "attention",    "attention backward",
                                                     "packed",       "packed backward",
                                                     "batched",      "batched backward",
                                                     "route",        "experts",
                                                     "up",           "down",
                                                     "for training", "down backward",
                                                     "up backward",  "LoRA",
                                                     "LoRA backward"};
  return names[which];
}

void *any_call_allocate(any_call *call, size_t bytes, bool is_output) {
  any_block *block = must_allocate(1, sizeof *block);
  *block = (any_block){call->blocks, must_allocate(bytes, 1), bytes, is_output};
  call->blocks = block;
  return block->data;
}

void *any_call_keep(any_call *call, const void *value, size_t bytes) {
  return memcpy(any_call_allocate(call, bytes, false), value, bytes);
}

uint64_t any_call_digest(const any_call *call, bool outputs) {
  uint64_t digest = 0;
  for (const any_block *block = call->blocks; block; block = block->next) {
    if (block->is_output != outputs) continue;
    size_t at = 0;
    for (uint64_t word; at + sizeof word <= block->bytes; at += sizeof word) {
      memcpy(&word, block->data + at, sizeof word);
      digest = rng_at(digest, word);
    }
    while (at < block->bytes) digest = rng_at(digest, block->data[at++]);
  }
  return digest;
}

/* The run comes last, so that a failure always leaves the outputs alone. */
static covey_status use_plan(covey_context *context, const any_call *call) {
  covey_plan *plan = NULL;
  covey_status status =
      covey_plan_create(context, call->options, call->problems, call->count, NULL, &plan);
  if (!CHECK((status == COVEY_OK) == (plan != NULL)) || !plan) return status;
  const char **names = (const char **)must_allocate((size_t)call->count, sizeof *names);
  status = call->rebound_a || call->rebound_b
               ? covey_plan_rebind_quantized(plan, call->rebound, call->rebound_a, call->rebound_b,
                                             call->count, NULL)
               : covey_plan_rebind(plan, call->rebound, call->count, NULL);
  CHECK(covey_plan_explain(plan, names, call->count) == COVEY_OK);
  for (int64_t index = 0; index < call->count; index++) CHECK(names[index] && names[index][0]);
  if (status == COVEY_OK) status = covey_plan_run(plan, NULL);
  covey_plan_destroy(plan);
  free((void *)names);
  return status;
}

covey_status any_call_run(covey_context *context, const any_call *call) {
  const void *o = call->options, *p = call->problems, *g = call->gradients;
  switch (call->operation) {
  case ANY_LIST: return covey_gemm(context, o, p, call->count, NULL);
  case ANY_PLAN: return use_plan(context, call);
  case ANY_TABLE:
    return covey_gemm_table(context, o, p, call->count, call->table_count.data,
                            call->table_count.type, NULL);
  case ANY_RAGGED: return covey_gemm_ragged(context, o, p, NULL);
  case ANY_ATTENTION: return covey_attention(context, o, p, call->count, NULL);
  case ANY_ATTENTION_BACKWARD: return covey_attention_backward(context, o, p, g, call->count, NULL);
  case ANY_PACKED: return covey_varlen_attention(context, o, p, NULL);
  case ANY_PACKED_BACKWARD: return covey_varlen_attention_backward(context, o, p, g, NULL);
  case ANY_BATCHED: return covey_batched_attention(context, o, p, NULL);
  case ANY_BATCHED_BACKWARD: return covey_batched_attention_backward(context, o, p, g, NULL);
  case ANY_ROUTE: return covey_route(context, p, NULL);
  case ANY_EXPERTS: return covey_experts(context, o, p, NULL);
  case ANY_UP: return covey_experts_up(context, o, p, NULL);
  case ANY_DOWN: return covey_experts_down(context, o, p, NULL);
  case ANY_FOR_TRAINING: return covey_experts_for_training(context, o, p, NULL);
  case ANY_DOWN_BACKWARD: return covey_experts_down_backward(context, o, p, g, NULL);
  case ANY_LORA: return covey_apply_lora(context, o, p, NULL);
  case ANY_LORA_BACKWARD: return covey_apply_lora_backward(context, o, p, g, NULL);
  default: return covey_experts_up_backward(context, o, p, g, NULL);
  }
}

bool any_call_explain(const covey_context *context, const any_call *call, const char **names,
                      covey_status *status) {
  const void *o = call->options, *p = call->problems;
  int32_t parts = 0;
  switch (call->operation) {
  case ANY_LIST: *status = covey_gemm_explain(context, o, p, call->count, names); break;
  case ANY_RAGGED: *status = covey_gemm_ragged_explain(context, o, p, names, &parts); break;
  case ANY_ATTENTION: *status = covey_attention_explain(context, o, p, call->count, names); break;
  case ANY_ATTENTION_BACKWARD:
    *status = covey_attention_backward_explain(context, o, p, call->gradients, call->count, names);
    break;
  case ANY_PACKED: *status = covey_varlen_attention_explain(context, o, p, names, &parts); break;
  case ANY_BATCHED:
    *status = covey_batched_attention_explain(context, o, p, NULL, names, &parts);
    break;
  case ANY_BATCHED_BACKWARD:
    if (!call->gradients) return false; /* That would explain the forward pass. */
    *status = covey_batched_attention_explain(context, o, p, call->gradients, names, &parts);
    break;
  case ANY_EXPERTS: *status = covey_experts_explain(context, o, p, names); break;
  case ANY_LORA: *status = covey_apply_lora_explain(context, o, p, names); break;
  default: return false;
  }
  return true;
}

void any_call_free(any_call *call) {
  while (call->blocks) {
    any_block *block = call->blocks;
    call->blocks = block->next;
    free(block->data);
    free(block);
  }
}
