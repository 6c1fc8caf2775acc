"""The ragged products of workloads.json, other forms of them, other draws, and their floors."""

import itertools
import json
import random
from dataclasses import dataclass, replace
from pathlib import Path

from bench.list_cases import BYTES_PER_US, ELEMENT_BYTES, FLOP_PER_US

RAGGED_HOST_CASE = "ragged-host"


@dataclass(frozen=True)
class Routing:
    """Each token picks `top_k` different groups; the r-th most popular has weight 1 / r^skew."""

    tokens: int
    top_k: int
    groups: int
    skew: float

    def draw(self, seed: int) -> list[int]:
        """Each group's number of rows."""
        generator = random.Random(f"{self} {seed}")
        weights = [rank**-self.skew for rank in range(1, self.groups + 1)]
        generator.shuffle(weights)
        cumulative = list(itertools.accumulate(weights))
        rows = [0] * self.groups
        for _ in range(self.tokens):
            picked: set[int] = set()
            while lacking := self.top_k - len(picked):
                picked.update(
                    generator.choices(range(self.groups), cum_weights=cumulative, k=lacking)
                )
            for group in picked:
                rows[group] += 1
        return rows


# Fitted to the listed group sizes.
ROUTINGS = {
    "mixtral-up": Routing(4096, 2, 8, 0.3),
    "deepseek-up": Routing(4096, 8, 32, 0.3),
    "qwen3-up": Routing(8192, 8, 128, 0.3),
    "qwen3-down": Routing(8192, 8, 128, 0.3),
    "qwen3-skewed": Routing(2048, 8, 128, 1.2),
    "qwen3-decode": Routing(32, 8, 128, 0.3),
    "qwen3-token": Routing(1, 8, 128, 0.3),
    "mixtral-decode": Routing(16, 2, 8, 0.3),
    "lora-shrink": Routing(4096, 1, 32, 1.0),
    "lora-expand": Routing(4096, 1, 32, 1.0),
}


@dataclass(frozen=True)
class RaggedCase:
    """One product of the layer Y = X W^T, where X is [sum(rows), k] and W is [groups, n, k]."""

    name: str
    dtype: str
    k: int
    n: int
    rows: list[int]
    form: str = "forward"  # RaggedOperands lists the forms.
    in_graph: bool = False

    @property
    def measure(self) -> str:
        return "ragged-host" if self.name == RAGGED_HOST_CASE else "ragged"

    @property
    def touched_bytes(self) -> int:
        """An idle group's weights are not read, but its gradient is written."""
        element_bytes = ELEMENT_BYTES[self.dtype]
        busy = sum(rows > 0 for rows in self.rows)
        if self.form == "dw-f32":
            weight_bytes = busy * 2 * ELEMENT_BYTES["f32"]  # Read, then written.
        else:
            weight_bytes = (len(self.rows) if self.form.startswith("dw") else busy) * element_bytes
        return sum(self.rows) * (self.k + self.n) * element_bytes + self.k * self.n * weight_bytes

    @property
    def floor_us(self) -> float:
        """The time that an H100 needs for the operations or for the bytes, whichever is longer."""
        operations = 2 * sum(self.rows) * self.k * self.n
        return max(operations / FLOP_PER_US[self.dtype], self.touched_bytes / BYTES_PER_US)

    def as_form(self, form: str) -> "RaggedCase":
        """The same layer's other product, with the group sizes that the form needs."""
        rows = self.rows
        if form == "no-cut":
            rows = [sum(rows) // len(rows)] * len(rows)
        elif form in ("cut-n", "dw-k-major"):
            # These cut a contiguous side, where torch asserts that groups start on 16 bytes.
            rows = _sizes([-(-end // 8) * 8 for end in itertools.accumulate(rows)])
        return replace(self, name=f"{self.name}:{form}", form=form, rows=rows)


def _sizes(ends: list[int]) -> list[int]:
    return [end - start for start, end in itertools.pairwise([0, *ends])]


def _further_cases(listed: dict[str, RaggedCase], seed: int) -> list[RaggedCase]:
    adapters = Routing(64, 1, 8, 1.0).draw(seed)
    edges = 1_000_000
    segments = _sizes([*sorted(random.Random(seed).sample(range(edges), 7)), edges])
    graph_layer = RaggedCase("gnn", "f32", 64, 64, segments)
    return [
        *map(listed["qwen3-up"].as_form, ["cut-n", "no-cut", "bias", "dw-f32", "dw-k-major"]),
        RaggedCase("lora-decode", "bf16", 4096, 16, adapters, in_graph=True),
        graph_layer,
        graph_layer.as_form("dw"),
        RaggedCase(RAGGED_HOST_CASE, "bf16", 64, 64, adapters),
    ]


def load_cases(seed: int | None = None) -> dict[str, RaggedCase]:
    """A seed redraws every case's group sizes."""
    layers = json.loads(Path(__file__).with_name("workloads.json").read_text())["ragged"]
    cases: dict[str, RaggedCase] = {}
    for name, layer in layers.items():
        rows = layer["rows"] if seed is None else ROUTINGS[name].draw(seed)
        trained = layer["train"]
        forward = RaggedCase(
            name, layer["dtype"], layer["k"], layer["n"], rows, in_graph=not trained
        )
        gradients = [forward.as_form("dx"), forward.as_form("dw")] if trained else []
        cases |= {case.name: case for case in [forward, *gradients]}
    return cases | {case.name: case for case in _further_cases(cases, seed or 0)}
