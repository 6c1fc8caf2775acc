"""The benchmark of PyG's layers times no wrong result."""

from functools import partial

import pytest
import torch

import covey
from bench import pyg

CPU = torch.device("cpu")
CASES = [
    partial(pyg.hetero_linear, 4, 50, 8),
    partial(pyg.hetero_dict_linear, 4, 50, 8),
    partial(pyg.rgcn, 4, 50, 200, 8),
    partial(pyg.hgt, 2, 4, 50, 200, 8),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.func.__name__)
def test_both_are_timed(case):
    assert min(pyg.measure(case, CPU, 1)) > 0


def test_other_weights_are_not_timed(monkeypatch):
    monkeypatch.setattr(covey.pyg, "take_over", lambda _: pyg.rgcn(4, 50, 200, 8)[0])
    with pytest.raises(ArithmeticError, match="off PyG's"):
        pyg.measure(CASES[2], CPU, 1)
