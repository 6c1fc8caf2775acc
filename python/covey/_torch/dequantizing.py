"""From a Quantized to plain weights, in torch's operations.

It works on a slab of rows at a time, so that a large stack needs little temporary memory.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from covey._quantized import Element, Quantized, block_length
from covey._torch import DTYPES, quantized

# Elements. More would need more memory and miss the CPU's caches; fewer, more launches on a GPU.
SLAB_SIZE = 1 << 21
_INT4_ZERO, _E2M1_SIGN = 8, 8


def dequantize(weights: Quantized, dtype: Any) -> Tensor:
    if dtype is None or dtype not in DTYPES:
        raise TypeError(f"dtype must be torch.float16, bfloat16, float32 or float64, not {dtype!r}")
    if weights.is_transposed:
        return dequantize(weights.mT, dtype).mT
    quantized.check(weights, "self")
    plain = weights.data.new_empty(weights.shape, dtype=dtype)
    for index in _runs_of_matrices(plain.shape):
        some = weights[index]
        for rows in _slabs(some.shape):
            elements = _decoded(some.data[..., rows, :], some.element)
            plain[index][..., rows, :] = elements * _scales_in(some, rows)
    return plain


def _runs_of_matrices(shape: Sequence[int]) -> Iterator[tuple[int | slice, ...]]:
    """Indices into a stack, each of one matrix or of as many as a slab holds."""
    if len(shape) == 2 or math.prod(shape) <= SLAB_SIZE:
        yield ()
    elif (count := SLAB_SIZE // math.prod(shape[1:])) > 0:
        for first in range(0, shape[0], count):
            yield (slice(first, first + count),)
    else:
        for at in range(shape[0]):
            for rest in _runs_of_matrices(shape[1:]):
                yield at, *rest


def _slabs(shape: Sequence[int]) -> list[slice]:
    if 0 in shape:
        return []
    rows, height = shape[-2], max(1, SLAB_SIZE // shape[-1])
    return [slice(first, min(first + height, rows)) for first in range(0, rows, height)]


def _blocks_of(rows: slice, block_rows: int, device: torch.device) -> Tensor:
    """For each row of a slab, its row of scales."""
    return torch.arange(rows.start, rows.stop, device=device) // block_length(block_rows, rows.stop)


def _spread(grid: Tensor, block: Sequence[int], rows: slice, columns: int) -> Tensor:
    """A value for each block, as float32 that broadcasts to a slab."""
    height = block_length(block[0], rows.stop)
    first = rows.start // height
    touched = grid[..., first : -(-rows.stop // height), :].float()
    by_row = touched.index_select(-2, _blocks_of(rows, block[0], grid.device) - first)
    if grid.shape[-1] == 1:
        return by_row
    return by_row.repeat_interleave(block[1], -1)[..., :columns]


def _scales_in(weights: Quantized, rows: slice) -> Tensor:
    *_, height, width = weights.shape
    scales, overall = _spread(weights.scales, weights.block, rows, width), weights.global_scale
    if overall is None:
        return scales
    if overall.ndim < weights.ndim - 1:
        return scales * overall[..., None, None]
    return scales * _spread(overall[..., None], (height // overall.shape[-1], width), rows, width)


def _decoded(data: Tensor, element: Element) -> Tensor:
    if element == "e4m3":
        return data.float()
    codes = torch.stack([data & 15, data >> 4], -1).flatten(-2)
    if element == "int4":
        return codes.float() - _INT4_ZERO
    # e2m1's steps are of 0.5 up to 2, of 1 up to 4, and then of 2.
    steps = torch.arange(_E2M1_SIGN, dtype=torch.float32, device=data.device)
    magnitudes = (steps / 2).maximum(steps - 2).maximum(2 * steps - 8)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]
