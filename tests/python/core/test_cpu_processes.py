"""Whose threads and which instruction set a fresh process uses, and what its forked children do."""

import os
import subprocess
import sys
from textwrap import dedent

import pytest
import torch

import covey

PRELUDE = """
import multiprocessing, os, signal, sys
import numpy as np
import covey

ones = np.ones((600, 600), np.float32)

def multiply(x=ones):
    assert (np.asarray(covey.gemm([x], [x])[0]) == len(x)).all()

def threads_started_by(call):
    before = set(os.listdir("/proc/self/task"))
    call()
    return len(set(os.listdir("/proc/self/task")) - before)

def in_child(call):
    def watched():
        signal.alarm(120)  # Ends a child that hangs.
        call()
    child = multiprocessing.get_context("fork").Process(target=watched)
    child.start()
    child.join()
    assert child.exitcode == 0, child.exitcode

def use_torchs_threads():
    torch.zeros(2**22).add_(1)
"""


def run(script, **environment):
    result = subprocess.run(
        [sys.executable, "-c", PRELUDE + dedent(script)],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_calls_follow_torchs_count_and_start_no_threads_beside_its_own():
    started = run("""
        import torch
        for threads in (1, 3, 4):
            torch.set_num_threads(threads)
            print(threads_started_by(multiply))
            print(threads_started_by(use_torchs_threads))
            print(threads_started_by(lambda: multiply(torch.from_numpy(ones))))
    """)
    assert started.split() == ["0", "0", "0", "2", "0", "0", "1", "0", "0"]


def test_arrays_get_coveys_threads_until_torch_is_imported():
    run("""
        others = int(covey._native.describe(None).split()[-2]) - 1  # A quota may lower it.
        assert others < len(os.sched_getaffinity(0))
        assert min(others, 1) <= threads_started_by(multiply) <= others
        in_child(multiply)
        assert "torch" not in sys.modules

        import torch
        torch.set_num_threads(3)
        assert threads_started_by(multiply) == 2
        assert threads_started_by(use_torchs_threads) == 0
    """)


def test_a_child_works_after_its_parent_used_threads():
    run("""
        import torch
        torch.set_num_threads(2)
        use_torchs_threads()
        in_child(multiply)  # The parent has not called covey yet.

        x = torch.from_numpy(ones)
        plan = covey.plan([x], [x])
        plan.run()[0].zero_()

        def child():
            multiply(x)
            assert (plan.run()[0].numpy() == len(x)).all()
            in_child(multiply)
            torch.set_num_threads(1)
            assert threads_started_by(multiply) == 0
        in_child(child)
        multiply(x)
    """)


def test_data_loader_workers_keep_to_one_thread():
    started = run("""
        import torch
        torch.set_num_threads(2)
        multiply()
        def collate(_):
            return threads_started_by(lambda: multiply(torch.from_numpy(ones)))
        print(*torch.utils.data.DataLoader(
            range(2), num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=120
        ))
    """)
    assert started.split() == ["0", "0"]


@pytest.mark.parametrize("kernel", covey.kernels("cpu", torch.float32))
def test_the_environment_picks_the_instruction_set_that_show_config_names(kernel):
    script = """
        sys.modules["torch"] = None
        print(*covey.explain([ones], [ones]))
        covey.show_config()
    """
    explained, *shown = run(script, COVEY_CPU_KERNEL=kernel).splitlines()
    assert explained == kernel
    (cpu_line,) = (line for line in shown if line.startswith("CPU"))
    assert kernel.removeprefix("cpu_") in cpu_line.lower().replace("-", "")
