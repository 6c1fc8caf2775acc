"""Attention on torch tensors, in the form that eager calls and the operators share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from covey import _native


class Options(NamedTuple):
    """The operators' arguments after their tensors."""

    causal: str | None  # "bottom_right" or "top_left"
    scale: float | None
    window_left: int
    window_right: int
    softcap: float
    deterministic: bool


def leading_values(options: Sequence[Any], return_lse: bool, out: Any) -> tuple[Any, ...]:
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


# These four take their operators' arguments, and run unseen by torch.
def compute_list(Q: Any, K: Any, V: Any, *options: Any, share_storage: bool = False) -> Any:
    return _native.compute_attention(*leading_values(options, True, None), Q, K, V, share_storage)


def compute_packed(*arguments: Any) -> Any:
    return _native.compute_varlen(*leading_values(arguments[6:], True, None), *arguments[:6])


def list_gradients(*arguments: Any) -> tuple[list[Tensor], ...]:
    Q, K, V, out, lse, d_out, d_lse = arguments[:7]
    leading = leading_values(arguments[7:], True, out)
    return _native.attention_gradients(*leading, Q, K, V, False, lse, d_out, d_lse)


def packed_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    out, lse, d_out, d_lse = arguments[6:10]
    leading = leading_values(arguments[10:], True, out)
    return _native.varlen_gradients(*leading, *arguments[:6], lse, d_out, d_lse)
