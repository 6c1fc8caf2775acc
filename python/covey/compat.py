"""Other libraries' signatures, so that switching to covey changes one import."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from covey import _native
from covey._attention import varlen_attention
from covey._batched_attention import batched_attention
from covey._gemm import gemm
from covey._gemm import grouped_mm as _grouped_mm

if TYPE_CHECKING:
    import torch

__all__ = [
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "grouped_matmul",
    "grouped_mm",
    "run",
    "scaled_grouped_mm",
    "segment_matmul",
]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | torch.Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """FlashAttention-2's function of this name, with gradients.

    A negative side of the window means no limit, and a softcap of 0 or less means none. With
    return_attn_probs it gives out, lse and an empty tensor.

    Raises:
        NotImplementedError: return_attn_probs is set, and dropout_p is not 0.
    """
    options = _flash_options(
        dropout_p, causal, window_size, softcap, deterministic, return_attn_probs
    )
    result = batched_attention(q, k, v, scale=softmax_scale, alibi_slopes=alibi_slopes, **options)
    return (*result, q.new_empty(0)) if return_attn_probs else result


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | torch.Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """`flash_attn_func` on a packed batch. The longest lengths are not used.

    With block_table there is no dropout and no gradient. Errors call it page_table, and the
    differences of cu_seqlens_k seqused_k.
    """
    options = _flash_options(
        dropout_p, causal, window_size, softcap, deterministic, return_attn_probs
    )
    if block_table is not None:
        if cu_seqlens_k is None:
            raise TypeError("cu_seqlens_k is None, but block_table needs it for the lengths")
        options.update(page_table=block_table, seqused_k=cu_seqlens_k[1:] - cu_seqlens_k[:-1])
    result = varlen_attention(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k if block_table is None else None,
        scale=softmax_scale,
        alibi_slopes=alibi_slopes,
        **options,
    )
    return (*result, q.new_empty(0)) if return_attn_probs else result


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | torch.Tensor = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """FlashAttention-2's function of this name. It has no gradient.

    k and v are written into the caches at cache_seqlens, which is left as it is, and q then attends
    to the old keys and the new. With rotary_cos, q and k are rotated first. covey splits the keys
    by their lengths, so num_splits changes nothing.

    Errors call cache_batch_idx block_table or page_table.
    """
    is_tensor = not isinstance(cache_seqlens, int) and getattr(cache_seqlens, "ndim", 0) > 0
    ends, length = (cache_seqlens, None) if is_tensor else (None, cache_seqlens)
    caches = k_cache, v_cache, k, v, rotary_cos, rotary_sin, ends, cache_leftpad, block_table
    operands = q, *caches, cache_batch_idx, alibi_slopes
    scores = bool(causal), softmax_scale, _window_of(window_size), _softcap_of(softcap)
    options = *scores, False, 0.0, False, bool(return_softmax_lse), False
    own = length, bool(rotary_interleaved)
    result = None
    loaded_torch = sys.modules.get("torch")
    if loaded_torch is None or not loaded_torch.compiler.is_dynamo_compiling():
        result = _native.kvcache_attention(options, *own, *operands)
    if result is None:
        from covey.ops import _OPERATORS

        result = _OPERATORS["kvcache_attention"].dispatch(operands, (*options, *own))
    if return_softmax_lse:
        return result[0], result[1].transpose(0, 1).contiguous()
    return result[0] if isinstance(result, tuple) else result


def _flash_options(
    dropout_p: Any,
    causal: Any,
    window_size: Any,
    softcap: Any,
    deterministic: Any,
    return_attn_probs: Any,
) -> dict[str, Any]:
    if dropout_p is None:  # Every later argument would be taken for its neighbour.
        raise TypeError(
            "dropout_p must be a number, not None; pass FlashAttention-3's options by name"
        )
    if return_attn_probs and dropout_p:
        raise NotImplementedError(
            f"return_attn_probs is set and dropout_p is {dropout_p}, but covey never forms the "
            "probabilities or dropout's mask; covey's own functions have return_lse"
        )
    return {
        "causal": causal if isinstance(causal, str) else bool(causal),
        "window": _window_of(window_size),
        "softcap": _softcap_of(softcap),
        "dropout": dropout_p,
        "return_lse": bool(return_attn_probs),
        "deterministic": bool(deterministic),
    }


def _softcap_of(softcap: Any) -> Any:
    return 0.0 if isinstance(softcap, (int, float)) and softcap < 0 else softcap


def _window_of(window_size: Any) -> Any:
    """What is no pair of integers passes through, to be refused by name later."""
    sides = _as_python(window_size)
    if not isinstance(sides, (list, tuple)):
        return sides
    return [-1 if isinstance(x, int) and x < 0 else x for x in map(_as_python, sides)]


def _as_python(value: Any) -> Any:
    if isinstance(value, int):  # torch.compile cannot ask a varying integer for an attribute.
        return value
    return value.tolist() if hasattr(value, "tolist") else value


def grouped_matmul(
    inputs: Sequence[torch.Tensor],
    others: Sequence[torch.Tensor],
    biases: Sequence[torch.Tensor] | None = None,
) -> list[torch.Tensor]:
    """pyg_lib.ops.grouped_matmul: inputs[i] @ others[i] + biases[i], with gradients.

    `biases` may be shorter than the other lists. Each result has the dtype of that sum, so a
    float32 bias makes a 16-bit product float32. Errors call the three lists A, B and bias.
    """
    if biases is None or len(inputs) == 0:
        return gemm(inputs, others, bias=biases)
    addends: list[Any] = [*biases, *[None] * (len(inputs) - len(biases))]
    dtype = getattr(inputs[0], "dtype", None)
    fused = [x if _is_bias_of(x, dtype) else None for x in addends]
    if all(x is None or fused[i] is not None for i, x in enumerate(addends)):
        return gemm(inputs, others, bias=fused)
    import torch

    from covey._torch import WIDENING_DTYPES

    if dtype in WIDENING_DTYPES and all(_is_bias_of(x, torch.float32) for x in addends):
        return gemm(inputs, others, bias=addends, out_dtype=torch.float32)
    # One call's results share a dtype, so any other bias is added afterwards.
    return [
        d + addends[i] if fused[i] is None and addends[i] is not None else d
        for i, d in enumerate(gemm(inputs, others, bias=fused))
    ]


def _is_bias_of(addend: Any, dtype: Any) -> bool:
    return getattr(addend, "ndim", 0) > 0 and bool(addend.dtype == dtype)


def grouped_mm(
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """torch.nn.functional.grouped_mm and torch._grouped_mm, with gradients.

    As in torch, and unlike in `covey.grouped_mm`, autocast leaves the operands as they are, and two
    matrices may differ in their inner size. Errors call them a and b.
    """
    import torch

    if not (isinstance(mat_a, torch.Tensor) and isinstance(mat_b, torch.Tensor)):
        return _grouped_mm(mat_a, mat_b, offs, bias, out_dtype)
    if mat_a.ndim == mat_b.ndim == 2 and mat_a.shape[1] != mat_b.shape[0]:
        inner = min(mat_a.shape[1], mat_b.shape[0])
        mat_a, mat_b = mat_a[:, :inner], mat_b[:inner]
    return _without_autocast(mat_a, mat_b, offs, bias, out_dtype)


def _without_autocast(a: Any, b: Any, offs: Any, bias: Any, out_dtype: Any) -> torch.Tensor:
    import torch

    device_type = "cuda" if a.device.type == "cuda" else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return _grouped_mm(a, b, offs, bias, out_dtype)  # type: ignore[no-any-return]
    with torch.autocast(device_type, enabled=False):
        return _grouped_mm(a, b, offs, bias, out_dtype)  # type: ignore[no-any-return]


def scaled_grouped_mm(
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    scale_a: torch.Tensor | list[torch.Tensor],
    scale_recipe_a: Any,
    scale_b: torch.Tensor | list[torch.Tensor],
    scale_recipe_b: Any,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
    bias: torch.Tensor | None = None,
    offs: torch.Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """torch.nn.functional.scaled_grouped_mm, for float8_e4m3fn. Nothing is copied.

    Each recipe is a ScalingType. With S for M in mat_a and for N in mat_b, the scales' shapes are
    below. A 3-D matrix's have its groups in front, and all quotients are rounded up.

        TensorWise          one element, which a 3-D matrix may share among its groups
        RowWise             [S]; or [groups * S] if both matrices are 2-D
        BlockWise1x128      [S, K / 128]
        BlockWise128x128    [K / 128, S / 128]; the first side may be padded to a multiple of 4

    output_dtype is bfloat16 (the default), float16 or float32. `bias` is as in `covey.grouped_mm`.
    Sums always move on to float32, so use_fast_accum changes nothing. Autocast does not either.

    Raises:
        NotImplementedError: Another recipe, a swizzle or another contraction_dim is asked for.
    """
    from covey._torch.recipes import Side, factors_of

    a, b = factors_of(
        Side("a", mat_a, scale_a, scale_recipe_a, swizzle_a),
        Side("b", mat_b, scale_b, scale_recipe_b, swizzle_b),
        offs,
        contraction_dim,
    )
    return _without_autocast(a, b, offs, bias, output_dtype)


def run(
    A: Sequence[torch.Tensor],
    B: Sequence[torch.Tensor],
    C: Sequence[torch.Tensor] | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> list[torch.Tensor]:
    """The call of the PyTorch module that CUTLASS emits for a grouped GEMM.

    Unlike in `covey.gemm`, beta defaults to 0, so C counts only when beta is given too.
    """
    return gemm(A, B, C, alpha, beta)


def segment_matmul(
    inputs: torch.Tensor, ptr: torch.Tensor, other: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """pyg_lib.ops.segment_matmul: rows ptr[g] to ptr[g + 1] of inputs, times other[g], + bias[g].

    `ptr` begins with 0 and may be on either device. The result has the dtype of `inputs`, whatever
    the bias has. Errors call ptr[1:] offs.
    """
    from covey._torch.segments import bias_for, offsets_for

    return _grouped_mm(
        inputs, other, offsets_for(inputs, ptr, other), bias_for(inputs, bias, other.shape[0])
    )
