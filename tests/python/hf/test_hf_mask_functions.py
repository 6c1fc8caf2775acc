"""Whatever a mask function does, covey gives what sdpa gives with it."""

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import masking_utils

from hf_checks import assert_same, batch, build, refused

TOKENS = 12


def attend(implementation, device, create, padding=None, settings=None, **options):
    model = build("Llama", device, implementation, num_hidden_layers=1, **settings or {})
    embeddings = torch.zeros(2, TOKENS, 64, device=device)
    torch.manual_seed(1)
    states = [torch.randn(2, n, TOKENS, 16, device=device) for n in (4, 2, 2)]
    layer = model.model.layers[0].self_attn
    layer.is_causal = "causal" in create  # sdpa asks the layer, if it has skipped the mask.

    def forward(position_ids=None):
        mask = getattr(masking_utils, create)(model.config, embeddings, padding, None, **options)
        return transformers.AttentionInterface()[implementation](layer, *states, mask)[0]

    model.forward = forward
    return model(position_ids=options.get("position_ids"))


def compare(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        assert_same(*(attend(each, *arguments, **options) for each in ("covey", "sdpa")))


def with_gaps(device):
    return batch("gaps", device)["attention_mask"][:2]


def blocks(device, *tokens):
    ids = torch.full((2, TOKENS), -1, device=device)
    ids[1, list(tokens)] = 0
    return ids


@pytest.mark.parametrize("size", [1, 3, 40])
@pytest.mark.parametrize(
    "create", ["create_sliding_window_causal_mask", "create_bidirectional_sliding_window_mask"]
)
def test_windows_with_packed_positions(device, create, size):
    positions = torch.arange(TOKENS, device=device) % torch.tensor([[5], [9]], device=device)
    compare(device, create, settings={"sliding_window": size}, position_ids=positions)


@pytest.mark.parametrize("create", ["create_causal_mask", "create_bidirectional_mask"])
def test_a_function_that_only_packs(device, create):
    ids = torch.arange(TOKENS, device=device) // torch.tensor([[5], [9]], device=device)
    compare(device, create, and_mask_function=lambda row, _, q, k: ids[row, q] == ids[row, k])


def test_blocks_that_hold_no_token(device):
    compare(device, "create_causal_mask", block_sequence_ids=blocks(device))


@pytest.mark.parametrize(("masked", "packed"), [(False, False), (True, False), (False, True)])
def test_a_block(device, masked, packed):
    padding = torch.ones(2, TOKENS, device=device) if masked else None
    options = {"block_sequence_ids": blocks(device, 6, 7)}
    if packed:
        options["position_ids"] = torch.arange(TOKENS, device=device)[None] % 9
    compare(device, "create_causal_mask", padding, **options)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"and_mask_function": lambda row, _, q, k: k % 2 == 0},
        {"and_mask_function": lambda row, _, q, k: (row != 1) | (q != 9) | (k != 4)},
        {"or_mask_function": lambda row, _, q, k: (q == 2) & (k == 7)},
    ],
)
def test_any_other_function(device, options, masked):
    compare(device, "create_causal_mask", with_gaps(device) if masked else None, **options)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("create", "settings"),
    [
        ("create_chunked_causal_mask", {"attention_chunk_size": 4}),
        ("create_chunked_causal_mask", {"attention_chunk_size": 4, "sliding_window": 4}),
        ("create_sliding_window_causal_mask", {"attention_chunk_size": 4, "sliding_window": 4}),
        ("create_sliding_window_causal_mask", {"sliding_window": 0}),
        ("create_bidirectional_sliding_window_mask", {"sliding_window": 0}),
    ],
)
def test_other_local_masks(device, create, settings, masked):
    compare(device, create, with_gaps(device) if masked else None, settings=settings)


def test_a_layer_with_no_mask_has_no_window():
    """DiffusionGemma's decoder names one, and must see every key."""
    layer, states = build("Llama").model.layers[0].self_attn, [torch.randn(1, 2, 5, 16)] * 3
    attend = transformers.AttentionInterface()["covey"]
    out, _ = attend(layer, *states, None, is_causal=False, sliding_window=2)
    assert_same(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(*states))


def test_a_sink_for_each_query(device):
    """With n equal scores of 0 and values of 1, a sink s leaves n / (n + exp(s))."""
    layer = build("Llama").model.layers[0].self_attn
    zeros, seen = torch.zeros(1, 2, 5, 16, device=device), torch.arange(1, 6, device=device)
    sinks = torch.randn(1, 2, 5, 1, device=device, requires_grad=True)
    attend = transformers.AttentionInterface()["covey"]
    out = attend(layer, zeros, zeros, zeros + 1, None, sinks=sinks)[0].transpose(1, 2)
    expected = (seen[:, None] / (seen[:, None] + sinks.exp())).expand_as(out)
    assert_same(*([x, *torch.autograd.grad(x.sum(), sinks)] for x in (out, expected)))


def test_an_unknown_argument_of_the_mask_hook_is_refused():
    model, sizes = build("Llama"), {"batch_size": 1, "q_length": 2, "kv_length": 2}
    make = transformers.AttentionMaskInterface()["covey"]
    mask = make(mask_function=masking_utils.causal_mask_function, stride=2, **sizes)
    with refused("mask argument stride"):
        model(torch.tensor([[5, 6]]), mask)
