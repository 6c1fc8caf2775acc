"""Attention's gradients against float64, over options, dtypes, dims and layouts."""

import pytest
import torch

import covey
from attention_checks import as_lists, packed_operands
from attention_draws import LENGTHS, Draw
from attention_gradient_checks import (
    as_leaves,
    assert_gradients,
    assert_packed_gradients,
    incoming_lists,
    list_gradients,
    packed_gradients,
    random_incoming,
)
from gemm_checks import DTYPES
from training_checks import assert_same

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_seed = pytest.mark.parametrize("seed", range(8))


def drawn_incoming(draw, q, v):
    d_out, d_lse = random_incoming(q, v)
    return d_out, draw.choice([None, d_lse, d_lse.T.contiguous().T])


def moved(tensors, device):
    return [None if x is None else x.to(device) for x in tensors]


@each_seed
@each_dtype
def test_any_packed_call(device, dtype, seed):
    draw = Draw(seed, dtype, device)
    operands, cuts = draw.packed_call()
    options = draw.options(operands[0].shape[2]) | {"deterministic": draw.choice([False, True])}
    d_out, d_lse = drawn_incoming(draw, operands[0], operands[2])
    gradients = packed_gradients(
        draw.place(d_out),
        *moved([d_lse], device),
        *map(draw.place, operands),
        *moved(cuts, device),
        **options,
    )
    covey.check_errors()
    del options["deterministic"]
    assert_packed_gradients(gradients, d_out, d_lse, *operands, *cuts, **options)


@each_seed
@each_dtype
def test_any_list(device, dtype, seed):
    draw = Draw(seed, dtype, device)
    sizes = [(*draw.choices(LENGTHS, k=2), draw.sides()) for _ in range(draw.randint(1, 4))]
    Q, K, V = zip(*(draw.operands(*each) for each in sizes), strict=True)
    options = draw.options(max(q.shape[2] for q in Q))
    d_out, d_lse = zip(
        *(drawn_incoming(draw, q, v) for q, v in zip(Q, V, strict=True)), strict=True
    )
    placed_d_out, *lists = (list(map(draw.place, members)) for members in (d_out, Q, K, V))
    deterministic = draw.choice([False, True])
    gradients = list_gradients(
        placed_d_out, moved(d_lse, device), *lists, deterministic=deterministic, **options
    )
    assert_gradients(gradients, d_out, d_lse, Q, K, V, **options)


@pytest.mark.parametrize(("dim", "causal"), [(64, False), (128, True), (256, True)])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_error_is_at_most_twice_plain_torchs(device, dtype, dim, causal):
    operands = packed_operands([300, 1, 90], [300, 500, 150], (2, 1), (dim, dim), dtype=dtype)
    d_out, _ = random_incoming(operands[0], operands[2])
    arguments = moved((d_out, None, *operands), device)
    gradients = packed_gradients(*arguments, causal=causal)
    assert_packed_gradients(gradients, *arguments, causal=causal, strict=True)


@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "scale": -0.7}, {"window": (1, 1), "softcap": 0.8}], ids=str
)
def test_gradcheck(device, options):
    q, k, v, *cu = packed_operands([2, 3], [3, 4], (2, 1), (3, 2), dtype=torch.float64)
    cu_on_device = moved(cu, device)
    options = options | {"return_lse": True, "deterministic": True}

    def both_forms(*inputs):
        packed = covey.varlen_attention(*inputs, *cu_on_device, **options)
        out, lse = covey.attention(*as_lists(*inputs, *cu), **options)
        return *packed, torch.cat(out), torch.cat(lse, 1)

    inputs = as_leaves(moved((q, k, v), device))
    assert torch.autograd.gradcheck(both_forms, inputs, fast_mode=device == "cuda")


INCOMING_LAYOUTS = {
    "scalar": lambda x: x[0, 0, 0].expand_as(x),
    "one token": lambda x: x[:1].expand_as(x),
    "one head": lambda x: x[:, :1].expand_as(x),
    "one column": lambda x: x[..., :1].expand_as(x),
    "heads first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "dim first": lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
    "odd address": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
    "odd pitch": lambda x: torch.nn.functional.pad(x, (0, 1))[..., :-1],
    "negated": lambda x: x._neg_view(),
}


@pytest.mark.parametrize("layout", INCOMING_LAYOUTS)
def test_layout_of_d_out_does_not_change_the_bits(device, route, layout):
    """Equal bits also show that none of them falls to a slower kernel."""
    operands = packed_operands([5, 140], dims=(64, 64), dtype=torch.bfloat16, device=device)
    d_out, d_lse = random_incoming(operands[0], operands[2])
    d_out, d_lse = INCOMING_LAYOUTS[layout](d_out), d_lse[:1].expand_as(d_lse)
    dense = torch.empty_like(operands[0]).copy_(d_out), d_lse.contiguous()
    packed, listed = [], []
    for incoming in (d_out, d_lse), dense:
        packed.append(packed_gradients(*incoming, *operands, deterministic=True))
        arguments = *incoming_lists(*incoming, operands[3]), *as_lists(*operands)
        listed.append(list_gradients(*arguments, deterministic=True))
    assert_same(*packed)
    assert_same(*listed)


def test_gradient_of_lse_alone(device):
    operands = packed_operands([5, 140], dims=(64, 64), dtype=torch.float16, device=device)
    d_out, d_lse = random_incoming(operands[0], operands[2])
    gradients = packed_gradients(None, d_lse, *operands)
    assert_packed_gradients(gradients, d_out.zero_(), d_lse, *operands)
    incoming, lists = incoming_lists(d_out, d_lse, operands[3]), as_lists(*operands)
    assert_gradients(list_gradients([None, None], incoming[1], *lists), *incoming, *lists)


def test_list_longer_than_one_launch_takes(device):
    operands = packed_operands([i % 5 for i in range(200)], dtype=torch.float16)
    d_out, _ = random_incoming(operands[0], operands[2])
    incoming = incoming_lists(d_out.to(device), None, operands[3])
    gradients = list_gradients(*incoming, *as_lists(*moved(operands, device)))
    assert_packed_gradients([torch.cat(x).cpu() for x in gradients], d_out, None, *operands)


@pytest.mark.parametrize("dim", [64, 128, 68])
def test_deterministic_mode_repeats_its_bits(device, dim):
    length = 2000 if device == "cuda" else 150
    q, k, v, *cu = packed_operands(
        [length, 130], dims=(dim, dim), dtype=torch.float16, device=device
    )
    d_out, _ = random_incoming(q, v)
    first = packed_gradients(d_out, None, q, k, v, *cu, deterministic=True)
    assert_same(packed_gradients(d_out, None, q, k, v, *cu, deterministic=True), first)
    arguments = *incoming_lists(d_out, None, cu[0]), *as_lists(q, k, v, *cu)
    assert_same(*(list_gradients(*arguments, deterministic=True) for _ in range(2)))

    inputs = as_leaves((q, k, v))
    out = covey.varlen_attention(*inputs, *cu)
    # torch.use_deterministic_algorithms sets this, but first spends seconds importing a compiler.
    torch._C._set_deterministic_algorithms(True)
    try:
        assert_same(torch.autograd.grad(out, inputs, d_out), first)
    finally:
        torch._C._set_deterministic_algorithms(False)
