"""Casts operands as autocast casts torch.addmm's, in a few launches, in the backward pass too."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from covey._quantized import Quantized
from covey._torch import AUTOCAST_DTYPES, LIST_TYPES, is_eager


def lowered(
    factors: Sequence[Any], addends: Sequence[Any] = (), out_dtype: Any = None
) -> list[Any]:
    """Takes and gives lists of tensors. What is amiss passes through, to be refused by name."""
    first = factors[0]
    if not (isinstance(first, LIST_TYPES) and first and isinstance(first[0], (Tensor, Quantized))):
        return [*factors, *addends]
    device = first[0].device
    if device.type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device.type):
        return [*factors, *addends]
    low = torch.get_autocast_dtype(device.type)
    output = torch.float32 if out_dtype is torch.float32 else low
    if all(type(x) is Quantized for x in first):  # Their product has a dtype of its own.
        output = out_dtype if out_dtype in AUTOCAST_DTYPES else torch.bfloat16
    lists = []
    for members in factors:
        lists.append(_in_dtype(members, low, device))
    for members in addends:
        lists.append(_in_dtype(members, output, device))
    return lists


def _in_dtype(members: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if not isinstance(members, LIST_TYPES):
        return members
    chosen = [
        i
        for i, x in enumerate(members)
        if isinstance(x, Tensor)
        and x.dtype != dtype
        and x.dtype in AUTOCAST_DTYPES
        and x.device == device
        and x.layout == torch.strided
        and not x.is_nested
    ]
    copies = list(members)
    for at, copy in enumerate(cast([members[i] for i in chosen], [dtype] * len(chosen))):
        copies[chosen[at]] = copy
    return copies


def cast(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> Sequence[Tensor]:
    """The tensors share a device, and none has its new dtype yet."""
    if tensors and is_eager(tensors):
        return _Cast.apply(dtypes, *tensors)  # type: ignore[no-any-return, no-untyped-call]
    return [tensor.to(dtypes[i]) for i, tensor in enumerate(tensors)]


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtypes: Sequence[torch.dtype], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.dtypes = [tensor.dtype for tensor in tensors]
        ctx.set_materialize_grads(False)
        copies = [torch.empty_like(x, dtype=to) for x, to in zip(tensors, dtypes, strict=True)]
        # With several dtypes in a list, torch copies one by one, or in some releases wrongly.
        kinds = list(zip(ctx.dtypes, dtypes, strict=True))
        for kind in set(kinds):
            alike = [each == kind for each in kinds]
            torch._foreach_copy_(list(compress(copies, alike)), list(compress(tensors, alike)))
        needs = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(*(x for x, need in zip(copies, needs, strict=True) if not need))
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [grad for grad in grads if grad is not None]
        dtypes = [to for grad, to in zip(grads, ctx.dtypes, strict=True) if grad is not None]
        copies = iter(cast(given, dtypes))
        return None, *(None if grad is None else next(copies) for grad in grads)
