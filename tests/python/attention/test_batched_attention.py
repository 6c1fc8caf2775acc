"""covey.batched_attention: layouts, the key mask, and the way into C."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import covey
from launch_checks import capture, kernels_of_warm_calls
from leak_checks import assert_no_leak
from score_checks import (
    assert_trains_like_plain_torch,
    batch,
    batched,
    heads_first,
    random_incoming,
    results_and_gradients,
    with_leaves,
)
from training_checks import assert_same

each_order = pytest.mark.parametrize("form", [batched, heads_first])


def laid_out(x, order):
    """The same values, with the sides in that order in memory."""
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


@each_order
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "softcap": 3}, {"causal": "top_left", "window": (9, 0)}]
)
def test_results_and_gradients(device, form, dtype, options):
    call = batch(3, (70, 131), dims=(64, 64), dtype=dtype, device=device)
    assert_trains_like_plain_torch(form, call | options)


@pytest.mark.parametrize("dims", [(512, 512), (264, 8), (3, 400)])
def test_large_head_dims(device, dims):
    assert_trains_like_plain_torch(batched, batch(dims=dims, dtype=torch.bfloat16, device=device))


@each_order
def test_any_strides(device, route, form):
    call = batch(dtype=torch.float64, device=device)
    for order in list(itertools.permutations(range(4)))[::5]:
        assert_trains_like_plain_torch(form, {name: laid_out(x, order) for name, x in call.items()})
    shared = {"k": call["k"][:1].expand(2, -1, -1, -1), "v": call["v"][..., ::2]}
    assert_trains_like_plain_torch(form, call | shared)


@each_order
@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize("order", [(*sides, 3) for sides in itertools.permutations(range(3))])
def test_results_lie_in_memory_as_their_inputs_do(route, form, where, order):
    call = batch(device=where)
    call = with_leaves(call | {name: laid_out(call[name], order) for name in "qv"})
    found = results_and_gradients(form, call, random_incoming(**call))
    assert [found[x].dim_order() for x in ("out", "d_q", "d_v")] == [order] * 3
    assert found["d_k"].is_contiguous()
    assert found["lse"].is_contiguous()


def test_a_batch_that_lies_inside_its_tokens(device):
    call = batch(3, (70, 131), dims=(64, 64), dtype=torch.bfloat16, device=device)
    for order in (1, 0, 2, 3), (2, 1, 0, 3):
        moved = {name: laid_out(x, order) for name, x in call.items()}
        assert_trains_like_plain_torch(batched, moved | {"causal": True})


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_a_broadcast_batch_stays_outermost(where):
    call = batch(device=where)
    out, _ = batched(**call | {"q": call["q"][:1].expand_as(call["q"])})
    assert out.is_contiguous()


def test_results_own_their_storage(device):
    call = with_leaves(batch(device=device) | {"bias": torch.randn(5, 7, device=device)})
    for x in batched(**call):
        assert (x._base, x.untyped_storage().nbytes()) == (None, x.nbytes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize("others", [{}, {"causal": True}, {"window": (40, 3)}])
@pytest.mark.parametrize("with_bias", [False, True])
def test_key_mask(device, dtype, others, with_bias):
    call = batch(4, (150, 150), dims=(64, 64), dtype=dtype, device=device) | others
    if with_bias:
        call["bias"] = torch.rand(150, 150, device=device) < 0.9
    keys = torch.arange(150, device=device)
    mask = torch.stack([keys < 70, keys >= 131, keys % 3 > 0, keys < 0])
    for key_mask in mask, mask[2:3], mask.T.contiguous().T:
        assert_trains_like_plain_torch(batched, call | {"key_mask": key_mask})


@pytest.mark.parametrize("given_as", ["key_mask", "bias", "expanded bias"])
def test_padding_reaches_no_result(device, given_as):
    call = batch(dtype=torch.float16, device=device)
    mask = torch.tensor([[1, 1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1, 1]], device=device).bool()
    bias = mask[:, None, None].expand(-1, *([4, 5] if given_as == "expanded bias" else [1, 1]), -1)
    call |= {"key_mask": mask} if given_as == "key_mask" else {"bias": bias}
    call["deterministic"] = True
    incoming = random_incoming(**call)
    clean = results_and_gradients(batched, with_leaves(call), incoming)
    call["k"][~mask] = call["v"][~mask] = math.nan
    assert_same(results_and_gradients(batched, with_leaves(call), incoming), clean)


@pytest.mark.parametrize(
    "sizes",
    [{"members": 0}, {"tokens": (0, 7)}, {"tokens": (5, 0)}, {"heads": (0, 2)}, {"dims": (16, 0)}],
)
def test_empty_sides(device, sizes):
    call = batch(**sizes, device=device)
    heads = call["q"].shape[2]
    call |= {"bias": torch.randn(1, 1, device=device), "sinks": torch.randn(heads, device=device)}
    if heads:
        assert_trains_like_plain_torch(batched, call)
    else:
        found = results_and_gradients(batched, with_leaves(call), random_incoming(**call))
        assert [found[x].count_nonzero() for x in ("d_k", "d_v", "d_bias")] == [0, 0, 0]


@each_order
def test_a_broadcast_incoming_gradient(device, form):
    call = with_leaves(batch(device=device) | {"deterministic": True})
    out, _ = form(**call)
    leaves = [call[name] for name in "qkv"]
    of_sum = torch.autograd.grad(out.sum(), leaves, retain_graph=True)
    assert_same(of_sum, torch.autograd.grad(out, leaves, torch.ones_like(out)))


def test_autocast_leaves_the_scores_tensors_as_they_are(device):
    call = batch(device=device)
    call |= {"bias": torch.randn(4, 1, 7, device=device), "sinks": torch.randn(4, device=device)}
    call["deterministic"] = True
    low = call | {name: call[name].bfloat16() for name in "qkv"}
    incoming = random_incoming(**low)
    with torch.autocast(device, torch.bfloat16):
        actual = results_and_gradients(batched, with_leaves(call), incoming)
        assert_same(covey.batched_attention(**call), actual["out"])
    expected = results_and_gradients(batched, with_leaves(low), incoming)
    assert_same(actual, expected | {f"d_{x}": expected[f"d_{x}"].float() for x in "qkv"})


@pytest.mark.parametrize("is_heads_first", [False, True])
def test_numpy(is_heads_first):
    call = batch(tokens=(4, 4), heads=(4, 4)) | {
        "bias": torch.randn(4, 4),
        "key_mask": torch.rand(2, 4) < 0.7,
        "sinks": torch.randn(8)[::2],
        "alibi_slopes": torch.rand(4, 2).T,
    }
    for each in call, call | {"bias": call["bias"] > 0}:
        arrays = {name: x.numpy() for name, x in each.items()}
        results = batched(**arrays, heads_first=is_heads_first)
        expected = batched(**each, heads_first=is_heads_first)
        for array, tensor in zip(results, expected, strict=True):
            np.testing.assert_array_equal(array, tensor.numpy())


def test_an_eager_call_runs_no_operator_of_torch():
    q, k, v = (x.transpose(1, 2) for x in batch().values())
    mask, sinks = torch.rand(5, 7) < 0.5, torch.randn(4)
    covey.batched_attention(q, k, v, heads_first=True)
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as profiler:
        covey.batched_attention(q, k, v, heads_first=True, bias=mask, sinks=sinks)
        covey.scaled_dot_product_attention(q, k, v, mask, is_causal=True, enable_gqa=True)
        torch.ones(1)
    assert {x.name for x in profiler.events() if x.cpu_parent is None} == {"aten::ones"}


@pytest.mark.gpu
def test_a_padded_batch_is_one_launch_and_a_replay_follows_its_mask(tmp_path):
    call = batch(3, (70, 200), dims=(64, 64), dtype=torch.bfloat16, device="cuda")
    q, k, v = (x.transpose(1, 2) for x in call.values())
    mask = torch.ones(3, 1, 1, 200, dtype=torch.bool, device="cuda")

    def attend():
        return covey.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    assert len(kernels_of_warm_calls(attend, 3, tmp_path)) == 3
    graph, out = capture(attend)
    before = attend()
    mask[1, ..., 50:] = False
    graph.replay()
    assert_same(out, attend())
    assert not out[1].equal(before[1])


def test_nothing_leaks(route):
    call = batch() | {"bias": torch.randn(7), "sinks": torch.randn(8)[::2]}
    call = with_leaves(call | {"key_mask": torch.rand(2, 7) < 0.5})
    incoming = random_incoming(**call)
    assert_no_leak(
        lambda: results_and_gradients(batched, call | {"dropout": 0.5}, incoming),
        [*call.values(), *incoming],
    )
