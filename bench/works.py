"""Kinds of work on random data, each as covey's call and as torch's."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import covey
from bench.harness.checking import DTYPES
from bench.harness.comparing import Call, Work


def _draw(dtype: str, *shape: int, transposed: bool = False) -> Tensor:
    if transposed:
        return _draw(dtype, *shape[:-2], shape[-1], shape[-2]).mT
    return torch.randn(*shape, dtype=DTYPES[dtype.replace("tf32", "f32")])


def _loop(A: Sequence[Tensor], B: Sequence[Tensor]) -> list[Tensor]:
    return [a @ b for a, b in zip(A, B, strict=True)]


def _in_f64(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().double() for x in tensors]


def listed(count: int, m: int, n: int, k: int, dtype: str, layout: str) -> Work:
    A = [_draw(dtype, m, k, transposed=layout[0] == "t") for _ in range(count)]
    B = [_draw(dtype, k, n, transposed=layout[1] == "t") for _ in range(count)]
    exact = _loop(_in_f64(A), _in_f64(B))
    return Work(partial(covey.gemm, A, B), {"mm": partial(_loop, A, B)}, exact)


def trained(count: int, m: int, n: int, k: int, dtype: str) -> Work:
    """Linear layers, forward and backward."""
    X, W, bias, dY = (
        [_draw(dtype, *shape) for _ in range(count)] for shape in ((m, k), (k, n), (n,), (m, n))
    )

    def step(forward: Any, operands: Sequence[list[Tensor]], incoming: list[Tensor]) -> Any:
        leaves = [x.requires_grad_() for members in operands for x in members]
        return torch.autograd.grad(forward(*operands), leaves, incoming)

    def by_torch(X: list[Tensor], W: list[Tensor], bias: list[Tensor]) -> list[Tensor]:
        return list(map(torch.addmm, bias, X, W))

    def by_covey(X: list[Tensor], W: list[Tensor], bias: list[Tensor]) -> list[Tensor]:
        return covey.gemm(X, W, bias=bias)

    operands = X, W, bias
    exact = step(by_torch, [_in_f64(members) for members in operands], _in_f64(dY))
    peers: dict[str, Call] = {"addmm": partial(step, by_torch, operands, dY)}
    return Work(partial(step, by_covey, operands, dY), peers, exact, can_capture=False)


def batched(count: int, m: int, n: int, k: int, dtype: str, layout: str) -> Work:
    a = _draw(dtype, count, m, k, transposed=layout[0] == "t")
    b = _draw(dtype, count, k, n, transposed=layout[1] == "t")
    peers: dict[str, Call] = {"bmm": lambda: [a @ b]}
    return Work(lambda: [covey.grouped_mm(a, b)], peers, [torch.matmul(*_in_f64([a, b]))])


def _offsets(groups: int, rows: int, falloff: float) -> tuple[Tensor, list[slice]]:
    """Group g's share of the rows goes as g to the power of -falloff."""
    shares = torch.arange(1, groups + 1, dtype=torch.float64) ** -falloff
    offs = (shares.cumsum(0) / shares.sum() * rows / 8).round().int() * 8
    return offs, [slice(*span) for span in itertools.pairwise([0, *offs.tolist()])]


def _ragged_work(a: Tensor, b: Tensor, offs: Tensor, A: list[Tensor], B: list[Tensor]) -> Work:
    """`A` and `B` are the groups of `a` and `b`."""
    peers: dict[str, Call] = {"mm": partial(_loop, A, B)}
    if a.dtype == torch.bfloat16 and all(side % 8 == 0 for side in (*a.shape, *b.shape[-2:])):
        peers["_grouped_mm"] = lambda: [torch._grouped_mm(a, b, offs)]
    return Work(lambda: [covey.grouped_mm(a, b, offs)], peers, _loop(_in_f64(A), _in_f64(B)))


def ragged(groups: int, rows: int, n: int, k: int, dtype: str, layout: str, falloff: float) -> Work:
    offs, spans = _offsets(groups, rows, falloff)
    a = _draw(dtype, rows, k, transposed=layout[0] == "t")
    b = _draw(dtype, groups, k, n, transposed=layout[1] == "t")
    return _ragged_work(a, b, offs, [a[span] for span in spans], list(b))


def weight_gradient(groups: int, rows: int, n: int, k: int, dtype: str, falloff: float) -> Work:
    offs, spans = _offsets(groups, rows, falloff)
    dy, x = _draw(dtype, n, rows, transposed=True), _draw(dtype, rows, k)
    return _ragged_work(dy, x, offs, [dy[:, span] for span in spans], [x[span] for span in spans])


def tiny_groups(groups: int, m: int, n: int, k: int, dtype: str) -> Work:
    """Equal groups, which only torch knows to be so."""
    a, b = _draw(dtype, groups, m, k), _draw(dtype, groups, k, n)
    offs = torch.arange(1, groups + 1, dtype=torch.int32) * m
    peers: dict[str, Call] = {"bmm": lambda: [a @ b]}
    exact = a.double() @ b.double()
    return Work(lambda: [covey.grouped_mm(a.flatten(0, 1), b, offs)], peers, [exact])


def attended(
    batch: int, heads: int, queries: int, keys: int, dim: int, dtype: str, mask: str
) -> Work:
    q, k, v = (_draw(dtype, batch, heads, length, dim) for length in (queries, keys, keys))

    def by(attention: Callable[..., Tensor], *operands: Tensor) -> list[Tensor]:
        return [attention(*operands, is_causal=mask == "causal")]

    by_torch = partial(by, torch.nn.functional.scaled_dot_product_attention)
    peers: dict[str, Call] = {"scaled_dot_product_attention": partial(by_torch, q, k, v)}
    by_covey = partial(by, covey.scaled_dot_product_attention, q, k, v)
    return Work(by_covey, peers, by_torch(*_in_f64([q, k, v])))


def layered(experts: int, tokens: int, top_k: int, hidden: int, width: int, dtype: str) -> Work:
    """A gated expert layer. torch's loop over the experts is told each one's tokens beforehand."""
    x = _draw(dtype, tokens, hidden)
    gate_up = _draw(dtype, experts, 2 * width, hidden) / hidden**0.5
    down = _draw(dtype, experts, hidden, width) / width**0.5
    weights, index = _draw(dtype, tokens, experts).softmax(1).topk(top_k)
    choices = [torch.where(index == expert) for expert in range(experts)]

    def by_torch(x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> list[Tensor]:
        y = torch.zeros_like(x)
        for expert, (token, place) in enumerate(choices):
            gate, up = (x[token] @ gate_up[expert].T).chunk(2, 1)
            part = (torch.nn.functional.silu(gate) * up) @ down[expert].T
            y.index_add_(0, token, part * weights[token, place, None])
        return [y]

    operands = x, weights, gate_up, down
    peers: dict[str, Call] = {"mm": partial(by_torch, *operands)}
    exact = by_torch(*_in_f64(operands))
    return Work(lambda: [covey.experts(x, index, weights, gate_up, down)], peers, exact)
