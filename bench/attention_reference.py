"""Attention of one sequence and one KV head in f64, and how far a fused kernel may lie from it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bench.attention_cases import AttentionCase
from bench.list_operands import DTYPES

# A kernel rounds each weight to the dtype. Those errors add as independent ones do, to about
# 0.2 eps times the root of the sum of the terms' squares, so this is many standard deviations.
WEIGHT_ROUNDINGS = 4
# The scores, exponentials and sums are f32, and their errors need not be independent.
F32_ROUNDINGS = 64


class Expected(NamedTuple):
    value: Tensor
    tolerance: Tensor


def seen_keys(case: AttentionCase, rows: Tensor, queries: int, keys: int) -> Tensor:
    """The causal mask of some rows of one sequence: [rows, keys], true where a key is seen."""
    behind = (rows + keys - queries)[:, None] - torch.arange(keys, device=rows.device)
    return (behind >= 0) & (behind < (case.window or keys))


def _weights(q: Tensor, k: Tensor, seen: Tensor | None) -> Tensor:
    scores = q @ k.T / math.sqrt(q.shape[-1])
    if seen is not None:
        scores.masked_fill_(~seen, -math.inf)
    return scores.softmax(-1).nan_to_num_(0.0)  # A query may see no key.


def _expected(case: AttentionCase, value: Tensor, squares: Tensor, terms: int) -> Expected:
    """`value` is a sum of `terms` terms, whose squares add up to `squares`."""
    output = torch.finfo(DTYPES[case.dtype])
    f32_error = F32_ROUNDINGS * torch.finfo(torch.float32).eps * math.sqrt(terms)
    spread = (WEIGHT_ROUNDINGS * output.eps + f32_error) * squares.sqrt()
    return Expected(value, output.eps * (value.abs() + output.tiny) + spread)


def output(case: AttentionCase, q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None) -> Expected:
    """q is [heads of the group, rows, dim]; k and v are [keys, dim]."""
    p = _weights(q, k, seen)
    return _expected(case, p @ v, p.square() @ v.square(), len(k))


def gradients(
    case: AttentionCase, q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, d_out: Tensor
) -> list[Expected]:
    """dQ, dK and dV, shaped as for `output`. q must hold all of the sequence's rows."""
    p = _weights(q, k, seen)
    p_squares = p.square()
    centred = d_out @ v.T - (d_out * (p @ v)).sum(-1, keepdim=True)
    d_scores = p * centred / math.sqrt(q.shape[-1])
    # Kernels take each row's centre from the rounded output, which has an error of its own.
    centre_squares = (d_out.square() * (p_squares @ v.square())).sum(-1, keepdim=True)
    d_squares = d_scores.square() + p_squares * (centre_squares / q.shape[-1])

    def over_queries(weights: Tensor, squares: Tensor, x: Tensor) -> Expected:
        weights, squares, x = weights.flatten(0, 1).T, squares.flatten(0, 1).T, x.flatten(0, 1)
        return _expected(case, weights @ x, squares @ x.square(), len(x))

    d_q = _expected(case, d_scores @ k, d_squares @ k.square(), len(k))
    return [d_q, over_queries(d_scores, d_squares, q), over_queries(p, p_squares, d_out)]
