"""The scaling script's cases run, and their memory follows their counts."""

import pytest
import torch

from bench import scaling


@pytest.mark.parametrize("name", scaling.CASES)
def test_memory_follows_the_count(name):
    (_, peak), (_, more_peak) = (scaling.measure(name, n, torch.device("cpu")) for n in (2, 20))
    assert more_peak <= 10 * peak
    assert (peak == 0) == (name in ("plan", "table"))
