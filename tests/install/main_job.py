"""One call of each operation, against torch. The argument is the device."""

import sys
from itertools import pairwise

import torch

import covey

device = sys.argv[1]
torch.manual_seed(0)


def draw(*shape):
    """Small integers, so that every sum is exact."""
    return torch.randint(-1, 2, shape).double()


def moved(*tensors):
    return [t.to(device, torch.float16 if t.is_floating_point() else None) for t in tensors]


def expect(name, result, reference, tolerance=0.0):
    torch.testing.assert_close(result.cpu().double(), reference, rtol=0, atol=tolerance)
    print(name, "is right on", result.device)


A, B = [draw(5, 7), draw(512, 256)], [draw(7, 3), draw(256, 512)]
for a, b, d in zip(A, B, covey.gemm(moved(*A), moved(*B)), strict=True):
    expect("a grouped product", d, a @ b)

ends = torch.tensor([0, 5, 5, 200])
groups = [slice(*pair) for pair in pairwise(ends.tolist())]
x, weights = draw(200, 64), draw(3, 64, 32)
reference = torch.cat([x[rows] @ weight for rows, weight in zip(groups, weights, strict=True)])
expect("a ragged product", covey.grouped_mm(*moved(x, weights, ends[1:])), reference)

q, k, v = draw(3, 200, 1, 64)
reference = torch.cat([(q[s, 0] @ k[s, 0].T / 8).softmax(-1) @ v[s, 0] for s in groups])
out = covey.varlen_attention(*moved(q, k, v, ends, ends))
expect("attention", out[:, 0], reference, 2**-10)  # The weights and the result are rounded once.

hidden, gate_up, down = draw(20, 8), draw(4, 32, 8), draw(4, 8, 16)
index, shares = torch.randint(4, (20, 2)), draw(20, 2)
gate, up = torch.einsum("tjph,th->tjp", gate_up[index], hidden).chunk(2, -1)
reference = torch.einsum("tj,tjhi,tji->th", shares, down[index], gate.relu() * up)
out = covey.experts(*moved(hidden, index, shares, gate_up, down), activation="relu")
expect("an expert layer", out, reference)

covey.check_errors()
covey.show_config()
