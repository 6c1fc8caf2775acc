"""Attention's dropout, and torch's generator."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import covey
from launch_checks import capture
from score_checks import (
    assert_as_exact,
    assert_trains_like_plain_torch,
    batch,
    batched,
    each_form,
    kept_weights,
    plain_batch,
    random_incoming,
    results_and_gradients,
    with_leaves,
)
from training_checks import assert_same


@each_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_both_passes_drop_the_same_weights_in_every_form(device, form, dtype):
    call = batch(3, (70, 131), dims=(64, 64), dtype=dtype, device=device)
    assert_trains_like_plain_torch(form, call | {"dropout": 0.25, "causal": True})


@pytest.mark.parametrize("chance", [0.1, 0.9])
def test_the_share_that_is_dropped(device, chance):
    call = batch(4, (128, 128), device=device)
    kept = kept_weights(call["q"], call["k"], chance, seed=1)
    deviation = (chance * (1 - chance) / kept.numel()) ** 0.5
    assert abs(kept.double().mean().item() - (1 - chance)) < 5 * deviation
    assert len(kept.flatten(0, 1).flatten(1).byte().unique(dim=0)) == 16


@each_form
def test_it_follows_the_seed_and_differs_between_calls(device, form):
    call = batch(device=device) | {"dropout": 0.5}

    def two_calls(seed):
        torch.manual_seed(seed)
        return form(**call)[0], form(**call)[0]

    first, second = two_calls(1)
    assert_same(two_calls(1), (first, second))
    assert not first.equal(second)
    assert not first.equal(two_calls(2)[0])


@each_form
def test_without_dropout_nothing_is_drawn(form):
    call = with_leaves(batch() | {"sinks": torch.randn(4)})
    state = torch.get_rng_state()
    form(**call, dropout=0)[0].sum().backward()
    assert_same(torch.get_rng_state(), state)


@each_form
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_it(device, form, reentrant):
    def attend(q, k, v):
        return form(q, k, v, dropout=0.5, deterministic=True)[0]

    def gradients(function):
        torch.manual_seed(1)
        inputs = with_leaves(batch(device=device)).values()
        function(*inputs).square().sum().backward()
        return [x.grad for x in inputs]

    recomputed = gradients(lambda *inputs: checkpoint(attend, *inputs, use_reentrant=reentrant))
    assert_same(recomputed, gradients(attend))


def test_no_mask_is_saved():
    call = with_leaves(batch(1, (64, 64), (1, 1), (2, 2)))
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        batched(**call, dropout=0.5)
    assert sorted(sizes) == [1, 64, 128, 128, 128, 128]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_each_replay_of_a_graph_drops_other_weights(dtype):
    """v is the identity, so that out shows the weights that were kept."""
    call = batch(2, (70, 64), (4, 4), (64, 64), dtype=dtype, device="cuda") | {"dropout": 0.5}
    call["v"].copy_(torch.eye(64)[:, None])
    call["q"] /= 4
    incoming = random_incoming(**call)

    def step():
        return results_and_gradients(batched, with_leaves(call), incoming)

    step()
    graph, found = capture(step)
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(found["out"].transpose(1, 2) != 0)
        plain, exact = (
            results_and_gradients(plain_batch, with_leaves(call, x) | {"kept": masks[-1]}, incoming)
            for x in (dtype, torch.float64)
        )
        assert_as_exact(found, plain, exact, dtype)
    assert 0.4 < masks[0].eq(masks[1]).float().mean() < 0.6


@pytest.mark.gpu
def test_no_two_heads_share_a_mask_past_2_to_the_32_scores():
    q = torch.zeros(2, 2**14, 18, 64, dtype=torch.float16, device="cuda")
    v = torch.randn(1, 2**14, 1, 64, dtype=torch.float16, device="cuda").expand(2, -1, -1, -1)
    out = covey.batched_attention(q, v, v, dropout=0.5)
    assert len(out[:, [0, -1]].flatten(0, 2).unique(dim=0)) == 2 * 2 * 18
