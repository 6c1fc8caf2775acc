"""Products, over lists or cut by offsets. A plain call goes straight to the extension."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from covey import _native
from covey._quantized import Quantized

if TYPE_CHECKING:
    import torch
    from numpy.typing import DTypeLike, NDArray

Matrix = TypeVar("Matrix", "torch.Tensor", "NDArray[Any]")


def gemm(
    A: Sequence[Matrix | Quantized],
    B: Sequence[Matrix | Quantized],
    C: Sequence[Matrix | None] | None = None,
    alpha: float | Sequence[float] = 1.0,
    beta: float | Sequence[float] | None = None,
    *,
    bias: Sequence[Matrix | None] | None = None,
    out: Sequence[Matrix] | None = None,
    out_dtype: torch.dtype | DTypeLike | None = None,
    kernel: str | None = None,
    share_storage: bool = False,
) -> list[Matrix]:
    """Return D, where D[i] = alpha * A[i] @ B[i] + beta * C[i] + bias[i].

    Args:
        A, B: Lists or tuples of 2-D tensors of one dtype on one device, with any strides;
            or of NumPy arrays, and then so are the other lists and the result. Beside a 16-bit A,
            any member of B may be a `Quantized`. So may both A[i] and B[i], in e4m3.
        C: Tensors of the output's dtype that broadcast to [m, n]. A None entry adds nothing.
        alpha, beta: One number, or one per problem. beta defaults to 1 where C is given.
        bias: Like C, in the output's dtype or in A's.
        out: Tensors to write and return. out[i] may be C[i].
        out_dtype: A's dtype, or float32 for 16-bit inputs. Defaults to out's, else A's. If every
            A is a `Quantized`, it may be bfloat16 (the default), float16 or float32.
        kernel: For tests and tuning, a name from `kernels`. It gets every problem it can run.
        share_storage: Cut new results from shared allocations of up to 8 MiB, which saves about
            a microsecond for each. Only for results that are used and dropped: saving, pickling
            or resizing one concerns its neighbours too.

    It takes part in autograd, autocast, torch.compile and torch.export.

    Raises:
        ValueError: A size, device or value is wrong, or `out` overlaps another tensor.
        TypeError: A dtype or a kind of object is wrong.
        RuntimeError: `out` is given, and a tensor needs a gradient.
    """
    options = alpha, beta, out_dtype, kernel
    loaded_torch = sys.modules.get("torch")
    if loaded_torch is None or not loaded_torch.compiler.is_dynamo_compiling():
        D = _native.gemm(options, out, A, B, C, bias, share_storage)
        if D is not None:
            return D
    from covey.ops import _OPERATORS

    return _OPERATORS["gemm"].dispatch((A, B, C, bias), options, out, share_storage)  # type: ignore[no-any-return]


def explain(
    A: Sequence[Matrix | Quantized],
    B: Sequence[Matrix | Quantized],
    C: Sequence[Matrix | None] | None = None,
    alpha: float | Sequence[float] = 1.0,
    beta: float | Sequence[float] | None = None,
    *,
    bias: Sequence[Matrix | None] | None = None,
    out: Sequence[Matrix] | None = None,
    out_dtype: torch.dtype | DTypeLike | None = None,
    kernel: str | None = None,
    share_storage: bool = False,
) -> list[str]:
    """Name the kernel that `gemm` would give each problem, or "none" for an empty output.

    The arguments are checked as `gemm` checks them. Nothing is computed or written.
    """
    if sys.modules.get("torch") is not None and out is None:
        from covey._torch.autocast import lowered

        A, B, C, bias = lowered((A, B), (C, bias), out_dtype)
    return _native.explain((alpha, beta, out_dtype, kernel), out, A, B, C, bias, share_storage)


def plan(
    A: Sequence[torch.Tensor | Quantized],
    B: Sequence[torch.Tensor | Quantized],
    C: Sequence[torch.Tensor | None] | None = None,
    alpha: float | Sequence[float] = 1.0,
    beta: float | Sequence[float] | None = None,
    *,
    bias: Sequence[torch.Tensor | None] | None = None,
    out: Sequence[torch.Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> _native.Plan:
    """Check, schedule and upload `gemm`'s problems once, so that `run()` does little but launch.

    Nothing is computed yet. The plan keeps its tensors alive, and follows one whose memory or
    layout changes. It computes no gradients, so in grad mode a run refuses a tensor that requires
    one. It keeps the TF32 setting that torch has now.
    """
    return _native.plan((alpha, beta, out_dtype, kernel), out, A, B, C, bias, False)


def grouped_mm(
    a: Matrix | Quantized,
    b: Matrix | Quantized,
    offs: Matrix | None = None,
    bias: Matrix | None = None,
    out_dtype: torch.dtype | DTypeLike | None = None,
    *,
    out: Matrix | None = None,
    accumulate: bool = False,
) -> Matrix:
    """Multiply group by group, in one of the four forms of torch._grouped_mm.

        a               b               offs cuts   result
        [m, k]          [groups, k, n]  m           [m, n]
        [groups, m, k]  [k, n]          n           [m, n]
        [m, k]          [k, n]          k           [groups, m, n]
        [groups, m, k]  [groups, k, n]  nothing     [groups, m, n]

    Args:
        a, b: Tensors of one dtype on one device, with any strides; or NumPy arrays, and then so
            are the others and the result. Beside a 16-bit a, b may be a `Quantized`. So may both
            a and b, in e4m3.
        offs: Each group's end, int32 or int64, on that device. What lies past the last is not
            read, and gives zeros. The CPU refuses bad offsets. On a GPU they make the result
            NaN, or add nothing with `accumulate`, and a later call or `check_errors` raises.
        bias: [n], [groups, n] or [groups, m, n], where any side may be 1. It has a's dtype or
            the result's.
        out_dtype: a's dtype, or float32 for 16-bit inputs. Defaults to out's, else a's. If a is a
            `Quantized`, it may be bfloat16 (the default), float16 or float32.
        out: A tensor to write and return.
        accumulate: Add to what `out` holds.

    It takes part in autograd, autocast, torch.compile and torch.export.

    Raises:
        ValueError: A size, device or value is wrong.
        TypeError: A dtype or a kind of object is wrong.
        RuntimeError: `out` is given, and a tensor needs a gradient.
    """
    options = out_dtype, False, accumulate
    loaded_torch = sys.modules.get("torch")
    if loaded_torch is None or not loaded_torch.compiler.is_dynamo_compiling():
        d: Matrix | None = _native.grouped_mm(options, out, a, b, offs, bias, None)
        if d is not None:
            return d
    from covey.ops import _OPERATORS

    return _OPERATORS["grouped_mm"].dispatch((a, b, offs, bias, None), options, out)  # type: ignore[no-any-return]
