"""Other libraries' signatures, so that switching to covey changes one import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from covey._gemm import gemm

if TYPE_CHECKING:
    import torch

__all__ = ["run"]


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
