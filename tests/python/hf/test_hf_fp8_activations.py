"""When the experts of a quantised checkpoint get FP8 activations."""

from unittest import mock

import pytest
import torch
import transformers

import covey
from covey.hf import _fp8
from hf_checkpoints import FAMILIES, compressed, fp8, write

# Every token chooses every expert, so there are as many choices for each as there are tokens.
ENOUGH = 64


@pytest.fixture(autouse=True)
def as_on_hopper(monkeypatch):
    """Every device gives the same results, so any can stand in."""
    monkeypatch.setattr(_fp8, "is_hopper", lambda _: True)
    monkeypatch.setattr(_fp8.SETTINGS, "quantize_activations", True)
    covey.hf.register()


def load_experts(folder, writer, width=128):
    with mock.patch.dict(FAMILIES["Qwen3Moe"], moe_intermediate_size=width):
        write(folder, "Qwen3Moe", writer, "experts")
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder / "quantised", experts_implementation="covey").model.layers[0].mlp.experts


def inputs_for(experts, tokens, device="cpu"):
    hidden = torch.randn(tokens, experts.config.hidden_size, dtype=torch.bfloat16, device=device)
    index = torch.arange(3, device=device).repeat(tokens, 1)
    return hidden, index, torch.rand(tokens, 3, device=device)


def quantizes(experts, *inputs):
    with mock.patch.object(covey, "experts", wraps=covey.experts) as call:
        assert experts(*inputs).isfinite().all()
    return call.call_args.kwargs["quantize_activations"]


@pytest.mark.parametrize(
    ("writer", "width", "expected"),
    [
        (fp8((128, 128)), 128, True),
        (fp8(None), 96, True),
        (compressed("FP8_DYNAMIC"), 96, True),
        (compressed("FP8_BLOCK"), 128, True),
        (fp8((128, 128)), 96, False),
        (fp8((32, 16)), 128, False),
        (fp8((128, 128), activation_scheme="static"), 128, False),
        (compressed("FP8"), 128, False),
    ],
)
def test_the_config_must_ask_and_the_scales_must_suit(tmp_path, device, writer, width, expected):
    experts = load_experts(tmp_path, writer, width).to(device)
    assert quantizes(experts, *inputs_for(experts, ENOUGH, device)) is expected


def test_only_large_calls_without_gradients_quantise(tmp_path, monkeypatch):
    experts = load_experts(tmp_path, fp8((128, 128)))
    hidden, *routing = inputs = inputs_for(experts, ENOUGH)
    assert not quantizes(experts, *inputs_for(experts, ENOUGH - 1))
    assert not quantizes(experts, hidden.detach().requires_grad_(), *routing)
    assert not quantizes(experts.train(), *inputs)
    assert quantizes(experts.eval(), *inputs)
    covey.hf.register(quantize_activations=False)
    covey.hf.register()
    assert not quantizes(experts, *inputs)
    covey.hf.register(quantize_activations=True)
    assert quantizes(experts, *inputs)
    monkeypatch.undo()
    assert not quantizes(experts, *inputs)


def test_traced_calls_choose_too(tmp_path):
    experts = load_experts(tmp_path, fp8((128, 128)))
    few, many = inputs_for(experts, 5), inputs_for(experts, ENOUGH)
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="eager")
    assert all(compiled(*inputs).equal(experts(*inputs)) for inputs in (many, few))
    tokens = [{0: torch.export.Dim.DYNAMIC}] * 3
    program = torch.export.export(experts, many, dynamic_shapes=tokens)
    assert program.module()(*few).equal(experts(*few))
    covey.hf.register(quantize_activations=False)
    assert compiled(*many).equal(experts(*many))
