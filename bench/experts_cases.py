"""The expert layers of workloads.json, and their floors."""

import json
from dataclasses import dataclass
from pathlib import Path

from bench.list_cases import BYTES_PER_US, ELEMENT_BYTES, FLOP_PER_US


@dataclass(frozen=True)
class ExpertsCase:
    """A gated layer. Each token chooses `top_k` different experts, all equally likely."""

    name: str
    dtype: str
    hidden_size: int
    width: int
    experts: int
    top_k: int
    tokens: int
    train: bool = False
    seed: int = 0

    @property
    def floor_us(self) -> float:
        """The time that an H100 needs for the operations or for the weights' bytes, if longer."""
        expert_elements = 3 * self.hidden_size * self.width
        operations = (6 if self.train else 2) * self.tokens * self.top_k * expert_elements
        busy = self.experts * (1 - (1 - self.top_k / self.experts) ** self.tokens)
        # Training reads a busy expert twice, and writes an idle one's gradient too.
        touched = 2 * busy + self.experts if self.train else busy
        touched_bytes = touched * expert_elements * ELEMENT_BYTES[self.dtype]
        return max(operations / FLOP_PER_US[self.dtype], touched_bytes / BYTES_PER_US)


def load_cases(seed: int | None = None) -> dict[str, ExpertsCase]:
    """A seed redraws every case's routing."""
    layers = json.loads(Path(__file__).with_name("workloads.json").read_text())["experts"]
    return {name: ExpertsCase(name, **layer, seed=seed or 0) for name, layer in layers.items()}
