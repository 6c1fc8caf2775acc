"""The CPU suite: its peers, its targets and its report."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from bench import cpu_model
from bench.harness import targets
from bench.harness.results import CPU_VARIANTS
from bench.peers import blas
from bench.suites import attention, cpu, lists
from bench.suites.cpu import CpuCase
from bench.suites.lists import ListCase

ROOT = Path(__file__).parents[3]
BUILD = Path(os.environ.get("COVEY_BUILD_DIR", ROOT / "build"))
BLAS_LOOP = BUILD / "bench" / "libcovey_bench_blas_loop.so"
CASES = cpu.derive(lists.load_cases(), attention.load_cases())
SIZES = [(3, 5, 7), (40, 9, 21), (1, 1, 1)]
# torch has MKL on x86-64 only.
VARIANTS = [name for name in CPU_VARIANTS if name != "mkl" or torch.backends.mkl.is_available()]


@pytest.fixture(autouse=True)
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def measures_of(work, blas_loop=BLAS_LOOP):
    return cpu.run_case(CpuCase(work), VARIANTS, 1, blas_loop)["measures"]


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_every_variant_is_right_and_gets_the_same_threads(dtype):
    measures = measures_of(ListCase("few", dtype, SIZES))
    for measure, threads in {"cpu-one": 1, "cpu-all": 2}.items():
        timed = {name: e["threads"] for name, e in measures[measure].items() if "us" in e}
        assert timed == dict.fromkeys(VARIANTS, threads), measures
    assert torch.get_num_threads() == 2


def test_bf16_is_compared_with_torch_alone():
    entries = measures_of(ListCase("few", "bf16", SIZES))["cpu-one"]
    assert [name for name, entry in entries.items() if "us" in entry] == ["covey", "torch"]
    assert entries["openblas"]["absent"] == "refused"


def test_models_are_timed_only_if_they_agree():
    sizes = cpu_model.SIZES | {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 4}
    both, tokens = cpu_model.models(sizes), torch.arange(12).view(2, 6)
    config = both["covey"].config
    assert (config._attn_implementation, config._experts_implementation) == ("covey", "covey")
    assert both["default"].config._experts_implementation != "covey"
    assert min(cpu_model.times_us(both, tokens, 1).values()) > 0
    both["covey"].norm.weight.data *= 1.1
    with pytest.raises(ArithmeticError, match="differ"):
        cpu_model.times_us(both, tokens, 1)


def test_attention_is_compared_with_torchs_loop():
    work = replace(CASES["cpu-bert-256"].work, q_lengths=[5, 20], k_lengths=[5, 20])
    entries = measures_of(work)["cpu-all"]
    assert [name for name, entry in entries.items() if "us" in entry] == ["covey", "torch"]
    assert entries["torch"]["kernel"] == "scaled_dot_product_attention loop"


def test_a_peer_that_writes_nothing_is_not_timed(monkeypatch):
    monkeypatch.setattr(blas, "openblas_loop", lambda *_: lambda: None)
    entry = measures_of(ListCase("few", "f32", SIZES))["cpu-one"]["openblas"]
    assert (entry["absent"], "us" in entry) == ("wrong", False)


def test_a_loop_that_is_not_built_is_missing(tmp_path):
    entry = measures_of(ListCase("few", "f32", SIZES), tmp_path / "none.so")["cpu-one"]["openblas"]
    assert entry["absent"] == "missing"
    assert "none.so" in entry["reason"]


def test_every_case_has_targets_under_each_of_its_measures():
    listed = {(name, measure) for name, case in CASES.items() for measure in case.measures}
    assert listed == {(name, m) for m in ("cpu-one", "cpu-all") for name in targets.TARGETS[m]}


def test_covey_must_beat_mkl_by_its_bar_and_lead_every_peer():
    times = {"covey": 100, "mkl": 120, "openblas": 90, "torch": 300}
    entries = {name: {"us": us} for name, us in times.items()}
    case = {"name": "cpu-f32-128", "measures": {"cpu-one": entries}}
    verdicts = targets.judge(case, "any processor", redrawn=True)
    assert {name: (v["value"], v["bar_met"]) for name, v in verdicts.items()} == {
        "cpu-one mkl": (1.2, True),
        "cpu-one best": (0.9, False),
    }


def test_run_then_report_without_a_gpu(tmp_path):
    def python(*arguments):
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", *arguments]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    options = ["--rounds", "1", "--blas-loop", BLAS_LOOP, "--out", tmp_path]
    run = python("bench", "--cases", "cpu-f32-128", *options)
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith(cpu.environment()["device"])
    assert run.stdout.count("| cpu-f32-128 |") == 2
    (case,) = json.loads((tmp_path / "results.json").read_text())["cpu_cases"]
    assert "bar_met" in case["targets"]["cpu-all best"]
    assert python("bench.report", tmp_path / "results.json").stdout == run.stdout
