"""What a process is told when it cannot use a GPU, and that a forked child does not hang."""

import os
import re
import subprocess

import pytest

from covey import _native
from test_cpu_processes import run

SHOW_CONFIG = """
    sys.modules["torch"] = None
    covey.show_config()
"""
OLD_DRIVER = """
int cuDriverGetVersion(int *version) { *version = 11080; return 0; }
int cuGetErrorString(int error, const char **text) { return 1; }
"""


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no NVIDIA driver was found .*libcuda.so.1.*; install one for CUDA 13"),
        ("int nothing;", r"driver lacks cu\w+; install one for CUDA 13"),
        (OLD_DRIVER, "too old: it is for CUDA 11.8; update it to one for CUDA 13"),
    ],
    ids=["none", "empty", "old"],
)
def test_drivers(source, message, tmp_path):
    driver = tmp_path / "libcuda.so.1"
    driver.touch()  # The loader stops at a file that is no library, even where a real one follows.
    if source:
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", driver]
        subprocess.run(command, input=source, text=True, check=True)
    if not _native.GPU_TARGETS:
        message = "has no GPU code; install it again without COVEY_CUDA=OFF"
    path = os.pathsep.join([str(tmp_path), os.environ.get("LD_LIBRARY_PATH", "")])
    assert re.search(message, run(SHOW_CONFIG, LD_LIBRARY_PATH=path))


def test_a_child_runs_a_cpu_plan_that_another_thread_was_running():
    run("""
        import threading, torch
        x = torch.from_numpy(ones)
        plan = covey.plan([x], [x])
        out = plan.out[0].numpy()  # torch's own threads would hang in the child.

        def keep_running():
            while not finished.is_set():
                plan.run()

        def run_twice():
            for _ in range(2):
                out[:] = 0
                plan.run()
                assert (out == len(ones)).all()

        finished = threading.Event()
        threading.Thread(target=keep_running).start()
        try:
            for _ in range(5):
                in_child(run_twice)
        finally:
            finished.set()
    """)


@pytest.mark.gpu
def test_a_child_is_told_to_spawn():
    run("""
        import threading, torch
        x = torch.ones(8, 8, device="cuda")
        stack, ends = x[None], torch.tensor([8], device="cuda")
        index, table = torch.zeros_like(x, dtype=torch.int32), covey.new_table(1, device="cuda")
        calls = {
            "kernels": lambda: covey.kernels("cuda:0", torch.float16),
            "gemm": lambda: covey.gemm([x], [x]),
            "grouped_mm": lambda: covey.grouped_mm(x, stack, ends),
            "attention": lambda: covey.attention([stack], [stack], [stack]),
            "experts": lambda: covey.experts(x, index, x, stack, stack, gating="none"),
            "route": lambda: covey.route(index, 1),
            "gemm_table": lambda: covey.gemm_table(table, 0, dtype=torch.float32),
        }

        def be_refused():
            for name, call in calls.items():
                try:
                    call()
                except RuntimeError as error:
                    assert "'spawn'" in str(error), (name, error)
                else:
                    raise AssertionError(f"{name} ran")
            multiply()
            covey.check_errors()
            covey.show_config()

        in_child(be_refused)  # So far only torch has used the GPU.

        plan = covey.plan([x], [x])
        calls["run"] = plan.run
        for call in calls.values():
            call()

        def keep_rebinding():
            while not finished.is_set():
                plan.run(alpha=1.0)

        finished = threading.Event()
        threading.Thread(target=keep_rebinding).start()
        try:
            for _ in range(3):
                in_child(be_refused)
        finally:
            finished.set()
        assert (plan.run()[0] == 8).all()
    """)
