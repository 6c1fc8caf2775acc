"""Quantised weights to test, and a decoding that is written from the formats' definitions."""

import math
from typing import NamedTuple

import torch

import covey
from experts_checks import Layer, new_layer

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


class Scheme(NamedTuple):
    element: str
    block: tuple
    scale_dtype: torch.dtype


SCHEMES = {
    "block_fp8": Scheme("e4m3", (128, 128), torch.float32),
    "fp8_by_row": Scheme("e4m3", (1, -1), torch.float16),
    "fp8_by_tensor": Scheme("e4m3", (-1, -1), torch.float32),
    "mxfp4": Scheme("e2m1", (1, 32), E8M0),
    "nvfp4": Scheme("e2m1", (1, 16), E4M3),
    "int4": Scheme("int4", (1, 32), torch.bfloat16),
    "odd_blocks": Scheme("int4", (3, 5), torch.float32),
}


def _minifloat(code, exponent_bits, mantissa_bits):
    rest, mantissa = divmod(code, 2**mantissa_bits)
    sign, exponent = divmod(rest, 2**exponent_bits)
    significand = (exponent > 0) + mantissa / 2**mantissa_bits
    return (-1) ** sign * significand * 2.0 ** (max(exponent, 1) + 1 - 2 ** (exponent_bits - 1))


VALUES = {
    "e4m3": [math.nan if code % 128 == 127 else _minifloat(code, 4, 3) for code in range(256)],
    "e2m1": [_minifloat(code, 2, 1) for code in range(16)],
    "int4": [code - 8 for code in range(16)],
    "e8m0": [2.0 ** (code - 127) for code in range(255)] + [math.nan],
}


def _looked_up(kind, codes):
    return torch.tensor(VALUES[kind], dtype=torch.float64, device=codes.device)[codes.long()]


def elements_of(w):
    """As stored, in float64. So are the two below."""
    codes = w.data.view(torch.uint8)
    if w.element != "e4m3":
        codes = codes.repeat_interleave(2, -1)
        codes[..., 0::2] %= 16
        codes[..., 1::2] //= 16
    return _looked_up(w.element, codes)


def scales_of(w):
    """For each weight: its scale times its global scale, rounded to float32."""
    *_, n, k = (w.mT if w.is_transposed else w).shape
    kind = {E4M3: "e4m3", E8M0: "e8m0"}.get(w.scales.dtype)
    scales = _looked_up(kind, w.scales.view(torch.uint8)) if kind else w.scales.double()
    rows, columns = (
        [0 if length == -1 else at // length for at in range(side)]
        for side, length in zip((n, k), w.block, strict=True)
    )
    scales, overall = scales[..., rows, :][..., columns], w.global_scale
    if overall is not None:
        parts = overall if overall.ndim == w.ndim - 1 else overall[..., None]
        scales = scales * parts[..., [at * parts.shape[-1] // n for at in range(n)], None]
    return scales.float().double()


def decoded(w):
    """A Quantized's weights, in its own shape. A tensor passes through."""
    if not isinstance(w, covey.Quantized):
        return w
    weights = (elements_of(w) * scales_of(w)).float().double()
    return weights.mT if w.is_transposed else weights


def quantized(x, scheme):
    element, block, scale_dtype = SCHEMES[scheme]
    return covey.quantize(x, element, block, scale_dtype=scale_dtype)


def exact_weights(scheme, *shape, device="cpu", parts=2):
    """Random codes under scales that are powers of two, so that 16 bits hold each weight exactly.

    Weights are of order 1 / sqrt(K). Only NVFP4 has a global scale, with `parts` for each matrix.
    """
    (element, block, scale_dtype), (*stack, n, k) = SCHEMES[scheme], shape
    codes = torch.randint(256, (*stack, n, k if element == "e4m3" else k // 2), dtype=torch.uint8)
    if element == "e4m3":
        codes = (codes & 0x87 | torch.randint_like(codes, 5, 10) << 3).view(E4M3)
    grid = [1 if b == -1 else math.ceil(side / b) for side, b in zip((n, k), block, strict=True)]
    top = -max(k, 1).bit_length() // 2
    scales = (2.0 ** torch.randint(top - 1, top + 1, (*stack, *grid))).to(scale_dtype)
    overall = 2.0 ** torch.randint(-1, 2, (*stack, parts)) if scheme == "nvfp4" else None
    return covey.Quantized(codes, scales, element, block, overall).to(device)


def exact_fp8(block, *shape, device="cpu", scale_dtype=torch.float32):
    """Small integers under powers of two. Even FP8 tensor cores add their products up exactly."""
    grid = [1 if b == -1 else -(-side // b) for side, b in zip(shape[-2:], block, strict=True)]
    scales = (2.0 ** torch.randint(-2, 1, (*shape[:-2], *grid))).to(scale_dtype)
    return covey.Quantized(small_integers(*shape).to(E4M3), scales, "e4m3", block).to(device)


def ragged_reference(a, b, offs):
    if offs is None:
        return a @ b
    cut = a.shape[0] if b.ndim == 3 else b.shape[1 if a.ndim == 3 else 0]
    groups = torch.bucketize(torch.arange(cut, device=offs.device), offs, right=True)
    is_own = groups == torch.arange(len(offs), device=offs.device)[:, None]
    if a.ndim == b.ndim:
        return (a * is_own[:, None]) @ b
    return ((a @ b) * (is_own[:, None] if a.ndim == 3 else is_own[..., None])).sum(0)


def replaced(w, **changes):
    names = "data", "scales", "element", "block", "global_scale"
    return covey.Quantized(**{name: getattr(w, name) for name in names} | changes)


def scattered(w):
    """The same weights, in tensors that are column-major, have gaps and start at odd places."""

    def scatter(x):
        if x is None or x.ndim == 0:
            return x
        room = torch.empty([2 * side + 1 for side in x.shape[::-1]], dtype=x.dtype, device=x.device)
        room.untyped_storage().fill_(0xFF)
        return room[(slice(1, None, 2),) * x.ndim].permute(*range(x.ndim)[::-1]).copy_(x)

    parts = {name: scatter(getattr(w, name)) for name in ("data", "scales", "global_scale")}
    return replaced(w, **parts)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def quantized_layer(scheme, *sizes, dtype=torch.bfloat16, device="cpu", **options):
    layer, stacks = new_layer(*sizes, dtype=dtype, device=device, **options), {}
    turn = (lambda x: x.mT) if layer.transposed else (lambda x: x)
    for name in ("gate_up", "down"):
        stacks[name] = turn(exact_weights(scheme, *turn(getattr(layer, name)).shape, device=device))
    return layer._replace(**stacks)


def plain_layer(layer):
    """Its weights come from `exact_weights`, so this rounds nothing."""
    stacks = {name: decoded(getattr(layer, name)) for name in ("gate_up", "down")}
    return layer._replace(**{name: x.to(layer.hidden.dtype) for name, x in stacks.items()})


def layer_step(layer, d_out, forward=Layer.run):
    """`out` and the gradient of each plain tensor, by name."""
    floats = layer.floats().items()
    inputs = {name: x.detach().requires_grad_() for name, x in floats if torch.is_tensor(x)}
    out = forward(layer._replace(**inputs))
    gradients = torch.autograd.grad(out, list(inputs.values()), d_out)
    return {"out": out.detach(), **dict(zip(inputs, gradients, strict=True))}


def small_integers(*shape, dtype=torch.bfloat16, device="cpu"):
    """float32 holds their products with `exact_weights` exactly, in any order of summing."""
    return torch.randint(-2, 3, shape, device=device).to(dtype)
