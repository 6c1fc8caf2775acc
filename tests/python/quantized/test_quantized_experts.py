"""An expert layer whose stacks are quantised."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import covey
from experts_checks import Layer, assert_results, new_layer, poisoned_memory, training_step
from launch_checks import capture, kernels_of_warm_calls
from quantized_checks import (
    SCHEMES,
    assert_same,
    exact_weights,
    layer_step,
    plain_layer,
    quantized_layer,
    replaced,
    scattered,
)


def assert_layer(layer):
    d_out = torch.randn_like(layer.hidden)
    with poisoned_memory():
        results = layer_step(layer, d_out)
    assert_results({"out": layer.run()}, plain_layer(layer), context="Without gradients.")
    assert_results(results, plain_layer(layer), d_out, "In training.")


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "options",
    [
        {"tokens": 1, "biases": False},
        {"tokens": 40, "gating": "interleaved", "transposed": True, "dtype": torch.float16},
    ],
)
def test_results_and_gradients(device, scheme, options):
    assert_layer(quantized_layer(scheme, hidden_size=136, width=66, device=device, **options))


@pytest.mark.parametrize("plain", ["gate_up", "down"])
def test_one_plain_stack_gets_its_gradient(device, plain):
    layer = quantized_layer("nvfp4", device=device)
    assert_layer(layer._replace(**{plain: getattr(plain_layer(layer), plain)}))


def test_any_strides_and_two_schemes(device):
    layer = quantized_layer("nvfp4", device=device)
    down = exact_weights("block_fp8", *layer.down.shape, device=device)
    assert_layer(layer._replace(gate_up=scattered(layer.gate_up), down=scattered(down)))


def test_weights_that_are_stored_transposed(device):
    layer = quantized_layer("mxfp4", device=device, transposed=True)
    stacks = {
        name: exact_weights("mxfp4", *getattr(layer, name).shape, device=device)
        for name in ("gate_up", "down")
    }
    assert_layer(layer._replace(**stacks))


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"top_k": 0}, {"width": 0}, {"hidden_size": 0}])
def test_empty_sides(device, sizes):
    assert_layer(quantized_layer("nvfp4", device=device, **sizes))


def silu_gate(p):
    gate, up = p.float().chunk(2, -1)
    return (torch.nn.functional.silu(gate) * up).to(p.dtype)


def test_a_function_as_the_activation(device):
    layer = quantized_layer("int4", device=device)
    d_out = torch.randn_like(layer.hidden)
    results = layer_step(layer._replace(activation=silu_gate), d_out)
    assert_results(results, plain_layer(layer), d_out)


@pytest.mark.parametrize("clamp", ["before", "after", "gpt_oss"])
def test_with_a_clamp(device, clamp):
    """Plain weights of the same values differ only by the order of their sums."""
    layer = quantized_layer("mxfp4", device=device, dtype=torch.float16, gating="interleaved")
    d_out = torch.randn_like(layer.hidden)

    def forward(layer):
        return layer.run(lambda *x, **options: covey.experts(*x, **options, clamp=clamp, limit=0.5))

    expected = training_step(plain_layer(layer).trainable(), d_out, forward)
    results = {"whole": forward(layer), **layer_step(layer, d_out, forward)}
    for name, actual in results.items():
        wanted = expected["out" if name == "whole" else name]
        assert (actual - wanted).abs().max() <= 2**-9 * wanted.abs().max(), name


def test_a_nan_scale_spoils_only_its_own_outputs(device):
    layer = quantized_layer("int4", tokens=30, top_k=1, device=device)
    expected = layer.run()
    layer.down.scales[2, 5, 0] = math.nan
    expected[layer.top_k_index[:, 0] == 2, 5] = math.nan
    assert expected.isnan().any()
    assert_same(layer.run(), expected)


def test_autocast_lowers_all_but_the_weights(device):
    layer = quantized_layer("block_fp8", device=device)
    wide = layer.map(lambda x: x.float() if torch.is_tensor(x) else x)
    d_out = torch.randn_like(layer.hidden)
    expected = layer_step(layer._replace(top_k_weights=wide.top_k_weights), d_out)
    with torch.autocast(device, torch.bfloat16):
        actual = layer_step(wide, d_out)
    assert actual["out"].dtype == torch.bfloat16
    assert_same(actual, {name: x.to(actual[name].dtype) for name, x in expected.items()})


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(device, use_reentrant):
    layer = quantized_layer("nvfp4", device=device, biases=False)
    d_out = torch.randn_like(layer.hidden)
    hidden = layer.hidden.clone().requires_grad_()
    checkpoint(covey.experts, hidden, *layer[1:5], use_reentrant=use_reentrant).backward(d_out)
    assert_same(hidden.grad, layer_step(layer, d_out)["hidden"])


@pytest.mark.parametrize("stack", ["gate_up", "down"])
@pytest.mark.parametrize("part", ["data", "scales", "global_scale"])
def test_weights_that_change_before_the_backward_pass_are_noticed(stack, part):
    layer = quantized_layer("nvfp4")
    out = layer._replace(hidden=layer.hidden.requires_grad_()).run()
    getattr(getattr(layer, stack), part).zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_training_keeps_no_copy_of_the_weights():
    layer, saved = quantized_layer("nvfp4", biases=False), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        layer._replace(hidden=layer.hidden.requires_grad_()).run()
    stored = {x.data_ptr() for w in (layer.gate_up, layer.down) for x in (w.data, w.scales)}
    assert {x.data_ptr() for x in saved if x.ndim == 3} == stored


def in_float32(p):
    return silu_gate(p).float()


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"hidden": x.hidden.float()}, TypeError, "gate_up is quantised, so hidden must"),
        (lambda x: {"hidden": x.down[0]}, TypeError, "hidden must be a torch.Tensor, not Quant"),
        (lambda x: {"down_bias": x.down[0]}, TypeError, "down_bias must be a torch.Tensor"),
        (lambda x: {"down": x.down[0]}, ValueError, "down must be 3-D"),
        (lambda x: {"down": x.down[None]}, ValueError, "down must be 3-D"),
        (lambda x: {"down": x.down[1:]}, ValueError, "numbers of experts differ"),
        (lambda x: {"down": x.down.mT}, ValueError, r"hidden sizes .* down has \[4, 16, 24\]"),
        (lambda x: {"activation": in_float32}, TypeError, "activation's result has dtype"),
    ],
)
def test_refusals(where, change, error, message):
    layer = quantized_layer("nvfp4", biases=False, device=where)
    with pytest.raises(error, match=message):
        layer._replace(**change(layer)).run()


def test_numpy_arrays_beside_it_are_refused():
    layer = quantized_layer("int4", dtype=torch.float16, biases=False)
    with pytest.raises(TypeError, match=r"gate_up must be a numpy\.ndarray like hidden, not Quant"):
        covey.experts(*(x.numpy() for x in layer[:3]), layer.gate_up, layer.down)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_replay_follows_new_routing_and_scales(tokens):
    layer = quantized_layer("mxfp4", tokens, hidden_size=256, width=128, device="cuda")
    layer = layer._replace(down=replaced(layer.down, global_scale=0.5))
    d_out = torch.randn_like(layer.hidden)
    graph, (out, results) = capture(lambda: (layer.run(), layer_step(layer, d_out)))
    layer.top_k_index.random_(0, 4)
    layer.down.global_scale.fill_(2)
    graph.replay()
    assert_results({"out": out}, plain_layer(layer))
    assert_results(results, plain_layer(layer), d_out)


@pytest.mark.gpu
def test_warm_calls_neither_copy_nor_wait(tmp_path):
    layer = quantized_layer("block_fp8", hidden_size=256, width=128, device="cuda")
    layer = layer._replace(down=replaced(layer.down, global_scale=0.5))
    kernels = kernels_of_warm_calls(layer.run, 2, tmp_path)
    assert kernels
    assert all(name.startswith("covey_") for name in kernels), kernels


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["block_fp8", "mxfp4"])
def test_a_call_of_64_tokens_borrows_under_8_mib(scheme):
    """Qwen3-30B-A3B's sizes. One expert's weights in 16 bits would take 9 MiB."""
    experts, hidden_size, width = 128, 2048, 768
    gate_up, down = (
        exact_weights(scheme, 1, *sides, device="cuda")[[0] * experts]
        for sides in [(2 * width, hidden_size), (hidden_size, width)]
    )
    small = new_layer(64, 8, experts, hidden_size, 0, dtype=torch.bfloat16, device="cuda")
    layer = Layer(*small[:3], gate_up, down)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = layer.run()
    assert torch.cuda.max_memory_allocated() - before - out.nbytes < 8 * 2**20
    assert out.isfinite().all()
