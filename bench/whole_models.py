"""Times whole transformers models in bf16, with their defaults and with covey.

Usage: python -m bench.whole_models [CASE ...] [--rounds N]
"""

import statistics
import sys
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, DynamicCache, PreTrainedModel

import covey
from bench.harness.command_line import read_cases_and_rounds, verdict_on
from bench.harness.timing import Job, take_turns

# Each model's changes to its config's defaults, which are BERT-base's and gpt-oss-120b's.
MODELS: dict[str, dict[str, Any]] = {
    "bert": {},
    "llama": {
        "num_hidden_layers": 2,
        "vocab_size": 128_256,
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 16_384,
    },
    "gpt_oss": {"num_hidden_layers": 2, "num_local_experts": 32},
}
TIMES_DEFAULTS_ERROR = 1.5


class Case(NamedTuple):
    model: str
    work: Literal["infer", "padded", "train", "decode"]
    batch: int
    length: int
    bar: float

    @property
    def name(self) -> str:
        return f"{self.model.replace('_', '-')}-{self.work}-{self.batch}x{self.length}"


CASES = [
    Case("bert", "infer", 64, 512, 1.0),
    Case("bert", "padded", 64, 512, 1.05),
    Case("bert", "infer", 1, 32, 1.0),
    Case("bert", "train", 64, 512, 1.0),
    Case("llama", "train", 4, 2048, 0.99),
    Case("llama", "decode", 16, 8192, 1.0),
    Case("gpt_oss", "train", 4, 2048, 2.5),
]
Step = Callable[[PreTrainedModel], list[Tensor]]  # It gives matrices with a row for each token.


def variants(name: str, settings: dict[str, Any]) -> dict[str, PreTrainedModel]:
    """Two models that share one set of random weights, on the default device."""
    covey.hf.register()
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **settings)
    default = AutoModel.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    with_covey = deepcopy(default, {id(weight): weight for weight in default.parameters()})
    with_covey.set_attn_implementation("covey")
    if hasattr(config, "num_local_experts"):
        with_covey.set_experts_implementation("covey")
    return {"default": default, "covey": with_covey}


@torch.no_grad()
def _infer(inputs: dict[str, Tensor], model: PreTrainedModel) -> list[Tensor]:
    return [model(**inputs).last_hidden_state]


def _train(tokens: Tensor, incoming: Tensor, model: PreTrainedModel) -> list[Tensor]:
    states = model(tokens, use_cache=False).last_hidden_state
    states.backward(incoming)
    gradient: Any = model.get_input_embeddings().weight.grad
    model.zero_grad()
    return [states.detach(), gradient[tokens[0]]]


@torch.no_grad()
def _decode(tokens: Tensor, cache: Any, model: PreTrainedModel) -> list[Tensor]:
    """One step, after which the cache is put back as it was."""
    before = [(layer.keys, layer.values) for layer in cache.layers]
    states = model(tokens, past_key_values=cache).last_hidden_state
    for layer, (keys, values) in zip(cache.layers, before, strict=True):
        layer.keys, layer.values = keys, values
    return [states]


def step_of(case: Case, config: Any, dtype: torch.dtype = torch.bfloat16) -> Step:
    """Makes the inputs, on the default device."""
    batch, length = case.batch, case.length

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16).to(dtype)

    tokens = torch.randint(1, config.vocab_size, (batch, length))
    if case.work == "train":
        return partial(_train, tokens, draw(batch, length, config.hidden_size))
    if case.work == "decode":
        cache = DynamicCache(config=config)
        shape = batch, config.num_key_value_heads, length - 1, config.head_dim
        for layer in range(config.num_hidden_layers):
            cache.update(draw(*shape), draw(*shape), layer)
        return partial(_decode, tokens[:, -1:], cache)
    inputs = {"input_ids": tokens}
    if case.work == "padded":
        lengths = torch.linspace(length // 8, length, batch).round()
        inputs["attention_mask"] = (torch.arange(length) < lengths[:, None]).long()
    return partial(_infer, inputs)


def errors(both: dict[str, PreTrainedModel], case: Case) -> dict[str, float]:
    """Each variant's, against the default in f32, with dropout off and on at most two rows.

    The median token's is taken, since rounding sends a few tokens to other experts.
    """
    exact = deepcopy(both["default"]).float()  # type: ignore[no-untyped-call]
    if hasattr(exact.config, "num_local_experts"):
        exact.set_experts_implementation("eager")

    def results(model: PreTrainedModel) -> list[Tensor]:
        torch.manual_seed(0)
        with model.device:
            step = step_of(case._replace(batch=min(case.batch, 2)), model.config, model.dtype)
        return step(model.train(False))

    def error(model: PreTrainedModel) -> float:
        pairs = zip(results(model), expected, strict=True)
        return max(float(((x - y).norm(dim=-1) / y.norm(dim=-1)).median()) for x, y in pairs)

    expected = results(exact)
    return {name: error(model) for name, model in both.items()}


def is_as_exact(found: dict[str, float]) -> bool:
    return found["covey"] <= TIMES_DEFAULTS_ERROR * found["default"]


def times_us(
    both: dict[str, PreTrainedModel], step: Step, trains: bool, rounds: int
) -> dict[str, float]:
    jobs = {
        name: Job(partial(step, model.train(trains)), model.device) for name, model in both.items()
    }
    times = take_turns(jobs, rounds, 0, lambda _name: None, short=not trains)
    return {name: statistics.median(each) for name, each in times.items()}


def main() -> int:
    names, rounds = read_cases_and_rounds(__doc__, [case.name for case in CASES], rounds=7)
    print("| Case | default (µs) | covey (µs) | Speed | Bar | Default's error | covey's error |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    all_agree, built, both = True, None, {}
    for case in (case for case in CASES if case.name in names):
        with torch.device("cuda"):
            if case.model != built:
                built, both = case.model, variants(case.model, MODELS[case.model])
            step = step_of(case, both["default"].config)
        found = errors(both, case)
        all_agree &= is_as_exact(found)
        us = times_us(both, step, case.work == "train", rounds)
        speed = us["default"] / us["covey"]
        print(
            f"| {case.name} | {us['default']:.0f} | {us['covey']:.0f} | {speed:.3f}x "
            f"| {verdict_on(speed, case.bar)} "
            f"| {found['default']:.1e} | {found['covey']:.1e} |",
            flush=True,
        )
    return int(not all_agree)


if __name__ == "__main__":
    sys.exit(main())
