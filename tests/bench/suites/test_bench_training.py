"""Forward plus backward, and TF32: their checks, targets and tables."""

import pytest
import torch

from bench.harness import tables, targets, timing
from bench.suites import training
from bench.suites.lists import ListCase, Operands, load_cases


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.setattr(timing.Job, "time_us", lambda *_: 3000.0)

    def run(name):
        operands = Operands(ListCase("two", "f32", [(3, 5, 7), (9, 4, 20)]), torch.device("cpu"))
        variants = training.variants_of(name, ["covey", "cublas", "torch"])
        return training.run_measure(name, variants, operands, 1, lambda _: None)

    return run


def test_each_variant_is_timed(measure):
    assert [name for name, entry in measure("train").items() if "us" in entry] == ["covey", "torch"]
    assert sum("us" in entry for entry in measure("tf32").values()) == 4
    assert not torch.backends.cuda.matmul.allow_tf32


def test_a_wrong_gradient_is_named(measure, monkeypatch):
    def halves_db(A, B):
        return [a @ (b / 2 + b.detach() / 2) for a, b in zip(A, B, strict=True)]

    monkeypatch.setitem(training.PRODUCTS, "covey", halves_db)
    assert measure("train")["covey"]["reason"].startswith("dB: ")


def test_only_tf32_may_round_its_inputs(measure, monkeypatch):
    def rounds(A, B):
        return [a.half().float() @ b.half().float() for a, b in zip(A, B, strict=True)]

    monkeypatch.setitem(training.PRODUCTS, "covey", rounds)
    entries = measure("tf32")
    assert (entries["covey"].get("absent"), entries["covey-tf32"].get("absent")) == ("wrong", None)


def test_tables_give_speedups_and_verdicts():
    times = {"covey": 900, "covey-tf32": 500, "torch": 4500, "torch-tf32": 1500}
    cases = []
    for case in training.derive(load_cases()).values():
        names = training.variants_of(case.measure, ["covey", "torch"])
        cases.append(
            {"name": case.name, "measures": {case.measure: {n: {"us": times[n]} for n in names}}}
        )
        cases[-1]["targets"] = targets.judge(cases[-1], "H100", redrawn=False)
    run = {"environment": {"device": "H100", "versions": {}}, "method": {"seed": None}, "cases": []}
    text = " ".join(tables.markdown(run | {"training_cases": cases}).split())
    assert "| train-f32-128 | 900 | 4500 | 5.00x | 4x met |" in text
    assert "| tf32-3 | 900 | 500 | 4500 | 1500 | 1.80x | 2x missed |" in text
