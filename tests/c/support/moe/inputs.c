/* The choices of an experts_call, and the values of its other inputs. */
#include "support/moe/call.h"
#include "support/parallel.h"

enum { STOCK_SIZE = 256 };

static char *choice_at(const experts_call *call, int64_t choice) {
  int64_t top_k = call->sizes.top_k;
  return call->memory->before +
         matrix_offset(&call->arrays[INDEX].first, call->memory, choice / top_k, choice % top_k);
}

void experts_set_choice(const experts_call *call, int64_t choice, int64_t expert) {
  /* The low half of a number comes first. */
  memcpy(choice_at(call, choice), &expert, (size_t)facts_of(call->arrays[INDEX].first.dtype)->size);
}

int64_t experts_choice(const experts_call *call, int64_t choice) {
  const void *at = choice_at(call, choice);
  return call->route.choices.type == COVEY_INT64 ? *(const int64_t *)at : *(const int32_t *)at;
}

void experts_sort(experts_call *call) {
  int64_t experts = call->sizes.experts;
  int32_t *next =
      call->offsets; /* Each expert's count, then its next row, and so at last its end. */
  memset(next, 0, (size_t)(experts + 1) * sizeof *next);
  call->has_bad_choice = false;
  for (int64_t choice = 0; choice < choice_count(call); choice++) {
    int64_t stated = experts_choice(call, choice);
    call->expert_of[choice] = (int32_t)(stated < 0 || stated > experts ? experts : stated);
    call->has_bad_choice |= is_bad_choice(call, choice);
    next[call->expert_of[choice]]++;
  }
  for (int32_t e = 0, start = 0; e <= experts; e++) {
    int32_t count = next[e];
    next[e] = start;
    start += count;
  }
  for (int32_t choice = 0; choice < choice_count(call); choice++) {
    call->rows[choice] = next[call->expert_of[choice]]++;
    call->order[call->rows[choice]] = choice;
  }
}

static bool is_idle(const experts_call *call, int64_t expert) {
  return call->offsets[expert] == first_row_of(call, expert);
}

static bool has_no_expert(const experts_call *call, int64_t token) {
  for (int64_t j = 0; j < call->sizes.top_k; j++)
    if (!is_skipped(call, token * call->sizes.top_k + j)) return false;
  return true;
}

static bool row_stays_nan(const experts_call *call, layer_role role, int64_t expert, int64_t i) {
  switch (role) {
  case HIDDEN:
  case D_OUT: return i == call->nan_token || has_no_expert(call, i);
  case GATE_UP:
  case DOWN: return is_idle(call, expert);
  case GATE_UP_BIAS:
  case DOWN_BIAS: return is_idle(call, i);
  case PROJECTED:
  case D_PROJECTED:
    return is_skipped(call, call->order[i]) ||
           call->order[i] / call->sizes.top_k == call->nan_token;
  default: return false;
  }
}

/* Projections spread over the range in which the activations differ, whatever the sizes. */
static double amplitude_of(const experts_call *call, layer_role role) {
  if (role == GATE_UP) return 4 / sqrt((double)call->sizes.hidden_size);
  if (role == DOWN) return 2 / sqrt((double)call->sizes.width);
  return role == PROJECTED ? 4 : 1;
}

static void fill_quantized(const experts_call *call, layer_role role) {
  quantized weights = call->arrays[role].weights;
  weights.values = call->exact ? WEIGHTS_UNITS : WEIGHTS_REALS;
  weights.amplitude = 2 * amplitude_of(call, role); /* Few weights come near it. */
  quantized_fill(&weights, call->memory);
  for (int64_t e = 0; e < weights.groups; e++)
    if (is_idle(call, e)) quantized_spoil_group(&weights, call->memory, e);
}

/* Many projections lie at a clamp's limits, and past them. */
static double stock_value(const experts_call *call, layer_role role, int index, double real) {
  if (role == PROJECTED && call->options.clamp) {
    if (index % 4 == 0) return copysign(call->options.limit, real);
    if (call->exact) return round(4 * real);
  }
  return call->exact ? index % 3 - 1 : real * amplitude_of(call, role);
}

/* With 7 as its largest magnitude, a block of small integers loses nothing to e4m3. Returns the
 * value that brings that about at a column, or 0 if any will do. */
static double value_for_exact_scale(const experts_call *call, layer_role role, int64_t col) {
  const covey_experts_options *options = &call->options;
  if (!call->exact || !options->quantize_activations || call->function >= CALL_DOWN_BACKWARD)
    return 0;
  if (role == HIDDEN) return col % 128 == 0 ? -7 : 0;
  if (role != PROJECTED || options->clamp) return 0;
  const bool is_mixed = options->gating == COVEY_GATE_INTERLEAVED;
  if ((is_mixed ? col / 2 : col % call->sizes.width) % 128) return 0;
  return (is_mixed ? col % 2 : col >= call->sizes.width) ? 1 : 7;
}

static void fill_array(void *argument, int64_t index) {
  const experts_call *call = argument;
  layer_role role = (layer_role)index;
  const layer_array *array = &call->arrays[role];
  if (role == INDEX || !experts_reads(call->function, role) || array->is_null ||
      array_elements(array) == 0)
    return;
  if (array->weights.element) {
    fill_quantized(call, role);
    return;
  }
  uint64_t stock[STOCK_SIZE] = {0};
  rng r = {rng_at(call->seed, role)};
  for (int i = 0; i < STOCK_SIZE; i++) {
    double real = (double)(rng_next(&r) >> 11) * 0x1p-52 - 1;
    element_store(array->first.dtype, &stock[i], stock_value(call, role, i, real));
  }
  size_t size = (size_t)facts_of(array->first.dtype)->size;
  for (int64_t e = 0; e < array->count; e++) {
    matrix x = array_matrix(array, e);
    for (int64_t i = 0; i < x.rows; i++) {
      if (row_stays_nan(call, role, e, i)) continue;
      for (int64_t j = 0; j < x.cols; j++) {
        if (role == WEIGHTS && is_skipped(call, i * x.cols + j)) continue;
        int64_t offset = matrix_offset(&x, call->memory, i, j);
        memcpy(call->memory->before + offset,
               &stock[rng_at(r.state, (uint64_t)offset) % STOCK_SIZE], size);
        const double needed = value_for_exact_scale(call, role, j);
        if (needed != 0) element_store(x.dtype, call->memory->before + offset, needed);
      }
    }
  }
}

void experts_fill(experts_call *call) {
  experts_sort(call);
  parallel_for(ROLE_COUNT, fill_array, call);
}
