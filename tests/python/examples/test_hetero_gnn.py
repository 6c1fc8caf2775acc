"""The graph network example."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "hetero_gnn.py")


def addmm_loop(inputs, others, biases):
    return list(map(torch.addmm, biases, inputs, others))


def test_it_learns_as_a_torch_loop_does(device):
    train = runpy.run_path(EXAMPLE)["train"]
    losses = train(25, device)
    assert losses[-1] < losses[0] / 10
    assert losses == pytest.approx(train(25, device, addmm_loop), rel=1e-3)


def test_the_command_prints_losses(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--steps", "2", "--device", "cpu"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert capsys.readouterr().out.count("loss") == 2
