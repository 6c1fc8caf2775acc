"""A GPU's fast ways of decoding give every weight its exact value, rounded once."""

import pytest
import torch

import covey
from quantized_checks import E4M3, E8M0, assert_same, decoded

pytestmark = pytest.mark.gpu

K = 256
# A scale's dtype of None stands for the activations' own.
FORMATS = {
    "mxfp4": ("e2m1", 32, E8M0),
    "nvfp4": ("e2m1", 16, E4M3),
    "int4": ("int4", 32, None),
    "fp8": ("e4m3", 128, torch.float32),
    "e2m1_in_f32": ("e2m1", 16, torch.float32),
    "int4_in_f32": ("int4", 16, torch.float32),
}
each_format = pytest.mark.parametrize("name", FORMATS)
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def scales_from_least_to_most(dtype):
    """Neighbours share a warp, so some warps have only the small scales that go a faster way."""
    if dtype.itemsize == 1:
        return torch.arange(256, dtype=torch.uint8).view(dtype)
    bits = torch.linspace(0, 0x7FFF, 2048).to(torch.int16)
    bits[1::2] |= -0x8000
    return bits.view(torch.bfloat16 if dtype == torch.float32 else dtype).to(dtype)


def all_codes_and_scales(name, dtype):
    """Each row has one scale and every code. Rows that `dtype` cannot hold are left out."""
    element, block, scale_dtype = FORMATS[name]
    scales = scales_from_least_to_most(scale_dtype or dtype)[:, None].repeat(1, K // block)
    codes = torch.arange(256, dtype=torch.uint8)[torch.rand(len(scales), 256).argsort()]
    if element == "e4m3":
        codes = codes.where(codes % 128 != 127, 0).view(E4M3)
    else:
        codes = codes[:, : K // 2].contiguous()
    w = covey.Quantized(codes, scales, element, (1, block))
    kept = decoded(w).to(dtype).isfinite().all(1).nonzero()[:, 0]
    kept = kept[: len(kept) // 32 * 32]
    return covey.Quantized(codes[kept], scales[kept], element, (1, block)).to("cuda")


@each_format
@each_dtype
@pytest.mark.parametrize("rows", [8, 64, K])
def test_products(name, dtype, rows):
    w = all_codes_and_scales(name, dtype)
    parts = torch.eye(K, dtype=dtype, device="cuda").split(rows)
    d = torch.cat(covey.gemm(parts, [w.mT] * len(parts), out_dtype=torch.float32))
    assert_same(d, decoded(w).mT.to(dtype).float())


@each_format
@each_dtype
def test_one_token(name, dtype):
    """The token picks one column of the weights, and the second projection changes nothing."""
    w = all_codes_and_scales(name, dtype)
    n, ones = w.shape[0], torch.ones(1, 1, dtype=dtype, device="cuda")
    eye = torch.eye(max(n, K), dtype=dtype, device="cuda")
    for first in range(0, n, K):
        parts = [x[None, first : first + K] for x in (w.data, w.scales)]
        up = covey.Quantized(*parts, w.element, w.block)
        width, column = up.shape[1], first // K * 37 % K
        down = eye[None, :K, :width].contiguous()
        out = covey.experts(
            eye[None, column, :K],
            ones.long() - 1,
            ones,
            up,
            down,
            activation="identity",
            gating="none",
        )
        assert_same(out[0, :width], decoded(up)[0, :, column].to(dtype))
