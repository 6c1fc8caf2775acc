from collections.abc import Sequence
from typing import Any, final

import torch

VERSION: str
GPU_TARGETS: str
FLAG_TRANSPOSE_A: int
FLAG_TRANSPOSE_B: int
FLAG_SEPARATE_OUTPUTS: int
FLAG_TRUE_F32: int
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

# These four take gemm's nine arguments by position, whatever their kind, and check them.
# Two more may follow: flags, and None or a bool for each output that makes it column-major.
def gemm(*values: object) -> list[Any] | None: ...
def compute(*values: object) -> list[torch.Tensor]: ...
def check(*values: object) -> torch.dtype: ...
def explain(*values: object) -> list[str]: ...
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

# These three take grouped_mm's seven arguments by position. RaggedCall's c and true_f32 may follow.
def grouped_mm(*values: object) -> Any | None: ...
def compute_ragged(*values: object) -> torch.Tensor: ...
def check_ragged(*values: object) -> torch.dtype: ...

# These six take causal, scale, window, softcap, return_lse, deterministic and out by position.
# For a list, Q, K, V and whether each new output has its own allocation follow.
def attention(*values: object) -> Any | None: ...
def compute_attention(*values: object) -> Any: ...
def check_attention(*values: object) -> bool: ...

# For a packed call, q, k, v, cu_q, cu_k and seqused_k follow.
def varlen_attention(*values: object) -> Any | None: ...
def compute_varlen(*values: object) -> Any: ...
def check_varlen(*values: object) -> bool: ...

# These two take a forward call's values, with its result as out, and then lse, d_out and d_lse.
# They give the gradients of q, k and v. d_lse, or any of its members, may be None.
def attention_gradients(*values: object) -> tuple[list[torch.Tensor], ...]: ...
def varlen_gradients(*values: object) -> tuple[torch.Tensor, ...]: ...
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
def is_watched() -> bool: ...
def kernels(gpu: int | None, dtype: torch.dtype, /) -> list[str]: ...
def describe(gpu: int | None, /) -> str: ...
def direct_route(wanted: bool = ..., /) -> bool: ...
