"""The expert layer under torch.compile and export. Compiling is slow, so these run on the CPU."""

import io
from functools import partial

import pytest
import torch

import covey
import covey.ops
from experts_checks import (
    Layer,
    assert_routing,
    assert_same_bits,
    assert_trains_like_torch,
    new_layer,
    training_step,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("_compile_afresh"),
]
whole = partial(torch.compile, fullgraph=True, backend="aot_eager")
wide_layer = partial(new_layer, dtype=torch.float64)


def clamped_gate(p):
    return p[:, ::2].clamp(max=1) * (p[:, 1::2] + 1)


def through(function):
    return partial(Layer.run, function=function)


def covey_nodes(graph):
    return [str(node.target) for node in graph.nodes if str(node.target).startswith("covey")]


@pytest.mark.parametrize("activation", ["gelu", clamped_gate])
def test_new_numbers_of_tokens_need_no_new_graph(activation):
    compiled = through(whole(covey.experts, dynamic=True))
    assert_trains_like_torch(wide_layer(9, activation=activation), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_like_torch(wide_layer(31, activation=activation), compiled)


def test_inductor_with_a_transposed_view_of_a_weight():
    layer = wide_layer(transposed=True, biases=False)
    layer = layer._replace(down=layer.down.mT.contiguous().mT).trainable()
    compiled = through(whole(covey.experts, backend="inductor", dynamic=True))
    assert_trains_like_torch(layer, compiled)
    gradients = training_step(layer, layer.hidden.detach(), compiled)
    assert gradients["down"].stride() == layer.down.stride()


def test_number_of_tokens_that_depends_on_data():
    def kept(hidden, index, weights, *stacks, **options):
        rows = (hidden[:, 0] < 9).nonzero()[:, 0]
        return covey.experts(hidden[rows], index[rows], weights[rows], *stacks, **options)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_trains_like_torch(wide_layer(), through(whole(kept)))


def test_autocast():
    layer = new_layer().trainable()
    d_out = torch.randn_like(layer.hidden).bfloat16()
    results = [
        training_step(layer, d_out, torch.autocast("cpu", torch.bfloat16)(through(function)))
        for function in (whole(covey.experts), covey.experts)
    ]
    assert_same_bits(*results)


def test_without_gradients_the_layer_stays_one_node():
    graphs = []

    def keep(module, _inputs):
        graphs.append(module.graph)
        return module

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=keep)
    layer = new_layer()
    assert_same_bits(layer.run(whole(covey.experts, backend=backend)), layer.run())
    assert covey_nodes(*graphs) == ["covey.experts.default"]


class Routed(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.gate_up, self.down = torch.nn.Parameter(layer.gate_up), torch.nn.Parameter(layer.down)

    def forward(self, hidden, index, weights):
        out = covey.experts(hidden, index, weights, self.gate_up, self.down)
        return out, *covey.route(index, self.down.shape[0])


@pytest.mark.parametrize("strict", [False, True])
def test_export_save_and_train(strict):
    layer, shapes = new_layer(), [{0: torch.export.Dim("tokens", max=1000)}] * 3
    module = Routed(layer)
    program = torch.export.export(module, layer[:3], dynamic_shapes=shapes, strict=strict)
    assert covey_nodes(program.graph) == ["covey.experts.default", "covey.route.default"]
    saved = io.BytesIO()
    torch.export.save(program, saved)
    saved.seek(0)
    loaded, inputs = torch.export.load(saved).module(), new_layer(20)[:3]
    results = [each(*inputs) for each in (loaded, module)]
    assert_same_bits(*results)
    sum(result[0].sum() for result in results).backward()
    assert_same_bits(loaded.gate_up.grad, module.gate_up.grad)


def test_route_with_new_sizes():
    compiled = whole(covey.route, dynamic=True)
    for tokens, experts, stance in [(9, 4, "default"), (30, 7, "fail_on_recompile")]:
        index = torch.randint(-1, experts + 1, (tokens, 2))
        with torch.compiler.set_stance(stance):
            routing = compiled(index, experts)
        assert isinstance(routing, covey.Routing)
        assert_routing(routing, index, experts)


def test_opcheck():
    layer = new_layer(transposed=True).trainable()
    hidden, index, weights, gate_up, down, gate_up_bias, _, *options = layer
    projected = torch.randn(18, 32, requires_grad=True)
    up = hidden, index, gate_up, gate_up_bias, True
    rest = projected, index, weights, down, None, *options

    def constant(*arguments):
        return tuple(x.detach() if torch.is_tensor(x) else x for x in arguments)

    for name, arguments in {
        "experts": tuple(layer),
        "experts_up": up,
        "experts_down": rest,
        "experts_up_backward": constant(*up, projected, [False, True, True]),
        "experts_down_backward": constant(*rest, hidden, [True, True, True, False]),
        "route": (index, 4),
    }.items():
        torch.library.opcheck(getattr(torch.ops.covey, name).default, arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"down": torch.zeros(5, 24, 16)}, "numbers of experts differ"),
        ({"down": torch.zeros(5, 24, 16), "activation": clamped_gate}, "numbers of experts differ"),
        ({"down": torch.zeros(4, 25, 16), "activation": clamped_gate}, "hidden sizes differ"),
        ({"transposed": None}, "transposed must be a bool"),
    ],
)
def test_compiled_mistakes_are_named(changes, message):
    layer = new_layer(biases=False).trainable()._replace(**changes)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        layer.run(torch.compile(covey.experts, backend="aot_eager"))


def test_the_operator_checks_that_its_halves_agree():
    layer = new_layer(biases=False).trainable()._replace(down=torch.zeros(4, 25, 16))
    with pytest.raises(ValueError, match="hidden sizes differ"):
        torch.ops.covey.experts(*layer)
