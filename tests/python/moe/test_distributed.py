"""Expert parallelism and DDP, in two CPU processes that talk over the loopback interface."""

import runpy
import sys

import pytest
import torch

import covey
import distributed_ranks
from distributed_ranks import EXAMPLE, ROUTINGS, Replicated, draw, outcome, trained
from processes import RANKS, results_of_ranks, torchrun


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return results_of_ranks(distributed_ranks.__file__, tmp_path_factory.mktemp("ranks"))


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
