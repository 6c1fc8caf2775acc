"""Casts a call's operands as autocast casts torch.addmm's."""

from typing import Any

import torch
from torch import Tensor

from covey._cast import cast
from covey._torch import LIST_TYPES

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def operands(A: Any, B: Any, C: Any, bias: Any, out_dtype: Any) -> tuple[Any, Any, Any, Any]:
    """What is not as it should be passes through, to be refused by name later."""
    if not (isinstance(A, LIST_TYPES) and A and isinstance(A[0], Tensor)):
        return A, B, C, bias
    device = A[0].device
    if device.type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device.type):
        return A, B, C, bias
    low = torch.get_autocast_dtype(device.type)
    output = torch.float32 if out_dtype is torch.float32 else low
    return (
        _lowered(A, low, device),
        _lowered(B, low, device),
        _lowered(C, output, device),
        _lowered(bias, output, device),
    )


def _lowered(members: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if not isinstance(members, LIST_TYPES):
        return members
    chosen = [
        i
        for i, x in enumerate(members)
        if isinstance(x, Tensor)
        and x.dtype != dtype
        and x.dtype in _CASTABLE
        and x.device == device
        and x.layout == torch.strided
        and not x.is_nested
    ]
    lowered = list(members)
    for at, copy in enumerate(cast([members[i] for i in chosen], [dtype] * len(chosen))):
        lowered[chosen[at]] = copy
    return lowered
