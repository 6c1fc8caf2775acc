"""Factors and options that are computed from a dynamic size need no new graph."""

import io

import pytest
import torch

import covey

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("_compile_afresh"),
]


class Moments(torch.nn.Module):
    def forward(self, x):
        rows = x.shape[0]
        D = covey.gemm([x.T, x.T], [x, x], [x[0], x[1]], [1 / rows, rows / 2], rows)
        return D[0] + D[1] + covey.gemm([x.T], [x], alpha=0.5)[0]


class Attention(torch.nn.Module):
    def forward(self, x):
        rows, heads = x.shape[0], [x[:, None]]
        options = {"scale": rows**-0.5, "softcap": rows, "window": (rows // 2, 1)}
        return covey.attention(heads, heads, heads, **options)[0]


def with_gradient(function, x):
    y = function(x)
    return y, *torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("module", [Moments(), Attention()], ids=["gemm", "attention"])
def test_compiled(module, backend):
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    for rows, stance in ((5, "default"), (6, "fail_on_recompile"), (9, "fail_on_recompile")):
        x = torch.randn(rows, 4, dtype=torch.float64, requires_grad=True)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(with_gradient(compiled, x), with_gradient(module, x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("module", [Moments(), Attention()], ids=["gemm", "attention"])
def test_exported_and_saved(module, strict):
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(
        module, (torch.randn(5, 4),), dynamic_shapes=shapes, strict=strict
    )
    saved = io.BytesIO()
    torch.export.save(program, saved)
    saved.seek(0)
    x = torch.randn(9, 4)
    torch.testing.assert_close(torch.export.load(saved).module()(x), module(x))
