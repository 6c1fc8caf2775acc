"""An expert layer with low-rank adapters, against torch's autograd through the merged weights."""

import io
import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch

import covey
import covey.ops
from experts_checks import GATINGS, assert_same_bits, few_ones, new_layer, poisoned_memory
from experts_reference import torch_layer

STACKS = "gate_up", "down"
wide_layer = partial(new_layer, dtype=torch.float64)


def tensors_for(layer, ranks):
    """The layer's floating-point tensors, and the factors of each stack that has a rank."""
    tensors = layer.floats()
    for name, rank in zip(STACKS, ranks, strict=True):
        stack = tensors[name].mT if layer.transposed else tensors[name]
        experts, n, k = stack.shape
        if rank is not None:
            tensors[f"{name}_a"] = stack.new_empty(experts, rank, k).normal_() / max(k, 1) ** 0.5
            tensors[f"{name}_b"] = stack.new_empty(experts, n, rank).normal_() / max(rank, 1) ** 0.5
    return tensors


def pairs_in(tensors):
    return {x: (tensors[f"{x}_a"], tensors[f"{x}_b"]) for x in STACKS if f"{x}_a" in tensors}


def with_tensors(layer, tensors):
    return layer._replace(**{name: tensors[name] for name in layer.floats()})


def adapted(layer, tensors, function=covey.experts, **options):
    loras = {f"{name}_lora": pair for name, pair in pairs_in(tensors).items()}
    return with_tensors(layer, tensors).run(partial(function, **loras, **options))


def merged(layer, tensors):
    turn = (lambda x: x.mT) if layer.transposed else (lambda x: x)
    stacks = {name: tensors[name] + turn(b @ a) for name, (a, b) in pairs_in(tensors).items()}
    return torch_layer(with_tensors(layer, tensors | stacks))


def step(forward, layer, tensors, d_out, trained=None):
    inputs = {name: tensors[name].detach().requires_grad_() for name in trained or tensors}
    out = forward(layer, tensors | inputs)
    gradients = torch.autograd.grad(out, list(inputs.values()), d_out)
    return {"out": out.detach(), **dict(zip(inputs, gradients, strict=True))}


def widened(tensors):
    return {name: x.double() for name, x in tensors.items()}


def assert_trains_as_merged(layer, tensors, forward=adapted, trained=None):
    d_out = torch.randn_like(layer.hidden)
    actual, expected = (step(each, layer, tensors, d_out, trained) for each in (forward, merged))
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)
    torch.testing.assert_close(forward(layer, tensors), expected["out"], rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("ranks", [(1, 12), (70, None), (None, 3), (0, 0)])
@pytest.mark.parametrize("gating", GATINGS)
@pytest.mark.parametrize("transposed", [False, True])
def test_results_and_gradients(device, ranks, gating, transposed):
    layer = wide_layer(40, device=device, gating=gating, transposed=transposed)
    layer.top_k_index[::3, 1] = -1
    with poisoned_memory():
        assert_trains_as_merged(layer, tensors_for(layer, ranks))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_any_one_or_two_gradients_alone(device, dtype):
    """Small integers, so that nothing is rounded before the last step."""
    layer = new_layer(60, 2, 3, 16, 8, dtype=dtype, device=device, activation="relu")
    tensors = {name: few_ones(x) for name, x in tensors_for(layer, (8, 5)).items()}
    tensors["top_k_weights"] = tensors["top_k_weights"].abs() + 1
    d_out = few_ones(layer.hidden)
    exact = step(merged, layer, widened(tensors), d_out.double())
    assert all(x.any() for x in exact.values())
    for trained in itertools.combinations_with_replacement(tensors, 2):
        with poisoned_memory():
            actual = step(adapted, layer, tensors, d_out, trained)
        assert_same_bits(actual, {name: exact[name].to(dtype) for name in actual})


@pytest.mark.parametrize("empty", ["tokens", "top_k", "hidden_size", "width"])
def test_empty_sides(device, empty):
    layer = wide_layer(device=device, **{empty: 0})
    with poisoned_memory():
        assert_trains_as_merged(layer, tensors_for(layer, (2, 3)))


def test_an_idle_experts_adapter_has_no_effect_and_no_gradient(device):
    layer = new_layer(30, dtype=torch.bfloat16, device=device)
    layer.top_k_index[layer.top_k_index == 1] = 2
    tensors, d_out = tensors_for(layer, (4, 4)), torch.randn_like(layer.hidden)
    expected = step(adapted, layer, tensors, d_out)
    factors = [name for name in tensors if name.endswith(("_a", "_b"))]
    for name in factors:
        tensors[name][1] = math.nan
    assert_same_bits(step(adapted, layer, tensors, d_out), expected)
    assert not any(expected[name][1].any() for name in factors)


def test_strided_and_shared_factors(device):
    layer = wide_layer(device=device)
    tensors = tensors_for(layer, (3, 2))
    tensors["gate_up_a"] = tensors["gate_up_a"][:1].expand(4, -1, -1)
    tensors["down_b"] = tensors["down_b"].permute(1, 2, 0).contiguous().permute(2, 0, 1)
    assert_trains_as_merged(layer, tensors)


@pytest.mark.parametrize("activation", ["identity", torch.tanh])
def test_no_activation_and_the_callers_own(device, activation):
    layer = wide_layer(device=device, gating="none", activation=activation)
    assert_trains_as_merged(layer, tensors_for(layer, (3, 2)))


@pytest.mark.parametrize(
    ("element", "in_fp8"), [("e4m3", False), ("e4m3", True), ("e2m1", False), ("int4", False)]
)
def test_on_quantised_weights(device, element, in_fp8):
    """Weights, tokens and their scales are such that quantising changes only the activations."""
    layer = new_layer(50, 2, 3, 64, 32, dtype=torch.bfloat16, device=device, activation="relu")
    tensors = {name: few_ones(x) for name, x in tensors_for(layer, (8, 8)).items()}
    tensors["top_k_weights"] = torch.ones_like(layer.top_k_weights)
    tensors["down"].zero_()  # So the rounded activations are multiplied by nothing.
    largest = {"e4m3": 448, "e2m1": 6, "int4": 7}[element]
    tensors["gate_up"][..., 0] = largest
    tensors["hidden"][:, :2] = torch.tensor([0, 448])
    tensors["gate_up"][..., 1] = tensors["gate_up_a"][..., 1] = 0
    stored = {name: covey.quantize(tensors[name], element, (1, -1)) for name in STACKS}
    assert_same_bits(stored["gate_up"].dequantize(torch.bfloat16), tensors["gate_up"])
    trained = [name for name in tensors if name not in STACKS]
    d_out, forward = few_ones(layer.hidden), partial(adapted, quantize_activations=in_fp8)
    actual = step(forward, layer, tensors | stored, d_out, trained)
    expected = step(adapted, layer, tensors, d_out, trained)
    assert all(x.any() for x in expected.values())
    assert_same_bits(actual, expected)
    assert_same_bits(forward(layer, tensors | stored), expected["out"])


def test_autocast_keeps_float32_factors_and_gradients(device):
    layer = new_layer(device=device)
    tensors, d_out = tensors_for(layer, (2, 3)), torch.randn_like(layer.hidden).bfloat16()
    lowered = {name: x if name == "top_k_weights" else x.bfloat16() for name, x in tensors.items()}
    actual = step(torch.autocast(device, torch.bfloat16)(adapted), layer, tensors, d_out)
    expected = step(adapted, layer, lowered, d_out)
    assert_same_bits(actual, {k: x if k == "out" else x.float() for k, x in expected.items()})


def test_numpy_arrays():
    layer = wide_layer()
    tensors = tensors_for(layer, (2, None))
    arrays = {name: x.numpy() for name, x in tensors.items()}
    out = adapted(layer._replace(top_k_index=layer.top_k_index.numpy()), arrays)
    np.testing.assert_allclose(out, merged(layer, tensors), rtol=1e-11, atol=1e-11)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize(("activation", "ranks"), [("gelu", (None, 3)), (torch.tanh, (2, 3))])
def test_compiled(activation, ranks):
    layer = wide_layer(gating="none", activation=activation, transposed=True)
    compiled = torch.compile(covey.experts, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_trains_as_merged(layer, tensors_for(layer, ranks), partial(adapted, function=compiled))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:The given buffer is not writable")
def test_an_exported_program_is_saved_and_loaded():
    layer, file = wide_layer(), io.BytesIO()

    class Module(torch.nn.Module):
        def forward(self, tensors):
            return adapted(layer, tensors)

    torch.export.save(torch.export.export(Module(), (tensors_for(layer, (2, 3)),)), file)
    file.seek(0)
    tensors = tensors_for(layer, (2, 3))
    assert_same_bits(torch.export.load(file).module()(tensors), adapted(layer, tensors))


@pytest.mark.gpu
def test_replay_follows_new_routing():
    layer = new_layer(300, 2, 4, 256, 128, dtype=torch.bfloat16, device="cuda")
    tensors, d_out = tensors_for(layer, (16, 16)), torch.randn_like(layer.hidden)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(adapted, layer, tensors, d_out)
    layer.top_k_index.random_(0, 3)
    graph.replay()
    assert_same_bits(results, step(adapted, layer, tensors, d_out))


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("ranks", [(16, 8), (8, None), (None, 16)])
def test_a_large_layer_whose_products_gather_and_take_slabs(ranks, transposed):
    where = {"dtype": torch.bfloat16, "device": "cuda"}
    layer = new_layer(4200, 8, 9, 2056, 72, **where, activation="relu", transposed=transposed)
    layer.top_k_index[::3, 1] = -1
    tensors = {name: few_ones(x) for name, x in tensors_for(layer, ranks).items()}
    d_out = few_ones(layer.hidden)
    exact = step(merged, layer, widened(tensors), d_out.double())
    for trained in (list(tensors), [name for name in tensors if name not in STACKS]):
        with poisoned_memory():
            actual = step(adapted, layer, tensors, d_out, trained)
        assert_same_bits(actual, {name: exact[name].bfloat16() for name in actual})
    assert_same_bits(adapted(layer, tensors), exact["out"].bfloat16())


def factors(a=(4, 2, 16), b=(4, 24, 2), **options):
    return torch.ones(a, **options), torch.ones(b, **options)


@pytest.mark.parametrize(
    ("lora", "error", "words"),
    [
        (factors(a=(4, 3, 16)), ValueError, r"ranks differ: .*\[4, 3, 16\] .* \[4, 24, 2\]$"),
        (factors(a=(4, 2, 24)), ValueError, r"widths differ: .*down_lora\[0\] has \[4, 2, 24\]"),
        (factors(b=(4, 2, 24)), ValueError, r"hidden sizes differ: .*down_lora\[1\]"),
        (factors(b=(3, 24, 2)), ValueError, r"numbers of experts differ: .*down_lora\[1\]"),
        (factors(a=(2, 16)), ValueError, r"down_lora\[0\] must be .*\[experts, rank, width\]"),
        (factors(dtype=torch.float16), TypeError, r"down_lora\[0\] has dtype torch.float16"),
        ((factors()[0], None), TypeError, "down_lora must have both of its factors"),
        ((factors()[0], 2.0), TypeError, r"down_lora\[1\] must be a torch.Tensor"),
        (factors()[0], TypeError, r"down_lora must be a pair \(a, b\) or None, not Tensor"),
        ((*factors(), 2.0), ValueError, "it has 3 members"),
    ],
)
@pytest.mark.parametrize("trains", [False, True])
def test_refusals(lora, error, words, trains):
    layer = new_layer(transposed=trains)
    with pytest.raises(error, match=words):
        (layer.trainable() if trains else layer).run(partial(covey.experts, down_lora=lora))
