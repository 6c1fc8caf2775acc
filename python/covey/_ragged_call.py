"""A ragged product of torch tensors, in the form that the operator and the gradients share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey import _native


class RaggedCall(NamedTuple):
    """The operator's arguments."""

    a: Tensor
    b: Tensor
    offs: Tensor | None
    bias: Tensor | None = None
    c: Tensor | None = None  # Added to the whole result: what `out` held, if a call accumulates.
    out_dtype: torch.dtype | None = None
    true_f32: bool = False  # Whatever torch's setting.


def operands_of(call: RaggedCall) -> tuple[Tensor | None, ...]:
    return call.a, call.b, call.offs, call.bias, call.c


def named_operands(call: RaggedCall, out: Tensor | None) -> list[tuple[str, Any]]:
    optional = [("offs", call.offs), ("bias", call.bias), ("out", call.c), ("out", out)]
    return [("a", call.a), ("b", call.b), *(pair for pair in optional if pair[1] is not None)]


def compute(call: RaggedCall, out: Tensor | None = None) -> Tensor:
    """Run the product, unseen by torch."""
    a, b, offs, bias, c, out_dtype, true_f32 = call
    return _native.compute_ragged(a, b, offs, bias, out_dtype, out, False, c, true_f32)
