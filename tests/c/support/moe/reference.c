#include "support/moe/reference.h"

#include <stdlib.h>

#include "support/check.h"
#include "support/parallel.h"

typedef struct reference {
  const experts_call *call;
  arithmetic how;
  grid *expected;
  grid terms; /* For each row, what it adds to its token's row of `out` or `d_hidden`. */
} reference;

/* One expert's share of the work. Its grids have a row for each of the expert's choices. */
typedef struct share {
  const reference *all;
  const experts_call *call;
  const arithmetic *how;
  int64_t expert, first, count;
} share;

static bool quantizes_activations(const experts_call *call) {
  return call->options.quantize_activations && call->function < CALL_DOWN_BACKWARD;
}

/* Exact weights are small integers, which no dtype rounds. */
static grid load_quantized(const share *s, const quantized *x) {
  grid result = grid_create(x->rows, x->cols);
  double *values = must_allocate((size_t)x->cols, sizeof *values);
  covey_dtype rounded_to = quantizes_activations(s->call) ? COVEY_F32 : s->how->dtype;
  double roundoff = s->how->exact ? 0 : weight_roundoff(rounded_to);
  double least = facts_of(rounded_to)->smallest_normal;
  for (int64_t i = 0; i < x->rows; i++) {
    quantized_load_row(x, s->call->memory, (weight_place){s->expert, i, 0}, x->cols, values);
    for (int64_t j = 0; j < x->cols; j++)
      grid_row(result, i)[j] = (bounded){values[j], roundoff * (fabs(values[j]) + least)};
  }
  free(values);
  return result;
}

static grid load_matrix(const share *s, layer_role role) {
  const quantized *weights = &s->call->arrays[role].weights;
  if (weights->element) return load_quantized(s, weights);
  matrix x = array_matrix(&s->call->arrays[role], s->expert);
  grid result = grid_create(x.rows, x.cols);
  for (int64_t i = 0; i < x.rows; i++)
    for (int64_t j = 0; j < x.cols; j++)
      grid_row(result, i)[j].value = matrix_at(&x, s->call->memory, i, j);
  return result;
}

/* For each choice, the row of a matrix that has one for each token, choice or expert. */
static grid load_rows(const share *s, layer_role role) {
  const layer_array *array = &s->call->arrays[role];
  bool is_bias = role == GATE_UP_BIAS || role == DOWN_BIAS;
  grid result = grid_create(is_bias ? 1 : s->count, array->first.cols);
  for (int64_t i = 0; i < result.rows && !array->is_null; i++) {
    int64_t row = is_bias ? s->expert : s->first + i;
    if (role == HIDDEN || role == D_OUT) row = s->call->order[row] / s->call->sizes.top_k;
    for (int64_t j = 0; j < result.cols; j++)
      grid_row(result, i)[j].value = matrix_at(&array->first, s->call->memory, row, j);
  }
  return result;
}

static bounded weight_of(const share *s, int64_t i) {
  int64_t choice = s->call->order[s->first + i], top_k = s->call->sizes.top_k;
  const matrix *weights = &s->call->arrays[WEIGHTS].first;
  return (bounded){matrix_at(weights, s->call->memory, choice / top_k, choice % top_k), 0};
}

/* Frees x. */
static void store(grid to, int64_t first_row, grid x) {
  memcpy(grid_row(to, first_row), x.at, (size_t)(x.rows * x.cols) * sizeof *x.at);
  free(x.at);
}

static grid rounded(const share *s, grid x) {
  for (int64_t i = 0; i < x.rows * x.cols; i++) x.at[i] = bounded_round(s->how->dtype, x.at[i]);
  return x;
}

static grid maybe_rounded(const share *s, grid x) {
  for (int64_t i = 0; i < x.rows * x.cols; i++) x.at[i] = bounded_may_round(s->how, x.at[i]);
  return x;
}

static grid weighted(const share *s, grid x) {
  for (int64_t i = 0; i < x.rows; i++) {
    bounded weight = weight_of(s, i), *row = grid_row(x, i);
    for (int64_t j = 0; j < x.cols; j++) row[j] = bounded_times(s->how, weight, row[j]);
  }
  return x;
}

/* 128 products of integers up to 7 with weights of -1, 0 or 1 add up in 14 bits. */
static bool stays_exact(grid x) {
  for (int64_t i = 0; i < x.rows * x.cols; i++)
    if (fabs(x.at[i].value) > 7) return false;
  return grid_is_integral(x);
}

/* It overwrites x. */
static grid quantized_product(const share *s, grid x, grid w, const bounded *bias) {
  const device *on = s->call->memory->device;
  arithmetic how = *s->how;
  grid_quantize_rows(x);
  how.exact = how.exact && stays_exact(x);
  grid result = grid_product(&how, x, w, bias);
  if (!how.exact && on->memory != &host_memory) grid_allow_narrow_sums(result, x, w);
  return result;
}

/* x W' + bias. Frees x. */
static grid linear(const share *s, grid x, layer_role weights, layer_role bias) {
  grid w = load_matrix(s, weights), transposed = grid_transposed(w), b = load_rows(s, bias);
  grid result = quantizes_activations(s->call) ? quantized_product(s, x, transposed, b.at)
                                               : grid_product(s->how, x, transposed, b.at);
  free(x.at), free(w.at), free(transposed.at), free(b.at);
  return result;
}

/* x W. */
static grid through(const share *s, grid x, layer_role weights) {
  grid w = load_matrix(s, weights), result = grid_product(s->how, x, w, NULL);
  free(w.at);
  return result;
}

/* x' y: a sum over the expert's choices. */
static grid summed(const share *s, grid x, grid y) {
  grid transposed = grid_transposed(x), result = grid_product(s->how, transposed, y, NULL);
  free(transposed.at);
  return result;
}

static grid column_of_ones(const share *s) {
  grid ones = grid_create(s->count, 1);
  for (int64_t i = 0; i < s->count; i++) ones.at[i].value = 1;
  return ones;
}

static int64_t gate_column(const share *s, int64_t j) {
  return s->call->options.gating == COVEY_GATE_INTERLEAVED ? 2 * j : j;
}

static int64_t up_column(const share *s, int64_t j) {
  return s->call->options.gating == COVEY_GATE_INTERLEAVED ? 2 * j + 1 : s->call->sizes.width + j;
}

static grid activated(const share *s, grid p) {
  const covey_experts_options *options = &s->call->options;
  grid a = grid_create(s->count, s->call->sizes.width);
  for (int64_t i = 0; i < a.rows; i++) {
    for (int64_t j = 0; j < a.cols; j++) {
      const bounded *from = grid_row(p, i);
      bounded x = gate_factor(s->how, options, from[gate_column(s, j)]).value;
      if (options->gating != COVEY_GATE_NONE)
        x = bounded_times(s->how, x, up_factor(s->how, options, from[up_column(s, j)]).value);
      grid_row(a, i)[j] = x;
    }
  }
  return a;
}

static grid up(const share *s) { return linear(s, load_rows(s, HIDDEN), GATE_UP, GATE_UP_BIAS); }

/* Frees p. */
static void down(const share *s, grid p) {
  grid y = rounded(s, linear(s, rounded(s, activated(s, p)), DOWN, DOWN_BIAS));
  store(s->all->terms, s->first, weighted(s, y));
  free(p.at);
}

static void activation_backward(const share *s, grid p, grid d_a) {
  const covey_experts_options *options = &s->call->options;
  for (int64_t i = 0; i < s->count; i++) {
    const bounded *from = grid_row(p, i);
    bounded *to = grid_row(s->all->expected[D_PROJECTED], s->first + i);
    for (int64_t j = 0; j < d_a.cols; j++) {
      int64_t gate = gate_column(s, j), linear_part = up_column(s, j);
      bounded d = grid_row(d_a, i)[j];
      factor f = gate_factor(s->how, options, from[gate]);
      to[gate] = bounded_times(s->how, d, f.slope);
      if (options->gating == COVEY_GATE_NONE) continue;
      factor v = up_factor(s->how, options, from[linear_part]);
      to[gate] = bounded_times(s->how, to[gate], v.value);
      to[linear_part] = bounded_times(s->how, d, f.value);
      if (options->clamp) to[linear_part] = bounded_times(s->how, to[linear_part], v.slope);
    }
  }
}

/* d_down, transposed. Which factor takes the routing weight matters where that product is
 * subnormal. f16 gives it to d_out, as the header says. It may overwrite `a`. */
static grid down_gradient(const share *s, grid a, grid d_out) {
  if (s->how->dtype != COVEY_F16) return summed(s, maybe_rounded(s, weighted(s, a)), d_out);
  grid d_y = maybe_rounded(s, weighted(s, load_rows(s, D_OUT))), result = summed(s, a, d_y);
  free(d_y.at);
  return result;
}

/* The header does not say where a backward pass rounds. So each factor but an expert's weights may
 * be rounded, as may each product. */
static void down_backward(const share *s) {
  const grid *expected = s->all->expected;
  grid p = load_rows(s, PROJECTED), a = maybe_rounded(s, activated(s, p));
  grid d_out = maybe_rounded(s, load_rows(s, D_OUT)), bias = load_rows(s, DOWN_BIAS);
  grid d_a = maybe_rounded(s, through(s, d_out, DOWN));
  for (int64_t i = 0; i < s->count; i++) {
    bounded_sum sum = {0};
    for (int64_t j = 0; j < a.cols; j++)
      bounded_add(&sum, bounded_times(s->how, grid_row(d_a, i)[j], grid_row(a, i)[j]));
    for (int64_t j = 0; j < bias.cols && !s->call->arrays[DOWN_BIAS].is_null; j++)
      bounded_add(&sum, bounded_times(s->how, grid_row(d_out, i)[j], bias.at[j]));
    expected[D_WEIGHTS].at[s->call->order[s->first + i]] = bounded_total(s->how, sum);
  }
  activation_backward(s, p, weighted(s, d_a));

  grid weights = maybe_rounded(s, weighted(s, column_of_ones(s)));
  grid d_down = down_gradient(s, a, d_out);
  store(expected[D_DOWN], s->expert * d_out.cols, grid_transposed(d_down));
  store(expected[D_DOWN_BIAS], s->expert, summed(s, weights, d_out));
  free(p.at), free(a.at), free(d_out.at), free(bias.at), free(d_a.at);
  free(weights.at), free(d_down.at);
}

static void up_backward(const share *s) {
  const grid *expected = s->all->expected;
  grid d_p = load_rows(s, D_PROJECTED), x = load_rows(s, HIDDEN), ones = column_of_ones(s);
  store(s->all->terms, s->first, maybe_rounded(s, through(s, d_p, GATE_UP)));
  store(expected[D_GATE_UP], s->expert * d_p.cols, summed(s, d_p, x));
  store(expected[D_GATE_UP_BIAS], s->expert, summed(s, ones, d_p));
  free(d_p.at), free(x.at), free(ones.at);
}

static void compute_share(void *argument, int64_t expert) {
  const reference *all = argument;
  const experts_call *call = all->call;
  int64_t first = first_row_of(call, expert);
  const share s = {all, call, &all->how, expert, first, call->offsets[expert] - first};
  if (s.count == 0) return;
  switch (call->function) {
  case CALL_WHOLE: down(&s, rounded(&s, up(&s))); break;
  case CALL_UP: store(all->expected[PROJECTED], first, up(&s)); break;
  case CALL_FOR_TRAINING:
    store(all->expected[PROJECTED], first, up(&s));
    down(&s, rounded(&s, up(&s)));
    break;
  case CALL_DOWN: down(&s, load_rows(&s, PROJECTED)); break;
  case CALL_DOWN_BACKWARD: down_backward(&s); break;
  default: up_backward(&s);
  }
}

static void add_up_terms(const reference *all, grid to) {
  int64_t top_k = all->call->sizes.top_k;
  for (int64_t token = 0; token < to.rows; token++) {
    for (int64_t column = 0; column < to.cols; column++) {
      bounded_sum sum = {0};
      for (int64_t j = 0; j < top_k; j++)
        bounded_add(&sum, grid_row(all->terms, all->call->rows[token * top_k + j])[column]);
      grid_row(to, token)[column] = bounded_total(&all->how, sum);
    }
  }
}

static void spoil_rows(grid x, int64_t first, int64_t count) {
  for (int64_t i = first * x.cols; i < (first + count) * x.cols; i++) x.at[i].value = NAN;
}

/* A bad choice leaves its token in doubt in the forward pass, and all in the backward pass. With no
 * experts there are no offsets to carry that to the other choices. */
static void spoil(const reference *all) {
  const experts_call *call = all->call;
  const grid *expected = all->expected;
  bool spreads = call->function >= CALL_DOWN_BACKWARD && call->sizes.experts > 0;
  for (int64_t choice = 0; choice < choice_count(call); choice++) {
    if (!spreads && !is_bad_choice(call, choice)) continue;
    spoil_rows(all->terms, call->rows[choice], 1);
    if (call->function != CALL_DOWN_BACKWARD) continue;
    spoil_rows(expected[D_PROJECTED], call->rows[choice], 1);
    expected[D_WEIGHTS].at[choice].value = NAN;
  }
  const layer_role of_experts[] = {D_DOWN, D_DOWN_BIAS, D_GATE_UP, D_GATE_UP_BIAS};
  for (int64_t i = 0; i < COUNT_OF(of_experts); i++)
    spoil_rows(expected[of_experts[i]], 0, expected[of_experts[i]].rows);
}

void experts_reference(const experts_call *call, grid expected[ROLE_COUNT]) {
  for (layer_role role = 0; role < ROLE_COUNT; role++) {
    const layer_array *array = &call->arrays[role];
    if (experts_writes(call->function, role))
      expected[role] = grid_create(array->count * array->first.rows, array->first.cols);
  }
  covey_dtype dtype = call->options.dtype;
  bool tf32 = call->options.allow_tf32 && dtype == COVEY_F32 &&
              call->memory->device->backend == COVEY_BACKEND_CUDA;
  grid sums = expected[call->function == CALL_UP_BACKWARD ? D_HIDDEN : OUT];
  reference all = {call,
                   {dtype, dtype == COVEY_F64 ? 0x1p-52 : 0x1p-23, tf32, call->exact},
                   expected,
                   grid_create(choice_count(call), sums.cols)};
  parallel_for(call->sizes.experts, compute_share, &all);
  if (call->has_bad_choice) spoil(&all);
  if (quantizes_activations(call) && !grid_is_integral(all.terms)) all.how.exact = false;
  add_up_terms(&all, sums);
  free(all.terms.at);
}
