"""An expert layer when autograd, autocast, a tracer, a mode, a subclass or a function has a say.

torch.compile traces this module. Otherwise the extension has already checked the options.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

import covey.ops  # noqa: F401
from covey import _autocast, _native, _out, _rule, _torch
from covey._call import is_eager, needs_gradients
from covey._experts_autograd import differentiable, in_halves
from covey._experts_call import DOWN, UP, WHOLE, Stage, compute


def experts(tensors: tuple[Any, ...], activation: Any, gating: Any, transposed: Any) -> Any:
    options = activation, gating, transposed
    compiling = torch.compiler.is_dynamo_compiling()
    if compiling and not _suits_the_operator(tensors, *options):
        return _uncompiled(tensors, *options)
    hidden, index, weights, gate_up, down, gate_up_bias, down_bias = tensors
    hidden, gate_up, down, gate_up_bias, down_bias = _lowered(
        [hidden, gate_up, down, gate_up_bias, down_bias]
    )
    lowered = hidden, index, weights, gate_up, down, gate_up_bias, down_bias

    eager = is_eager(lowered)
    if eager:
        _native.verify_experts(*lowered, *options)
    elif not compiling:
        _torch.refuse_transforms()
        _rule.check_experts(WHOLE, (*lowered, *options))
    if isinstance(activation, str):
        if not eager:
            return torch.ops.covey.experts.default(*lowered, *options)
        if needs_gradients(lowered):
            return in_halves(partial(differentiable, compute), *lowered, *options)
        return compute(WHOLE, *lowered, *options)

    # Nothing here keeps the projection: the function may have no more use for it.
    activated = activation(_projection(hidden, index, gate_up, gate_up_bias, transposed))
    if not isinstance(activated, Tensor):
        raise TypeError(f"activation must return a torch.Tensor, not {type(activated).__name__}")
    (activated,) = _lowered([activated])
    out = _half(DOWN, (activated, index, weights, down, down_bias), "identity", "none", transposed)
    if compiling and (
        guard_or_false(gate_up.shape[0] != down.shape[0]) or not _out.fits(hidden, out)
    ):
        return _uncompiled(tensors, *options)
    return out


def route(top_k_index: Any, experts: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        if not (isinstance(top_k_index, Tensor) and isinstance(experts, int)):
            vectors = _native.route(top_k_index, experts)  # As in _uncompiled.
            return vectors or torch.compiler.disable(route)(top_k_index, experts)  # type: ignore[no-untyped-call]
    elif is_eager([top_k_index]):
        return _native.compute_route(top_k_index, experts)
    else:
        _torch.refuse_transforms()
        _rule.check_route(top_k_index, experts)
    return torch.ops.covey.route.default(top_k_index, experts)


def _lowered(tensors: list[Any]) -> Any:
    if torch.compiler.is_dynamo_compiling() or _torch.is_autocasting():
        return _autocast.operands(tensors, None, None, None, None)[0]
    return tensors


def _half(half: Stage, tensors: tuple[Any, ...], *options: Any) -> Any:
    if is_eager(tensors):
        return differentiable(compute, half, *tensors, *options)
    return getattr(torch.ops.covey, half.operator).default(*tensors, *options)


def _projection(hidden: Any, index: Any, gate_up: Any, bias: Any, transposed: Any) -> Any:
    """What a function of the caller's gets.

    A skipped choice's row adds 0 times the function's slopes there to its parameters' gradients.
    On zeros those slopes may not be finite, so in grad mode the first live row stands in.
    """
    projected = _half(UP, (hidden, index, gate_up, bias), transposed)
    if not torch.is_grad_enabled():
        return projected
    rows, columns = (torch.arange(side, device=projected.device) for side in projected.shape)
    is_live = (rows < ((index >= 0) & (index < gate_up.shape[0])).sum())[:, None]
    # With no live row at all: positive numbers that differ, which suit roots and norms.
    filler = (columns % 7 + 1).to(projected.dtype) / 8
    stand_in = torch.where(is_live[:1], projected[:1].detach(), filler)
    return torch.where(is_live, projected, stand_in)


def _suits_the_operator(
    tensors: tuple[Any, ...], activation: Any, gating: Any, transposed: Any
) -> bool:
    """Whether the arguments are of the kinds that the schemas name. The operators do the rest."""
    return (
        all(isinstance(x, Tensor) for x in tensors[:5])
        and all(x is None or isinstance(x, Tensor) for x in tensors[5:])
        and (isinstance(activation, str) or callable(activation))
        and gating in ("concatenated", "interleaved", "none")
        and isinstance(transposed, bool)
    )


def _uncompiled(tensors: tuple[Any, ...], *options: Any) -> Any:
    """Breaks the graph, so that arrays are computed, and mistakes named, as in an eager call."""
    out = _native.experts(*tensors, *options)
    return torch.compiler.disable(experts)(tensors, *options) if out is None else out  # type: ignore[no-untyped-call]
