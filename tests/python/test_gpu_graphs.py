"""Calls captured in CUDA graphs."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import covey
from gemm_checks import assert_exact_products, assert_within, integers, mixed_sizes, operands

pytestmark = pytest.mark.gpu


def test_first_call_inside_a_capture():
    script = Path(__file__).with_name("first_call_in_capture.py")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_replay_follows_new_values_after_other_calls(dtype):
    A, B = operands(mixed_sizes(16), dtype, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        D = covey.gemm(A, B)
    for _ in range(2):
        for _ in range(100):
            covey.gemm(A[::-1], B[::-1], alpha=3)
        for a, d in zip(A, D, strict=True):
            a.random_(-3, 4)
            d.fill_(math.nan)
        graph.replay()
        assert_exact_products(D, A, B)


def test_list_of_several_launches():
    a, b = integers(2, 3000, 16, 16, dtype=torch.float16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        D = covey.gemm(a.unbind(), b.unbind())
    a.random_(-3, 4)
    graph.replay()
    assert_within(torch.stack(D), a.double() @ b.double(), 0)
