"""What covey.quantize must give, in torch's operations."""

import math

import torch

import covey
from quantized_checks import E4M3, scales_of

LARGEST = {"e4m3": 448, "e2m1": 6, "int4": 7}
INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def quantize(x, element, block, scale_dtype):
    scales, overall = _scales(x, element, block, scale_dtype)
    blank = covey.Quantized(_encoded(torch.zeros_like(x), element), scales, element, block, overall)
    ratios = (x / scales_of(blank).float()).nan_to_num(0.0)
    return covey.Quantized(_encoded(ratios, element), scales, element, block, overall)


def _largest_in_blocks(x, block):
    """Magnitudes, in float64. A NaN counts as infinite."""
    sizes = x.double().abs().nan_to_num(math.inf, math.inf)
    sides = [side if b == -1 else min(b, side) for b, side in zip(block, x.shape[-2:], strict=True)]
    pooled = torch.nn.functional.max_pool2d(sizes.reshape(-1, *x.shape[-2:]), sides, ceil_mode=True)
    return pooled.reshape(*x.shape[:-2], *pooled.shape[-2:])


def _scales(x, element, block, dtype):
    largest, most, top = _largest_in_blocks(x, block), torch.finfo(dtype).max, LARGEST[element]
    is_lost = largest > torch.finfo(torch.float32).max
    needed, overall, factor = largest.masked_fill(is_lost, 0) / top, None, 1.0
    if dtype == E4M3:
        overall = _rounded_up(needed.amax((-2, -1)) / most, torch.float32)
        factor = overall[..., None, None]
        needed = (needed / factor).clamp(max=most)
    scales = _rounded_up(needed.masked_fill(is_lost | (needed > most), math.nan), dtype)
    overflows = (scales.float() * factor * top).to(x.dtype).isinf()
    return _stepped(scales, -overflows.int()), overall


def _rounded_up(needed, dtype):
    """Any scale suits zeros, and they get 1."""
    nearest = needed.masked_fill(needed == 0, 1).to(dtype)
    return _stepped(nearest, nearest.double() < needed)


def _stepped(scales, steps):
    """Positive numbers are in the order of their bits."""
    integer = INTEGERS_BY_SIZE[scales.dtype.itemsize]
    return (scales.view(integer) + steps).to(integer).view(scales.dtype)


def _encoded(ratios, element):
    """To the nearest, and to the even code in a tie."""
    ratios = ratios.clamp(-LARGEST[element], LARGEST[element])
    if element == "e4m3":
        return ratios.to(torch.float8_e4m3fn)
    if element == "int4":
        codes = (ratios.round() + 8).byte()
    else:
        size = ratios.abs()
        steps = (2 * size).round_().minimum(size.round() + 2).minimum((size / 2).round_() + 4)
        codes = steps.byte() + (ratios < 0).byte() * 8
    return codes[..., ::2] | codes[..., 1::2] << 4
