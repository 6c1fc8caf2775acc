"""Attention over sequences of different lengths. A plain call goes straight to the extension."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, Literal, overload

from covey import _native
from covey._gemm import Matrix

Causal = bool | Literal["bottom_right", "top_left"]

# The options travel as one tuple: causal, scale, window, and then these, which only the extension
# interprets. Each has its type in the operators' schemas.
PLAIN_OPTIONS = {"softcap": "Scalar", "return_lse": "bool", "deterministic": "bool"}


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
    return_lse: bool = False,
    deterministic: bool = False,
    out: Sequence[Matrix] | None = None,
    share_storage: bool = False,
) -> Any:
    """Return softmax(scale * q @ k.T) @ v for each head of each member of the lists.

    Args:
        Q, K, V: Lists or tuples of [queries, heads, dim], [keys, kv_heads, dim] and
            [keys, kv_heads, v_dim] tensors of one dtype on one device, with any strides; or of
            NumPy arrays. kv_heads divides heads, and dims are at most 256.
        causal: Hide the keys after a query's place. True, or "bottom_right", puts the last query
            at the last key; "top_left" puts the first at the first.
        scale: Defaults to 1 / sqrt(dim).
        window: How many keys a query sees before and after its place; -1 for all.
        softcap: If above 0, a scaled score s becomes softcap * tanh(s / softcap).
        return_lse: Return (out, lse), where lse[i] is the scores' log-sum-exp, [heads, queries].
        deterministic: Make the backward pass repeat its bits, as the forward pass always does.
            torch.use_deterministic_algorithms does so too.
        out: [queries, heads, v_dim] tensors to write and return.
        share_storage: As for `gemm`: quicker, but only for results that are used and dropped.

    A query that sees no key gets zeros, and an lse of -inf.
    It takes part in autograd (first derivatives), autocast, torch.compile and torch.export.

    Raises:
        ValueError: A size, device or value is wrong.
        TypeError: A dtype or a kind of object is wrong.
        RuntimeError: out is given, and a tensor needs a gradient.
    """
    options = causal, scale, window, softcap, return_lse, deterministic
    loaded_torch = sys.modules.get("torch")
    if loaded_torch is None or not loaded_torch.compiler.is_dynamo_compiling():
        result = _native.attention(options, out, Q, K, V, share_storage)
        if result is not None:
            return result
    from covey.ops import _OPERATORS

    result = _OPERATORS["attention"].dispatch((Q, K, V), options, out, share_storage)
    return result[0] if isinstance(result, tuple) and not return_lse else result


@overload
def varlen_attention(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    cu_q: Matrix,
    cu_k: Matrix,
    *,
    seqused_k: Matrix | None = ...,
    causal: Causal = ...,
    scale: float | None = ...,
    window: Sequence[int] = ...,
    softcap: float = ...,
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
    cu_k: Matrix,
    *,
    seqused_k: Matrix | None = ...,
    causal: Causal = ...,
    scale: float | None = ...,
    window: Sequence[int] = ...,
    softcap: float = ...,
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
    cu_k: Matrix,
    *,
    seqused_k: Matrix | None = ...,
    causal: Causal = ...,
    scale: float | None = ...,
    window: Sequence[int] = ...,
    softcap: float = ...,
    return_lse: bool,
    deterministic: bool = ...,
    out: Matrix | None = ...,
) -> Matrix | tuple[Matrix, Matrix]: ...
def varlen_attention(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    cu_q: Matrix,
    cu_k: Matrix,
    *,
    seqused_k: Matrix | None = None,
    causal: Causal = False,
    scale: float | None = None,
    window: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    return_lse: bool = False,
    deterministic: bool = False,
    out: Matrix | None = None,
) -> Any:
    """`attention`, with its options and errors, on sequences that lie one after the other.

    Args:
        q, k, v, out: One tensor each, [tokens, heads, dim].
        cu_q, cu_k: Sequence s has the tokens from cu[s] up to cu[s + 1]. Each is int32 or int64, on
            q's device. On a GPU, bad offsets give NaN and make a later call raise.
        seqused_k: Sequence s has only the first seqused_k[s] of its keys.

    A query in no sequence sees no key. lse is [heads, tokens].
    """
    options = causal, scale, window, softcap, return_lse, deterministic
    loaded_torch = sys.modules.get("torch")
    if loaded_torch is None or not loaded_torch.compiler.is_dynamo_compiling():
        result = _native.varlen_attention(options, out, q, k, v, cu_q, cu_k, seqused_k)
        if result is not None:
            return result
    from covey.ops import _OPERATORS

    result = _OPERATORS["varlen_attention"].dispatch((q, k, v, cu_q, cu_k, seqused_k), options, out)
    return result[0] if isinstance(result, tuple) and not return_lse else result
