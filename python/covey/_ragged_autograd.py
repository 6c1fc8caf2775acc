"""The node of torch's graph for a ragged product."""

from typing import Any

import torch
from torch import Tensor

from covey import _ragged_gradients
from covey._call import is_eager, needs_gradients
from covey._ragged_call import RaggedCall, compute, operands_of
from covey._ragged_gradients import Multiply


def multiply(call: RaggedCall) -> Tensor:
    """grouped_mm below autocast: the operator if anything needs to see one, else the extension."""
    if is_eager(operands_of(call)):
        return differentiable(call, compute)
    return torch.ops.covey.grouped_mm.default(*call)  # type: ignore[no-any-return]


def differentiable(call: RaggedCall, run: Multiply) -> Tensor:
    """`run(call)`, with a node in the graph if a tensor needs a gradient."""
    tensors = operands_of(call)
    if needs_gradients(tensors):
        apply = _apply_outside_transforms if run is compute else GroupedMm.apply
        return apply(call, run, *tensors)  # type: ignore[no-any-return]
    return run(call)


class GroupedMm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: RaggedCall, run: Multiply, *_tensors: Tensor | None) -> Tensor:
        d = run(call)
        needs = ctx.needs_input_grad[2:]
        ctx.record, saved = _ragged_gradients.remember(call, needs, eager=run is compute)
        ctx.save_for_backward(*saved)
        return d

    @staticmethod
    def backward(ctx: Any, dd: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_ragged_gradients.gradients(ctx.record, ctx.saved_tensors, dd, multiply)


# Function.apply first looks at each argument for torch.func's wrappers, in Python.
_apply_outside_transforms: Any = super(torch.autograd.Function, GroupedMm).apply
