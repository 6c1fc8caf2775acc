"""The attentions of workloads.json, other forms of them, other draws, and their floors."""

import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from bench.list_cases import BYTES_PER_US, ELEMENT_BYTES, FLOP_PER_US

OTHER_DIMS = (80, 96, 256)


@dataclass(frozen=True)
class AttentionCase:
    """Sequences that share their head counts and dim. A causal mask is anchored bottom-right."""

    name: str
    dtype: str
    heads: int
    kv_heads: int
    dim: int
    q_lengths: list[int]
    k_lengths: list[int]
    causal: bool = False
    window: int | None = None  # With `causal`: how many keys a query sees, counting its own.
    backward: bool = False
    in_graph: bool = False

    @property
    def measure(self) -> str:
        return "attention-bwd" if self.backward else "attention"

    @property
    def window_sides(self) -> tuple[int, int]:
        """The mask as the keys seen before and after a query's place; -1 for all."""
        return (self.window - 1 if self.window else -1, 0) if self.causal else (-1, -1)

    @property
    def seen_pairs(self) -> int:
        """How many scores of one head the mask leaves."""
        lengths = zip(self.q_lengths, self.k_lengths, strict=True)
        if not self.causal:
            return sum(queries * keys for queries, keys in lengths)
        return sum(
            min(seen, self.window or seen)
            for queries, keys in lengths
            for seen in range(max(0, keys - queries) + 1, keys + 1)
        )

    @property
    def floor_us(self) -> float:
        """The time that an H100 needs for the operations or for the bytes, whichever is longer."""
        products, passes = (5, 2) if self.backward else (2, 1)
        operations = products * 2 * self.seen_pairs * self.heads * self.dim
        rows = 2 * (sum(self.q_lengths) * self.heads + sum(self.k_lengths) * self.kv_heads)
        touched_bytes = passes * rows * self.dim * ELEMENT_BYTES[self.dtype]
        return max(operations / FLOP_PER_US[self.dtype], touched_bytes / BYTES_PER_US)

    def at_dim(self, dim: int) -> "AttentionCase":
        return replace(self, name=f"{self.name}:d{dim}", dim=dim)

    def as_backward(self) -> "AttentionCase":
        return replace(self, name=f"{self.name}:bwd", backward=True)

    def as_graph(self) -> "AttentionCase":
        return replace(self, name=f"{self.name}:gpu", in_graph=True)


def _uniform(count: int, least: int, most: int) -> Callable[[random.Random], list[int]]:
    return lambda generator: [generator.randint(least, most) for _ in range(count)]


def _documents(generator: random.Random) -> list[int]:
    """Log-normal lengths of up to 8,192, the last cut to fill 32,768 tokens."""
    lengths: list[int] = []
    while room := 32_768 - sum(lengths):
        lengths.append(min(math.ceil(generator.lognormvariate(math.log(800), 1.25)), 8192, room))
    return lengths


# The sequences' numbers of keys, fitted to the listed ones.
DRAWS = {
    "tiny-16": _uniform(16, 16, 128),
    "bert-256": _uniform(256, 16, 512),
    "packed-32k": _documents,
    "long-8k": _uniform(4, 8192, 8192),
    "decode-64": _uniform(64, 128, 8192),
}


def _cases_without_bars(listed: dict[str, AttentionCase]) -> list[AttentionCase]:
    one_sequence = replace(listed["decode-64"], name="decode-32k", q_lengths=[1], k_lengths=[2**15])
    return [
        replace(listed["long-8k"], name="long-8k:d64-full", dim=64, causal=False),
        one_sequence.as_graph(),
        replace(listed["packed-32k"], name="packed-32k:window", window=1024),
        replace(listed["bert-256"], name="bert-256:f32", dtype="f32"),
        listed["bert-256"].at_dim(68),
    ]


def load_cases(seed: int | None = None) -> dict[str, AttentionCase]:
    """A seed redraws every case's lengths."""
    batches = json.loads(Path(__file__).with_name("workloads.json").read_text())["attention"]
    listed = {}
    for name, batch in batches.items():
        queries, keys = batch["q_lengths"], batch["k_lengths"]
        if seed is not None:
            drawn = DRAWS[name](random.Random(f"{name} {seed}"))
            queries, keys = drawn if queries == keys else queries, drawn
        sides = batch["heads"], batch["kv_heads"], batch["head_dim"]
        listed[name] = AttentionCase(name, batch["dtype"], *sides, queries, keys, batch["causal"])
    trained = [case for name, case in listed.items() if batches[name]["train"]]
    other_dims = [listed["packed-32k"].at_dim(dim) for dim in OTHER_DIMS]
    tiny, *others = listed.values()
    forward = [tiny, tiny.as_graph(), *others, *other_dims, *_cases_without_bars(listed)]
    backward = [case.as_backward() for case in trained + other_dims]
    return {case.name: case for case in forward + backward}
