"""covey.compat.grouped_mm, against torch's own function."""

import pytest
import torch

from covey.compat import grouped_mm

FORMS = {
    "rows": ((24, 16), (2, 16, 8), [8, 24]),
    "columns": ((2, 8, 16), (16, 24), [16, 24]),
    "inner": ((8, 24), (24, 16), [8, 24]),
    "batch": ((2, 8, 16), (2, 16, 8), None),
}


def operands(a_shape, b_shape, ends, device, dtype=torch.bfloat16):
    """Small integers, so that every result is exact."""
    a, b = (torch.randint(-2, 3, x, device=device).to(dtype) for x in (a_shape, b_shape))
    offs = ends and torch.tensor(ends, device=device, dtype=torch.int32)
    return {"mat_a": a.requires_grad_(), "mat_b": b.requires_grad_(), "offs": offs}


def torchs(mat_a, mat_b, offs):
    """On the CPU, where torch takes every dtype."""
    offs = None if offs is None else offs.cpu()
    return torch._grouped_mm(mat_a.cpu(), mat_b.cpu(), offs).to(mat_a.device)


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.parametrize("form", FORMS)
def test_results_and_gradients_by_torchs_keywords(device, form):
    given = operands(*FORMS[form], device)
    result, expected = grouped_mm(**given, bias=None, out_dtype=None), torchs(**given)
    assert_same(result, expected)
    assert_same(grouped_mm(*given.values()), expected)
    leaves, d_result = [given["mat_a"], given["mat_b"]], torch.randint_like(result, -2, 3)
    assert_same(*(torch.autograd.grad(x, leaves, d_result) for x in (result, expected)))


@pytest.mark.parametrize(("a_inner", "b_inner"), [(32, 24), (24, 32)])
def test_inner_sizes_may_differ(device, a_inner, b_inner):
    given = operands((8, a_inner), (b_inner, 16), [8, 24], device)
    assert_same(grouped_mm(**given), torchs(**given))


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_casts_nothing(device, compiled):
    given = operands(*FORMS["rows"], device, torch.float32)
    with torch.no_grad():
        given["mat_a"] += 2**-9  # bf16 would round this away.
    run = torch.compile(grouped_mm, fullgraph=True, backend="aot_eager") if compiled else grouped_mm
    with torch.autocast(device, torch.bfloat16):
        result, expected = run(**given), torchs(**given)
        assert torch.is_autocast_enabled(device)
    assert result.dtype == torch.float32
    assert_same(result, expected)


def test_autocast_reconciles_no_dtypes(device):
    given = operands(*FORMS["rows"], device)
    with torch.autocast(device, torch.bfloat16), pytest.raises(TypeError, match="dtype"):
        grouped_mm(given["mat_a"].float(), given["mat_b"], offs=given["offs"])


def test_bias_and_out_dtype(device):
    given = operands(*FORMS["batch"], device)
    bias = torch.arange(8.0, device=device) / 512
    result = grouped_mm(**given, bias=bias, out_dtype=torch.float32)
    assert_same(result, torchs(**given) + bias)
