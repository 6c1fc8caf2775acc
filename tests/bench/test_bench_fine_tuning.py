"""The benchmark of whole training steps times no wrong result."""

import pytest

import covey
from bench import fine_tuning

SMALL = {
    "num_hidden_layers": 1,
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 16,
    "moe_intermediate_size": 16,
    "num_local_experts": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.3,
}


@pytest.mark.parametrize("name", ["qwen3-lora", "gpt-oss-full"])
def test_both_are_timed(name):
    ours, theirs = fine_tuning.measure(fine_tuning.CASES[name], SMALL, (2, 8), 1)
    assert min(ours.us, theirs.us) > 0


def test_wrong_experts_are_not_timed(monkeypatch):
    experts = covey.experts
    monkeypatch.setattr(covey, "experts", lambda *x, **options: -experts(*x, **options))
    with pytest.raises(ArithmeticError, match="off the default's"):
        fine_tuning.measure(fine_tuning.CASES["qwen3-full"], SMALL, (2, 8), 1)
