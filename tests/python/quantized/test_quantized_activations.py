"""covey.experts with quantize_activations, against the same steps in torch."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import covey
from quantized_checks import E4M3, assert_same, decoded, layer_step, quantized_layer, replaced

FP8 = partial(covey.experts, quantize_activations=True)


def in_fp8(x):
    """The values that 16-bit rows stand for once quantised, in float64."""
    blocks = F.pad(x.float(), (0, -x.shape[-1] % 128)).unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    return ((blocks / scales).to(E4M3).double() * scales).flatten(-2)[..., : x.shape[-1]]


def reference(layer, rounded=in_fp8):
    """On the CPU, where torch divides by a number exactly."""
    dtype, index = layer.hidden.dtype, layer.top_k_index.cpu()
    on_cpu = layer.map(lambda x: decoded(x).cpu().double())

    def linear(x, stack, bias):
        weights = stack if layer.transposed else stack.mT
        return ((rounded(x)[..., None, :] @ weights[index])[..., 0, :] + bias[index]).to(dtype)

    gate, up = linear(on_cpu.hidden[:, None], on_cpu.gate_up, on_cpu.gate_up_bias).chunk(2, -1)
    y = linear((F.silu(gate.double()) * up).to(dtype), on_cpu.down, on_cpu.down_bias)
    return (y * on_cpu.top_k_weights[..., None]).sum(1)


def gated(projected):
    gate, up = projected.float().chunk(2, -1)
    return (F.silu(gate) * up).to(projected.dtype)


def distance(actual, expected):
    return (actual.detach().cpu().double() - expected).norm() / expected.norm()


@pytest.mark.parametrize("scheme", ["block_fp8", "fp8_by_row", "fp8_by_tensor"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(1, 2, 4, 272, 128), (40, 2, 3, 131, 140)])
def test_every_way_to_run_rounds_both_inputs(device, scheme, dtype, sizes):
    layer = quantized_layer(scheme, *sizes, dtype=dtype, device=device, transposed=sizes[0] > 1)
    expected = reference(layer)
    rounding = distance(reference(layer, torch.Tensor.double), expected)
    training = layer._replace(hidden=layer.hidden.detach().requires_grad_())
    for way in (layer, training, layer._replace(activation=gated)):
        assert distance(way.run(FP8), expected) < rounding / 2
    assert distance(layer.run(), expected) > rounding / 2


def test_each_value_is_rounded_as_torch_rounds_it(device):
    sizes = 2.0 ** torch.randint(-30, 30, (64, 1)) * 2.0 ** torch.randint(-12, 1, (64, 384))
    x = (torch.randn(64, 384) * sizes).bfloat16()
    x[0], x[1, 0] = 0, torch.finfo(x.dtype).max / 2
    one = covey.Quantized(torch.eye(384)[None].to(E4M3), torch.ones(1, 1, 1), "e4m3", (-1, -1))
    index, weights = torch.zeros(64, 1, dtype=torch.int32), torch.ones(64, 1)
    operands = (each.to(device) for each in (x, index, weights, one, one))
    out = FP8(*operands, activation="identity", gating="none")
    assert_same(out.cpu(), in_fp8(in_fp8(x).bfloat16()).bfloat16())


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_value_spoils_only_its_token(device, bad):
    layer = quantized_layer("block_fp8", 70, 2, 2, 256, 128, device=device)
    expected = layer.run(FP8)
    layer.hidden[3, 200], expected[3] = bad, math.nan
    assert_same(layer.run(FP8), expected)


def test_the_backward_pass_takes_the_rounding_for_the_identity(device):
    """Without an activation, these gradients do not depend on the forward pass's values."""
    layer = quantized_layer("block_fp8", device=device, activation="identity", gating="none")
    d_out = torch.randn_like(layer.hidden)
    plain, rounded = layer_step(layer, d_out), layer_step(layer, d_out, lambda x: x.run(FP8))
    assert not plain["out"].equal(rounded["out"])
    for name in ("hidden", "gate_up_bias", "down_bias"):
        assert_same(rounded[name], plain[name])


class Experts(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, hidden):
        return self.layer._replace(hidden=hidden).run(FP8)


@pytest.mark.parametrize("activation", ["silu", gated])
def test_compiled_exported_and_autocast_calls_quantise_too(device, activation):
    layer = quantized_layer("block_fp8", device=device, activation=activation)
    module, d_out = Experts(layer), torch.randn_like(layer.hidden)
    expected = module(layer.hidden)
    assert_same(torch.export.export(module, (layer.hidden,)).module()(layer.hidden), expected)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        assert_same(module(layer.hidden.float()), expected)
    compiled = torch.compile(FP8, fullgraph=True, backend="aot_eager")
    steps = [
        layer_step(layer, d_out, partial(type(layer).run, function=f)) for f in (compiled, FP8)
    ]
    assert_same(*steps)


@pytest.mark.gpu
def test_a_graph_follows_new_tokens():
    layer = quantized_layer("block_fp8", 300, 2, 4, 256, 128, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer.run(FP8)
    layer.hidden.normal_(0, 3)
    layer.top_k_index.random_(-1, 4)
    graph.replay()
    assert_same(out, layer.run(FP8))


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize("name", ["gate_up", "down"])
@pytest.mark.parametrize("transposed", [False, True])
def test_other_stacks_are_refused_by_name(where, name, transposed):
    layer = quantized_layer("fp8_by_row", 9, 2, 4, 64, 64, transposed=transposed)
    turn = (lambda x: x.mT) if transposed else (lambda x: x)
    stored = turn(getattr(layer, name))
    plain = stored.dequantize(torch.bfloat16)
    faults = [
        (plain, f"{name} must be e4m3"),
        (covey.quantize(plain, "int4", (1, 32)), f"{name} must be e4m3"),
        (replaced(stored, global_scale=2.0), f"{name} must have no global scale"),
        (covey.quantize(plain, "e4m3", (32, 16)), f"a block of {name} must span all 64 .* not 16"),
    ]
    for stack, message in faults:
        bad = layer._replace(top_k_index=layer.top_k_index.to(where), **{name: turn(stack)})
        with pytest.raises(ValueError, match=f"^quantize_activations is set, so {message}"):
            bad.map(lambda x: x.to(where)).run(FP8)


def test_the_switch_is_a_bool():
    with pytest.raises(TypeError, match="quantize_activations must be"):
        quantized_layer("block_fp8").run(partial(covey.experts, quantize_activations="yes"))
