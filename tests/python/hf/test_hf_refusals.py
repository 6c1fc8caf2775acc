"""What attn_implementation="covey" cannot express is an error."""

import subprocess
import sys

import pytest
import torch
import transformers

import covey
from hf_checks import (
    VOCABULARY,
    batch,
    build,
    refused,
    refused_without_waiting,
    reported_as_bad_offsets,
)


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


@pytest.mark.usefixtures("_compile_afresh")
def test_a_window_over_gaps_in_compiled_code(device):
    model = build("Mistral", device, num_hidden_layers=1).train()
    model.compile(backend="eager", fullgraph=True)
    with reported_as_bad_offsets():
        model(**batch("gaps", device))


def test_a_causal_layer_with_no_mask_and_more_keys_than_queries():
    layer, states = build("Llama").model.layers[0].self_attn, torch.randn(1, 2, 5, 16)
    with refused("queries and keys differ"):
        transformers.AttentionInterface()["covey"](layer, states[:, :, :3], states, states, None)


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
    with pytest.raises(ValueError, match=r"\[3, 9\], but the layer has \[3, 12\]"):
        build("Bert")(**batch(None), attention_mask=torch.ones(3, 9))
