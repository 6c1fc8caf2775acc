"""The arguments and the verdicts of a command that times some named cases on a GPU."""

import argparse
from collections.abc import Collection

import torch


def read_cases_and_rounds(
    description: str | None, names: Collection[str], rounds: int
) -> tuple[list[str], int]:
    """The cases are all of `names` by default, and keep that order."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(names)}")
    parser.add_argument("--rounds", type=int, default=rounds)
    asked = parser.parse_args()
    if unknown := set(asked.cases) - set(names):
        parser.error(f"no case is named {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")
    return [name for name in names if name in asked.cases or not asked.cases], asked.rounds


def verdict_on(speed: float, bar: float | None) -> str:
    return f"{bar}x {'met' if speed >= bar else 'missed'}" if bar else "-"
