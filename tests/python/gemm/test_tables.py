"""Tables of records that lie on the device."""

import dataclasses

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import covey
from gemm_checks import (
    DTYPES,
    LAYOUTS,
    assert_exact_products,
    assert_product,
    assert_surroundings_untouched,
    integers,
    lay_out,
    operands,
)
from table_checks import blank_outputs, is_blank, table_of

SIZES = [(264, 320, 136), (8, 16, 24), (33, 17, 45), (5, 7, 0), (0, 3, 4), (136, 264, 72)]
SMALL = [(8, 16, 24), (33, 17, 45), (16, 8, 8)]


def small_table(device):
    A, B = operands(SMALL, device=device)
    D = blank_outputs(A, B)
    return table_of(A, B, D), A, B, D


def test_fields_are_the_records_words():
    offsets = dataclasses.asdict(covey.RECORD_OFFSETS)
    table = covey.new_table(2, device="cpu")
    assert (table.shape, table.nbytes) == ((2, covey.RECORD_WORDS), 2 * 192)
    for raw in (table, table.view(torch.uint8).flatten()):
        for name, word in offsets.items():
            table.zero_()
            field = getattr(covey.table_fields(raw), name)
            field[1] = 1
            assert table.nonzero().tolist() == [[1, word]]
            assert field.is_floating_point() == (name in ("alpha", "beta"))
    assert len(set(offsets.values())) == len(offsets)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_products(device, dtype):
    A, B = operands(SIZES, dtype, device)
    D = blank_outputs(A, B)
    assert covey.gemm_table(table_of(A, B, D), dtype=dtype) is None
    covey.check_errors()
    assert_exact_products(D, A, B)


@pytest.mark.parametrize("bias_dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_field(device, layout, bias_dtype):
    sizes = SIZES[:3]
    A, B = ([lay_out(x, layout, device) for x in X] for X in operands(sizes, torch.bfloat16))
    C, D = ([lay_out(integers(m, n), layout, device) for m, n, _ in sizes] for _ in range(2))
    bias = [integers(n, device=device).to(bias_dtype).expand(m, n) for m, n, _ in sizes]
    table = table_of(A, B, D, C, bias, alpha=0.5, beta=-2.0)
    covey.gemm_table(table, dtype=torch.bfloat16, out_dtype=torch.float32, bias_dtype=bias_dtype)
    covey.check_errors()
    for a, b, c, d, row in zip(A, B, C, D, bias, strict=True):
        assert_product(d, a, b, c, 0.5, -2.0, row, exact=True)
        assert_surroundings_untouched(d)


def test_forced_kernels(device):
    A, B = operands(SIZES[:3], torch.float16, device)
    for kernel in covey.kernels(device, torch.float16):
        D = blank_outputs(A, B)
        covey.gemm_table(table_of(A, B, D), dtype=torch.float16, kernel=kernel)
        assert_exact_products(D, A, B, f"Forced {kernel}.")


@pytest.mark.parametrize("count", [0, 2, 3])
@pytest.mark.parametrize("kind", [int, torch.int32, torch.int64], ids=str)
def test_count(device, kind, count):
    table, A, B, D = small_table(device)
    # The neighbour would show in an int32 that is read as an int64.
    given = count if kind is int else torch.tensor([count, -1], dtype=kind, device=device)[0]
    covey.gemm_table(table.view(torch.uint8), given, dtype=torch.float32)
    covey.check_errors()
    assert_exact_products(D[:count], A[:count], B[:count])
    assert all(map(is_blank, D[count:]))


@pytest.mark.parametrize("capacity", [0, 5])
def test_new_table_does_nothing(device, capacity):
    table = covey.new_table(capacity, device=device)
    covey.gemm_table(table, dtype=torch.float16)
    covey.check_errors()
    assert covey.table_fields(table).alpha.tolist() == [0] * capacity


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("k", torch.Tensor.neg_, "a size is negative"),
        ("a", torch.Tensor.zero_, "A is null"),
        ("b", lambda address: address.add_(1), "B's address is not aligned"),
        ("beta", lambda beta: beta.fill_(1), "C is null"),
        ("d_row_stride", torch.Tensor.zero_, "D has a zero stride"),
    ],
)
def test_invalid_record_gives_nan_and_is_reported_once(device, name, spoil, message):
    table, A, B, D = small_table(device)
    D[1].zero_()
    spoil(getattr(covey.table_fields(table), name)[1])
    covey.gemm_table(table, dtype=torch.float32)
    with pytest.raises(ValueError, match=f"problem 1 of an earlier table .* {message}"):
        covey.check_errors()
    covey.check_errors()
    assert not D[1].any() if message.startswith("D") else D[1].isnan().all()
    assert_exact_products(D[::2], A[::2], B[::2])


def test_invalid_record_that_accumulates_keeps_its_output(device):
    A, B = operands(SMALL, device=device)
    D = [d.fill_(5) for d in blank_outputs(A, B)]
    table = table_of(A, B, D, D, beta=1.0)
    covey.table_fields(table).a[1] = 0
    covey.gemm_table(table, dtype=torch.float32)
    with pytest.raises(ValueError, match="problem 1"):
        covey.check_errors()
    assert D[1].eq(5).all()
    assert_exact_products([d - 5 for d in D[::2]], A[::2], B[::2])


@pytest.mark.parametrize(("count", "computed"), [(-1, 0), (2**40, 3)])
def test_device_count_is_clamped_and_reported(device, count, computed):
    table, A, B, D = small_table(device)
    covey.gemm_table(table, torch.tensor(count, device=device), dtype=torch.float32)
    with pytest.raises(ValueError, match="clamped"):
        covey.check_errors()
    assert_exact_products(D[:computed], A[:computed], B[:computed])
    assert all(map(is_blank, D[computed:]))


def test_refusals(device):
    table, _, _, D = small_table(device)
    count = torch.tensor(1, device=device)
    odd_bytes = torch.zeros(193, dtype=torch.uint8, device=device)[1:]
    refused = [
        ({"table": [table]}, TypeError, "table must be a torch.Tensor, not list"),
        ({"table": table.double()}, TypeError, "table has dtype torch.float64"),
        ({"table": table.to("meta")}, ValueError, "table is on meta"),
        ({"table": table.T}, ValueError, r"shape \[24, 3\].* \[capacity, 24\]"),
        ({"table": table.flatten()[1:]}, ValueError, r"table has shape \[71\]"),
        ({"table": table[::2]}, ValueError, "table must be contiguous"),
        ({"table": odd_bytes}, ValueError, "no multiple of 8"),
        ({"count": 4}, ValueError, "count is 4, but the table holds 3 records"),
        ({"count": -1}, ValueError, "count is -1"),
        ({"count": 1.0}, TypeError, "count must be an int"),
        ({"count": count.short()}, TypeError, "count has dtype torch.int16"),
        ({"count": count.expand(2)}, ValueError, "count must have one element"),
        ({"count": torch._neg_view(count)}, ValueError, "count is a negated view"),
        ({"dtype": None}, TypeError, "dtype must be torch.float16"),
        ({"out_dtype": torch.float16}, TypeError, "out_dtype is torch.float16"),
        ({"bias_dtype": torch.float16}, TypeError, "bias_dtype is torch.float16"),
        ({"kernel": "absent"}, ValueError, 'no kernel "absent"'),
    ]
    if device != "cpu":
        refused.append(({"count": count.cpu()}, ValueError, "count is on cpu, but table is on"))
    for change, kind, message in refused:
        with pytest.raises(kind, match=message):
            covey.gemm_table(**{"table": table, "dtype": torch.float32} | change)
    assert all(map(is_blank, D))


@pytest.mark.parametrize(("capacity", "kind"), [(-1, ValueError), (2.0, TypeError)])
def test_new_table_refuses(capacity, kind):
    with pytest.raises(kind, match="capacity"):
        covey.new_table(capacity, device="cpu")


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
@pytest.mark.parametrize(
    "trace",
    [
        lambda f, x: make_fx(f)(x),
        lambda f, x: torch.jit._get_trace_graph(f, x),  # torch 2.16 has no torch.jit.trace
        lambda f, x: torch.compile(f, backend="eager")(x),
        lambda f, x: torch.compile(f, backend="eager", fullgraph=True)(x),
    ],
    ids=["make_fx", "jit", "compile", "fullgraph"],
)
def test_tracing_is_refused(trace):
    table, _, _, D = small_table("cpu")

    def compute(records):
        covey.gemm_table(records + 0, dtype=torch.float32)
        return records + 1

    torch.compiler.reset()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="cannot run under"):
            trace(compute, table)
    assert all(map(is_blank, D))


def test_compiled_code_may_call_it_through_disable():
    table, A, B, D = small_table("cpu")
    uncompiled = torch.compiler.disable(covey.gemm_table)
    torch.compile(lambda x: uncompiled(x + 0, dtype=torch.float32), backend="eager")(table)
    assert_exact_products(D, A, B)
