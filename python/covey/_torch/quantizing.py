"""From plain weights to a Quantized and back, in torch's operations.

Both work on a slab of rows at a time, so that a large stack needs little temporary memory.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from covey._quantized import Element, Quantized, block_length, elements_per_byte
from covey._torch import DTYPES, quantized
from covey._torch.inspection import check_kind, strided

# Elements. More would need more memory and miss the CPU's caches; fewer, more launches on a GPU.
SLAB_SIZE = 1 << 21
# int4's -8 is left unused, so that both signs round alike.
_LARGEST_ELEMENTS = {"e4m3": 448, "e2m1": 6, "int4": 7}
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


def quantize(x: Tensor, element: Element, block: Sequence[int], scale_dtype: Any) -> Quantized:
    weights = _empty_for(x, element, block, torch.float32 if scale_dtype is None else scale_dtype)
    for index in _runs_of_matrices(x.shape):
        plain, some = x.detach()[index], weights[index]
        _choose_scales(plain, some)
        for rows in _slabs(plain.shape):
            ratios = (plain[..., rows, :] / _scales_in(some, rows)).nan_to_num_(0.0)
            some.data[..., rows, :] = _encoded(ratios, element)
    return weights


def _empty_for(x: Tensor, element: Element, block: Sequence[int], scale_dtype: Any) -> Quantized:
    check_kind(strided(x, "x"), "x", False)
    stored_as, per_byte = quantized.format_of(element, block), elements_per_byte(element)
    if scale_dtype not in quantized.SCALE_DTYPES:
        raise TypeError(
            f"scale_dtype must be torch.{quantized.SCALE_DTYPES_IN_WORDS}, not {scale_dtype!r}"
        )
    if x.ndim < 2:
        raise ValueError(f"x must be at least 2-D, [..., N, K], not {x.ndim}-D")
    if x.shape[-1] % per_byte:
        raise ValueError(
            f"x has shape {list(x.shape)}, but two {element} elements share a byte, "
            "so K must be even"
        )
    data_shape = *x.shape[:-1], x.shape[-1] // per_byte
    data = x.new_empty(data_shape, dtype=quantized.DATA_DTYPES[stored_as[0]])
    scales = x.new_empty(quantized.grid_of(x.shape, stored_as[1:3]), dtype=scale_dtype)
    has_global = scale_dtype == torch.float8_e4m3fn
    global_scale = x.new_ones(x.shape[:-2], dtype=torch.float32) if has_global else None
    return Quantized(data, scales, element, block, global_scale)


# Slabs.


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


# Scales.


def _largest_in_blocks(x: Tensor, weights: Quantized) -> Tensor:
    """Magnitudes, in float64. A NaN counts as infinite."""
    largest = x.new_zeros(weights.scales.shape, dtype=torch.float64)
    across, width = largest.shape[-1], block_length(weights.block[1], x.shape[-1])
    for rows in _slabs(x.shape):
        padded = torch.nn.functional.pad(x[..., rows, :].abs(), (0, across * width - x.shape[-1]))
        by_row = torch.unflatten(padded, -1, (across, width)).amax(-1).double()
        places = _blocks_of(rows, weights.block[0], x.device)[:, None].expand_as(by_row)
        largest.scatter_reduce_(-2, places, by_row.nan_to_num(math.inf, math.inf), "amax")
    return largest


def _choose_scales(x: Tensor, weights: Quantized) -> None:
    """Writes the scales and the global scale."""
    dtype, largest = weights.scales.dtype, _largest_in_blocks(x, weights)
    most, top = torch.finfo(dtype).max, _LARGEST_ELEMENTS[weights.element]
    is_lost = largest > torch.finfo(torch.float32).max
    needed = largest.masked_fill(is_lost, 0) / top
    overall: Tensor | float = 1.0
    if weights.global_scale is not None and x.numel() > 0:
        weights.global_scale.copy_(_rounded_up(needed.amax((-2, -1)) / most, torch.float32))
        overall = weights.global_scale[..., None, None]
        needed = (needed / overall).clamp(max=most)
    scales = _rounded_up(needed.masked_fill(is_lost | (needed > most), math.nan), dtype)
    # At the very end of x's range, a little clipping is better than an infinite weight.
    overflows = (scales.float() * overall * top).to(x.dtype).isinf()
    weights.scales.copy_(_stepped(scales, -overflows.int()))


def _rounded_up(needed: Tensor, dtype: torch.dtype) -> Tensor:
    """Any scale suits zeros, and they get 1."""
    nearest = needed.masked_fill(needed == 0, 1).to(dtype)
    return _stepped(nearest, nearest.double() < needed)


def _stepped(scales: Tensor, steps: Tensor) -> Tensor:
    """Positive numbers are in the order of their bits."""
    integer = quantized.INTEGERS_BY_SIZE[scales.dtype.itemsize]
    return (scales.view(integer) + steps).to(integer).view(scales.dtype)


# Elements.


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


def _encoded(ratios: Tensor, element: Element) -> Tensor:
    """To the nearest, and to the even code in a tie."""
    ratios = ratios.clamp(-_LARGEST_ELEMENTS[element], _LARGEST_ELEMENTS[element])
    if element == "e4m3":
        return ratios.to(torch.float8_e4m3fn)
    if element == "int4":
        codes = (ratios.round() + _INT4_ZERO).byte()
    else:
        size = ratios.abs()
        steps = (2 * size).round_().minimum(size.round() + 2).minimum((size / 2).round_() + 4)
        codes = steps.byte() + (ratios < 0).byte() * _E2M1_SIGN
    return codes[..., ::2] | codes[..., 1::2] << 4
