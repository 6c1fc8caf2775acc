"""The lists of products in workloads.json, other draws like them, and their floors."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# What an H100 80GB HBM3 sustains: a dense 16-bit product and a copy. f32 and f64 are assumed.
FLOP_PER_US = {"f16": 736e6, "bf16": 736e6, "f32": 60e6, "f64": 60e6}
BYTES_PER_US = 3.03e6
ELEMENT_BYTES = {"f16": 2, "bf16": 2, "f32": 4, "f64": 8}

# Each m, n and k of a case is uniform over these.
SIDES: dict[str, Sequence[int]] = {
    "tiny-8": range(16, 129, 8),
    "pow2-20": (128, 256, 512, 1024),
    "random-15": range(8, 2049, 8),
    "small-256": range(16, 257, 8),
    "swarm-4096": range(8, 65, 8),
    "odd-64": range(1, 501),
    "large-8": range(2048, 6145, 128),
    "f32-128": range(16, 257, 4),
    "f64-512": range(4, 129),
}


@dataclass(frozen=True)
class ListCase:
    name: str
    dtype: str
    sizes: list[tuple[int, int, int]]
    only: str | None = None  # The one measure of a derived case: "host", "train" or "tf32".

    @property
    def floor_us(self) -> float:
        """The time that an H100 needs for the operations or for the bytes, whichever is longer."""
        operations = sum(2 * m * n * k for m, n, k in self.sizes)
        elements = sum(m * k + k * n + m * n for m, n, k in self.sizes)
        return max(
            operations / FLOP_PER_US[self.dtype],
            elements * ELEMENT_BYTES[self.dtype] / BYTES_PER_US,
        )

    def redrawn(self, seed: int) -> "ListCase":
        draw = random.Random(f"{self.name} {seed}").choice
        sides = SIDES[self.name]
        sizes = [(draw(sides), draw(sides), draw(sides)) for _ in self.sizes]
        return ListCase(self.name, self.dtype, sizes)


def load_cases() -> dict[str, ListCase]:
    listed = json.loads(Path(__file__).with_name("workloads.json").read_text())["list"]
    return {
        name: ListCase(name, case["dtype"], [(m, n, k) for m, n, k in case["mnk"]])
        for name, case in listed.items()
    }
