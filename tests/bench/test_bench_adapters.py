"""The benchmark of covey.lora times no wrong result."""

import pytest
import torch

import covey
from bench import adapters

CASE = adapters.Case(6, 5, rank=4, k=32, n=24, adapters=3, is_shuffled=True)
CPU = torch.device("cpu")


def test_shuffled_tokens_have_the_same_adapters_and_pass_the_check():
    layer = adapters.layers_of(CASE, CPU)[0]
    assert not layer.of_token.equal(layer.in_order)
    assert layer.of_token.bincount().equal(layer.in_order.bincount())


def test_a_wrong_result_is_not_timed(monkeypatch):
    lora = covey.lora
    monkeypatch.setattr(covey, "lora", lambda *tensors, scale, out: lora(*tensors, out=out))
    with pytest.raises(ArithmeticError, match="off torch's"):
        adapters.layers_of(CASE, CPU)
