"""An expert layer on torch tensors, in the form that eager calls and the operators share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey import _native


class Stage(NamedTuple):
    """The layer or one of its halves. Its arguments are these tensors, and then its options."""

    operator: str
    tensors: tuple[str, ...]  # As errors name them. top_k_index is always the second.


WHOLE = Stage(
    "experts",
    ("hidden", "top_k_index", "top_k_weights", "gate_up", "down", "gate_up_bias", "down_bias"),
)
UP = Stage("experts_up", ("hidden", "top_k_index", "gate_up", "gate_up_bias"))
DOWN = Stage(
    "experts_down", ("activation's result", "top_k_index", "top_k_weights", "down", "down_bias")
)


def named_arguments(stage: Stage, arguments: Sequence[Any]) -> list[tuple[str, Any]]:
    """Only absent biases are left out: a None elsewhere is a mistake to be named."""
    pairs = zip(stage.tensors, arguments, strict=False)
    return [(name, x) for name, x in pairs if x is not None or not name.endswith("_bias")]


def compute(stage: Stage, *arguments: Any) -> Tensor:
    """Run the stage, unseen by torch."""
    return _native.compute_experts(stage.operator, *arguments)  # type: ignore[no-any-return]


def new_gradients(half: Stage, arguments: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    """For each floating-point tensor, None or one in its layout, which torch then need not copy."""
    inputs = arguments[0], *arguments[2 : len(half.tensors)]
    return [torch.empty_like(x) if need else None for x, need in zip(inputs, needs, strict=True)]


def gradients(half: Stage, *arguments: Any) -> list[Tensor]:
    """Takes the half's arguments, its result's gradient and `needs`. Gives just the needed ones."""
    *given, needs = arguments
    written = new_gradients(half, given, needs)
    _native.compute_experts(f"{half.operator}_backward", *given, *written)
    return [gradient for gradient in written if gradient is not None]
