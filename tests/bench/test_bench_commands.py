"""The two commands as a user runs them, on the CPU."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]
QUICK = ["--device", "cpu", "--rounds", "2", "--cases", "tiny-8"]

# The benchmark, with a torch loop that kills its process on f16 operands.
WITH_A_CRASHING_PEER = """
import os, torch
from bench.__main__ import main
mm = torch.mm
torch.mm = lambda a, b: os._exit(9) if a.dtype == torch.float16 else mm(a, b)
main()
"""
WITH_A_WRONG_COVEY = """
import covey
from bench.__main__ import main
covey.gemm = lambda a, b: [left @ right + 1 for left, right in zip(a, b)]
main()
"""


def python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        # On a busy machine, threads that wait for each other make each small product slow.
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )


def calls_by_case(folder):
    cases = json.loads((folder / "results.json").read_text())["cases"]
    return {case["name"]: case["measures"]["call"] for case in cases}


def test_run_then_report(tmp_path):
    variants = ["--variants", "covey", "torch", "hopper"]
    run = python("-m", "bench", *QUICK, *variants, "--seed", "3", "--out", tmp_path)
    assert run.returncode == 0, run.stderr
    assert "1/1 tiny-8" in run.stderr
    assert "redrawn with seed 3" in run.stdout
    assert "CUTLASS Hopper (missing): it needs a GPU" in run.stdout
    calls = calls_by_case(tmp_path)
    assert list(calls) == ["tiny-8"]
    rounds = calls["tiny-8"]["covey"]["rounds_us"]
    assert calls["tiny-8"]["covey"]["us"] == pytest.approx(statistics.median(rounds), abs=0.01)

    report = python("-m", "bench.report", tmp_path / "results.json", "--chart", tmp_path / "c.svg")
    assert report.stdout == run.stdout, report.stderr
    assert ElementTree.parse(tmp_path / "c.svg").getroot().tag.endswith("svg")
    assert "tiny-8" in (tmp_path / "c.svg").read_text()


def test_ragged_run_then_report(tmp_path):
    cases = ["--cases", "lora-decode", "ragged-host"]
    run = python("-m", "bench", "--device", "cpu", "--rounds", "1", *cases, "--out", tmp_path)
    assert run.returncode == 0, run.stderr
    assert "| lora-decode |" in run.stdout
    assert "| host time from Python" in run.stdout
    saved = json.loads((tmp_path / "results.json").read_text())["ragged_cases"]
    entries = [entry for case in saved for of in case["measures"].values() for entry in of.values()]
    assert [entry["us"] > 0 for entry in entries] == [True] * 4
    assert python("-m", "bench.report", tmp_path / "results.json").stdout == run.stdout


def test_attention_run_then_report(tmp_path):
    cases = ["--cases", "tiny-16", "tiny-16:bwd"]
    run = python("-m", "bench", "--device", "cpu", "--rounds", "1", *cases, "--out", tmp_path)
    assert run.returncode == 0, run.stderr
    forward, backward = json.loads((tmp_path / "results.json").read_text())["attention_cases"]
    timed = [name for name, entry in backward["measures"]["attention-bwd"].items() if entry["us"]]
    assert timed == ["covey", "covey-deterministic", "torch"]
    assert [entry["us"] > 0 for entry in forward["measures"]["attention"].values()] == [True] * 3
    assert python("-m", "bench.report", tmp_path / "results.json").stdout == run.stdout


def test_a_crashing_peer_loses_only_its_own_result(tmp_path):
    run = python("-c", WITH_A_CRASHING_PEER, *QUICK, "f32-128", "--out", tmp_path)
    assert run.returncode == 0, run.stderr
    calls = calls_by_case(tmp_path)
    assert calls["tiny-8"].pop("torch") == {
        "absent": "failed",
        "reason": "the process ended with code 9",
    }
    assert [entry["us"] > 0 for case in calls.values() for entry in case.values()] == [True] * 3


def test_a_wrong_covey_fails_the_run(tmp_path):
    run = python("-c", WITH_A_WRONG_COVEY, *QUICK, "--out", tmp_path)
    assert run.returncode == 1
    assert "covey (wrong)" in run.stdout


def test_no_gpu_is_said_plainly(tmp_path):
    run = python("-m", "bench", "--out", tmp_path)
    assert run.returncode == 1
    assert run.stderr.splitlines()[-1].startswith("bench: torch finds no GPU")


@pytest.mark.parametrize("choice", [["--cases", "host-8"], ["--variants", "table"]])
def test_gpu_only_choices_are_refused_on_the_cpu(choice):
    run = python("-m", "bench", "--device", "cpu", *choice)
    assert run.returncode == 2
    assert f"{choice[1]} is measured on a GPU only" in run.stderr
