"""Small inputs of the kinds that break other libraries, in both forms."""

import math

import pytest
import torch

import covey
from attention_checks import (
    as_lists,
    assert_attention,
    assert_packed,
    attention_on_dirty_memory,
    counting_operands,
    packed_operands,
    varlen_on_dirty_memory,
)
from ragged_checks import assert_slices, ends


def check(rows, q, k, v, cu_q, cu_k, seqused_k=None, **options):
    """Expects out's row i to be full of rows[i]; then tries random data, keeping the NaNs."""
    cu = [ends(*each, device=q.device) for each in (cu_q, cu_k)]
    used = seqused_k and ends(*seqused_k, device=q.device)
    out = torch.full_like(q, math.nan)
    assert covey.varlen_attention(q, k, v, *cu, seqused_k=used, out=out, **options) is out
    assert_slices(out, rows)
    listed, _ = attention_on_dirty_memory(*as_lists(q, k, v, *cu, used), **options)
    assert_slices(torch.cat(listed), rows[: cu_q[-1]])

    operands = [*(torch.randn_like(x) + 0 * x for x in (q, k, v)), *cu]
    results = varlen_on_dirty_memory(*operands, seqused_k=used, **options)
    assert_packed(results, *operands, used, **options)
    lists = as_lists(*operands, used)
    assert_attention(*attention_on_dirty_memory(*lists, **options), *lists, **options)


def test_padding_after_the_last_sequence(device):
    q, k, v = counting_operands(10, 10, device=device)
    q[8:] = k[8:] = v[8:] = math.nan
    check([2] * 3 + [6] * 5 + [0] * 2, q, k, v, (0, 3, 8), (0, 3, 8))


def test_nan_in_unused_keys(device):
    q, k, v = counting_operands(2, 16, device=device)
    k[3:8] = v[3:8] = k[13:] = v[13:] = math.nan
    check([2, 11], q, k, v, (0, 1, 2), (0, 8, 16), (3, 5))


def test_nan_in_the_next_sequence(device):
    q, k, v = counting_operands(2, 16, device=device)
    k[8:] = v[8:] = math.nan
    cu = ends(0, 1, 2, device=device), ends(0, 8, 16, device=device)
    assert_slices(varlen_on_dirty_memory(q, k, v, *cu)[0][:1], [4.5])
    assert_slices(attention_on_dirty_memory(*as_lists(q, k, v, *cu))[0][0], [4.5])

    q.normal_(), v[:8].normal_()
    packed, packed_lse = varlen_on_dirty_memory(q, k, v, *cu)
    listed, listed_lse = attention_on_dirty_memory(*as_lists(q, k, v, *cu))
    for out, lse in (packed, packed_lse), (torch.cat(listed), torch.cat(listed_lse, 1)):
        assert_attention([out[:1]], [lse[:, :1]], [q[:1]], [k[:8]], [v[:8]])
        assert out[1].isnan().all()


@pytest.mark.parametrize("dim", [64, 68, 256])
def test_no_queries_or_no_keys(device, dim):
    q, k, v = counting_operands(4, 7, (4, 1), dim, device)
    check([0, 0, 5.5, 5.5], q, k, v, (0, 0, 2, 4), (0, 3, 3, 7))


def test_mostly_empty_decode_batch(device):
    q, k, v, *cu = packed_operands(
        [0, 0, 0, 1], None, (21, 7), (120, 120), dtype=torch.float16, device=device
    )
    expected = v.repeat_interleave(3, 1)
    results = varlen_on_dirty_memory(q, k, v, *cu)
    assert results[0].equal(expected)
    assert_packed(results, q, k, v, *cu)
    assert attention_on_dirty_memory(*as_lists(q, k, v, *cu))[0][3].equal(expected)


@pytest.mark.parametrize(
    ("causal", "keys", "rows"),
    [
        (True, 5, [2.5, 3]),
        ("bottom_right", 2, [0, 0, 0, 1, 1.5]),
        ("top_left", 5, [1, 1.5]),
        ("top_left", 2, [1, 1.5, 1.5, 1.5, 1.5]),
    ],
)
def test_two_meanings_of_causal(device, causal, keys, rows):
    operands = counting_operands(len(rows), keys, device=device)
    check(rows, *operands, (0, len(rows)), (0, keys), causal=causal)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"window": (0, 0)}, [4, 5]),
        ({"window": (1, -1)}, [4, 4.5]),
        ({"window": (2**62, 0)}, [2.5, 3]),
        ({"window": (1, 3), "causal": "top_left"}, [1, 1.5]),
    ],
)
def test_windows_are_inclusive_and_follow_the_anchor(device, options, rows):
    check(rows, *counting_operands(2, 5, device=device), (0, 2), (0, 5), **options)


@pytest.mark.parametrize(("queries", "keys"), [(3, 3), (3, 0), (0, 3)])
def test_no_sequences(device, queries, keys):
    cu = ends(0, device=device)
    operands = counting_operands(queries, keys, device=device)
    out, lse = varlen_on_dirty_memory(*operands, cu, cu, seqused_k=cu[:0])
    assert_slices(out, [0] * queries)
    assert lse.tolist() == [[-math.inf] * queries]


def test_empty_list():
    assert covey.attention([], [], []) == []
    assert covey.attention((), (), (), return_lse=True, out=[]) == ([], [])
