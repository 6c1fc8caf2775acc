"""Whole models under experts_implementation="covey", against their eager experts."""

import pytest
import torch
import transformers

from hf_checks import EXPERT_FAMILIES, VOCABULARY, assert_same, batch, outcome, twins

every_family = pytest.mark.parametrize("family", EXPERT_FAMILIES)


@every_family
def test_logits_and_gradients(device, family):
    (model, eager), inputs = twins(family, device), batch(None, device)
    assert_same(outcome(model, **inputs), outcome(eager, **inputs))


@every_family
def test_generation(device, family):
    options = batch("left", device) | {"max_new_tokens": 3}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ours, eager = (model.generate(**options) for model in twins(family, device))
    assert ours.sequences.equal(eager.sequences)
    assert_same(ours.logits, eager.logits)


@every_family
def test_autocast_is_as_close_to_float32_as_eager_code_is(device, family):
    # With every expert chosen, no rounding can change the routing.
    counts = {"num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4}
    model, eager = twins(family, device, **counts, num_experts_per_tok=4)
    inputs = batch(None, device)
    exact = outcome(eager, **inputs)
    for twin in (model, eager):
        twin.forward = torch.autocast(device, torch.bfloat16)(twin.forward)
    ours, theirs = outcome(model, **inputs), outcome(eager, **inputs)
    for name in exact:
        assert ours[name].dtype == theirs[name].dtype, name
        slack = torch.finfo(torch.bfloat16).eps * exact[name].norm()
        errors = [(result[name] - exact[name]).norm() for result in (ours, theirs)]
        assert errors[0] <= 2 * errors[1] + slack, name


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral", "GptOss"])
def test_a_training_step_compiles_as_one_graph(family):
    model, eager = twins(family, num_hidden_layers=1)
    inputs = batch("left") | {"use_cache": False}
    model.compile(backend="aot_eager", fullgraph=True)
    assert_same(outcome(model, **inputs), outcome(eager, **inputs))


@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_the_routing_is_never_read_by_the_host(family):
    """Fake tensors have no values to read."""
    model, inputs = twins(family)[0], batch("left")
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        logits = model(**{name: mode.from_tensor(x) for name, x in inputs.items()}).logits
    assert logits.shape == (3, 12, VOCABULARY)


def test_a_saved_model_loads_with_covey_for_both_attention_and_experts(tmp_path):
    eager, inputs = twins("Mixtral")[1], batch(None)
    eager.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="covey", experts_implementation="covey"
    )
    assert model.get_experts_implementation() == {"": "covey"}
    assert_same(outcome(model, **inputs), outcome(eager, **inputs))
