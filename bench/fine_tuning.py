"""Times a training step of whole expert models, with transformers' defaults and with covey.

Usage: python -m bench.fine_tuning [CASE ...] [--rounds N]
"""

from functools import partial
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor
from transformers import PreTrainedModel

import covey.hf
from bench.harness.command_line import read_cases_and_rounds
from bench.lora import HEADING, Outcome, outcomes_of, row_of
from bench.whole_models import MODELS, variants

# Two layers of Qwen3-30B-A3B, whose experts are the config's defaults, and of gpt-oss-20b.
SETTINGS: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"num_hidden_layers": 2, "head_dim": 128},
    "gpt_oss": MODELS["gpt_oss"],
}
BATCH = 4, 2048
# Rounding sends some tokens to other experts, and random weights magnify what that changes.
MOST_MEDIAN_ERROR = 0.25


class Case(NamedTuple):
    model: str
    rank: int | None  # Of adapters on the experts, with all else frozen. None trains every weight.


CASES = {
    "qwen3-full": Case("qwen3_moe", None),
    "qwen3-lora": Case("qwen3_moe", 16),
    "gpt-oss-full": Case("gpt_oss", None),
    "gpt-oss-lora": Case("gpt_oss", 16),
}


def _adapt(model: PreTrainedModel, rank: int) -> None:
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    torch.manual_seed(0)
    config = peft.LoraConfig(r=rank, target_modules=[], target_parameters=stacks)
    peft.inject_adapter_in_model(config, model)


def _step(model: PreTrainedModel, tokens: Tensor, incoming: Tensor) -> Tensor:
    states: Tensor = model(tokens, use_cache=False).last_hidden_state
    states.backward(incoming)  # type: ignore[no-untyped-call]
    model.zero_grad()
    return states.detach()


def measure(
    case: Case, settings: dict[str, Any], batch: tuple[int, int], rounds: int
) -> list[Outcome]:
    """covey's, and then the defaults', on the default device."""
    both = variants(case.model, settings)
    ours, theirs = both["covey"], both["default"]
    if case.rank is not None:
        _adapt(ours, case.rank)
        _adapt(theirs, case.rank)
        covey.hf.take_over_lora(ours)
    tokens = torch.randint(1, ours.config.vocab_size, batch)
    incoming = torch.randn(*batch, ours.config.hidden_size, dtype=ours.dtype)
    steps = [partial(_step, model.train(), tokens, incoming) for model in (ours, theirs)]
    found, expected = (step().float() for step in steps)
    error = ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
    if not error <= MOST_MEDIAN_ERROR:
        raise ArithmeticError(f"covey's median token is {error:.1%} off the default's")
    return outcomes_of(steps, ours.device, rounds)


def main() -> None:
    names, rounds = read_cases_and_rounds(__doc__, CASES, rounds=3)
    print(HEADING.format("default"))
    for name in names:
        with torch.device("cuda"):
            outcomes = measure(CASES[name], SETTINGS[CASES[name].model], BATCH, rounds)
        print(row_of(name, *outcomes), flush=True)


if __name__ == "__main__":
    main()
