"""Products of torch tensors, in the form that the operator and the gradients share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey import _native


class Call(NamedTuple):
    """The operator's arguments. A list has an entry for each problem, or is empty if not given."""

    A: Sequence[Tensor]
    B: Sequence[Tensor]
    C: Sequence[Tensor | None]
    bias: Sequence[Tensor | None]
    alpha: Sequence[float]
    beta: Sequence[float] | None  # torch.export.save cannot write an empty list of scalars.
    out_dtype: torch.dtype | None
    kernel: str | None


def tensors_of(call: Call) -> list[Tensor | None]:
    return [*call.A, *call.B, *call.C, *call.bias]


def named_tensors(call: Call, out: Sequence[Tensor] | None) -> list[tuple[str, Any]]:
    """Only absent addends are left out: a None elsewhere is a mistake to be named."""
    lists = {"A": call.A, "B": call.B, "C": call.C, "bias": call.bias, "out": out or ()}
    return [
        (f"{argument}[{i}]", tensor)
        for argument, tensors in lists.items()
        for i, tensor in enumerate(tensors)
        if tensor is not None or argument not in ("C", "bias")
    ]


def compute(
    call: Call, out: Sequence[Tensor] | None = None, share_storage: bool = False
) -> list[Tensor]:
    """Run the products, unseen by torch."""
    A, B, C, bias, alpha, beta, out_dtype, kernel = call
    return _native.compute(
        A, B, C or None, alpha, beta, bias or None, out, out_dtype, kernel, share_storage
    )


def compute_sharing_storage(call: Call) -> list[Tensor]:
    return compute(call, share_storage=True)
