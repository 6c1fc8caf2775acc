"""The matrices and scales of torch's scaled products, taken as Quantized operands.

torch.compile traces these functions, so keep them plain.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType  # type: ignore[attr-defined]

from covey._quantized import WHOLE_SIDE, Quantized, unchecked
from covey._torch import quantized
from covey._torch.inspection import strided

_BLOCK = 128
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
    recipe = _only(side.recipe, f"scale_recipe_{side.letter}")
    block = _block_of(recipe, f"scale_recipe_{side.letter}")
    for swizzle in side.swizzle if isinstance(side.swizzle, (list, tuple)) else [side.swizzle]:
        if swizzle is not None and swizzle != SwizzleType.NO_SWIZZLE:
            raise NotImplementedError(
                f"swizzle_{side.letter} is {swizzle}; covey takes scales that are not swizzled"
            )
    name = f"scale_{side.letter}"
    scale = strided(_only(side.scale, name), name)
    grid = quantized.grid_of(rows.shape, block)
    shapes = _shapes_for(recipe, grid, groups_along_k)
    is_one_for_all = recipe == ScalingType.TensorWise and scale.numel() == 1
    if not is_one_for_all and list(scale.shape) not in shapes:
        raise ValueError(
            f"{name} has shape {list(scale.shape)}, but {recipe} needs {shapes[0]} for "
            f"mat_{side.letter} of {list(side.matrix.shape)}"
        )

    if is_one_for_all:
        scale = scale.reshape(()).expand(grid)
    elif recipe == ScalingType.TensorWise:
        scale = scale[..., None, None]
    elif recipe == ScalingType.RowWise and groups_along_k is not None:
        scale = scale.view(groups_along_k, *grid)
    elif recipe == ScalingType.RowWise:
        scale = scale[..., None]
    elif recipe == ScalingType.BlockWise128x128:
        scale = scale.mT
    if inner is not None:
        rows = rows[:, :inner]
    scale = scale[..., : quantized.grid_of(rows.shape, block)[-1]]
    # The product checks the rest. `Quantized` itself would refuse a grid for each group.
    return unchecked((rows, scale), quantized.format_of("e4m3", block))


def _block_of(recipe: Any, name: str) -> tuple[int, int]:
    if not isinstance(recipe, ScalingType):
        raise TypeError(f"{name} must be a ScalingType, not {type(recipe).__name__}")
    if recipe == ScalingType.TensorWise:
        return WHOLE_SIDE, WHOLE_SIDE
    if recipe == ScalingType.RowWise:
        return 1, WHOLE_SIDE
    if recipe == ScalingType.BlockWise1x128:
        return 1, _BLOCK
    if recipe == ScalingType.BlockWise128x128:
        return _BLOCK, _BLOCK
    raise NotImplementedError(
        f"{name} is {recipe}; covey takes TensorWise, RowWise, BlockWise1x128 and BlockWise128x128"
    )


def _shapes_for(recipe: Any, grid: list[int], groups_along_k: int | None) -> list[list[int]]:
    """Those in which torch passes the scales that a Quantized would have as `grid`."""
    *stack, rows, columns = grid
    if recipe == ScalingType.TensorWise:
        return [stack]
    if recipe == ScalingType.RowWise:
        return [[*stack, rows if groups_along_k is None else groups_along_k * rows]]
    if recipe == ScalingType.BlockWise1x128:
        return [grid]
    padded = -(-columns // _PADDED_BLOCKS) * _PADDED_BLOCKS
    return [[*stack, columns, rows], [*stack, padded, rows]]
