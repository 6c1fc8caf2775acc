"""covey sees the positions and the cache of a model that uses it, and of no other model."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from hf_checks import assert_same, build, eager_twin, outcome, refused, reported_as_bad_offsets

SEQUENCES = [[5, 6, 7, 8, 9, 3], [4], [11, 12, 13, 14, 15]]
NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
OPT = {"ffn_dim": 64, "word_embed_proj_dim": 64, "init_std": 0.15}
CONVOLUTION = {"layer_types": ["conv", "full_attention"]}


def flattened(device="cpu", sequences=SEQUENCES, **options):
    collate = transformers.DataCollatorWithFlattening(**options)
    inputs = collate([{"input_ids": sequence} for sequence in sequences])
    del inputs["labels"]
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}


def apart(model, sequences=SEQUENCES):
    eager = eager_twin(model)
    return torch.cat([eager(torch.tensor([s], device=model.device)).logits for s in sequences], 1)


def hooks_of(model):
    return sum(len(m._forward_pre_hooks) + len(m._forward_hooks) for m in model.modules())


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("family", "settings"), [("Persimmon", {}), ("GPTBigCode", NO_DROPOUT), ("Ministral3", {})]
)
def test_layers_that_are_not_given_positions(device, family, settings, masked):
    model, inputs = build(family, device, **settings), flattened(device)
    if masked:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    assert_same(model(**inputs).logits, apart(model))


def test_positions_given_without_their_name():
    model, inputs = build("Persimmon"), flattened()
    states = model.model(inputs["input_ids"], None, inputs["position_ids"]).last_hidden_state
    assert_same(model.lm_head(states), apart(model))


def test_layers_that_are_given_neither_positions_nor_a_mask(monkeypatch):
    """Moshi's are so in transformers 5.17, unless it is called with a mask."""
    model, inputs = build("Persimmon"), flattened()
    alone, cache = apart(model, SEQUENCES[:1]), transformers.DynamicCache()
    model(**inputs, past_key_values=cache)
    monkeypatch.setattr(f"{type(model).__module__}.create_causal_mask", lambda **_: None)
    assert_same(model(**flattened(sequences=SEQUENCES[:1])).logits, alone)
    with refused("needs an attention_mask"):
        model(**inputs)
    with refused("several sequences in a row"):
        model(torch.tensor([[7]]), past_key_values=cache)


def chosen_later(model):
    model = eager_twin(model)
    model.set_attn_implementation("covey")
    return model


@pytest.mark.parametrize(
    "remake", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), chosen_later]
)
def test_a_copy_of_a_model(remake):
    model = remake(build("Persimmon"))
    assert_same(model(**flattened()).logits, apart(model))


def test_a_loaded_model_on_another_thread(tmp_path):
    build("Persimmon").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="covey")
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(model, **flattened()).result().logits, apart(model))


def test_only_a_model_that_uses_covey_has_hooks():
    model = build("Llama")
    hooks = hooks_of(model)
    assert hooks_of(eager_twin(model)) == hooks_of(build("Llama", attention="sdpa")) == 0
    model.set_attn_implementation("covey")
    assert hooks_of(model) == hooks > 0


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_training(compiled, checkpoints):
    model, inputs = build("Persimmon").train(), flattened()
    eager = outcome(eager_twin(model), **inputs, use_cache=False)
    if checkpoints:
        model.gradient_checkpointing_enable()
    if compiled:
        model.compile(backend="aot_eager", fullgraph=True)
    ones = torch.ones_like(inputs["input_ids"])  # With it, transformers finds no sequences itself.
    assert_same(outcome(model, **inputs, attention_mask=ones, use_cache=not checkpoints), eager)


def test_a_call_that_covey_cannot_see_is_refused():
    model = build("Persimmon", attention="eager")
    model.config._attn_implementation = "covey"
    with refused("has not seen this call"):
        model(**flattened())
    model.set_attn_implementation("covey")
    with refused("novelty"):  # Nothing of a call that fails may stay behind.
        model(**flattened(), novelty=1)
    with refused("has not seen this call"):
        model.model.forward(**flattened())


@pytest.mark.parametrize("offsets", [False, True])
def test_a_convolution_over_a_packed_row_is_refused(offsets):
    model = build("Lfm2", **CONVOLUTION)
    with refused("layers would mix"):
        model(**flattened(return_flash_attn_kwargs=offsets))
    one = flattened(sequences=SEQUENCES[:1], return_flash_attn_kwargs=offsets)
    assert_same(model(**one).logits, apart(model, SEQUENCES[:1]))


@pytest.mark.usefixtures("_compile_afresh")
def test_a_compiled_convolution_over_a_packed_row_is_refused():
    model = build("Lfm2", **CONVOLUTION)
    alone = apart(model, SEQUENCES[:1])
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_same(compiled(**flattened(sequences=SEQUENCES[:1]), use_cache=False).logits, alone)
    with reported_as_bad_offsets():
        compiled(**flattened(sequences=[[3, 4], [5, 6, 7, 8]]), use_cache=False)


def test_layers_declared_to_follow_seq_idx(monkeypatch):
    model, inputs = build("Lfm2", **CONVOLUTION), flattened(return_seq_idx=True)
    # Like a kernel that follows seq_idx, this carries nothing from one sequence to the next.
    model.model.layers[0].conv.forward = lambda hidden_states, **_: hidden_states
    with refused("layers would mix"):
        model(**inputs, use_cache=False)
    monkeypatch.setattr("covey.hf._plan.HARMLESS", {model.config.layer_types[0]})
    assert_same(model(**inputs, use_cache=False).logits, apart(model))
    with refused("layers would mix"):
        model(**flattened(), use_cache=False)


def test_a_model_that_numbers_its_tokens_itself_refuses_a_packed_row():
    model = build("Bart", decoder_layers=1, decoder_attention_heads=4, decoder_ffn_dim=16)
    with refused("takes no position_ids"):
        model(**flattened())


@pytest.mark.parametrize("masked", [False, True])
def test_offsets_with_a_mask_of_ones(device, masked):
    """Given no mask, OPT makes one."""
    model, inputs = build("OPT", device, **OPT), flattened(device, return_flash_attn_kwargs=True)
    if masked:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    assert_same(model(**inputs).logits, apart(model))
