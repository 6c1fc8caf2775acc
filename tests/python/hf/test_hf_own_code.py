"""Models that compute with their mask, go by the implementation's name, or never call covey."""

import operator
import warnings

import pytest
import torch
import transformers
from transformers import masking_utils

import covey
from hf_checks import DECODER, assert_same, batch, build, eager_twin, outcome

NEVER = "will never call covey"
NEO = {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 5}


@pytest.fixture(autouse=True)
def _forget_warnings(monkeypatch):
    monkeypatch.setattr("covey.hf._usage.WARNED", set())


def mask_of(attention, padding):
    config = build("Mistral", attention=attention, num_hidden_layers=1).config
    embeddings = torch.zeros(3, 12, 1)
    return masking_utils.create_sliding_window_causal_mask(config, embeddings, padding, None)


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: torch.ones(12) + mask,
        lambda mask: 1.0 - mask / 2,
        lambda mask: mask[:, 0, -1],
        lambda mask: mask == 0,
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: torch.ones(12).masked_fill(mask=mask < 0, value=2),
        lambda mask: mask.to(torch.float64),
        lambda mask: mask.to("cpu").expand(-1, 2, -1, -1),
        lambda mask: torch.tensor([*mask.shape, mask.size(-1), mask.dim(), len(mask)]),
        operator.neg,
    ],
)
def test_a_mask_acts_as_eager_attention_s(use):
    padding = batch("gaps")["attention_mask"]
    assert use(mask_of("covey", padding)).equal(use(mask_of("eager", padding)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_a_model_writes_to(mode):
    model, inputs = build("Llama"), batch("right")

    def hide_a_key(_, args, kwargs):
        kwargs["attention_mask"][:, :, 5:].narrow(-1, 1, 1).fill_(-torch.inf)

    model.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    with mode():
        assert_same(*(each(**inputs).logits for each in (model, eager_twin(model))))


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_that_computes_with_its_mask(device, compiled):
    model, inputs = build("Doge", device), batch("right", device)
    expected = eager_twin(model)(**inputs).logits
    if compiled:
        model.compile(backend="eager", fullgraph=True)
    assert_same(model(**inputs).logits, expected)


@pytest.mark.parametrize(("family", "settings"), [("Bloom", {}), ("GPTNeo", NEO)])
def test_a_model_with_attention_code_of_its_own_runs_it_and_says_so_once(family, settings):
    with pytest.warns(UserWarning, match=NEVER) as said:
        model, _ = (build(family, **settings) for _ in range(2))
    assert [str(each.message).split()[0] for each in said] == [f"{family}ForCausalLM"]
    eager, inputs = build(family, attention="eager", **settings), batch("left")
    eager.load_state_dict(model.state_dict())
    assert_same(outcome(model, **inputs), outcome(eager, **inputs))


@pytest.mark.filterwarnings(f"ignore:.*{NEVER}")
def test_a_model_that_takes_any_mask_for_booleans():
    """In transformers 5.17, only its default gives the right result."""
    covey.hf.register()
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    frames, real = torch.randn(2, 64, 128), torch.arange(64) < torch.tensor([[64], [40]])
    results = []
    for attention in ("covey", None):
        torch.manual_seed(0)
        config = transformers.Gemma4AudioConfig(attn_implementation=attention, **sizes)
        results.append(transformers.Gemma4AudioModel(config).eval()(frames, real).last_hidden_state)
    assert results[0].equal(results[1])


def test_a_model_with_no_experts_says_so():
    with pytest.warns(UserWarning, match=f"experts_implementation.*{NEVER}"):
        build("Llama", experts_implementation="covey")
    with pytest.warns(UserWarning, match=f"experts_implementation.*{NEVER}"):
        build("Mistral").set_experts_implementation("covey")


def test_a_name_that_does_not_reach_the_layers():
    model = build("Llama", attention="eager")
    for layer in model.model.layers:  # As in models whose parts copy their config.
        layer.self_attn.config = transformers.LlamaConfig(attn_implementation="eager")
    with pytest.warns(UserWarning, match="has not reached its layers"):
        model.set_attn_implementation("covey")


def test_one_part_that_calls_covey_is_enough():
    covey.hf.register()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=transformers.MixtralConfig(**DECODER),
        vision_config=transformers.SiglipVisionConfig(num_hidden_layers=1, **sizes),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", f".*{NEVER}")
        model = transformers.AutoModel.from_config(
            config, attn_implementation="covey", experts_implementation="covey"
        )
    assert model.vision_tower.config._attn_implementation == "covey"
