"""Small inputs of the kinds that break other libraries, in both forms and both passes."""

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
from attention_gradient_checks import (
    assert_gradients,
    assert_packed_gradients,
    incoming_lists,
    list_gradients,
    packed_gradients,
    random_incoming,
)
from ragged_checks import assert_slices, ends


def check_gradients(d_out, *operands, **options):
    """Compares both forms with float64, and returns the packed call's gradients."""
    incoming, lists = incoming_lists(d_out, None, operands[3]), as_lists(*operands)
    assert_gradients(list_gradients(*incoming, *lists, **options), *incoming, *lists, **options)
    gradients = packed_gradients(d_out, None, *operands, **options)
    assert_packed_gradients(gradients, d_out, None, *operands, **options)
    return gradients


def check(rows, q, k, v, cu_q, cu_k, seqused_k=None, **options):
    """Expects out's row i to be full of rows[i]; then tries random data, keeping the NaNs.

    Returns the gradients of q, k and v for a d_out of ones, with NaNs where q has them.
    """
    cu = [ends(*each, device=q.device) for each in (cu_q, cu_k)]
    used = seqused_k and ends(*seqused_k, device=q.device)
    out = torch.full_like(q, math.nan)
    assert covey.varlen_attention(q, k, v, *cu, seqused_k=used, out=out, **options) is out
    assert_slices(out, rows)
    listed, _ = attention_on_dirty_memory(*as_lists(q, k, v, *cu, used), **options)
    assert_slices(torch.cat(listed), rows[: cu_q[-1]])
    gradients = check_gradients(1 + 0 * q, q, k, v, *cu, used, **options)

    operands = [*(torch.randn_like(x) + 0 * x for x in (q, k, v)), *cu]
    results = varlen_on_dirty_memory(*operands, seqused_k=used, **options)
    assert_packed(results, *operands, used, **options)
    lists = as_lists(*operands, used)
    assert_attention(*attention_on_dirty_memory(*lists, **options), *lists, **options)
    check_gradients(torch.randn_like(q) + 0 * q, *operands, used, **options)
    return gradients


def test_padding_after_the_last_sequence(device):
    q, k, v = counting_operands(10, 10, device=device)
    q[8:] = k[8:] = v[8:] = math.nan
    _, d_k, d_v = check([2] * 3 + [6] * 5 + [0] * 2, q, k, v, (0, 3, 8), (0, 3, 8))
    assert_slices(d_k, [0] * 10)
    assert_slices(d_v, [1] * 8 + [0] * 2)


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

    d_out, _ = random_incoming(q, v)
    incoming, lists = incoming_lists(d_out, None, cu[0]), as_lists(q, k, v, *cu)
    packed = as_lists(*packed_gradients(d_out, None, q, k, v, *cu), *cu)
    for gradients in packed, list_gradients(*incoming, *lists):
        assert_gradients([x[:1] for x in gradients], *(x[:1] for x in (*incoming, *lists)))
        assert gradients[0][1].isnan().all()


@pytest.mark.parametrize("dim", [64, 68, 256])
def test_no_queries_or_no_keys(device, dim):
    q, k, v = counting_operands(4, 7, (4, 1), dim, device)
    d_q, _, d_v = check([0, 0, 5.5, 5.5], q, k, v, (0, 0, 2, 4), (0, 3, 3, 7))
    assert_slices(d_q[:2], [0, 0])
    assert_slices(d_v, [0] * 3 + [2] * 4)


def test_mostly_empty_decode_batch(device):
    q, k, v, *cu = packed_operands(
        [0, 0, 0, 1], None, (21, 7), (120, 120), dtype=torch.float16, device=device
    )
    expected = v.repeat_interleave(3, 1)
    results = varlen_on_dirty_memory(q, k, v, *cu)
    assert results[0].equal(expected)
    assert_packed(results, q, k, v, *cu)
    assert attention_on_dirty_memory(*as_lists(q, k, v, *cu))[0][3].equal(expected)
    assert_slices(check_gradients(torch.ones_like(q), q, k, v, *cu)[2], [3])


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
    for gradient in packed_gradients(torch.ones_like(out), None, *operands, cu, cu):
        assert_slices(gradient, [0] * len(gradient))


def test_empty_list():
    assert covey.attention([], [], []) == []
    assert covey.attention((), (), (), return_lse=True, out=[]) == ([], [])
