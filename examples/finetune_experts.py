"""Fine-tunes a small expert model with PEFT's LoRA, whose adapters covey applies unmerged.

The model first learns to count up. Its weights are then frozen, and adapters on its experts alone
teach it to count down. Last, transformers' own code loads those adapters, without covey.
"""

import argparse
import copy
import tempfile
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import covey.hf

NUMBERS, UP, DOWN = 32, 1, -1
CONFIG = Qwen3MoeConfig(
    vocab_size=NUMBERS,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    moe_intermediate_size=32,
    num_experts=8,
    num_experts_per_tok=2,
)


def counts_from(starts: Tensor, step: int) -> Tensor:
    return (starts[:, None] + step * torch.arange(8, device=starts.device)) % NUMBERS


def train(model: Any, step: int, rounds: int) -> None:
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-2)
    for _ in range(rounds):
        tokens = counts_from(torch.randint(NUMBERS, (16,), device=model.device), step)
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()


@torch.no_grad()
def accuracies(model: Any) -> list[float]:
    """The shares of the next numbers that it gets right, counting up and counting down."""
    starts = torch.arange(NUMBERS, device=model.device)
    runs = [counts_from(starts, step) for step in (UP, DOWN)]
    return [(model(x).logits[:, :-1].argmax(-1) == x[:, 1:]).float().mean().item() for x in runs]


def fine_tune(rounds: int, device: str) -> dict[str, list[float]]:
    torch.manual_seed(0)
    covey.hf.register()
    base = AutoModelForCausalLM.from_config(CONFIG, experts_implementation="covey").to(device)  # type: ignore[no-untyped-call]
    train(base, UP, rounds)
    found, plain = {"trained": accuracies(base)}, copy.deepcopy(base)

    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=8, target_modules=[], target_parameters=stacks)
    )
    covey.hf.take_over_lora(model)
    train(model, DOWN, 2 * rounds)
    found["fine-tuned"] = accuracies(model)
    with model.disable_adapter():
        found["adapters disabled"] = accuracies(model)

    plain.set_experts_implementation("eager")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, save_embedding_layers=False)
        found["loaded without covey"] = accuracies(peft.PeftModel.from_pretrained(plain, folder))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    for title, (up, down) in fine_tune(arguments.steps, arguments.device).items():
        print(f"{title:22}counts up {up:4.0%} right, and down {down:4.0%}")


if __name__ == "__main__":
    main()
