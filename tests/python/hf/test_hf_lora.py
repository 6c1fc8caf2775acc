"""PEFT's adapters on experts, as covey applies them, against PEFT's own on eager experts."""

import copy
from unittest import mock

import peft
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers import AutoModelForCausalLM

import covey.hf
import hf_checkpoints
from hf_checks import EXPERT_FAMILIES, assert_same, batch, build, twins


def config_for(family="Qwen3Moe", stacks=None, rank=3):
    stacks = stacks or ["up_proj" if family == "NemotronH" else "gate_up_proj", "down_proj"]
    return peft.LoraConfig(
        r=rank,
        lora_alpha=5,
        target_modules=["q_proj"],
        target_parameters=[f"experts.{name}" for name in stacks],
        init_lora_weights=False,  # b would start as zeros.
    )


def adapted_twins(family="Qwen3Moe", device="cpu", stacks=None):
    ours, eager = (
        peft.get_peft_model(x, config_for(family, stacks)) for x in twins(family, device)
    )
    eager.load_state_dict(ours.state_dict())
    covey.hf.take_over_lora(ours)
    return ours, eager


def trained(model, inputs):
    model.zero_grad()
    result = model(**inputs, labels=inputs["input_ids"], use_cache=False)
    result.loss.backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
    return {"logits": result.logits} | gradients


def without_merging():
    """PEFT puts its merged weights in place with this function."""
    refuse = AssertionError("the weights were merged")
    return mock.patch("torch.nn.utils.parametrize.register_parametrization", side_effect=refuse)


def assert_same_without_merging(ours, eager, inputs):
    expected = trained(eager, inputs)
    with without_merging():
        assert_same(trained(ours, inputs), expected)


@pytest.mark.parametrize("family", EXPERT_FAMILIES)
@pytest.mark.parametrize("checkpoints", [None, "reentrant", "plain"])
def test_logits_and_gradients(device, family, checkpoints):
    models = adapted_twins(family, device)
    for model in models if checkpoints else ():
        model.train()
        model.gradient_checkpointing_enable({"use_reentrant": checkpoints == "reentrant"})
        model.enable_input_require_grads()
    assert_same_without_merging(*models, batch(None, device))


def test_peft_merges_until_it_is_taken_over():
    model = peft.get_peft_model(twins("Qwen3Moe")[0], config_for())
    with without_merging(), pytest.raises(AssertionError, match="merged"):
        model(**batch(None))


@pytest.mark.parametrize("stack", ["gate_up_proj", "down_proj"])
def test_one_stack_alone(stack):
    assert_same_without_merging(*adapted_twins(stacks=[stack]), batch(None))


def test_beside_an_adapter_on_the_bias_which_peft_keeps():
    ours, eager = adapted_twins("GptOss", stacks=["gate_up_proj", "down_proj_bias"])
    inputs = batch(None)
    assert_same(trained(ours, inputs), trained(eager, inputs))


def test_switching_and_joining_adapters():
    (ours, eager), inputs = adapted_twins(), batch(None)
    for model in (ours, eager):
        model.add_adapter("other", config_for(rank=2))
    eager.load_state_dict(ours.state_dict())
    for active in ("other", ["default", "other"]):
        for model in (ours, eager):
            model.base_model.set_adapter(active)
        assert_same_without_merging(ours, eager, inputs)


@torch.no_grad()
def test_disabling_merging_and_another_implementation():
    (ours, eager), inputs = adapted_twins(), batch(None)
    expected = eager(**inputs).logits
    with ours.disable_adapter(), eager.disable_adapter():
        assert_same(ours(**inputs).logits, eager(**inputs).logits)
        assert not torch.allclose(ours(**inputs).logits, expected, atol=1e-3)
    ours.merge_adapter()
    assert_same(ours(**inputs).logits, expected)
    ours.unmerge_adapter()
    assert_same(copy.deepcopy(ours)(**inputs).logits, expected)
    ours.set_experts_implementation("eager")
    assert_same(ours(**inputs).logits, expected)
    assert_same(ours.merge_and_unload()(**inputs).logits, expected)


@pytest.mark.filterwarnings("ignore:Could not find a config file")
def test_saved_adapters_load_without_covey(tmp_path):
    (model, eager), inputs = twins("Qwen3Moe"), batch(None)
    ours = peft.get_peft_model(model, config_for())
    covey.hf.take_over_lora(ours)
    ours.save_pretrained(tmp_path, save_embedding_layers=False)
    loaded = peft.PeftModel.from_pretrained(eager, tmp_path, is_trainable=True)
    assert_same_without_merging(ours, loaded, inputs)


def test_bfloat16_weights_with_float32_adapters(device):
    """With every expert chosen, no rounding can change the routing."""
    model, eager = twins("Qwen3Moe", device, num_experts=3)
    eager = peft.get_peft_model(eager.bfloat16().float(), config_for())
    ours, inputs = peft.get_peft_model(model.bfloat16(), config_for()), batch(None, device)
    ours.load_state_dict(eager.state_dict())
    exact, merging = trained(eager, inputs), trained(ours, inputs)
    covey.hf.take_over_lora(ours)
    for name, actual in trained(ours, inputs).items():
        assert actual.dtype == merging[name].dtype
        assert (actual - exact[name]).norm() <= 2 * (merging[name] - exact[name]).norm(), name


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.usefixtures("_compile_afresh")
def test_a_layer_compiles_whole():
    layers = [model.base_model.model.model.layers[0].mlp for model in adapted_twins()]
    hidden = torch.randn(1, 5, layers[0].gate.weight.shape[1])
    compiled = torch.compile(layers[0], fullgraph=True, backend="aot_eager")
    assert_same(compiled(hidden), layers[1](hidden))


def test_an_adapter_is_never_dropped_in_silence():
    (ours, eager), inputs = adapted_twins(), batch(None)
    experts = ours.base_model.model.model.layers[0].mlp.experts.get_base_layer()
    add_hook_to_module(experts, AlignDevicesHook(execution_device="cpu"))
    assert_same_without_merging(ours, eager, inputs)
    forward = experts.forward
    experts.forward = lambda *tensors, **_: forward(*tensors)
    with pytest.raises(NotImplementedError, match="did not reach covey"):
        ours(**inputs)


@pytest.mark.filterwarnings("ignore:.*target_parameters")
@pytest.mark.parametrize("packed", ["", "down_proj"])
def test_a_packed_target_is_refused(tmp_path, packed):
    folder = hf_checkpoints.write(tmp_path, "Qwen3Moe", hf_checkpoints.fp8((32, 32)), only=packed)
    model = AutoModelForCausalLM.from_pretrained(
        folder / "quantised", experts_implementation="covey"
    )
    with pytest.raises(NotImplementedError, match="cannot adapt a stack that is packed"):
        covey.hf.take_over_lora(peft.get_peft_model(model, config_for()))


def test_refusals():
    model, eager = twins("Qwen3Moe")
    with pytest.raises(ValueError, match="no LoRA adapter on a stack of experts"):
        covey.hf.take_over_lora(model)
    with pytest.raises(ValueError, match="does not run on covey"):
        covey.hf.take_over_lora(peft.get_peft_model(eager, config_for()))
    dense = peft.get_peft_model(build("Llama"), peft.LoraConfig(target_modules=["up_proj"]))
    with pytest.raises(ValueError, match="no LoRA adapter on a stack of experts"):
        covey.hf.take_over_lora(dense)

    experts = model.model.layers[1].mlp.experts

    class Doubling(type(experts)):
        def forward(self, hidden, index, weights):
            return 2 * super().forward(hidden, index, weights)

    experts.__class__ = Doubling
    with pytest.raises(NotImplementedError, match="Doubling has a forward method of its own"):
        covey.hf.take_over_lora(peft.get_peft_model(model, config_for()))
