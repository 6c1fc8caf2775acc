"""The benchmark of whole models, on small ones."""

import pytest

import covey
from bench import whole_models

SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.15,
}


@pytest.mark.parametrize("case", whole_models.CASES, ids=lambda case: case.name)
def test_a_case_agrees_only_if_covey_is_right(case, monkeypatch):
    both = whole_models.variants(case.model, whole_models.MODELS[case.model] | SMALL)
    pairs = zip(*(model.parameters() for model in both.values()), strict=True)
    assert all(ours is theirs for ours, theirs in pairs)
    case = case._replace(length=16)
    assert whole_models.is_as_exact(whole_models.errors(both, case))
    right = covey.batched_attention
    monkeypatch.setattr(covey, "batched_attention", lambda *a, **k: -right(*a, **k))
    assert not whole_models.is_as_exact(whole_models.errors(both, case))


def test_both_variants_are_timed():
    both = whole_models.variants("llama", SMALL)
    step = whole_models.step_of(whole_models.Case("llama", "train", 1, 8, 1), both["covey"].config)
    times = whole_models.times_us(both, step, True, 1)
    assert times.keys() == {"default", "covey"}
    assert min(times.values()) > 0
