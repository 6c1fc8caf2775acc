"""The two nodes of torch's graph for an expert layer, eager or traced.

With a node for each half, torch frees the projection before gate_up's gradient is allocated.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from covey import _experts_call
from covey._call import is_unseen, needs_gradients
from covey._experts_call import DOWN, UP, Stage
from covey._ragged_gradients import dense_gradient

Run = Callable[..., Tensor]  # Takes a stage and its arguments.


def in_halves(run: Run, *arguments: Any) -> Tensor:
    """The whole layer, from its own arguments."""
    hidden, index, weights, gate_up, down, gate_up_bias, down_bias, *options = arguments
    projected = run(UP, hidden, index, gate_up, gate_up_bias, options[-1])
    return run(DOWN, projected, index, weights, down, down_bias, *options)


def differentiable(run: Run, half: Stage, *arguments: Any) -> Tensor:
    """`run(half, *arguments)`, with a node in the graph if a tensor needs a gradient."""
    tensors, options = arguments[: len(half.tensors)], arguments[len(half.tensors) :]
    if needs_gradients(tensors):
        return _apply(run, half, options, *tensors)  # type: ignore[no-any-return]
    return run(half, *arguments)


class ExpertsHalf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, half: Stage, options: Any, *tensors: Tensor | None) -> Tensor:
        ctx.half, ctx.options = half, options
        ctx.save_for_backward(*tensors)
        return run(half, *tensors, *options)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        arguments = *saved, *ctx.options, dense_gradient(incoming), [needs[0], *needs[2:]]
        if is_unseen((*saved, incoming)):
            needed = iter(_experts_call.gradients(ctx.half, *arguments))
        else:
            needed = iter(getattr(torch.ops.covey, f"{ctx.half.operator}_backward")(*arguments))
        return None, None, None, *(next(needed) if need else None for need in needs)


# Function.apply first looks at each argument for torch.func's wrappers, which callers have refused.
_apply: Any = super(torch.autograd.Function, ExpertsHalf).apply
