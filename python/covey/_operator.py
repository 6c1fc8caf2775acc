"""What covey's torch operators share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from covey import _torch
from covey._torch import inspection

_TAGS = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)

Kernel = Callable[..., Any]


def register(name: str, schema: str, run: Kernel, with_autograd: Kernel, shapes: Kernel) -> None:
    qualified = f"covey::{name}"
    torch.library.define(qualified, schema, tags=_TAGS)
    torch.library.impl(qualified, "default", run)
    torch.library.impl(qualified, "Autograd", with_autograd)
    torch.library.register_fake(qualified, shapes)


def below_autograd(name: str, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return getattr(torch.ops.covey, name).default(*arguments)


def refuse_tangents(named: Callable[[Any, None], list[tuple[str, Any]]], call: Any) -> None:
    """Traced programs come here directly, and torch would take a missing tangent for zero."""
    _torch.refuse_transforms()
    if forward_ad._current_level >= 0:
        for name, tensor in named(call, None):
            inspection.refuse_tangent(tensor, name)


class FirstOrderGradients(torch.autograd.Function):
    """Gives what `work` computes from the tensors, and an error if that is differentiated."""

    @staticmethod
    def forward(
        ctx: Any, operation: str, work: Callable[[], Sequence[Tensor]], *_tensors: Tensor | None
    ) -> Any:
        ctx.operation = operation
        return tuple(work())

    @staticmethod
    def backward(ctx: Any, *_incoming: Tensor) -> Any:
        raise NotImplementedError(f"covey's {ctx.operation} has no second derivative")
