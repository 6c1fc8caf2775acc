"""What a call asks of the GPU: launches, memory and address bits."""

import itertools
import math
import random
import statistics

import pytest
import torch

import covey
from gemm_checks import assert_exact_products, assert_product, mixed_sizes, operands
from launch_checks import kernels_of_warm_calls

pytestmark = pytest.mark.gpu

FAMILIES = ("covey_wide_", "covey_staged_", "covey_general_")


def small_sizes(count):
    draw = random.Random(0)
    return [tuple(draw.randrange(16, 257, 8) for _ in range(3)) for _ in range(count)]


each_list = pytest.mark.parametrize(
    "sizes", [mixed_sizes(64), small_sizes(256)], ids=["64 mixed", "256 small"]
)


@each_list
def test_warm_call_is_one_launch_a_family_and_nothing_else(sizes, tmp_path):
    A, B = operands(sizes, torch.float16, "cuda")
    calls = 4
    kernels = kernels_of_warm_calls(lambda: covey.gemm(A, B), calls, tmp_path)
    launches = [sum(name.startswith(family) for name in kernels) for family in FAMILIES]
    assert 0 < sum(launches) == len(kernels), kernels
    assert max(launches) <= calls, kernels
    assert_exact_products(covey.gemm(A, B), A, B)


@pytest.mark.alone
@each_list
def test_memory_beyond_the_outputs(sizes):
    A, B = operands(sizes, torch.float16, "cuda")
    covey.gemm(A, B)

    def outside_torch():
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved()

    def extra_bytes():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() + outside_torch()
        for _ in range(50):
            output_bytes = sum(d.nbytes for d in covey.gemm(A, B))
        return torch.cuda.max_memory_allocated() + outside_torch() - before - output_bytes

    # The driver's figure counts other processes too; covey's own use would show in every round.
    rounds = [extra_bytes() for _ in range(7)]
    assert statistics.median(rounds) < 8e6, rounds


def test_output_too_large_for_the_gpu_raises_torchs_error():
    column = torch.ones(1, 1, dtype=torch.float64, device="cuda").expand(2**19, 1)
    with pytest.raises(torch.OutOfMemoryError):
        covey.gemm([column], [column.T])
    assert_product(covey.gemm([column[:4]], [column[:4].T])[0], column[:4], column[:4].T)


def test_offsets_past_2_to_the_31():
    side, pitch = 136, 2**24
    memory = torch.empty(side, pitch, dtype=torch.float16, device="cuda")
    assert (side - 1) * pitch > 2**31
    a, b, c, d = (memory[:, i * 256 : i * 256 + side].random_(-3, 4) for i in range(4))
    kernels = covey.kernels("cuda", torch.float16)
    for kernel, flip_inputs, flip_outputs in itertools.product(kernels, *[(False, True)] * 2):
        x, y = (a.T, b.T) if flip_inputs else (a, b)
        addend, out = (c.T, d.T) if flip_outputs else (c, d)
        for C in (None, addend):
            covey.gemm([x], [y], [C], out=[out.fill_(math.nan)], kernel=kernel)
            assert_product(out, x, y, C, exact=True, context=f"Forced {kernel}.")
