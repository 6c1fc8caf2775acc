"""The benchmark of LoRA steps times no wrong result."""

import pytest
import torch

import covey
from bench import lora
from bench.suites.experts import ExpertsCase

CASE = ExpertsCase("small", "bf16", hidden_size=32, width=16, experts=4, top_k=2, tokens=24)
CPU = torch.device("cpu")


def test_both_are_timed():
    ours, theirs = lora.measure(CASE, 8, CPU, 1)
    assert min(ours.us, theirs.us) > 0


def test_a_wrong_adapter_is_not_timed(monkeypatch):
    experts = covey.experts

    def doubling(*tensors, down_lora, **options):
        return experts(*tensors, down_lora=(down_lora[0], 2 * down_lora[1]), **options)

    monkeypatch.setattr(covey, "experts", doubling)
    with pytest.raises(ArithmeticError, match="off PEFT's"):
        lora.measure(CASE, 8, CPU, 1)
