"""An expert layer's clamped gates, against torch's autograd."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import covey
from experts_checks import Layer, assert_same_bits, new_layer, training_step
from experts_reference import FUNCTIONS, gate_and_up, torch_layer

CLAMPS = ["before", "after", "gpt_oss"]


def clamped(clamp, limit, function=covey.experts):
    return partial(Layer.run, function=partial(function, clamp=clamp, limit=limit))


def in_torch(clamp, limit):
    def capped(x):
        """Not torch.clamp, whose slope at the limit differs between releases."""
        return x.masked_fill(x > limit, limit)

    def forward(layer):
        def gate(p):
            g, u = (p[:, at] for at in gate_and_up(layer.gating, p.shape[1] // 2))
            f, v = FUNCTIONS[layer.activation], -capped(-capped(u))
            if clamp == "after":
                return capped(f(g)) * v
            x = capped(g)
            return f(x) * v if clamp == "before" else (v + 1) * x * torch.sigmoid(1.702 * x)

        return torch_layer(layer._replace(activation=gate))

    return forward


def assert_trains_like_torch(layer, clamp, limit, tolerance):
    d_out, forward = torch.randn_like(layer.hidden), clamped(clamp, limit)
    wide = layer.map(torch.Tensor.double).trainable()
    expected = training_step(wide, d_out.double(), in_torch(clamp, limit))
    actual = {"whole": forward(layer), **training_step(layer.trainable(), d_out, forward)}
    torch.testing.assert_close(
        actual,
        {"whole": expected["out"], **expected},
        rtol=tolerance,
        atol=tolerance,
        check_dtype=False,
    )


@pytest.mark.parametrize(
    ("clamp", "activation"),
    [(clamp, name) for clamp in CLAMPS[:2] for name in ("silu", "gelu_tanh")]
    + [("gpt_oss", "silu")],
)
@pytest.mark.parametrize("gating", ["concatenated", "interleaved"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_results_and_gradients(device, clamp, activation, gating, tokens):
    options = {"activation": activation, "gating": gating, "transposed": tokens > 1}
    layer = new_layer(tokens, dtype=torch.float64, device=device, **options)
    assert_trains_like_torch(layer, clamp, 0.7, 1e-12)


def passing_layer(projection, activation):
    """One expert whose projection is the hidden state, and whose result starts with the gate's."""
    tokens, like = len(projection), projection.new_ones
    index = torch.zeros(tokens, 1, dtype=torch.int64, device=projection.device)
    eye = like(2).diag()[None]
    return Layer(projection, index, like(tokens, 1), eye, eye[:, :, :1], activation=activation)


@pytest.mark.parametrize("clamp", CLAMPS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_slopes_at_and_past_the_limit(device, clamp, dtype):
    """With ReLU, a gate of 2 is at the limit after the activation too."""
    values = torch.tensor([-3, -2.125, -2, -1.875, 1.875, 2, 2.125, 3], dtype=dtype, device=device)
    activation = "relu" if clamp == "after" else "silu"
    layer = passing_layer(torch.cartesian_prod(values, values), activation)
    d_out = torch.ones_like(layer.hidden)
    actual = training_step(layer.trainable(), d_out, clamped(clamp, 2))
    wide = layer.map(torch.Tensor.double).trainable()
    expected = training_step(wide, d_out.double(), in_torch(clamp, 2))
    for name in ("out", "hidden"):  # With no absolute tolerance, a slope that is cut must be 0.
        rtol = max(torch.finfo(dtype).eps, 1e-5)
        torch.testing.assert_close(actual[name].double(), expected[name], rtol=rtol, atol=0)


@pytest.mark.parametrize("clamp", CLAMPS)
def test_a_nan_is_not_clamped_away(device, clamp):
    layer = passing_layer(torch.ones(1, 2, device=device), "silu")
    for bias in ([[math.nan, 0]], [[0, math.nan]]):
        spoilt = layer._replace(gate_up_bias=torch.tensor(bias, device=device))
        assert clamped(clamp, 2)(spoilt).isnan().all()


def test_numpy_arrays():
    layer, forward = new_layer(), clamped("gpt_oss", np.float32(0.5))
    arrays = Layer(*(x.numpy() for x in layer[:7]))
    assert_same_bits(torch.from_numpy(forward(arrays)), forward(layer))


@pytest.mark.usefixtures("_compile_afresh")
def test_compiled_with_a_limit_that_changes(device):
    layer = new_layer(device=device).trainable()
    d_out = torch.randn_like(layer.hidden)
    compiled = torch.compile(covey.experts, backend="aot_eager", fullgraph=True)
    for clamp, limit in [("after", 0.5), ("after", 0.75), ("gpt_oss", 1)]:
        expected = training_step(layer, d_out, clamped(clamp, limit))
        assert_same_bits(training_step(layer, d_out, clamped(clamp, limit, compiled)), expected)


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("clamp", "limit", "changes", "error", "message"),
    [
        ("before", None, {}, ValueError, "clamp is given, but there is no limit"),
        (None, 7.0, {}, ValueError, "limit is given, but there is no clamp"),
        ("both", 7.0, {}, ValueError, "clamp must be 'before', 'after', 'gpt_oss' or None"),
        (True, 7.0, {}, TypeError, "clamp must be"),
        ("after", torch.tensor(7.0), {}, TypeError, "limit must be a real number"),
        ("after", 0, {}, ValueError, "limit is 0; it must be above 0"),
        ("after", math.nan, {}, ValueError, "limit is nan"),
        ("after", 7.0, {"gating": "none"}, ValueError, "gating is 'none'"),
        ("after", 7.0, {"activation": torch.relu}, ValueError, "an activation function must"),
        ("gpt_oss", 7.0, {"activation": "gelu"}, ValueError, "activation must be 'silu'"),
    ],
)
def test_refusals(where, clamp, limit, changes, error, message):
    with pytest.raises(error, match=message):
        clamped(clamp, limit)(new_layer(device=where, **changes))
