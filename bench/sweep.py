"""Checks and times random work for every operation beside torch, and shows the worst first."""

import argparse
import math
import random
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from bench.harness.comparing import Case, Outcome, measure_case, print_table
from bench.works import attended, batched, layered, listed, ragged, weight_gradient

DTYPES = ("f16", "bf16", "f32", "tf32", "f64")
LAYOUTS = ("nn", "nn", "nt", "nt", "tn", "tt")
# A case is drawn again unless it has from LEAST_SHARE to all of either limit, and passes neither.
MOST_MULTIPLY_ADDS = 4e10
MOST_ELEMENTS = 6e7
LEAST_SHARE = 1e-3
LEAST_SPEED = 0.9
CHARTED_CASES = 40


class Dice(random.Random):
    def size(self, least: int, most: int) -> int:
        """Even over the powers of two."""
        return round(math.exp(self.uniform(math.log(least), math.log(most))))

    def sides(self, *limits: int) -> list[int]:
        """In half of the cases they are multiples of 8 or of 64. A few are thin."""
        unit = self.choice((1, 1, 8, 64))
        return [
            self.size(1, 16) if self.random() < 0.1 else -(-self.size(16, most) // unit) * unit
            for most in limits
        ]

    def falloff(self) -> float:
        return self.choice((0, 0.5, 1.5))


# A case, its multiply-adds and its elements.
Drawn = tuple[Case, float, float]


def _list(dice: Dice) -> Drawn:
    count, (m, n, k) = dice.size(1, 32), dice.sides(16_384, 8192, 16_384)
    case = Case(listed, (count, m, n, k, dice.choice(DTYPES), dice.choice(LAYOUTS)))
    return case, count * m * n * k, count * (m * n + m * k + k * n)


def _batch(dice: Dice) -> Drawn:
    is_small = dice.random() < 0.3
    count = dice.size(2, 1_000_000)
    m, n, k = (dice.size(1, 32) for _ in range(3)) if is_small else dice.sides(2048, 2048, 2048)
    case = Case(batched, (count, m, n, k, dice.choice(DTYPES), dice.choice(LAYOUTS)))
    return case, count * m * n * k, count * (m * n + m * k + k * n)


def _ragged(dice: Dice) -> Drawn:
    groups, rows, (n, k) = dice.size(2, 64), 8 * dice.size(8, 32_768), dice.sides(4096, 4096)
    sizes = groups, rows, n, k, dice.choice(DTYPES)
    case = dice.choice(
        (
            Case(ragged, (*sizes, dice.choice(("nn", "nt")), dice.falloff())),
            Case(weight_gradient, (*sizes, dice.falloff())),
        )
    )
    return case, rows * n * k, rows * (n + k) + groups * n * k


def _attention(dice: Dice) -> Drawn:
    batch, heads, (queries, keys) = dice.size(1, 256), dice.size(1, 32), dice.sides(4096, 8192)
    dim, mask = 8 * dice.size(2, 32), dice.choice(("full", "causal"))
    keys = queries if mask == "causal" else keys
    dtype = dice.choice(("f16", "bf16", "bf16", "f32"))
    case = Case(attended, (batch, heads, queries, keys, dim, dtype, mask))
    scores = batch * heads * queries * keys  # The reference holds them all.
    return case, 2 * scores * dim, max(scores / 2, 2 * batch * heads * (queries + keys) * dim)


def _layer(dice: Dice) -> Drawn:
    experts, tokens, (hidden, width) = (
        dice.size(2, 32),
        dice.size(1, 16_384),
        dice.sides(4096, 4096),
    )
    top_k = dice.size(1, min(experts, 8))
    case = Case(layered, (experts, tokens, top_k, hidden, width, dice.choice(DTYPES)))
    elements = 3 * experts * hidden * width + tokens * top_k * (hidden + 2 * width)
    return case, 3 * tokens * top_k * hidden * width, elements


# Each operation's draw, and its weight among the cases.
OPERATIONS: dict[str, tuple[Callable[[Dice], Drawn], int]] = {
    "list": (_list, 6),
    "batch": (_batch, 6),
    "ragged": (_ragged, 5),
    "attention": (_attention, 2),
    "experts": (_layer, 1),
}


def draw_cases(seed: int, count: int, operations: Sequence[str], scale: float = 1) -> list[Case]:
    """`scale` multiplies the limits on a case's size."""
    dice = Dice(seed)
    draws, weights = zip(*(OPERATIONS[name] for name in operations), strict=True)
    cases = []
    for draw in dice.choices(draws, weights, k=count):
        share = 0.0
        while not LEAST_SHARE * scale <= share <= scale:
            case, multiply_adds, elements = draw(dice)
            share = max(multiply_adds / MOST_MULTIPLY_ADDS, elements / MOST_ELEMENTS)
        cases.append(case)
    return cases


def draw_chart(rows: Sequence[tuple[Case, Outcome]], title: str, path: Path) -> None:
    """All speeds in order, and beside them the worst cases by name."""
    from matplotlib.figure import Figure

    speeds = [outcome.speed for _, outcome in rows]
    colours = ["#d55e00" if speed < LEAST_SPEED else "#0072b2" for speed in speeds]
    figure = Figure(figsize=(13, 9), layout="constrained")
    worst, whole = figure.subplots(1, 2)
    names = [f"{place}. {case}" for place, (case, _) in enumerate(rows[:CHARTED_CASES], 1)]
    worst.bar_label(worst.barh(names, speeds[: len(names)], color=colours), fmt=" %.2f")
    whole.scatter(speeds, range(1, len(rows) + 1), 10, colours)
    whole.set_xscale("log", base=2)
    whole.xaxis.set_major_formatter("{x:g}")
    for axes, name in (worst, "The worst cases"), (whole, "All cases, in order"):
        axes.axvline(1, color="black", linewidth=1)
        axes.invert_yaxis()
        axes.set(title=name, xlabel="torch's time over covey's; right is faster")
    figure.suptitle(title)
    figure.savefig(path, dpi=120)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=list(OPERATIONS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--chart", type=Path, help="a file to draw, such as sweep.svg")
    asked = parser.parse_args()
    if asked.cases < 1 or asked.rounds < 1:
        parser.error("--cases and --rounds must be at least 1")
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")

    cases, device = draw_cases(asked.seed, asked.cases, asked.operations), torch.device("cuda")
    rows = [(case, measure_case(case, device, asked.rounds)) for case in cases]
    rows.sort(key=lambda row: (row[1].is_exact, row[1].speed))
    all_exact = print_table(rows)
    speeds = [outcome.speed for _, outcome in rows]
    summary = (
        f"Seed {asked.seed} on {torch.cuda.get_device_name()}: "
        f"{sum(speed < LEAST_SPEED for speed in speeds)} of {len(rows)} cases are under "
        f"{LEAST_SPEED}x, and the median is {statistics.median(speeds):.2f}x."
    )
    print(f"\n{summary}")
    if asked.chart:
        draw_chart(rows, summary, asked.chart)
    return int(not all_exact)


if __name__ == "__main__":
    sys.exit(main())
