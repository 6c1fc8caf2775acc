"""Results against float64, for any layout and on every kernel."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import covey
from gemm_checks import (
    DTYPES,
    LAYOUTS,
    assert_exact_products,
    assert_full,
    assert_product,
    assert_surroundings_untouched,
    assert_within,
    gemm_on_dirty_memory,
    integers,
    lay_out,
    mixed_sizes,
    operands,
)

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

sides = st.integers(0, 40) | st.sampled_from([1, 8, 63, 64, 65, 128, 136, 264])
layouts = st.sampled_from(LAYOUTS)
addends = st.sampled_from([None, "matrix", "row", "column", "vector", "scalar"])
factors = st.sampled_from([1.0, 0.0, -1.0, 0.3, 2.5])
problems = st.fixed_dictionaries(
    {"m": sides, "n": sides, "k": sides, "a": layouts, "b": layouts, "d": layouts}
    | {"c": addends, "bias": addends, "addend": layouts, "alpha": factors, "beta": factors}
)


def random_matrix(rows, columns, dtype, layout, device):
    return lay_out(torch.randn(rows, columns, dtype=dtype), layout, device)


def random_addend(problem, name, dtype, device):
    kind = problem[name]
    if kind is None:
        return None
    rows = problem["m"] if kind in ("matrix", "column") else 1
    columns = problem["n"] if kind in ("matrix", "row", "vector") else 1
    matrix = random_matrix(rows, columns, dtype, problem["addend"], device)
    if kind == "scalar":
        return matrix[0, 0]
    return matrix[0] if kind == "vector" else matrix


@given(
    group=st.lists(problems, min_size=1, max_size=5),
    dtype=st.sampled_from(DTYPES),
    widen=st.booleans(),
    narrow_bias=st.booleans(),
    give_out=st.booleans(),
)
def test_random_lists(device, group, dtype, widen, narrow_bias, give_out):
    torch.manual_seed(0)
    out_dtype = torch.promote_types(dtype, torch.float32) if widen else dtype
    A = [random_matrix(p["m"], p["k"], dtype, p["a"], device) for p in group]
    B = [random_matrix(p["k"], p["n"], dtype, p["b"], device) for p in group]
    C = [random_addend(p, "c", out_dtype, device) for p in group]
    bias = [random_addend(p, "bias", dtype if narrow_bias else out_dtype, device) for p in group]
    alpha, beta = [p["alpha"] for p in group], [p["beta"] for p in group]

    if give_out:
        blanks = [torch.full((p["m"], p["n"]), math.nan, dtype=out_dtype) for p in group]
        out = [lay_out(blank, p["d"], device) for blank, p in zip(blanks, group, strict=True)]
        D = covey.gemm(A, B, C, alpha, beta, bias=bias, out=out)
    else:
        D = gemm_on_dirty_memory(A, B, C, alpha, beta, bias=bias, out_dtype=out_dtype)

    names = covey.explain(A, B, C, alpha, beta, bias=bias, out=D)
    for i, d in enumerate(D):
        assert d.dtype == out_dtype
        context = f"Problem {i}, kernel {names[i]}."
        assert_product(d, A[i], B[i], C[i], alpha[i], beta[i], bias[i], context=context)
        if give_out:
            assert_surroundings_untouched(d)


@each_dtype
def test_every_kernel_is_exact_on_integers(device, dtype):
    sizes = [(8, 8, 8), (5, 19, 3), (40, 72, 104), (264, 280, 136)]
    pairs = [*itertools.product(["padded rows", "padded columns"], repeat=2), LAYOUTS[-2:]]
    cases = list(itertools.product(sizes, pairs))
    A = [lay_out(integers(m, k, dtype=dtype), pair[0], device) for (m, _, k), pair in cases]
    B = [lay_out(integers(k, n, dtype=dtype), pair[1], device) for (_, n, k), pair in cases]
    C = [integers(m, n, dtype=dtype, device=device) for (m, n, _), _ in cases]
    bias = [integers(n, dtype=dtype, device=device) for (_, n, _), _ in cases]

    kernels = covey.kernels(device, dtype)
    assert kernels
    for kernel in kernels:
        # In f32 the wide tiles take only TF32, which holds these integers too.
        precision = "tf32" if kernel.startswith("wide") else "ieee"
        with torch.backends.flags(fp32_precision=precision):
            names = covey.explain(A, B, kernel=kernel)
            assert kernel in names
            plain = gemm_on_dirty_memory(A, B, kernel=kernel)
            assert_exact_products(plain, A, B, f"Forced {kernel}.")
            full = gemm_on_dirty_memory(A, B, C, 2, -3, bias=bias, kernel=kernel)
            for i, d in enumerate(full):
                context = f"Problem {i} with C and bias, forced {kernel}."
                assert_product(d, A[i], B[i], C[i], 2, -3, bias[i], exact=True, context=context)


def test_long_list(device):
    count = 5000
    a = integers(count, 8, 16, dtype=torch.float16, device=device)
    b = integers(count, 16, 8, dtype=torch.float16, device=device)
    alpha = [i % 7 for i in range(count)]
    D = gemm_on_dirty_memory(a.unbind(), b.unbind(), alpha=alpha)
    expected = torch.tensor(alpha, device=device).view(-1, 1, 1) * (a.double() @ b.double())
    assert_within(torch.stack(D), expected, 0)


@each_dtype
def test_broadcast_operands(device, dtype):
    def expanded(*shape):
        return integers(*shape, dtype=dtype, device=device).expand(72, 72)

    shapes = list(itertools.product([(1, 72), (72, 1), (1, 1), (72, 72)], repeat=2))
    A, B = [expanded(*a) for a, _ in shapes], [expanded(*b) for _, b in shapes]
    assert_exact_products(gemm_on_dirty_memory(A, B), A, B)


@each_dtype
def test_outputs_may_be_blocks_of_one_matrix(device, dtype):
    whole = torch.full((136, 200), math.nan, dtype=dtype, device=device)
    out = [block for band in whole.split([128, 8]) for block in band.split([128, 5, 67], dim=1)]
    A, B = operands([(*block.shape, 24) for block in out], dtype, device)
    covey.gemm(A, B, out=out)
    assert_exact_products(out, A, B)


@each_dtype
def test_accumulates_in_place(device, dtype):
    sizes = [(136, 264, 72), (1, 7, 3), (9, 1, 5)]
    A, B = operands(sizes, dtype, device)
    before = [integers(m, n, dtype=dtype, device=device) for m, n, _ in sizes]
    C = [c.clone() for c in before]
    covey.gemm(A, B, C, out=C)
    for d, a, b, c in zip(C, A, B, before, strict=True):
        assert_product(d, a, b, c, exact=True)


@each_dtype
def test_nan_stays_in_its_problem_and_row(device, dtype):
    sizes = [(136, 136, 72), (136, 136, 72), (9, 7, 5), (9, 7, 5), (136, 136, 40)]
    A, B = operands(sizes, dtype, device)
    A[1].fill_(math.nan)
    B[2].fill_(math.nan)
    A[4][-1] = math.nan
    D = covey.gemm(A, B)
    assert all(d.isnan().all() for d in (D[1], D[2], D[4][-1]))
    assert_exact_products([D[0], D[3], D[4][:-1]], [A[0], A[3], A[4][:-1]], [B[0], B[3], B[4]])


@each_dtype
def test_same_list_gives_same_bits(device, dtype):
    A, B = operands([*mixed_sizes(8), (16, 16, 8192)], dtype, device, torch.randn)
    first = covey.gemm(A, B)
    for _ in range(3):
        assert all(map(torch.equal, covey.gemm(A, B), first))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_16_bit_inputs_accumulate_in_f32(device, dtype):
    a = torch.ones(64, 4104, dtype=dtype, device=device)
    a[:, 0] = 2
    b = torch.ones(4104, 64, dtype=dtype, device=device)
    for kernel in covey.kernels(device, dtype):
        assert_full(covey.gemm([a], [b], out_dtype=torch.float32, kernel=kernel)[0], 4105)


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_wide_dtypes_keep_their_last_bit(device, dtype):
    value = 1 + torch.finfo(dtype).eps
    a = torch.full((64, 64), value, dtype=dtype, device=device)
    identity = torch.eye(64, dtype=dtype, device=device)
    assert_full(covey.gemm([a], [identity])[0], value)
    assert_full(covey.gemm([torch.ones_like(a)], [identity], alpha=value)[0], value)
