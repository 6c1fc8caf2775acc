"""Experts modules on their own: each gives its eager code's answer, or is refused."""

import ast
import functools
import importlib
import inspect
import math
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from transformers.activations import ACT2FN, SiLUActivation
from transformers.integrations import finegrained_fp8, use_experts_implementation
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

import covey
from covey.hf import _attributes
from hf_checks import assert_same, refused

TOKENS, HIDDEN, WIDTH, EXPERTS, TOP_K = 9, 16, 12, 5, 2
NAMED = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "linear": "identity",
}


def new_config(activation="silu"):
    """It answers to every model's names."""
    values = {
        "num_experts num_local_experts n_routed_experts moe_num_experts": EXPERTS,
        "intermediate_size moe_intermediate_size expert_ffn_hidden_size": WIDTH,
        "hidden_act hidden_activation mlp_hidden_act": activation,
    }
    fields = {name: value for names, value in values.items() for name in names.split()}
    fields |= {"swiglu_limit": 0.7, "swiglu_alpha": 1.702, "moe_latent_size": None}
    fields |= {"swiglu_limits": [0.7], "limit_after_act": True, "moe_hidden_size": HIDDEN}
    fields |= {"rms_norm_eps": 1e-5, "post_norm_eps": 1e-5}
    fields |= {"mlp_gate_softcap": 0.9, "mlp_up_softcap": 0.8}
    return SimpleNamespace(**fields, hidden_size=HIDDEN, _experts_implementation="covey")


def build(kind=MixtralExperts, activation="silu"):
    covey.hf.register()
    needs_layer = "layer_idx" in inspect.signature(kind.__init__).parameters
    module = kind(new_config(activation), *[0] * needs_layer)
    for parameter in module.parameters(recurse=hasattr(module, "post_expert_norm")):
        nn.init.normal_(parameter, std=0.3)
    return module


def inputs():
    weights, index = torch.rand(TOKENS, EXPERTS).topk(TOP_K)
    return torch.randn(TOKENS, HIDDEN, requires_grad=True), index, weights.requires_grad_()


def outcome(module, hidden, index, weights):
    out = module(hidden, index, weights)
    return out, *torch.autograd.grad(out.sin().sum(), [hidden, weights, *module.parameters()])


def compare(module, reference="eager", option="activation"):
    """Checks results and gradients, and returns an option that covey was given."""
    arguments, outcomes = inputs(), []
    with mock.patch.object(covey, "experts", wraps=covey.experts) as spy:
        for implementation in ("covey", reference):
            module.config._experts_implementation = implementation
            outcomes.append(outcome(module, *arguments))
    assert_same(*outcomes)
    spy.assert_called_once()
    return spy.call_args.kwargs.get(option)


def decorated_classes():
    """Every model's experts class. Of those whose code is the same, only one is imported."""
    root, by_code = Path(transformers.__file__).parent, {}
    for path in sorted(root.glob("models/*/modeling_*.py")):
        for rest in path.read_text().split("\n@use_experts_implementation")[1:]:
            node = ast.parse("@_" + rest.partition("\n\n\n")[0]).body[0]
            name, node.name = node.name, ""
            by_code[ast.dump(node)] = f"transformers.models.{path.parent.name}.{path.stem}", name
    return by_code.values()


def test_every_model_s_experts():
    classes = decorated_classes()
    assert {"GptOssExperts", "NemotronHExperts"} < {name for _, name in classes}
    for module_name, name in classes:
        print(name)  # A failure shows it.
        module = build(getattr(importlib.import_module(module_name), name))
        if hasattr(module, "limit"):
            module.limit = 0.7  # Some have a constant, which these small values would not reach.
        assert compare(module, option="clamp") == clamp_of(name)


def clamp_of(name):
    families = {
        "gpt_oss": ("GptOss", "MiniMaxM3VL", "OpenAIPrivacyFilter"),
        "before": ("DeepseekV4", "Glm5Next", "HYV4"),
        "after": ("BailingHybrid", "Step3p7"),
    }
    return next((clamp for clamp, names in families.items() if name.startswith(names)), None)


class HalvedGate(GptOssExperts):
    @functools.wraps(GptOssExperts._apply_gate)
    def _apply_gate(self, projected):
        return super()._apply_gate(projected) / 2


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (GptOssExperts, "alpha", 1.3),
        (GptOssExperts, "alpha", torch.tensor(1.702)),
        (GptOssExperts, "limit", torch.rand(WIDTH)),
        (GptOssExperts, "limit", 0.0),
        (GptOssExperts, "limit", math.inf),
        (GptOssExperts, "_apply_gate", lambda projected: projected[:, ::2]),
        (HalvedGate, "limit", 0.7),
        (DeepseekV4Experts, "act_fn", nn.Tanh()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_clamped_gate_that_is_not_quite_covey_s_is_run_as_it_is(kind, name, value):
    module = build(kind)
    setattr(module, name, value)
    assert callable(compare(module))


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_a_clamped_gate_follows_the_module_s_activation_and_limit(activation):
    module = build(DeepseekV4Experts, activation)
    assert compare(module) == activation
    module.limit = 2
    assert compare(module, option="limit") == 2


@pytest.mark.parametrize("kind", [MixtralExperts, NemotronHExperts])
@pytest.mark.parametrize("activation", sorted(ACT2FN.keys() - {"xielu"}))  # That one is bf16.
def test_every_activation(kind, activation):
    given = compare(build(kind, activation))
    assert given == NAMED[activation] if activation in NAMED else callable(given)


class Doubled(SiLUActivation):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "a subclass": lambda module: setattr(module, "act_fn", Doubled()),
    "a new forward": lambda module: setattr(module.act_fn, "forward", torch.tanh),
    "a new inner function": lambda module: setattr(module.act_fn, "act", torch.tanh),
    "a hook": lambda module: module.act_fn.register_forward_hook(lambda _, x, y: y + 1),
    "a pre-hook": lambda module: module.act_fn.register_forward_pre_hook(lambda _, x: -x[0]),
    "a backward hook": lambda module: module.act_fn.register_full_backward_hook(
        lambda _, d_x, d_y: (2 * d_x[0],)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_activation_changed_after_a_first_call_is_run_as_it_is(change):
    module = build(activation="gelu")
    assert compare(module) == "gelu"
    CHANGES[change](module)
    assert callable(compare(module))


def test_a_gate_of_a_subclass_or_an_instance_is_run():
    class Swapped(MixtralExperts):
        def _apply_gate(self, projected):
            return super()._apply_gate(projected.roll(WIDTH, -1))

    patched = build()
    patched._apply_gate = lambda projected: projected[:, ::2]
    for module in (build(Swapped), patched):
        assert callable(compare(module, "batched_mm"))  # Mixtral's eager code has its gate inline.


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize(
    ("kind", "activation"),
    [(MixtralExperts, "gelu_pytorch_tanh"), (NemotronHExperts, "relu2"), (GptOssExperts, None)],
)
def test_a_module_compiles_as_one_graph(device, kind, activation):
    module = build(kind, activation).to(device)
    hidden, index, weights = (tensor.to(device) for tensor in inputs())
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    ours = outcome(compiled, hidden, index, weights)
    module.config._experts_implementation = "eager"
    assert_same(ours, outcome(module, hidden, index, weights))


def test_the_index_of_an_expert_on_another_rank_contributes_nothing():
    module, (hidden, index, weights) = build(GptOssExperts), inputs()
    ours = module(hidden, index.masked_fill(index == 1, EXPERTS), weights)
    module.config._experts_implementation = "eager"
    assert_same(ours, module(hidden, index, weights * (index != 1)))


class NormedExperts(MixtralExperts):
    """Stands in for Ergo's and MuseSpark's, which the oldest supported transformers lacks."""

    def __init__(self, config):
        super().__init__(config)
        self.has_post_expert_norm = True
        self.gains = nn.Parameter(torch.empty(EXPERTS, HIDDEN))

    def _apply_post_expert_norm(self, rows, experts):
        return self.gains[experts] * (rows / rows.norm(dim=-1, keepdim=True) + 1)

    def loop(self, hidden, index, weights):
        out = torch.zeros_like(hidden)
        for expert in range(EXPERTS):
            tokens, choices = torch.where(index == expert)
            rows = self._apply_gate(hidden[tokens] @ self.gate_up_proj[expert].T)
            rows = self._apply_post_expert_norm(rows @ self.down_proj[expert].T, expert)
            out = out.index_add(0, tokens, rows * weights[tokens, choices, None])
        return out


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize(
    ("skipped", "compiled"), [(None, False), (-1, False), (EXPERTS, False), (EXPERTS, True)]
)
def test_a_norm_after_each_expert(device, skipped, compiled):
    module = build(NormedExperts).to(device)
    hidden, index, weights = (tensor.to(device) for tensor in inputs())
    if skipped is not None:
        index = index.masked_fill(index == 1, skipped)
    caller = torch.compile(module, backend="aot_eager", fullgraph=True) if compiled else module
    ours = outcome(caller, hidden, index, weights)
    module.forward = module.loop
    assert_same(ours, outcome(module, hidden, index, weights))


def test_one_norm_for_all_experts():
    module, (hidden, index, weights) = build(), inputs()
    module.has_post_expert_norm, module.post_expert_norm = True, nn.LayerNorm(HIDDEN)
    ours = module(hidden, index, weights)
    module.config._experts_implementation = "eager"  # Mixtral's loop knows of no norm.
    rows = [module(hidden, index[:, [j]], torch.ones(TOKENS, 1)) for j in range(TOP_K)]
    assert_same(ours, (module.post_expert_norm(torch.stack(rows, 1)) * weights[..., None]).sum(1))


class ScaledExperts(MixtralExperts):
    def __init__(self, config):
        super().__init__(config)
        self.gain, self.doubles = nn.Parameter(torch.empty(HIDDEN)), True

    @property
    def factor(self):
        return self.gain * (2 if getattr(self, "doubles", False) else 1)

    def forward(self, *arguments):
        return self.factor * super().forward(*arguments)


@pytest.mark.parametrize("kind", [MixtralExperts, GptOssExperts, NormedExperts, ScaledExperts])
@pytest.mark.parametrize(
    "value", [True, 2.0, "normed", torch.ones(1), nn.Parameter(torch.ones(1)), nn.Tanh()], ids=repr
)
def test_an_unknown_attribute_is_refused_by_name(kind, value):
    module = build(kind)
    module.novelty = value
    with refused(f"novelty, an attribute of {kind.__name__}"):
        module(*inputs())


class FlaggedInItsClass(GptOssExperts):
    has_novelty = "normed"


class FlaggedInItsConstructor(GptOssExperts):
    def __init__(self, config):
        super().__init__(config)
        self.has_novelty = True


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize("kind", [FlaggedInItsClass, FlaggedInItsConstructor])
def test_an_unknown_flag_is_refused_unless_it_is_off(kind):
    module = build(kind)
    with refused("has_novelty"):
        module(*inputs())
    with refused("has_novelty"):
        torch.compile(module, backend="eager")(*inputs())
    with pytest.raises(Exception, match="has_novelty"):  # torch wraps it.
        torch.compile(lambda *x: module(*x), backend="eager", fullgraph=True)(*inputs())
    module.has_novelty = False
    compare(module)


def test_a_new_option_of_the_decorator_must_have_its_default(monkeypatch):
    module = build()
    monkeypatch.setitem(_attributes.DEFAULTS, "is_weighted", True)
    module.is_weighted = True
    compare(module)
    module.is_weighted, module.config._experts_implementation = False, "covey"
    with refused("is_weighted"):
        module(*inputs())


def test_a_subclass_s_forward_may_have_attributes_of_its_own():
    compare(build(ScaledExperts))


@pytest.mark.usefixtures("_compile_afresh")
def test_an_instance_s_gate_may_have_attributes_of_its_own():
    module, arguments = build(), inputs()
    module.squash = nn.Tanh()
    module._apply_gate = lambda projected: module.squash(projected[:, ::2])
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    assert_same(compiled(*arguments), module(*arguments))
    compare(module, "batched_mm")


def test_what_only_the_replaced_forward_reads_is_refused():
    @use_experts_implementation
    class Shifted(MixtralExperts):
        shift = 1.0

        def forward(self, *arguments):
            return self.shift + super().forward(*arguments)

    class Wrapped(Shifted):
        def forward(self, *arguments):
            return -super().forward(*arguments)

    with refused("shift, an attribute"):
        build(Wrapped)(*inputs())


def test_an_attribute_declared_harmless():
    module = build()
    module.label_for_a_profiler = "third"
    covey.hf.register(harmless=["label_for_a_profiler"])
    compare(module)


def test_parametrised_weights():
    module = build()
    nn.utils.parametrize.register_parametrization(module, "down_proj", nn.Tanh())
    compare(module)


def test_float32_states_may_meet_bfloat16_weights():
    module, (hidden, index, weights) = build().bfloat16(), inputs()
    out = module(hidden, index, weights)
    assert out.dtype == torch.float32
    assert out.equal(module(hidden.bfloat16(), index, weights).float())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda weights: weights.to(torch.float8_e4m3fn), "is torch.float8_e4m3fn"),
        (lambda weights: weights.to(torch.int8), "is torch.int8"),
        (lambda weights: TwoTensor(weights, weights), "is a TwoTensor"),
        (lambda weights: weights[:2], "holds 2 of 5 experts"),
        (lambda weights: None, "is missing"),
    ],
)
@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj", "down_proj_bias"])
def test_weights_that_covey_cannot_read_are_refused(name, spoil, message):
    module = build(GptOssExperts)
    setattr(module, name, spoil(module._parameters.pop(name).detach()))
    with pytest.raises(NotImplementedError, match=f"GptOssExperts.{name} {message}"):
        module(*inputs())


def test_further_arguments_are_refused():
    with pytest.raises(NotImplementedError, match="also given a fourth argument"):
        build()(*inputs(), object())
    with pytest.raises(NotImplementedError, match="also given scales"):
        build()(*inputs(), scales=2)


def test_interleaved_columns_under_the_default_gate_are_refused():
    module = build()
    module.is_concatenated = False
    with pytest.raises(NotImplementedError, match="declares interleaved"):
        module(*inputs())


def test_fp8_experts_do_not_take_covey():
    covey.hf.register()
    kind = use_experts_implementation(
        type("Quantised", (finegrained_fp8.FP8Experts,), {}),
        experts_interface=finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS,
    )
    with pytest.raises(NotImplementedError, match="transformers' own FP8 quantiser made"):
        kind(new_config(), block_size=(4, 4))(*inputs())
