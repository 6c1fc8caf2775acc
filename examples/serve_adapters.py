"""Serves several PEFT adapters in one batch, each request with its own or with none.

It makes a small Llama and three adapters that differ in rank, scale and layers. Each adapted linear
layer then calls covey.lora once, and the results are checked against PEFT's own mixed batch.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import peft
import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig

import covey

CONFIG = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
)
ADAPTERS: dict[str, dict[str, Any]] = {
    "law": {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]},
    "code": {"r": 16, "lora_alpha": 16, "target_modules": "all-linear"},
    "poems": {"r": 4, "lora_alpha": 32, "target_modules": ["up_proj", "down_proj"]},
}
NO_ADAPTER = "__base__"  # As PEFT spells it.


class Requests:
    """Which adapter each request of the batch gets. All layers share it."""

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self.names, self.device = list(names), device

    def choose(self, names: Sequence[str]) -> None:
        places = [-1 if name == NO_ADAPTER else self.names.index(name) for name in names]
        self.index = torch.tensor(places, dtype=torch.int32, device=self.device)


class ServedLinear(nn.Module):
    """Stacks a layer's adapters. Zeros fill a lower rank, and each scale is folded into its b."""

    def __init__(self, layer: Any, requests: Requests) -> None:
        super().__init__()
        self.base, self.requests = layer.base_layer, requests
        count, rank = len(requests.names), max(layer.r.values())
        self.a = nn.Buffer(self.base.weight.new_zeros(count, rank, layer.in_features))
        self.b = nn.Buffer(self.base.weight.new_zeros(count, layer.out_features, rank))
        for name, own_rank in layer.r.items():
            if name in layer.lora_variant or layer.lora_bias[name]:
                raise ValueError(f"the adapter {name} is not plain LoRA")
            at = requests.names.index(name)
            self.a[at, :own_rank] = layer.lora_A[name].weight.detach()
            self.b[at, :, :own_rank] = layer.lora_B[name].weight.detach() * layer.scaling[name]

    def forward(self, x: Tensor) -> Tensor:
        """`x` is [requests, tokens, features]."""
        index = self.requests.index[:, None].expand(x.shape[:2]).flatten()
        rows = x.flatten(0, 1)
        out = covey.lora(rows, index, self.a, self.b, out=self.base(rows))
        return out.view(*x.shape[:2], -1)


def serve(adapted: Any) -> tuple[Any, Requests]:
    """The model inside a PeftModel, with covey's layers in place of PEFT's."""
    model, requests = adapted.get_base_model(), Requests(adapted.peft_config, adapted.device)
    for name, layer in list(model.named_modules()):
        if type(layer) is lora.Linear:
            model.set_submodule(name, ServedLinear(layer, requests))
        elif isinstance(layer, lora.LoraLayer | peft.utils.other.AuxiliaryTrainingWrapper):
            raise ValueError(f"{name} is adapted, but not by LoRA on a linear layer")
    return model, requests


def new_adapted_model(device: str) -> Any:
    """With real adapters, call PeftModel.from_pretrained and then load_adapter for the others."""
    model = AutoModelForCausalLM.from_config(CONFIG).to(device)  # type: ignore[no-untyped-call]
    for name, options in ADAPTERS.items():
        config = peft.LoraConfig(**options, init_lora_weights=False)
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, config)
        else:
            model = peft.get_peft_model(model, config, adapter_name=name)
    return model.eval()


@torch.no_grad()
def generate_both_ways(names: list[str], device: str) -> tuple[Tensor, Tensor]:
    """The tokens that covey and PEFT generate, where every request has the same prompt."""
    torch.manual_seed(0)
    adapted = new_adapted_model(device)
    prompts = torch.randint(3, CONFIG.vocab_size, (12,), device=device).expand(len(names), -1)
    options = {"attention_mask": torch.ones_like(prompts), "max_new_tokens": 8, "pad_token_id": 0}
    expected = adapted.generate(prompts, adapter_names=names, **options)
    model, requests = serve(adapted)
    requests.choose(names)
    return model.generate(prompts, **options)[:, 12:], expected[:, 12:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    names = ["code", "law", NO_ADAPTER, "poems", "law"]
    found, expected = generate_both_ways(names, parser.parse_args().device)
    for name, ours, theirs in zip(names, found.tolist(), expected.tolist(), strict=True):
        print(f"{name:10}{ours}, {'as' if ours == theirs else 'NOT as'} in PEFT")


if __name__ == "__main__":
    main()
