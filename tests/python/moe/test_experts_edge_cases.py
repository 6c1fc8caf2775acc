"""Empty sides, lopsided routing, skipped choices, and NaNs that must stay where they are."""

import math

import pytest
import torch

import covey
from experts_checks import (
    assert_layer,
    assert_same_bits,
    new_layer,
    poisoned_memory,
    training_step,
)
from launch_checks import capture


@pytest.fixture(params=[3, 40, 600], ids="{} tokens".format)
def layer(request, device):
    """One for each of a GPU's paths: a few tokens, separate steps, and a fused activation."""
    sides = (512, 200) if request.param == 600 and device == "cuda" else (32, 16)
    return new_layer(request.param, 2, 4, *sides, dtype=torch.bfloat16, device=device)


def all_results(layer, d_out):
    with poisoned_memory():
        return {"whole": layer.run(), **training_step(layer.trainable(), d_out)}


@pytest.mark.parametrize("side", ["tokens", "top_k", "experts", "hidden_size", "width"])
def test_an_empty_side(device, side):
    for tokens in (2, 9):
        assert_layer(new_layer(**{"tokens": tokens, side: 0}, dtype=torch.float16, device=device))


def test_every_choice_is_one_expert(layer):
    layer.top_k_index.fill_(2)
    assert_layer(layer)


@pytest.mark.parametrize("no_expert", [-1, 4])
def test_every_choice_is_skipped(layer, no_expert):
    layer.top_k_index.fill_(no_expert)
    for name, result in all_results(layer, torch.randn_like(layer.hidden)).items():
        assert not result.any(), name


def test_both_indices_of_no_expert_with_nan_weights(layer):
    layer.top_k_index[0] = torch.tensor([4, -1])
    layer.top_k_index[1::2, 0] = -1
    layer.top_k_weights[layer.top_k_index % 5 == 4] = math.nan
    layer.hidden[0] = math.nan
    assert_layer(layer)
    covey.check_errors()


def test_idle_experts_with_nan_weights(layer):
    layer.top_k_index.bitwise_or_(1)
    for stack in (layer.gate_up, layer.down, layer.gate_up_bias, layer.down_bias):
        stack[::2] = math.nan
    assert_layer(layer)


def test_a_nan_token_reaches_only_its_own_expert(layer):
    layer.top_k_index[1] = 2
    d_out = torch.randn_like(layer.hidden)
    clean = all_results(layer, d_out)
    layer.hidden[1] = d_out[1] = math.nan
    for name, result in all_results(layer, d_out).items():
        spoilt = 2 if name.startswith(("gate_up", "down")) else 1
        assert result[spoilt].isnan().all(), name
        result[spoilt] = clean[name][spoilt]
        assert result.equal(clean[name]), name


@pytest.mark.parametrize("bad", [5, -2, 2**32 + 1, 2**32 - 1, 2**63 - 1])
def test_a_bad_index(layer, bad):
    if layer.hidden.is_cpu:
        layer.top_k_index[2, 1] = bad
        for each in (layer, layer.trainable()):
            with pytest.raises(ValueError, match=f"choice 5 .* index {bad};"):
                each.run()
        return
    # In a graph, no call between the steps can raise.
    d_out, trained = torch.randn_like(layer.hidden), layer.trainable()
    graph, results = capture(lambda: {"whole": layer.run(), **training_step(trained, d_out)})
    graph.replay()
    clean = {name: result.clone() for name, result in results.items()}
    layer.top_k_index[2, 1] = bad
    graph.replay()
    with pytest.raises(ValueError, match="choice 5 of an earlier expert layer"):
        covey.check_errors()
    covey.check_errors()
    for name in ("whole", "out"):
        out = results.pop(name)
        assert out[2].isnan().all(), name
        out[2] = clean[name][2]
        assert out.equal(clean[name]), name
    for name, gradient in results.items():
        assert gradient.isnan().all(), name


def test_inputs_stay_as_they_were(layer):
    before = [x.clone() for x in layer[:7]]
    all_results(layer, torch.randn_like(layer.hidden))
    assert_same_bits(list(layer[:7]), before)
