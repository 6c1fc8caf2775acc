"""What a Quantized holds, stands for and refuses."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import covey
from covey._torch import dequantizing
from quantized_checks import (
    E4M3,
    E8M0,
    SCHEMES,
    assert_same,
    decoded,
    exact_weights,
    quantized,
    replaced,
    scattered,
)


def test_it_holds_the_given_tensors():
    data, scales = torch.zeros(3, 10, 32, dtype=torch.uint8), torch.ones(3, 10, 2)
    w = covey.Quantized(data, scales, "e2m1", [1, np.int64(32)], 0.1)
    for each in (w, w.mT):
        assert each.data is data
        assert each.scales is scales
        assert (each.element, each.block, each.ndim) == ("e2m1", (1, 32), 3)
        assert each.device == data.device
        assert_same(each.global_scale, torch.tensor(0.1))
    assert (w.shape, w.mT.shape, w.mT.mT.shape) == ((3, 10, 64), (3, 64, 10), (3, 10, 64))
    assert repr(w.mT) == (
        "<covey.Quantized [3, 10, 64].mT of e2m1 in blocks of (1, 32), "
        "with torch.float32 scales and a global scale, on cpu>"
    )
    with pytest.raises(AttributeError):
        w.scales = scales


@pytest.mark.parametrize("element", ["e4m3", "e2m1", "int4"])
@pytest.mark.parametrize("scale_dtype", [E4M3, E8M0])
def test_every_code_under_every_scale(device, element, scale_dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    data = codes.expand(256, 256).view(E4M3 if element == "e4m3" else torch.uint8)
    w = covey.Quantized(data, codes.view(scale_dtype)[:, None], element, (1, -1), 0.3)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        assert_same(w.dequantize(dtype), decoded(w).to(dtype))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("shape", [(130, 134), (2, 3, 6, 34), (0, 4), (4, 0), (0, 2, 2)])
def test_dequantize_in_any_layout(device, scheme, shape):
    w = scattered(quantized(torch.randn(shape, device=device), scheme))
    assert_same(w.dequantize(torch.float64), decoded(w))
    assert_same(w.mT.dequantize(torch.float64), decoded(w).mT)


@pytest.mark.parametrize("shape", [(), (3,), (3, 1), (3, 2), (3, 12)])
def test_each_form_of_global_scale(monkeypatch, shape):
    monkeypatch.setattr(dequantizing, "SLAB_SIZE", 170)
    w = replaced(exact_weights("nvfp4", 3, 12, 34), global_scale=torch.rand(shape))
    expected = decoded(w)
    assert_same(w.dequantize(torch.float64), expected)
    masks = torch.tensor([True, False, True]), torch.tensor([2, 2, 0])
    for index in (1, -1, slice(1, None), None, (None, 2), [2, 0], *masks):
        assert_same(decoded(w[index]), expected[index])
        assert_same(w.mT[index].dequantize(torch.float64), expected.mT[index])
    assert_same([decoded(matrix) for matrix in w], list(expected))
    assert w[1].data.data_ptr() == w.data[1].data_ptr()


@pytest.mark.parametrize("index", [(0, 1), (..., 0), 3, (slice(None), slice(2))])
def test_only_matrices_can_be_indexed(index):
    with pytest.raises(IndexError):
        exact_weights("mxfp4", 3, 4, 32)[index]


def saved_and_loaded(w):
    file = io.BytesIO()
    torch.save(w, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("scheme", ["block_fp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(
    "through", [copy.deepcopy, saved_and_loaded, lambda w: pickle.loads(pickle.dumps(w))]
)
def test_copies(scheme, through):
    w = exact_weights(scheme, 2, 4, 32).mT
    assert_same(decoded(through(w)), decoded(w))


@pytest.mark.parametrize("through", [copy.deepcopy, saved_and_loaded])
def test_copies_share_what_the_originals_shared(through):
    w = exact_weights("nvfp4", 4, 32)
    copied, scales = through([w, w.scales])
    assert copied.scales.data_ptr() == scales.data_ptr() != w.scales.data_ptr()


def test_moving(device):
    w = exact_weights("nvfp4", 2, 4, 32).mT
    assert w.to("cpu").data is w.data
    assert_same(decoded(w.to(device)), decoded(w).to(device))
    assert w.to("meta").dequantize(torch.float16).shape == (2, 32, 4)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"element": "nf4"}, ValueError, "element must be 'e4m3', 'e2m1' or 'int4', not 'nf4'"),
        ({"element": E4M3}, TypeError, "element must be"),
        ({"element": "e4m3"}, TypeError, "data has dtype torch.uint8; e4m3 is stored as"),
        ({"data": np.zeros((3, 6, 16), np.uint8)}, TypeError, "data must be a torch.Tensor"),
        ({"data": torch.zeros(3, 6, 4, dtype=torch.int32)}, TypeError, "data has dtype"),
        ({"data": torch.zeros(16, dtype=torch.uint8)}, ValueError, "data must be at least 2-D"),
        ({"block": 16}, TypeError, "block must be two ints"),
        ({"block": (1, 16.0)}, TypeError, "block must be two ints"),
        ({"block": (16,)}, ValueError, r"block is \(16,\)"),
        ({"block": (0, 16)}, ValueError, r"block is \(0, 16\)"),
        ({"block": (1, -2)}, ValueError, r"block is \(1, -2\)"),
        ({"scales": None}, TypeError, "scales must be a torch.Tensor"),
        ({"scales": torch.ones(3, 2, 6)}, ValueError, r"scales has shape .* need \[3, 6, 2\]"),
        ({"scales": torch.ones(6, 2)}, ValueError, r"scales has shape \[6, 2\]"),
        ({"scales": torch.ones(3, 6, 2).double()}, TypeError, "scales has dtype torch.float64"),
        ({"scales": torch.ones(3, 6, 2).byte()}, TypeError, "view as torch.float8_e8m0fnu"),
        ({"scales": torch.ones(3, 6, 2).to_sparse()}, TypeError, "scales has layout"),
        ({"scales": torch.ones(3, 6, 2, device="meta")}, ValueError, "scales is on meta, but data"),
        ({"scales": torch.ones(3, 6, 2).requires_grad_()}, ValueError, "scales requires a grad"),
        ({"global_scale": "1"}, TypeError, "global_scale must be a real number"),
        ({"global_scale": torch.ones(3).half()}, TypeError, "global_scale has dtype"),
        ({"global_scale": torch.ones(2)}, ValueError, r"global_scale has shape \[2\]"),
        ({"global_scale": torch.ones(3, 4)}, ValueError, "equal runs of a matrix's 6 rows"),
        ({"global_scale": torch.ones(3, 0)}, ValueError, "global_scale has shape"),
        ({"global_scale": torch.ones(3, 1, 1)}, ValueError, "global_scale has shape"),
        ({"global_scale": torch.ones((), device="meta")}, ValueError, "global_scale is on meta"),
        ({"global_scale": torch.ones(3).requires_grad_()}, ValueError, "global_scale requires"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        replaced(exact_weights("nvfp4", 3, 6, 32), **changes)


@pytest.mark.parametrize("dtype", [None, torch.int32, E4M3, "float32"])
def test_dequantize_refuses_other_dtypes(dtype):
    with pytest.raises(TypeError, match="dtype must be"):
        exact_weights("int4", 2, 2).dequantize(dtype)


@pytest.mark.parametrize("stack", [(), (1,), (3,), (1, 3)])
def test_a_global_scale_of_shape_one_is_one_number(stack):
    w, scale = exact_weights("nvfp4", *stack, 6, 32), torch.ones(1)
    held = replaced(w, global_scale=scale)
    scale.fill_(0.5)
    assert_same(held.dequantize(torch.float32), decoded(replaced(w, global_scale=0.5)).float())


def test_a_cast_points_to_dequantize():
    with pytest.raises(TypeError, match=r"dequantize\(torch\.float16\)"):
        exact_weights("int4", 6, 32).to(torch.float16)


def test_blocks_that_are_not_flattened_get_a_hint():
    blocks, scales = torch.zeros(3, 6, 2, 16, dtype=torch.uint8), torch.ones(3, 6, 2)
    with pytest.raises(ValueError, match=r"pass data\.flatten\(-2\)"):
        covey.Quantized(blocks, scales, "e2m1", (1, 32))
    with pytest.raises(ValueError, match=r"need \[3, 6, 2\]$"):
        covey.Quantized(blocks.flatten(-2), scales[..., 0], "e2m1", (1, 32))
