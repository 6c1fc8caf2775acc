"""What calls with out= share. torch.compile traces this module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false


def fits(target: Tensor, result: Tensor) -> bool:
    """Whether copy_ would neither broadcast nor convert."""
    if (target.ndim, target.dtype, target.device) != (result.ndim, result.dtype, result.device):
        return False
    for side in range(result.ndim):
        if guard_or_false(target.shape[side] != result.shape[side]):
            return False
        torch._check(target.shape[side] == result.shape[side])  # type: ignore[no-untyped-call]
    return True


def copy_all(out: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    from covey._traced_overlap import refuse_overlap  # It loads torch's compiler.

    refuse_overlap(list(out))
    for i, target in enumerate(out):
        target.copy_(results[i])
    return list(out)


def refuse_gradients(named: Sequence[tuple[str, Any]]) -> None:
    if not torch.is_grad_enabled():
        return
    for name, tensor in named:
        if tensor is not None and tensor.requires_grad:
            raise RuntimeError(
                f"{name} requires a gradient, but a call with out= cannot be differentiated; "
                "leave out= out, or call under torch.no_grad()"
            )
