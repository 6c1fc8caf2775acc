"""The experts suite on a tiny layer: its cases, check, rotation, targets and tables."""

from dataclasses import replace

import pytest
import torch

import covey
from bench.harness import tables, targets, timing
from bench.suites import experts
from bench.suites.experts import ROTATED_BATCHES, ExpertsCase, ExpertsOperands, load_cases

CPU = torch.device("cpu")
TINY = ExpertsCase("tiny", "bf16", hidden_size=64, width=32, experts=6, top_k=2, tokens=40)


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.setattr(timing.Job, "time_us", lambda *_: 3000.0)

    def run(variants=("covey", "transformers"), **changes):
        case = replace(TINY, **changes)
        return experts.run_measure(case, variants, CPU, 1, lambda _: None)

    return run


def test_every_case_has_a_floor_and_a_bar():
    floors = {name: round(case.floor_us) for name, case in load_cases().items()}
    assert list(floors.values()) == [840, 2521, 348, 25]
    assert floors.keys() == targets.TARGETS["experts"].keys()


@pytest.mark.parametrize("changes", [{}, {"train": True}, {"tokens": 1}])
def test_both_variants_pass_the_check(measure, changes):
    entries = measure(**changes)
    assert [entry.get("us") for entry in entries.values()] == [3000] * 2, entries
    assert entries["covey"]["kernel"] == "covey"


def test_the_faster_implementation_stands_for_transformers(measure, monkeypatch):
    def estimate(job):
        return {"batched_mm": 1, "grouped_mm": 2}[job.run.__self__.implementation]

    monkeypatch.setattr(timing.Job, "estimate_us", estimate)
    assert measure(["transformers"], tokens=1)["transformers"]["kernel"] == "batched_mm"
    assert measure(["transformers"])["transformers"]["kernel"] == "grouped_mm"


@pytest.mark.parametrize(
    ("at", "name"), [(0, "d_hidden"), (2, "d_top_k_weights"), (3, "d_gate_up"), (4, "d_down")]
)
def test_a_wrong_gradient_is_named(measure, monkeypatch, at, name):
    def shrinks_one(*arguments, right=covey.experts, **options):
        arguments = list(arguments)
        arguments[at] = arguments[at].clone()
        arguments[at].register_hook(lambda gradient: gradient * 0.85)
        return right(*arguments, **options)

    monkeypatch.setattr(covey, "experts", shrinks_one)
    assert measure(["covey"], train=True)["covey"]["reason"].startswith(f"{name}: ")


def test_one_lost_choice_is_found(measure, monkeypatch):
    def loses_one(hidden, index, *others, right=covey.experts, **options):
        index = index.clone()
        index[7, 0] = TINY.experts
        return right(hidden, index, *others, **options)

    monkeypatch.setattr(covey, "experts", loses_one)
    entry = measure(["covey"])["covey"]
    assert entry["absent"] == "wrong"
    assert "wrong elements; [7, " in entry["reason"]


def test_a_light_case_changes_its_routing_from_call_to_call(monkeypatch):
    seen = []
    monkeypatch.setattr(covey, "experts", lambda x, index, *_, **__: seen.append(index) or x)
    job = experts.Layer("covey", ExpertsOperands(TINY, CPU)).job
    job.run()
    assert len(torch.stack(seen).unique(dim=0)) == job.calls_per_run == ROTATED_BATCHES


def test_tables_give_speedups_memory_and_verdicts():
    entries = {
        "covey": {"us": 4000, "peak_bytes": 800e6, "kernel": "covey"},
        "transformers": {"us": 10000, "peak_bytes": 1000e6, "kernel": "grouped_mm"},
    }
    case = {"name": "experts-8192-train", "floor_us": 2500, "measures": {"experts": entries}}
    case["targets"] = targets.judge(case, "H100", redrawn=True)
    run = {"environment": {"device": "H100", "versions": {}}, "method": {"seed": 1}, "cases": []}
    text = " ".join(tables.markdown(run | {"experts_cases": [case]}).split())
    assert (
        "| 4000 | 10000 | grouped_mm | 2.50x | 2500 | 1.60x | 2.9x missed | 3.4x missed |" in text
    )
    assert "| experts-8192-train | 800 | 1000 | 0.80 | 0.45 missed |" in text
