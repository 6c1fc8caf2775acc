"""Attention on tensors of four dimensions. A plain call goes straight to the extension."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from covey import _native
from covey._attention import Causal, _asked_for
from covey._gemm import Matrix

if TYPE_CHECKING:
    import torch


@overload
def batched_attention(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    *,
    causal: Causal = ...,
    scale: float | None = ...,
    window: Sequence[int] = ...,
    softcap: float = ...,
    sinks: Matrix | None = ...,
    alibi_slopes: Matrix | None = ...,
    dropout: float = ...,
    bias: Matrix | None = ...,
    key_mask: Matrix | None = ...,
    return_lse: Literal[False] = ...,
    deterministic: bool = ...,
    heads_first: bool = ...,
) -> Matrix: ...
@overload
def batched_attention(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    *,
    causal: Causal = ...,
    scale: float | None = ...,
    window: Sequence[int] = ...,
    softcap: float = ...,
    sinks: Matrix | None = ...,
    alibi_slopes: Matrix | None = ...,
    dropout: float = ...,
    bias: Matrix | None = ...,
    key_mask: Matrix | None = ...,
    return_lse: Literal[True],
    deterministic: bool = ...,
    heads_first: bool = ...,
) -> tuple[Matrix, Matrix]: ...
@overload
def batched_attention(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    *,
    causal: Causal = ...,
    scale: float | None = ...,
    window: Sequence[int] = ...,
    softcap: float = ...,
    sinks: Matrix | None = ...,
    alibi_slopes: Matrix | None = ...,
    dropout: float = ...,
    bias: Matrix | None = ...,
    key_mask: Matrix | None = ...,
    return_lse: bool,
    deterministic: bool = ...,
    heads_first: bool = ...,
) -> Matrix | tuple[Matrix, Matrix]: ...
def batched_attention(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    *,
    causal: Causal = False,
    scale: float | None = None,
    window: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Matrix | None = None,
    alibi_slopes: Matrix | None = None,
    dropout: float = 0.0,
    bias: Matrix | None = None,
    key_mask: Matrix | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    heads_first: bool = False,
) -> Any:
    """`attention`, with its options and errors, on a batch of sequences of one length.

    Args:
        q, k, v: [batch, tokens, heads, dim] each, with any strides.
        alibi_slopes: [heads] or [batch, heads].
        bias: One tensor that broadcasts to [batch, heads, queries, keys].
        key_mask: Booleans, [batch, keys] or [1, keys]. False hides a key from all queries.
        heads_first: q, k, v and the result are [batch, heads, tokens, dim].

    The result's first three sides lie in memory in the order of q's strides.
    lse is [batch, heads, queries].
    """
    options = causal, scale, window, softcap, deterministic, dropout, heads_first, return_lse, False
    loaded_torch = sys.modules.get("torch")
    if loaded_torch is None or not loaded_torch.compiler.is_dynamo_compiling():
        result = _native.batched_attention(
            options, None, q, k, v, key_mask, bias, sinks, alibi_slopes, None
        )
        if result is not None:
            return result
    from covey.ops import _OPERATORS

    operands = q, k, v, key_mask, bias, sinks, alibi_slopes, None
    result = _OPERATORS["batched_attention"].dispatch(operands, options)
    return _asked_for(tuple(result) if isinstance(result, list) else result, return_lse)


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """torch.nn.functional's function of this name, on `batched_attention`.

    Args:
        query, key, value: [..., heads, tokens, dim] each, with any strides. The sides before the
            tokens may be missing, and broadcast.
        attn_mask: It broadcasts to [..., heads, queries, keys]. Among booleans, True attends.
            Floats, of query's dtype or float32, are added to the scores. It may also be one of
            torch.nn.attention.bias's causal masks.
        dropout_p: At least 0, and below 1.
        is_causal: Hide the keys after a query's own number. It combines with attn_mask.
        enable_gqa: Let key and value have fewer heads, by a whole factor.

    A query with nothing to attend to gets zeros.

    Raises:
        ValueError: A size, device or value is wrong.
        TypeError: A dtype or a kind of object is wrong.
    """
    loaded_torch = sys.modules.get("torch")
    is_eager = loaded_torch is None or not loaded_torch.compiler.is_dynamo_compiling()
    if is_eager and type(is_causal) is bool and type(dropout_p) is float and dropout_p == 0:
        options = is_causal and "top_left", scale, (-1, -1), 0.0, False, 0.0, True, False, False
        result = _native.scaled_dot_product_attention(
            options, None, query, key, value, None, attn_mask, None, None, None, enable_gqa
        )
        if result is not None:
            return result
    from covey.ops import _as_torch_does

    return _as_torch_does(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
