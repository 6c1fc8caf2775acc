"""What attn_implementation="covey" cannot express is an error."""

import subprocess
import sys

import pytest
import torch
import transformers
from transformers import masking_utils

import covey
from hf_checks import VOCABULARY, batch, build


def refused(cause):
    return pytest.raises(NotImplementedError, match=cause)


def test_importing_covey_leaves_transformers_alone():
    script = "import sys, covey; covey.hf.register; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("shape", [(3, 1, 12, 12), (3, 12, 12)])
def test_a_mask_for_each_query(device, shape):
    with refused(f"{len(shape)}-D attention_mask"):
        build("Llama", device)(**batch(None, device), attention_mask=torch.ones(shape).to(device))


def test_dropout_in_training_only(device):
    model, inputs = build("Llama", device, attention_dropout=0.25), batch("left", device)
    assert model(**inputs).logits.isfinite().all()
    with refused(r"dropout.*0\.25"):
        model.train()(**inputs)


def test_a_window_over_gaps(device):
    with refused("padding between"):
        build("Mistral", device)(**batch("gaps", device))


def test_output_attentions():
    with refused("output_attentions"):
        build("Llama")(**batch(None), output_attentions=True)
    model = build("Llama", attention="eager", output_attentions=True)
    model.set_attn_implementation("covey")
    with refused("output_attentions"):
        model(**batch(None))


def test_attention_sinks():
    with refused("attention sinks"):
        build("GptOss", num_local_experts=2, num_experts_per_tok=1)(**batch(None))


def test_position_bias():
    covey.hf.register()
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, attn_implementation="covey", **sizes)
    with refused("position_bias"):
        transformers.T5EncoderModel(config).eval()(**batch("right"))


def test_a_model_with_attention_code_of_its_own():
    with refused("computes with its attention mask"):
        build("Bloom")(**batch("left"))


def every_other_key(batch_index, head, query, key):
    return key % 2 == 0


@pytest.mark.parametrize(
    ("create", "options", "cause"),
    [
        ("create_chunked_causal_mask", {}, "chunked_overlay"),
        ("create_causal_mask", {"and_mask_function": every_other_key}, "every_other_key"),
        ("create_causal_mask", {"or_mask_function": every_other_key}, "or_mask"),
        ("create_causal_mask", {"block_sequence_ids": torch.zeros(1, 12)}, "or_mask"),
    ],
)
def test_other_mask_functions(create, options, cause):
    config = build("Llama", attention_chunk_size=4).config
    with refused(cause):
        getattr(masking_utils, create)(config, torch.zeros(1, 12, 64), None, None, **options)


def test_offsets_with_padding_or_on_one_side():
    model, offsets = build("Llama"), torch.tensor([0, 12, 24, 36])
    with refused("cannot combine"):
        model(**batch("left"), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    with pytest.raises(ValueError, match="together"):
        model(**batch(None), cu_seq_lens_q=offsets)


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_packed_position_ids_with_more_keys_than_queries(device, static):
    model, tokens = build("Llama", device), batch(None, device)["input_ids"]
    if static:
        cache = transformers.StaticCache(model.config, max_cache_len=16)
    else:
        cache = model(tokens).past_key_values
    positions = torch.arange(12, device=device)[None] % 5
    with refused("several sequences in a row"):
        model(tokens, position_ids=positions, past_key_values=cache)


def test_a_mask_of_another_length():
    with pytest.raises(ValueError, match=r"\[3, 9\], but the layer has \[3, 12\]"):
        build("Bert")(**batch(None), attention_mask=torch.ones(3, 9))
