"""Attention against float64, over options, dtypes, dims and layouts; and what it returns."""

import numpy as np
import pytest
import torch

import covey
from attention_checks import (
    as_lists,
    assert_attention,
    assert_packed,
    attention_on_dirty_memory,
    packed_operands,
    plain_attention,
    varlen_on_dirty_memory,
)
from attention_draws import LENGTHS, Draw
from gemm_checks import DTYPES, assert_surroundings_untouched
from leak_checks import assert_no_leak
from training_checks import assert_same

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_seed = pytest.mark.parametrize("seed", range(16))


@each_seed
@each_dtype
def test_any_packed_call(device, dtype, seed):
    draw = Draw(seed, dtype, device)
    (q, k, v), (*cu, used) = draw.packed_call()
    options = draw.options(q.shape[2])

    out = draw.blank_out(q, v)
    results = varlen_on_dirty_memory(
        *map(draw.place, (q, k, v)),
        *(each.to(device) for each in cu),
        seqused_k=None if used is None else used.to(device),
        out=out,
        **options,
    )
    covey.check_errors()
    assert_packed(results, q, k, v, *cu, used, **options)
    assert_surroundings_untouched(out)


@each_seed
@each_dtype
def test_any_list(device, dtype, seed):
    draw = Draw(seed, dtype, device)
    sizes = [(*draw.choices(LENGTHS, k=2), draw.sides()) for _ in range(draw.randint(1, 4))]
    Q, K, V = zip(*(draw.operands(*each) for each in sizes), strict=True)
    options = draw.options(max(q.shape[2] for q in Q))
    out = draw.choice([None, list(map(draw.blank_out, Q, V))])
    placed = [list(map(draw.place, members)) for members in (Q, K, V)]
    assert_attention(*attention_on_dirty_memory(*placed, out=out, **options), Q, K, V, **options)
    for each in out or ():
        assert_surroundings_untouched(each)


@pytest.mark.parametrize(("dim", "causal"), [(64, False), (128, True), (256, True)])
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_error_is_at_most_twice_plain_torchs(device, dtype, dim, causal):
    operands = packed_operands([300, 1, 90], [300, 900, 150], (2, 1), (dim, dim), dtype=dtype)
    operands = [x.to(device) for x in operands]
    results = varlen_on_dirty_memory(*operands, causal=causal)
    assert_packed(results, *operands, causal=causal, strict=True)


@pytest.mark.parametrize("causal", [False, "top_left"])
def test_reference_agrees_with_torchs_own(causal):
    q, k, v, _, _ = packed_operands([5], [9], dtype=torch.float64)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)), is_causal=bool(causal), enable_gqa=True
    )
    torch.testing.assert_close(plain_attention(q, k, v, causal)[0], expected.transpose(0, 1))


def test_list_longer_than_one_launch_takes(device):
    lengths = [i % 5 for i in range(700)]
    operands = packed_operands(lengths, dtype=torch.float16)
    out, lse = attention_on_dirty_memory(*as_lists(*(x.to(device) for x in operands)))
    assert_packed((torch.cat(out).cpu(), torch.cat(lse, 1).cpu()), *operands)


def test_repeats_its_bits_whatever_deterministic_says(device):
    operands = packed_operands(
        [1, 150], [2000, 150], dims=(64, 64), dtype=torch.bfloat16, device=device
    )
    results = [varlen_on_dirty_memory(*operands, deterministic=on) for on in (False, True)]
    assert_same(*results)


def test_broadcast_and_negated_inputs_and_strided_offsets(device, route):
    q, k, v, cu, _ = packed_operands([3, 9], dtype=torch.float16, device=device)
    operands = q, k[:, :1].expand_as(k), v._neg_view(), cu.repeat_interleave(2)[::2], cu
    assert_packed(varlen_on_dirty_memory(*operands), *operands)


def test_new_outputs(device, route):
    lists = as_lists(*packed_operands([3, 0, 9], dims=(8, 5), device=device))
    out, lse = attention_on_dirty_memory(*lists)
    assert_attention(out, lse, *lists)
    assert [x.stride() for x in out + lse] == [torch.empty(x.shape).stride() for x in out + lse]
    out[0].zero_()
    assert [(x._version, x._is_view()) for x in out] == [(1, False), (0, False), (0, False)]


def test_out_is_returned_with_a_new_version(device):
    operands = packed_operands([3, 9], device=device)
    lists = as_lists(*operands)
    packed, listed = torch.empty_like(operands[0]), tuple(map(torch.empty_like, lists[0]))
    assert covey.varlen_attention(*operands, out=packed) is packed
    assert list(map(id, covey.attention(*lists, out=listed))) == list(map(id, listed))
    assert [x._version for x in (packed, *listed)] == [1, 1, 1]


def test_autocast(device):
    q, k, v, *cu = packed_operands([3, 9], device=device)
    mixed, low = (q, k.half(), v.bfloat16()), (q.bfloat16(), k.half().bfloat16(), v.bfloat16())
    with torch.autocast(device, torch.bfloat16):
        packed = covey.varlen_attention(*mixed, *cu, return_lse=True)
        listed = covey.attention(*as_lists(*mixed, *cu), return_lse=True)
        wide = covey.varlen_attention(q.double(), k.double(), v.double(), *cu)
        given = covey.varlen_attention(q, k, v, *cu, out=torch.empty_like(q))
    assert_packed(packed, *low, *cu)
    assert_attention(*listed, *as_lists(*low, *cu))
    assert wide.dtype == torch.float64
    assert_same(given, covey.varlen_attention(q, k, v, *cu))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_numpy_arrays(dtype):
    operands = packed_operands([3, 0, 9], dtype=dtype)
    q, k, v, cu_q, cu_k = (x.numpy() for x in operands)
    backwards = k[::-1].copy()[::-1]
    arrays = q, backwards, v.astype(v.dtype.newbyteorder()), cu_q, cu_k.astype(">i8")
    out, used = np.full_like(q, np.nan), np.array([2, 0, 9])
    results = covey.varlen_attention(
        *arrays, seqused_k=used, window=(np.int64(2), 0), out=out, return_lse=True
    )
    assert results[0] is out
    assert_packed(map(torch.from_numpy, results), *operands, torch.tensor(used), window=(2, 0))
    listed = covey.attention(*as_lists(*arrays), return_lse=True)
    assert_attention(*(list(map(torch.from_numpy, xs)) for xs in listed), *as_lists(*operands))


def test_nothing_leaks(route):
    operands = packed_operands([2, 3])
    Q, K, V = as_lists(*operands)
    out, window = covey.attention(Q, K, V), [3, 1]

    def one_round():
        covey.varlen_attention(*operands, return_lse=True, window=window)
        covey.attention(Q, K, V, return_lse=True)
        covey.attention(Q, K, V, out=out, window=window)
        with pytest.raises(ValueError, match="lengths differ"):
            covey.attention(Q, K, V[::-1], out=out)
        with pytest.raises(ValueError, match="softcap"):
            covey.varlen_attention(*operands, return_lse=True, softcap=-1)

    assert_no_leak(one_round, [*operands, *Q, *K, *V, *out, window])
