"""The benchmark of quantised layers times each format, and times no wrong result."""

import pytest
import torch

import covey
from bench import quantized
from bench.harness.formats import FORMATS
from bench.suites.experts import ExpertsCase

LAYER = ExpertsCase("small", "bf16", hidden_size=256, width=128, experts=4, top_k=2, tokens=3)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_checked_and_timed(name):
    assert f"{name}-1" in quantized.CASES
    assert min(quantized.measure(LAYER, name, torch.device("cpu"), 1)) > 0


def test_a_wrong_layer_is_not_timed(monkeypatch):
    dequantize = covey.Quantized.dequantize
    monkeypatch.setattr(covey.Quantized, "dequantize", lambda w, dtype: 2 * dequantize(w, dtype))
    with pytest.raises(ArithmeticError, match="the quantised layer is wrong"):
        quantized.measure(LAYER, "fp8", torch.device("cpu"), 1)
