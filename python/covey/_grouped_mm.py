"""One product, cut into groups by offsets. A plain call goes straight to the extension."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from covey import _native
from covey._gemm import Matrix

if TYPE_CHECKING:
    import torch
    from numpy.typing import DTypeLike


def grouped_mm(
    a: Matrix,
    b: Matrix,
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
            are the others and the result.
        offs: Each group's end, int32 or int64, on that device. What lies past the last is not
            read, and gives zeros. The CPU refuses bad offsets. On a GPU they make the result
            NaN, or add nothing with `accumulate`, and a later call or `check_errors` raises.
        bias: [n], [groups, n] or [groups, m, n], where any side may be 1. It has a's dtype or
            the result's.
        out_dtype: a's dtype, or float32 for 16-bit inputs. Defaults to out's, else a's.
        out: A tensor to write and return.
        accumulate: Add to what `out` holds.

    It takes part in autograd, autocast, torch.compile and torch.export.

    Raises:
        ValueError: A size, device or value is wrong.
        TypeError: A dtype or a kind of object is wrong.
        RuntimeError: `out` is given, and a tensor needs a gradient.
    """
    loaded_torch = sys.modules.get("torch")
    if loaded_torch is None or not loaded_torch.compiler.is_dynamo_compiling():
        d: Matrix | None = _native.grouped_mm(a, b, offs, bias, out_dtype, out, accumulate)
        if d is not None:
            return d
    from covey import _ragged_dispatch

    return _ragged_dispatch.grouped_mm(a, b, offs, bias, out_dtype, out, accumulate)  # type: ignore[no-any-return]
