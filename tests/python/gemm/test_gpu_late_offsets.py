"""Offsets that the kernel just before writes, after it has let its successor start."""

import pytest
import torch

import covey
from attention_checks import counting_operands
from ragged_checks import ends

pytestmark = pytest.mark.gpu
ROUNDS = 50


def write_late(offsets, values):
    """Copies `values` at the end of a slow product of zeros: small integers are valid f32 bits."""
    a = torch.zeros(1, 20000, device="cuda")
    b = torch.zeros(20000, len(values), device="cuda")
    c, out = (tensor.view(torch.float32)[None] for tensor in (values, offsets))
    return lambda: covey.gemm([a], [b], [c], out=[out])


@pytest.mark.parametrize("dim", [64, 128, 256, 68])
def test_attention_takes_the_final_offsets(dim):
    q, k, v = counting_operands(64, 64, dim=dim, device="cuda")
    cu = ends(0, 99, -1, device="cuda")  # Bad, but never final.
    writers = [write_late(cu, ends(0, cut, 64, device="cuda")) for cut in (3, 41)]
    outs = []
    for step in range(ROUNDS):
        writers[step % 2]()
        outs.append(covey.varlen_attention(q, k, v, cu, cu))
    covey.check_errors()
    for step, out in enumerate(outs):
        expected = [[2] * 3 + [34] * 61, [21] * 41 + [53] * 23][step % 2]
        assert out[:, 0, 0].tolist() == expected


@pytest.mark.parametrize("side", [16, 512])
def test_grouped_mm_takes_the_final_offsets(side):
    a = torch.ones(64, side, device="cuda", dtype=torch.bfloat16)
    b = torch.stack([a.new_full((side, side), group + 1) for group in range(2)])
    offs = ends(99, -1, device="cuda")
    writers = [write_late(offs, ends(cut, 64, device="cuda")) for cut in (3, 41)]
    outs = []
    for step in range(ROUNDS):
        writers[step % 2]()
        outs.append(covey.grouped_mm(a, b, offs))
    covey.check_errors()
    for step, out in enumerate(outs):
        cut = (3, 41)[step % 2]
        assert out[:, 0].tolist() == [side] * cut + [2 * side] * (64 - cut)
