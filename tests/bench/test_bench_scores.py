"""Each case of the scores' benchmark runs, and both sides compute its reference."""

import pytest
import torch
from torch.nn.attention import SDPBackend

from bench import scores


def measured(name):
    case = scores.CASES[name]._replace(shape=(2, 2, 40, 16))
    return scores.measure(case, torch.device("cpu"), 1, {"math": SDPBackend.MATH})


@pytest.mark.parametrize(
    "name", ["learned-bias:train", "own-bias", "padding", "scattered-mask", "documents-d128:train"]
)
def test_both_sides_compute_the_reference(name):
    outcome = measured(name)
    assert 0 < outcome.error < 0.01
    assert 0 < outcome.peer_error < 0.01


def test_dropout_disturbs_both_sides_alike():
    outcome = measured("dropout")
    assert outcome.error > 0.1
    assert outcome.error == pytest.approx(outcome.peer_error, rel=0.25)
