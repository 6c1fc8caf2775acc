"""One node of torch's graph for a whole list of products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covey import _gemm_gradients
from covey._call import is_eager
from covey._gemm_call import Call, compute, compute_sharing_storage, tensors_of
from covey._gemm_gradients import Multiply

_EAGER = (compute, compute_sharing_storage)


def multiply(call: Call) -> list[Tensor]:
    """gemm below autocast: the operator if anything needs to see one, else the extension."""
    if is_eager(tensors_of(call)):
        return differentiable(call, compute)
    return torch.ops.covey.gemm.default(*call)  # type: ignore[no-any-return]


def differentiable(call: Call, run: Multiply) -> list[Tensor]:
    """`run(call)`, with a node in the graph if a tensor needs a gradient."""
    tensors = tensors_of(call)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        apply = _apply_outside_transforms if run in _EAGER else Gemm.apply
        return list(apply(call, run, *tensors))
    return list(run(call))


class Gemm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, run: Multiply, *_tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        D = run(call)
        needs = ctx.needs_input_grad[2:]
        ctx.record, partners = _gemm_gradients.remember(call, needs, eager=run in _EAGER)
        ctx.save_for_backward(*partners)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*_constant(D, needs))
        return tuple(D)

    @staticmethod
    def backward(ctx: Any, *dD: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gemm_gradients.gradients(ctx.record, ctx.saved_tensors, dD, multiply)


# Function.apply first looks at each argument for torch.func's wrappers, in Python.
_apply_outside_transforms: Any = super(torch.autograd.Function, Gemm).apply


def _constant(D: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor]:
    """The outputs of the problems in which nothing needs a gradient."""
    count = len(D)
    if all(needs[:count]) or all(needs[count : 2 * count]):
        return []
    return [d for i, d in enumerate(D) if not (needs[i] or any(needs[i::count]))]
