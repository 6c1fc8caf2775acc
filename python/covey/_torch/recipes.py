"""The matrices and scales of torch's scaled products, taken as Quantized operands.

torch.compile traces these functions, so keep them plain.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from covey._quantized import WHOLE_SIDE, Quantized, unchecked
from covey._torch import quantized
from covey._torch.inspection import strided

_BLOCKS = {
    "TensorWise": (WHOLE_SIDE, WHOLE_SIDE),
    "RowWise": (1, WHOLE_SIDE),
    "BlockWise1x128": (1, 128),
    "BlockWise128x128": (128, 128),
}
_PADDED_BLOCKS = 4  # cuBLAS wants a multiple of so many square blocks along K.


class Side(NamedTuple):
    """One operand's arguments, as the caller gave them."""

    letter: str
    matrix: Any
    scale: Any
    recipe: Any
    swizzle: Any


def factors_of(
    a: Side, b: Side, offs: Any, contraction_dim: Sequence[int]
) -> tuple[Quantized, Quantized]:
    """Views for `grouped_mm`. As in torch, two 2-D matrices may differ in their inner size."""
    rows_a, rows_b = _checked_matrix(a), _checked_matrix(b).mT
    inner_sides = [(), (-1, -2), (rows_a.ndim - 1, rows_b.ndim - 2)]
    if tuple(contraction_dim) not in inner_sides:
        raise NotImplementedError(
            f"contraction_dim is {tuple(contraction_dim)}; covey takes () or (-1, -2)"
        )
    groups_along_k = inner = None
    if rows_a.ndim == rows_b.ndim == 2:
        if not (isinstance(offs, Tensor) and offs.ndim == 1):
            raise ValueError("offs must be a 1-D tensor if mat_a and mat_b are both 2-D")
        groups_along_k, inner = offs.shape[0], min(rows_a.shape[1], rows_b.shape[1])
    left = _operand(a, rows_a, groups_along_k, inner)
    return left, _operand(b, rows_b, groups_along_k, inner).mT


def _checked_matrix(side: Side) -> Tensor:
    name = f"mat_{side.letter}"
    matrix = strided(side.matrix, name)
    if matrix.dtype != torch.float8_e4m3fn:
        raise TypeError(f"{name} has dtype {matrix.dtype}; covey takes torch.float8_e4m3fn")
    if matrix.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which a scaled product does not give")
    if matrix.ndim not in (2, 3):
        raise ValueError(f"{name} must be 2-D or 3-D, not {matrix.ndim}-D")
    return matrix


def _only(given: Any, name: str) -> Any:
    if not isinstance(given, (list, tuple)):
        return given
    if len(given) != 1:
        raise NotImplementedError(
            f"{name} has length {len(given)}; covey takes one level of scales"
        )
    return given[0]


def _operand(side: Side, rows: Tensor, groups_along_k: int | None, inner: int | None) -> Quantized:
    """`rows` is the matrix as [..., M or N, K]. It is cut down to `inner`, unless that is None."""
    recipe = _recipe_of(side)
    block = _BLOCKS[recipe]
    name = f"scale_{side.letter}"
    scale = strided(_only(side.scale, name), name)
    grid = quantized.grid_of(rows.shape, block)
    shapes = _shapes_for(recipe, grid, groups_along_k)
    is_one_for_all = recipe == "TensorWise" and scale.numel() == 1
    if not is_one_for_all and list(scale.shape) not in shapes:
        raise ValueError(
            f"{name} has shape {list(scale.shape)}, but {recipe} needs {shapes[0]} for "
            f"mat_{side.letter} of {list(side.matrix.shape)}"
        )

    if is_one_for_all:
        scale = scale.reshape(()).expand(grid)
    elif recipe == "TensorWise":
        scale = scale[..., None, None]
    elif recipe == "RowWise" and groups_along_k is not None:
        scale = scale.view(groups_along_k, *grid)
    elif recipe == "RowWise":
        scale = scale[..., None]
    elif recipe == "BlockWise128x128":
        scale = scale.mT
    if inner is not None:
        rows = rows[:, :inner]
    scale = scale[..., : quantized.grid_of(rows.shape, block)[-1]]
    # The product checks the rest. `Quantized` itself would refuse a grid for each group.
    return unchecked((rows, scale), quantized.format_of("e4m3", block))


def _recipe_of(side: Side) -> str:
    argument = f"scale_recipe_{side.letter}"
    recipe = _name_of(_only(side.recipe, argument), ScalingType, argument)
    if recipe not in _BLOCKS:
        raise NotImplementedError(f"{argument} is {recipe}; covey takes {', '.join(_BLOCKS)}")
    argument = f"swizzle_{side.letter}"
    for swizzle in side.swizzle if isinstance(side.swizzle, (list, tuple)) else [side.swizzle]:
        if swizzle is not None and _name_of(swizzle, SwizzleType, argument) != "NO_SWIZZLE":
            raise NotImplementedError(f"{argument} is {swizzle.name}; covey takes only NO_SWIZZLE")
    return recipe


def _name_of(member: Any, kind: type, argument: str) -> str:
    """torch.compile cannot compare the members of these enumerations."""
    if not isinstance(member, kind):
        raise TypeError(f"{argument} must be a {kind.__name__[1:]}, not {type(member).__name__}")
    return member.name  # type: ignore[attr-defined, no-any-return]


def _shapes_for(recipe: str, grid: list[int], groups_along_k: int | None) -> list[list[int]]:
    """Those in which torch passes the scales that a Quantized would have as `grid`."""
    *stack, rows, columns = grid
    if recipe == "TensorWise":
        return [stack]
    if recipe == "RowWise":
        return [[*stack, rows if groups_along_k is None else groups_along_k * rows]]
    if recipe == "BlockWise1x128":
        return [grid]
    padded = -(-columns // _PADDED_BLOCKS) * _PADDED_BLOCKS
    return [[*stack, columns, rows], [*stack, padded, rows]]
