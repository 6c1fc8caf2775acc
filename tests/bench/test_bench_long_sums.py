"""Each kind of long sum runs, and its calls give what its f64 reference does."""

import pytest
import torch

from bench import long_sums

SMALL = {
    long_sums.listed: (2, 3, 5, 700, "f32", "tn"),
    long_sums.trained: (2, 300, 4, 6, "f32"),
    long_sums.batched: (9, 1, 1, 128, "f32"),
    long_sums.weight_gradient: (3, 800, 4, 8, "f32", 1.5),
    long_sums.tiny_groups: (50, 4, 16, 16, "f32"),
}


@pytest.mark.parametrize("make", dict(long_sums.CASES), ids=lambda make: make.__name__)
def test_both_sides_compute_the_reference(make):
    outcome = long_sums.measure(make(*SMALL[make]), torch.device("cpu"), rounds=1)
    assert 0 < outcome.error < 1e-5
    assert 0 < outcome.peer_error < 1e-5


def test_a_wrong_result_shows():
    work = long_sums.batched(9, 1, 1, 128, "f32")
    wrong = work._replace(covey=lambda: [-work.covey()[0]])
    assert long_sums.measure(wrong, torch.device("cpu"), rounds=1).error == pytest.approx(2)
