"""FlopCounterMode counts covey's operators as it counts torch's."""

import subprocess
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import covey
from covey import compat
from every_operation import DIFFERENTIABLE, NAMES, draw


def counted(call, *arguments, **options):
    with FlopCounterMode(display=False) as counter:
        call(*arguments, **options)
    return counter.get_total_flops()


@pytest.mark.parametrize("name", NAMES)
def test_the_forward_pass(device, name):
    sample = draw(name, device)
    assert counted(sample.call, *sample.floats, *sample.integers) == sample.flops


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_the_backward_pass_of_a_call_outside_the_counter(device, name):
    sample = draw(name, device)
    loss = sample.call(*(x.requires_grad_() for x in sample.floats), *sample.integers).sum()
    assert counted(loss.backward) == sample.backward_flops


def test_frozen_experts_count_only_what_their_adapters_need():
    sample = draw("experts with adapters", "cpu")
    for factor in sample.floats[4:]:
        factor.requires_grad_()
    loss = sample.call(*sample.floats, *sample.integers).sum()
    first_half, second_half = 12 + 2 * 20, 30 + 2 * (10 + 12)
    assert counted(loss.backward) == 2 * 8 * (first_half + second_half)


def test_torch_counts_the_same_for_its_own_calls():
    q, k, v = draw("sdpa", "cpu").floats
    with sdpa_kernel(SDPBackend.MATH):
        theirs = counted(torch.nn.functional.scaled_dot_product_attention, q, k, v, is_causal=True)
    assert counted(covey.scaled_dot_product_attention, q, k, v, is_causal=True) == theirs
    assert counted(covey.grouped_mm, q[0], k[0].mT) == counted(torch.bmm, q[0], k[0].mT)


def test_a_call_with_out_counts():
    x = torch.ones(4, 4)
    assert counted(covey.gemm, [x], [x], out=[torch.empty(4, 4)]) == 128


def test_new_keys_count_and_padding_does_not():
    q, k_cache, v_cache = draw("cache", "cpu").floats
    operands = q, k_cache, v_cache, k_cache[:, :1].clone(), v_cache[:, :1].clone()
    options = {"cache_seqlens": 4, "cache_leftpad": torch.tensor([1, 0], dtype=torch.int32)}
    assert counted(compat.flash_attn_with_kvcache, *operands, **options) == 2 * 2 * (4 + 5) * 24


@pytest.mark.parametrize(
    ("name", "pairs"), [("varlen", 2 * 2 * 3), ("paged", 4 * 6), ("cache", 12)]
)
def test_lengths_without_values_are_even_or_full(name, pairs):
    sample = draw(name, "meta")
    assert counted(sample.call, *sample.floats, *sample.integers) == 2 * 2 * pairs * 24


def test_a_counter_that_is_made_before_the_first_call():
    script = (
        "import torch, covey\n"
        "from torch.utils.flop_counter import FlopCounterMode\n"
        "x = torch.ones(4, 4)\n"
        "with FlopCounterMode(display=False) as counter:\n"
        "    covey.gemm([x], [x])\n"
        "assert counter.get_total_flops() == 128\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
