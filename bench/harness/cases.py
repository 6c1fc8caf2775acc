"""What the harness asks of a case, and what cases are made from."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from bench.harness.results import Entry

# What an H100 80GB HBM3 sustains: a dense 16-bit product and a copy. f32 and f64 are assumed.
FLOP_PER_US = {"f16": 736e6, "bf16": 736e6, "f32": 60e6, "f64": 60e6}
BYTES_PER_US = 3.03e6
ELEMENT_BYTES = {"f16": 2, "bf16": 2, "f32": 4, "f64": 8}


@dataclass(frozen=True)
class Settings:
    device: torch.device
    variants: list[str]
    rounds: int
    peer_library: Path


class Run(Protocol):
    def __call__(self, variants: list[str], *, announce: Callable[[str], None]) -> dict[str, Entry]:
        """Checks, then times, the variants. `announce` hears each one's name before it runs."""


class Measure(NamedTuple):
    variants: list[str]
    run: Run


class Case(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def problems(self) -> int: ...
    @property
    def floor_us(self) -> float: ...

    def measures(self, settings: Settings) -> dict[str, Measure]:
        """By their names in results.json. Only the process that uses the device calls this."""


def read_workloads(kind: str) -> Any:
    return json.loads((Path(__file__).parents[1] / "workloads.json").read_text())[kind]


def floor_us(dtype: str, operations: float, touched_bytes: float) -> float:
    """The time that an H100 needs for the operations or for the bytes, whichever is longer."""
    return max(operations / FLOP_PER_US[dtype], touched_bytes / BYTES_PER_US)
