"""Expert parallelism and DDP, in two CPU processes that talk over the loopback interface."""

import os
import runpy
import subprocess
import sys

import pytest
import torch

import covey
import distributed_ranks
from distributed_ranks import EXAMPLE, RANKS, ROUTINGS, Replicated, draw, outcome, trained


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


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(distributed_ranks.__file__, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("routing", ROUTINGS)
def test_two_processes_give_one_process_s_outputs_and_gradients(ranks, routing):
    whole = outcome(covey.experts, **draw(routing))
    joined = {name: torch.cat([results[routing][name] for results in ranks]) for name in whole}
    # The routing weights' gradient is only as precise as the layer's dtype.
    for results in (joined, whole):
        results["top_k_weights"] = results["top_k_weights"].to(whole["out"].dtype)
    torch.testing.assert_close(joined, whole)


def test_ddp_trains_as_one_process_does(ranks):
    whole = trained(Replicated(), draw("even")["hidden"])
    torch.testing.assert_close([results["DDP"] for results in ranks], [whole] * RANKS)


def test_the_example_learns():
    lines = torchrun(EXAMPLE, "--device", "cpu", "--steps", "30").splitlines()
    losses = [float(line.split()[-1]) for line in lines if line.startswith("step")]
    assert len(losses) == 30
    assert losses[-1] < losses[0] / 2


def test_the_example_asks_for_torchrun(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE])
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    with pytest.raises(SystemExit):
        runpy.run_path(EXAMPLE, run_name="__main__")
    assert "start it with torchrun" in capsys.readouterr().err
