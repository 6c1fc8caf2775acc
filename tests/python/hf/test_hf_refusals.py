"""What attn_implementation="covey" cannot express is an error."""

import subprocess
import sys

import pytest
import torch
import transformers
from torch.nn.attention.bias import causal_upper_left

from hf_checks import batch, build, refused, refused_without_waiting


def test_importing_covey_leaves_transformers_alone():
    script = "import sys, covey; covey.hf.register; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_mask_of_three_dimensions():
    with refused(r"this one is \[3, 12, 12\]"):
        build("Llama")(**batch(None), attention_mask=torch.ones(3, 12, 12))


@pytest.mark.parametrize("name", ["indices", "block_indices", "head_mask", "cache"])
def test_what_the_kernels_lack(name):
    layer, states = build("Llama").model.layers[0].self_attn, [torch.randn(1, 2, 5, 16)] * 3
    with refused(f"cannot express {name}"):
        transformers.AttentionInterface()["covey"](layer, *states, None, **{name: torch.zeros(1)})


def test_a_causal_layer_with_no_mask_and_more_keys_than_queries():
    layer, states = build("Llama").model.layers[0].self_attn, torch.randn(1, 2, 5, 16)
    with refused("queries and keys differ"):
        transformers.AttentionInterface()["covey"](layer, states[:, :, :3], states, states, None)


def test_output_attentions():
    with refused('output_attentions asks for; use attn_implementation="eager"'):
        build("Llama")(**batch(None), output_attentions=True)
    model = build("Llama", attention="eager", output_attentions=True)
    model.set_attn_implementation("covey")
    with refused("output_attentions"):
        model(**batch(None))


def test_offsets_with_padding_or_on_one_side():
    model, offsets = build("Llama"), torch.tensor([0, 12, 24, 36])
    with refused("cannot combine"):
        model(**batch("left"), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    with refused("cannot combine"):
        model(**batch(None), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, past_key_values=cache)
    with pytest.raises(ValueError, match="together"):
        model(**batch(None), cu_seq_lens_q=offsets)


@pytest.mark.parametrize("offsets", [[0, 5, 12], [2, 12, 24, 36]])
def test_offsets_that_leave_tokens_out(device, offsets):
    model = build("Llama", device, num_hidden_layers=1)
    offsets = torch.tensor(offsets, device=device)
    with refused_without_waiting(device, "cu_seq_lens_q must run from 0", ValueError):
        model(**batch(None, device), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


def test_a_mask_of_another_length():
    with pytest.raises(ValueError, match=r"\[12, 9\], but the layer has \[12, 12\]"):
        build("Bert")(**batch(None), attention_mask=torch.ones(3, 9))


@pytest.mark.parametrize(
    ("mask", "kind", "message"),
    [
        (torch.ones(3, 1, 12, 12).long(), TypeError, "4-D attention_mask must hold booleans"),
        (torch.ones(3, 1, 12, 9), ValueError, r"attention_mask has shape \[3, 1, 12, 9\]"),
        (torch.ones(2, 1, 12, 12), ValueError, r"attention_mask has shape \[2, 1, 12, 12\]"),
        (torch.ones(4, 12), ValueError, "attention_mask has 4 rows, but the batch has 3"),
    ],
)
def test_a_wrong_mask_is_called_attention_mask(mask, kind, message):
    with pytest.raises(kind, match=message):
        build("Llama")(**batch(None), attention_mask=mask)


def test_torchs_causal_bias_is_not_read_as_values():
    model, mask = build("Llama"), causal_upper_left(12, 12)
    with refused("takes an attention_mask of"):
        model(**batch(None), attention_mask=mask)
    with pytest.raises(TypeError, match="attention_mask is a CausalBias"):
        model(**batch(None), attention_mask=mask[None])
