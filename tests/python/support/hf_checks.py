"""Small random transformers models, and comparisons with their eager attention."""

import contextlib
import copy

import pytest
import torch
import transformers

import covey

VOCABULARY = 97
ENCODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,  # With the usual 0.02, attention is nearly uniform.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 16}
SETTINGS = {
    "Llama": DECODER,
    "Mistral": DECODER | {"sliding_window": 5},
    # Its layers take turns at a window, and its scale is not the default.
    "Gemma2": DECODER
    | {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    # It has sinks, and a window in its first layer.
    "GptOss": DECODER
    | {
        "sliding_window": 5,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "experts_implementation": "eager",
    },
    "Llama4": DECODER | {"attention_chunk_size": 5, "moe_layers": [], "intermediate_size_mlp": 64},
    "Bert": ENCODER,
    "ModernBert": ENCODER | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
}
EXPERT_FAMILIES = {
    "Qwen3Moe": {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24},
    "Mixtral": {"num_local_experts": 4},
    # A gate function of its own, on interleaved and transposed weights with biases.
    "GptOss": {"num_local_experts": 5, "num_experts_per_tok": 2},
    # No gate, and an activation that covey has no name for.
    "NemotronH": {
        "layers_block_type": ["full_attention", "moe"],
        "moe_intermediate_size": 24,
        "moe_shared_expert_intermediate_size": 24,
    },
}
PADDINGS = {
    "left": ["111111111111", "000001111111", "000000000001"],
    "right": ["111111111111", "111111100000", "100000000000"],
    "both": ["001111111100", "000000000000", "011111111111"],
    "gaps": ["110011110111", "011111100011", "101010101011"],
}


def build(family, device="cpu", attention="covey", **changes):
    covey.hf.register()
    settings = SETTINGS.get(family, DECODER) | changes
    kind = "Llama4TextConfig" if family == "Llama4" else f"{family}Config"
    config = getattr(transformers, kind)(**settings, attn_implementation=attention)
    head = "ForMaskedLM" if "Bert" in family else "ForCausalLM"
    return getattr(transformers, family + head)(config).to(device).eval()


def eager_twin(model, attention="eager"):
    twin = copy.deepcopy(model)
    twin.set_attn_implementation(attention)
    return twin


def twins(family, device="cpu", **changes):
    model = build(family, device, "eager", **EXPERT_FAMILIES[family] | changes)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.3)  # They start as zeros.
    eager = copy.deepcopy(model)
    model.set_experts_implementation("covey")
    eager.set_experts_implementation("eager")
    assert model.get_experts_implementation() == {"": "covey"}
    return model, eager


def batch(padding, device="cpu"):
    inputs = {"input_ids": torch.randint(3, VOCABULARY, (3, 12), device=device)}
    if padding:
        rows = [list(map(int, row)) for row in PADDINGS[padding]]
        inputs["attention_mask"] = torch.tensor(rows, device=device)
    return inputs


def outcome(model, real=None, **inputs):
    """The real tokens' logits, a loss over them, and its gradients."""
    logits = model(**inputs).logits
    logits = logits.flatten(0, 1) if real is None else logits[real.bool()]
    targets = torch.arange(len(logits), device=logits.device) % VOCABULARY
    loss = torch.nn.functional.cross_entropy(logits.float(), targets)
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(loss, parameters)
    return {"logits": logits, "loss": loss} | dict(zip(names, gradients, strict=True))


def assert_same(ours, eager):
    """Allows for float32's rounding through two layers."""
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=2e-5)


def refused(cause):
    return pytest.raises(NotImplementedError, match=cause)


@contextlib.contextmanager
def reported_as_bad_offsets():
    """How a refusal arrives where the host cannot read, or does not wait."""
    with pytest.raises(ValueError, match="cu_q"):  # noqa: PT012
        try:
            yield
        finally:
            if torch.cuda.is_initialized():
                covey.check_errors()


def refused_without_waiting(device, cause, error=NotImplementedError):
    return pytest.raises(error, match=cause) if device == "cpu" else reported_as_bad_offsets()
