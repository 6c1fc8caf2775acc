"""The benchmark of Muon's step times no wrong result."""

from functools import partial

import pytest
import torch

import covey
from bench import muon

CASE = muon.Case([(24, 40), (3, 40, 16)], layers=2)
CPU = torch.device("cpu")


def test_both_are_timed():
    ours, theirs = muon.measure(CASE, CPU, 1)
    assert min(ours.us, theirs.us) > 0


def test_a_missing_iteration_is_not_timed(monkeypatch):
    monkeypatch.setattr(covey.optim, "Muon", partial(covey.optim.Muon, ns_steps=4))
    with pytest.raises(ArithmeticError, match="off torch's"):
        muon.measure(CASE, CPU, 1)
