from collections.abc import Sequence
from typing import final

import torch

VERSION: str
GPU_TARGETS: str
RECORD_WORDS: int
RECORD_OFFSETS: dict[str, int]

@final
class Plan:
    @property
    def out(self) -> list[torch.Tensor]: ...
    def run(
        self,
        *,
        A: Sequence[torch.Tensor] | None = None,
        B: Sequence[torch.Tensor] | None = None,
        C: Sequence[torch.Tensor | None] | None = None,
        bias: Sequence[torch.Tensor | None] | None = None,
        out: Sequence[torch.Tensor] | None = None,
        alpha: float | Sequence[float] | None = None,
        beta: float | Sequence[float] | None = None,
    ) -> list[torch.Tensor]: ...
    def explain(self) -> list[str]: ...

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
def plan(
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
) -> Plan: ...
def gemm_table(
    gpu: int,
    table_address: int,
    capacity: int,
    count_address: int,
    count_is_64_bit: bool,
    dtype: torch.dtype,
    out_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    kernel: str | None,
    /,
) -> None: ...
def check_errors() -> None: ...
def check_modes() -> None: ...
def kernels(gpu: int | None, dtype: torch.dtype, /) -> list[str]: ...
def describe(gpu: int | None, /) -> str: ...
def direct_route(wanted: bool = ..., /) -> bool: ...
