"""covey.scaled_dot_product_attention, beside torch's math back end."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import covey
from score_checks import assert_as_exact
from training_checks import assert_same

sdpa = covey.scaled_dot_product_attention


def torchs(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*arguments, **options)


def tensors(query=(2, 4), key=(2, 4), value=None, **where):
    """For those leading sides."""
    value = key if value is None else value
    return [torch.randn(x, **where) for x in ((*query, 5, 16), (*key, 7, 16), (*value, 7, 8))]


def trained(function, inputs, dtype=None, **options):
    inputs = [
        x.detach().to(dtype or x.dtype).requires_grad_() if x.is_floating_point() else x
        for x in inputs
    ]
    out = function(*inputs, **options)
    d_out = torch.arange(out.numel(), device=out.device).view(out.shape) % 5 - 2
    gradients = torch.autograd.grad(out, [x for x in inputs if x.requires_grad], d_out.to(out))
    return {"out": out} | {f"gradient {i}": x for i, x in enumerate(gradients)}


def assert_like_torch(inputs, **options):
    plain, exact = (trained(torchs, inputs, x, **options) for x in (None, torch.float64))
    assert_as_exact(trained(sdpa, inputs, **options), plain, exact, inputs[0].dtype)
    unrecorded = {"out": sdpa(*inputs, **options)}
    assert_as_exact(unrecorded, plain, {"out": exact["out"]}, inputs[0].dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": -0.4}])
def test_options(device, dtype, options):
    assert_like_torch(tensors(dtype=dtype, device=device), **options)


@pytest.mark.parametrize(
    ("query", "key", "value", "enable_gqa"),
    [
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((3,), (), (1,), False),
        ((), (3,), (2, 1), False),
        ((2, 4), (2, 1), (2, 1), False),
        ((2, 4), (2, 1), (2, 4), False),
        ((2, 1), (1, 4), (4,), False),
        ((1, 4), (2, 4), (2, 4), False),
        ((0, 4), (1, 4), (1, 4), False),
        ((2, 3, 4), (2, 3, 1), (2, 3, 1), False),
        ((2, 1, 3, 4), (2, 1, 4), (3, 1), False),
        ((6,), (2,), (2,), True),
        ((2, 6), (2, 2), (2, 2), True),
        ((2, 6), (2, 2), (1, 3), True),
        ((2, 6), (1,), (3,), True),
        ((3, 2, 6), (2, 3), (1, 1, 3), True),
    ],
)
def test_leading_sides_broadcast(device, query, key, value, enable_gqa):
    inputs = tensors(query, key, value, device=device)
    assert_like_torch(inputs, enable_gqa=enable_gqa)
    scores = torchs(*inputs[:2], inputs[1], enable_gqa=enable_gqa).shape[:-2]
    for shape in (5, 7), (*scores, 5, 7), (*scores[:1], *[1] * len(scores[1:]), 1, 7):
        mask = torch.randn(shape, device=device)
        for each in mask, mask > -0.5:
            assert_like_torch([*inputs, each], enable_gqa=enable_gqa)


@pytest.mark.parametrize("mask_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(), (7,), (5, 1), (4, 5, 7), (2, 1, 1, 7)])
def test_float_masks(device, mask_dtype, shape):
    mask = torch.randn(shape, dtype=mask_dtype, device=device)
    inputs = tensors(dtype=torch.bfloat16, device=device)
    if shape[-1:] == (7,):
        assert_like_torch([*inputs, mask])
    else:  # It shifts whole rows, which changes nothing.
        torch.testing.assert_close(sdpa(*inputs, mask), sdpa(*inputs))


@pytest.mark.parametrize("hidden", [False, -math.inf, torch.finfo(torch.float32).min])
def test_a_row_with_nothing_to_attend_to(device, hidden):
    mask = torch.full((5, 7), True if hidden is False else 0.0, device=device)
    mask[1] = mask[:, 2] = hidden
    assert_like_torch([*tensors(device=device), mask])


def test_is_causal_combines_with_a_mask(device):
    inputs, mask = tensors(device=device), torch.rand(5, 7, device=device) < 0.7
    torch.testing.assert_close(sdpa(*inputs, mask, is_causal=True), torchs(*inputs, mask.tril()))


@pytest.mark.parametrize(("kind", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_torchs_causal_biases(device, kind, diagonal):
    inputs = tensors((2, 2), (2, 2), device=device)
    mask = torch.ones(5, 7, dtype=torch.bool, device=device).tril(diagonal)
    torch.testing.assert_close(sdpa(*inputs, kind(5, 7)), torchs(*inputs, mask))
    with pytest.raises(ValueError, match="attn_mask is for 5 queries and 6 keys"):
        sdpa(*inputs, kind(5, 6))
    with pytest.raises(ValueError, match="is_causal must be False"):
        sdpa(*inputs, kind(5, 7), is_causal=True)


def test_a_sequence_first_query_gives_a_sequence_first_result(device):
    z = torch.randn(5, 2, 4, 8, device=device).permute(1, 2, 0, 3)
    out, expected = (f(z, z, z).permute(2, 0, 1, 3) for f in (sdpa, torchs))
    torch.testing.assert_close(out.view(10, 32), expected.reshape(10, 32))


def test_dropout_is_the_batchs(device):
    inputs = tensors(device=device)
    torch.manual_seed(1)
    out = sdpa(*inputs, None, 0.5)
    torch.manual_seed(1)
    assert_same(out, covey.batched_attention(*inputs, dropout=0.5, heads_first=True))


def test_autocast_lowers_the_mask_too(device):
    inputs = [*tensors(device=device), torch.randn(5, 7, device=device).half()]
    with torch.autocast(device, torch.bfloat16):
        out = sdpa(*inputs)
    assert_same(out, sdpa(*(x.bfloat16() for x in inputs)))


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"query": None}, TypeError, "query must be a torch.Tensor, not NoneType"),
        ({"key": ones(2, 4, 7, 16).numpy()}, TypeError, "key must be a torch.Tensor, not ndarray"),
        ({"query": ones(2, 4, 5, 16).int()}, TypeError, "query has dtype torch.int32"),
        ({"value": ones(2, 4, 7, 8).half()}, TypeError, "value has dtype torch.float16, but query"),
        ({"key": ones(16)}, ValueError, "key must be at least 2-D"),
        ({"key": ones(2, 4, 7, 8)}, ValueError, "the dims of query and key differ"),
        ({"value": ones(2, 4, 6, 8)}, ValueError, "the lengths of key and value differ"),
        ({"query": ones(3, 4, 5, 16)}, ValueError, "the leading sides do not broadcast: query has"),
        ({"query": ones(2, 8, 5, 16)}, ValueError, "enable_gqa is False"),
        (
            {"query": ones(2, 6, 5, 16), "enable_gqa": True},
            ValueError,
            "must divide those of query",
        ),
        (
            {"query": ones(2, 1, 5, 16), "enable_gqa": True},
            ValueError,
            "must divide those of query",
        ),
        ({"query": ones(5, 16), "enable_gqa": True}, ValueError, "enable_gqa needs a side"),
        ({"attn_mask": ones(5, 6)}, ValueError, "attn_mask has shape [5, 6], but must broadcast"),
        ({"attn_mask": ones(1, 2, 4, 5, 7)}, ValueError, "must broadcast to [2, 4, 5, 7]"),
        ({"attn_mask": ones(5, 7).double()}, TypeError, "attn_mask has dtype torch.float64"),
        ({"attn_mask": ones(5, 7).byte()}, TypeError, "must be torch.bool or torch.float32"),
        ({"attn_mask": 1.0}, TypeError, "attn_mask must be a torch.Tensor, not float"),
        ({"dropout_p": 1.0}, ValueError, "dropout_p is 1.0; it must be at least 0 and below 1"),
        ({"dropout_p": math.nan}, ValueError, "dropout_p is nan"),
        ({"dropout_p": None}, TypeError, "dropout_p must be a real number"),
        ({"is_causal": 1}, TypeError, "is_causal must be a bool, not int"),
        ({"enable_gqa": None}, TypeError, "enable_gqa must be a bool"),
        ({"scale": "1"}, TypeError, "scale must be a real number or None"),
    ],
)
def test_mistakes(where, change, kind, message):
    call = dict(zip(("query", "key", "value"), tensors(), strict=True)) | change
    with pytest.raises(kind, match=re.escape(message)):
        sdpa(**{name: x.to(where) if torch.is_tensor(x) else x for name, x in call.items()})


def test_arrays_are_refused():
    with pytest.raises(TypeError, match=r"query must be a torch\.Tensor, not ndarray"):
        sdpa(*(x.numpy() for x in tensors()))


@pytest.mark.gpu
def test_a_mask_on_another_device():
    with pytest.raises(ValueError, match="attn_mask is on cpu, but query is on cuda:0"):
        sdpa(*tensors(device="cuda"), torch.ones(5, 7))
