"""grouped_mm's values, over forms, dtypes and layouts."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from gemm_checks import DTYPES, assert_surroundings_untouched, integers
from ragged_checks import (
    assert_ragged,
    bias_shapes,
    each_form,
    grouped_mm_on_dirty_memory,
    ragged_operands,
    stack_layout,
    torch_loop,
    whole_shape,
)
from training_checks import assert_same

SIDES = st.sampled_from([64, 8, 136, 1, 0, 17, 256])
LENGTHS = st.lists(st.sampled_from([24, 0, 1, 7, 128, 131]), max_size=5)
ORDERS = st.sampled_from([(0, 1, 2), (0, 2, 1), (1, 0, 2), (2, 1, 0)])
LAYOUTS = st.tuples(ORDERS, st.sampled_from([0, 8, 0, 3]), st.sampled_from([0, 0, 0, 1]))


@each_form
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=25)
@given(data=st.data())
def test_random_calls_against_float64(device, form, dtype, data):
    draw = data.draw

    def placed(values):
        return stack_layout(values, *draw(LAYOUTS), device)

    exact = draw(st.booleans())
    fill = integers if exact else torch.randn
    sizes = draw(LENGTHS), (draw(SIDES), draw(SIDES)), draw(st.sampled_from([0, 8, 5]))
    a, b, offs = ragged_operands(form, *sizes, fill, dtype=dtype)
    if offs is not None:
        offs = offs.to(device, draw(st.sampled_from([torch.int32, torch.int64])))
    a, b, whole = placed(a), placed(b), whole_shape(a, b, offs)
    out_dtype = draw(st.sampled_from([dtype, torch.promote_types(dtype, torch.float32)]))
    bias = None
    if draw(st.booleans()):
        bias_dtype = draw(st.sampled_from([dtype, out_dtype]))
        bias = placed(fill(*draw(st.sampled_from(bias_shapes(*whole))), dtype=bias_dtype))

    d = grouped_mm_on_dirty_memory(a, b, offs, bias, out_dtype)
    assert (d.dtype, d.is_contiguous(), d._base) == (out_dtype, True, None)
    assert_ragged(d, a, b, offs, bias, exact=exact)

    accumulate = draw(st.booleans())
    out = placed(fill(*d.shape, dtype=out_dtype))
    before = out.to(torch.float64, copy=True) if accumulate else 0
    out = out if accumulate else out.fill_(math.nan)
    assert covey.grouped_mm(a, b, offs, bias, out=out, accumulate=accumulate) is out
    assert_ragged(out, a, b, offs, bias, before, exact=exact)
    assert_surroundings_untouched(out)
    covey.check_errors()


@each_form
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_agrees_with_torch(device, form, dtype):
    a, b, offs = ragged_operands(form, [24, 136, 8, 64], (72, 40), dtype=dtype, device=device)
    for x in (a, a.mT.contiguous().mT):
        for y in (b, b.mT.contiguous().mT):
            assert_same(covey.grouped_mm(x, y, offs), torch._grouped_mm(x, y, offs))


@pytest.mark.parametrize("form", ["m", "n", "k"])
def test_thousands_of_groups(device, form):
    lengths = torch.randint(0, 4, (2500,)).tolist()
    a, b, offs = ragged_operands(form, lengths, 8, dtype=torch.bfloat16, device=device)
    assert_ragged(grouped_mm_on_dirty_memory(a, b, offs).cpu(), a.cpu(), b.cpu(), offs.cpu())


@each_form
def test_unusual_tensors_on_both_routes(device, route, form):
    a, b, offs = ragged_operands(form, [3, 0, 4], device=device)
    shared = b[:1].expand_as(b)
    stepped = None if offs is None else offs.repeat_interleave(2)[::2]
    d = covey.grouped_mm(torch._neg_view(a), shared, stepped)
    assert d.is_contiguous()
    assert_ragged(d, -a, shared, offs)


def test_offs_that_is_broadcast_or_negated(device):
    a, b, offs = ragged_operands("m", [3, 0, 0], device=device)
    for unusual in (offs[:1].expand(3), torch._neg_view(-offs)):
        assert_ragged(covey.grouped_mm(a, b, unusual), a, b, offs)


def test_accumulation_leaves_the_rest_alone_and_bumps_the_version(device):
    a, b, offs = ragged_operands("m", [3, 0, 4], spare=2, device=device)
    out = torch.full((9, 3), -0.0, device=device)
    covey.grouped_mm(a, b, offs, out=out, accumulate=True)
    assert out._version == 1
    assert out[7:].signbit().all()
    assert_ragged(out, a, b, offs)


@each_form
@pytest.mark.parametrize("index_type", ["int32", "int64", ">i4"])
def test_numpy_arrays(form, index_type):
    a, b, offs = ragged_operands(form, [3, 0, 4], spare=1, dtype=torch.float16)
    bias = integers(3, b.shape[-1], dtype=torch.float16)
    ends = None if offs is None else offs.numpy().astype(index_type).repeat(2)[::2]
    arrays = a.numpy(), b.flip(0).numpy()[::-1], ends, bias.numpy()
    expected = torch_loop(a.float(), b.float(), offs, bias.float()).numpy()
    d = covey.grouped_mm(*arrays, out_dtype="float32")
    np.testing.assert_array_equal(d, expected, strict=True)
    assert covey.grouped_mm(*arrays, out=d, accumulate=True) is d
    np.testing.assert_array_equal(d, 2 * expected)
