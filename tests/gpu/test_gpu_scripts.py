"""What the scripts beside this file do without a GPU."""

import argparse
import os
import sys
from pathlib import Path

import pytest

import covey
import ptx
import sanitizers
from jobs import TIMED_OUT, Job, Result, Runner
from suite import TESTS, has_passed, pytest_parts


def test_the_ptx_copy_has_no_machine_code_but_hoppers_own():
    library = (Path(covey.get_library_dir()) / "libcovey.so").read_bytes()
    before = ptx.fatbins_in(library)
    if not before:
        pytest.skip("covey was built without GPU code")
    stripped = ptx.strip_machine_code(library, library)
    assert len(stripped) == len(library)
    assert ptx.fatbins_in(stripped) == [ptx.only_ptx(each) or each for each in before]
    assert ptx.fatbins_in(stripped) != before


def test_a_job_that_runs_out_of_time_keeps_its_output(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "test_every_kernel").touch()
    runner = Runner(argparse.Namespace(build=tmp_path, logs=tmp_path, jobs=1, timeout=3))
    result = runner.run(Job("slow", ["sh", "-c", "echo begun; sleep 600"]))
    assert (result.code, result.output) == (TIMED_OUT, "begun\n")
    assert runner.run(Job("late", [sys.executable, "-V"])).code == TIMED_OUT


@pytest.mark.parametrize(
    ("name", "output", "passes"),
    [
        ("native-random-f16", "ok f16 wide_128x256", True),
        ("ptx-random-f16", "ok f16 wide_128x256", False),
        ("native-pytest-1", "SKIPPED [1] no GPU\n3 passed, 1 skipped", False),
    ],
)
def test_an_exit_code_of_zero_is_not_enough(name, output, passes):
    assert has_passed(Result(name, 0, 1, output)) == passes


def test_each_file_of_tests_is_in_one_part():
    dealt = [path for paths in pytest_parts().values() for path in paths]
    assert sorted(dealt) == sorted(TESTS.rglob("test_*.py"))


def test_reports_are_told_apart():
    output = """========= COMPUTE-SANITIZER
========= Uninitialized __global__ memory read of size 16 bytes
=========     at covey_moe_f16_COMBINE+0x1f0
=========
ran covey_prepare
========= Error: Race reported between Write access at covey_sort_choices+0x20
=========     and Read access at covey_sort_choices+0x90 [4 hazards]
=========
========= ERROR SUMMARY: 2 errors
"""
    assert sanitizers.reports_in(output) == [
        ("covey_moe_f16_COMBINE", "Uninitialized __global__ memory read of size bytes", False),
        ("covey_sort_choices", "Error: Race reported between Write access", False),
    ]


@pytest.mark.parametrize(
    ("kernel", "other", "ending", "passes"),
    [
        ("covey_general_f64_RAGGED", "Write", "0 failed checks", True),
        ("covey_general_f64_RAGGED", "Write", "1 failed checks", False),
        ("covey_general_f64_RAGGED", "Read", "0 failed checks", False),
        ("covey_general_f64_SMALL", "Write", "0 failed checks", False),
        ("covey_attention_hopper_64_bf16_SMALL", "Read", "0 failed checks", False),
        ("covey_attention_hopper_128_f16_ALL_GRADIENTS", "Write", "0 failed checks", False),
    ],
)
def test_only_explained_reports_pass(kernel, other, ending, passes):
    output = f"""========= Error: Race reported between Write access at {kernel}+0x20
=========     and {other} access at {kernel}+0x90 [4 hazards]
{ending}
"""
    assert sanitizers.has_passed(Result("racecheck", sanitizers.REPORTED, 1, output)) == passes


FORWARD, BACKWARD = (f"covey_attention_hopper_64_bf16_{end}" for end in ("SMALL", "KEY_GRADIENTS"))
SHORT_RUN = ["--tools", "racecheck", "--dtypes", "bf16", "--only-attention", "--planted-race"]
# It stands for compute-sanitizer, and runs the script that stands for the tester.
TOOL = """#!/bin/sh
until [ -x "$1" ]; do shift; done
exec "$@"
"""


def recording(race_in=None, ran=(FORWARD, BACKWARD), ending="0 failed checks", code=None):
    """A script that prints what the tester and racecheck would."""
    lines = ["========= COMPUTE-SANITIZER"]
    lines += [f"due {kernel}" for kernel in ("covey_wide_bf16_SMALL", FORWARD, BACKWARD)]
    if race_in:
        lines += [
            f"========= Error: Race reported between Read access at {race_in}+0x3d0",
            f"=========     and Write access at {race_in}+0x3f0 [576 hazards]",
            "========= ",
        ]
    lines += [*(f"ran {kernel}" for kernel in ran), ending]
    lines += [f"========= RACECHECK SUMMARY: {int(bool(race_in))} hazards displayed"]
    if code is None:
        code = sanitizers.REPORTED if race_in else 0
    return "\n".join(["#!/bin/sh", "cat <<END", *lines, "END", f"exit {code}", ""])


@pytest.fixture
def run_sanitizers(tmp_path, monkeypatch):
    def run(arguments, all_lanes, planted):
        (tmp_path / "tests").mkdir()
        scripts = {
            "compute-sanitizer": TOOL,
            f"tests/{sanitizers.AS_SHIPPED}": recording(FORWARD),
            f"tests/{sanitizers.ALL_LANES}": all_lanes,
            f"tests/{sanitizers.PLANTED}": planted,
        }
        for name, text in scripts.items():
            if text:
                (tmp_path / name).write_text(text)
                (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--logs", str(tmp_path), *arguments])
        return sanitizers.main()

    return run


@pytest.mark.parametrize(
    ("all_lanes", "planted", "code", "said"),
    [
        ({}, {"race_in": FORWARD}, 0, "planted race: caught, 1 reports in 1 kernels"),
        ({"race_in": FORWARD}, {"race_in": FORWARD}, 1, "bf16-attention (exit code 86)"),
        ({"race_in": BACKWARD}, {"race_in": FORWARD}, 1, "bf16-attention (exit code 86)"),
        ({"ran": [FORWARD]}, {"race_in": FORWARD}, 1, "not reached: attention_hopper_64"),
        ({}, {}, 1, "NOT CAUGHT"),
        ({}, {"race_in": BACKWARD}, 1, "NOT CAUGHT"),
        ({}, {"race_in": FORWARD, "ending": "1 failed checks"}, 1, "NOT CAUGHT"),
        ({}, {"race_in": FORWARD, "code": TIMED_OUT}, 1, "NOT CAUGHT"),
    ],
)
def test_attention_must_be_clean_and_the_planted_race_caught(
    run_sanitizers, capsys, all_lanes, planted, code, said
):
    assert run_sanitizers(SHORT_RUN, recording(**all_lanes), recording(**planted)) == code
    assert said in capsys.readouterr().out


def test_a_rule_that_excuses_the_planted_race_fails_the_run(run_sanitizers, monkeypatch):
    monkeypatch.setattr(sanitizers, "EXPLAINED", [("covey_attention_hopper_", "Race reported")])
    assert run_sanitizers(SHORT_RUN, recording(), recording(FORWARD)) == 1


def test_a_whole_run_must_reach_the_other_operations_too(run_sanitizers, capsys):
    assert run_sanitizers(["--tools", "racecheck"], recording(), None) == 1
    assert "not reached: wide_bf16_SMALL\n" in capsys.readouterr().out


def test_a_program_that_is_not_built_is_named(run_sanitizers):
    with pytest.raises(SystemExit, match=f"{sanitizers.ALL_LANES} is not built"):
        run_sanitizers(SHORT_RUN, None, recording(FORWARD))


def test_only_racecheck_runs_on_other_kernels_than_those_that_ship():
    for tool in sanitizers.TOOLS:
        programs = {run.program for run in sanitizers.runs_of(tool, "f16", only_attention=False)}
        assert programs == {sanitizers.ALL_LANES if tool == "racecheck" else sanitizers.AS_SHIPPED}
