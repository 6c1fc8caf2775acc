"""Other libraries' signatures, so that switching to covey changes one import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from covey._attention import varlen_attention
from covey._gemm import gemm
from covey._grouped_mm import grouped_mm

if TYPE_CHECKING:
    import torch

__all__ = ["flash_attn_varlen_func", "grouped_matmul", "run", "segment_matmul"]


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
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> torch.Tensor:
    """FlashAttention-2's function of this name, with gradients. The longest lengths are not used.

    Raises:
        NotImplementedError: dropout_p, alibi_slopes, return_attn_probs or block_table is set.
    """
    if dropout_p:
        raise NotImplementedError(f"dropout_p is {dropout_p}, but covey's attention has no dropout")
    if alibi_slopes is not None:
        raise NotImplementedError("alibi_slopes is given, but covey's attention has no ALiBi")
    if return_attn_probs:
        raise NotImplementedError(
            "return_attn_probs is set, but covey never forms the probabilities; "
            "covey.varlen_attention has return_lse"
        )
    if block_table is not None:
        raise NotImplementedError("block_table is given, but covey's attention has no paged keys")
    return varlen_attention(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        causal=causal if isinstance(causal, str) else bool(causal),
        scale=softmax_scale,
        window=window_size,
        softcap=softcap,
        deterministic=bool(deterministic),
    )


def grouped_matmul(
    inputs: Sequence[torch.Tensor],
    others: Sequence[torch.Tensor],
    biases: Sequence[torch.Tensor] | None = None,
) -> list[torch.Tensor]:
    """pyg_lib.ops.grouped_matmul: inputs[i] @ others[i] + biases[i], with gradients.

    Errors call the three lists A, B and bias.
    """
    return gemm(inputs, others, bias=biases)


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

    `ptr` begins with 0 and may be on either device. Errors call ptr[1:] offs.
    """
    from covey._segments import offsets_for

    return grouped_mm(inputs, other, offsets_for(inputs, ptr, other), bias)
