"""Operands in awkward layouts, and comparisons with float64."""

import math

import torch

import covey

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
LAYOUTS = ["rows", "columns", "padded rows", "padded columns", "odd address", "stepped"]
GUARD = 64  # elements, a multiple of 16 bytes


def lay_out(values, layout, device):
    """A copy of a matrix amid NaNs, which spoil any result that reads outside it."""
    rows, columns = values.shape
    row_stride, col_stride = {
        "rows": (columns, 1),
        "columns": (1, rows),
        "padded rows": (columns // 8 * 8 + 8, 1),
        "padded columns": (1, rows // 8 * 8 + 8),
        "odd address": (columns + 1, 1),
        "stepped": (2 * columns + 3, 2),
    }[layout]
    size = rows * row_stride + columns * col_stride + 2 * GUARD
    buffer = torch.full((size,), math.nan, dtype=values.dtype, device=device)
    start = GUARD + (layout == "odd address")
    return buffer.as_strided((rows, columns), (row_stride, col_stride), start).copy_(values)


def assert_surroundings_untouched(matrix):
    """For a matrix from lay_out."""
    rest = matrix._base.clone()
    rest.as_strided(matrix.shape, matrix.stride(), matrix.storage_offset()).fill_(math.nan)
    written = (~rest.isnan()).nonzero().flatten() - matrix.storage_offset()
    assert len(written) == 0, f"wrote at offsets {written[:8].tolist()} from {describe(matrix)}"


def integers(*shape, dtype=torch.float32, device="cpu"):
    """Small enough that every sum of products is exact in float32."""
    return torch.randint(-3, 4, shape, dtype=dtype, device=device)


def operands(sizes, dtype=torch.float32, device="cpu", fill=integers):
    A = [fill(m, k, dtype=dtype, device=device) for m, _, k in sizes]
    B = [fill(k, n, dtype=dtype, device=device) for _, n, k in sizes]
    return A, B


def mixed_sizes(count):
    """Large and aligned, small, and misaligned in turn, so that every kernel family has work."""
    large = [(512, 768, 256), (1024, 256, 512), (384, 512, 1088), (640, 640, 128)]
    sizes = []
    for i in range(count):
        small, odd = (8 + i % 5 * 8, 16 + i % 3 * 8, 24), (33 + i % 90, 17 + i % 7 * 10, 45)
        sizes.append(large[i // 8 % 4] if i % 8 == 0 else (odd if i % 2 else small))
    return sizes


def gemm_on_dirty_memory(*arguments, **options):
    """covey.gemm, after leaving NaNs in the blocks that its outputs are likely to get."""
    stale = covey.gemm(*arguments, **options)
    while stale:
        stale.pop().fill_(math.nan)
    return covey.gemm(*arguments, **options)


def describe(tensor):
    return (
        f"{tensor.dtype} {list(tensor.shape)} strides {tensor.stride()} "
        f"address % 16 = {tensor.data_ptr() % 16}"
    )


def assert_within(actual, expected, bound, context=""):
    assert actual.shape == expected.shape, context
    wrong = ~((actual.double() - expected).abs() <= bound)
    if wrong.any():
        where = wrong.nonzero()
        first = tuple(where[0].tolist())
        raise AssertionError(
            f"{len(where)} wrong elements from {first} to {tuple(where[-1].tolist())} of "
            f"{describe(actual)}: first {actual[first].item()}, expected {expected[first].item()}. "
            f"{context}"
        )


def assert_full(actual, value):
    assert_within(actual, torch.full_like(actual, value, dtype=torch.float64), 0)


def assert_product(d, a, b, c=None, alpha=1.0, beta=1.0, bias=None, *, exact=False, context=""):
    """Compares each element with float64. `exact` is for operands from `integers`."""
    expected = alpha * (a.double() @ b.double())
    addends = [factor * x.double() for factor, x in ((beta, c), (1, bias)) if x is not None]
    expected = sum(addends, expected)
    context = f"A is {describe(a)}; B is {describe(b)}. {context}"
    if exact:
        assert_within(d, expected.to(d.dtype).double(), 0, context)
        return

    # K additions and four more steps, each off by at most a unit in the last place (tensor cores
    # truncate), then one rounding to the output's dtype, perhaps among its subnormals.
    magnitude = sum(map(abs, addends), abs(alpha) * (a.double().abs() @ b.double().abs()))
    accumulator = torch.finfo(torch.promote_types(a.dtype, torch.float32))
    summing = (a.shape[1] + 4) * accumulator.eps * magnitude
    output = torch.finfo(d.dtype)
    rounding = output.eps / 2 * (expected.abs() + summing + output.smallest_normal)
    assert_within(d, expected, summing + rounding, context)


def assert_exact_products(D, A, B, context=""):
    for i, (d, a, b) in enumerate(zip(D, A, B, strict=True)):
        assert_product(d, a, b, exact=True, context=f"Problem {i}. {context}")
