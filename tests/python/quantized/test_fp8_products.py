"""Lists, plans and ragged products whose A is quantised too."""

import gc
import io
import math
import weakref
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map

import covey
import covey.ops
from launch_checks import capture
from quantized_checks import (
    E4M3,
    E8M0,
    assert_same,
    decoded,
    exact_fp8,
    exact_weights,
    ragged_reference,
    replaced,
    scattered,
    small_integers,
)

GROUPS, SQUARES, ROWS, WHOLE = (1, 128), (128, 128), (1, -1), (-1, -1)
RECIPES = [(GROUPS, SQUARES), (ROWS, ROWS), (WHOLE, WHOLE), (SQUARES, GROUPS), ((3, 32), (5, 96))]
WIDE = {"out_dtype": torch.float32}


def pair(m=5, n=24, k=160, device="cpu"):
    return exact_fp8(GROUPS, m, k, device=device), exact_fp8(SQUARES, n, k, device=device).mT


def expected_of(A, B, dtype=torch.bfloat16):
    return [(decoded(a).double() @ decoded(B[i]).double()).to(dtype) for i, a in enumerate(A)]


@pytest.mark.parametrize("blocks", RECIPES, ids=str)
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, E8M0])
def test_each_recipe_in_any_layout(device, blocks, scale_dtype):
    a = exact_fp8(blocks[0], 131, 272, device=device, scale_dtype=scale_dtype)
    w = exact_fp8(blocks[1], 140, 272, device=device, scale_dtype=scale_dtype)
    by_columns = exact_fp8(blocks[0][::-1], 272, 9, device=device).mT
    A, B = [a, scattered(a), a, by_columns], [w.mT, w.mT, scattered(w).mT, w.mT]
    assert_same(covey.gemm(A, B), expected_of(A, B))
    assert_same(covey.gemm(A, B, **WIDE), expected_of(A, B, torch.float32))


def test_real_values_are_not_rounded_to_16_bits(device):
    """Rounding both factors to bfloat16 would give an error of 2^-9."""
    a = covey.quantize(torch.randn(70, 1024, device=device), "e4m3", GROUPS)
    b = covey.quantize(torch.randn(200, 1024, device=device), "e4m3", SQUARES).mT
    (d,), expected = covey.gemm([a], [b], **WIDE), decoded(a) @ decoded(b)
    has_narrow_sums = covey.explain([a], [b]) == ["fp8_wide"]
    assert (d - expected).norm() / expected.norm() < (2**-10 if has_narrow_sums else 2**-18)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("order", [1, -1])
def test_a_mixed_list_and_its_gradients(device, dtype, order):
    """The plain A gives the dtype, wherever it stands."""

    def integers(*shape):
        return small_integers(*shape, dtype=dtype, device=device).requires_grad_()

    a, b = pair(device=device)
    plain = [integers(160, 3).mT, integers(4, 7), integers(7, 24)]
    A, B = [a, a, *plain[:2]][::order], [b, b, b, plain[2]][::order]
    C, bias = [integers(x.shape[0], 24) for x in A], [integers(24) for _ in A]
    D = covey.gemm(A, B, C, 0.5, 2, bias=bias)
    products = expected_of(A, B, torch.float64)
    expected = [0.5 * d + 2 * C[i] + bias[i] for i, d in enumerate(products)]
    assert_same(D, [d.to(dtype) for d in expected])
    inputs, dD = [*plain, *C, *bias], [integers(*d.shape) for d in D]
    assert_same(torch.autograd.grad(D, inputs, dD), torch.autograd.grad(expected, inputs, dD))


@pytest.mark.parametrize(
    ("dtype", "bias_dtype"),
    [(None, torch.bfloat16), (torch.float16, torch.float16)]
    + [(torch.float32, each) for each in (torch.float16, torch.bfloat16, torch.float32)],
)
def test_each_dtype_of_result_and_bias(device, dtype, bias_dtype):
    a, b = pair(device=device)
    bias = small_integers(24, dtype=bias_dtype, device=device).requires_grad_()
    expected = (decoded(a) @ decoded(b) + bias.detach()).to(dtype or torch.bfloat16)
    (listed,) = covey.gemm([a], [b], bias=[bias], out_dtype=dtype)
    ragged = covey.grouped_mm(a[None], b[None], None, bias, dtype)[0]
    for d in (listed, ragged):
        assert_same(d, expected)
        assert_same(torch.autograd.grad(d.sum(), bias)[0], torch.full_like(bias, 5))
    outs, bias = expected.new_zeros(2, 5, 24), bias.detach()
    covey.gemm([a], [b], bias=[bias], out=[outs[0]])
    covey.grouped_mm(a[None], b[None], None, bias, out=outs[1:], accumulate=True)
    assert_same(list(outs), [expected] * 2)


@pytest.mark.parametrize("blocks", RECIPES, ids=str)
@pytest.mark.parametrize(("a_ndim", "b_ndim"), [(2, 3), (3, 2), (2, 2), (3, 3)])
def test_the_four_ragged_forms(device, blocks, a_ndim, b_ndim):
    """The offsets fall inside blocks."""
    a = exact_fp8(blocks[0], *(4, 135, 144)[-a_ndim:], device=device)
    b = exact_fp8(blocks[1], *(4, 136, 144)[-b_ndim:], device=device).mT
    offs = None if a_ndim == b_ndim == 3 else torch.tensor([7, 7, 129, 133], device=device)
    expected = ragged_reference(decoded(a), decoded(b), offs)
    assert_same(covey.grouped_mm(a, b, offs, **WIDE).double(), expected)


def test_nans_stay_in_their_rows_and_padding_is_not_used(device):
    a, w = exact_fp8(GROUPS, 9, 256, device=device), exact_fp8(SQUARES, 3, 8, 256, device=device)
    offs = torch.tensor([2, 2, 6], device=device)
    expected = covey.grouped_mm(a, w.mT, offs)
    a.data[6:] = a.scales[6:] = w.scales[1] = w.data[1] = math.nan
    a.data[1, 200] = a.scales[4, 0] = expected[1] = expected[4] = math.nan
    assert_same(covey.grouped_mm(a, w.mT, offs), expected)


def test_empty_sides(device):
    pairs = [pair(*sides, device=device) for sides in [(0, 8, 32), (3, 0, 32), (3, 8, 0)]]
    D = covey.gemm(*zip(*pairs, strict=True))
    assert_same(D, [D[0].new_zeros(shape) for shape in [(0, 8), (3, 0), (3, 8)]])


@pytest.mark.usefixtures("route")
def test_a_plan_follows_holds_and_replaces_a(device):
    a, b = pair(device=device)
    plain = small_integers(5, 160, dtype=torch.float16, device=device)
    plan = covey.plan([plain], [b], **WIDE)
    for each in (a, plain, pair(device=device)[0], a):
        assert_same(plan.run(A=[each]), expected_of([each], [b], torch.float32))
    a.scales.data = 2 * a.scales
    expected, scales = expected_of([a], [b], torch.float32), weakref.ref(a.scales)
    del a, each
    gc.collect()
    assert scales() is not None
    assert_same(plan.run(), expected)
    with pytest.raises(TypeError, match=r"A\[0\] is a Quantized, so B\[0\] must be one too"):
        plan.run(B=[plain.new_ones(160, 24)])


@pytest.mark.gpu
def test_a_graph_reads_new_values():
    (a, b), offs = pair(device="cuda"), torch.tensor([4], device="cuda")
    outs = torch.zeros(3, 5, 24, device="cuda")
    plan = covey.plan([a], [b], out=[outs[0]])

    def calls():
        plan.run()
        covey.gemm([a], [b], out=[outs[1]])
        covey.grouped_mm(a, b[None], offs, out=outs[2])

    calls()
    graph, _ = capture(calls)
    a.scales.mul_(2)
    offs.fill_(5)
    graph.replay()
    assert_same(list(outs), expected_of([a], [b], torch.float32) * 3)


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.float32])
def test_autocast_casts_addends_to_the_results_dtype(device, dtype):
    a, b = pair(device=device)
    bias = small_integers(24, dtype=torch.float32, device=device).requires_grad_()
    plain = small_integers(2, 160, dtype=torch.float32, device=device)
    expected = decoded(a) @ decoded(b) + bias
    with torch.autocast(device, torch.float16):
        (listed,) = covey.gemm([a], [b], bias=[bias], out_dtype=dtype)
        ragged = covey.grouped_mm(a[None], b[None], None, bias, dtype)[0]
        mixed = covey.gemm([a, plain], [b, b], bias=[bias, None])
        assert covey.explain([a], [b], bias=[bias], out_dtype=dtype) != ["none"]
    assert_same([listed, ragged], [expected.to(dtype or torch.bfloat16)] * 2)
    assert_same(mixed, [expected.half(), *expected_of([plain], [b], torch.float16)])
    assert_same(torch.autograd.grad(listed.sum(), bias)[0], torch.full_like(bias, 5))


class Products(torch.nn.Module):
    def forward(self, bias, a, stack, offs):
        built = covey.Quantized(a.data, a.scales * 2, "e4m3", GROUPS)
        listed = covey.gemm([built, bias.repeat(2, 4)], [stack[1].mT] * 2, bias=[bias, None])
        return *listed, covey.grouped_mm(a, stack.mT, offs, bias, torch.float32)


def new_arguments(rows=5):
    a, stack = exact_fp8(GROUPS, rows, 160), exact_fp8(SQUARES, 2, 40, 160)
    return small_integers(40), a, stack, torch.tensor([2, rows])


def step(function, bias, *others):
    bias = bias.detach().requires_grad_()
    results = function(bias, *others)
    return results, torch.autograd.grad(results[0].sum() + results[2].sum(), bias)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.usefixtures("_compile_afresh")
def test_compiled_for_any_number_of_rows():
    compiled = torch.compile(Products(), fullgraph=True, backend="aot_eager", dynamic=True)
    for rows, stance in [(7, "default"), (9, "fail_on_recompile")]:
        arguments = new_arguments(rows)
        with torch.compiler.set_stance(stance):
            assert_same(step(compiled, *arguments), step(Products(), *arguments))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The given buffer is not writable")
@pytest.mark.parametrize("strict", [False, True])
def test_exported_saved_and_loaded(strict):
    saved, arguments = io.BytesIO(), new_arguments()
    torch.export.save(torch.export.export(Products(), new_arguments(), strict=strict), saved)
    saved.seek(0)
    assert_same(step(torch.export.load(saved).module(), *arguments), step(Products(), *arguments))


def test_fake_and_meta_tensors():
    def shapes(change):
        return tree_map(lambda x: (x.shape, x.dtype), step(Products(), *tree_map(change, given)))

    given = new_arguments()
    expected = shapes(lambda x: x)
    assert shapes(lambda x: x.to("meta")) == expected
    with FakeTensorMode() as mode:
        assert shapes(mode.from_tensor) == expected


def plain_like(x, dtype=torch.bfloat16):
    return torch.ones(x.shape, dtype=dtype, device=x.device)


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a, b: covey.gemm([a], [plain_like(b)]), TypeError, r"so B\[0\] must be one too"),
        (
            lambda a, b: covey.grouped_mm(a[None], plain_like(b)[None]),
            TypeError,
            "a is a Quantized, so b must be one too",
        ),
        (lambda a, b: covey.gemm([a.mT], [b]), ValueError, r"inner sizes .* A\[0\] has shape"),
        (lambda a, b: covey.gemm([a[None]], [b]), ValueError, r"A\[0\] must be 2-D"),
        (
            lambda a, b: covey.gemm([a], [b], out_dtype=torch.float64),
            TypeError,
            "out_dtype is torch.float64, but two quantised operands give bfloat16, float16 or",
        ),
        (
            lambda a, b: covey.grouped_mm(a[None], b[None], out_dtype=torch.float64),
            TypeError,
            "out_dtype is torch.float64, but two quantised operands",
        ),
        (
            lambda a, b: covey.gemm([a, plain_like(a, torch.float32)], [b, b]),
            TypeError,
            r"A\[0\] is quantised, so A\[1\] must be float16 or bfloat16, not torch.float32",
        ),
        (
            lambda a, b: covey.gemm([a, plain_like(a), plain_like(a).half()], [b] * 3),
            TypeError,
            r"A\[2\] has dtype torch.float16, but A\[1\] has torch.bfloat16",
        ),
        (
            lambda a, b: covey.gemm([a], [b], bias=[plain_like(b, torch.float16)[0]]),
            TypeError,
            r"bias\[0\] has dtype torch.float16, but the output has torch.bfloat16",
        ),
    ],
)
def test_refusals(where, call, error, message):
    with pytest.raises(error, match=message):
        call(*pair(device=where))


def test_other_recipes_are_refused_by_name(device):
    a, b = pair(device=device)
    weights = partial(exact_weights, device=device)
    for left, right, message in [
        (weights("mxfp4", 5, 160), b, r"A\[0\] has e2m1 elements"),
        (a, weights("int4", 24, 160).mT, r"B\[0\] has int4 elements"),
        (replaced(a, global_scale=2), b, r"global scale of A\[0\] is given"),
        (exact_fp8((1, 16), 5, 160, device=device), b, r"A\[0\] has blocks of 16 along K"),
        (a, exact_fp8(GROUPS, 160, 24, device=device), r"B\[0\] has blocks of 1 along K"),
    ]:
        with pytest.raises(ValueError, match=message):
            covey.gemm([left], [right])


def test_a_is_checked_again_and_may_not_be_overwritten():
    a, b = pair(n=2)
    with pytest.raises(ValueError, match=r"out\[0\].* the scales of A"):
        covey.gemm([a], [b], out=[a.scales])
    a.scales.requires_grad_()
    with pytest.raises(ValueError, match=r"A\[0\]\.scales requires a gradient"):
        covey.gemm([a], [b])
    a.scales.requires_grad_(False).data = torch.ones(3, 5, 2)
    with pytest.raises(ValueError, match="offs has length 2 and a has scales for 3"):
        covey.grouped_mm(a, b, torch.tensor([1, 2]))
    with pytest.raises(ValueError, match=r"A\[0\]\.scales has shape"):
        covey.gemm([a], [b])
    with pytest.raises(TypeError, match=r"A\[0\] has dtype torch\.float8_e4m3fn"):
        covey.gemm([torch.zeros(5, 160).to(E4M3)], [b])
