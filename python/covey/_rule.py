"""Applies the extension's rule for shapes and dtypes to tensors that may have no memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from covey import _native, _torch
from covey._call import Call, named_tensors

_UNKNOWN_SIDE = -1


class Description(NamedTuple):
    """The extension reads these in order."""

    rows: int
    columns: int
    ndim: int
    dtype: int
    shape: list[int]


def _example_of(side: int | torch.SymInt) -> int:
    """The value that a side has while tracing. Asking adds no guard; each run is checked anew."""
    example = side.node.hint if isinstance(side, torch.SymInt) else side
    return _UNKNOWN_SIDE if example is None else int(example)


def _describe(tensor: Tensor) -> Description:
    shape = [_example_of(side) for side in tensor.shape]
    rows, columns = [1, 1, *shape][-2:]
    return Description(rows, columns, len(shape), _torch.DTYPES.index(tensor.dtype), shape)


def check(call: Call, out: Sequence[Tensor] | None = None) -> torch.dtype:
    """Refuse what an eager call would refuse before it looks at addresses, or give D's dtype."""
    for name, tensor in named_tensors(call, out):
        _torch.check_dtype(_torch.strided(tensor, name), name)
        if tensor.device != call.A[0].device:
            raise ValueError(f"{name} is on {tensor.device}, but A[0] is on {call.A[0].device}")
    A, B, C, bias, D = (
        [None if x is None else _describe(x) for x in tensors] if tensors else None
        for tensors in (call.A, call.B, call.C, call.bias, out)
    )
    beta = call.beta or None
    return _native.check(A, B, C, call.alpha, beta, bias, D, call.out_dtype, call.kernel)
