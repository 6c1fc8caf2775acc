"""Lists as training uses them: with a backward pass, or with and without TF32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import covey
from bench.harness.cases import Measure, Settings
from bench.harness.checking import poison
from bench.harness.results import Entry, timed_entry
from bench.harness.timing import Job, take_turns
from bench.suites.lists import ROUNDS_PARTIAL_SUMS, ListCase, Operands

TF32_CASE = "tf32-3"
Multiply = Callable[[list[Tensor], list[Tensor]], list[Tensor]]
PRODUCTS: dict[str, Multiply] = {
    "covey": covey.gemm,
    "torch": lambda a, b: list(map(torch.mm, a, b)),
}


@dataclass(frozen=True)
class TrainingCase(ListCase):
    measure: str  # "train" or "tf32"

    def measures(self, settings: Settings) -> dict[str, Measure]:
        operands = Operands(self, settings.device)
        run = partial(run_measure, self.measure, operands=operands, rounds=settings.rounds)
        return {self.measure: Measure(variants_of(self.measure, settings.variants), run)}


def derive(listed: dict[str, ListCase]) -> dict[str, TrainingCase]:
    """They take their shapes from the listed cases, and so follow a redraw."""
    cases = [
        TrainingCase(f"train-{name}", listed[name].dtype, listed[name].sizes, "train")
        for name in ("small-256", "f32-128")
    ]
    cases.append(TrainingCase(TF32_CASE, "f32", listed["large-8"].sizes[:3], "tf32"))
    return {case.name: case for case in cases}


class _Loss(torch.autograd.Function):
    """Stands for the rest of a network, at no cost on the device: its gradients are given."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return outputs[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients


class Training:
    """D = A B, then the gradients of A and B."""

    def __init__(self, operands: Operands) -> None:
        def product_of(a: list[Tensor], b: list[Tensor]) -> Operands:
            sizes = [(x.shape[0], y.shape[1], x.shape[1]) for x, y in zip(a, b, strict=True)]
            return Operands(ListCase("", operands.case.dtype, sizes), operands.device, (a, b))

        self._gradients = [output.normal_() for output in operands.new_outputs()]
        self._expected = {
            "D": operands,
            "dA": product_of(self._gradients, [b.T for b in operands.b]),
            "dB": product_of([a.T for a in operands.a], self._gradients),
        }
        self._a = [a.detach().requires_grad_() for a in operands.a]
        self._b = [b.detach().requires_grad_() for b in operands.b]

    def run(self, variant: str) -> list[Tensor]:
        outputs = PRODUCTS[variant](self._a, self._b)
        loss = _Loss.apply(self._gradients, *outputs)  # type: ignore[no-untyped-call]
        return [*outputs, *torch.autograd.grad(loss, self._a + self._b)]

    def fault_in(self, variant: str, results: Sequence[Tensor]) -> str | None:
        count, lenient = len(self._a), variant in ROUNDS_PARTIAL_SUMS
        for at, (name, expected) in enumerate(self._expected.items()):
            part = results[at * count : (at + 1) * count]
            if fault := expected.fault_in(part, rounds_partial_sums=lenient):
                return f"{name}: {fault}"
        return None


class Precisions:
    """A variant whose name ends in -tf32 runs with torch's switch on."""

    def __init__(self, operands: Operands) -> None:
        self._operands = operands

    def run(self, variant: str) -> list[Tensor]:
        library, _, precision = variant.partition("-")
        earlier = torch.backends.cuda.matmul.allow_tf32
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        try:
            return PRODUCTS[library](self._operands.a, self._operands.b)
        finally:
            torch.backends.cuda.matmul.allow_tf32 = earlier

    def fault_in(self, variant: str, results: Sequence[Tensor]) -> str | None:
        return self._operands.fault_in(results, tf32=variant.endswith("-tf32"))


def variants_of(measure: str, chosen: list[str]) -> list[str]:
    suffixes = ("", "-tf32") if measure == "tf32" else ("",)
    return [name + suffix for name in PRODUCTS if name in chosen for suffix in suffixes]


def run_measure(
    measure: str,
    variants: list[str],
    operands: Operands,
    rounds: int,
    announce: Callable[[str], None],
) -> dict[str, Entry]:
    """A variant that gets the case wrong is reported and not timed."""
    work = Precisions(operands) if measure == "tf32" else Training(operands)
    entries: dict[str, Entry] = {}
    jobs = {}
    for variant in variants:
        announce(variant)
        poison([result.detach() for result in work.run(variant)])
        if fault := work.fault_in(variant, [result.detach() for result in work.run(variant)]):
            entries[variant] = {"absent": "wrong", "reason": fault}
        else:
            jobs[variant] = Job(partial(work.run, variant), operands.device)
    times = take_turns(jobs, rounds, operands.case.floor_us, announce)
    return entries | {variant: timed_entry(times[variant]) for variant in jobs}
