"""covey.quantize: the scales that it chooses, and how it rounds."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import covey
import quantize_reference
from covey._torch import dequantizing
from quantize_reference import LARGEST
from quantized_checks import (
    E4M3,
    E8M0,
    SCHEMES,
    VALUES,
    assert_same,
    decoded,
    elements_of,
    quantized,
    scales_of,
)

# How much more than it needs a scale may be, where it is not subnormal.
SCALE_STEPS = {torch.float32: 2**-22, torch.bfloat16: 2**-7, torch.float16: 2**-10, E4M3: 0.126}
SCALE_STEPS[E8M0] = 1


def grid_of(element, device):
    values = [x for x in VALUES[element] if abs(x) <= LARGEST[element]]
    return torch.tensor(values, dtype=torch.float64, device=device).unique()


def assert_nearest_and_unclipped(w, x):
    ratios = x.double() / scales_of(w)
    assert ratios.abs().max() <= LARGEST[w.element] * (1 + 2**-22)
    least = (ratios[..., None] - grid_of(w.element, x.device)).abs().amin(-1)
    assert ((elements_of(w) - ratios).abs() <= least + ratios.abs() * 2**-22).all()


def assert_same_bits(actual, expected):
    assert (actual.element, actual.block) == (expected.element, expected.block)
    assert_same(*(w.data.cpu().view(torch.uint8) for w in (actual, expected)))
    for ours, theirs in zip(actual._tensors[1:], expected._tensors[1:], strict=True):
        assert ours.dtype == theirs.dtype
        assert_same(ours.cpu().float(), theirs.cpu().float())  # torch's NaNs have various bits.


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_bits_are_those_of_the_formulas(device, scheme, dtype):
    x = (torch.randn(2, 2, 130, 144) * 2.0 ** torch.randint(-20, 14, (2, 2, 130, 1))).to(dtype)
    x[0, 0, 3], x[0, 1, 129, 5], x[1, 0, 0, 0] = 0, math.nan, torch.finfo(dtype).min
    for view in (
        lambda y: y,
        lambda y: y[1].mT,
        lambda y: y.transpose(0, 1),
        lambda y: y[0, 0, 1:],
    ):
        expected = quantize_reference.quantize(view(x), *SCHEMES[scheme])
        assert_same_bits(quantized(view(x.to(device)), scheme), expected)


@pytest.mark.parametrize("shape", [(0, 4, 8), (0, 8), (2, 4, 0)])
@pytest.mark.parametrize("scale_dtype", [E4M3, E8M0])
def test_an_empty_side_has_scales_of_one(device, shape, scale_dtype):
    w = covey.quantize(torch.ones(shape, device=device), "int4", (-1, -1), scale_dtype=scale_dtype)
    assert (w.shape, w.scales.shape) == (shape, (*shape[:-2], 1, 1))
    assert all((scales.float() == 1).all() for scales in w._tensors[1:])


class Quantizer(torch.nn.Module):
    def __init__(self, scheme):
        super().__init__()
        self.scheme = scheme

    def forward(self, x):
        return quantized(x * 2, self.scheme)


@pytest.mark.parametrize("scheme", ["block_fp8", "mxfp4", "nvfp4"])
def test_compiled_and_exported_calls_give_the_same_bits(device, scheme):
    module, x = Quantizer(scheme), torch.randn(3, 130, 64, device=device, requires_grad=True)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    rows = {1: torch.export.Dim.AUTO}
    program = torch.export.export(module, (x,), dynamic_shapes=(rows,))
    assert "covey.quantize" in str(program.graph)
    for given in (x, torch.randn(3, 300, 64, device=device)):
        assert_same_bits(compiled(given), module(given))
        assert_same_bits(program.module()(given), module(given))
    assert module(x.to("meta")).scales.shape == module(x).scales.shape


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["block_fp8", "fp8_by_tensor", "nvfp4"])
def test_a_graph_follows_new_values(scheme):
    x = torch.zeros(2, 1500, 2880, dtype=torch.bfloat16, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        w = quantized(x, scheme)
    for size in (100, 1):
        x.normal_(0, size)
        graph.replay()
        assert_same_bits(w, quantized(x.cpu(), scheme))


@pytest.mark.parametrize("element", LARGEST)
@pytest.mark.parametrize("scale_dtype", SCALE_STEPS)
def test_scales_are_tight_and_elements_nearest(device, element, scale_dtype):
    x = torch.randn(2, 22, 7, device=device).mT
    x[0, 6, 21] = 90  # In a block that is partial both ways.
    w = covey.quantize(x, element, (3, 8), scale_dtype=scale_dtype)
    assert (w.shape, w.scales.dtype) == (x.shape, scale_dtype)
    assert (w.global_scale is not None) == (scale_dtype == E4M3)
    assert_nearest_and_unclipped(w, x)
    fullest = torch.nn.functional.max_pool2d((x / scales_of(w)).abs(), (3, 8), ceil_mode=True)
    assert fullest.min() * (1 + SCALE_STEPS[scale_dtype]) >= LARGEST[element]


@pytest.mark.parametrize("element", LARGEST)
def test_elements_are_kept_and_ties_go_to_even_codes(device, element):
    grid = grid_of(element, device)
    x = torch.cat([grid, (grid[1:] + grid[:-1]) / 2, grid[:1]])[None]
    w = covey.quantize(x * 8, element, (1, -1))
    assert_same(w.scales.item(), 8.0)
    kept, ties = elements_of(w)[0, :-1].split(len(grid))
    assert_same(kept, grid)
    assert all(VALUES[element].index(value) % 2 == 0 for value in ties.tolist())
    assert_nearest_and_unclipped(w, x * 8)


@pytest.mark.parametrize("element", LARGEST)
@pytest.mark.parametrize("scale_dtype", SCALE_STEPS)
def test_zeros_and_nan_stay_in_their_blocks(device, element, scale_dtype):
    x = torch.randn(2, 4, 16, device=device)
    x[0, :2, :8] = x[1] = 0
    x[0, 2:] /= 100

    def round_trip():
        return decoded(covey.quantize(x, element, (2, 8), scale_dtype=scale_dtype))

    expected = round_trip()
    assert expected.isfinite().all()
    assert not expected[x == 0].any()
    expected[0, 2:] = math.nan
    x[0, 3, 0], x[0, 2, 15] = math.nan, -math.inf
    assert_same(round_trip(), expected)


@pytest.mark.parametrize("element", LARGEST)
@pytest.mark.parametrize("scale_dtype", SCALE_STEPS)
@pytest.mark.parametrize("size", [1e-9, 1e-30, 1e-38, 1e-44])
def test_tiny_values(device, element, scale_dtype, size):
    x = torch.randn(4, 16, device=device) * size
    w = covey.quantize(x, element, (1, 8), scale_dtype=scale_dtype)
    error = (decoded(w) - x).abs()
    assert (error <= x.abs()).all()
    if size > 1e-38:
        assert_nearest_and_unclipped(w, x)


@pytest.mark.parametrize("element", LARGEST)
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, E4M3, E8M0])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_largest_values_come_back_finite(device, element, scale_dtype, dtype):
    x = torch.tensor([[1, -1, 0.9, -0.3]], dtype=dtype, device=device) * torch.finfo(dtype).max
    w = covey.quantize(x, element, (1, -1), scale_dtype=scale_dtype)
    torch.testing.assert_close(w.dequantize(dtype).double(), x.double(), rtol=0.26, atol=0)


def test_a_block_that_no_scale_reaches_is_nan():
    x = torch.tensor([[1e6, 1, 7, 1]])
    w = covey.quantize(x, "int4", (1, 2), scale_dtype=torch.float16)
    assert_same(decoded(w).tolist(), [[math.nan, math.nan, 7.0, 1.0]])


class LargestTemporary(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not (function.is_view or "empty" in str(function) or function._schema.is_mutable):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("shape", [(2, 2, 131, 34), (40, 4, 34)])
def test_slabs_bound_the_memory_of_dequantize_and_change_nothing(monkeypatch, scheme, shape):
    x = torch.randn(shape, dtype=torch.bfloat16)
    w = quantized(x, scheme)
    monkeypatch.setattr(dequantizing, "SLAB_SIZE", 1000)
    with LargestTemporary() as largest:
        actual = w.dequantize(torch.float64)
    assert_same(actual, decoded(w))
    assert 0 < largest.elements <= 2000


def test_no_gradient_reaches_the_weights():
    w = covey.quantize(torch.nn.Linear(8, 4).weight, "e4m3", (1, -1))
    assert w.scales.dtype == torch.float32
    assert not w.dequantize(torch.float32).requires_grad


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(4, 7)}, ValueError, r"x has shape \[4, 7\], .* K must be even"),
        ({"x": torch.ones(8)}, ValueError, "x must be at least 2-D"),
        ({"x": torch.ones(4, 8).int()}, TypeError, "x has dtype torch.int32"),
        ({"x": torch.ones(4, 8).numpy()}, TypeError, "x must be a torch.Tensor"),
        ({"element": "e5m2"}, ValueError, "element must be"),
        ({"block": (1, 0)}, ValueError, "block is"),
        ({"scale_dtype": torch.uint8}, TypeError, "scale_dtype must be"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        covey.quantize(**{"x": torch.ones(4, 8), "element": "int4", "block": (1, 4)} | changes)
