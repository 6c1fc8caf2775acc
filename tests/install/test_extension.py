"""Builds examples/extension against the Python package's header and library, and runs it."""

import os
import runpy
from pathlib import Path

import pytest
import torch

from covey import _native

EXAMPLE = Path(__file__).parents[2] / "examples" / "extension" / "block_linear.py"
SHAPES = [(256, 512), (48, 16), (7, 101), (0, 3), (5, 0), (1, 1)]

needs_gpu = pytest.mark.skipif(
    not (torch.cuda.is_available() and _native.GPU_TARGETS)
    and os.environ.get("COVEY_REQUIRE_GPU") != "1",
    reason="torch finds no CUDA GPU, or covey was built without GPU code",
)


@pytest.fixture(scope="module")
def block_linear(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.mktemp("extension")))
        runpy.run_path(str(EXAMPLE))["load"]()
        yield torch.ops.example.block_linear


def operands(dtype, device):
    """Small integers, so that every sum is exact."""
    torch.manual_seed(0)
    weights = [torch.randint(-2, 3, shape).to(device, dtype) for shape in SHAPES]
    x = torch.randint(-2, 3, (70, sum(inputs for _, inputs in SHAPES))).to(device, dtype)
    return x, weights


def expected(x, weights):
    dense = torch.block_diag(*(weight.cpu().double() for weight in weights))
    return (x.cpu().double() @ dense.T).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]
)
def test_results_are_exact(block_linear, device, dtype):
    x, weights = operands(dtype, device)
    for layout in x, x.T.contiguous().T:
        assert torch.equal(block_linear(layout, weights).cpu(), expected(x, weights))


@pytest.mark.usefixtures("block_linear")
def test_the_command_agrees_with_torch(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.startswith("[300, 183]")
    assert float(printed.split("within ")[1].split()[0]) < 1e-3


def test_a_wrong_width_is_refused(block_linear):
    with pytest.raises(RuntimeError, match="x must be a matrix of 4 columns"):
        block_linear(torch.ones(2, 3), [torch.ones(5, 4)])


@pytest.mark.gpu
@needs_gpu
def test_it_runs_on_the_current_stream(block_linear):
    """A graph captures only the current stream's work."""
    x, weights = operands(torch.bfloat16, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = block_linear(x, weights)
    x.neg_()
    y.fill_(torch.nan)
    graph.replay()
    assert torch.equal(y.cpu(), expected(x, weights))
