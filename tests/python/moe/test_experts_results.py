"""covey.experts and its gradients against float64, on poisoned memory."""

import itertools

import numpy as np
import pytest
import torch

from experts_checks import (
    ACTIVATIONS,
    GATINGS,
    assert_exact_training,
    assert_layer,
    assert_results,
    assert_same_bits,
    new_layer,
    poisoned_memory,
    training_step,
)
from experts_reference import torch_layer
from gemm_checks import DTYPES, LAYOUTS, lay_out

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_gating = pytest.mark.parametrize("gating", GATINGS)


@each_dtype
@each_gating
def test_activations(device, dtype, gating):
    forms = itertools.cycle(itertools.product([False, True], repeat=2))
    for activation, (biases, transposed) in zip(ACTIVATIONS, forms, strict=False):
        options = {"activation": activation, "gating": gating, "transposed": transposed}
        assert_layer(new_layer(19, 2, 2, dtype=dtype, device=device, biases=biases, **options))


@each_dtype
@each_gating
def test_a_few_tokens(device, dtype, gating):
    """A GPU has its own path for these, if the weights are aligned and not transposed."""
    for tokens, activation in enumerate(ACTIVATIONS, start=1):
        options = {"activation": activation, "gating": gating, "biases": tokens % 2 == 0}
        layer = new_layer(tokens, 3, 3, 264, 72, dtype=dtype, device=device, **options)
        layer.top_k_index[1:2, 1] = 3
        with poisoned_memory():
            out = layer.run()
        assert_results({"out": out}, layer)


@pytest.mark.parametrize(("tokens", "top_k"), [(3, 1), (3, 5), (1, 8), (2, 11), (1, 64)])
@pytest.mark.parametrize("sides", [(1288, 24), (24, 2312)], ids=["long rows", "wide"])
def test_a_few_tokens_with_any_number_of_choices(device, tokens, top_k, sides):
    """A GPU's block then holds several sums, has idle warps, or gives a warp several choices."""
    layer = new_layer(tokens, top_k, 4, *sides, dtype=torch.bfloat16, device=device)
    layer.top_k_index[-1, -1] = 4
    with poisoned_memory():
        out = layer.run()
    assert_results({"out": out}, layer)


@pytest.mark.parametrize(
    ("dtype", "width", "activation", "gating", "biases", "transposed"),
    [
        (torch.bfloat16, 256, "silu", "concatenated", False, False),
        (torch.bfloat16, 200, "gelu", "concatenated", True, True),
        (torch.bfloat16, 200, "gelu_tanh", "interleaved", True, False),
        (torch.float16, 200, "silu", "concatenated", True, False),
        (torch.float16, 256, "relu", "interleaved", False, True),
        (torch.float16, 200, "gelu", "none", True, False),
    ],
    ids=str,
)
def test_hundreds_of_rows_an_expert(device, dtype, width, activation, gating, biases, transposed):
    """Large enough for Hopper to fuse the activation. The CPU has no such threshold."""
    tokens = 700 if device == "cuda" else 70
    options = {"activation": activation, "gating": gating, "transposed": transposed}
    layer = new_layer(
        tokens, 2, 4, 512, width, dtype=dtype, device=device, biases=biases, **options
    )
    layer.top_k_index[layer.top_k_index == 1] = 4
    assert_layer(layer)
    assert_exact_training(layer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [1, 4, 40, 500])
def test_small_integers_are_rounded_as_the_header_says(device, dtype, tokens):
    """All sums are exact, so every path must give the same bits."""
    for gating in GATINGS[:2]:
        options = {"dtype": dtype, "device": device, "activation": "relu", "gating": gating}
        layer = new_layer(tokens, 2, 3, 512, 200, **options)
        layer = layer.map(lambda x: torch.randint_like(x, -1, 2))
        layer.top_k_weights.add_(2).div_(8)
        assert_same_bits(layer.run(), torch_layer(layer))
        assert_same_bits(layer.trainable().run(), torch_layer(layer))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_thousands_of_tokens(device, dtype):
    layer = new_layer(3001, 3, 7, 40, 24, dtype=dtype, device=device)
    assert_layer(layer)
    assert_exact_training(layer)


@each_dtype
def test_odd_sizes(device, dtype):
    for tokens, hidden_size, width in [(1, 33, 7), (3, 1, 1), (37, 67, 129)]:
        assert_layer(new_layer(tokens, 3, 2, hidden_size, width, dtype=dtype, device=device))


@each_dtype
def test_routing_weights_of_any_dtype(device, dtype):
    for tokens, weights_dtype in zip(itertools.cycle([2, 9]), DTYPES):
        layer = new_layer(tokens, 2, 2, dtype=dtype, device=device)
        weights = torch.empty_like(layer.top_k_weights, dtype=weights_dtype).uniform_(0.25, 1)
        assert_layer(layer._replace(top_k_weights=weights))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tokens", [2, 21])
def test_layouts(device, layout, tokens):
    def laid_out(x):
        return lay_out(x.flatten(0, -2), layout, device).unflatten(0, x.shape[:-1])

    layer = new_layer(tokens, 2, 3, dtype=torch.float16, device=device).map(laid_out)
    index = layer.top_k_index.int().T.repeat_interleave(3, dim=1).T[1::3]
    assert_layer(layer._replace(top_k_index=index))


def test_broadcast_inputs(device):
    layer = new_layer(device=device)
    layer = layer.map(lambda x: x[:1].expand_as(x))
    assert_layer(layer._replace(top_k_index=layer.top_k_index[:, :1].expand(-1, 2)))


def test_negated_views(device):
    layer = new_layer(device=device)
    negated = layer._replace(top_k_index=torch._neg_view(-layer.top_k_index))
    assert_layer(negated.map(lambda x: torch._neg_view(-x)))


@pytest.mark.parametrize("tokens", [3, 1500])
def test_the_same_bits_each_time(device, tokens):
    sides = (512, 256) if device == "cuda" else (32, 16)
    layer = new_layer(tokens, 4, 5, *sides, dtype=torch.bfloat16, device=device)
    d_out = torch.randn_like(layer.hidden)
    first, *others = [(layer.run(), training_step(layer.trainable(), d_out)) for _ in range(3)]
    assert_same_bits(others, [first] * 2)


def test_numpy_arrays():
    layer = new_layer(transposed=True)
    arrays = layer.map(torch.Tensor.numpy)
    out = arrays._replace(top_k_index=np.asfortranarray(layer.top_k_index.numpy())).run()
    assert isinstance(out, np.ndarray)
    assert_results({"out": torch.from_numpy(out)}, layer)
