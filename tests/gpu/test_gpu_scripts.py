"""What the scripts beside this file do without a GPU."""

import argparse
import sys
from pathlib import Path

import pytest

import covey
import ptx
import sanitizers
from jobs import TIMED_OUT, Job, Result, Runner
from suite import has_passed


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
    ],
)
def test_only_explained_reports_pass(kernel, other, ending, passes):
    output = f"""========= Error: Race reported between Write access at {kernel}+0x20
=========     and {other} access at {kernel}+0x90 [4 hazards]
{ending}
"""
    assert sanitizers.has_passed(Result("racecheck", sanitizers.REPORTED, 1, output)) == passes
