#include "moe/lora.h"

static covey_status project(const covey_moe *moe, covey_adapter adapter, covey_projection p) {
  return adapter.factors.rank ? covey_project(moe, p) : COVEY_OK;
}

covey_status covey_shrink(const covey_moe *moe, covey_adapter adapter, covey_rows from) {
  return project(moe, adapter,
                 (covey_projection){.from = from,
                                    .weights = {.stack = adapter.factors.a},
                                    .to = moe->shrunk,
                                    .n = adapter.factors.rank,
                                    .k = adapter.k});
}

covey_status covey_expand(const covey_moe *moe, covey_adapter adapter, covey_output to) {
  return project(moe, adapter,
                 (covey_projection){.from = covey_rows_in(moe->shrunk),
                                    .weights = {.stack = adapter.factors.b},
                                    .to = to,
                                    .accumulates = true,
                                    .n = adapter.n,
                                    .k = adapter.factors.rank});
}

covey_status covey_expand_backward(const covey_moe *moe, covey_adapter adapter, covey_rows d_to) {
  return project(moe, adapter,
                 (covey_projection){.from = d_to,
                                    .weights = {.stack = adapter.factors.b},
                                    .is_backward = true,
                                    .to = moe->d_shrunk,
                                    .n = adapter.factors.rank,
                                    .k = adapter.n});
}

covey_status covey_shrink_backward(const covey_moe *moe, covey_adapter adapter, covey_output d_from,
                                   covey_dtype dtype) {
  return project(moe, adapter,
                 (covey_projection){.from = covey_rows_in(moe->d_shrunk),
                                    .weights = {.stack = adapter.factors.a},
                                    .is_backward = true,
                                    .to = d_from,
                                    .accumulates = true,
                                    .n = adapter.k,
                                    .k = adapter.factors.rank,
                                    .to_dtype = dtype});
}

covey_status covey_lora_backward(const covey_moe *moe, covey_adapter adapter, covey_rows d_to,
                                 covey_rows from) {
  const covey_lora_gradients wanted = adapter.gradients;
  const int64_t rank = adapter.factors.rank;
  if (wanted.d_a.data) {
    COVEY_TRY(covey_weight_gradient(moe, covey_rows_in(moe->d_shrunk), from, wanted.d_a, rank,
                                    adapter.k));
  }
  if (!wanted.d_b.data) return COVEY_OK;
  COVEY_TRY(covey_shrink(moe, adapter, from));
  return covey_weight_gradient(moe, d_to, covey_rows_in(moe->shrunk), wanted.d_b, adapter.n, rank);
}
