"""The benchmark of quantised weights on the CPU."""

import pytest
import torch

from bench import cpu_quantized

SIDE = 64


def test_each_format_cycles_through_enough_distinct_memory():
    least_bytes = 3 * SIDE * SIDE
    for name, variant in cpu_quantized.variants(SIDE, least_bytes).items():
        stored = [next(variant.copies).data for _ in range(8)]
        assert sum({x.data_ptr(): x.nbytes for x in stored}.values()) >= least_bytes, name


def test_formats_are_timed_only_if_they_are_right():
    each = cpu_quantized.variants(SIDE, 1)
    x = torch.randn(3, SIDE, generator=torch.Generator().manual_seed(1)).bfloat16()
    times = cpu_quantized.times_us(each, x, 1)
    assert list(times) == ["torch bf16", "covey bf16", *cpu_quantized.FORMATS]
    assert min(times.values()) > 0
    next(each["int4"].copies).scales.mul_(1.05)
    with pytest.raises(ArithmeticError, match="int4 differs"):
        cpu_quantized.times_us(each, x, 1)
