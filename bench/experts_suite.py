"""Checks, then times, transformers' Qwen3MoeExperts under its own implementations and covey's."""

from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

import covey.hf
from bench.experts_cases import ExpertsCase
from bench.experts_operands import Batch, ExpertsOperands
from bench.list_operands import poison
from bench.results import Entry, timed_entry
from bench.timing import Job, take_turns


class Layer:
    """The module under one experts_implementation, on the operands' own weights."""

    def __init__(self, implementation: str, operands: ExpertsOperands) -> None:
        # Late, since it takes seconds and the other suites run without it.
        from transformers.models.qwen3_moe import Qwen3MoeConfig, modeling_qwen3_moe

        covey.hf.register()
        case = operands.case
        config = Qwen3MoeConfig(
            hidden_size=case.hidden_size, moe_intermediate_size=case.width, num_experts=case.experts
        )
        config._experts_implementation = self.implementation = implementation
        with torch.device("meta"):
            self._module = modeling_qwen3_moe.Qwen3MoeExperts(config)  # type: ignore[no-untyped-call]
        self._module.gate_up_proj, self._module.down_proj = operands.gate_up, operands.down
        self._operands = operands

    @property
    def job(self) -> Job:
        # Not stored: a cycle would free these tensors late, while another case's memory is watched.
        return Job(self._rotate, self._operands.device, calls_per_run=len(self._operands.batches))

    def _step(self, batch: Batch) -> list[Tensor]:
        out, operands = self._module(*batch), self._operands
        if not operands.case.train:
            return [out]
        inputs = batch.hidden, batch.top_k_weights, operands.gate_up, operands.down
        return [out, *torch.autograd.grad(out, inputs, operands.d_out)]

    def _rotate(self) -> None:
        for batch in self._operands.batches:
            self._step(batch)

    def fault(self) -> str | None:
        batch = self._operands.batches[0]
        # Twice, because the first run may grow the pool and so change which block comes next.
        for _ in range(2):
            poison([result.detach() for result in self._step(batch)])
        return self._operands.fault_in(self._step(batch))

    def peak_bytes(self) -> int:
        """The most that a training step holds beyond the weights and their gradients."""
        operands, batch = self._operands, self._operands.batches[0]
        inputs = sum(tensor.nbytes for tensor in (*batch, operands.d_out))
        gradients = operands.gate_up.nbytes + operands.down.nbytes
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self._step(batch)
        return torch.cuda.max_memory_allocated() - before + inputs - gradients


def _implementations(variant: str, case: ExpertsCase) -> list[str]:
    if variant == "covey":
        return ["covey"]
    # batched_mm copies an expert's weights for each choice, so it has a chance only on a few.
    return ["grouped_mm", *(["batched_mm"] if case.tokens * case.top_k <= case.experts else [])]


def run_measure(
    case: ExpertsCase,
    variants: list[str],
    device: torch.device,
    rounds: int,
    announce: Callable[[str], None],
) -> dict[str, Entry]:
    """A variant that gets the case wrong is reported and not timed."""
    if not find_spec("transformers"):
        return {name: Entry(absent="missing", reason="it needs transformers") for name in variants}
    operands = ExpertsOperands(case, device)
    # Before any is announced, so that a slow import is not taken for a hang.
    candidates = {
        variant: [Layer(name, operands) for name in _implementations(variant, case)]
        for variant in variants
    }
    entries: dict[str, Entry] = {}
    jobs = {}
    with torch.set_grad_enabled(case.train):
        for variant, layers in candidates.items():
            announce(variant)
            layer = min(layers, key=lambda one: one.job.estimate_us()) if layers[1:] else layers[0]
            entry = entries[variant] = Entry(kernel=layer.implementation)
            if fault := layer.fault():
                entry |= {"absent": "wrong", "reason": fault}
                continue
            if case.train and device.type == "cuda":
                entry["peak_bytes"] = layer.peak_bytes()
            jobs[variant] = layer.job
        times = take_turns(jobs, rounds, case.floor_us, announce)
    return entries | {variant: entries[variant] | timed_entry(times[variant]) for variant in jobs}
