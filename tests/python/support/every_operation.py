"""One small call of each public operation, for tests of what all operators share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import covey
from covey import compat


class Sample(NamedTuple):
    """`call` takes `floats` and then `integers`, and gives one tensor."""

    call: Callable[..., Tensor]
    floats: tuple[Tensor, ...]
    integers: tuple[Tensor, ...]
    flops: int
    backward_flops: int | None  # With a gradient for every float. None if there is no such pass.


def _flat(tensors):
    return torch.cat([x.flatten() for x in tensors])


def _gemm(a, b, c, bias):
    return _flat(covey.gemm([a, b], [b, b.mT], [c, None], 0.5, 2.0, bias=[bias, None]))


def _attention(q, k, v, bias=None, sinks=None):
    options = {} if bias is None else {"bias": [bias, None], "sinks": sinks}
    return _flat(covey.attention([q, q[:2]], [k, k[:3]], [v, v[:3]], causal=True, **options))


def _varlen(q, k, v, cu_q, cu_k, sinks=None):
    return _flat(covey.varlen_attention(q, k, v, cu_q, cu_k, sinks=sinks, return_lse=True))


def _experts(hidden, weights, gate_up, down, index, **options):
    return covey.experts(hidden, index, weights, gate_up, down, **options)


def _adapted(hidden, weights, gate_up, down, up_a, up_b, down_a, down_b, index):
    adapters = {"gate_up_lora": (up_a, up_b), "down_lora": (down_a, down_b)}
    return _experts(hidden, weights, gate_up, down, index, **adapters)


def _lora(x, a, b, index):
    return covey.lora(x, index, a, b, scale=0.5)


def _lora_in_place(x, a, b, weight, index):
    return covey.lora(x, index, a, b, out=x * weight * a.sum() * b.sum())


def _paged(q, k, v, cu_q, lengths, table):
    return covey.varlen_attention(q, k, v, cu_q, None, seqused_k=lengths, page_table=table)


def _on_cache(q, k_cache, v_cache, lengths):
    return compat.flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens=lengths)


def _routed(x, weight, index):
    offsets, order, _ = covey.route(index, 3)
    return covey.grouped_mm(x[order.long()], weight, offsets)


def _quantized(x, weight, offs):
    weights = covey.quantize(weight, "e2m1", (1, 32), scale_dtype=torch.float8_e8m0fnu)
    x = x.bfloat16()
    both = covey.grouped_mm(x, weights.mT, offs), *covey.gemm([x], [weights[0].mT])
    return _flat(both).double()


def _with_bias(a, b, bias, offs=None):
    return covey.grouped_mm(a, b, offs, bias)


_OFFS, _CU_Q, _CU_K = [2, 2, 5], [0, 1, 4], [0, 2, 7]
_INDEX = [[0, 2], [1, 0], [2, -1], [2, 1]]
_LAYER = (4, 6), (4, 2), (3, 10, 6), (3, 6, 5)
_FACTORS = (3, 2, 6), (3, 10, 2), (3, 2, 5), (3, 6, 2)
_HEADS = (4, 2, 8), (7, 1, 8), (7, 1, 16)
_BATCH = (3, 2, 4, 8), (3, 2, 5, 8), (3, 2, 5, 16)
_SCORE, _SCORE_BACK = 8 + 16, 3 * 8 + 2 * 16

# The call, its floats' shapes, its integers, and the multiply-adds of each pass.
_OPERATIONS = {
    "gemm": (_gemm, [(3, 4), (4, 5), (3, 5), (5,)], [], 60 + 80, 2 * 140),
    "cut rows": (_with_bias, [(6, 4), (3, 4, 5), (3, 5)], [_OFFS], 120, 2 * 120 + 30),
    "cut columns": (covey.grouped_mm, [(3, 2, 4), (4, 6)], [_OFFS], 48, 96),
    "cut depth": (covey.grouped_mm, [(2, 6), (6, 4)], [_OFFS], 48, 96),
    "uniform": (_with_bias, [(3, 2, 4), (3, 4, 5), (3, 2, 5)], [], 120, 240),
    "route": (_routed, [(5, 4), (3, 4, 2)], [[2, 0, 1, 0, 2]], 40, 80),
    "quantized": (_quantized, [(6, 32), (3, 4, 32)], [_OFFS], 2 * 768, 2 * 768),
    "experts": (_experts, _LAYER, [_INDEX], 8 * 90, 2 * 8 * 90),
    "experts around a function": (
        lambda *x: _experts(*x, activation=lambda p: p[:, :5].tanh() * p[:, 5:]),
        _LAYER,
        [_INDEX],
        8 * 90,
        2 * 8 * 90,
    ),
    "experts with adapters": (_adapted, _LAYER + _FACTORS, [_INDEX], 8 * 144, 2 * 8 * 144),
    "lora": (_lora, [(4, 6), (3, 2, 6), (3, 5, 2)], [[2, -1, 0, 2]], 8 * 11, 8 * (18 + 10)),
    "lora in place": (
        _lora_in_place,
        [(4, 6), (3, 2, 6), (3, 6, 2), (6,)],
        [[2, -1, 0, 2]],
        8 * 12,
        8 * (18 + 12),
    ),
    "attention": (_attention, _HEADS, [], 68 * _SCORE, 68 * _SCORE_BACK),
    "scored attention": (_attention, [*_HEADS, (2, 4, 7), (2,)], [], 68 * _SCORE, 68 * _SCORE_BACK),
    "varlen": (_varlen, _HEADS, [_CU_Q, _CU_K], 34 * _SCORE, 34 * _SCORE_BACK),
    "scored varlen": (
        lambda q, k, v, sinks, *cu: _varlen(q, k, v, *cu, sinks),
        [*_HEADS, (2,)],
        [_CU_Q, _CU_K],
        34 * _SCORE,
        34 * _SCORE_BACK,
    ),
    "sdpa": (covey.scaled_dot_product_attention, _BATCH, [], 120 * _SCORE, 120 * _SCORE_BACK),
    "sdpa with a bias": (
        covey.scaled_dot_product_attention,
        [*_BATCH, (2, 4, 5)],
        [],
        120 * _SCORE,
        120 * _SCORE_BACK,
    ),
    "paged": (
        _paged,
        [(4, 2, 8), (4, 3, 1, 8), (4, 3, 1, 16)],
        [_CU_Q, [2, 5], [[3, 0], [1, 2]]],
        34 * _SCORE,
        None,
    ),
    "cache": (_on_cache, [(2, 1, 2, 8), (2, 6, 1, 8), (2, 6, 1, 16)], [[2, 5]], 14 * _SCORE, None),
}
NAMES = list(_OPERATIONS)
DIFFERENTIABLE = [name for name, row in _OPERATIONS.items() if row[-1] is not None]


def draw(name, device):
    call, shapes, integers, forward, backward = _OPERATIONS[name]
    return Sample(
        call,
        tuple(torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes),
        tuple(torch.tensor(x, dtype=torch.int32, device=device) for x in integers),
        2 * forward,
        backward and 2 * backward,
    )
