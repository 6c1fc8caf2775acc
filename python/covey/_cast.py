"""Changes the dtypes of many tensors in a few launches, in the backward pass too."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from covey._call import is_eager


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
