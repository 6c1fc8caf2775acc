"""The benchmark of covey.quantize, on a small matrix on the CPU."""

import pytest
import torch

from bench import quantizing


@pytest.mark.parametrize(
    ("name", "bytes_for_128"), [("fp8-1x128", 256 + 128 + 4), ("nvfp4", 256 + 64 + 8)]
)
def test_the_copy_moves_the_bytes_that_are_read_and_written(name, bytes_for_128):
    us, copy_us, moved = quantizing.measure(name, (4, 128), torch.device("cpu"), 1)
    assert min(us, copy_us) > 0
    assert moved == 4 * bytes_for_128
