"""Other libraries' signatures, so that switching to covey changes one import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from covey._gemm import gemm
from covey._grouped_mm import grouped_mm

if TYPE_CHECKING:
    import torch

__all__ = ["grouped_matmul", "run", "segment_matmul"]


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
