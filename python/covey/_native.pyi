from collections.abc import Sequence

import torch

VERSION: str
GPU_TARGETS: str

def gemm(
    A: Sequence[torch.Tensor],
    B: Sequence[torch.Tensor],
    C: Sequence[torch.Tensor | None] | None,
    alpha: float | Sequence[float],
    beta: float | Sequence[float] | None,
    bias: Sequence[torch.Tensor | None] | None,
    out: Sequence[torch.Tensor] | None,
    out_dtype: torch.dtype | None,
    kernel: str | None,
    /,
) -> list[torch.Tensor]: ...
def explain(
    A: Sequence[torch.Tensor],
    B: Sequence[torch.Tensor],
    C: Sequence[torch.Tensor | None] | None,
    alpha: float | Sequence[float],
    beta: float | Sequence[float] | None,
    bias: Sequence[torch.Tensor | None] | None,
    out: Sequence[torch.Tensor] | None,
    out_dtype: torch.dtype | None,
    kernel: str | None,
    /,
) -> list[str]: ...
def kernels(gpu: int | None, dtype: torch.dtype, /) -> list[str]: ...
def describe(gpu: int | None, /) -> str: ...
def direct_route(wanted: bool = ..., /) -> bool: ...
