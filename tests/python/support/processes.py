"""Runs a script in two CPU processes that talk over the loopback interface."""

import os
import subprocess
import sys

import torch

RANKS = 2


def torchrun(*command):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    run = subprocess.run(
        [*launcher, *loopback, *command],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


def results_of_ranks(script, folder):
    """The script gets the folder, and each process saves its results there under its rank."""
    torchrun(script, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]
