"""Attention on torch tensors, in the form that eager calls and the operators share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Options(NamedTuple):
    """The operators' arguments after their tensors."""

    causal: str | None  # "bottom_right" or "top_left"
    scale: float | None
    window_left: int
    window_right: int
    softcap: float
    deterministic: bool


def leading_values(options: Options, return_lse: bool, out: Any) -> tuple[Any, ...]:
    """What the extension takes before the operands."""
    causal, scale, left, right, softcap, deterministic = options
    mask = False if causal is None else causal
    return mask, scale, (left, right), softcap, return_lse, deterministic, out


def named_members(lists: Sequence[Any], out: Any) -> list[tuple[str, Any]]:
    Q, K, V = lists
    named = {"Q": Q, "K": K, "V": V, "out": out or ()}
    return [(f"{name}[{i}]", x) for name, members in named.items() for i, x in enumerate(members)]


def named_packed(operands: Sequence[Any], out: Any) -> list[tuple[str, Any]]:
    q, k, v, cu_q, cu_k, seqused_k = operands
    optional = [pair for pair in (("seqused_k", seqused_k), ("out", out)) if pair[1] is not None]
    return [("q", q), ("k", k), ("v", v), ("cu_q", cu_q), ("cu_k", cu_k), *optional]


def refuse_gradients(named: Sequence[tuple[str, Any]]) -> None:
    if not torch.is_grad_enabled():
        return
    for name, tensor in named:
        if tensor is not None and tensor.requires_grad:
            raise NotImplementedError(
                f"{name} requires a gradient, but covey's attention has no backward pass; "
                "detach it, or call under torch.no_grad()"
            )
