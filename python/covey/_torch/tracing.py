"""Tensors that may have no memory: how the extension sees them, and how they are written."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from covey._torch import DTYPES, LIST_TYPES, example_of, quantized
from covey._torch.inspection import OFFSET_NAMES, check_kind, strided

_UNKNOWN_SIDE = -1


class Description(NamedTuple):
    """The extension reads these in order."""

    members: int
    groups: int
    rows: int
    columns: int
    ndim: int
    dtype: int
    shape: list[int]


def describe(label: str, operand: Any) -> Any:
    """What the extension's checks take for a tensor or a list. Offsets are only their length."""
    if operand is None:
        return None
    if isinstance(operand, LIST_TYPES):
        return [describe(label, member) for member in operand]
    shape = [int(example_of(side, _UNKNOWN_SIDE)) for side in operand.shape]
    if label in OFFSET_NAMES:
        return shape[0]
    members, groups, rows, columns = [1, 1, 1, 1, *shape][-4:]
    is_floats = isinstance(operand, Tensor) and operand.is_floating_point()
    dtype = DTYPES.index(operand.dtype if is_floats else None)
    return Description(members, groups, rows, columns, len(shape), dtype, shape)


def check_kinds(named: Sequence[tuple[str, Any]], masks: tuple[str, ...]) -> None:
    """`masks` names the operands that may hold booleans."""
    for name, tensor in named:
        if quantized.is_taken_as(tensor, name):
            quantized.check(tensor, name)
        else:
            check_kind(strided(tensor, name), name, name.startswith(masks))
        first_name, first = named[0]
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")


def fits(target: Tensor, result: Tensor) -> bool:
    """Whether copy_ would neither broadcast nor convert."""
    if (target.ndim, target.dtype, target.device) != (result.ndim, result.dtype, result.device):
        return False
    for side in range(result.ndim):
        if guard_or_false(target.shape[side] != result.shape[side]):
            return False
        torch._check(target.shape[side] == result.shape[side])  # type: ignore[no-untyped-call]
    return True


def copy(out: Tensor, result: Tensor) -> Tensor | None:
    """None, with nothing written, unless the result fits."""
    if not fits(out, result):
        return None
    out.copy_(result)
    return out


def copy_all(out: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor] | None:
    """The same for lists."""
    if not all(fits(target, results[i]) for i, target in enumerate(out)):
        return None
    from covey._torch.overlap import refuse_overlap  # It loads torch's compiler.

    refuse_overlap(list(out))
    for i, target in enumerate(out):
        target.copy_(results[i])
    return list(out)
