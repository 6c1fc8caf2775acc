"""Judges real checkpoints, which it downloads."""

from typing import Any

import torch
import transformers

from .compare import Verdict
from .inputs import SHORT, TOKENS
from .sweep import judge_model

CHECKPOINTS = {
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "openai-community/gpt2": "AutoModelForCausalLM",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
}
SENTENCES = [
    "A storm will bring heavy showers to the coast tonight, and the wet weather may last all week.",
    "A broken signal outside the station delayed every rail service this morning and afternoon.",
]


def judge_checkpoint(name: str, device: str) -> Verdict:
    def load(attention: str) -> Any:
        kind = getattr(transformers, CHECKPOINTS[name])
        return kind.from_pretrained(name, attn_implementation=attention, dtype=torch.float32)

    eager = load("eager")
    torch.manual_seed(0)
    if eager.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokens = torch.tensor([row[:TOKENS] for row in tokenizer(SENTENCES)["input_ids"]])
        real = torch.arange(TOKENS) < torch.tensor([[TOKENS], [SHORT]])
        inputs = {"input_ids": tokens, "attention_mask": real.long()}
        if eager.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = tokens[:, :7]
    return judge_model(lambda: load("covey"), eager, inputs, device)
