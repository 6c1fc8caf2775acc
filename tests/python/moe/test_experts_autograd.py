"""covey.experts with autograd, autocast and an activation of the caller's own."""

import math
import weakref
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import covey
from experts_checks import (
    GATINGS,
    Layer,
    assert_results,
    assert_same_bits,
    assert_trains_like_torch,
    new_layer,
    poisoned_memory,
    training_step,
)
from experts_reference import torch_layer
from leak_checks import assert_no_leak

NAMES = list(new_layer().floats())
wide_layer = partial(new_layer, dtype=torch.float64)


def as_function(layer):
    """The layer as a function of its floating-point tensors."""
    return lambda *tensors: layer._replace(**dict(zip(NAMES, tensors, strict=True))).run()


@pytest.mark.parametrize("gating", GATINGS)
def test_gradcheck(device, gating):
    layer = wide_layer(3, 2, 2, 3, 2, device=device, gating=gating).trainable()
    layer.top_k_index[0, 0] = 2
    inputs = tuple(layer.floats().values())
    assert torch.autograd.gradcheck(as_function(layer), inputs, fast_mode=device == "cuda")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_one_gradient_alone(device, dtype, name):
    layer = new_layer(9, 2, 2, dtype=dtype, device=device)
    d_out, leaf = torch.randn_like(layer.hidden), getattr(layer, name).requires_grad_()
    with poisoned_memory():
        layer.run().backward(d_out)
    assert_results({name: leaf.grad}, layer, d_out)


def test_only_needed_gradients_are_computed():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
            if operator.namespace == "covey":
                seen.append((operator.name(), arguments[-1]))
            return operator(*arguments, **(options or {}))

    layer = new_layer()
    layer.top_k_weights.requires_grad_()
    total = layer.run().sum()
    with Watch():
        total.backward()
    assert seen == [("covey::experts_down_backward", [False, True, False, False])]


def test_broadcast_and_sparse_gradients_of_the_result(device):
    layer = new_layer(device=device).trainable()
    ones = torch.ones(1, 1, device=device).expand_as(layer.hidden)
    assert_results(training_step(layer, ones), layer, ones)
    if device == "cpu":
        assert_results(training_step(layer, ones.to_sparse()), layer, ones)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2)], ids=str)
def test_torch_keeps_a_weights_gradient_without_a_copy(device, transposed, order):
    def reordered(x):
        return x.permute(order).contiguous().permute(order) if x.ndim == 3 else x

    layer = new_layer(device=device, transposed=transposed).map(reordered).trainable()
    d_out, addresses = torch.randn_like(layer.hidden), {}
    for name, x in layer.floats().items():
        x.register_hook(lambda gradient, name=name: addresses.update({name: gradient.data_ptr()}))
    layer.run().backward(d_out)
    gradients = {name: x.grad for name, x in layer.floats().items()}
    assert {name: x.data_ptr() for name, x in gradients.items()} == addresses
    assert_results(gradients, layer, d_out)


def test_the_projection_is_freed_before_the_first_half_runs_backward():
    layer, saved, alive = new_layer().trainable(), [], []

    def pack(x):
        if not any(x is given for given in layer):
            saved.append((x.shape, weakref.ref(x)))
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        out = layer.run()
    assert [shape for shape, _ in saved] == [(18, 32)]
    first_half = out.grad_fn.next_functions[0][0]
    first_half.register_prehook(lambda _: alive.append(saved[0][1]() is not None))
    out.sum().backward()
    assert alive == [False]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    layer = new_layer(device=device).trainable()
    d_out, inputs = torch.randn_like(layer.hidden), layer.floats()
    checkpoint(as_function(layer), *inputs.values(), use_reentrant=reentrant).backward(d_out)
    assert_results({name: x.grad for name, x in inputs.items()}, layer, d_out)


def test_the_result_may_change_in_place_but_not_the_inputs():
    layer = wide_layer()
    assert_trains_like_torch(layer, lambda given: given.run().neg_().neg_())
    out = layer.trainable().run()
    layer.top_k_index.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("name", NAMES)
def test_a_second_derivative_is_refused(name):
    layer = new_layer().trainable()
    (gradient,) = torch.autograd.grad(layer.run().sum(), getattr(layer, name), create_graph=True)
    assert_results({name: gradient}, layer, torch.ones_like(layer.hidden))
    with pytest.raises(NotImplementedError, match="expert layer has no second derivative"):
        gradient.sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_is_refused():
    layer = new_layer()
    with forward_ad.dual_level(), pytest.raises(ValueError, match="down has a forward-mode"):
        layer._replace(down=forward_ad.make_dual(layer.down, layer.down)).run()


def test_autocast_leaves_the_routing_weights_alone(device):
    layer = new_layer(device=device).trainable()
    low = layer.map(torch.Tensor.bfloat16)._replace(top_k_weights=layer.top_k_weights).trainable()
    d_out = torch.randn_like(low.hidden)
    expected = {name: x.float() for name, x in training_step(low, d_out).items()}
    expected["out"] = expected["out"].bfloat16()
    forward = torch.autocast(device, torch.bfloat16)(Layer.run)
    assert_same_bits(training_step(layer, d_out, forward), expected)
    with torch.no_grad():
        assert_same_bits(forward(layer), low.run())


@pytest.mark.parametrize("transposed", [False, True])
def test_a_function_with_a_parameter_and_its_own_projection(device, transposed):
    mix = torch.randn(7, 16, dtype=torch.float64, device=device, requires_grad=True)
    layer = wide_layer(device=device, transposed=transposed, activation=lambda p: p.tanh() @ mix)
    gate_up = layer.gate_up[:, :, :7] if transposed else layer.gate_up[:, :7]
    layer = layer._replace(gate_up=gate_up, gate_up_bias=layer.gate_up_bias[:, :7])
    layer.top_k_index[3] = 4
    assert_trains_like_torch(layer)
    d_mix = [torch.autograd.grad(run(layer).sum(), mix) for run in (Layer.run, torch_layer)]
    torch.testing.assert_close(*d_mix, rtol=1e-12, atol=1e-12)


def test_a_function_sees_sorted_rows_and_is_ignored_in_skipped_ones(device):
    seen = []

    def spoil_the_skipped(p):
        seen.append(p.detach())
        is_skipped = torch.arange(len(p), device=device) >= len(p) - 3
        return p * torch.where(is_skipped, math.nan, 1)[:, None]

    layer = wide_layer(device=device, gating="none", activation="identity")
    layer.top_k_index[::4, 1] = 4

    def spoiled(layer):
        return layer._replace(activation=spoil_the_skipped).run()

    with poisoned_memory():
        assert_trains_like_torch(layer, spoiled)
    with torch.no_grad():
        spoiled(layer)
    order = covey.route(layer.top_k_index, 4).order[:-3].long()
    chosen, tokens = layer.top_k_index.flatten()[order], layer.hidden[order // 2]
    rows = (layer.gate_up[chosen] @ tokens[:, :, None])[:, :, 0] + layer.gate_up_bias[chosen]
    for projection, skipped in zip(seen, (rows[0], 0 * rows[0]), strict=True):
        expected = torch.cat([rows, skipped.expand(3, -1)])
        torch.testing.assert_close(projection, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("skipped", [slice(0, None, 3), slice(None)], ids=["some", "all"])
@pytest.mark.parametrize("no_expert", [-1, 4])
@pytest.mark.parametrize(
    "normalise",
    [
        lambda p: p / p.norm(dim=1, keepdim=True),
        lambda p: (p - p.mean(1, keepdim=True)).norm(dim=1, keepdim=True).reciprocal() * p,
    ],
    ids=["norm", "deviation"],
)
def test_skipped_choices_never_reach_a_functions_gradient(device, skipped, no_expert, normalise):
    gain = torch.rand(16, dtype=torch.float64, device=device, requires_grad=True)
    layer = wide_layer(device=device, gating="none", activation=lambda p: gain * normalise(p))
    layer.top_k_index[skipped] = no_expert
    d_gain = [torch.autograd.grad(run(layer).sum(), gain) for run in (Layer.run, torch_layer)]
    torch.testing.assert_close(*d_gain, rtol=1e-12, atol=1e-12)
    assert_trains_like_torch(layer)


def test_autocast_lowers_a_functions_result(device):
    layer = new_layer(device=device, gating="none", activation=lambda p: p.float().relu())
    with torch.autocast(device, torch.bfloat16):
        out = layer.run()
    low = layer.map(torch.Tensor.bfloat16)._replace(top_k_weights=layer.top_k_weights)
    assert_results({"out": out}, low._replace(activation="relu"))


@pytest.mark.usefixtures("route")
def test_no_leak():
    layer = new_layer(2)
    trained = layer.trainable()

    def one_round():
        covey.route(layer.top_k_index, 4)
        training_step(trained, layer.run())
        with pytest.raises(ValueError, match="differ"):
            layer._replace(down=layer.down[1:]).run()

    assert_no_leak(one_round, [*layer[:7], *trained[:7]])
