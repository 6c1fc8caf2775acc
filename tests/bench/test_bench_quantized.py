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
    outcome = quantized.measure(LAYER, name, torch.device("cpu"), 1)
    assert min(outcome.us, outcome.plain_us) > 0
    assert not outcome.humming_us
    assert outcome.reasons[0].startswith("Humming is not timed: ")


def test_fp8_activations_are_checked_and_timed():
    assert quantized.measure(LAYER, "fp8-a8", torch.device("cpu"), 1).us > 0


@pytest.mark.parametrize("name", ["fp8", "fp8-a8"])
def test_a_wrong_layer_is_not_timed(monkeypatch, name):
    dequantize = covey.Quantized.dequantize
    monkeypatch.setattr(covey.Quantized, "dequantize", lambda w, dtype: 2 * dequantize(w, dtype))
    with pytest.raises(ArithmeticError, match="the quantised layer is wrong"):
        quantized.measure(LAYER, name, torch.device("cpu"), 1)


def test_only_a_right_peer_is_timed(monkeypatch):
    def refuse(*_batch):
        raise AssertionError("no such tile")

    def layers(gate_up, down, _dtype, _choices):
        def right(*batch):
            return covey.experts(*batch, gate_up, down)

        return {"right": right, "doubled": lambda *batch: 2 * right(*batch), "refusing": refuse}

    monkeypatch.setattr(quantized.humming, "layers", layers)
    outcome = quantized.measure(LAYER, "int4", torch.device("cpu"), 1)
    assert list(outcome.humming_us) == ["right"]
    wrong, refused = outcome.reasons
    assert "the doubled layer is wrong" in wrong
    assert "no such tile" in refused


def test_the_table_has_the_faster_way_and_each_reason_once(monkeypatch, capsys):
    outcomes = [quantized.Outcome(10, 20, us, ["why"]) for us in ({}, {"slow": 30, "fast": 15})]
    monkeypatch.setattr(quantized, "measure", lambda *_: outcomes.pop(0))
    monkeypatch.setattr(quantized, "read_cases_and_rounds", lambda *_, rounds: (["fp8-1"] * 2, 1))
    quantized.main()
    table, reasons = capsys.readouterr()
    *_, absent, timed = table.splitlines()
    assert absent.endswith("met | - | - |")
    assert timed.endswith("met | 15.0 (fast) | 1.50x |")
    assert reasons == "why\n"
