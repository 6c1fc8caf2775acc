"""Bad arguments and bad offsets: each is named, and alike with and without memory."""

import math
import re

import numpy as np
import pytest
import torch

import covey
from attention_checks import as_lists, packed_operands
from score_checks import batch, each_form

NAMES = "q", "k", "v", "cu_q", "cu_k"
eager_and_traced = pytest.mark.parametrize("where", ["cpu", "meta"])


def refused(kind, message):
    return pytest.raises(kind, match=re.escape(message))


def sound_call(device="cpu"):
    """q is [5, 4, 16]; k and v are [5, 2, 16]."""
    return dict(zip(NAMES, packed_operands([2, 3], device=device), strict=True))


def moved(arguments, where):
    return {key: x.to(where) if torch.is_tensor(x) else x for key, x in arguments.items()}


def kv(*shape):
    return {"k": torch.ones(shape), "v": torch.ones(shape)}


@eager_and_traced
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"q": None}, TypeError, "q must be a torch.Tensor"),
        ({"v": np.ones((5, 2, 16))}, TypeError, "v must be a torch.Tensor, not ndarray"),
        (
            {"q": torch.ones(1, 5, 4, 16)},
            ValueError,
            "q must be 3-D, [tokens, heads, dim], not 4-D",
        ),
        ({"k": torch.ones(5, 2, 16).half()}, TypeError, "k has dtype torch.float16, but q has"),
        ({"v": torch.ones(5, 2, 16).int()}, TypeError, "v has dtype torch.int32"),
        (kv(5, 2, 8), ValueError, "dims differ: q has shape [5, 4, 16] and k has [5, 2, 8]"),
        ({"v": torch.ones(6, 2, 16)}, ValueError, "lengths differ: k has shape [5, 2, 16] and v"),
        ({"v": torch.ones(5, 1, 16)}, ValueError, "numbers of heads differ"),
        (kv(5, 3, 16), ValueError, "the KV heads must divide the query heads"),
        (kv(5, 0, 16), ValueError, "the KV heads must divide the query heads"),
        ({"v": torch.ones(5, 2, 513)}, ValueError, "[5, 2, 513], over the limit of 512"),
        ({"q": torch.ones(1).expand(2**30, 4, 16)}, ValueError, "limit of 536870912 tokens"),
        ({"q": torch.ones(1).expand(5, 2**17, 16)}, ValueError, "limit of 65536 heads"),
        ({"q": torch.ones(1).expand(2**29, 128, 16)}, ValueError, "for tokens times heads"),
        ({"out": torch.ones(5, 2, 16)}, ValueError, "out has shape [5, 2, 16], but the result has"),
        ({"out": torch.ones(5, 4, 16).double()}, TypeError, "out has dtype torch.float64"),
        ({"cu_q": [0, 2, 5]}, TypeError, "cu_q must be a torch.Tensor, not list"),
        ({"cu_k": None}, TypeError, "cu_k must be a torch.Tensor, not NoneType"),
        ({"cu_k": torch.ones(3)}, TypeError, "cu_k has dtype torch.float32; it must be"),
        ({"cu_q": torch.ones(1, 3).int()}, ValueError, "cu_q must be 1-D, not 2-D"),
        ({"cu_q": torch.ones(0).int()}, ValueError, "cu_q is empty"),
        ({"cu_k": torch.tensor([0, 5])}, ValueError, "length 2, but cu_q's 2 sequences need 3"),
        ({"seqused_k": torch.tensor([1, 1, 1])}, ValueError, "seqused_k has length 3"),
        ({"causal": 1}, TypeError, "causal must be False, True, 'bottom_right' or 'top_left'"),
        ({"causal": "left"}, ValueError, "not 'left'"),
        ({"scale": torch.tensor(1.0)}, TypeError, "scale must be a real number or None"),
        ({"softcap": None}, TypeError, "softcap must be a real number"),
        ({"window": 4}, TypeError, "window must be a pair"),
        ({"window": (1, 2, 3)}, ValueError, "window must be a pair"),
        ({"window": (1.0, 2)}, TypeError, "window[0] must be an int, not float"),
        ({"window": (1, -2)}, ValueError, "window[1] is -2"),
        ({"return_lse": 1}, TypeError, "return_lse must be a bool"),
        ({"deterministic": None}, TypeError, "deterministic must be a bool"),
    ],
)
def test_packed_mistakes(where, change, kind, message):
    with refused(kind, message):
        covey.varlen_attention(**moved(sound_call() | change, where))


@eager_and_traced
def test_list_mistakes(where):
    Q, K, V = ([x.to(where) for x in xs] for xs in as_lists(**sound_call()))
    with refused(TypeError, "Q must be a list or tuple of tensors, not Tensor"):
        covey.attention(Q[0], K, V)
    with refused(ValueError, "V has length 1, but Q has length 2"):
        covey.attention(Q, K, V[:1])
    with refused(ValueError, "out has length 0, but Q has length 2"):
        covey.attention(Q, K, V, out=[])
    with refused(TypeError, "K[1] must be a torch.Tensor, not NoneType"):
        covey.attention(Q, [K[0], None], V)
    with refused(TypeError, "Q[1] has dtype torch.float16, but Q[0] has torch.float32"):
        covey.attention([Q[0], Q[1].half()], K, V)
    with refused(ValueError, "must divide the query heads: Q[1] has shape [3, 3, 16] and K[1]"):
        covey.attention([Q[0], Q[1][:, :3]], K, V)


@pytest.mark.parametrize(
    "options", [{"scale": math.nan}, {"scale": 1e300}, {"softcap": -1}, {"softcap": math.inf}]
)
def test_bad_numbers_change_nothing(device, options):
    call = sound_call(device)
    out = torch.zeros_like(call["q"])
    with refused(ValueError, *options):
        covey.varlen_attention(**call, **options, out=out)
    assert (out._version, out.count_nonzero()) == (0, 0)


def test_overlapping_outputs(device):
    Q, K, V = as_lists(**sound_call(device))
    with pytest.raises(ValueError, match=r"^out\[1\] overlaps Q\[1\]"):
        covey.attention(Q, K, V, out=[torch.empty_like(Q[0]), Q[1]])
    with pytest.raises(ValueError, match="stride"):
        covey.varlen_attention(**sound_call(device), out=Q[0].new_empty(16).expand(5, 4, 16))


@eager_and_traced
def test_out_is_refused_where_a_gradient_is_needed(where):
    call = moved(sound_call(), where)
    call["v"].requires_grad_()
    out = torch.empty_like(call["q"])
    with refused(RuntimeError, "v requires a gradient, but a call with out="):
        covey.varlen_attention(**call, out=out)
    with refused(RuntimeError, "V[0] requires a gradient, but a call with out="):
        covey.attention(*([call[name]] for name in "qkv"), out=[out])
    with torch.no_grad():
        assert not covey.varlen_attention(**call, out=out).requires_grad


def test_arrays_and_tensors_do_not_mix():
    call = sound_call()
    with refused(TypeError, "cu_k must be a numpy.ndarray like q, not Tensor"):
        covey.varlen_attention(**call | {name: call[name].numpy() for name in NAMES[:4]})


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES[1:])
def test_mixed_devices(name):
    with refused(ValueError, f"{name} is on cpu, but q is on cuda:0"):
        covey.varlen_attention(**sound_call("cuda") | {name: sound_call()[name]})


def shaped(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype)


@eager_and_traced
@each_form
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"sinks": shaped(2)}, ValueError, "sinks has shape [2], but "),
        ({"sinks": shaped(2, 4)}, ValueError, "sinks must be 1-D, [heads], not 2-D"),
        ({"sinks": shaped(4).int()}, TypeError, "sinks has dtype torch.int32"),
        ({"sinks": shaped(4).bool()}, TypeError, "sinks has dtype torch.bool"),
        ({"sinks": 1.0}, TypeError, "sinks must be a torch.Tensor, not float"),
        ({"alibi_slopes": shaped(2, 3)}, ValueError, "alibi_slopes has shape [2, 3], but "),
        ({"alibi_slopes": shaped(3, 4)}, ValueError, "[3, 4], but there are 2 sequences"),
        ({"alibi_slopes": shaped()}, ValueError, "or 2-D, [sequences, heads], not 0-D"),
        ({"alibi_slopes": shaped(4).requires_grad_()}, RuntimeError, "alibi_slopes requires a"),
        ({"dropout": None}, TypeError, "dropout must be a real number"),
        ({"dropout": shaped() / 2}, TypeError, "dropout must be a real number, not Tensor"),
    ],
)
def test_mistakes_in_the_scores(where, form, change, kind, message):
    with refused(kind, message):
        form(**moved(batch() | change, where))


@each_form
@pytest.mark.parametrize("dropout", [-0.1, 1, 1.5, math.nan])
def test_dropout_outside_its_range_draws_nothing(form, dropout):
    call = batch()
    state = torch.get_rng_state()
    with refused(ValueError, f"dropout is {dropout:g}; it must be at least 0 and below 1"):
        form(**call, dropout=dropout)
    assert torch.get_rng_state().equal(state)


@eager_and_traced
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (
            {"q": shaped(5, 4, 16)},
            ValueError,
            "q must be 4-D, [batch, tokens, heads, dim], not 3-D",
        ),
        ({"v": shaped(1, 2, 7, 2, 8)}, ValueError, "v must be 4-D"),
        (
            {"k": shaped(1, 7, 2, 16)},
            ValueError,
            "batch sizes differ: q has shape [2, 5, 4, 16] and",
        ),
        (
            {"heads_first": True},
            ValueError,
            "must divide the query heads: q has shape [2, 5, 4, 16]",
        ),
        ({"heads_first": None}, TypeError, "heads_first must be a bool"),
        ({"q": shaped(1).expand(2**30, 5, 4, 16)}, ValueError, "limit of 536870912 members"),
        ({"q": shaped(1).expand(2**20, 2**20, 4, 16)}, ValueError, "for batch times tokens times"),
        (
            {"bias": shaped(2, 5, 7)},
            ValueError,
            "[2, 5, 7], but must broadcast to [batch, heads, q",
        ),
        ({"bias": shaped(3, 1, 1, 7)}, ValueError, "keys], which is [2, 4, 5, 7]"),
        ({"bias": shaped(1, 2, 4, 5, 7)}, ValueError, "bias is 5-D"),
        (
            {"bias": shaped(5, 7).byte()},
            TypeError,
            "bias has dtype torch.uint8; covey takes bool, ",
        ),
        ({"bias": [shaped(5, 7)]}, TypeError, "bias must be a torch.Tensor, not list"),
        ({"key_mask": shaped(2, 7)}, TypeError, "key_mask has dtype torch.float32; it must be"),
        ({"key_mask": shaped(7).bool()}, ValueError, "key_mask must be 2-D"),
        ({"key_mask": shaped(2, 1).bool()}, ValueError, "[2, 1], but [batch, keys] is [2, 7]"),
    ],
)
def test_batched_mistakes(where, change, kind, message):
    with refused(kind, message):
        covey.batched_attention(**moved(batch() | change, where))


@eager_and_traced
def test_mistakes_in_a_list_of_biases(where):
    Q, K, V = (list(x) for x in batch(device=where).values())
    bias = torch.ones(5, 7, device=where)
    with refused(TypeError, "bias must be a list or tuple of tensors, not Tensor"):
        covey.attention(Q, K, V, bias=bias)
    with refused(ValueError, "bias has length 1, but Q has length 2"):
        covey.attention(Q, K, V, bias=[bias])
    with refused(
        ValueError, "bias[1] has shape [7, 5], but must broadcast to [heads, queries, keys]"
    ):
        covey.attention(Q, K, V, bias=[None, bias.T])
    with refused(TypeError, "bias[1] has dtype torch.float32, but an earlier bias has bool"):
        covey.attention(Q, K, V, bias=[bias > 0, bias])


def test_what_arrays_cannot_have():
    call = {name: x.numpy() for name, x in batch().items()}
    with refused(TypeError, "dropout draws from torch's generator"):
        covey.batched_attention(**call, dropout=0.1)
    with refused(TypeError, "key_mask has dtype float64; it must be bool"):
        covey.batched_attention(**call, key_mask=np.ones((2, 7)))
    with refused(TypeError, "bias has dtype int64; covey takes bool, "):
        covey.batched_attention(**call, bias=np.ones(7, np.int64))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bias", "key_mask", "sinks", "alibi_slopes"])
def test_scores_on_another_device(name):
    tensor = {"bias": shaped(7), "key_mask": shaped(2, 7).bool()}.get(name, shaped(4))
    with refused(ValueError, f"{name} is on cpu, but q is on cuda:0"):
        covey.batched_attention(**batch(device="cuda"), **{name: tensor})
