"""Expert layers to test, and comparisons with the reference."""

import contextlib
from typing import Any, NamedTuple
from unittest import mock

import torch

import covey
from covey import _native
from experts_reference import FUNCTIONS, bounded_layer, torch_layer
from gemm_checks import assert_within, describe

ACTIVATIONS = list(FUNCTIONS)
GATINGS = ["concatenated", "interleaved", "none"]


class Layer(NamedTuple):
    """The arguments of covey.experts."""

    hidden: Any
    top_k_index: Any
    top_k_weights: Any
    gate_up: Any
    down: Any
    gate_up_bias: Any = None
    down_bias: Any = None
    activation: Any = "silu"
    gating: Any = "concatenated"
    transposed: Any = False

    def floats(self):
        named = zip(self._fields[:7], self, strict=False)
        return {name: x for name, x in named if x is not None and name != "top_k_index"}

    def map(self, change):
        return self._replace(**{name: change(x) for name, x in self.floats().items()})

    def trainable(self):
        return self.map(lambda x: x.detach().requires_grad_())

    def run(self, function=covey.experts):
        return function(*self[:5], **dict(zip(self._fields[5:], self[5:], strict=True)))

    def __str__(self):
        named = self._asdict().items()
        return "; ".join(f"{name} {describe(x) if torch.is_tensor(x) else x}" for name, x in named)


def new_layer(
    tokens=9,
    top_k=2,
    experts=4,
    hidden_size=24,
    width=16,
    *,
    dtype=torch.float32,
    device="cpu",
    biases=True,
    **options,
):
    """Every value along the way is of order 1. A token may choose an expert twice."""
    projection = width if options.get("gating") == "none" else 2 * width

    def normal(*shape):
        return torch.randn(*shape, dtype=dtype, device=device)

    def stack(rows, columns):
        sides = (columns, rows) if options.get("transposed") else (rows, columns)
        return normal(experts, *sides) / max(columns, 1) ** 0.5

    return Layer(
        normal(tokens, hidden_size),
        torch.randint(max(experts, 1), (tokens, top_k), device=device),
        torch.empty(tokens, top_k, dtype=dtype, device=device).uniform_(0.25, 1),
        stack(projection, hidden_size),
        stack(hidden_size, width),
        normal(experts, projection) if biases else None,
        normal(experts, hidden_size) if biases else None,
        **options,
    )


@contextlib.contextmanager
def poisoned_memory():
    """All of covey's new tensors, a GPU's scratch too, start as NaN or -1.

    With the direct route closed, they come from these three functions.
    """

    def poisoning(make):
        def poisoned(*arguments, **options):
            tensor = make(*arguments, **options)
            tensor.untyped_storage().fill_(0xFF)
            return tensor

        return poisoned

    names = "empty", "empty_like", "empty_strided"
    _native.direct_route(False)
    try:
        with mock.patch.multiple(torch, **{x: poisoning(getattr(torch, x)) for x in names}):
            yield
    finally:
        _native.direct_route(True)


def training_step(layer, d_out, forward=Layer.run):
    """`out` and the gradients, by name, for a layer whose tensors need them."""
    out, inputs = forward(layer), layer.floats()
    gradients = torch.autograd.grad(out, list(inputs.values()), d_out)
    return {"out": out.detach(), **dict(zip(inputs, gradients, strict=True))}


def assert_results(results, layer, d_out=None, context=""):
    expected = bounded_layer(layer, d_out)
    for name, actual in results.items():
        assert actual.dtype == (layer.hidden if name == "out" else getattr(layer, name)).dtype
        bounded = expected[name]
        assert_within(actual, bounded.value, bounded.error, f"In {name}. {context} {layer!s}")


def assert_layer(layer):
    """The whole layer in one call, and a training step through its halves."""
    d_out = torch.randn_like(layer.hidden)
    with poisoned_memory():
        out = layer.run()
        results = training_step(layer.trainable(), d_out)
    assert_results({"out": out}, layer, context="Without gradients.")
    assert_results(results, layer, d_out, "In training.")


def few_ones(x):
    """Of x's shape: zeros, ones and minus ones. A stack has about two that are not 0 in a line."""
    density = 3 / max(x.shape[1:]) if x.ndim == 3 else 1
    return torch.randint_like(x, -1, 2) * (torch.rand(x.shape, device=x.device) < density)


def assert_exact_training(layer):
    """With the layer's shapes and routing, but values that only the last step has to round.

    The reference's bounds on long 16-bit sums are wide, and this leaves no room at all.
    """
    layer = layer.map(few_ones)._replace(activation="relu")
    layer.top_k_weights.abs_().add_(1)
    d_out = few_ones(layer.hidden)
    with poisoned_memory():
        results = {"whole": layer.run(), **training_step(layer.trainable(), d_out)}
    exact = training_step(layer.map(torch.Tensor.double).trainable(), d_out.double(), torch_layer)
    for name, actual in results.items():
        expected = exact["out" if name == "whole" else name].to(actual.dtype).double()
        assert_within(actual, expected, 0, f"In {name}. {layer!s}")


def assert_trains_like_torch(layer, forward=Layer.run):
    """For float64, where the two differ by far less than any fault would."""
    layer, d_out = layer.trainable(), torch.randn_like(layer.hidden)
    actual, expected = (training_step(layer, d_out, each) for each in (forward, torch_layer))
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_routing(routing, index, experts):
    keys = index.flatten().cpu().long()
    keys = keys.where((keys >= 0) & (keys < experts), experts)
    order = keys.argsort(stable=True)
    expected = keys.bincount(minlength=experts + 1)[:experts].cumsum(0), order, order.argsort()
    assert all(vector.device == index.device for vector in routing)
    assert_same_bits([vector.cpu() for vector in routing], [vector.int() for vector in expected])
