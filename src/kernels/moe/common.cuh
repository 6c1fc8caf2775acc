/* What the moe kernels share: access to rows and routing weights, and the choice of activation. */
#pragma once

#include "kernels/common/element.cuh"
#include "kernels/common/offsets.cuh"
#include "kernels/common/second_level.cuh"
#include "moe/activation.h"
#include "moe/schedule.h"

template <class Element>
constexpr int ALIGNED_RUN = COVEY_RUN_BYTES / sizeof(Element);

/* Neighbouring elements of a row, which a thread moves at once. */
template <class Element, int RUN>
struct alignas(sizeof(Element) * RUN) Run {
  using Bits = cuda::std::conditional_t<RUN == 1, Element, uint4>;
  Element elements[RUN];

  static DEVICE Run load(covey_input matrix, int64_t row, int64_t col) {
    const Bits bits = *reinterpret_cast<const Bits *>(address(matrix, row, col));
    Run run;
    memcpy(&run, &bits, sizeof bits);
    return run;
  }

  static DEVICE Run rounded(const Accumulator<Element> *values) {
    Run run;
#pragma unroll
    for (int at = 0; at < RUN; ++at) run.elements[at] = Element(values[at]);
    return run;
  }

  DEVICE void store(covey_output matrix, int64_t row, int64_t col) const {
    Bits bits;
    memcpy(&bits, this, sizeof bits);
    *reinterpret_cast<Bits *>(const_cast<Element *>(address(covey_input_of(matrix), row, col))) =
        bits;
  }

  DEVICE Accumulator<Element> operator[](int at) const {
    return Accumulator<Element>(elements[at]);
  }

private:
  static DEVICE const Element *address(covey_input matrix, int64_t row, int64_t col) {
    return in_global_memory(static_cast<const Element *>(matrix.data)) + row * matrix.row_stride +
           (RUN == 1 ? col * matrix.col_stride : col);
  }
};

template <class Element>
DEVICE Accumulator<Element> load_one(covey_input matrix, int64_t row, int64_t col) {
  return Run<Element, 1>::load(matrix, row, col)[0];
}

template <class Element, class Value>
DEVICE void store_one(covey_output matrix, int64_t row, int64_t col, Value value) {
  Run<Element, 1>{{Element(value)}}.store(matrix, row, col);
}

/* Routing weights have a dtype of their own. Without any, all are 1. */
template <class Value>
DEVICE Value load_weight(covey_input weights, covey_dtype dtype, int64_t token, int64_t nth) {
  if (!weights.data) return 1;
  return with_element_mostly_f32(dtype, [&](auto element) {
    return static_cast<Value>(load_one<decltype(element)>(weights, token, nth));
  });
}

template <class Value>
DEVICE void store_weight(covey_output weights, covey_dtype dtype, int64_t token, int64_t nth,
                         Value value) {
  with_element(dtype,
               [&](auto element) { store_one<decltype(element)>(weights, token, nth, value); });
}

/* Whether a choice that is not live gives NaN instead of 0. */
DEVICE bool is_in_doubt(const covey_route_problem &route, int64_t token, int64_t nth) {
  return covey_live_rows(&route) == COVEY_SPOILED_OFFSET ||
         covey_is_bad_choice(&route.choices, covey_chosen(&route.choices, token, nth));
}

/* Over each LANES neighbours, in a fixed order. Every lane gets its sum. */
template <int LANES = 32, class Value>
DEVICE Value warp_sum(Value value) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

/* Among all of the launch's. */
DEVICE int64_t warp_number() { return int64_t{blockIdx.x} * COVEY_STEP_WARPS + warp_index(); }

/* Calls `work` with the activation as a constant, so that its unrolled loops hold no choice. */
template <class Work>
DEVICE void with_activation(covey_activation activation, Work work) {
  switch (activation) {
  case COVEY_SILU: work(COVEY_SILU); break;
  case COVEY_GELU: work(COVEY_GELU); break;
  case COVEY_GELU_TANH: work(COVEY_GELU_TANH); break;
  case COVEY_RELU: work(COVEY_RELU); break;
  default: work(COVEY_IDENTITY); break;
  }
}

/* The same with a clamp, of which a layer that has none then has no code. */
template <class Work>
DEVICE void with_gate(const covey_gate &gate, Work work) {
  const auto as = [&](covey_clamp kind) { return covey_gate_clamp{kind, gate.clamp.limit}; };
  if (gate.clamp.kind == COVEY_CLAMP_GPT_OSS) {
    work(COVEY_SILU, as(COVEY_CLAMP_GPT_OSS));
  } else if (gate.clamp.kind == COVEY_CLAMP_NONE) {
    with_activation(gate.activation,
                    [&](auto activation) { work(activation, as(COVEY_CLAMP_NONE)); });
  } else {
    const covey_clamp kind =
        gate.clamp.kind == COVEY_CLAMP_AFTER ? COVEY_CLAMP_AFTER : COVEY_CLAMP_BEFORE;
    with_activation(gate.activation, [&](auto activation) { work(activation, as(kind)); });
  }
}

template <class Real>
DEVICE Real activate_gated(covey_activation activation, covey_gate_clamp clamp, Real gate,
                           Real up) {
  const auto limit = static_cast<Real>(clamp.limit);
  return covey_gate_factor(activation, clamp.kind, limit, gate).value *
         covey_up_factor(clamp.kind, limit, up).value;
}

/* The same, and from that activation's gradient, `gate` and `up` become their own. */
template <class Real>
DEVICE Real differentiate_gated(covey_activation activation, covey_gate_clamp clamp,
                                Real d_activated, Real &gate, Real &up) {
  const auto limit = static_cast<Real>(clamp.limit);
  const auto of_gate = covey_gate_factor(activation, clamp.kind, limit, gate);
  const auto of_up = covey_up_factor(clamp.kind, limit, up);
  gate = d_activated * (of_gate.slope * of_up.value);
  up = d_activated * (of_gate.value * of_up.slope);
  return of_gate.value * of_up.value;
}
