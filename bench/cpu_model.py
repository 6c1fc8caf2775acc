"""Times a small transformers expert model in bf16 on the CPU, with its defaults and with covey.

Usage: python -m bench.cpu_model [--threads N] [--rounds N]
"""

import argparse
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from statistics import median

import torch
from torch import Tensor
from transformers import AutoModel, PreTrainedModel, Qwen3MoeConfig

import covey
from bench.harness.timing import take_cpu_turns

SIZES = {
    "vocab_size": 1000,
    "num_hidden_layers": 2,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "moe_intermediate_size": 384,
    "num_experts": 32,
    "num_experts_per_tok": 4,
}
BATCHES = ((1, 1), (16, 1), (1, 128), (2, 512))  # Rows by tokens.
# Of a token's hidden state. The median is taken, since rounding sends a few to other experts.
MOST_DIFFERENCE = 0.03


def models(sizes: dict[str, int]) -> dict[str, PreTrainedModel]:
    """The same random weights under both implementations."""
    covey.hf.register()
    torch.manual_seed(0)
    config = Qwen3MoeConfig.from_dict(sizes)
    default = AutoModel.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]
    with_covey = deepcopy(default)
    with_covey.set_attn_implementation("covey")
    with_covey.set_experts_implementation("covey")
    return {"default": default, "covey": with_covey}


@torch.no_grad()
def _hidden_states(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    states: Tensor = model(tokens, use_cache=False).last_hidden_state
    return states


def times_us(both: dict[str, PreTrainedModel], tokens: Tensor, rounds: int) -> dict[str, float]:
    calls: dict[str, Callable[[], Tensor]] = {
        name: partial(_hidden_states, model, tokens) for name, model in both.items()
    }
    expected, got = calls["default"]().float(), calls["covey"]().float()
    difference = float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).median())
    if not difference <= MOST_DIFFERENCE:
        raise ArithmeticError(f"the models' results differ by {difference:.3g} of their size")
    return {name: median(times) for name, times in take_cpu_turns(calls, rounds).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=15)
    asked = parser.parse_args()
    torch.set_num_threads(asked.threads)
    both = models(SIZES)
    print("| batch | threads | default (µs) | covey (µs) | speed-up |\n|---|--:|--:|--:|--:|")
    for batch in BATCHES:
        times = times_us(both, torch.randint(SIZES["vocab_size"], batch), asked.rounds)
        print(
            f"| {batch[0]} by {batch[1]} | {asked.threads} | {times['default']:.0f} "
            f"| {times['covey']:.0f} | {times['default'] / times['covey']:.2f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
