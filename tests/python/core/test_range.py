"""Values near the end of a dtype's range, where plain torch still gets an answer."""

import pytest
import torch
import torch.nn.functional as F

import covey
from attention_checks import offsets
from attention_gradient_checks import as_leaves, packed_gradients
from experts_checks import new_layer, training_step


def eager_layer(layer):
    """As transformers computes it: each step is rounded to the dtype."""
    out = torch.zeros_like(layer.hidden)
    for e in range(len(layer.down)):
        tokens, places = (layer.top_k_index == e).nonzero(as_tuple=True)
        gate, up = F.linear(layer.hidden[tokens], layer.gate_up[e]).chunk(2, dim=1)
        y = F.linear(F.silu(gate) * up, layer.down[e])
        out = out.index_add(0, tokens, y * layer.top_k_weights[tokens, places, None])
    return out


def first_overflows(step):
    """For each of step(scale)'s results, the least power of two that leaves it not finite."""
    found = {}
    for power in range(20):
        for name, result in step(2.0**power).items():
            if not result.isfinite().all():
                found.setdefault(name, power)
    return found


def assert_overflows_no_sooner(step):
    ours = first_overflows(lambda scale: step(scale, lambda layer: layer.run()))
    eager = first_overflows(lambda scale: step(scale, eager_layer))
    assert min(eager.values()) > 0
    assert all(power >= eager.get(name, 20) for name, power in ours.items()), (ours, eager)


@pytest.fixture(params=[(3, 32, 16), (40, 32, 16), (300, 256, 192)], ids=str)
def layer(request, device):
    tokens, *sides = request.param
    return new_layer(tokens, 2, 4, *sides, dtype=torch.float16, device=device, biases=False)


def test_f16_experts_under_a_growing_loss_scale(layer):
    """Small routing weights keep eager code's d_out @ down far inside the range."""
    layer.top_k_weights.div_(64)
    layer.hidden.div_(8)
    layer.down.mul_(32)
    d_out = torch.randn_like(layer.hidden) / 4

    def step(scale, forward):
        return training_step(layer.trainable(), d_out * scale, forward)

    assert_overflows_no_sooner(step)


def test_f16_experts_with_growing_routing_weights(layer):
    """Eager code never multiplies them with the activation."""
    layer.hidden.mul_(8)
    layer.down.div_(1024)
    d_out = torch.randn_like(layer.hidden) / 4096

    def step(scale, forward):
        scaled = layer._replace(top_k_weights=layer.top_k_weights * scale)
        return training_step(scaled.trainable(), d_out, forward)

    assert_overflows_no_sooner(step)


def test_f16_experts_with_growing_tokens(layer):
    def step(scale, forward):
        return {"out": forward(layer._replace(hidden=layer.hidden * scale))}

    assert_overflows_no_sooner(step)


each_dim = pytest.mark.parametrize("dim", [64, 128, 256, 68])
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str
)


def attention_gradients(q, k, v, **options):
    cu_q, cu_k = (offsets([len(x)], device=q.device) for x in (q, k))
    return packed_gradients(torch.ones_like(q), None, q, k, v, cu_q, cu_k, **options)


@each_dim
@each_dtype
@pytest.mark.parametrize("softcap", [0.0, 1e9])
def test_weights_of_huge_equal_scores_stay_within_0_and_1(device, dtype, dim, softcap):
    """With one query and a d_out of ones, d_v holds the weights."""
    for value in (30, 100, 300, 1000, 3000, 10000, -3000):
        q = torch.full((1, 1, dim), abs(value), dtype=dtype, device=device)
        k = torch.full((4, 1, dim), value, dtype=dtype, device=device)
        d_q, d_k, d_v = attention_gradients(q, k, torch.ones_like(k), softcap=softcap)
        assert ((d_v > 0) & (d_v <= 1)).all(), (value, d_v[:, 0, 0])
        assert torch.cat([d_q, d_k]).isfinite().all(), value


@each_dim
@each_dtype
@pytest.mark.parametrize("tokens", [4, 200])
def test_a_huge_score_that_stands_alone_weighs_1(device, dtype, dim, tokens):
    assert_each_query_sees_itself(tokens, dim, dtype=dtype, device=device)


@pytest.mark.gpu
def test_huge_scores_where_d_q_is_summed_in_scratch():
    assert_each_query_sees_itself(3200, 128, dtype=torch.bfloat16, device="cuda")


def assert_each_query_sees_itself(tokens, dim, **where):
    q, v = torch.randn(tokens, 2, dim, **where) * 300, torch.randn(tokens, 2, dim, **where)
    d_q, d_k, d_v = attention_gradients(q, q, v)
    assert torch.cat([d_q, d_k]).isfinite().all()
    assert d_v.eq(1).all(), d_v.aminmax()


@each_dim
@each_dtype
def test_an_lse_below_the_scores_gives_weights_of_1(device, dtype, dim):
    """Another kernel's lse may be rounded otherwise."""
    q, k, v = as_leaves(torch.full((1, 1, dim), 300, dtype=dtype, device=device) for _ in range(3))
    cu = offsets([1], device=device)
    out, lse = covey.varlen_attention(q, k, v, cu, cu, return_lse=True)
    lse.data.sub_(5)
    assert torch.autograd.grad(out, v, torch.ones_like(out))[0].eq(1).all()
