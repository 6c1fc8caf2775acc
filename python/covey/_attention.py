"""Attention over sequences of different lengths. A plain call goes straight to the extension."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, Literal, overload

from covey import _native
from covey._gemm import Matrix

Causal = bool | Literal["bottom_right", "top_left"]

# Each function's options travel as one tuple, which _torch/attention/options.py describes.


@overload
def attention(
    Q: Sequence[Matrix],
    K: Sequence[Matrix],
    V: Sequence[Matrix],
    *,
    causal: Causal = ...,
    scale: float | None = ...,
    window: Sequence[int] = ...,
    softcap: float = ...,
    sinks: Matrix | None = ...,
    alibi_slopes: Matrix | None = ...,
    dropout: float = ...,
    bias: Sequence[Matrix | None] | None = ...,
    return_lse: Literal[False] = ...,
    deterministic: bool = ...,
    out: Sequence[Matrix] | None = ...,
    share_storage: bool = ...,
) -> list[Matrix]: ...
@overload
def attention(
    Q: Sequence[Matrix],
    K: Sequence[Matrix],
    V: Sequence[Matrix],
    *,
    causal: Causal = ...,
    scale: float | None = ...,
    window: Sequence[int] = ...,
    softcap: float = ...,
    sinks: Matrix | None = ...,
    alibi_slopes: Matrix | None = ...,
    dropout: float = ...,
    bias: Sequence[Matrix | None] | None = ...,
    return_lse: Literal[True],
    deterministic: bool = ...,
    out: Sequence[Matrix] | None = ...,
    share_storage: bool = ...,
) -> tuple[list[Matrix], list[Matrix]]: ...
@overload
def attention(
    Q: Sequence[Matrix],
    K: Sequence[Matrix],
    V: Sequence[Matrix],
    *,
    causal: Causal = ...,
    scale: float | None = ...,
    window: Sequence[int] = ...,
    softcap: float = ...,
    sinks: Matrix | None = ...,
    alibi_slopes: Matrix | None = ...,
    dropout: float = ...,
    bias: Sequence[Matrix | None] | None = ...,
    return_lse: bool,
    deterministic: bool = ...,
    out: Sequence[Matrix] | None = ...,
    share_storage: bool = ...,
) -> list[Matrix] | tuple[list[Matrix], list[Matrix]]: ...
def attention(
    Q: Sequence[Matrix],
    K: Sequence[Matrix],
    V: Sequence[Matrix],
    *,
    causal: Causal = False,
    scale: float | None = None,
    window: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Matrix | None = None,
    alibi_slopes: Matrix | None = None,
    dropout: float = 0.0,
    bias: Sequence[Matrix | None] | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    out: Sequence[Matrix] | None = None,
    share_storage: bool = False,
) -> Any:
    """Return softmax(scale * q @ k.T) @ v for each head of each member of the lists.

    Args:
        Q, K, V: Lists or tuples of [queries, heads, dim], [keys, kv_heads, dim] and
            [keys, kv_heads, v_dim] tensors of one dtype on one device, with any strides; or of
            NumPy arrays. kv_heads divides heads, and dims are at most 512.
        causal: Hide the keys after a query's place. True, or "bottom_right", puts the last query
            at the last key; "top_left" puts the first at the first.
        scale: Defaults to 1 / sqrt(dim).
        window: How many keys a query sees before and after its place; -1 for all.
        softcap: If above 0, a scaled score s becomes softcap * tanh(s / softcap).
        sinks: [heads]. One more logit in each softmax of that head, with no value.
        alibi_slopes: [heads] or [len(Q), heads]. A score loses its slope times the distance from
            the query's place to the key. They get no gradient, and must not require one.
        dropout: The chance that a weight becomes 0; the others are divided by 1 - dropout. It
            follows torch's generator.
        bias: For each member None, or a tensor that broadcasts to [heads, queries, keys]. Floats
            are added to the scores, after the softcap. Among booleans, False hides a key.
        return_lse: Return (out, lse), where lse[i] is the scores' log-sum-exp, [heads, queries].
        deterministic: Make the backward pass repeat its bits, as the forward pass always does.
            torch.use_deterministic_algorithms does so too.
        out: [queries, heads, v_dim] tensors to write and return.
        share_storage: As for `gemm`: quicker, but only for results that are used and dropped.

    A query that sees no key gets zeros, and an lse of -inf, or its sink.
    It takes part in autograd (first derivatives), autocast, torch.compile and torch.export.

    Raises:
        ValueError: A size, device or value is wrong.
        TypeError: A dtype or a kind of object is wrong.
        RuntimeError: A tensor needs a gradient, and out is given or it is alibi_slopes.
    """
    options = causal, scale, window, softcap, deterministic, dropout, False, return_lse, False
    loaded_torch = sys.modules.get("torch")
    if loaded_torch is None or not loaded_torch.compiler.is_dynamo_compiling():
        result = _native.attention(
            options, out, Q, K, V, bias, sinks, alibi_slopes, None, share_storage
        )
        if result is not None:
            return result
    from covey.ops import _OPERATORS

    if bias is None and _is_plain(sinks, alibi_slopes, dropout):
        result = _OPERATORS["attention"].dispatch((Q, K, V), options, out, share_storage)
    else:
        operands = Q, K, V, bias, sinks, alibi_slopes, None
        result = _OPERATORS["scored_attention"].dispatch(operands, options, out, share_storage)
    return _asked_for(result, return_lse)


@overload
def varlen_attention(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    cu_q: Matrix,
    cu_k: Matrix | None,
    *,
    seqused_k: Matrix | None = ...,
    page_table: Matrix | None = ...,
    first_slots: Matrix | None = ...,
    causal: Causal = ...,
    scale: float | None = ...,
    window: Sequence[int] = ...,
    softcap: float = ...,
    sinks: Matrix | None = ...,
    alibi_slopes: Matrix | None = ...,
    dropout: float = ...,
    return_lse: Literal[False] = ...,
    deterministic: bool = ...,
    out: Matrix | None = ...,
) -> Matrix: ...
@overload
def varlen_attention(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    cu_q: Matrix,
    cu_k: Matrix | None,
    *,
    seqused_k: Matrix | None = ...,
    page_table: Matrix | None = ...,
    first_slots: Matrix | None = ...,
    causal: Causal = ...,
    scale: float | None = ...,
    window: Sequence[int] = ...,
    softcap: float = ...,
    sinks: Matrix | None = ...,
    alibi_slopes: Matrix | None = ...,
    dropout: float = ...,
    return_lse: Literal[True],
    deterministic: bool = ...,
    out: Matrix | None = ...,
) -> tuple[Matrix, Matrix]: ...
@overload
def varlen_attention(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    cu_q: Matrix,
    cu_k: Matrix | None,
    *,
    seqused_k: Matrix | None = ...,
    page_table: Matrix | None = ...,
    first_slots: Matrix | None = ...,
    causal: Causal = ...,
    scale: float | None = ...,
    window: Sequence[int] = ...,
    softcap: float = ...,
    sinks: Matrix | None = ...,
    alibi_slopes: Matrix | None = ...,
    dropout: float = ...,
    return_lse: bool,
    deterministic: bool = ...,
    out: Matrix | None = ...,
) -> Matrix | tuple[Matrix, Matrix]: ...
def varlen_attention(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    cu_q: Matrix,
    cu_k: Matrix | None,
    *,
    seqused_k: Matrix | None = None,
    page_table: Matrix | None = None,
    first_slots: Matrix | None = None,
    causal: Causal = False,
    scale: float | None = None,
    window: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Matrix | None = None,
    alibi_slopes: Matrix | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    deterministic: bool = False,
    out: Matrix | None = None,
) -> Any:
    """`attention`, with its options but bias, on sequences that lie one after the other.

    Args:
        q, k, v, out: One tensor each, [tokens, heads, dim].
        cu_q, cu_k: Sequence s has the tokens from cu[s] up to cu[s + 1]. Each is int32 or int64, on
            q's device. On a GPU, bad offsets give NaN and make a later call raise.
        seqused_k: Sequence s has only the first seqused_k[s] of its keys.
        page_table: [sequences, most pages], int32. k and v are then [pages, page_size, heads, dim],
            and sequence s has seqused_k[s] keys, in the pages that its row names. cu_k must be
            None. Entries that hold no key which a query sees may be anything. There is no
            dropout and no gradient.
        first_slots: With page_table, sequence s skips the first first_slots[s] tokens of its pages.
        alibi_slopes: [heads] or [sequences, heads].

    A query in no sequence sees no key. lse is [heads, tokens].
    """
    options = causal, scale, window, softcap, deterministic, dropout, False, return_lse, False
    if page_table is not None:
        if cu_k is not None or seqused_k is None:
            raise ValueError("with page_table, seqused_k gives the lengths, and cu_k must be None")
        paged = q, k, v, cu_q, seqused_k, page_table, first_slots, sinks, alibi_slopes, None
        return _asked_for(_attend_to_pages(paged, options, out), return_lse)
    if first_slots is not None:
        raise ValueError("first_slots is given, but page_table is None")
    loaded_torch = sys.modules.get("torch")
    if loaded_torch is None or not loaded_torch.compiler.is_dynamo_compiling():
        result = _native.varlen_attention(
            options, out, q, k, v, cu_q, cu_k, seqused_k, sinks, alibi_slopes, None
        )
        if result is not None:
            return result
    from covey.ops import _OPERATORS

    packed: tuple[Any, ...] = q, k, v, cu_q, cu_k, seqused_k
    if _is_plain(sinks, alibi_slopes, dropout):
        result = _OPERATORS["varlen_attention"].dispatch(packed, options, out)
    else:
        operands = *packed, sinks, alibi_slopes, None
        result = _OPERATORS["scored_varlen_attention"].dispatch(operands, options, out)
    return _asked_for(result, return_lse)


def _attend_to_pages(operands: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
    loaded_torch = sys.modules.get("torch")
    if loaded_torch is None or not loaded_torch.compiler.is_dynamo_compiling():
        result = _native.paged_attention(options, out, *operands)
        if result is not None:
            return result
    from covey.ops import _OPERATORS

    return _OPERATORS["paged_attention"].dispatch(operands, options, out)


def _is_plain(sinks: Any, alibi_slopes: Any, dropout: Any) -> bool:
    return (
        sinks is None
        and alibi_slopes is None
        and isinstance(dropout, (int, float))
        and dropout == 0
    )


def _asked_for(result: Any, return_lse: bool) -> Any:
    """An operator also gives what its backward pass needs."""
    if not isinstance(result, tuple):
        return result
    return result[:2] if return_lse else result[0]
