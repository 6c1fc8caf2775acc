"""The torch operators of an expert layer and of its routing."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from covey import _experts_call, _native, _rule
from covey._call import needs_gradients
from covey._experts_autograd import differentiable, in_halves
from covey._experts_call import DOWN, UP, WHOLE, Stage, named_arguments
from covey._operator import FirstOrderGradients, below_autograd, refuse_tangents, register

_OPTIONS = "str activation, str gating, bool transposed"
_WHOLE = (
    "Tensor hidden, Tensor top_k_index, Tensor top_k_weights, Tensor gate_up, Tensor down, "
    f"Tensor? gate_up_bias, Tensor? down_bias, {_OPTIONS}"
)
_UP = "Tensor hidden, Tensor top_k_index, Tensor gate_up, Tensor? gate_up_bias, bool transposed"
_DOWN = (
    "Tensor projected, Tensor top_k_index, Tensor top_k_weights, Tensor down, Tensor? down_bias, "
    f"{_OPTIONS}"
)


def _shape(stage: Stage, *arguments: Any) -> Tensor:
    _rule.check_experts(stage, arguments)
    first, index, transposed = arguments[0], arguments[1], arguments[-1]
    if stage is WHOLE:
        return first.new_empty(first.shape)  # type: ignore[no-any-return]
    rows = index.numel() if stage is UP else index.shape[0]
    stack = arguments[len(stage.tensors) - 2]
    return first.new_empty((rows, stack.shape[2 if transposed else 1]))  # type: ignore[no-any-return]


def _below_autograd(stage: Stage, *arguments: Any) -> Tensor:
    return below_autograd(stage.operator, *arguments)  # type: ignore[no-any-return]


def _with_autograd(stage: Stage, *arguments: Any) -> Tensor:
    refuse_tangents(lambda given, _: named_arguments(stage, given), arguments)
    if stage is not WHOLE:
        return differentiable(_below_autograd, stage, *arguments)
    if not needs_gradients(arguments[: len(WHOLE.tensors)]):
        return _below_autograd(WHOLE, *arguments)
    _rule.check_experts(WHOLE, arguments)  # Neither half sees whether gate_up and down agree.
    return in_halves(partial(differentiable, _below_autograd), *arguments)


def _gradient_shapes(half: Stage, *arguments: Any) -> list[Tensor]:
    gradients = _experts_call.new_gradients(half, arguments, arguments[-1])
    return [gradient for gradient in gradients if gradient is not None]


def _gradients_with_autograd(half: Stage, *arguments: Any) -> list[Tensor]:
    work = partial(below_autograd, f"{half.operator}_backward", *arguments)
    tensors = *arguments[: len(half.tensors)], arguments[-2]
    return list(FirstOrderGradients.apply("expert layer", work, *tensors))  # type: ignore[no-untyped-call]


def _routing_shapes(top_k_index: Tensor, experts: int) -> tuple[Tensor, ...]:
    _rule.check_route(top_k_index, experts)
    lengths = experts, top_k_index.numel(), top_k_index.numel()
    return tuple(top_k_index.new_empty(length, dtype=torch.int32) for length in lengths)


for _stage, _arguments in ((WHOLE, _WHOLE), (UP, _UP), (DOWN, _DOWN)):
    register(
        _stage.operator,
        f"({_arguments}) -> Tensor",
        partial(_experts_call.compute, _stage),
        partial(_with_autograd, _stage),
        partial(_shape, _stage),
    )
# `needs` has an entry for each floating-point argument of the half, and the result just the needed.
for _stage, _arguments in ((UP, f"{_UP}, Tensor d_projected"), (DOWN, f"{_DOWN}, Tensor d_out")):
    register(
        f"{_stage.operator}_backward",
        f"({_arguments}, bool[] needs) -> Tensor[]",
        partial(_experts_call.gradients, _stage),
        partial(_gradients_with_autograd, _stage),
        partial(_gradient_shapes, _stage),
    )
register(
    "route",
    "(Tensor top_k_index, SymInt experts) -> (Tensor offsets, Tensor order, Tensor rows)",
    _native.compute_route,
    partial(below_autograd, "route"),
    _routing_shapes,
)
