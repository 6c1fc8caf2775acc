"""Small inputs of the kinds that grouped GEMM libraries tend to get wrong."""

import math

import pytest
import torch

import covey
from gemm_checks import (
    DTYPES,
    assert_exact_products,
    assert_full,
    assert_product,
    gemm_on_dirty_memory,
    integers,
    operands,
)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_empty_sides(device, dtype, route):
    sizes = [(16, 16, 8), (16, 16, 0), (16, 0, 8), (0, 16, 8)]
    A, B = operands(sizes, dtype, device, torch.ones)
    C = [torch.full((m, n), 3, dtype=dtype, device=device) for m, n, _ in sizes]
    assert A[1].data_ptr() == 0
    D = gemm_on_dirty_memory(A, B, C, beta=2)
    assert [d.shape for d in D] == [(m, n) for m, n, _ in sizes]
    assert_full(D[0], 14)
    assert_full(D[1], 6)
    assert_full(gemm_on_dirty_memory(A, B)[1], 0)
    assert [d.shape for d in covey.gemm(A[2:], B[2:])] == [(16, 0), (0, 16)]


def test_empty_lists():
    assert covey.gemm([], ()) == []
    assert covey.gemm([], [], [], [], [], bias=[], out=[]) == []
    assert covey.explain([], []) == []


def test_ignored_operands(device):
    def column_major(rows, columns, value):
        return torch.full((columns, rows), value, dtype=torch.float64, device=device).T

    with_spare_rows = column_major(6, 5, -1)
    c = with_spare_rows[:3].fill_(math.nan)
    covey.gemm([column_major(3, 7, 1)], [column_major(7, 5, 1)], [c], beta=0, out=[c])
    assert_full(c, 7)

    c.fill_(2)
    covey.gemm([column_major(3, 7, math.nan)], [column_major(7, 5, math.nan)], [c], 0, 7, out=[c])
    assert_full(c, 14)
    assert_full(with_spare_rows[3:], -1)


@pytest.mark.parametrize("view", [lambda b: b[:12].T, lambda b: b[:16, ::2]], ids=["T", "step"])
def test_temporary_operands(device, view):
    D = covey.gemm(
        [torch.ones(5, 16, device=device) for _ in range(8)],
        [view(torch.full((16, 16), i + 1.0, device=device)) for i in range(8)],
    )
    overwriting = [torch.full((16, 16), math.nan, device=device) for _ in range(16)]
    for i, d in enumerate(D):
        assert_full(d, 16 * (i + 1))
    del overwriting


def test_beta_defaults_to_one_where_c_is_given(device):
    A, B = operands([(4, 5, 6)] * 2, device=device)
    c = integers(4, 5, device=device)
    D = covey.gemm(A, B, [c, None])
    assert_product(D[0], A[0], B[0], c, exact=True)
    assert_product(D[1], A[1], B[1], exact=True)


def test_compat_run_defaults_beta_to_zero(device):
    A, B = operands([(4, 5, 6)], torch.float16, device)
    C = [integers(4, 5, dtype=torch.float16, device=device)]
    assert_exact_products(covey.compat.run(A, B), A, B)
    assert_exact_products(covey.compat.run(A, B, C), A, B)
    assert_product(covey.compat.run(A, B, C, 2.0, 3.0)[0], A[0], B[0], C[0], 2, 3, exact=True)
