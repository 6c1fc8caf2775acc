"""Biases, masks, sinks and ALiBi, in each form of attention."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from attention_checks import as_lists, counting_operands, packed_operands
from covey._torch.attention import backward
from gemm_checks import assert_full
from leak_checks import assert_no_leak
from score_checks import (
    assert_trains_like_plain_torch,
    batch,
    batched,
    each_form,
    each_form_with_bias,
    heads_first,
    listed,
    packed,
    plain_batch,
    random_incoming,
    results_and_gradients,
    with_leaves,
)
from training_checks import assert_same

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@settings(max_examples=120)
@given(data=st.data())
def test_any_mixture(device, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(0)
    form = pick(batched, heads_first, listed, packed)
    members, queries, keys = pick(1, 3), pick(1, 9, 70), pick(1, 20, 135)
    where = {"dtype": pick(*DTYPES), "device": device}
    call = batch(members, (queries, keys), (4, pick(1, 2, 4)), pick((64, 64), (10, 7)), **where)
    call |= {
        "causal": pick(False, True, "top_left"),
        "window": pick((-1, -1), (17, 2)),
        "softcap": pick(0.0, 2.5),
        "dropout": pick(0.0, 0.3),
    }
    if pick(False, True):
        call["sinks"] = torch.randn(4, dtype=pick(*DTYPES), device=device)
    if pick(False, True):
        call["alibi_slopes"] = torch.rand(pick((4,), (members, 4)), device=device) / 4
    if form is not packed and pick(False, True):
        shape = [pick(1, side) for side in (members, 4, queries, keys)][pick(0, 0, 1, 2, 4) :]
        bias, dtype = torch.randn(shape, device=device), pick(torch.bool, *DTYPES)
        call["bias"] = bias > -0.5 if dtype == torch.bool else bias.to(dtype)
    if form in (batched, heads_first) and pick(False, True):
        call["key_mask"] = torch.rand(members, keys, device=device) < 0.7
    assert_trains_like_plain_torch(form, call)


@each_form_with_bias
def test_an_expanded_bias_gets_a_gradient_of_its_full_shape(device, form):
    bias = torch.randn(1, 1, 7, dtype=torch.float64, device=device).expand(2, 4, 5, 7)
    call = batch(dtype=torch.float64, device=device) | {"bias": bias}
    assert with_leaves(call)["bias"].stride() == (0, 0, 0, 1)
    assert_trains_like_plain_torch(form, call)


@pytest.mark.parametrize(
    ("bias", "scores", "on_gpu", "on_cpu"),
    [
        ((1, 3, 49, 49), (4096, 3, 49, 49), (4096, 3, 49, 49), (1, 3, 49, 49)),
        ((12, 512, 512), (32, 12, 512, 512), (1, 12, 512, 512), (1, 12, 512, 512)),
        ((512, 512), (32, 12, 512, 512), (1, 12, 512, 512), (1, 1, 512, 512)),
        ((32, 1, 1, 512), (32, 12, 512, 512), (32, 1, 512, 512), (32, 1, 512, 512)),
        ((), (8, 70, 9), (8, 70, 9), (1, 70, 9)),
        ((4, 5, 7), (0, 4, 5, 7), (0, 4, 5, 7), (0, 4, 5, 7)),
    ],
)
def test_a_small_gradient_is_summed_by_torch_on_a_gpu(bias, scores, on_gpu, on_cpu):
    assert backward.bias_gradient_shape(bias, scores, True) == on_gpu
    assert backward.bias_gradient_shape(bias, scores, False) == on_cpu


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 4, 520, 520), (2, 1, 1, 1000), (1040, 1000)])
def test_a_large_gradient_is_summed_on_the_gpu(shape):
    tokens = max(shape[-2], 520), shape[-1]
    call = batch(2, tokens, dims=(64, 64), dtype=torch.bfloat16, device="cuda")
    assert_trains_like_plain_torch(batched, call | {"bias": torch.randn(shape, device="cuda")})


@each_form_with_bias
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_whose_every_bias_is_the_lowest_number(device, form, dtype):
    """Rounding swallows its scores, so that it weighs all keys alike, in the backward pass too."""
    call = batch(dtype=dtype, device=device)
    bias = torch.zeros(5, 7, dtype=torch.promote_types(dtype, torch.float32), device=device)
    bias[2] = bias[:, 5] = torch.finfo(bias.dtype).min
    assert_trains_like_plain_torch(form, call | {"bias": bias})


@each_form_with_bias
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_row_that_sees_nothing(device, form, dtype):
    seen = torch.ones(5, 7, dtype=torch.bool, device=device)
    seen[3] = False
    call = batch(device=device) | {"bias": seen if dtype == torch.bool else seen.float().log()}
    assert_full(form(**call)[0][:, 3], 0)
    assert_trains_like_plain_torch(form, call)


def counting(queries, keys, device):
    operands = counting_operands(queries, keys, device=device)
    return {name: x[None] for name, x in zip("qkv", operands, strict=True)}


@each_form
@pytest.mark.parametrize("keys", [1, 200, 2**15])
def test_a_sink_counts_once(device, form, keys):
    call = counting(1, keys, device)
    call["v"].fill_(1)
    assert_full(form(**call, sinks=torch.tensor([math.log(keys)], device=device))[0], 0.5)


@each_form
def test_a_sink_and_no_keys(device, form):
    call = counting(3, 0, device) | {"sinks": torch.tensor([2.0], device=device)}
    found = results_and_gradients(form, with_leaves(call), random_incoming(**call))
    assert_full(found["out"], 0)
    assert_full(found["lse"], 2)
    assert_trains_like_plain_torch(form, call)


@each_form
def test_alibi_in_decoding(device, form):
    slopes = torch.tensor([math.log(3)], device=device)
    assert_full(form(**counting(1, 2, device), alibi_slopes=slopes)[0], 1.75)


@each_form_with_bias
@pytest.mark.parametrize("lowest", [torch.finfo(torch.float16).min, -math.inf])
def test_a_masked_first_tile(device, form, lowest):
    bias = torch.zeros(130, dtype=torch.float16, device=device)
    bias[:128] = lowest
    assert_full(form(**counting(3, 130, device), bias=bias)[0], 129.5)


@each_form_with_bias
@pytest.mark.parametrize("trained", ["bias", "sinks", "v"])
def test_one_tensor_alone_needs_a_gradient(form, trained):
    call = batch() | {"bias": torch.randn(4, 5, 7), "sinks": torch.randn(4)}
    incoming = random_incoming(**call)
    every = results_and_gradients(form, with_leaves(call), incoming)
    call[trained].requires_grad_()
    alone = results_and_gradients(form, call, incoming)
    assert_same(alone, {name: every[name] for name in ("out", "lse", f"d_{trained}")})


def test_members_of_other_sizes_with_and_without_a_bias(device):
    where = {"dtype": torch.float64, "device": device}
    Q, K, V = as_lists(*packed_operands([3, 0, 9, 4], [5, 2, 1, 6], **where))
    bias = [torch.randn(4, 3, 5, **where), torch.randn(2, **where), None, torch.randn(6, **where)]
    sinks, slopes = torch.randn(4, **where), torch.rand(4, 4, **where)
    leaves = [x.requires_grad_() for x in (*K, bias[0], bias[3], sinks)]
    out = covey.attention(Q, K, V, bias=bias, sinks=sinks, alibi_slopes=slopes)
    right = [
        plain_batch(q[None], k[None], v[None], bias=b, sinks=sinks, alibi_slopes=s)[0][0]
        for q, k, v, b, s in zip(Q, K, V, bias, slopes, strict=True)
    ]
    torch.testing.assert_close(out, right)
    losses = [torch.cat(x).square().sum() for x in (out, right)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaves) for loss in losses))


def test_an_unused_member_gives_nothing_to_the_others(device):
    """They keep their slopes and their dropout, and the sinks get none of its NaN."""
    call = batch(3, dtype=torch.float64, device=device)
    Q, K, V = ([x.clone().requires_grad_() for x in call[name]] for name in "qkv")
    bias = [torch.randn(5, 7, device=device, requires_grad=True) for _ in Q]
    sinks = torch.randn(4, device=device, requires_grad=True)
    options = {"sinks": sinks, "alibi_slopes": torch.rand(3, 4, device=device), "dropout": 0.4}

    def gradients(used):
        torch.manual_seed(1)
        out = covey.attention(Q, K, V, bias=bias, **options)
        loss = sum(out[i].sum() * weight for i, weight in used.items())
        return torch.autograd.grad(loss, [Q[2], bias[2], sinks, Q[0], bias[0]], allow_unused=True)

    expected = gradients({0: 0, 1: 0, 2: 1})
    Q[0].detach().fill_(math.nan)
    torch.testing.assert_close(gradients({2: 1}), (*expected[:3], None, None))


def test_out_with_scores():
    call = batch() | {"sinks": torch.randn(4), "dropout": 0.5}
    Q, K, V = (list(call.pop(name)) for name in "qkv")
    out = [torch.empty(5, 4, 8) for _ in Q]
    torch.manual_seed(1)
    assert covey.attention(Q, K, V, **call, out=out)[1] is out[1]
    torch.manual_seed(1)
    assert_same(out, covey.attention(Q, K, V, **call))


@each_form
def test_second_derivative_is_refused(form):
    call = with_leaves(batch() | {"sinks": torch.randn(4)})
    (first,) = torch.autograd.grad(form(**call)[0].sum(), call["sinks"], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        first.sum().backward()


def test_a_list_leaks_nothing(route):
    call = with_leaves(batch() | {"bias": torch.randn(7), "sinks": torch.randn(4)})
    call["alibi_slopes"] = torch.rand(4, 2).T
    incoming = random_incoming(**call)
    assert_no_leak(lambda: results_and_gradients(listed, call, incoming), list(call.values()))
